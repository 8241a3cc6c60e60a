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
from torchlmdp.envs.columns import (
    by_name,
    codes,
    column_names,
    is_frame,
    is_missing,
    require_one_spelling,
)
from torchlmdp.envs.labels import Label, plain, restored
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require, whole
from torchlmdp.logs.readers import arrays

if TYPE_CHECKING:
    from torchlmdp.logs.logged import LoggedData

_MOST_NUMBERED = 64  # A few actions that are larger numbers, such as doses, count as labels.
_MOST_GRIDDED = 64  # Distinct values of an entry, if each is to count as a level of its own.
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
    action_columns: Sequence[str] | None = None

    @staticmethod
    def of(space: Any) -> "ActionSet":
        """From a Gymnasium action space, an `EnvSpec`, a number of actions or their labels."""
        if isinstance(space, spaces.Space):
            space = EnvSpec.of(spaces.Discrete(1), space)
        if isinstance(space, ActionSet | EnvSpec):
            return ActionSet(*(getattr(space, field.name) for field in fields(ActionSet)))
        if isinstance(space, list | tuple | EnumType) or getattr(space, "ndim", 0) == 1:
            labels = [*map(plain, space)]
            require(0 < len(set(labels)) == len(labels), "The actions' labels must be distinct.")
            return ActionSet(len(labels), labels=labels)
        return ActionSet(whole("actions", space))

    def values(self) -> list[Any]:
        """In order, the user's whole numbers, labels or tuples. A term is (entry, level)."""
        if self.terms is not None:
            return list(zip(self.terms.entries.tolist(), self.terms.values.tolist(), strict=True))
        if self.combinations is not None:
            return listed_rows(self.combinations)
        return list(self.labels or range(self.first_action, self.first_action + self.num_actions))

    def indices(self, values: list[Any], who: str = "The log has") -> Tensor:
        """The number of each of `values`, which must all be in the set."""
        numbers = {value: number for number, value in enumerate(self.values())}
        if unknown := set(values) - numbers.keys():
            raise InputError(
                f"{who} {sorted(unknown, key=str)[:10]}, which is not among the {self.num_actions} "
                f"actions {list(numbers)[:10]}. If there are more, give the log its action_space."
            )
        return torch.tensor([numbers[value] for value in values])

    def on_levels(self) -> "ActionSet":
        """The same space, in which a real-valued entry takes only its levels."""
        if self.terms is None:
            return self
        terms = replace(self.terms, smooth=False)
        return replace(self, num_actions=terms.count, terms=terms)

    def extended(self, values: list[Any]) -> "ActionSet":
        """With those of `values` appended that are new."""
        known = set(self.values())
        new = [value for value in values if value not in known]
        if self.combinations is None:
            return ActionSet.of(self.values() + new) if new else self
        added = self.combinations.new_tensor(new).view(len(new), *self.combinations.shape[1:])
        combinations = torch.cat([self.combinations, added])
        return replace(self, num_actions=len(combinations), combinations=combinations)


class Numbered(NamedTuple):
    """A log's `actions` [n], and the columns of its masks [n, A], numbered as in `spec`.

    Where that has terms, the actions are positions [n, J], and `entries` are those as logged.
    """

    spec: EnvSpec
    actions: Tensor
    masks: Tensor | None
    next_masks: Tensor | None
    entries: Tensor | None = None


def read_actions(actions: Any, space: Any, size: int) -> tuple[Tensor, ActionSet | None]:
    """`LoggedData.actions`, and the set of them. Whole numbers alone leave the set open."""
    known, names = None if space is None else ActionSet.of(space), column_names(actions)
    if names is None or len(names) == 1 or (is_frame(actions) and are_labels(actions, known)):
        return _read(actions, known, size)
    ordered = in_order(names, known.action_columns if known else None)
    numbers, known = _read(by_name(actions, ordered), known, size)
    return numbers, known and replace(known, action_columns=ordered)


def in_order(names: Sequence[str], known: Sequence[str] | None) -> Sequence[str]:
    """The `names` of an action's entries in the `known` order, unless they are all other names."""
    if not known or not {*names} & {*known}:
        return names
    require(
        {*names} == {*known},
        f"The actions have the columns {[*names]}, where {[*known]} are needed. Entries of an "
        "action are matched by name.",
    )
    return known


