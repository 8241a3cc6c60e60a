"""Runs grouped by their settings, with intervals over seeds."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from torchlmdp.errors import require
from torchlmdp.runs import storage
from torchlmdp.runs.summary import printable


@dataclass
class Group:
    """Runs that differ only in their seed. `label` holds what sets them apart from the others."""

    settings: dict[str, Any]
    label: str = ""
    results: list[dict[str, Any]] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    unfinished: list[Path] = field(default_factory=list)
    repeats: list[Path] = field(default_factory=list)

    def values(self, key: str) -> list[Any]:
        return [result[key] for result in self.results]

    @property
    def optimal_return(self) -> float | None:
        """The mean over the seeds, which may draw different layouts."""
        optima = self.values("optimal_return")
        return None if not optima or None in optima else round(float(np.mean(optima)), 9)

    def curves(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Episodes or steps [n] that every run has reached, and the runs' values there, [runs, n].

        Runs measure at different episodes, so values are interpolated between their points.
        """
        curves = [np.array(result[key]).T for result in self.results if result.get(key)]
        if not curves:
            return np.zeros(0), np.zeros((0, 0))
        first = max(episodes[0] for episodes, _ in curves)
        grid = np.unique(max(curves, key=lambda curve: curve[0, -1])[0].clip(min=first))
        return grid, np.array([np.interp(grid, *curve) for curve in curves])


def interval(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of Student's 95% interval, which is NaN for one value."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return mean, math.nan
    spread = np.std(np.subtract(values, values[0]), ddof=1)  # Exactly 0 for equal values.
    return mean, float(scipy.special.stdtrit(count - 1, 0.975) * spread / math.sqrt(count))


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """The run folders at or under `folders`, each once.

    The outcome of an earlier budget counts only while its run has no newer one, or when named.
    """
    runs: dict[Path, None] = {}
    for folder in folders:
        found = [
            file.parent.resolve()
            for file in sorted(folder.rglob(storage.CONFIG))
            if any((file.parent / name).exists() for name in (storage.RESULT, storage.CHECKPOINT))
            and not _superseded(file.parent, folder)
        ]
        require(found, f"{folder} holds no run. Give the folders of runs or of sweeps.")
        runs |= dict.fromkeys(found)
    return list(runs)


def _superseded(run: Path, searched: Path) -> bool:
    earlier = run.parent
    named = searched in (run, earlier)
    return earlier.name == storage.EARLIER and not named and storage.finished(earlier.parent)


def group_runs(runs: Iterable[Path]) -> list[Group]:
    groups: list[Group] = []
    configs = {run: _flat(storage.read_config(run)) for run in runs}
    # A seed such as env.seed is a setting only where it does not follow the run's own.
    fixed: dict[str, set[str]] = defaultdict(set)
    for config in configs.values():
        fixed[str(_without_seeds(config))] |= {k for k, v in config.items() if v != config["seed"]}
    for run, config in configs.items():
        settings = _without_seeds(config, kept=fixed[str(_without_seeds(config))])
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := Group(settings))
        if not storage.finished(run):
            group.unfinished.append(run)
        elif config["seed"] in group.seeds:  # It would narrow the interval without new evidence.
            group.repeats.append(run)
        else:
            group.seeds.append(config["seed"])
            group.results.append(storage.read_result(run))
    for group in groups:
        keys = [key for key in group.settings if _sets_apart(key, group, groups)] or storage.GROUPS
        group.label = " ".join(f"{key}={printable(str(group.settings[key]))}" for key in keys)
    return groups


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """The config by dotted keys, without those that only say where it ran, or why."""
    flat: dict[str, Any] = {}
    for key, value in storage.flat(config).items():
        if key.endswith("._target_"):
            flat[key.removesuffix("._target_")] = value.rsplit(".", 1)[-1]
        elif key not in (*storage.FREE_ON_RESUME, "auto"):
            flat[key] = value
    return flat


def _without_seeds(config: dict[str, Any], kept: Container[str] = ()) -> dict[str, Any]:
    return {k: v for k, v in config.items() if k in kept or k.rpartition(".")[2] != "seed"}


def _sets_apart(key: str, group: Group, groups: list[Group]) -> bool:
    # A setting is compared only with the same class's: another algorithm lacks it anyway.
    section = key.split(".")[0]
    return any(
        other.settings.get(key) != group.settings[key]
        for other in groups
        if key == section or other.settings[section] == group.settings[section]
    )
