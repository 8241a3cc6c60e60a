"""How long do common jobs take, here and in another checkout of the project?

python -m experiments.benchmarks.speed [--quick] [NAME ...] [--beside PATH] [--seeds N ...]

Each job is a process with one thread. The time of a command line includes its start-up.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box

from experiments.benchmarks import offline_tasks
from experiments.common import FIRST_SEED, ROOT, train
from torchlmdp import algorithms, envs, features

LOCK = "+exp=sparse episodes=2000 eval_episodes=200"
COMMANDS = {
    "sparse": "+exp=sparse",
    "block": "+exp=block",
    "mountain_car": "+exp=mountain_car",
    "d_8192": f"{LOCK} env.dim=8192",
    "d_65536": f"{LOCK} env.dim=65536",
    "d_262144": f"{LOCK} env.dim=262144 episodes=3000",
    "tree_128": "+exp=tree env.bits=128",
}


def cartpole(seed):
    """Sparse LSVI on CartPole's four inputs."""
    env = envs.GymEnvironment("CartPole-v1", horizon=100)
    learner = algorithms.SparseLSVI(env, features.Identity(env.spec.observation), 150, seed)
    learner.learn()
    return f"{learner.sampler.steps:,} steps"


def vitals(seed):
    """A discounted fit to 17,000 episodes of ICU-Sepsis, seen as 47 vital signs."""
    task, clinicians, signs = offline_tasks.sepsis()
    _, states, actions, arrivals = task.rows(clinicians, 17_000, seed)
    rewards, ends = task.rewards[states, actions, arrivals], task.ends[arrivals]
    return discounted_fit(signs[states], actions, rewards, signs[arrivals], ends)


def long_log(seed, episodes=16_000):
    """A log of the same size, in which no observation ever recurs."""
    random, length = np.random.default_rng(seed), 10
    actions, pushes = random.integers(25, size=(episodes, length)), random.normal(size=(25, 47))
    states = [random.normal(size=(episodes, 47))]
    for step in range(length):
        noise = random.normal(size=(episodes, 47))
        states.append(0.8 * states[-1] + 0.2 * pushes[actions[:, step]] + 0.3 * noise)
    seen = np.stack(states, 1).astype(np.float32)
    before, after = seen[:, :-1].reshape(-1, 47), seen[:, 1:].reshape(-1, 47)
    ends = np.tile(np.arange(length) == length - 1, episodes)
    return discounted_fit(before, actions.ravel(), after[:, 0], after, ends)


def discounted_fit(*columns):
    data = algorithms.LoggedData(*columns)
    space = envs.ObservationSpec.of(Box(-np.inf, np.inf, (47,)))
    algorithms.fit_offline(data, features.Identity(space), discount=0.99)
    return f"{len(data):,} rows"


PROGRAMS = {"cartpole": cartpole, "vitals": vitals, "long_log": long_log}


def measure(name, seed, root):
    if name in PROGRAMS:  # The package comes from `root`, and then this file from here.
        code = (
            f"import sys, torchlmdp; sys.path[0] = {str(ROOT)!r}; "
            f"from experiments.benchmarks.speed import timed; timed({name!r}, {seed})"
        )
        return subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip()
    result = train(*COMMANDS[name].split(), f"seed={seed}", "threads=1", root=root)
    return (
        f"{result['cpu_seconds']:.1f} s, {result['gigabytes']:.2f} GB, "
        f"return {result['return']:.3f} of {result['optimal_return'] or np.nan:.3f}"
    )


def timed(name, seed):
    torch.set_num_threads(1)
    started = time.process_time()
    size = PROGRAMS[name](seed)
    print(f"{time.process_time() - started:.1f} s for {size}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*COMMANDS, *PROGRAMS], metavar="NAME")
    parser.add_argument("--beside", type=Path, nargs="*", default=[], metavar="PATH")
    parser.add_argument("--seeds", type=int, nargs="+", default=[FIRST_SEED])
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    for name in ["cartpole"] if args.quick else args.names:
        for seed in args.seeds:
            for root in ROOT, *args.beside:
                print(f"{name}, seed {seed}, {root}: {measure(name, seed, root)}", flush=True)


if __name__ == "__main__":
    main()
