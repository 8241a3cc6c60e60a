"""Logged transitions as checked arrays, and what their order and layout show."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchlmdp.data.matching import row_fingerprints
from torchlmdp.envs.base import Environment
from torchlmdp.envs.columns import column_names, is_frame
from torchlmdp.envs.labels import Label
from torchlmdp.envs.observations import ObservationSpec, Space
from torchlmdp.envs.outcomes import observed_mask
from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.declared import declared_space
from torchlmdp.features.selected import real_space
from torchlmdp.logs.actions import read_actions, require_legal
from torchlmdp.logs.propensities import checked_propensities
from torchlmdp.logs.readers import arrays
from torchlmdp.logs.readers.dataframe import paired_frames, read_frame
from torchlmdp.logs.readers.episodes import read_episodes
from torchlmdp.logs.readers.rollouts import read_rollouts
from torchlmdp.policies.base import Policy
from torchlmdp.policies.masks import in_action_order


class LoggedData:
    """n transitions, checked and held as CPU tensors under the names of the arguments.

    Observations are [n, *shape]; Dict and Tuple batches need their `space`. The others are [n].
    Sparse observations [n, d], of SciPy or torch, are held as sparse tensors.
    `actions` are the user's: whole numbers, labels, or [n, ...] if each is several numbers. Labels
    and listed combinations are held as indices into `action_set`. Real-valued actions need their
    Box as `action_space`. `truncated` marks an episode that was cut short.
    `steps` count from 0 in each episode, and are needed only if the rows are not in episode order.
    `propensities` are the probabilities with which the actions were chosen, or the densities of
    real-valued ones. `masks` and `next_masks` [n, A] mark the legal actions, and default to an
    `action_mask` in the observations.
    `horizon` is the task's time limit, which matters if no episode reached it.
    """

    labels: Sequence[Label] | None = None  # What the actions 0, 1, … stand for.
    mask_columns: list[str] | None = None
    blind: Tensor | None = None  # [n]: the cut rows whose next observation is only a stand-in.
    frame_rows: Tensor | None = None  # [n]: each row's position in the frame of `from_frame`.
    frame_length: int | None = None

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
        action_space: Any = None,
        propensities: Any = None,
        masks: Any = None,
        next_masks: Any = None,
        horizon: int | None = None,
    ) -> None:
        self.space = None if space is None else ObservationSpec.of(space).named_by(observations)
        named = is_frame(observations) and column_names(observations) is not None
        if named and (self.space is None or not any(self.space.paths)):
            next_observations, self.space = paired_frames(
                observations, next_observations, self.space
            )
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
        self.actions, self.action_set = read_actions(actions, action_space, size)
        self.labels = None if self.action_set is None else self.action_set.labels
        self.rewards = arrays.as_column("rewards", rewards, size).double()
        self.terminated = arrays.as_flags("terminated", terminated, size)
        cut = torch.zeros(size) if truncated is None else truncated
        self.truncated = arrays.as_flags("truncated", cut, size) & ~self.terminated
        self.steps = None if steps is None else arrays.as_integers("steps", steps, size)
        require(self.steps is None or self.steps.min() >= 0, "steps must count from 0.")
        self.horizon = None if horizon is None else whole("horizon", horizon)
        self.propensities = None
        if propensities is not None:
            self.propensities = checked_propensities(propensities, self.actions, self.action_set)
        if masks is None:
            require(next_masks is None, "next_masks needs masks too.")
            masks = observed_mask(self.space, observations, self.observations)
            next_masks = observed_mask(self.space, next_observations, self.next_observations)
        self.masks = self.next_masks = None
        if masks is not None:
            known = self.action_set.values() if self.action_set else None
            self.mask_columns = column_names(masks)
            masks, next_masks = (
                in_action_order(x, known, self.mask_columns) for x in (masks, next_masks)
            )
            self.masks = arrays.as_masks("masks", masks, size)
            self.next_masks = self._next_masks(self.masks, next_masks)
            require_legal(self, self.masks)

    def _next_masks(self, masks: Tensor, given: Any) -> Tensor:
        if given is None:
            ended = self.terminated | self.truncated
            require(
                follows(self)[~ended[:-1]].all(),
                "masks needs next_masks too, as the rows are not in episode order.",
            )
            ended[-1] = True
            given = masks.roll(-1, 0) | ended[:, None]
        following = arrays.as_masks("next_masks", given, len(self))
        require(masks.shape == following.shape, "next_masks must match masks.")
        return following | ~following.any(1, keepdim=True)  # A last one may allow nothing.

    def __len__(self) -> int:
        return len(self.rewards)

    @staticmethod
    def from_episodes(
        episodes: Iterable[Any], space: Space | None = None, action_space: Any = None
    ) -> "LoggedData":
        """From episodes of any lengths T, each a mapping or an object with these fields.

        `observations` is [T + 1, *shape]. `actions`, `rewards` and `terminations` are [T].
        It may have `propensities` [T], and `masks` [T + 1, A] or an `action_mask` in its `infos`.
        """
        return LoggedData(**read_episodes(episodes, space, action_space))

    @staticmethod
    def from_frame(
        frame: Any,
        episode: Any = "episode",
        action: Any = "action",
        reward: Any = "reward",
        *,
        step: Any = None,
        observations: Sequence[Any] | None = None,
        next_observations: Sequence[Any] | None = None,
        terminated: Any = None,
        truncated: Any = None,
        propensity: Any = None,
        mask: Any = None,
        action_space: Any = None,
        horizon: int | None = None,
    ) -> "LoggedData":
        """From a pandas DataFrame with a row for each decision. The arguments name its columns.

        `observations` is required: the columns that were known before the action, or [] for none.
        `episode=None` makes each row a whole episode. Otherwise `step` orders an episode's rows,
        and a row's successor is the next one, or is in `next_observations`. `terminated` and
        `truncated` say how episodes stopped, as columns or as a bool for all. `mask` maps each
        action to the column that says if it was legal. Columns named exactly step, terminated,
        truncated, propensity or action_mask need no keyword, and no other column is read. `action`
        may list a column for each entry of an action. Real numbers need a Box as `action_space`.
        """
        roles = {"episode": episode, "action": action, "reward": reward, "step": step}
        roles |= {"observations": observations, "next_observations": next_observations}
        roles |= {"terminated": terminated, "truncated": truncated}
        roles |= {"propensity": propensity, "mask": mask}
        if episode is None:
            require(horizon in (None, 1), f"episode=None means a horizon of 1, not {horizon}.")
            horizon = 1
        arguments, attributes = read_frame(frame, roles, action_space)
        data = LoggedData(**arguments, horizon=horizon)
        vars(data).update(attributes)
        return data

    @staticmethod
    def from_minari(dataset: Any, action_space: Any = None) -> "LoggedData":
        """From a data set as `minari.load_dataset` returns it.

        Minari stores a Box's actions as they were before the environment clipped them, so they are
        clipped here. For an environment that does not clip, give a wider `action_space`.
        """
        require(
            hasattr(dataset, "iterate_episodes"),
            f"dataset is a {type(dataset).__name__}. Pass what minari.load_dataset returns.",
        )
        actions = dataset.action_space if action_space is None else action_space
        log = read_episodes(dataset.iterate_episodes(), dataset.observation_space, actions)
        if action_space is None and isinstance(actions, spaces.Box):
            log["actions"] = log["actions"].clip(actions.low, actions.high)
        data = LoggedData(**log)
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


def every_step(data: LoggedData) -> Tensor:
    """`episode_steps`, which must leave out no step before the last."""
    seen = (steps := episode_steps(data)).unique()
    require(
        len(seen) == seen[-1] + 1,
        f"steps has no row for step {int((seen == torch.arange(len(seen))).sum())}, but has later "
        "ones. Count from 0 in each episode.",
    )
    return steps


def follows(data: LoggedData) -> Tensor:
    """[n − 1]: whether the next row starts where each row arrives."""
    if data.observations.is_sparse:
        before, after = map(row_fingerprints, (data.observations, data.next_observations))
        return after[:-1] == before[1:]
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


def layout_of(data: LoggedData, featurizer: nn.Module | None) -> ObservationSpec:
    """The space that `featurizer` reads, or that of the log. Plain arrays hold any numbers."""
    require_log(data)
    shape, dtype = data.observations.shape[1:], data.observations.dtype
    dtype = torch.promote_types(dtype, torch.float32) if featurizer is None else dtype
    if featurizer is None or (layout := declared_space(featurizer)) is None:
        return data.space or replace(real_space(*shape), dtype=dtype)
    if layout.columns and data.space and data.space.columns:
        return layout
    require(
        layout.size == shape.numel() and (len(shape) == 1 or list(layout.shape) == list(shape)),
        f"observations each have the shape {list(shape)}, but featurizer reads "
        f"{list(layout.shape)}.",
    )
    if data.space is not None and data.space.part_columns and any(layout.paths):
        return replace(layout, part_columns={**data.space.part_columns, **layout.part_columns})
    if data.space is None or data.space.columns is None or any(layout.paths):
        return layout
    return replace(layout, **data.space.naming)


def collect(env: Environment, policy: Policy, episodes: int, seed: int = 0) -> LoggedData:
    """Run `policy`, such as a cover, for `episodes` episodes. The rows are in episode order.

    The log has any masks, and the propensities of a uniform or greedy policy.
    """
    log = read_rollouts(env, policy, whole("episodes", episodes), whole("seed", seed, 0))
    spec = env.spec
    return LoggedData(**log, space=spec.observation, action_space=spec, horizon=spec.horizon)
