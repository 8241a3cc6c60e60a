"""Which column of a DataFrame plays which part in a log."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchlmdp.envs.observations import MASK
from torchlmdp.errors import InputError, require

_FLAGS, _OPTIONAL = ("terminated", "truncated"), ("propensity", "mask")
_SEQUENTIAL = "step", *_FLAGS, "next_observations"
# The only columns that are read without being named.
_DEFAULT_NAMES = {role: role for role in ("step", *_FLAGS, "propensity")} | {"mask": MASK}


def settled(given: dict[str, Any], columns: list[Any]) -> SimpleNamespace:
    """The arguments of `from_frame` that name columns, checked against those of the frame.

    They gain any default names that the frame has, and `unread`: the columns that have no part.
    """
    taken = [name for names in given.values() for name in listed(names)]
    roles, alone = SimpleNamespace(**given), given["episode"] is None
    for role, names in given.items():
        default, sequential = _DEFAULT_NAMES.get(role), role in _SEQUENTIAL
        require(
            not (alone and sequential and listed(names)),
            f"episode=None says that each row is a whole episode, so leave out {role}=.",
        )
        require(
            not isinstance(names, bool) or role in _FLAGS or (role in _OPTIONAL and not names),
            f"{role} must name a column, and cannot be {names}.",
        )
        hint = " If each row is an episode, say episode=None." if role == "episode" else ""
        for name in listed(names):
            problem = f"frame has no column {name!r}. Set {role}= from {columns[:100]}.{hint}"
            require(name in columns, problem)
        is_free = default not in taken or role == "step"  # The step may be observed too.
        if names is None and default and default in columns and is_free:
            setattr(roles, role, None if alone and sequential else default)
        elif names is False and role in _OPTIONAL:
            setattr(roles, role, None)
    named = {name for names in vars(roles).values() for name in listed(names)}
    roles.unread = [name for name in columns if name not in named]
    require(listed(roles.action), "action must name a column, or one for each of its entries.")
    reward = roles.reward
    require(listed(reward) == [reward], f"reward must name one column, not {reward!r}.")
    require(
        roles.observations is not None,
        "Name the columns that were known before each action, which the policy may read: "
        f"observations={roles.unread}, less any that were filled in afterwards. observations=[] "
        "is for a log without any.",
    )
    observed, following = listed(roles.observations), listed(roles.next_observations)
    for name in {*listed(roles.action), reward}.intersection(observed):
        raise InputError(f"observations names {name!r}, which is not known before the action.")
    require(len(set(observed)) == len(observed), "observations names a column twice.")
    require(
        len(following) in (0, len(observed)),
        f"next_observations must name a column for each of {observed}, in that order.",
    )
    roles.observations = observed
    roles.next_observations = successors(observed, following) or following
    return roles


def successors(observed: list[Any], following: list[Any]) -> list[Any] | None:
    """`following` in the order of `observed`, if their names, such as `next_speed`, show it."""
    found = {name if name in observed else without_next(name): name for name in following}
    return [found[name] for name in observed] if found.keys() >= {*observed} else None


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
