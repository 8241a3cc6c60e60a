"""Stored files: written atomically, marked with a format version, and free of pickled code."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchlmdp.errors import InputError, require

FORMAT_VERSION = 3
DAMAGED = "{} is damaged, or is not a torchlmdp file. Restore it from a copy, or train again."


def write(path: Path, content: bytes | memoryview) -> None:
    with _replacing(path) as file:
        file.write(content)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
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
    with _replacing(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # After a failed write, closing the archive fails too.
            raise error.__context__ or error from None


def load(path: Path, key: str) -> dict[str, Any]:
    """What `save` wrote, which must hold `key`."""
    require_file(path)
    damaged = DAMAGED.format(path)
    with path.open("rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            require(zipfile.ZipFile(file).testzip() is None, damaged)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A changed byte can surface as almost any exception.
            raise InputError(damaged) from error
    require(isinstance(content, dict) and "format_version" in content, damaged)
    require_known_format(path, content["format_version"])
    require(key in content, f"{path} holds no {key}.")
    return content


def require_known_format(path: Path | str, version: int) -> None:
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this torchlmdp reads up to {FORMAT_VERSION}. "
        "Upgrade torchlmdp.",
    )


def require_file(path: Path) -> None:
    require(path.is_file(), f"{path} does not exist. Check the path; a run needs all its files.")
