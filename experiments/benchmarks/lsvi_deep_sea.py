"""After how many episodes does LSVI-UCB solve DeepSea, by bsuite's rule?

The rule: under 90% of the episodes so far left the path, within 10,000 and 2^size + 100 episodes.
A run stops there, and its policy at that point is scored.
"""

import argparse
import time

import torch

from experiments.common import FIRST_SEED
from torchlmdp.algorithms import LSVIUCB
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import DeepSea
from torchlmdp.features import OneHot


def solve(size, seed):
    """The episodes needed, or None, and the policy's return."""
    env = DeepSea(size, seed)
    algorithm, solved = LSVIUCB(env, OneHot(env.spec.observation), 10_000, seed), None
    for _ in algorithm.run():
        episodes = algorithm.sampler.episodes
        if env.bad_episodes() < 0.9 * episodes:
            solved = episodes if episodes < 2**size + 100 else None
            break
    sampler = Sampler(env, 10, torch.Generator().manual_seed(seed))
    return solved, round(float(sampler.rollout(algorithm.policy, 10).returns.mean()), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    for size in [6] if quick else range(10, 51, 10):
        started, seeds = time.process_time(), range(FIRST_SEED, FIRST_SEED + (1 if quick else 5))
        episodes, returns = zip(*(solve(size, seed) for seed in seeds), strict=True)
        seconds = (time.process_time() - started) / len(seeds)
        print(
            f"size {size}: episodes {episodes}, returns {returns}, {seconds:.1f} CPU s", flush=True
        )


if __name__ == "__main__":
    main()
