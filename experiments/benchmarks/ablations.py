"""What is each heuristic worth? Runs small tasks with the defaults, and with one part switched off.

python -m experiments.benchmarks.ablations [--quick] [PART ...]
"""

import argparse
import statistics
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch

from experiments.benchmarks.room import Room
from experiments.common import FIRST_SEED
from torchlmdp import envs, features
from torchlmdp.algorithms import LSVIUCB, POEM, DiscountedLSVI, SparseLSVI, poem, sparse_lsvi
from torchlmdp.evaluation import mean_return, optimal_return
from torchlmdp.heads import emulator
from torchlmdp.planning import batches, bonuses, stores
from torchlmdp.selection import anchors, dynamics
from torchlmdp.solvers import emulator_program


def lake(slippery, horizon):
    return lambda seed: envs.GymEnvironment("FrozenLake-v1", {"is_slippery": slippery}, horizon)


def lock(dim, horizon):
    return lambda seed: envs.SparseLock(dim, horizon, seed=seed)


def unpooled(*arguments):
    with patch.object(poem, "can_share", lambda _: False):
        return POEM(*arguments)


# The environment, the featurizer, the algorithm and the episodes.
TASKS = {
    "room, POEM": (lambda seed: Room(5, 12, 3), features.Identity, POEM, 900),
    "room, POEM, unpooled": (lambda seed: Room(5, 12, 3), features.Identity, unpooled, 900),
    "lock, POEM": (lock(512, 10), features.PerAction, POEM, 1000),
    "signed lock, POEM": (
        lambda seed: envs.SignedLock(256, seed=seed),
        features.PerAction,
        POEM,
        4000,
    ),
    "lake, POEM, unpooled": (lake(False, 8), features.OneHot, unpooled, 700),
    "lake, sparse LSVI": (lake(False, 8), features.OneHot, SparseLSVI, 240),
    "lock, sparse LSVI": (lock(128, 6), features.PerAction, SparseLSVI, 200),
    "lock, LSVI-UCB": (lock(24, 10), features.PerAction, LSVIUCB, 200),
    "slippery lake, LSVI-UCB": (lake(True, 20), features.OneHot, LSVIUCB, 600),
    "CartPole, discounted": (
        lambda seed: envs.GymEnvironment("CartPole-v1", horizon=200),
        features.Fourier,
        DiscountedLSVI,
        80,
    ),
}
USUAL = bonuses.Optimism.confidence


def without_retries(self, fit, step):
    return USUAL(replace(self, episodes=0), fit, step)


def least_squares_alone(features, targets, weights, start, **options):
    return replace(emulator_program(features, targets, weights, start, **options), vectors=start)


# The names to replace, and the tasks on which they act.
PARTS = {
    "program": (
        [(emulator, "emulator_program", least_squares_alone)],
        ["lock, POEM", "signed lock, POEM", "room, POEM", "room, POEM, unpooled"],
    ),
    "legs": ([(POEM, "_roll_ins", lambda it, step, n: [(it.cover(step), n)])], ["lock, POEM"]),
    "pooling": ([(poem, "can_share", lambda _: False)], ["room, POEM"]),
    "newest anchors first": ([(poem, "_novelty", lambda *_: 1)], ["room, POEM, unpooled"]),
    "given states": (
        [(module, "state_labels", lambda _: None) for module in (anchors, dynamics)],
        ["lake, POEM, unpooled"],
    ),
    "companions": ([(sparse_lsvi, "_companions", lambda _, known: known)], ["lock, sparse LSVI"]),
    "uniform actions": (
        [(sparse_lsvi, "Dithered", lambda policy, _: policy)],
        ["lake, sparse LSVI", "lock, sparse LSVI"],
    ),
    "patience": (
        [(sparse_lsvi._Patient, "confidence", USUAL)],
        ["lake, sparse LSVI", "lock, sparse LSVI"],
    ),
    "fresh batches": ([(batches, "_FRESH", -1e9)], ["lock, LSVI-UCB", "slippery lake, LSVI-UCB"]),
    "retries": (
        [(bonuses.Optimism, "confidence", without_retries)],
        ["lock, LSVI-UCB", "slippery lake, LSVI-UCB"],
    ),
    "shared steps": ([(stores.TableStore, "shared", lambda _: None)], ["slippery lake, LSVI-UCB"]),
    "thinned rows": ([(stores, "_KEPT_ROWS", 1e18)], ["CartPole, discounted"]),
}


def score(task, seeds):
    """The mean share of the optimal return, or the mean return where that is unknown."""
    make, featurizer, algorithm, episodes = TASKS[task]
    shares = []
    for seed in seeds:
        env = make(seed)
        policy = algorithm(env, featurizer(env.spec.observation), episodes, seed).learn()
        tries = 2000 if "slippery" in task else 50
        shares.append(mean_return(env, policy, tries) / (optimal_return(env) or 1))
    return statistics.mean(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.first_seed, args.first_seed + (1 if args.quick else 8))
    usual = cache(score)
    for part in ["given states"] if args.quick else args.parts:
        replacements, tasks = PARTS[part]
        for task in tasks:
            on, patches = usual(task, seeds), [patch.object(*each) for each in replacements]
            for each in patches:
                each.start()
            print(f"{part} | {task} | {on:.3f} | {score(task, seeds):.3f}", flush=True)
            patch.stopall()


if __name__ == "__main__":
    main()
