"""How well do the LSVI presets do on Gymnasium's tasks, and how long do they take?"""

import argparse
import statistics
import tempfile

from experiments.common import FIRST_SEED, train
from torchlmdp import load_policy
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation.exact import exact_return

TOY_TEXT = {"frozen_lake": "FrozenLake8x8-v1", "taxi": "Taxi-v4"}
PRESETS = ["mountain_car", "acrobot", "cartpole", *TOY_TEXT]


def run(preset, seed, overrides):
    """The result, whose score is the return or, where that is exact, its share of the optimum."""
    with tempfile.TemporaryDirectory() as folder:
        result = train(f"+exp={preset}", f"seed={seed}", "threads=1", *overrides, folder=folder)
        if preset not in TOY_TEXT:
            return result | {"score": result["return"]}
        exact = exact_return(GymEnvironment(TOY_TEXT[preset]), load_policy(folder))
        return result | {"score": exact / result["optimal_return"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=PRESETS, choices=PRESETS)
    parser.add_argument("--quick", action="store_true", help="one short run of each")
    args = parser.parse_args()
    overrides = ["episodes=10", "eval_episodes=5"] if args.quick else ["eval_episodes=100"]
    for preset in args.presets:
        results = [
            run(preset, FIRST_SEED + each, overrides) for each in range(1 if args.quick else 5)
        ]
        median = {
            key: statistics.median(result[key] for result in results)
            for key in ("score", "episodes", "steps", "cpu_seconds")
        }
        print(preset, [round(result["score"], 3) for result in results], median, flush=True)


if __name__ == "__main__":
    main()
