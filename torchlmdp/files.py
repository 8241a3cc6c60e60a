"""Stored files: written atomically, marked with a format version, and free of pickled code."""

import os
import pickle
import sys
import threading
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from torchlmdp.errors import InputError, require
from torchlmdp.serialization import plain_scalar

FORMAT_VERSION = 4
DAMAGED = "{} is damaged, or is not a torchlmdp file. Restore it from a copy, or train again."
_ALLOWED_GLOBALS = threading.RLock()  # torch keeps one list of them for all threads.


def write(path: Path, content: bytes | memoryview) -> None:
    with _replacing(path) as file:
        file.write(content)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def save(path: Path, content: dict[str, Any]) -> None:
    content = storable({"format_version": FORMAT_VERSION, **content}, path)
    with _replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # After a failed write, closing the archive fails too.
            raise error.__context__ or error from None


def storable(content: Any, name: Path | str) -> Any:
    """`content` in the types that `load` reads, or a refusal. Shared dicts stay shared."""
    known: dict[int, dict[Any, Any]] = {}

    def walk(item: Any) -> Any:
        if item is None or type(item) in (str, int, float, bool):
            return item
        if isinstance(item, torch.Tensor | torch.dtype | torch.device | torch.Size):
            return item
        if isinstance(item, dict):
            if id(item) not in known:
                known[id(item)] = {walk(key): walk(entry) for key, entry in item.items()}
            return known[id(item)]
        for container in list, tuple, set:
            if isinstance(item, container):
                return container(map(walk, item))
        if type(scalar := plain_scalar(item)) in (str, int, float, bool, complex, bytes):
            return bytearray() if scalar == b"" else scalar  # torch cannot read empty bytes.
        raise InputError(
            f"{name} cannot store the {type(item).__name__} {item!r:.80}, since files hold no "
            "code. Use a string, a number or a tensor in its place."
        )

    return walk(content)


def load(path: Path, key: str) -> dict[str, Any]:
    """What `save` wrote, which must hold `key`."""
    require_file(path)
    damaged = DAMAGED.format(path)
    with path.open("rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            require(zipfile.ZipFile(file).testzip() is None, damaged)
            content = _unpickled(file)
        except MemoryError:
            raise
        except Exception as error:  # A changed byte can surface as almost any exception.
            raise InputError(damaged) from error
    require(isinstance(content, dict) and "format_version" in content, damaged)
    require_known_format(path, content["format_version"])
    require(key in content, f"{path} holds no {key}.")
    require(not isinstance(content[key], str), damaged)
    return content


def _unpickled(file: BinaryIO) -> Any:
    """Format 3 could hold NumPy scalars and members of the user's enums. They load as values."""
    try:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        file.seek(0)
    with _ALLOWED_GLOBALS:
        stand_ins: list[Any] = [
            (_NumPyType if name == "numpy.dtype" else _Scalar, name)
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(file)
            if name.partition(".")[0] not in sys.stdlib_module_names
        ]
        with torch.serialization.safe_globals(stand_ins):
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)


class _NumPyType:
    """Stands in for a pickled `numpy.dtype`."""

    def __init__(self, code: str, *_: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


class _Scalar:
    """Stands in for the class of a pickled scalar, which is neither imported nor called."""

    def __new__(cls, value: Any, data: bytes = b"") -> Any:
        if isinstance(value, _NumPyType):
            return np.frombuffer(data, value.code).item()
        if data or type(value) not in (str, int, float):
            raise pickle.UnpicklingError("The object is not a scalar.")
        return value


def require_known_format(path: Path | str, version: int) -> None:
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this torchlmdp reads up to {FORMAT_VERSION}. "
        "Upgrade torchlmdp.",
    )


def require_file(path: Path) -> None:
    require(path.is_file(), f"{path} does not exist. Check the path; a run needs all its files.")
