"""What a stored run may go on with, and how its folder is kept safe meanwhile."""

import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from torchlmdp import files
from torchlmdp.algorithms.base import Algorithm
from torchlmdp.algorithms.lsvi import LSVI
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.runs import storage
from torchlmdp.runs.names import dashboard_folder

# A later error is a failure, and undoing the run would lose more than a crash does.
_UNDO_SECONDS = 300


def describe_spaces(spec: EnvSpec) -> dict[str, str]:
    """What must stay the same for a run's experience to keep its meaning."""
    seen = spec.observation
    layout = [seen.low.tolist(), seen.high.tolist(), [*map(list, seen.paths)], [*seen.sizes]]
    return {
        "observation space": f"{list(seen.shape)} of {seen.dtype}, with bounds and keys of "
        f"checksum {zlib.crc32(repr(layout).encode()):x}",
        "action space": _describe_actions(spec),
        "horizon": str(spec.horizon),
        "action mask": "present" if spec.masked else "absent",
    }


def _describe_actions(spec: EnvSpec) -> str:
    if (terms := spec.terms) is not None:
        levels = [list(terms.sizes), terms.values.tolist()]
        checksum = zlib.crc32(repr(levels).encode())
        return f"{list(terms.shape)} with {len(terms.values)} levels of checksum {checksum:x}"
    actions = spec.own_actions(torch.arange(spec.num_actions)).tolist()
    return f"{len(actions)} actions, from {actions[0]} to {actions[-1]}"


def require_same_spaces(stored: Mapping[str, str], spec: EnvSpec) -> None:
    now = describe_spaces(spec)
    for name, then in stored.items():
        require(
            then == now[name],
            f"The environment's {name} has changed since the run started, from {then} to "
            f"{now[name]}. Restore the environment, or start a new run.",
        )


def load_with_new_budget(
    algorithm: Algorithm, state: dict[str, Any], config: Mapping[str, Any], changed: list[str]
) -> None:
    """Load `state`, which was stored under other values of the budget's `changed` keys."""
    spent = state["sampler"]
    if not spent["episodes"]:  # Any algorithm can start afresh.
        return
    require(
        isinstance(algorithm, LSVI),
        f"{' and '.join(changed)} cannot change for {type(algorithm).__name__}, which divides its "
        "budget in advance. Only the LSVI learners go on to another. Keep the stored value, or "
        "start a new run.",
    )
    for key in storage.BUDGETS:
        require(
            config[key] is None or config[key] >= spent[key],
            f"{key} cannot fall below {spent[key]:,}, which the run has already spent.",
        )
    algorithm.load_state_dict(state)


def keep_finished(folder: Path, config: Mapping[str, Any], episodes: int) -> None:
    """Copy a finished run's outcome to a subfolder, and mark the run as unfinished."""
    kept = folder / storage.EARLIER / f"episodes_{episodes}"
    kept.mkdir(parents=True, exist_ok=True)
    storage.write_config(kept, config)
    for name in (storage.POLICY, storage.COVERS, storage.RESULT):
        if (folder / name).exists():
            files.write(kept / name, (folder / name).read_bytes())
    files.write(folder / storage.UNFINISHED, b"result.json is that of an earlier budget.\n")


@contextmanager
def undone_if_refused(folder: Path, config: Mapping[str, Any]) -> Iterator[None]:
    """Put the run's files back as they are now, if an `InputError` soon follows.

    Some refusals need a first batch of episodes, and by then the run has written to its folder.
    """
    dashboard = dashboard_folder(folder, config)
    started, before = time.monotonic(), _run_paths(folder, dashboard)
    # Experience is only ever added, and earlier outcomes never change.
    rewritten = [
        folder / storage.CHECKPOINT / storage.STATE,
        *folder.glob("*"),
        *dashboard.glob("*"),
    ]
    contents = {path: path.read_bytes() for path in rewritten if path in before and path.is_file()}
    try:
        yield
    except InputError:
        if time.monotonic() - started < _UNDO_SECONDS:
            for path, content in contents.items():
                if not path.exists() or path.read_bytes() != content:
                    files.write(path, content)
            for path in sorted(_run_paths(folder, dashboard) - before, reverse=True):
                with suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()
        raise


def _run_paths(folder: Path, dashboard: Path) -> set[Path]:
    """The files and folders that a run writes. The user's may lie beside them."""
    names = storage.CONFIG, storage.RESULT, storage.POLICY, storage.COVERS, storage.UNFINISHED
    subfolders = storage.CHECKPOINT, storage.EARLIER
    patterns = *names, *subfolders, *(f"{s}/**/*" for s in subfolders)
    events = dashboard.glob(storage.EVENTS.format("*"))
    return {*events, *(path for pattern in patterns for path in folder.glob(pattern))}
