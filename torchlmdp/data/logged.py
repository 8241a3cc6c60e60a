"""Logged transitions as plain arrays: read from the user, or collected for someone else's use."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset, Frames, Transitions
from torchlmdp.data.matching import keys
from torchlmdp.data.readers import arrays
from torchlmdp.data.readers.dataframe import column_layout, read_frame
from torchlmdp.data.rounding import rounding_warnings
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.envs.columns import Label, codes, column_names, is_frame
from torchlmdp.envs.outcomes import MASK, observed_mask
from torchlmdp.envs.spec import EnvSpec, ObservationSpec, Space
from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.declared import declared_space
from torchlmdp.policies.base import Policy, known_probabilities, require_same_spaces

_EPISODE_FIELDS = "observations", "actions", "rewards", "terminations"
_TRANSITION = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
_ROWS = *_TRANSITION, "steps", "propensities", "masks", "next_masks"


class LoggedData:
    """n transitions, checked and held as CPU tensors under the names of the arguments.

    Observations are [n, *shape]; Dict and Tuple batches need their `space`. The others are [n].
    Sparse observations [n, d], of SciPy or torch, are held as sparse tensors.
    `actions` are the environment's own. `truncated` marks an episode that was cut short.
    `steps` count from 0 in each episode, and are needed only if the rows are not in episode order.
    `propensities` are the probabilities with which the actions were chosen. `masks` and
    `next_masks` [n, A] mark the legal actions, and default to an `action_mask` in the observations.
    `horizon` is the task's time limit, which matters if no episode reached it.
    """

    labels: list[Label] | None = None  # What the actions 0, 1, … stand for.
    mask_columns: list[str] | None = None
    blind: Tensor | None = None  # [n]: the cut rows whose next observation is only a stand-in.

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
        propensities: Any = None,
        masks: Any = None,
        next_masks: Any = None,
        horizon: int | None = None,
    ) -> None:
        self.space = None if space is None else ObservationSpec.of(space)
        if column_names(observations) and (self.space is None or not any(self.space.paths)):
            next_observations = _named_like(observations, next_observations)
            self.space = _with_columns(self.space, observations, next_observations)
        self.observations = arrays.as_observations("observations", observations, self.space)
        self.next_observations = arrays.as_observations(
            "next_observations", next_observations, self.space
        )
        if self.observations.is_sparse != self.next_observations.is_sparse:
            self.observations = self.observations.to_dense()
            self.next_observations = self.next_observations.to_dense()
        size, shape = len(self.observations), list(self.observations.shape)
        require(size, "observations is empty. Give at least one transition.")
        require(
            list(self.next_observations.shape) == shape,
            f"next_observations has the shape {list(self.next_observations.shape)}, "
            f"but observations has {shape}.",
        )
        if not self.observations.is_sparse:
            for message in rounding_warnings([self.observations], self.space):
                warnings.warn(message, stacklevel=2)
        self.actions = arrays.as_integers("actions", actions, size)
        self.rewards = arrays.as_column("rewards", rewards, size).double()
        self.terminated = arrays.as_flags("terminated", terminated, size)
        cut = torch.zeros(size) if truncated is None else truncated
        self.truncated = arrays.as_flags("truncated", cut, size) & ~self.terminated
        self.steps = None if steps is None else arrays.as_integers("steps", steps, size)
        require(self.steps is None or self.steps.min() >= 0, "steps must count from 0.")
        self.horizon = None if horizon is None else whole("horizon", horizon)
        self.propensities = None
        if propensities is not None:
            self.propensities = arrays.as_propensities(propensities, size)
        if masks is None:
            require(next_masks is None, "next_masks needs masks too.")
            masks = observed_mask(self.space, observations, self.observations)
            next_masks = observed_mask(self.space, next_observations, self.next_observations)
        self.masks = self.next_masks = None
        if masks is not None:
            self.masks = arrays.as_masks("masks", masks, size)
            if next_masks is None:
                ended = self.terminated | self.truncated
                require(
                    follows(self)[~ended[:-1]].all(),
                    "masks needs next_masks too, as the rows are not in episode order.",
                )
                ended[-1] = True
                next_masks = self.masks.roll(-1, 0) | ended[:, None]
            self.next_masks = arrays.as_masks("next_masks", next_masks, size)
            require(self.masks.shape == self.next_masks.shape, "next_masks must match masks.")

    def __len__(self) -> int:
        return len(self.rewards)

    @staticmethod
    def from_episodes(episodes: Iterable[Any], space: Space | None = None) -> "LoggedData":
        """From episodes of any lengths T, each a mapping or an object with these fields.

        `observations` is [T + 1, *shape]. `actions`, `rewards` and `terminations` are [T].
        It may have `propensities` [T], and `masks` [T + 1, A] or an `action_mask` in its `infos`.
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
        joined = {}
        for name in _ROWS:
            given = [getattr(part, name) is not None for part in parts]
            require(len(set(given)) == 1, f"Only some of the episodes have {name}.")
            if given[0]:
                joined[name] = torch.cat([getattr(part, name) for part in parts])
        return LoggedData(**joined, space=space or parts[0].space)  # type: ignore[arg-type]

    @staticmethod
    def from_frame(
        frame: Any,
        episode: Any = "episode",
        action: Any = "action",
        reward: Any = "reward",
        *,
        step: Any = None,
        observations: Sequence[Any] | None = None,
        terminated: Any = None,
        truncated: Any = None,
        propensity: Any = None,
        mask: Any = None,
        horizon: int | None = None,
    ) -> "LoggedData":
        """From a pandas DataFrame with a row for each decision. The arguments name its columns.

        `step` orders an episode's rows, and the next row is a row's successor. An episode ends
        with its last row, unless `terminated` or `truncated` says that it was cut. `observations`
        defaults to every other column. `mask` maps each action to the column that says if it was
        legal. A column with the name of a keyword is used without being named.
        """
        roles = {"episode": episode, "action": action, "reward": reward, "step": step}
        roles |= {"terminated": terminated, "truncated": truncated}
        roles |= {"propensity": propensity, "mask": mask}
        arguments, attributes = read_frame(frame, observations, roles)
        data = LoggedData(**arguments, horizon=horizon)
        vars(data).update(attributes)
        return data

    @staticmethod
    def from_minari(dataset: Any) -> "LoggedData":
        """From a data set with Discrete actions, as `minari.load_dataset` returns it."""
        require(
            hasattr(dataset, "iterate_episodes"),
            f"dataset is a {type(dataset).__name__}. Pass what minari.load_dataset returns.",
        )
        require(
            isinstance(dataset.action_space, spaces.Discrete),
            f"dataset has the action space {dataset.action_space}, and only Discrete ones work.",
        )
        data = LoggedData.from_episodes(dataset.iterate_episodes(), dataset.observation_space)
        data.horizon = getattr(dataset.env_spec, "max_episode_steps", None)
        return data


