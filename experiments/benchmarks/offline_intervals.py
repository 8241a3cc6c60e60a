"""How often the 95% interval of `estimate_value` holds the exact value, or comes with a warning."""

import argparse
import time
import warnings

import numpy as np

from experiments.benchmarks.offline_tasks import (
    Lookup,
    Tabled,
    frozen_lake,
    low_rank,
    mixed,
    sepsis,
)
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import OneHot


def lake(features):
    """The optimal rule, from 1,000 episodes in which 3 actions in 10 are uniform."""
    task = frozen_lake()
    grid = np.stack(np.divmod(np.arange(16), 4), 1)
    encoder = OneHot(task.space) if features == "indicators" else Lookup(grid)
    return task, mixed(task.best(), 0.3), task.best(), encoder, 1000


def linear(features):
    """The optimal rule, from 500 uniform episodes."""
    task, table = low_rank()
    encoder = Lookup(table if features == "all" else table[:, :2])
    return task, mixed(task.best(), 1), task.best(), encoder, 500


def patients(features):
    """From 17,000 of the clinicians' episodes: the best of the actions that they often take."""
    task, clinicians, signs = sepsis()
    task.value(None)
    often = clinicians >= np.minimum(0.1, clinicians.max(1, keepdims=True))
    rule = np.eye(task.actions)[np.where(often, task.last_values, -1).argmax(1)]
    if features.endswith("optimal"):
        rule = task.best()
    encoder = OneHot(task.space) if features.startswith("indicators") else Lookup(signs)
    return task, clinicians, rule, encoder, 17_000


CASES = {
    "lake": (lake, "indicators"),
    "linear": (linear, "all"),
    "sepsis": (patients, "indicators"),
    "sepsis_optimal": (patients, "indicators, optimal"),
    "lake_poor": (lake, "coordinates"),
    "linear_poor": (linear, "two"),
    "sepsis_poor": (patients, "signs, optimal"),
}


def study(name, seeds):
    """Even seeds log their propensities, and odd ones leave them to be estimated."""
    build, features = CASES[name]
    task, behaviour, rule, encoder, episodes = build(features)
    truth, rows, started = task.value(lambda step: rule), [], time.process_time()
    for seed in seeds:
        log = task.log(behaviour, episodes, seed, propensities=seed % 2 == 0)
        found = estimate_value(Tabled(task.spec, rule), log, encoder)
        held, warned = found.low <= truth <= found.high, bool(found.warnings)
        rows.append((held, warned, held or warned, found.value, found.high - found.low))
    held, warned, either, value, width = np.sum(rows, 0)
    count = len(seeds)
    print(
        f"{name}: truth {truth:.3f}, mean estimate {value / count:.3f}, width {width / count:.3f}; "
        f"of {count} logs {held:.0f} held, {warned:.0f} warned, {either:.0f} either; "
        f"{(time.process_time() - started) / count:.2f} s a log",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.names:
        study(name, range(options.first, options.first + (1 if options.quick else options.logs)))
