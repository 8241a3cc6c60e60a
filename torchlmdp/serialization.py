"""Modules as plain data, so that a stored file is rebuilt without unpickling code."""

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar

import numpy as np
from torch import nn

from torchlmdp.errors import InputError, require

_KINDS: dict[str, type] = {}
_USERS_OWN = "user"
# Kinds that no class has any more, each with a function from its arguments to today's module.
RETIRED: dict[str, Callable[..., Any]] = {}


class Rebuildable:
    """A class that can be stored as its constructor's arguments plus its tensors.

    `class Name(Base, kind="name")` registers it. Stored files hold the kind, so a kind never
    changes. A subclass without a kind of its own counts as the user's.
    """

    _kind: ClassVar[str | None] = None

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._kind = kind
        if kind is not None:
            _KINDS[kind] = cls

    def _arguments(self) -> dict[str, Any]:
        """The constructor's keywords: plain values, tensors, modules, and lists of those.

        By default each is the attribute of its name, public or private. A `seed` may be missing,
        since the tensors that it drew are stored.
        """
        values = {}
        for name in _parameters(type(self).__init__):
            if name != "seed" or hasattr(self, name):
                value = getattr(self, name if hasattr(self, name) else f"_{name}")
                values[name] = list(value) if isinstance(value, nn.ModuleList) else value
        return values


@cache
def _parameters(constructor: Any) -> list[str]:
    return [*inspect.signature(constructor).parameters][1:]


def plain_scalar(value: Any) -> Any:
    """A NumPy scalar, a path or a member of a `StrEnum`, say, as the built-in value behind it."""
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def describe(value: Any) -> Any:
    """Replace each module in `value` by its recipe. Shared modules stay shared."""
    recipes: dict[int, dict[str, Any]] = {}

    def walk(item: Any, parts: set[int]) -> Any:
        if isinstance(item, dict):
            return {key: walk(entry, parts) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            entries = [walk(entry, parts) for entry in item]
            return tuple(entries) if type(item) is tuple else entries
        if not isinstance(item, Rebuildable | nn.Module):
            return item
        parts.add(id(item))
        if id(item) not in recipes:
            kind = getattr(item, "_kind", None)
            separate_parts: set[int] = set()
            recipes[id(item)] = {
                "__kind__": kind or _USERS_OWN,
                "arguments": (
                    walk(item._arguments(), separate_parts)  # type: ignore[operator]
                    if kind
                    else {"name": type(item).__name__}
                ),
                "state": _direct_state(item, separate_parts) if isinstance(item, nn.Module) else {},
            }
        return recipes[id(item)]

    return walk(value, set())


def rebuild(value: Any, user_module: nn.Module | None = None) -> Any:
    """The inverse of `describe`. The user's modules are copied from within `user_module`."""
    built: dict[int, Any] = {}

    def walk(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(walk, item))
        if not isinstance(item, dict):
            return item
        if "__kind__" not in item:
            return {key: walk(entry) for key, entry in item.items()}
        if id(item) not in built:
            if item["__kind__"] == _USERS_OWN:
                part = _copy_of_user_module(user_module, item["arguments"]["name"], item["state"])
            else:
                part = _restored(item["__kind__"], walk(item["arguments"]), item["state"])
            built[id(item)] = part
        return built[id(item)]

    return walk(value)


def _restored(kind: str, arguments: dict[str, Any], state: dict[str, Any]) -> Any:
    """A `kind`, whose own tensors must be exactly those of `state`."""
    damaged = f"The stored {kind} is damaged: {{}}. Restore its file from a copy, or train again."
    require(kind in _KINDS or kind in RETIRED, damaged.format("no module is of that kind"))
    try:
        if kind in RETIRED:
            require(state.keys() <= arguments.keys(), damaged.format("a tensor is unknown"))
            return RETIRED[kind](**arguments)
        part = _KINDS[kind](**arguments)
        if isinstance(part, nn.Module):
            # Its parts have been restored from their own recipes, and keep those tensors.
            part.load_state_dict(part.state_dict() | state, strict=False)
            expected = _direct_state(part, set(_module_ids(part._arguments())))  # type: ignore[operator]
            odd = sorted(expected.keys() ^ state.keys())
            require(not odd, damaged.format(f"the tensors {odd} are missing or unknown"))
    except (TypeError, RuntimeError) as error:
        raise InputError(damaged.format(" ".join(str(error).split()).rstrip("."))) from error
    return part


def _module_ids(value: Any) -> Iterator[int]:
    if isinstance(value, nn.Module):
        yield id(value)
    elif isinstance(value, dict | list | tuple):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _module_ids(entry)


def _direct_state(module: nn.Module, parts: set[int], prefix: str = "") -> dict[str, Any]:
    """The module's `state_dict`, without the submodules that have recipes of their own."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, keep_vars=False)
    for name, child in module._modules.items():
        if child is not None and id(child) not in parts:
            state |= _direct_state(child, parts, f"{prefix}{name}.")
    return state


def _copy_of_user_module(
    user_module: nn.Module | None, name: str, state: dict[str, Any]
) -> nn.Module:
    for candidate in user_module.modules() if user_module is not None else ():
        if type(candidate).__name__ == name:
            module = copy.deepcopy(candidate)
            try:
                module.load_state_dict(state)
            except RuntimeError:
                continue  # Another module of the same class may have the stored shapes.
            return module
    raise InputError(
        f"The stored policy uses your own module, {name}, and files hold no code. "
        "Pass an instance with the same shapes as featurizer=..."
    )
