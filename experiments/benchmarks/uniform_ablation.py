"""Are the locks hard? Uniform exploration, followed by a planner that is told the latent states.

No learner could make more of the same episodes, so where this fails, exploration does the work.
"""

import argparse

import numpy as np
import torch

from experiments.benchmarks.bit_lock import BitLock
from torchlmdp import envs
from torchlmdp.envs.tabular import TabularModel

# Each lock, and the largest budget at which a benchmark runs it.
LOCKS = {
    "sparse": (envs.SparseLock, 5000),
    "signed, without its mixing": (envs.SignedLock, 12_000),
    "bits": (lambda seed: BitLock(layout=seed), 10_000),
    "block": (envs.DiabolicalLock, 100_000),
    "pcid": (envs.PCIDLock, 20_000),
    "tree": (envs.TreeLock, 20_000),
    "learned": (envs.NoisyInputLock, 15_000),
    "pixels": (envs.ImageLock, 30_000),
}


def share_of_optimal(model, episodes, seed):
    """The exact value of the plan for the model that uniform episodes estimate, over V*."""
    rng, (_, _, actions) = np.random.default_rng(seed), model.rewards.shape
    arrivals, counts = rng.multinomial(episodes, model.start.numpy()), []
    for transitions in model.transitions.numpy():
        tried = rng.multinomial(arrivals, np.full(actions, 1 / actions))
        counts.append(rng.multinomial(tried, transitions))
        arrivals = counts[-1].sum((0, 1))
    counts = torch.tensor(np.stack(counts)).double()
    visits = counts.sum(-1, keepdim=True)
    rewards = model.rewards * (visits[..., 0] > 0)
    values = TabularModel(counts / visits.clamp(min=1), rewards, model.start).optimal_action_values
    best = (values == values.amax(-1, keepdim=True)).double()
    return model.value(best / best.sum(-1, keepdim=True)) / model.optimal_return()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    seeds = range(1 if parser.parse_args().quick else 50)
    for name, (make, episodes) in LOCKS.items():
        shares = [share_of_optimal(make(seed=seed).model, episodes, seed) for seed in seeds]
        print(
            f"{name}, {episodes:,} episodes: {sum(share >= 0.9 for share in shares)} of "
            f"{len(shares)} seeds reach 0.9; median {np.median(shares):.2f}"
        )


if __name__ == "__main__":
    main()
