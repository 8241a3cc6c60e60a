"""Does POEM cover a real grid? Both tasks are MiniGrid's, cut at 15 steps.

`empty` is seen as the indicator of the cell and the heading, a constant and 980 noise bits. Its
covers are then planned for ten other cells. `door_key` is seen through its own view.
"""

import argparse
import itertools
import time

import gymnasium
import numpy as np
import torch

from experiments.common import FIRST_SEED
from torchlmdp.algorithms import POEM, collect
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import Identity

SIDE, NOISE, HORIZON = 6, 980, 15


class Indicators(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("minigrid:MiniGrid-Empty-8x8-v0", disable_env_checker=True))
        self.unwrapped.gen_obs = dict  # The view is slow to draw, and unused.
        self.observation_space = gymnasium.spaces.MultiBinary(4 * SIDE**2 + 1 + NOISE)

    def observation(self, _):
        (x, y), heading = self.unwrapped.agent_pos, self.unwrapped.agent_dir
        state = np.arange(4 * SIDE**2) == ((x - 1) * SIDE + y - 1) * 4 + heading
        return np.concatenate([state, [1], self.np_random.random(NOISE) < 0.5]).astype(np.int8)


def door_key():
    return gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", disable_env_checker=True)


def arrives_soonest(env, poem, x, y):
    """The agent starts at (0, 0) and faces along x, so it needs one turn to change y."""

    def reward(observations, actions, step):
        return observations[:, 4 * (x * SIDE + y) :][:, :4].sum(1)

    data = collect(env, poem.plan(reward), 1, 0)
    there = reward(data.observations, None, None).nonzero()
    return len(there) > 0 and int(there[0]) == x + y + (y > 0)


def run(name, seed, episodes):
    env = GymEnvironment(Indicators if name == "empty" else door_key, horizon=HORIZON)
    started = time.process_time()
    poem = POEM(env, Identity(env.spec.observation), episodes, seed)
    policy = poem.learn()
    result = {"seconds": round(time.process_time() - started), "pooled": bool(poem.choices())}
    result["return"] = round(float(collect(env, policy, 200, seed).rewards.sum()) / 200, 3)
    if name == "empty":
        cells = list(itertools.product(range(SIDE), repeat=2))[1:-1]
        goals = np.random.default_rng(seed).permutation(cells)[:10].tolist()
        result["shortest_routes"] = sum(arrives_soonest(env, poem, *goal) for goal in goals)
    print(f"{name}, seed {seed}: {result}", *poem.warnings(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["empty", "door_key"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(FIRST_SEED, FIRST_SEED + 10))
    parser.add_argument("--quick", action="store_true", help="one short run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for seed in [0] if args.quick else args.seeds:
        run(args.name, seed, 300 if args.quick else 3000 if args.name == "empty" else 6000)


if __name__ == "__main__":
    main()
