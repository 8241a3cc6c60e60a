"""One process at a time in a run's folder."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from errno import ENOLCK, ENOSYS, EOPNOTSUPP
from pathlib import Path

import filelock

from torchlmdp.errors import InputError


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{folder} is in use by a run that is still going. If none is, on any machine, "
            f"delete {lock.lock_file}."
        ) from None
    except (NotImplementedError, OSError) as error:
        if getattr(error, "errno", ENOSYS) not in (ENOLCK, ENOSYS, EOPNOTSUPP):
            raise
        print(f"{folder} cannot be locked. Keep any second process out of it.", file=sys.stderr)
    try:
        yield
    finally:
        lock.release()
