"""How much faster do two worker processes step a simulator that works 5 ms a step?"""

import argparse
import time
from contextlib import closing

import gymnasium
import torch

from torchlmdp.algorithms import DiscountedLSVI
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import Fourier


class Slow(gymnasium.Wrapper):
    def step(self, action):
        until = time.process_time() + 0.005
        while time.process_time() < until:
            pass
        return self.env.step(action)


def run(workers, episodes):
    """The seconds of wall time, and the steps taken."""
    with closing(
        GymEnvironment(lambda: Slow(gymnasium.make("MountainCar-v0")), workers=workers)
    ) as env:
        started, learner = (
            time.perf_counter(),
            DiscountedLSVI(env, Fourier(env.spec.observation), episodes, 1000),
        )
        learner.learn()
        return time.perf_counter() - started, learner.sampler.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    episodes = 1 if parser.parse_args().quick else 100
    torch.set_num_threads(1)
    (alone, steps), (shared, same) = run(1, episodes), run(2, episodes)
    print(f"{steps} and {same} steps: {alone:.1f} s and {shared:.1f} s, {alone / shared:.2f} times")


if __name__ == "__main__":
    main()
