"""Checksums of the data that an environment holds, which are the same in every process."""

import marshal
import random
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from logging import Logger
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from torchlmdp.envs.instances import layers

_DEEPEST = 8
_SCALARS = int, float, str, bytes, np.generic, Enum, range, Number
_NOT_DATA = type, ModuleType, FunctionType, Logger, random.Random, gymnasium.Space, EnvSpec


def attribute_fingerprints(env: gymnasium.Env) -> dict[str, int]:
    """One for each attribute of the environment and its wrappers, but for Gymnasium's wrappers.

    A goal that no random episode reaches shows in these.
    """
    stack = layers(env)
    return {
        f"{type(layer).__name__}.{name}": fingerprint(value, set(map(id, stack)))
        for layer in stack
        if not type(layer).__module__.startswith("gymnasium.wrappers.")
        for name, value in vars(layer).items()
        if name != "_np_random_seed"
    }


def fingerprint(value: Any, skipped: set[int] | None = None) -> int:
    """Of the numbers and texts in `value`, and in what it holds but the objects `skipped`."""
    return zlib.crc32(_as_text(value, skipped or set(), _DEEPEST).encode(errors="replace"))


def _as_text(value: Any, visited: set[int], depth: int) -> str:
    if type(value) in (list, tuple, dict):
        with suppress(ValueError):  # Much quicker for plain data, such as a table of transitions.
            return str(zlib.crc32(marshal.dumps(value, 2)))  # Version 2 ignores object identity.
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data))
    if value is None or not depth or id(value) in visited or isinstance(value, _NOT_DATA):
        return ""
    parts: Iterable[Any]
    if isinstance(value, np.ndarray):
        parts = value.ravel().tolist()
    elif isinstance(value, list | tuple | deque | set | frozenset):
        parts = value
    elif isinstance(value, Mapping):
        parts = value.items()
    else:
        visited.add(id(value))  # Objects often refer to each other.
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        parts = [type(value).__name__, *getattr(value, "__dict__", {}).values(), *slots]
    texts = [_as_text(part, visited, depth - 1) for part in parts]
    unordered = isinstance(value, set | frozenset | Mapping)
    return f"({','.join(sorted(texts) if unordered else texts)})"
