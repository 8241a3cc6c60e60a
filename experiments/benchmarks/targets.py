"""Do the defaults solve each lock within its budget, and at what cost in time and memory?

python -m experiments.benchmarks.targets [--quick] [NAME ...] [--seeds N ...] [--set KEY=VALUE ...]

Each run is the command line in a process of its own, and its seed draws a new lock.
"""

import argparse
import statistics
import tempfile

import torch

from experiments.benchmarks.bit_lock import BitLock
from experiments.benchmarks.cluttered_lock import cluttered_lock
from experiments.common import FIRST_SEED, train
from torchlmdp import load_policy
from torchlmdp.envs import NoisyInputLock
from torchlmdp.features import Gate

BIT_LOCK = "env=gym env.id=experiments.benchmarks.bit_lock:BitLock-v0 featurizer=identity algo=poem"
CLUTTERED = (
    "env=gym env.id=experiments.benchmarks.cluttered_lock:ClutteredLock-v0 featurizer=mlp algo=poem"
)
SLOW_LAKE = "env=gym env.id=experiments.benchmarks.slow_lake:SlowLake-v0"
PCID = "env=pcid_lock featurizer=softmax algo=poem episodes=20000"
# The overrides, the number of seeds, and the share of the optimal return to reach.
TARGETS = {
    "sparse": ("+exp=sparse", 10, 0.95),
    "sparse_16384": ("+exp=sparse env.dim=16384", 3, 0.95),
    "signed": ("+exp=signed", 10, 0.95),
    "bits": (f"{BIT_LOCK} episodes=10000", 10, 0.9),
    "published": ("+exp=published", 5, 0.95),
    "sparse_lsvi": ("+exp=sparse_lsvi episodes=640", 10, 0.95),
    "block": ("+exp=block", 5, 0.95),
    "block_5": ("+exp=block env.horizon=5 episodes=2700", 5, 0.95),
    "pcid_bernoulli": (PCID, 5, 0.9),
    "pcid_gaussian": (f"{PCID} env.noise=gaussian", 5, 0.9),
    "tree": ("+exp=tree", 5, 0.95),
    "learned": ("+exp=learned", 5, 0.9),
    "learned_no_penalty": ("+exp=learned featurizer.penalty=null", 5, 0.9),
    "learned_lsvi": ("+exp=learned_lsvi", 5, 0.9),
    "learned_lsvi_no_penalty": ("+exp=learned_lsvi featurizer.penalty=null", 5, 0.9),
    "cluttered": (f"{CLUTTERED} episodes=15000 featurizer.penalty=group_lasso", 5, 0.9),
    "cluttered_no_penalty": (f"{CLUTTERED} episodes=15000", 5, 0.9),
    "slow_lake": (f"{SLOW_LAKE} featurizer=identity algo=sparse_lsvi episodes=400", 5, 1.0),
    "pixels": ("+exp=pixels", 5, 0.9),
}


def run(name, seed, extra):
    overrides = [*TARGETS[name][0].split(), f"seed={seed}", *extra]
    overrides += [f"+env.kwargs.layout={seed}"] * ("env=gym" in overrides)
    lock = cluttered_lock(seed) if name.startswith("cluttered") else BitLock(layout=seed)
    with tempfile.TemporaryDirectory() as folder:
        result = train(*overrides, folder=folder)
        gates = [part for part in load_policy(folder).modules() if isinstance(part, Gate)]
    optimal = result["optimal_return"] or lock.unwrapped.model.optimal_return()
    optimal = 1 if name == "slow_lake" else optimal
    result["share"] = result["return"] / optimal
    if gates:
        informative = NoisyInputLock(seed=seed).informative_inputs()
        informative = torch.as_tensor(getattr(lock, "task_inputs", informative))
        result["noise_open"] = int((~torch.isin(gates[0].surviving_groups(), informative)).sum())
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS), metavar="NAME")
    parser.add_argument("--seeds", type=int, nargs="+", help="instead of the target's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--quick", action="store_true", help="one short run of the bit lock")
    args = parser.parse_args()
    if args.quick:
        args.names, args.seeds, args.set = ["bits"], [0], ["episodes=200", "eval_episodes=20"]
    for name in args.names:
        _, seeds, goal = TARGETS[name]
        results = []
        for seed in args.seeds or range(FIRST_SEED, FIRST_SEED + seeds):
            results.append(run(name, seed, args.set))
            keys = "share", "noise_open", "seconds", "cpu_seconds", "gigabytes"
            shown = {key: round(value, 3) for key, value in results[-1].items() if key in keys}
            print(f"  {name}, seed {seed}: {shown}", *results[-1]["warnings"], flush=True)
        shares = [result["share"] for result in results]
        print(
            f"{name}, {results[0]['episodes']:,} episodes: "
            f"{sum(share >= goal for share in shares)} of {len(shares)} seeds reach {goal}; "
            f"median {statistics.median(shares):.3f}, worst {min(shares):.3f}; at most "
            f"{max(result['cpu_seconds'] for result in results):.0f} CPU s and "
            f"{max(result['gigabytes'] for result in results):.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
