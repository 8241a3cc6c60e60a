"""A log's actions in its user's terms, and numbered from 0 as learners need them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, EnumType
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.actions import ActionTerms
from torchlmdp.envs.columns import codes, is_missing, require_one_spelling
from torchlmdp.envs.labels import Label, plain, restored
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require, whole
from torchlmdp.logs.readers import arrays

if TYPE_CHECKING:
    from torchlmdp.logs.logged import LoggedData

_MOST_NUMBERED = 64  # A few actions that are larger numbers, such as doses, count as labels.
_SAME_LEVEL = 1e-5  # As a share of an entry's range, an action that is this near a level is at it.


@dataclass(frozen=True, eq=False)
class ActionSet:
    """What the actions 0 … num_actions − 1 stand for. The fields are those of `EnvSpec`."""

    num_actions: int
    first_action: int = 0
    labels: Sequence[Label] | None = None
    combinations: Tensor | None = None
    terms: ActionTerms | None = None
    action_dtype: str | None = None

    @staticmethod
    def of(space: Any) -> "ActionSet":
        """From a Gymnasium action space, an `EnvSpec`, a number of actions or their labels."""
        if isinstance(space, ActionSet | EnvSpec):
            return ActionSet(*(getattr(space, field.name) for field in fields(ActionSet)))
        if isinstance(space, spaces.Space):
            return ActionSet.of(EnvSpec.of(spaces.Discrete(1), space))
        if isinstance(space, list | tuple | EnumType) or getattr(space, "ndim", 0) == 1:
            labels = [*map(plain, space)]
            require(0 < len(set(labels)) == len(labels), "The actions' labels must be distinct.")
            return ActionSet.labelled(labels)
        return ActionSet(whole("actions", space))

    @staticmethod
    def labelled(labels: Sequence[Label]) -> "ActionSet":
        return ActionSet(len(labels), labels=list(labels))

    @property
    def is_range(self) -> bool:
        """Whether the actions are the whole numbers from `first_action` up."""
        return self.labels is None and self.combinations is None and self.terms is None

    def values(self) -> list[Any]:
        """In order, the user's whole numbers, labels or tuples. A term is (entry, level)."""
        if self.terms is not None:
            return list(zip(self.terms.entries.tolist(), self.terms.values.tolist(), strict=True))
        if self.combinations is not None:
            return _tuples(self.combinations)
        return list(self.labels or range(self.first_action, self.first_action + self.num_actions))

    def extended(self, new: list[Any]) -> "ActionSet":
        if not new:
            return self
        if self.combinations is None:
            return ActionSet.labelled(self.values() + new)
        added = self.combinations.new_tensor(new).view(-1, *self.combinations.shape[1:])
        combinations = torch.cat([self.combinations, added])
        return replace(self, num_actions=len(combinations), combinations=combinations)

    def indices(self, values: list[Any]) -> Tensor:
        """The number of each of `values`, which must all be in the set."""
        numbers = {value: number for number, value in enumerate(self.values())}
        for value in values:
            if value not in numbers:
                raise InputError(
                    f"The log has the action {value!r}, which is not one of the "
                    f"{self.num_actions} of its action space: {self.values()[:10]}."
                )
        return torch.tensor([numbers[value] for value in values])


class Numbered(NamedTuple):
    """A log's `actions` [n], and the columns of its masks [n, A], numbered as in `spec`.

    Where that has terms, the actions are [n, J], and `rounded` if some lay between two levels.
    """

    spec: EnvSpec
    actions: Tensor
    masks: Tensor | None
    next_masks: Tensor | None
    rounded: bool = False


def read_actions(actions: Any, space: Any, size: int) -> tuple[Tensor, ActionSet | None]:
    """`LoggedData.actions`, and the set of them. Whole numbers alone leave the set open."""
    known = None if space is None else ActionSet.of(space)
    if are_labels(actions, known):
        actions = _labels(actions, size, known)
        if known is None:
            known = ActionSet.labelled(sorted(set(actions), key=str))
            require_one_spelling("actions", known.values(), "Give each action one spelling.")
        if known.terms is None:
            return known.indices(actions) + known.first_action, known
    given = arrays.as_tensor("actions", actions)
    if known is not None and known.terms is not None:
        require(len(given) == size, f"actions has {len(given)} rows, for {size} observations.")
        nearest_terms(given, known.terms, "The log's actions")
        return given.reshape(size, *known.terms.shape), known
    require(
        not given.is_floating_point() or (given == given.long()).all(),
        "actions must be whole numbers or labels. For real numbers, give their bounds as "
        "action_space=gymnasium.spaces.Box(low, high, shape).",
    )
    if len(given) == size and (given[0].numel() > 1 or (known and not known.is_range)):
        if known is None:
            combinations = given.long().unique(dim=0)
            known = ActionSet(len(combinations), combinations=combinations)
        return known.indices(_tuples(given)), known
    numbers = arrays.as_integers("actions", given, size)
    if known is not None:
        known.indices(numbers.unique().tolist())
    return numbers, known


