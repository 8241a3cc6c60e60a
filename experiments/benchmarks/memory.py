"""How near is the memory guard's estimate to the real peak, above what the process held before?

python -m experiments.benchmarks.memory [--quick] [NAME ...]
"""

import argparse
import multiprocessing
import resource
import sys

import gymnasium
import numpy as np
import psutil
import torch
from gymnasium.spaces import Box, Discrete

from experiments.common import FIRST_SEED
from torchlmdp import algorithms, envs, features, memory
from torchlmdp.features.selected import Selected


def lock(dim, horizon=10, actions=6):
    return lambda: envs.SparseLock(dim, horizon, actions, seed=FIRST_SEED)


def wide_car():
    def make():
        space, car = Box(-9, 9, (20_000,)), gymnasium.make("MountainCar-v0")
        return gymnasium.wrappers.TransformObservation(car, lambda x: np.tile(x, 10_000), space)

    return envs.GymEnvironment(make)


def cluttered_car():
    return envs.GymEnvironment("torchlmdp/Cluttered-v0", {"task": "MountainCar-v0"})


class Buttons(gymnasium.Env):
    """Three states and a thousand actions."""

    observation_space, action_space = Discrete(3), Discrete(1000)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return int(action) % 3, float(action == 7), False, False, {}


def buttons():
    return envs.GymEnvironment(Buttons, horizon=2)


def first_two(space):
    return Selected(features.Identity(space), [0, 1])


# The environment, the featurizer, the algorithm and the usual number of episodes.
JOBS = {
    "poem": (lock(4096), features.PerAction, "POEM", 2000),
    "poem_signed": (lambda: envs.SignedLock(512), features.PerAction, "POEM", 1200),
    "poem_actions": (lock(2100, 2, 500), features.PerAction, "POEM", 2000),
    "poem_buttons": (buttons, features.OneHot, "POEM", 8000),
    "poem_published": (lock(1024, 3, 3), features.PerAction, "PublishedPOEM", 5000),
    "sparse_lsvi": (lock(4096), features.PerAction, "SparseLSVI", 100),
    "lsvi_ucb": (lock(256), features.PerAction, "LSVIUCB", 200),
    "lsvi_ucb_pp": (lock(128), features.PerAction, "LSVIUCBPlusPlus", 200),
    "lsvi_discounted": (wide_car, first_two, "DiscountedLSVI", 15),
    "sparse_discounted": (cluttered_car, features.Identity, "SparseDiscountedLSVI", 120),
    "grown_lsvi": (lambda: envs.TreeLock(seed=FIRST_SEED), features.Identity, "GrownLSVI", 500),
    "pcid": (lambda: envs.PCIDLock(seed=FIRST_SEED), features.Identity, "PCID", 5000),
    "lasso_fqi": (lock(4096), features.PerAction, "LassoFQI", 500),
    "epoch_lasso": (lock(4096), features.PerAction, "EpochLasso", 100),
}


def measure(name, factor):
    make, featurizer, algorithm, episodes = JOBS[name]
    torch.set_num_threads(1)
    env, estimates, guard = make(), [0], memory.require_memory
    for module in [each for key, each in sys.modules.items() if key.startswith("torchlmdp")]:
        if vars(module).get("require_memory") is guard:
            module.require_memory = lambda needed, *_: estimates.append(needed)
    before, episodes = psutil.Process().memory_info().rss, round(factor * episodes)
    learner = getattr(algorithms, algorithm)
    learner(env, featurizer(env.spec.observation), episodes, FIRST_SEED).learn()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    estimate = max(estimates) + memory.WORKING_SPACE
    print(f"{name} | {episodes:,} | {estimate / 1e6:,.0f} MB | {peak / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), metavar="NAME")
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 10], help="of the episodes")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    for name in ["lsvi_ucb"] if args.quick else args.names:
        for factor in [0.05] if args.quick else args.factors:
            job = multiprocessing.get_context("spawn").Process(target=measure, args=(name, factor))
            job.start()
            job.join()
            if job.exitcode:
                raise SystemExit(job.exitcode)


if __name__ == "__main__":
    main()
