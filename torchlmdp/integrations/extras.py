"""Naming the extra that an optional import needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Give a failed import the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'In a clone, install the extra: pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"{error}. {remedy}", name=error.name) from error