def nearest_terms(actions: Tensor, terms: ActionTerms, name: str) -> tuple[Tensor, bool]:
    """Actions in their user's units → [n, J], and whether any had to be rounded to a level."""
    given, levels = actions.reshape(len(actions), -1).double(), terms.values.double()
    require(
        given.shape[1] == len(terms.sizes),
        f"{name} have the shape {list(actions.shape[1:])}, and the action space has "
        f"{list(terms.shape)}.",
    )
    low, high = torch.stack([each[[0, -1]] for each in levels.split(list(terms.sizes))], 1)
    slack = _SAME_LEVEL * (high - low)
    if len(outside := ((given < low - slack) | (given > high + slack)).nonzero()):
        row, entry = outside[0].tolist()
        raise InputError(
            f"{name} include {given[row, entry]:g} in entry {entry}, which the action space bounds "
            f"by {low[entry]:g} and {high[entry]:g}. Clip them, or widen the space."
        )
    nearest = terms.nearest(given)
    return nearest, bool(((given - levels[nearest]).abs() > slack).any())


def are_sparse(numbers: Any) -> bool:
    """Whether distinct whole `numbers` are too far apart to be indices of actions."""
    return bool(max(-numbers.min(), numbers.max()) >= max(_MOST_NUMBERED, 2 * len(numbers)))


def require_legal(data: "LoggedData") -> None:
    """Refuse masks that forbid a logged action, from whichever number the actions count."""
    if data.masks is None:
        return
    if data.action_set is not None and data.action_set.terms is not None:
        return _require_allowed(data, data.action_set, data.action_set.terms.nearest(data.actions))
    rows, width = torch.arange(len(data)), data.masks.shape[1]
    low, high = map(int, data.actions.aminmax())
    firsts = range(high - width + 1, low + 1)
    possible = (data.masks[rows, data.actions - first].all() for first in firsts)
    if data.action_set is not None or not any(possible):
        _require_allowed(data, *_logged(data, None))


def numbered(data: "LoggedData", observation: ObservationSpec, actions: Any = None) -> Numbered:
    """The log in the action space `actions`, or without one in that which it shows itself.

    The spec has a horizon of 1.
    """
    given = None if actions is None else ActionSet.of(actions)
    stated = data.action_set.num_actions if data.action_set else None
    stated = stated if data.masks is None else data.masks.shape[1]
    if given and isinstance(actions, Integral) and given.num_actions == stated:
        given = None  # A size alone says nothing of what the actions are called.
    spec = EnvSpec(observation, 1, 1, masked=data.masks is not None, mask_columns=data.mask_columns)
    if _has_terms(given) or _has_terms(data.action_set):
        return _as_terms(data, replace(spec, **vars(given or data.action_set)))
    logged, numbers = _logged(data, given)
    if given is not None and given.values() != logged.values():
        spec = replace(spec, mask_columns=None)  # They are in the order of the log's actions.
    return _renumbered(data, logged, numbers, spec, given or logged)


def numbered_against(data: "LoggedData", spec: EnvSpec) -> Numbered:
    """The log in the actions of a policy's `spec`, to which those that it lacks are appended."""
    known = ActionSet.of(spec)
    if _has_terms(known) or _has_terms(data.action_set):
        return _as_terms(data, spec)
    if known.combinations is not None and data.action_set is None:
        as_indices = numbered(data, spec.observation, known.num_actions)
        return as_indices._replace(spec=spec)
    logged, numbers = _logged(data, known)
    values, familiar = logged.values(), set(known.values())
    require(
        familiar.intersection(values),
        f"The log's actions are {values[:10]}, and the policy's are {known.values()[:10]}.",
    )
    if known.combinations is None:
        codes("The log's action column", values, known.values())  # Refuses a respelling.
    new = [value for value in values if value not in familiar]
    return _renumbered(data, logged, numbers, spec, known.extended(new))


def own_actions(data: "LoggedData") -> Tensor:
    """The log's actions as its user gave them, if those are numbers."""
    known = data.action_set
    if known is None or known.is_range or known.terms is not None:
        return data.actions
    return arrays.as_tensor("actions", known.values())[data.actions]


