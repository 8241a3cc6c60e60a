"""A finite linear MDP given by its tensors."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.tabular import TabularModel
from torchlmdp.errors import require


class FiniteLinearMDP(LatentEnvironment):
    """P_h(x′ | x, a) = ⟨features[h, x, a], vectors[h, x′]⟩; the reward is linear likewise.

    `features` (φ) is [H, S, A, d], `vectors` (μ) is [H, S, d], `reward_weights` (θ) is [H, d] and
    `start` is [S]. The observation is the state's [A, d] array of features. `model` gives exact
    values and occupancies.
    """

    def __init__(
        self, features: Tensor, vectors: Tensor, reward_weights: Tensor, start: Tensor
    ) -> None:
        self.features, self.vectors = features.double(), vectors.double()
        transitions = torch.einsum("hsad,htd->hsat", self.features, self.vectors)
        require(
            transitions.min() > -1e-6 and (transitions.sum(-1) - 1).abs().max() < 1e-5,
            "features and vectors must give a probability distribution over next states.",
        )
        rewards = torch.einsum("hsad,hd->hsa", self.features, reward_weights.double())
        model = TabularModel(transitions.clamp(min=0), rewards, start.double())
        super().__init__(model, Box(-np.inf, np.inf, features.shape[2:]), action_rows=True)

    @classmethod
    def random(
        cls, states: int, actions: int, horizon: int, dim: int, seed: int = 0
    ) -> "FiniteLinearMDP":
        """A model whose features mix `dim` random next-state distributions."""
        rng = np.random.default_rng(seed)
        features = rng.dirichlet(np.full(dim, 0.2), (horizon, states, actions))
        vectors = rng.dirichlet(np.full(states, 0.3), (horizon, dim)).transpose(0, 2, 1)
        arrays = features, vectors, rng.random((horizon, dim)), rng.dirichlet(np.ones(states))
        return cls(*map(torch.tensor, arrays))

    def _emit(self, states: Tensor, step: int) -> Tensor:
        return self.features[step, states].float()
