"""Runs jobs, each in a process of its own on one thread.

This process imports no torch, because a child's peak memory starts from its parent's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from experiments.common import ROOT
from experiments.scoreboard.model import Job, Row

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MUJOCO_GL": "disable",
}
BYTES_IN_MAXRSS = 1 if sys.platform == "darwin" else 1024


class Run(NamedTuple):
    """One seed of one job. `subject` says whose it is, and `version` which code it measures."""

    row: Row
    subject: str
    job: Job
    seed: int
    version: str
    python: str = sys.executable
    checkout: str | None = None


def installed(python):
    """The version of each package that this interpreter has, by its name as pip gives it."""
    code = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    lines = subprocess.check_output([python, "-c", code], text=True).splitlines()
    return {name.lower().replace("_", "-"): version for name, version in map(str.split, lines)}


def execute(runs, jobs, tiny):
    """Yields each run as it ends, with its figures, or with None and the end of its output."""
    waiting, running = list(enumerate(runs)), {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    index, run = waiting.pop(0)
                    result = Path(scratch, f"{index}.json")
                    process = _start(run, tiny, result)
                    running[process.pid] = process, run, result
                pid, status, usage = os.wait4(-1, 0)
                process, run, result = running.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                if process.returncode or not result.exists():
                    yield run, None, result.with_suffix(".log").read_text()[-3000:]
                else:
                    cost = {
                        "seconds": round(usage.ru_utime + usage.ru_stime, 2),
                        "gigabytes": round(usage.ru_maxrss * BYTES_IN_MAXRSS / 1e9, 3),
                    }
                    yield run, cost | json.loads(result.read_text()), ""
        finally:
            for process, _, _ in running.values():
                process.kill()
                process.wait()


def _start(run, tiny, result):
    request = {"function": run.job.function, "seed": run.seed, "arguments": run.job.sized(tiny)}
    request["checkout"] = run.checkout
    words = [run.python, "-m", "experiments.scoreboard.worker", json.dumps(request), result]
    with result.with_suffix(".log").open("w") as log:
        return subprocess.Popen(
            words, cwd=ROOT, env=os.environ | ENVIRONMENT, stdout=log, stderr=log
        )