def _read(actions: Any, known: ActionSet | None, size: int) -> tuple[Tensor, ActionSet | None]:
    if known is not None and known.terms is not None:
        given = arrays.as_tensor("actions", actions)
        require(len(given) == size, f"actions has {len(given)} rows, for {size} observations.")
        checked_entries(given, known.terms, "The log's actions")
        return given.reshape(size, *known.terms.shape), known
    if are_labels(actions, known):
        values = _labels(actions, size, known)
        if known is None:
            known = ActionSet.of(sorted(set(values), key=str))
            require_one_spelling("actions", known.values(), "Give each action one spelling.")
        return known.indices(values) + known.first_action, known
    given = arrays.as_tensor("actions", actions)
    require(
        (given == given.long()).all(),
        "actions must be whole numbers or labels. For real numbers, give their bounds as "
        "action_space=gymnasium.spaces.Box(low, high, shape).",
    )
    if len(given) != size or given[0].numel() == 1:
        given = arrays.as_column("actions", given, size)
    elif known is None:
        combinations = given.long().unique(dim=0)
        known = ActionSet(len(combinations), combinations=combinations)
    if known is None:
        return given.long(), None
    return known.indices(listed_rows(given)) + known.first_action, known


def are_labels(actions: Any, known: ActionSet | None) -> bool:
    """Whether `actions` are to be read as objects, and not as numbers."""
    if known is not None and known.labels is not None:
        return True
    kind = getattr(getattr(actions, "dtype", None), "kind", "O")
    if isinstance(actions, Tensor) or kind in "biuf":
        return False
    return any(isinstance(cell, str | Enum | tuple) for cell in np.asarray(actions, object).flat)


def are_sparse(numbers: Any) -> bool:
    """Whether distinct whole `numbers` are too far apart to be indices of actions."""
    return bool(max(-numbers.min(), numbers.max()) >= max(_MOST_NUMBERED, 2 * len(numbers)))


def listed_rows(actions: Any) -> list[Any]:
    """[n, ...] → each row as a tuple, or as its only entry."""
    rows = actions.reshape(len(actions), -1)
    return rows[:, 0].tolist() if rows.shape[1] == 1 else [*map(tuple, rows.tolist())]


def checked_entries(actions: Tensor, terms: ActionTerms, name: str) -> Tensor:
    """Actions in their user's units, as [n, J]. They must lie within the action space."""
    given, (low, high) = actions.reshape(len(actions), -1).double(), terms.bounds
    require(
        given.shape[1] == len(terms.sizes),
        f"{name} have the shape {list(actions.shape[1:])}, and the action space has "
        f"{list(terms.shape)}.",
    )
    if len(
        outside := ((given - given.clamp(low, high)).abs() > _SAME_LEVEL * (high - low)).nonzero()
    ):
        row, entry = outside[0].tolist()
        raise InputError(
            f"{name} include {given[row, entry]:g} in entry {entry}, which the action space bounds "
            f"by {low[entry]:g} and {high[entry]:g}. Clip them, or widen the space."
        )
    return given


def are_rounded(entries: Tensor, terms: ActionTerms) -> bool:
    """Whether `terms` take only their levels, and some of `entries` [n, J] lie between those."""
    errors = (entries - terms.values[terms.nearest(entries)].double()).abs()
    return not terms.smooth and bool((errors > _SAME_LEVEL * (terms.high - terms.low)).any())


