"""Which column of a DataFrame plays which part in a log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchlmdp.envs.observations import MASK
from torchlmdp.errors import require

# The only columns that are read without being named.
_DEFAULT_NAMES = {
    "step": "step",
    "terminated": "terminated",
    "truncated": "truncated",
    "propensity": "propensity",
    "mask": MASK,
}
_SEQUENTIAL = "step", "terminated", "truncated", "next_observations"


@dataclass(frozen=True)
class Roles:
    """The arguments of `LoggedData.from_frame` that name columns."""

    episode: Any
    action: Any
    reward: Any
    step: Any
    observations: Any
    next_observations: Any
    terminated: Any
    truncated: Any
    propensity: Any
    mask: Any

    def columns(self) -> list[Any]:
        return [name for given in vars(self).values() for name in listed(given)]

    def settled(self, columns: list[Any]) -> "Roles":
        """With the default names that a frame of these `columns` has, and checked against it."""
        if self.episode is None:
            for role in _SEQUENTIAL:
                require(
                    not listed(getattr(self, role)),
                    f"episode=None says that each row is a whole episode, so leave out {role}=.",
                )
        taken = self.columns()
        defaults = {
            role: name
            for role, name in _DEFAULT_NAMES.items()
            if getattr(self, role) is None
            and name in columns
            and (name not in taken or role == "step")  # The step may be observed too.
            and (self.episode is not None or role not in _SEQUENTIAL)
        }
        unused = [role for role in ("propensity", "mask") if getattr(self, role) is False]
        roles = replace(self, **defaults, **dict.fromkeys(unused))
        roles._check(columns)
        observed, following = listed(self.observations), listed(self.next_observations)
        successors = {without_next(name): name for name in following if name not in observed}
        if following and successors.keys() == {*observed}:
            return replace(roles, next_observations=[successors[name] for name in observed])
        return roles

    def _check(self, columns: list[Any]) -> None:
        for role, given in vars(self).items():
            hint = " If each row is an episode, say episode=None." if role == "episode" else ""
            for name in listed(given):
                require(
                    name in columns,
                    f"frame has no column {name!r}. Set {role}= from {columns[:100]}.{hint}",
                )
            require(
                not isinstance(given, bool) or role in ("terminated", "truncated"),
                f"{role} must name a column, and cannot be {given}.",
            )
        require(listed(self.action), "action must name a column, or one for each of its entries.")
        require(
            listed(self.reward) == [self.reward],
            f"reward must name one column, not {self.reward!r}.",
        )
        for role in "action", "reward":
            for name in listed(getattr(self, role)):
                require(
                    name not in listed(self.observations),
                    f"observations names {name!r}, the {role}, which is not known before the "
                    "action.",
                )
        taken = set(self.columns())
        require(
            self.observations is not None,
            "Name the columns that were known before each action, which the policy may read: "
            f"observations={[name for name in columns if name not in taken]}, less any that were "
            "filled in afterwards. observations=[] is for a log without any.",
        )
        observed, following = listed(self.observations), listed(self.next_observations)
        require(len(set(observed)) == len(observed), "observations names a column twice.")
        require(
            len(following) in (0, len(observed)),
            f"next_observations must name a column for each of {observed}, in that order.",
        )


def without_next(name: Any) -> str:
    """The column whose successor a column such as `next_speed` holds."""
    return re.sub("^next_?|_?next$", "", str(name))


def listed(given: Any) -> list[Any]:
    """The names in an argument that may be one name, several, a dict of them, a bool or None."""
    if given is None or isinstance(given, bool):
        return []
    if isinstance(given, Mapping):
        return list(given.values())
    return [given] if isinstance(given, str) or not np.iterable(given) else list(given)
