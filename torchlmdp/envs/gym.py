"""The adapter for Gymnasium environments."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from importlib.metadata import entry_points
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.base import Environment, Step
from torchlmdp.envs.outcomes import MASK, legal_actions, stacked, started, stepped
from torchlmdp.envs.spec import EnvSpec, layout
from torchlmdp.envs.texts import TextField
from torchlmdp.envs.workers import Instances, Workers
from torchlmdp.errors import InputError, number, require, whole

_OPEN_HORIZON = 1000  # Where the episodes of an environment without a time limit are cut.
_MOST_COMBINATIONS = 1024


class GymEnvironment(Environment):
    """Runs up to `copies` instances of a Gymnasium environment with discrete actions.

    `id` is a registered id, `module:id`, or a function that makes the environment; `kwargs` go to
    it. `horizon` defaults to `max_episode_steps`. Every reset is seeded from the caller's
    generator, so the instances must differ only through that seed; set `copies=1` otherwise.
    With `action_mask`, the mask of that name in a Dict observation or in `info` is obeyed.
    `workers` above 1 share the instances among so many processes, with the same results.
    """

    def __init__(
        self,
        id: str | Callable[..., gymnasium.Env],
        kwargs: Mapping[str, Any] | None = None,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        copies: int = 64,
        action_mask: bool = False,
        workers: int = 1,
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
        options = dict(kwargs or {})
        self._make = (
            partial(id, **options) if callable(id) else partial(_make, id, horizon, options)
        )
        self._local = Instances(self._make)
        self._workers: Workers | None = None
        self._stepping: Instances | Workers = self._local
        self._running, self._step = [0], 0
        first = self._local.made[0] = self._make()
        space, actions = first.observation_space, first.action_space
        combinations = _combinations(id, actions)
        self._obeys_masks, self._mask_is_observed = action_mask, _has_mask(space)
        # Only a reset shows whether `info` has a mask.
        self.resets = int(action_mask and not self._mask_is_observed)
        masked = MASK in started(first, 0)[1] if self.resets else bool(action_mask)
        horizon = horizon or (first.spec.max_episode_steps if first.spec else None)
        self.spec = EnvSpec(
            layout(space, [(MASK,)] if masked and self._mask_is_observed else []),
            int(actions.n) if combinations is None else len(combinations),  # type: ignore
            int(horizon or _OPEN_HORIZON),
            int(actions.start) if combinations is None else 0,  # type: ignore[attr-defined]
            None if reward_range is None else _checked_range(reward_range),
            masked,
            not horizon,
            combinations,
        )
        self._mask: Tensor | None = None
        self._mask_noticed = False
        seen = self.spec.observation
        labels: Any = iter([own for own in seen.labels or () if own])
        self._texts = {path: TextField(next(labels), next(labels)) for path in seen.texts}
        self.warnings: list[str] = []

    @property
    def max_batch(self) -> int:
        return min(self._copies, super().max_batch)

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        seeds = torch.randint(2**31 - 1, (episodes,), generator=generator).tolist()
        if self._processes > 1 and self._workers is None:
            self._workers = Workers(self._make, self._processes)
        return self.start(dict(enumerate(seeds)), self._workers)

    def start(self, seeds: Mapping[int, int], workers: Workers | None = None) -> Tensor:
        """Reset the instances whose numbers are the keys of `seeds`, here or on `workers`."""
        self._stepping, self._running, self._step = workers or self._local, list(seeds), 0
        self.resets += len(seeds)
        observations, infos = zip(*self._stepping.each(started, seeds), strict=True)
        return self._observe(observations, infos, [False] * len(seeds))

    def step(self, actions: Tensor) -> Step:
        self._step += 1
        own = self.spec.own_actions(actions)
        taken = own.tolist() if self.spec.combinations is None else own.numpy()
        outcomes = self._stepping.each(stepped, dict(zip(self._running, taken, strict=True)))
        observations, rewards, terminated, cut, infos = zip(*outcomes, strict=True)
        out_of_time = self._step == self.spec.horizon
        ended = [stop or flag or out_of_time for stop, flag in zip(terminated, cut, strict=True)]
        self._running = [index for index, end in zip(self._running, ended, strict=True) if not end]
        return Step(
            self._observe(observations, infos, ended),
            torch.tensor(rewards, dtype=torch.float64),
            torch.tensor(terminated),
            torch.tensor([end and not stop for end, stop in zip(ended, terminated, strict=True)]),
        )

    def action_mask(self) -> Tensor | None:
        return self._mask

    def instance(self, index: int) -> gymnasium.Env:
        return self._local[index]

    def _observe(self, observations: Sequence[Any], infos: Sequence[Any], ended: Any) -> Tensor:
        batch = stacked(self.spec.observation, observations, self._step)
        if self.spec.masked:
            masks = [each.get(MASK) for each in (observations if self._mask_is_observed else infos)]
            self._mask = legal_actions(masks, ended, self.spec.num_actions, self._step)
        elif not self._mask_noticed and (self._mask_is_observed or any(MASK in i for i in infos)):
            require(
                not self._obeys_masks,
                f"The environment gave an {MASK} at step {self._step}, but none at its first "
                f"reset. Put one in the info of every reset too, or set env.{MASK}=false.",
            )
            self._mask_noticed = True
            notice = f"The environment's {MASK} is not obeyed. To obey it, set env.{MASK}=true."
            warnings.warn(notice, stacklevel=1)
        self._watch_text(observations)
        return batch

    def _watch_text(self, observations: Sequence[Any]) -> None:
        for path, field in self._texts.items():
            for text in {reduce(getitem, path, observation) for observation in observations}:
                if doubt := field.note(text):
                    self.warnings.append(f"The observation's text at {list(path)} {doubt}")
                    warnings.warn(self.warnings[-1], stacklevel=1)

    def _filmed(self) -> "GymEnvironment":
        """One more instance of the task, which keeps a picture of every step for `render`."""
        modes = self.instance(0).metadata.get("render_modes", [])
        require("rgb_array" in modes, "The environment has no rgb_array among its render_modes.")

        def make() -> gymnasium.Env:
            return gymnasium.wrappers.RenderCollection(self._make(render_mode="rgb_array"))

        return GymEnvironment(make, None, self.spec.horizon, None, 1, self._obeys_masks)

    def close(self) -> None:
        self._local.close()
        if self._workers is not None:
            self._workers.close()
            self._workers = None


def _has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def _combinations(id: object, actions: spaces.Space) -> Tensor | None:
    """[A, ...]: every action of a space whose actions are several numbers."""
    if isinstance(actions, spaces.Discrete):
        return None
    require(
        isinstance(actions, spaces.MultiDiscrete | spaces.MultiBinary),
        f"id {id} has the action space {actions}, and only Discrete actions work, or MultiDiscrete "
        "and MultiBinary ones. Wrap it: gymnasium.wrappers.DiscretizeAction turns a Box into one.",
    )
    bounds = layout(actions)
    lows, highs = bounds.low.long().tolist(), bounds.high.long().tolist()
    choices = [range(low, high + 1) for low, high in zip(lows, highs, strict=True)]
    count = math.prod(map(len, choices))
    require(
        count <= _MOST_COMBINATIONS,
        f"id {id} has {count:,} combinations of actions, and the most is {_MOST_COMBINATIONS:,}. "
        "Offer fewer with an action wrapper.",
    )
    listed = np.array(list(itertools.product(*choices)))
    return torch.from_numpy(listed).to(bounds.dtype).view(count, *bounds.shape)


def _make(name: str, horizon: int | None, options: dict[str, Any], **more: Any) -> gymnasium.Env:
    module = name.rpartition(":")[0]
    require(
        "/" not in module and not module.endswith(".py"),
        f"id {name} names a file. Name its module, as in my_module:MyEnv-v0, and run from that "
        "file's folder or add the folder to PYTHONPATH.",
    )
    family, slash, _ = name.partition("/")
    if slash and not any(each.namespace == family for each in gymnasium.registry.values()):
        for plugin in entry_points(group="gymnasium.envs", name=family):
            plugin.load()()  # Such as MinAtar's, which Gymnasium no longer loads by itself.
    # The horizon replaces the registered time limit, which might otherwise cut episodes first.
    limit: dict[str, Any] = {} if horizon is None else {"max_episode_steps": horizon}
    try:
        return gymnasium.make(name, **(options | limit | more))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(f"id {name} cannot be made: {error}") from error
    except TypeError as error:
        if not re.search("unexpected keyword argument|missing .* required", str(error)):
            raise  # A fault inside the user's constructor, which needs its traceback.
        raise InputError(f"kwargs {options} do not suit {name}: {error}") from error


def _checked_range(bounds: Sequence[float]) -> list[float]:
    require(
        isinstance(bounds, Sequence) and len(bounds) == 2,
        f"reward_range must be [lowest, highest], not {bounds!r}.",
    )
    low = number("reward_range[0]", bounds[0], -torch.inf)
    return [low, number("reward_range[1]", bounds[1], low)]