def require_log(data: object) -> None:
    require(
        isinstance(data, LoggedData),
        f"data is a {type(data).__name__}. Put the arrays in a torchlmdp.algorithms.LoggedData, "
        "or a DataFrame through LoggedData.from_frame.",
    )


def checked_discount(discount: Any) -> float | None:
    if discount is not None:
        discount = number("discount", discount, 0, 1)
        require(discount < 1, "discount must be below 1, or None.")
    return discount


def require_every_step(steps: Tensor) -> None:
    seen = steps.unique()
    require(
        len(seen) == seen[-1] + 1,
        f"steps has no row for step {int((seen == torch.arange(len(seen))).sum())}, but has later "
        "ones. Count from 0 in each episode.",
    )


def action_numbers(data: LoggedData, spec: EnvSpec) -> Tensor:
    """[n]: the logged actions, counted from 0 among those of `spec`."""
    actions, first = data.actions, spec.first_action
    if spec.labels is not None or data.labels is not None:
        known = spec.labels or range(first, first + spec.num_actions)
        own = data.labels or actions.unique().tolist()
        places = actions if data.labels else actions.unique(return_inverse=True)[1]
        return torch.from_numpy(codes("The log's action", own, known))[places]
    outside = ((actions < first) | (actions >= first + spec.num_actions)).nonzero().flatten()
    if len(outside):
        raise InputError(
            f"actions[{outside[0]}] is {actions[outside[0]]}, outside {first} to "
            f"{first + spec.num_actions - 1}. Pass the action space to fit_offline as actions=."
        )
    return actions - first


