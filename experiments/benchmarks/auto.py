"""What does `+exp=auto` earn on tasks that others wrote, with no setting but the budget?"""

import argparse
import statistics

from experiments.benchmarks.tasks import TASKS, DriftingTarget, make
from experiments.common import FIRST_SEED, train

ID = "env.id=experiments.benchmarks.tasks:Task-v0"


def run(name, seed, extra):
    """The seed also lays out the clutter."""
    task = f"+env.kwargs.name={name} +env.kwargs.layout={seed} {TASKS[name][2]}"
    result = train("+exp=auto", ID, *task.split(), f"seed={seed}", "threads=1", *extra)
    if TASKS[name][1] is not None:
        own = {f"x{place}" for place in make(name, seed).task_inputs} | {"the step"}
        result["clutter_kept"] = len(result["kept_inputs"].keys() - own)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS), metavar="NAME")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(FIRST_SEED, FIRST_SEED + 5))
    parser.add_argument("--set", nargs="+", default=["eval_episodes=100"], metavar="KEY=VALUE")
    parser.add_argument("--quick", action="store_true", help="one short run")
    args = parser.parse_args()
    if args.quick:
        args.names, args.seeds, args.set = ["target"], [0], ["episodes=10", "eval_episodes=5"]
    for name in args.names:
        rows = []
        for seed in args.seeds:
            result = run(name, seed, args.set)
            keys = "return", "clutter_kept", "steps", "cpu_seconds", "gigabytes"
            rows.append({key: round(result[key], 3) for key in keys if key in result})
            print(f"  {name}, seed {seed}: {rows[-1]}", *result["warnings"], flush=True)
        medians = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        print(f"{name}, medians: {medians}", flush=True)
        if name == "target":
            print(f"The optimum is {DriftingTarget.best_return():.1f}.")


if __name__ == "__main__":
    main()