def _has_terms(actions: ActionSet | None) -> bool:
    return actions is not None and actions.terms is not None


def _as_terms(data: "LoggedData", spec: EnvSpec) -> Numbered:
    if spec.terms is None:
        raise InputError(
            "The log's actions are those of a Box, or have too many combinations to list, so they "
            f"cannot be read as one of {spec.num_actions} actions."
        )
    actions, rounded = nearest_terms(own_actions(data), spec.terms, "The log's actions")
    _require_allowed(data, ActionSet.of(spec), actions)
    return Numbered(spec, actions, data.masks, data.next_masks, rounded)


def _logged(data: "LoggedData", likely: ActionSet | None) -> tuple[ActionSet, Tensor]:
    """The set that orders the columns of the log's masks, and the actions [n] numbered in it.

    A log of plain whole numbers takes the `likely` set, if it fits.
    """
    if data.action_set is not None:
        return data.action_set, data.actions - data.action_set.first_action
    taken, places = data.actions.unique(return_inverse=True)
    low, high = int(taken[0]), int(taken[-1])
    width = None if data.masks is None else data.masks.shape[1]
    if likely and width in (None, likely.num_actions) and {*taken.tolist()} <= {*likely.values()}:
        return likely, likely.indices(taken.tolist())[places]
    if width is None:
        if likely is not None or are_sparse(taken):
            return ActionSet.labelled(taken.tolist()), places
        return ActionSet(high - min(low, 0) + 1, min(low, 0)), data.actions - min(low, 0)
    if 0 <= low <= high < width:
        return ActionSet(width), data.actions
    if high - low + 1 == width:
        return ActionSet(width, low), data.actions - low
    require(
        len(taken) == width,
        f"masks has {width} columns, and the logged actions {taken.tolist()[:10]} do not show "
        "which action each is for. Give action_space=, or in from_frame a dict as mask=.",
    )
    return ActionSet.labelled(taken.tolist()), places


def _require_allowed(data: "LoggedData", logged: ActionSet, numbers: Tensor) -> None:
    if data.masks is None:
        return
    require(
        data.masks.shape[1] == logged.num_actions,
        f"masks has {data.masks.shape[1]} columns, for {logged.num_actions} actions.",
    )
    numbers = numbers.view(len(data), -1)
    forbidden = (~data.masks.gather(1, numbers)).nonzero()
    if len(forbidden):
        values, (row, entry) = logged.values(), forbidden[0].tolist()
        raise InputError(
            f"The masks forbid the action that was taken in {len(forbidden[:, 0].unique()):,} of "
            f"{len(data):,} transitions, first {values[int(numbers[row, entry])]!r} in transition "
            f"{row}. A 1 must mark each legal action, in the order {values[:10]}."
        )


def _renumbered(
    data: "LoggedData", logged: ActionSet, numbers: Tensor, spec: EnvSpec, target: ActionSet
) -> Numbered:
    """An action of `target` that the log's masks have no column for was never legal."""
    _require_allowed(data, logged, numbers)
    places = target.indices(logged.values())

    def widened(masks: Tensor | None) -> Tensor | None:
        if masks is None:
            return None
        return masks.new_zeros(len(masks), target.num_actions).index_copy_(1, places, masks)

    spec = replace(spec, **vars(target))
    return Numbered(spec, places[numbers], widened(data.masks), widened(data.next_masks))


def are_labels(actions: Any, known: ActionSet | None) -> bool:
    """Whether `actions` are to be read as objects, and not as numbers."""
    if known is not None and known.labels is not None:
        return True
    kind = getattr(getattr(actions, "dtype", None), "kind", "O")
    if isinstance(actions, Tensor) or kind in "biuf":
        return False
    return any(isinstance(cell, str | Enum | tuple) for cell in np.asarray(actions, object).flat)


def _labels(actions: Any, size: int, known: ActionSet | None) -> list[Label]:
    """A label for each row. A row of several cells is a tuple."""
    cells = np.atleast_1d(np.asarray(actions, object))
    rows = [*map(restored, (cells.ravel() if cells.size == size else cells).tolist())]
    require(len(rows) == size, f"actions has {len(rows)} labels, for {size} observations.")
    distinct = set(rows)
    unknown = distinct.difference(known.values() if known else ())
    require(not any(map(is_missing, unknown)), "actions has a missing value. Drop or mend it.")
    labels = {label: plain(label) for label in distinct}
    return [labels[row] for row in rows]


def _tuples(combinations: Tensor) -> list[tuple[Any, ...]]:
    return list(map(tuple, combinations.reshape(len(combinations), -1).tolist()))
