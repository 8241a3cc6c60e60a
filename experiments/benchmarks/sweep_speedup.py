"""How much faster are eight seeds of `+exp=sparse` on two joblib workers than on one thread?

    python -m experiments.benchmarks.sweep_speedup [--quick]

It compares wall times, start-up included, so it needs two idle cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.common import ROOT


def sweep(*overrides):
    """The wall seconds of a sweep, and each run's return."""
    # The launcher must limit the threads itself, as it does for a user.
    variables = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torchlmdp.train", "-m", *overrides]
        started = time.perf_counter()
        subprocess.run(
            [*command, f"hydra.sweep.dir={folder}"],
            cwd=ROOT,
            env=variables,
            check=True,
            capture_output=True,
        )
        seconds = time.perf_counter() - started
        results = sorted(Path(folder).glob("*/result.json"))
        return seconds, [json.loads(file.read_text())["return"] for file in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    small = ["seed=0,1", "env.dim=64", "episodes=500"]
    settings = ["+exp=sparse", *(small if parser.parse_args().quick else ["seed=range(8)"])]
    alone, expected = sweep(*settings, "threads=1")
    paired, returns = sweep(*settings, "hydra/launcher=cores", "hydra.launcher.n_jobs=2")
    print(f"One single-threaded worker  {alone:6.1f} s")
    print(f"Two joblib workers          {paired:6.1f} s")
    print(f"Speed-up {alone / paired:.2f}; equal returns: {returns == expected}")