def follows(data: LoggedData) -> Tensor:
    """[n − 1]: whether the next row starts where each row arrives."""
    if data.observations.is_sparse:
        return keys(data.next_observations.double())[:-1] == keys(data.observations.double())[1:]
    return (data.next_observations[:-1] == data.observations[1:]).flatten(1).all(1)


def episode_steps(data: LoggedData) -> Tensor:
    """[n]: `steps` if they were given, and otherwise as the order of the rows shows them."""
    if data.steps is not None:
        return data.steps
    ended = (data.terminated | data.truncated)[:-1]
    broken = (~follows(data) & ~ended).nonzero().flatten().tolist()
    if broken:
        raise InputError(
            f"observations[{broken[0] + 1}] does not follow from the row before, which ends no "
            "episode. Mark cut episodes in truncated, or give steps for rows in another order."
        )
    rows = torch.arange(len(data))
    return rows - (rows * torch.nn.functional.pad(ended, (1, 0))).cummax(0).values


def as_dataset(data: LoggedData, space: ObservationSpec, steps: Tensor, actions: Tensor) -> Dataset:
    """The log as a learner stores it, with these `actions`, which count from 0."""
    seen = (recoded(x, data.space, space) for x in (data.observations, data.next_observations))
    frames = Frames.of([space.batch(each) for each in seen])
    rows = torch.arange(len(data))
    columns = steps, actions, data.rewards, data.terminated, data.truncated
    return Dataset([Transitions(frames, rows, rows + len(data), *columns)])


def layout_of(data: LoggedData, featurizer: nn.Module) -> ObservationSpec:
    """The space that `featurizer` reads, or that of the log."""
    shape, dtype = data.observations.shape[1:], data.observations.dtype
    layout = declared_space(featurizer) or data.space
    if layout is None:
        box = spaces.Box(0, 1, shape, torch.empty(0, dtype=dtype).numpy().dtype.type)
        layout = ObservationSpec.of(box)  # A policy reads only the shape and the dtype.
    if layout.columns and data.space and data.space.columns:
        return layout
    require(
        layout.size == shape.numel() and (len(shape) == 1 or list(layout.shape) == list(shape)),
        f"observations each have the shape {list(shape)}, but featurizer reads "
        f"{list(layout.shape)}.",
    )
    if data.space is None or data.space.columns is None or any(layout.paths):
        return layout
    return replace(layout, columns=data.space.columns, labels=data.space.labels)


def recoded(batch: Tensor, source: ObservationSpec | None, target: ObservationSpec) -> Tensor:
    """A batch with the columns and labels of `source`, in those of `target`, if both have names."""
    named = target.columns is not None or any(target.paths)
    if source is None or source.columns is None or not named:
        return batch
    names = target.names
    if (list(source.columns), source.labels) == (names, target.labels):
        return batch
    entries = batch.to_dense().flatten(1).T.numpy()
    table: dict[str, Any] = dict(zip(source.columns, entries, strict=True))
    for name, labels in zip(source.columns, source.labels or (), strict=False):
        if labels is not None:
            table[name] = np.array(labels, object)[table[name].astype(int)]
    return replace(target, columns=names).batch(table)


def shaped(batch: Tensor, space: ObservationSpec) -> Tensor:
    """`space.batch`, but a sparse batch that has the shape already stays sparse."""
    fits = batch.is_sparse and batch.shape[1:] == tuple(space.shape)
    return batch if fits else space.batch(batch)


