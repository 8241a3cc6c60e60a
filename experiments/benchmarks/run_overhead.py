"""What share of `+exp=sparse` goes to logging and checkpoints?

python -m experiments.benchmarks.run_overhead [--quick] [OVERRIDE ...]
"""

import argparse
import io
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from unittest.mock import patch

import numpy as np

from experiments.common import FIRST_SEED
from torchlmdp import train
from torchlmdp.cli.launch import launch
from torchlmdp.runs import run, storage
from torchlmdp.runs.dashboard import Dashboard
from torchlmdp.runs.run import Run

# Each part's time excludes the parts that it calls.
PARTS = {
    "learning": [(Run, "execute")],
    "evaluation": [(run, "measure"), (run, "sample_codes"), (run, "optimal_return")],
    "planning for the curve": [(Run, "_add_curve_point")],
    "logging": [
        (Run, "_log"),
        (Dashboard, "__init__"),
        (Dashboard, "text"),
        (Dashboard, "figures"),
        (Dashboard, "codes"),
    ],
    "checkpoints": [(Run, "_save"), (Run, "_write_checkpoint")],
    "policy and covers": [(storage, "save_policy"), (storage, "save_covers")],
}


def measure(overrides):
    """CPU and wall seconds, [2], for each part of one run."""
    spent, running = {part: np.zeros(2) for part in PARTS}, []

    def timed(part, function):
        def call(*arguments, **options):
            running.append(part)
            before = np.array([time.process_time(), time.perf_counter()])
            try:
                return function(*arguments, **options)
            finally:
                elapsed = np.array([time.process_time(), time.perf_counter()]) - before
                spent[running.pop()] += elapsed
                if running:
                    spent[running[-1]] -= elapsed

        return call

    with ExitStack() as stack:
        for part, places in PARTS.items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redirect_stdout(io.StringIO()))
        launch(train.main, ["+exp=sparse", "threads=1", *overrides, f"hydra.run.dir={folder}"])
    return spent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    small = ["env.dim=256", "episodes=1000"] * given.quick
    runs = [
        measure([*small, *given.overrides, f"seed={seed}"])
        for seed in range(FIRST_SEED, FIRST_SEED + (1 if given.quick else 3))
    ]
    means = {part: np.mean([each[part] for each in runs], 0) for part in PARTS}
    total = sum(means.values())
    means["logging and all files"] = sum(means[part] for part in list(PARTS)[3:])
    print(f"{'part':24}{'CPU s':>8}{'share':>8}{'wall s':>8}{'share':>8}")
    for part, seconds in means.items():
        cells = (
            f"{each:8.2f}{share:8.1%}" for each, share in zip(seconds, seconds / total, strict=True)
        )
        print(f"{part:24}{''.join(cells)}")
