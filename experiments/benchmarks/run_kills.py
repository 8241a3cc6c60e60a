"""Does a run that is killed at a random moment resume to the same result?

    python -m experiments.benchmarks.run_kills [--quick] [--kills 30] [NAME ...]

Each kill is a SIGKILL, SIGTERM or SIGINT, at a moment drawn between the first checkpoint and the
time that the unbroken run took. A run that ends before its signal arrives is drawn again.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from experiments.common import ROOT, train
from torchlmdp.files import load

# Small problems that still last a few seconds, and so span several checkpoints.
RUNS = {
    "poem": "algo=poem env.dim=1024 episodes=2500",
    "poem_published": "+exp=published",
    "lsvi_ucb": "algo=lsvi_ucb env.dim=64 env.horizon=6 episodes=400",
    "lsvi_ucb_pp": "algo=lsvi_ucb_pp env.dim=32 env.horizon=6 episodes=200",
    "lsvi_discounted": "+exp=cartpole featurizer.width=64 env.horizon=50 episodes=60",
    "lasso_fqi": "algo=lasso_fqi env.dim=256 env.horizon=4 episodes=3000",
    "epoch_lasso": "algo=epoch_lasso env.dim=256 env.horizon=4 episodes=2000",
    "olive": "algo=olive env.dim=64 env.live=1 env.actions=4 env.horizon=4",
    "pcid": "algo=pcid env=pcid_lock featurizer=identity",
    "poem_softmax": "+exp=block env.horizon=3 episodes=1500",
    "sparse_lsvi": "algo=sparse_lsvi env.dim=128 env.horizon=4 episodes=250",
}
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def kill(overrides, folder, delay, number):
    """Whether the signal stopped the run before its end."""
    command = [sys.executable, "-m", "torchlmdp.train", *overrides, f"hydra.run.dir={folder}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, **quiet) as process:
        while process.poll() is None and not (folder / "checkpoint/state.pt").exists():
            time.sleep(0.005)
        time.sleep(delay)
        process.send_signal(number)
    return not (folder / "result.json").exists()


def outcome(folder):
    """The result without its time, every stored number of the policy, and every logged point."""
    result = json.loads((folder / "result.json").read_text()) | {"seconds": None}
    points = [
        (value.tag, event.step, repr(value.simple_value))
        for file in sorted(folder.glob("events.*"))
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    ]
    return result, plain(load(folder / "policy.pt", "policy")), points


def plain(item):
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, list):
        return [plain(value) for value in item]
    return repr(item.tolist()) if isinstance(item, torch.Tensor) else item


def main(names, kills, scratch):
    draws, unbroken, same = random.Random(0), {}, 0
    for index, name in enumerate(islice(cycle(names), kills)):
        overrides = [*RUNS[name].split(), "eval_episodes=100", "threads=1"]
        if name not in unbroken:
            seconds = train(*overrides, folder=scratch / name)["seconds"]
            unbroken[name] = seconds, outcome(scratch / name)
        seconds, expected = unbroken[name]
        number, stopped = draws.choice(SIGNALS), False
        while not stopped:
            folder, delay = Path(tempfile.mkdtemp(dir=scratch)), draws.uniform(0, seconds)
            stopped = kill(overrides, folder, delay, number)
        saved = load(folder / "checkpoint/state.pt", "algorithm")["algorithm"]["sampler"][
            "episodes"
        ]
        train(f"resume={folder}", folder=folder)
        matches = [a == b for a, b in zip(outcome(folder), expected, strict=True)]
        same += all(matches)
        verdict = "same" if all(matches) else f"DIFFERS (result, policy, events: {matches})"
        print(
            f"{index:2} {name:16} {number.name:8} at {delay:4.1f} of {seconds:4.1f} s, "
            f"from episode {saved:6,}: {verdict}",
            flush=True,
        )
    print(f"{same} of {kills} resumed to the same result, policy and dashboard")
    return same == kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS), metavar="NAME")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(given.names, 2 if given.quick else given.kills, Path(scratch)))
