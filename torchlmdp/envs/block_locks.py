"""Block MDPs with two live states, from the papers on BRIEE and PCID."""

import numpy as np
import scipy
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.tabular import TabularModel
from torchlmdp.errors import checked_seed, number, require, whole

_LIVE, _STATES = 2, 3  # The dead state comes last.


class DiabolicalLock(LatentEnvironment):
    """One action per live state and step leads to either live state; the rest are fatal.

    Dying pays 0.1 with probability ½, and the right last action pays 1. The observation is the
    one-hot state and step, plus N(0, sigma²) noise, padded and times a ±1 Hadamard matrix.
    """

    def __init__(
        self, horizon: int = 100, actions: int = 10, sigma: float = 0.1, seed: int = 0
    ) -> None:
        horizon, actions = whole("horizon", horizon), whole("actions", actions, 2)
        self._sigma = number("sigma", sigma)
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        right = torch.randint(actions, (horizon, _LIVE, 1), generator=generator)
        survives = right == torch.arange(actions)
        transitions, rewards = _fatal(horizon, actions)
        transitions[:, :_LIVE][survives] = transitions.new_tensor([0.5, 0.5, 0])
        rewards[:, :_LIVE][~survives] = 0.05
        rewards[-1, :_LIVE][survives[-1]] = 1
        model = TabularModel(transitions, rewards, transitions.new_tensor([0.5, 0.5, 0]))

        used = _STATES + horizon + 1
        hadamard = torch.from_numpy(scipy.linalg.hadamard(1 << (used - 1).bit_length())).float()
        self._mixing = hadamard[:used]  # The other rows would meet only the padding.
        super().__init__(model, Box(-np.inf, np.inf, (len(hadamard),)))

    def _emit(self, states: Tensor, step: int) -> Tensor:
        signal = _noisy_one_hot(states, len(self._mixing), self._sigma, self._generator)
        # Unlike `step`, this counter reaches H, which has an indicator of its own.
        signal[:, _STATES + self._step] += 1
        return signal @ self._mixing

    def _outcomes(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        distribution, means = super()._outcomes(actions)
        return distribution, torch.where(means == 1, means, _on_heads(means, self._generator))


class PCIDLock(LatentEnvironment):
    """In each live state one action stays, one swaps, and two are fatal.

    Staying and swapping trade places with probability 0.1. Surviving the last step pays 1 with
    probability ½. The observation has H + 3 entries: the one-hot state and then fair bits for
    `noise="bernoulli"`, or the padded one-hot state plus N(0, sigma²) for `noise="gaussian"`.
    """

    def __init__(
        self, horizon: int = 20, noise: str = "bernoulli", sigma: float = 0.2, seed: int = 0
    ) -> None:
        horizon = whole("horizon", horizon)
        require(
            noise in ("bernoulli", "gaussian"),
            f"noise must be bernoulli or gaussian, not {noise!r}.",
        )
        self._gaussian, self._sigma = noise == "gaussian", number("sigma", sigma)
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        transitions, rewards = _fatal(horizon, 4)
        outcomes = transitions.new_tensor([[0.9, 0.1, 0], [0.1, 0.9, 0]])
        for step in range(horizon):
            for state in range(_LIVE):
                stay, swap = torch.randperm(4, generator=generator)[:2]
                transitions[step, state, stay] = outcomes[state]
                transitions[step, state, swap] = outcomes[1 - state]
        rewards[-1] = 0.5 * (1 - transitions[-1, ..., _LIVE])
        size = horizon + _STATES
        super().__init__(
            TabularModel(transitions, rewards, transitions.new_tensor([1, 0, 0])),
            Box(-np.inf, np.inf, (size,)) if self._gaussian else MultiBinary(size),
        )

    def _emit(self, states: Tensor, step: int) -> Tensor:
        size = self.spec.observation.size
        if self._gaussian:
            return _noisy_one_hot(states, size, self._sigma, self._generator)
        bits = torch.randint(2, (len(states), size), generator=self._generator, dtype=torch.int8)
        bits[:, :_STATES] = states[:, None] == torch.arange(_STATES)
        return bits

    def _outcomes(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        distribution, means = super()._outcomes(actions)
        return distribution, _on_heads(means, self._generator)


def _fatal(horizon: int, actions: int) -> tuple[Tensor, Tensor]:
    """Transitions and rewards in which every action leads to the dead state and pays nothing."""
    transitions = torch.zeros(horizon, _STATES, actions, _STATES, dtype=torch.float64)
    transitions[..., _LIVE] = 1
    return transitions, transitions.new_zeros(horizon, _STATES, actions)


def _on_heads(means: Tensor, generator: torch.Generator) -> Tensor:
    """Twice each mean or nothing, on a fair coin."""
    return 2 * means * torch.randint(2, means.shape, generator=generator)


def _noisy_one_hot(states: Tensor, size: int, sigma: float, generator: torch.Generator) -> Tensor:
    signal = torch.empty(len(states), size).normal_(0, sigma, generator=generator)
    signal[:, :_STATES] += states[:, None] == torch.arange(_STATES)
    return signal
