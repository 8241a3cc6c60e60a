"""A Gymnasium wrapper that hides an observation among inputs that do not matter."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.random import Generator

from torchlmdp.errors import number, require, whole

# A process takes each input's pace, from 0 to 1, and yields the inputs' values step by step.
Process = Callable[[np.ndarray, Generator], Iterator[np.ndarray]]


def _noise(pace: np.ndarray, random: Generator) -> Iterator[np.ndarray]:
    while True:
        yield random.standard_t(3, len(pace))


def _drift(pace: np.ndarray, random: Generator) -> Iterator[np.ndarray]:
    memory = 1 - 0.005 * 20**pace
    level, kick = random.standard_normal(len(pace)), np.sqrt(1 - memory**2)
    while True:
        yield level
        level = memory * level + kick * random.standard_normal(len(pace))


def _slow_bits(pace: np.ndarray, random: Generator) -> Iterator[np.ndarray]:
    bits, chance = random.random(len(pace)) < 0.5, 0.01 * 10**pace
    while True:
        yield bits
        bits = bits ^ (random.random(len(pace)) < chance)


def _sinusoids(pace: np.ndarray, random: Generator) -> Iterator[np.ndarray]:
    phase, rate = random.uniform(0, 2 * np.pi, len(pace)), 0.01 * 50**pace
    for step in count():
        yield np.sin((phase + rate * step).astype(np.float32))


def _white_bits(pace: np.ndarray, random: Generator) -> Iterator[np.ndarray]:
    while True:
        yield random.random(len(pace)) < 0.5


_KINDS: dict[str, Process] = {
    "noise": _noise,
    "drift": _drift,
    "slow_bits": _slow_bits,
    "waves": _sinusoids,
    "white_bits": _white_bits,
}


class Clutter(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Flattens the observation, and shuffles it among `inputs` others, in equal parts of `kinds`.

    `noise` is Student's t with 3 degrees of freedom. `drift` is AR(1), with a memory of 10 to 200
    steps. `slow_bits` flip every 10 to 100 steps, and `white_bits` are drawn anew at each.
    `waves` are sinusoids with periods of 13 to 630 steps. Each is multiplied by a scale between
    1/`spread` and `spread`.

    Places, scales and paces follow from `layout`, and the values from the seed given to `reset`.
    `task_inputs` holds the places of the task's own entries. The space has no bounds, which would
    give those away.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        inputs: int = 1000,
        kinds: Sequence[str] = ("noise", "drift", "slow_bits", "waves"),
        spread: float = 100.0,
        layout: int = 0,
    ) -> None:
        require(
            isinstance(kinds, Sequence) and kinds and all(kind in [*_KINDS] for kind in kinds),
            f"kinds must be a list of one or more of {', '.join(_KINDS)}, not {kinds!r}.",
        )
        require(
            isinstance(env, gymnasium.Env) and env.observation_space.is_np_flattenable,
            "env must be a Gymnasium environment whose observations flatten to one array.",
        )
        inputs, spread = whole("inputs", inputs, 0), number("spread", spread, 1)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, inputs=inputs, kinds=list(kinds), spread=spread, layout=layout
        )
        super().__init__(env)
        task_width = spaces.flatdim(env.observation_space)
        fixed = np.random.default_rng(whole("layout", layout, 0))
        self._order = fixed.permutation(task_width + inputs)
        self._scales = np.r_[np.ones(task_width), spread ** fixed.uniform(-1, 1, inputs)]
        paces = np.array_split(fixed.random(inputs), len(kinds))
        self._paces = list(zip(kinds, paces, strict=True))
        self._random = np.random.default_rng()
        self._processes: list[Iterator[np.ndarray]] = []
        self.task_inputs: list[int] = self._order.argsort()[:task_width].tolist()
        self.observation_space = spaces.Box(-np.inf, np.inf, (task_width + inputs,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            # The task draws from the seed itself, and the same stream would leak its state.
            self._random = np.random.default_rng([seed, 1])
        self._processes = [_KINDS[kind](pace, self._random) for kind, pace in self._paces]
        return self._cluttered(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._cluttered(observation), reward, terminated, truncated, info

    def _cluttered(self, observation: Any) -> np.ndarray:
        task_values: Any = spaces.flatten(self.env.observation_space, observation)
        values = np.concatenate([task_values, *map(next, self._processes)]) * self._scales
        return values.astype(np.float32)[self._order]