def collect(env: Environment, policy: Policy, episodes: int, seed: int = 0) -> LoggedData:
    """Run `policy`, such as a cover, for `episodes` episodes. The rows are in episode order.

    The log has any masks, and the propensities of a uniform or greedy policy.
    """
    require_same_spaces(policy, spec_of(env).observation, env.spec.num_actions)
    episodes = whole("episodes", episodes)
    sampler = Sampler(env, episodes, torch.Generator().manual_seed(whole("seed", seed, 0)))
    pieces = [by_episode(piece) for piece in sampler.rollout(policy, episodes).pieces]
    names = *_TRANSITION, "steps"
    joined = {name: torch.cat([getattr(piece, name) for piece in pieces]) for name in names}
    if env.spec.masked:
        for name, which in ("masks", "before"), ("next_masks", "after"):
            joined[name] = torch.cat([p.frames.legal[getattr(p, which)] for p in pieces])  # type: ignore[index]
    propensities = _propensities(policy, joined)
    joined["actions"] += env.spec.first_action
    return LoggedData(
        **joined, space=env.spec.observation, propensities=propensities, horizon=env.spec.horizon
    )


@torch.no_grad()
def _propensities(policy: Policy, log: Mapping[str, Tensor]) -> Tensor | None:
    steps = log["steps"]
    probabilities = torch.empty(len(steps), dtype=torch.float64)
    for step, rows in enumerate(steps.argsort().split(steps.bincount().tolist())):
        legal = log["masks"][rows] if "masks" in log else None
        known = known_probabilities(policy, log["observations"][rows], step, legal)
        if known is None:
            return None
        probabilities[rows] = known.gather(1, log["actions"][rows, None])[:, 0]
    # Rounding in a batch of another size may have turned a near tie the other way.
    return probabilities if probabilities.all() else None


def by_episode(piece: Transitions) -> Transitions:
    """The same transitions, in episode order."""
    owners = torch.arange(len(piece.frames.data))  # The frame at which each frame's episode began.
    for step in piece.steps.unique():
        rows = piece.steps == step
        owners[piece.after[rows]] = owners[piece.before[rows]]
    return piece[owners[piece.before].argsort(stable=True)]


def _episode(episode: Any, space: Space | None) -> LoggedData:
    def read(name: str) -> Any:
        return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)

    fields = list(map(read, _EPISODE_FIELDS))
    for name, field in zip(_EPISODE_FIELDS, fields, strict=True):
        require(field is not None, f"{name} is missing. Give {', '.join(_EPISODE_FIELDS)}.")
    observations, actions, rewards, terminations = fields
    layout = None if space is None else ObservationSpec.of(space)
    seen = arrays.as_observations("observations", observations, layout).to_dense()
    length = arrays.as_tensor("actions", actions).shape[0]
    require(
        len(seen) == length + 1,
        f"observations has {len(seen)} rows for {length} actions. It needs one more than them.",
    )
    steps = torch.arange(length)
    last = steps == length - 1
    infos, extras = read("infos"), {"propensities": read("propensities")}
    noted = infos.get(MASK) if isinstance(infos, Mapping) else None
    for masks in read("masks"), observed_mask(layout, observations, seen), noted:
        if masks is not None:
            masks = arrays.as_masks("masks", masks, length + 1)
            extras |= {"masks": masks[:-1], "next_masks": masks[1:]}
            break
    return LoggedData(
        seen[:-1], actions, rewards, seen[1:], terminations, last, steps=steps, **extras
    )


def _named_like(observations: Any, following: Any) -> Any:
    """`following` under the column names of `observations`, which may differ by a `next`."""
    names, own = column_names(observations) or [], column_names(following)
    if own is None or set(names) <= set(own) or len(own) != len(names):
        return following
    bare = [name if name in names else re.sub("^next_?|_?next$", "", name) for name in own]
    if set(bare) != set(names):
        pairs = zip(bare, names, strict=True)
        require(
            all(given == name or given not in names for given, name in pairs),
            f"next_observations has the columns {own}, which do not match {names}.",
        )
        bare = names
    return following.set_axis(bare, axis=1)


def _with_columns(space: ObservationSpec | None, frame: Any, following: Any) -> ObservationSpec:
    import pandas as pd

    if space is not None:
        names = column_names(frame)
        unnamed = space.columns is None and space.size == frame.shape[1]
        return replace(space, columns=names) if unnamed else space
    same = is_frame(following) and {*following.columns} == {*frame.columns}
    layout = column_layout(pd.concat([frame, following]) if same else frame)
    # The next observations may then be beyond the bounds and the dtype of these.
    return layout if same else replace(layout, dtype=torch.float64)
