"""Does Taxi's action mask save episodes, and is an illegal action ever played under it?"""

import argparse

import gymnasium
import torch

from experiments.common import FIRST_SEED
from torchlmdp.algorithms import DiscountedLSVI
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation.exact import exact_return, optimal_return
from torchlmdp.features import OneHot


class Counted(gymnasium.Wrapper):
    illegal = 0

    def step(self, action):
        Counted.illegal += not self.unwrapped.action_mask(self.unwrapped.s)[action]
        return self.env.step(action)


def episodes_needed(masked, seed, budget):
    """The episodes at the first check, one in every tenth more, that finds 0.95 of optimal."""
    env = GymEnvironment(lambda: Counted(gymnasium.make("Taxi-v4")), action_mask=masked)
    learner, plain = (
        DiscountedLSVI(env, OneHot(env.spec.observation), budget, seed),
        GymEnvironment("Taxi-v4"),
    )
    checked = 50
    for _ in learner.run():
        if learner.sampler.episodes >= 1.1 * checked:
            checked = learner.sampler.episodes
            if exact_return(plain, learner.policy) >= 0.95 * optimal_return(plain):
                return checked
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    seeds, budget = (1, 5) if parser.parse_args().quick else (5, 600)
    torch.set_num_threads(1)
    for masked in True, False:
        Counted.illegal = 0
        needed = [episodes_needed(masked, FIRST_SEED + each, budget) for each in range(seeds)]
        print(f"mask {masked}: episodes {needed}, {Counted.illegal} illegal actions", flush=True)


if __name__ == "__main__":
    main()
