"""What a learner may know about an environment before its first episode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.actions import (
    ActionTerms,
    action_combinations,
    action_terms,
    needs_terms,
)
from torchlmdp.envs.columns import column_names
from torchlmdp.envs.labels import Label, label_array, restored, stored
from torchlmdp.envs.observations import MASK, ObservationSpec, Space, layout
from torchlmdp.errors import require, whole
from torchlmdp.serialization import Rebuildable

OPEN_HORIZON = 1000  # Stands in for the time limit of an environment that has none.


@dataclass(frozen=True, eq=False)
class EnvSpec(Rebuildable, kind="env_spec"):
    """Actions are 0 … num_actions − 1 in the library, and start at `first_action` outside it.

    `reward_range` bounds one step's reward, where that is known. `masked` says that the
    environment has an `action_mask`, and `open_ended` that it has no horizon of its own, so that
    `horizon` only stands in for one, and episodes may outlast it. Where an action is several
    numbers, `combinations` [A, ...] lists them. If they are too many for that, there are `terms`
    instead: `num_actions` counts those, and a batch of actions is [B, J]. A log's actions may have
    `labels`, and their mask `mask_columns`. `action_rows` says that an observation is a row of
    features for each action. `action_dtype` names the NumPy dtype of the action space, and
    `action_columns` the entries of a log's actions.
    """

    observation: ObservationSpec
    num_actions: int
    horizon: int
    first_action: int = 0
    reward_range: Sequence[float] | None = None
    masked: bool = False
    open_ended: bool = False
    combinations: Tensor | None = None
    labels: Sequence[Label] | None = None
    mask_columns: Sequence[str] | None = None
    action_rows: bool = False
    terms: ActionTerms | None = None
    action_dtype: str | None = None
    action_columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:
            object.__setattr__(self, "labels", [*map(restored, self.labels)])

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"labels": self.labels and [*map(stored, self.labels)]}

    @staticmethod
    def of(
        observation_space: Space,
        action_space: spaces.Space,
        horizon: int | None = None,
        *,
        action_mask: bool = True,
        levels: int | None = None,
    ) -> "EnvSpec":
        """The spec of an environment with these Gymnasium spaces. Without `horizon` it is open.

        With `action_mask`, a Dict's entry of that name is the mask, and no part of the layout.
        With `levels`, each entry of a Box action takes only so many evenly spaced values.
        """
        masked = action_mask and MASK in getattr(observation_space, "spaces", ())
        if masked and not isinstance(observation_space, ObservationSpec):
            observation_space = layout(observation_space, [(MASK,)])
        require(
            levels is None or isinstance(action_space, spaces.Box),
            f"levels is for Box actions, and the action space is {action_space}.",
        )
        combinations, terms, first = None, None, 0
        if isinstance(action_space, spaces.Discrete):
            count, first = int(action_space.n), int(action_space.start)
        elif needs_terms(action_space):
            terms = action_terms(action_space, levels)
            terms = replace(terms, smooth=False) if masked else terms  # A mask marks levels.
            count = terms.count
        else:
            combinations = action_combinations(action_space)
            count = len(combinations)
        return EnvSpec(
            ObservationSpec.of(observation_space),
            count,
            OPEN_HORIZON if horizon is None else whole("horizon", horizon),
            first,
            masked=masked,
            open_ended=horizon is None,
            combinations=combinations,
            terms=terms,
            action_dtype=np.dtype(action_space.dtype).name,
        )

    def with_terms(self, terms: ActionTerms) -> "EnvSpec":
        return replace(self, terms=terms, num_actions=terms.count)

    @property
    def smooth(self) -> bool:
        """Whether an action's entries may lie between their levels."""
        return self.terms is not None and self.terms.smooth

    def best_actions(self, scores: Tensor) -> Tensor:
        """[B, A] → the listed actions, or the levels, of the highest scores."""
        return scores.argmax(1) if self.terms is None else self.terms.best_levels(scores)

    def own_actions(self, actions: Tensor) -> Tensor:
        """The library's actions, on the CPU → the environment's own, [B] or [B, ...]."""
        if self.terms is not None:
            return self.terms.actions(actions)
        if self.combinations is None:
            return actions + self.first_action
        return self.combinations[actions]

    def user_actions(self, actions: Tensor, like: Any = None) -> Any:
        """`own_actions` or a log's labels, as an array, or as a tensor if `like` is one."""
        if self.labels is not None:
            return label_array(self.labels)[actions.numpy()]
        own = np.asarray(self.own_actions(actions).numpy(), self.action_dtype)
        return torch.from_numpy(own).to(like.device) if isinstance(like, Tensor) else own

    def listed_actions(self, actions: Tensor) -> list[Any]:
        """The library's actions → what the `step` of each Gymnasium instance takes."""
        if self.combinations is None and self.terms is None:
            return [action + self.first_action for action in actions.tolist()]
        own = self.user_actions(actions)
        return [own[row, ...] for row in range(len(own))]

    def action_meanings(self) -> list[Any]:
        """What each action, or each term, stands for, in a form that compares across specs."""
        if self.terms is not None:
            levels = zip(
                self.terms.entries.tolist(), self.terms.values.float().tolist(), strict=True
            )
            return [f"{level:.7g} in entry {entry}" for entry, level in levels]
        if self.combinations is not None:
            return [*map(tuple, self.combinations.reshape(self.num_actions, -1).tolist())]
        return list(self.labels or range(self.first_action, self.first_action + self.num_actions))

    def mark_masked(self, mask: Any = None) -> None:
        """Note a mask that first appears after a step, for all learners and policies at once.

        If `mask` is the first with named columns, later ones are matched to its names.
        """
        object.__setattr__(self, "masked", True)
        names = column_names(mask) or ()
        if self.mask_columns is None and len(names) == self.num_actions:
            object.__setattr__(self, "mask_columns", names)
