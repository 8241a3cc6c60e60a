"""Running the command line from a benchmark."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIRST_SEED = 1000  # Reported seeds count from here. Those below are for development.


def train(*overrides, folder=None, root=ROOT):
    """Run `torchlmdp.train` in a process of its own, and return its result.json.

    The result also has the whole process's `wall_seconds`, `cpu_seconds` and peak `gigabytes`.
    The run folder is deleted unless `folder` names it. `root` is the checkout to run.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        folder = Path(folder or scratch)
        command = [sys.executable, "-m", "torchlmdp.train", *overrides, f"hydra.run.dir={folder}"]
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=root, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()[-3000:]}")
        return json.loads((folder / "result.json").read_text()) | {
            "wall_seconds": time.perf_counter() - started,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "gigabytes": usage.ru_maxrss * 1024 / 1e9,
        }
