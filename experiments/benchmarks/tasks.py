"""The Gymnasium tasks that `auto` and `deep_baselines` share, under the id `Task-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces
from scipy.stats import norm

from torchlmdp.envs import Clutter


class DriftingTarget(gymnasium.Env):
    """Move left or right, or stay. The reward falls with the distance to a target that drifts."""

    observation_space = spaces.Box(-1, 1, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.target = self.np_random.uniform(-1, 1, 2)
        return np.array([self.place, self.target]), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.1 * (action - 1), -1, 1)
        self.target = np.clip(0.99 * self.target + 0.07 * self.np_random.normal(), -1, 1)
        reward = max(0.0, 1 - 2 * abs(self.place - self.target))
        return np.array([self.place, self.target]), reward, False, False, {}

    @staticmethod
    def best_return(horizon=50):
        """By dynamic programming, with both places on a grid of 0.01."""
        grid, cells = np.linspace(-1, 1, 201), np.arange(201)
        below = norm.cdf(grid[:-1] + 0.005, 0.99 * grid[:, None], 0.07)
        drift = np.diff(below, prepend=0, append=1)
        rewards, values = (1 - 2 * abs(grid[:, None] - grid)).clip(0), np.zeros((201, 201))
        for _ in range(horizon):
            moved = (rewards + values) @ drift.T
            values = np.max([moved[(cells + move).clip(0, 200)] for move in (-10, 0, 10)], 0)
        return values.mean()


class Catch(gymnasium.Env):
    """bsuite's Catch."""

    observation_space = spaces.Box(0, 1, (10, 5))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        from bsuite.environments import catch

        super().reset(seed=seed)
        self.game = catch.Catch(seed=int(self.np_random.integers(2**31)))
        return self.game.reset().observation, {}

    def step(self, action):
        outcome = self.game.step(action)
        return outcome.observation, outcome.reward, outcome.last(), False, {}


def minatar(game):
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


BITS = {"kinds": ["white_bits", "slow_bits"]}
# For each: the clean task, the keywords of its clutter, and its budget.
TASKS = {
    "mountain_car": ("MountainCar-v0", {}, "episodes=120"),
    "mountain_car_10000": ("MountainCar-v0", {"inputs": 10_000}, "episodes=120"),
    "cartpole": ("CartPole-v1", {}, "episodes=240"),
    "acrobot": ("Acrobot-v1", {}, "episodes=120"),
    "target": (DriftingTarget, {}, "episodes=150 env.horizon=50"),
    "cliff": ("CliffWalking-v1", BITS, "episodes=200 env.horizon=100"),
    "lake": ("FrozenLake-v1", BITS, "episodes=3000"),
    "catch": (Catch, {"kinds": ["slow_bits"]}, "episodes=1000"),
    "empty": ("minigrid:MiniGrid-Empty-8x8-v0", None, "steps=15000"),
    "door_key_5": ("minigrid:MiniGrid-DoorKey-5x5-v0", None, "steps=25000"),
    "door_key_6": ("minigrid:MiniGrid-DoorKey-6x6-v0", None, "steps=100000"),
    "breakout": (lambda: minatar("breakout"), None, "steps=100000"),
    "space_invaders": (lambda: minatar("space_invaders"), None, "steps=100000"),
}


def make(name, layout=0):
    task, clutter, _ = TASKS[name]
    env = task() if callable(task) else gymnasium.make(task, disable_env_checker=True)
    return env if clutter is None else Clutter(env, layout=layout, **clutter)


gymnasium.register("Task-v0", make, disable_env_checker=True)
