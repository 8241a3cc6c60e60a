"""How much faster do two worker processes step a simulator that works 5 ms a step?"""

import argparse
import time
from contextlib import closing

import gymnasium
import torch

from experiments.common import FIRST_SEED
from torchlmdp.algorithms import POEM, DiscountedLSVI
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import Fourier, OneHot

# The task, its horizon, the featurizer, the algorithm and its episodes.
JOBS = {
    "poem": ("FrozenLake-v1", 10, OneHot, POEM, 3000),
    "lsvi_discounted": ("MountainCar-v0", None, Fourier, DiscountedLSVI, 100),
}


class Slow(gymnasium.Wrapper):
    def step(self, action):
        until = time.process_time() + 0.005
        while time.process_time() < until:
            pass
        return self.env.step(action)


def run(name, workers, episodes):
    """The seconds of wall time, and the steps taken."""
    task, horizon, featurizer, algorithm, _ = JOBS[name]
    env = GymEnvironment(lambda: Slow(gymnasium.make(task)), horizon=horizon, workers=workers)
    with closing(env):
        started = time.perf_counter()
        learner = algorithm(env, featurizer(env.spec.observation), episodes, FIRST_SEED)
        learner.learn()
        return time.perf_counter() - started, learner.sampler.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), metavar="NAME")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in ["lsvi_discounted"] if args.quick else args.names:
        episodes = 1 if args.quick else JOBS[name][-1]
        (alone, steps), (shared, same) = run(name, 1, episodes), run(name, 2, episodes)
        times = f"{alone:.1f} s and {shared:.1f} s, {alone / shared:.2f} times"
        print(f"{name}, {steps} and {same} steps: {times}", flush=True)


if __name__ == "__main__":
    main()
