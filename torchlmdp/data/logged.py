"""Logged transitions as plain arrays: read from the user, or collected for someone else's use."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchlmdp.data.experience import Experience, Frames, Transitions
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.envs.spec import ObservationSpec, Space
from torchlmdp.errors import InputError, require, whole
from torchlmdp.features.declared import declared_space
from torchlmdp.policies.base import Policy, require_same_spaces

_EPISODE_FIELDS = "observations", "actions", "rewards", "terminations"


class LoggedData:
    """n transitions, checked and held as CPU tensors under the names of the arguments.

    Observations are [n, *shape]; Dict and Tuple batches need their `space`. The others are [n].
    `actions` are the environment's own. `truncated` marks an episode that was cut short.
    `steps` count from 0 in each episode, and are needed only if the rows are not in episode order.
    """

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        steps: Any = None,
        space: Space | None = None,
    ) -> None:
        self.space = None if space is None else ObservationSpec.of(space)
        self.observations = _frames("observations", observations, self.space)
        self.next_observations = _frames("next_observations", next_observations, self.space)
        size, shape = len(self.observations), list(self.observations.shape)
        require(size, "observations is empty. Give at least one transition.")
        require(
            list(self.next_observations.shape) == shape,
            f"next_observations has the shape {list(self.next_observations.shape)}, "
            f"but observations has {shape}.",
        )
        self.actions = _integers("actions", actions, size)
        self.rewards = _column("rewards", rewards, size).double()
        self.terminated = _flags("terminated", terminated, size)
        cut = torch.zeros(size) if truncated is None else truncated
        self.truncated = _flags("truncated", cut, size) & ~self.terminated
        self.steps = None if steps is None else _integers("steps", steps, size)
        require(self.steps is None or self.steps.min() >= 0, "steps must count from 0.")

    def __len__(self) -> int:
        return len(self.rewards)

    @staticmethod
    def from_episodes(episodes: Iterable[Any], space: Space | None = None) -> "LoggedData":
        """From episodes of any lengths T, each a mapping or an object with these fields.

        `observations` is [T + 1, *shape]. `actions`, `rewards` and `terminations` are [T].
        """
        parts = []
        for index, episode in enumerate(episodes):
            try:
                parts.append(_episode(episode, space))
            except InputError as error:
                raise InputError(f"episodes[{index}]: {error}") from error
            shapes = [list(part.observations.shape[1:]) for part in (parts[0], parts[-1])]
            require(
                shapes[0] == shapes[1],
                f"episodes[{index}]: each observation has the shape {shapes[1]}, not {shapes[0]}.",
            )
        require(parts, "episodes is empty. Give at least one.")
        names = vars(parts[0]).keys() - {"space"}
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return LoggedData(**joined, space=space)


def episode_steps(data: LoggedData) -> Tensor:
    """[n]: `steps` if they were given, and otherwise as the order of the rows shows them."""
    if data.steps is not None:
        return data.steps
    ended = (data.terminated | data.truncated)[:-1]
    jumps = data.next_observations[:-1] != data.observations[1:]
    broken = (jumps.flatten(1).any(1) & ~ended).nonzero().flatten().tolist()
    if broken:
        raise InputError(
            f"observations[{broken[0] + 1}] does not follow from the row before, which ends no "
            "episode. Mark cut episodes in truncated, or give steps for rows in another order."
        )
    rows = torch.arange(len(data))
    return rows - (rows * torch.nn.functional.pad(ended, (1, 0))).cummax(0).values


def as_experience(
    data: LoggedData, space: ObservationSpec, steps: Tensor, first: int
) -> Experience:
    """The log as a learner stores it, with the action `first` counted as 0."""
    frames = Frames.of([space.batch(x) for x in (data.observations, data.next_observations)])
    rows = torch.arange(len(data))
    columns = steps, data.actions - first, data.rewards, data.terminated, data.truncated
    experience = Experience()
    experience.extend([Transitions(frames, rows, rows + len(data), *columns)])
    return experience


def layout_of(data: LoggedData, featurizer: nn.Module) -> ObservationSpec:
    """The space that `featurizer` reads, or that of the log."""
    shape = data.observations.shape[1:]
    layout = declared_space(featurizer) or data.space
    if layout is None:
        box = spaces.Box(0, 1, shape, data.observations[:0].numpy().dtype.type)
        layout = ObservationSpec.of(box)  # A policy reads only the shape and the dtype.
    require(
        layout.size == shape.numel() and (len(shape) == 1 or list(layout.shape) == list(shape)),
        f"observations each have the shape {list(shape)}, but featurizer reads "
        f"{list(layout.shape)}.",
    )
    return layout


def collect(env: Environment, policy: Policy, episodes: int, seed: int = 0) -> LoggedData:
    """Run `policy`, such as a cover, for `episodes` episodes. The rows are in episode order."""
    require_same_spaces(policy, spec_of(env).observation, env.spec.num_actions)
    episodes = whole("episodes", episodes)
    sampler = Sampler(env, episodes, torch.Generator().manual_seed(whole("seed", seed, 0)))
    pieces = [by_episode(piece) for piece in sampler.rollout(policy, episodes).pieces]
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    joined = {n: torch.cat([getattr(piece, n) for piece in pieces]) for n in (*names, "steps")}
    joined["actions"] += env.spec.first_action
    return LoggedData(**joined, space=env.spec.observation)


def by_episode(piece: Transitions) -> Transitions:
    """The same transitions, in episode order."""
    owners = torch.arange(len(piece.frames.data))  # The frame at which each frame's episode began.
    for step in piece.steps.unique():
        rows = piece.steps == step
        owners[piece.after[rows]] = owners[piece.before[rows]]
    return piece[owners[piece.before].argsort(stable=True)]


def _episode(episode: Any, space: Space | None) -> LoggedData:
    fields = [
        episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
        for name in _EPISODE_FIELDS
    ]
    for name, field in zip(_EPISODE_FIELDS, fields, strict=True):
        require(field is not None, f"{name} is missing. Give {', '.join(_EPISODE_FIELDS)}.")
    seen = _frames("observations", fields[0], None if space is None else ObservationSpec.of(space))
    length = _tensor("actions", fields[1]).shape[0]
    require(
        len(seen) == length + 1,
        f"observations has {len(seen)} rows for {length} actions. It needs one more than them.",
    )
    steps = torch.arange(length)
    last = steps == length - 1
    return LoggedData(seen[:-1], fields[1], fields[2], seen[1:], fields[3], last, steps=steps)


def _tensor(name: str, values: Any) -> Tensor:
    try:
        # A copy, because torch cannot view a reversed or read-only array.
        array = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be one array of numbers. For Dict or Tuple observations give space=, "
            "and for episodes of different lengths use LoggedData.from_episodes."
        ) from error
    require(array.ndim, f"{name} must have a row for each transition, not be a single number.")
    if array.is_floating_point():
        flawed = (~array.isfinite()).nonzero()
        if len(flawed):
            raise InputError(f"{name}{flawed[0].tolist()} is NaN or infinite. Drop or mend it.")
    return array.detach().cpu()


def _frames(name: str, values: Any, space: ObservationSpec | None) -> Tensor:
    if space is None:
        frames = _tensor(name, values)
        return frames[:, None] if frames.ndim == 1 else frames
    if not any(space.paths):
        values = _tensor(name, values)  # A cast to the space's integers would hide a NaN.
    try:
        frames = space.batch(values)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} does not match space: {error}") from error
    return _tensor(name, frames)


def _column(name: str, values: Any, size: int) -> Tensor:
    column = _tensor(name, values)
    require(
        column.shape in ((size,), (size, 1)),
        f"{name} has the shape {list(column.shape)}, but must be [{size}]: one number for each row "
        "of observations.",
    )
    return column.flatten()


def _integers(name: str, values: Any, size: int) -> Tensor:
    column = _column(name, values, size)
    require((column == column.long()).all(), f"{name} must be whole numbers.")
    return column.long()


def _flags(name: str, values: Any, size: int) -> Tensor:
    column = _column(name, values, size)
    require(((column == 0) | (column == 1)).all(), f"{name} must be true or false.")
    return column.bool()
