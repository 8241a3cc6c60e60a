"""The adapter for Gymnasium environments."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.base import Environment, Step
from torchlmdp.envs.copies import CopyCheck, first_reset, started_with_global_seed
from torchlmdp.envs.instances import action_space, make_instance, time_limit
from torchlmdp.envs.observations import MASK
from torchlmdp.envs.outcomes import legal_actions, stacked, started, stepped
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.envs.workers import Instances, Workers
from torchlmdp.errors import number, require, whole

_MOST_STEPS = 10_000  # Of an episode in an environment without a time limit.
_COMPARED_FOR_A_REBUILD = 12  # A layout that is one coin's flip escapes them one time in 2,000.
_UNREPEATABLE = (
    "The environment plays differently from the same seed, so this run cannot be repeated. Draw "
    "all randomness from self.np_random, and let nothing of an episode survive the next reset."
)
_OWN_LAYOUT = (
    "Instances of the environment differ in {}, so one of them plays every episode, and the policy "
    "and its return fit that instance alone. To learn for all layouts, draw one in each reset, "
    "from self.np_random."
)


class GymEnvironment(Environment):
    """Runs up to `copies` instances of a Gymnasium environment.

    `id` is a registered id, `module:id`, or a function that makes the environment; `kwargs` go to
    it. `horizon` defaults to its time limit. Every reset is seeded from the caller's generator.
    If instances differ in anything but that seed, or share state, one plays every episode.
    A mask in a Dict observation, in `info` or from `action_masks()` is obeyed, unless `action_mask`
    is false. `workers` above 1 share the instances among so many processes, with the same results.
    With `levels`, each entry of a Box action takes only so many evenly spaced values.
    """

    def __init__(
        self,
        id: str | Callable[..., gymnasium.Env],
        kwargs: Mapping[str, Any] | None = None,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        copies: int = 64,
        action_mask: bool = True,
        workers: int = 1,
        levels: int | None = None,
    ) -> None:
        self._copies = whole("copies", copies)
        self._processes = min(whole("workers", workers), self._copies)
        horizon = None if horizon is None else whole("horizon", horizon)
        require(
            kwargs is None or isinstance(kwargs, Mapping),
            f"kwargs must map names to values, as in +env.kwargs.size=9, not be {kwargs!r}.",
        )
        require(
            callable(id) or isinstance(id, str),
            f"id must be a registered id, or a function that makes the environment, not {id!r}.",
        )
        self._make = partial(make_instance, id, dict(kwargs or {}), horizon, action_mask)
        self._local = Instances(self._make)
        self._workers: Workers | None = None
        first = self._local.made[0] = self._make()
        spaces = first.observation_space, action_space(first)
        spec = EnvSpec.of(
            *spaces, time_limit(first, horizon), action_mask=action_mask, levels=levels
        )
        attributes, info = first_reset(first, None)
        self._levels = levels
        self._obeys_masks, self._mask_is_observed = action_mask, spec.masked
        self._mask_is_required = spec.masked or (action_mask and info.get(MASK) is not None)
        if self._mask_is_required and spec.terms is not None:  # A mask marks levels.
            spec = spec.with_terms(replace(spec.terms, smooth=False))
        self.spec = replace(
            spec,
            reward_range=None if reward_range is None else _checked_range(reward_range),
            masked=self._mask_is_required,
            # A wrapper may have reshaped the rows, and kept the metadata.
            action_rows=bool(first.metadata.get("action_rows"))
            and list(spec.observation.shape[:-1]) == [spec.num_actions],
        )
        self._check = CopyCheck(self._local, self._copies, attributes, self.spec, self._mask_of)
        self._running, self._step = [0], 0
        self._mask: Tensor | None = None
        self.warnings: list[str] = []

    @property
    def check_episodes(self) -> int:
        """The episodes that were started only to check the environment."""
        return 1 + self._check.resets

    @property
    def max_steps(self) -> int:
        return _MOST_STEPS if self.spec.open_ended else self.spec.horizon

    @property
    def max_batch(self) -> int:
        return min(self._copies, super().max_batch) if self._allows(1) else 1

    def batch_size(self, episodes: int) -> int:
        size = min(episodes, self.max_batch)
        return size if self._allows(size) else 1

    def _allows(self, count: int) -> bool:
        """Whether `count` instances can run side by side. The first call starts any workers."""
        if self._copies == 1 or self._workers is not None:  # Workers' are compared at their start.
            return True
        if self._check.allows(1 if self._processes > 1 else count) and self._processes > 1:
            self._workers = Workers(self._make, self._processes)
            self._check.compare(self._workers, range(self._copies))
            if not self._check.side_by_side:
                self._close_workers()
        differs = self._check.difference and _OWN_LAYOUT.format(self._check.difference)
        if (warning := differs if self._check.repeatable else _UNREPEATABLE) and not self.warnings:
            self.warnings.append(warning)
            warnings.warn(warning, stacklevel=1)
        return self._check.side_by_side

    def require_same_task(self) -> None:
        """Refuse to stand in for an earlier process's environment, if each instance is its own."""
        self.batch_size(_COMPARED_FOR_A_REBUILD)
        require(
            self._check.difference is None,
            f"Instances of the environment differ in {self._check.difference}, so the one that "
            "the run learned in cannot be made again. Draw its layout from a fixed seed. If the "
            "difference is no part of the task, add env.copies=1.",
        )

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        require(
            self._allows(episodes) or episodes == 1,
            f"Instances of the environment differ or share state, so {episodes} episodes cannot "
            "run at once. Reset no more than batch_size(episodes) of them.",
        )
        seeds = torch.randint(2**31 - 1, (episodes,), generator=generator).tolist()
        self._running, self._step = list(range(episodes)), 0
        move = started_with_global_seed if self._check.draws_globally else started
        outcomes = (self._workers or self._local).each(move, dict(enumerate(seeds)))
        observations, infos = zip(*outcomes, strict=True)
        return self._observe(observations, infos, [False] * episodes)

    def step(self, actions: Tensor) -> Step:
        self._step += 1
        taken = dict(zip(self._running, self.spec.listed_actions(actions), strict=True))
        outcomes = (self._workers or self._local).each(stepped, taken)
        observations, rewards, terminated, cut, infos = zip(*outcomes, strict=True)
        out_of_time = self._step == self.max_steps
        ended = [stop or flag or out_of_time for stop, flag in zip(terminated, cut, strict=True)]
        truncated = [end and not stop for end, stop in zip(ended, terminated, strict=True)]
        self._running = [index for index, end in zip(self._running, ended, strict=True) if not end]
        return Step(
            self._observe(observations, infos, ended),
            torch.from_numpy(np.array(rewards)),
            torch.from_numpy(np.array(terminated)),
            torch.from_numpy(np.array(truncated)),
        )

    def action_mask(self) -> Tensor | None:
        return self._mask

    def instance(self, index: int) -> gymnasium.Env:
        return self._local[index]

    def _observe(
        self, observations: Sequence[Any], infos: Sequence[Any], ended: Sequence[bool]
    ) -> Tensor:
        batch = stacked(self.spec.observation, observations, self._step)
        masks = list(map(self._mask_of, observations, infos))
        if self.spec.masked or any(mask is not None for mask in masks):
            self.spec.mark_masked()
            count = self.spec.num_actions
            if not self._mask_is_required:  # Without one at its reset, no mask means no limits.
                masks = [[1] * count if mask is None else mask for mask in masks]
            self._mask = legal_actions(masks, ended, count, self._step)
        return batch

    def _mask_of(self, observation: Any, info: Mapping[str, Any]) -> Any:
        if not self._obeys_masks:
            return None
        return (observation if self._mask_is_observed else info).get(MASK)

    def _filmed(self) -> "GymEnvironment":
        """One more instance of the task, which keeps a picture of every step for `render`."""
        modes = self.instance(0).metadata.get("render_modes", [])
        require("rgb_array" in modes, "The environment has no rgb_array among its render_modes.")

        def make() -> gymnasium.Env:
            return gymnasium.wrappers.RenderCollection(self._make(render_mode="rgb_array"))

        return GymEnvironment(
            make, None, self.spec.horizon, None, 1, self._obeys_masks, levels=self._levels
        )

    def close(self) -> None:
        self._local.close()
        self._close_workers()

    def _close_workers(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None


def check_copies(env: GymEnvironment) -> list[str]:
    """Check the instances of `env` now, as its first reset would → the warnings of that check."""
    env.batch_size(1)
    return list(env.warnings)


def _checked_range(bounds: Sequence[float]) -> list[float]:
    require(
        isinstance(bounds, Sequence) and len(bounds) == 2,
        f"reward_range must be [lowest, highest], not {bounds!r}.",
    )
    low = number("reward_range[0]", bounds[0], -torch.inf)
    return [low, number("reward_range[1]", bounds[1], low)]