def gridded_entries(entries: Tensor) -> Tensor:
    """[n, J] → [J]: whether an entry takes a few values again and again, as in a price test."""
    counts = torch.tensor([len(each.unique()) for each in entries.T])
    return counts <= max(min(_MOST_GRIDDED, len(entries) // 3), 1)


def own_actions(data: "LoggedData") -> Tensor:
    """The log's actions as its user gave them, if those are numbers."""
    known = data.action_set
    if known is None or known.terms is not None:
        return data.actions
    return arrays.as_tensor("actions", known.values())[data.actions - known.first_action]


def numbered(
    data: "LoggedData", observation: ObservationSpec, actions: Any = None, extend: bool = False
) -> Numbered:
    """The log in the action space `actions`, or without one in that which it shows itself.

    With `extend`, the log's other actions are appended to those. The spec has a horizon of 1.
    """
    given = None if actions is None else ActionSet.of(actions)
    stated = data.action_set.num_actions if data.action_set else None
    stated = stated if data.masks is None else data.masks.shape[1]
    if isinstance(actions, Integral) and actions == stated:
        given = None  # A size alone says nothing of what the actions are called.
    spec = EnvSpec(observation, 1, 1, masked=data.masks is not None, mask_columns=data.mask_columns)
    names = data.action_set.action_columns if data.action_set else None
    wanted = names and in_order(names, given.action_columns if given else None)
    order = [names.index(name) for name in wanted] if names and wanted else slice(None)
    logged, numbers, entries = _in_own_set(data, given, order)
    _require_allowed(data, logged, numbers)
    target, masks = logged if logged.terms else given or logged, [data.masks, data.next_masks]
    if logged.terms is None:
        if extend:
            ours, theirs = logged.values(), target.values()
            problem = f"The log's actions are {ours[:10]}, and the policy's are {theirs[:10]}."
            require({*ours} & {*theirs}, problem)
            if target.combinations is None:
                codes("The log's action column", ours, theirs)  # Refuses a respelling.
            target = target.extended(ours)
        places = target.indices(logged.values())
        numbers = places[numbers]
        if target.values() != logged.values():  # An action that has no column was never legal.
            spec, blank = replace(spec, mask_columns=None), (len(data), target.num_actions)
            masks = [x if x is None else x.new_zeros(blank).index_copy(1, places, x) for x in masks]
    target = replace(target, action_columns=target.action_columns or wanted)
    return Numbered(replace(spec, **vars(target)), numbers, masks[0], masks[1], entries)


def require_legal(data: "LoggedData", masks: Tensor) -> None:
    """Refuse `masks` that forbid a logged action, from whichever number the actions count."""
    if data.action_set is None:
        rows, (low, high) = torch.arange(len(data)), map(int, data.actions.aminmax())
        firsts = range(high - masks.shape[1] + 1, low + 1)
        if any(masks[rows, data.actions - first].all() for first in firsts):
            return
    _require_allowed(data, *_in_own_set(data, None, slice(None))[:2])


def _in_own_set(
    data: "LoggedData", given: ActionSet | None, order: Any
) -> tuple[ActionSet, Tensor, Tensor | None]:
    """The set that orders the columns of the log's masks, the actions in it, and any entries.

    An action's entries are put in the `order` given. Plain whole numbers take the first set that
    fits: the `given` one, the numbers from 0, those from the lowest, or only those that were taken.
    """
    known = data.action_set
    if (target := given or known) and target.terms is not None:
        entries = own_actions(data).reshape(len(data), -1)[:, order]
        entries = checked_entries(entries, target.terms, "The log's actions")
        target = target if data.masks is None else target.on_levels()  # A mask marks levels.
        return target, target.terms.positions(entries), entries  # type: ignore[union-attr]
    if known is not None:
        require(
            known.terms is None,
            "The log's actions are those of a Box, or have too many combinations to list, so they "
            f"cannot be read as one of {(given or known).num_actions} actions.",
        )
        if known.combinations is not None and known.action_columns:
            known = replace(known, combinations=known.combinations.flatten(1)[:, order])
        return known, data.actions - known.first_action, None
    distinct, places = data.actions.unique(return_inverse=True)
    taken, width = distinct.tolist(), None if data.masks is None else data.masks.shape[1]
    options = [given]
    if width or not (given or are_sparse(distinct)):
        low, high = taken[0], taken[-1]
        options += [ActionSet(width or high + 1), ActionSet(high - low + 1, low)]
    for option in *options, ActionSet.of(taken):
        if option and width in (None, option.num_actions) and {*taken} <= {*option.values()}:
            return option, option.indices(taken)[places], None
    raise InputError(
        f"masks has {width} columns, and the logged actions {taken[:10]} do not show which action "
        "each is for. Give action_space=, or in from_frame a dict as mask=."
    )


def _require_allowed(data: "LoggedData", logged: ActionSet, numbers: Tensor) -> None:
    if data.masks is None:
        return
    require(
        data.masks.shape[1] == logged.num_actions,
        f"masks has {data.masks.shape[1]} columns, for {logged.num_actions} actions.",
    )
    numbers = numbers.view(len(data), -1)
    if len(forbidden := (~data.masks.gather(1, numbers)).nonzero()):
        values, (row, entry) = logged.values(), forbidden[0].tolist()
        raise InputError(
            f"The masks forbid the action that was taken in {len(forbidden[:, 0].unique()):,} of "
            f"{len(data):,} transitions, first {values[int(numbers[row, entry])]!r} in transition "
            f"{row}. A 1 must mark each legal action, in the order {values[:10]}."
        )


def _labels(actions: Any, size: int, known: ActionSet | None) -> list[Label]:
    """A label for each row. A row of several cells is a tuple."""
    cells = np.atleast_1d(np.asarray(actions, object))
    rows = [*map(restored, (cells.ravel() if cells.size == size else cells).tolist())]
    require(len(rows) == size, f"actions has {len(rows)} labels, for {size} observations.")
    unknown = set(rows).difference(known.values() if known else ())
    require(not any(map(is_missing, unknown)), "actions has a missing value. Drop or mend it.")
    labels = {label: plain(label) for label in set(rows)}
    return [labels[row] for row in rows]
