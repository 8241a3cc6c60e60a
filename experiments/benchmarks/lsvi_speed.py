"""How fast is LSVI-UCB beside rlberry-scool's, and how does its cost grow with the episodes?"""

import argparse
import json
import statistics
import subprocess
import time

import torch

from experiments.benchmarks import linear_task
from experiments.common import FIRST_SEED, train
from torchlmdp.algorithms import LSVIUCB
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import PerAction


def ours(seed, episodes, dim, **options):
    env = GymEnvironment(linear_task.LinearTask, {"dim": dim, "seed": seed}, linear_task.HORIZON)
    started = time.process_time()
    policy = LSVIUCB(env, PerAction(env.spec.observation), episodes, seed, **options).learn()
    seconds = time.process_time() - started
    share = linear_task.LinearTask(dim, seed).share_of_optimum(policy.act)
    return {"seconds": seconds, "share": share}


def rlberry(python, *arguments):
    command = [python, linear_task.__file__, *map(str, arguments)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def report(label, results):
    seconds = statistics.median(result["seconds"] for result in results)
    shares = [round(float(result["share"]), 3) for result in results]
    print(f"{label}: median {seconds:.2f} CPU s, share of the optimum {shares}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rlberry", help="a Python that has rlberry-scool")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    episodes, dim, seeds = (
        (8, 24, range(1)) if args.quick else (200, 256, range(FIRST_SEED, FIRST_SEED + 5))
    )
    # These go first, since a child's peak memory starts from its parent's.
    for budget in episodes, 10 * episodes:
        overrides = f"env.dim={dim}", "env.actions=4", "algo=lsvi_ucb", "eval_episodes=10"
        result = train(*overrides, f"episodes={budget}", "threads=1")
        print(f"command line, {budget} episodes: {result['gigabytes']:.2f} GB at the peak")
    report("default", [ours(seed, episodes, dim) for seed in seeds])
    report("growth=0", [ours(seed, episodes, dim, growth=0) for seed in seeds])
    report("share_steps=False", [ours(0, episodes, dim, share_steps=False)])
    report("ten times the episodes", [ours(0, 10 * episodes, dim)])
    if args.rlberry:
        # Its time is quadratic in the episodes, so the bonus is searched on a quarter of them.
        # Without a bonus it acts uniformly and plans only at the end.
        trials = {
            scale: rlberry(args.rlberry, 0, scale, episodes // 4, dim) for scale in (0.01, 0.1, 1)
        }
        print("rlberry's search", trials, flush=True)
        best = max(trials, key=lambda scale: trials[scale]["share"])
        report(f"rlberry, bonus {best}", [rlberry(args.rlberry, 0, best, episodes, dim)])
        report("rlberry, no bonus", [rlberry(args.rlberry, 0, 0, episodes, dim)])


if __name__ == "__main__":
    main()
