"""Environments that are a small finite MDP seen through observations."""

from abc import abstractmethod

import torch
from gymnasium import Space
from torch import Tensor

from torchlmdp.envs.base import Environment, Step
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.envs.tabular import TabularModel


class LatentEnvironment(Environment):
    """Runs `model`, and shows its states through `_emit`. Episodes last exactly H steps."""

    def __init__(self, model: TabularModel, space: Space, action_rows: bool = False) -> None:
        horizon, _, num_actions = model.rewards.shape
        self.model, self.space = model, space
        self.spec = EnvSpec(
            ObservationSpec.of(space), num_actions, horizon, action_rows=action_rows
        )
        self._states = torch.zeros(0, dtype=torch.long)
        self._step = 0
        self._generator = torch.Generator()

    @abstractmethod
    def _emit(self, states: Tensor, step: int) -> Tensor:
        """Observations of `states`. The one that ends an episode is drawn as at the last step."""

    def _outcomes(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The next state's distribution [B, S] and the reward [B]."""
        taken = self._step, self._states, actions
        return self.model.transitions[taken], self.model.rewards[taken]

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        self._generator, self._step = generator, 0
        self._states = self._draw(self.model.start.expand(episodes, -1))
        return self._emit(self._states, 0)

    def step(self, actions: Tensor) -> Step:
        distribution, rewards = self._outcomes(actions)
        self._states = self._draw(distribution)
        self._step += 1
        observations = self._emit(self._states, min(self._step, self.spec.horizon - 1))
        ended = torch.full_like(actions, self._step == self.spec.horizon, dtype=torch.bool)
        return Step(observations, rewards, ended, torch.zeros_like(ended))

    def _draw(self, distribution: Tensor) -> Tensor:
        return torch.multinomial(distribution, 1, generator=self._generator).squeeze(1)

    def optimal_return(self) -> float:
        return self.model.optimal_return()

    def best_reach(self) -> Tensor:
        return self.model.best_reach()

    def latent_states(self) -> Tensor:
        return self._states

    def optimal_action_values(self) -> Tensor:
        return self.model.optimal_action_values[self._step, self._states]
