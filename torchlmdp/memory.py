"""Refusing a job that cannot fit, before it starts."""

from functools import cache
from pathlib import Path

import psutil
import torch

from torchlmdp.errors import require

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
WORKING_SPACE = 40e6  # Bytes. Torch loads its kernels and their buffers when they are first used.
CHUNK_ENTRIES = 2**20  # Work on so many numbers at once keeps its temporaries in the cache.


def chunked(rows: torch.Tensor, entries: int | None = None) -> tuple[torch.Tensor, ...]:
    """`rows` in chunks, where the work on one row takes so many `entries`, by default its own."""
    return rows.split(max(1, CHUNK_ENTRIES // max(1, entries or rows[:1].numel())))


def require_memory(
    needed: float, job: str, remedy: str, device: torch.device | None = None
) -> None:
    """Refuse `job` if it needs more bytes than this process may have, here or on `device`."""
    if needed < WORKING_SPACE / 4:  # Asking the system would cost more than such a job.
        return
    needed += WORKING_SPACE
    limits = {"this machine has": psutil.virtual_memory().total, **_group_limit()}
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits["the limit on this process (ulimit -v) leaves"] = (
                most - process.memory_info().vms
            )
    if device is not None and device.type == "cuda" and torch.cuda.is_available():
        limits = {"the GPU has": torch.cuda.get_device_properties(device).total_memory}
    holder, available = min(limits.items(), key=lambda limit: limit[1])
    require(
        needed <= available,
        f"{job} needs about {needed / 1e9:,.1f} GB, and {holder} "
        f"{available / 1e9:,.1f} GB. {remedy}",
    )


@cache
def _group_limit() -> dict[str, int]:
    """The limit of a container or a batch job, which any of its control group's parents may set."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        root, name = (
            (_CGROUPS / controllers, "memory.limit_in_bytes")
            if controllers
            else (_CGROUPS, "memory.max")
        )
        group = Path(path.lstrip("/"))
        files = (root / folder / name for folder in (group, *group.parents))
        found += [file.read_text().strip() for file in files if file.exists()]
    sizes = [int(text) for text in found if text.isdigit()]
    return {"this job's control group allows": min(sizes)} if sizes else {}
