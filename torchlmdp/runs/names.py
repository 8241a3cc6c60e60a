"""A run's name, by which TensorBoard lists it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchlmdp.runs import storage

_LONGEST = 60


def labels(config: Mapping[str, Any]) -> dict[str, Any]:
    """The task, the algorithm and the seed, of a config that need not have been checked."""
    values = storage.flat(config)
    env, algo = (str(values.get(f"{key}._target_")).rpartition(".")[2] for key in ("env", "algo"))
    return {
        "env": str(values.get("env.id", env)).rpartition(":")[2],
        "algo": "auto" if config.get("auto") else algo,
        "seed": config.get("seed"),
    }


def run_name(config: Mapping[str, Any]) -> str:
    """The `labels`, in a form that any file system takes."""
    name = "{env}-{algo}-seed{seed}".format_map(labels(config))
    return re.sub(r"[^\w.-]", "-", name)[-_LONGEST:]


def dashboard_folder(run: Path, config: Mapping[str, Any]) -> Path:
    """TensorBoard names a curve by its folder, so a sweep's numbered job logs into a subfolder."""
    begun = any(run.glob(storage.EVENTS.format("*")))
    return run / run_name(config) if run.name.isdigit() and not begun else run
