"""Combination locks whose few true features hide among thousands of candidates."""

from functools import cached_property

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from torchlmdp.bits import unpack
from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.tabular import TabularModel
from torchlmdp.errors import checked_seed, whole


def lock_model(horizon: int, actions: int, live: int, generator: torch.Generator) -> TabularModel:
    """The latent model of the locks: states 0 … live − 1, and an absorbing dead state last.

    At each step two actions of a live state s lead to p(s) and p(s + 1), for a random
    permutation p, and slip one place further with probability 0.1. The other actions lead to the
    dead state, which pays 0.05 at the first step. One action in one live state pays 1 at the last.
    """
    horizon, live = whole("horizon", horizon), whole("live", live)
    actions = whole("actions", actions, 2)
    transitions = torch.zeros(horizon, live + 1, actions, live + 1, dtype=torch.float64)
    transitions[..., live] = 1
    for step in range(horizon):
        order = torch.randperm(live, generator=generator)
        for state in range(live):
            for shift, action in enumerate(torch.randperm(actions, generator=generator)[:2]):
                outcome = transitions[step, state, action].zero_()
                outcome[order[(state + shift) % live]] += 0.9
                outcome[order[(state + shift + 1) % live]] += 0.1
    rewards = torch.zeros(horizon, live + 1, actions, dtype=torch.float64)
    rewards[0, :live] = 0.05 * transitions[0, :live, :, live]
    rewards[-1].view(-1)[torch.randint(live * actions, (), generator=generator)] = 1
    return TabularModel(transitions, rewards, torch.eye(live + 1, dtype=torch.float64)[0])


class _HiddenFeatureLock(LatentEnvironment):
    """A lock seen as an [A, dim] array: k true features, noisy copies of them, and noise."""

    def __init__(
        self, model: TabularModel, dim: int, low: int, dtype: type, generator: torch.Generator
    ) -> None:
        horizon, states, actions = model.rewards.shape
        self._rank = states * actions
        dim = whole("dim", dim, self._rank)
        copies = min(4 * self._rank, dim // 8, dim - self._rank)
        super().__init__(model, Box(low, 1, (actions, dim), dtype), action_rows=True)
        self._originals = torch.arange(copies) % self._rank
        self._places = torch.stack(
            [
                torch.randperm(dim, generator=generator)[: self._rank + copies]
                for _ in range(horizon)
            ]
        )

    def true_support(self) -> Tensor:
        """[H, k]: the columns that hold the true features."""
        return self._places[:, : self._rank]

    def _indicators(self, states: Tensor) -> Tensor:
        """[B, A, k] bool: the indicator of each state and action."""
        actions = self.spec.num_actions
        pairs = states[:, None] * actions + torch.arange(actions)
        return pairs[..., None] == torch.arange(self._rank)


class SparseLock(_HiddenFeatureLock):
    """State-action indicators, copies of them with 15% of bits flipped, and Bernoulli(¼) bits."""

    def __init__(
        self, dim: int = 4096, horizon: int = 10, actions: int = 6, live: int = 3, seed: int = 0
    ) -> None:
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        super().__init__(lock_model(horizon, actions, live, generator), dim, 0, np.bool_, generator)

    def _emit(self, states: Tensor, step: int) -> Tensor:
        actions, dim = self.spec.observation.shape
        words = torch.empty(2, len(states) * actions, -(-dim // 64), dtype=torch.int64)
        words.random_(-(2**63), None, generator=self._generator)
        noise = unpack((words[0] & words[1]).view(torch.uint8), dim)
        observations = noise.reshape(len(states), actions, dim)
        true = self._indicators(states)
        copies = true[..., self._originals]
        copies ^= torch.rand(copies.shape, generator=self._generator) < 0.15
        observations[..., self._places[step]] = torch.cat([true, copies], -1)
        return observations


class SignedLock(_HiddenFeatureLock):
    """The sparse lock with dense, signed features.

    Each indicator is mixed with a fresh Dirichlet(0.3) draw, at a weight uniform on [0, 0.06].
    The mixture drives the reward and the transition, and is shown turned by a random rotation.
    Optimal values come from Monte Carlo backward induction.
    """

    def __init__(
        self, dim: int = 2048, horizon: int = 10, actions: int = 6, live: int = 3, seed: int = 0
    ) -> None:
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        model = lock_model(horizon, actions, live, generator)
        super().__init__(model, dim, -1, np.float32, generator)
        gaussian = torch.randn(self.spec.horizon, self._rank, self._rank, generator=generator)
        rotations = torch.linalg.qr(gaussian).Q
        self._rotations = rotations / rotations.abs().amax((1, 2), keepdim=True)
        self._mixtures = torch.zeros(0)
        self._seed = seed

    def _mix(self, states: Tensor, generator: torch.Generator) -> Tensor:
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        shape = len(states), self.spec.num_actions
        draws = torch.from_numpy(rng.dirichlet(np.full(self._rank, 0.3), shape))
        weights = torch.from_numpy(rng.uniform(0, 0.06, (*shape, 1)))
        return torch.lerp(self._indicators(states).double(), draws, weights)

    def _emit(self, states: Tensor, step: int) -> Tensor:
        self._mixtures = self._mix(states, self._generator)
        observations = torch.empty(len(states), *self.spec.observation.shape)
        observations.uniform_(-0.6, 0.6, generator=self._generator)
        true = self._mixtures.float() @ self._rotations[step]
        copies = true[..., self._originals]
        noise = torch.empty_like(copies).uniform_(-1, 1, generator=self._generator)
        observations[..., self._places[step]] = torch.cat([true, 0.7 * copies + 0.3 * noise], -1)
        return observations

    def _outcomes(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        mixtures = self._mixtures[torch.arange(len(actions)), actions]
        transitions = self.model.transitions[self._step].flatten(0, 1)
        return mixtures @ transitions, mixtures @ self.model.rewards[self._step].flatten()

    def _plan(self, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """For G rewards [H, k, G]: the weights of Q* on a mixture [H, k, G], and V* [G]."""
        states, draws = len(self.model.start), 4000
        generator = torch.Generator().manual_seed(self._seed)
        weights = rewards.clone()
        values = torch.zeros(states, rewards.shape[-1], dtype=torch.float64)
        for step in reversed(range(len(rewards))):
            weights[step] += self.model.transitions[step].flatten(0, 1) @ values
            mixtures = self._mix(torch.arange(states).repeat_interleave(draws), generator)
            values = (mixtures @ weights[step]).amax(1).view(states, draws, -1).mean(1)
        return weights, self.model.start @ values

    @cached_property
    def _optimum(self) -> tuple[Tensor, Tensor]:
        return self._plan(self.model.rewards.flatten(1)[..., None])

    def optimal_return(self) -> float:
        return float(self._optimum[1])

    def optimal_action_values(self) -> Tensor:
        return self._mixtures @ self._optimum[0][self._step, :, 0]

    def best_reach(self) -> Tensor:
        horizon, states = self.model.rewards.shape[:2]
        arrivals = torch.zeros(horizon, self._rank, horizon, states, dtype=torch.float64)
        for step in range(horizon - 1):
            arrivals[step, :, step + 1] = self.model.transitions[step].flatten(0, 1)
        reach = self._plan(arrivals.flatten(2))[1].view(horizon, states)
        reach[0] = self.model.start
        return reach
