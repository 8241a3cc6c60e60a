"""Control tasks and games, and the ways in which their observations are made harder."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from scipy.stats import norm

from torchlmdp.envs import Clutter


def unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


def cluttered(task, layout=0, **clutter):
    return Clutter(gymnasium.make(task, disable_env_checker=True), layout=layout, **clutter)


class DriftingTarget(gymnasium.Env):
    """Move by up to 0.1 either way. The reward falls with the distance to a target that drifts."""

    observation_space = spaces.Box(-1, 1, (2,), np.float64)

    def __init__(self, actions=3):
        self.moves, self.action_space = np.linspace(-0.1, 0.1, actions), spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.target = self.np_random.uniform(-1, 1, 2)
        return np.array([self.place, self.target]), {}

    def step(self, action):
        self.place = np.clip(self.place + self.moves[action], -1, 1)
        self.target = np.clip(0.99 * self.target + 0.07 * self.np_random.normal(), -1, 1)
        reward = max(0.0, 1 - 2 * abs(self.place - self.target))
        return np.array([self.place, self.target]), reward, False, False, {}

    @staticmethod
    def best_return(horizon=50):
        """For three actions, by dynamic programming with both places on a grid of 0.01."""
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


class Queues(gymnasium.Env):
    """One server empties one queue a step. Each job that is left waiting has its queue's cost.

    Arrivals are Poisson. `layout` draws each queue's rate and cost.
    """

    def __init__(self, queues=20, layout=0):
        random = np.random.default_rng(layout)
        self.rates = random.uniform(0.1, 1, queues)
        self.costs = random.uniform(0.2, 1.8, queues) / queues
        self.observation_space = spaces.Box(0, np.inf, (queues,), np.float32)
        self.action_space = spaces.Discrete(queues)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.backlogs = self.np_random.poisson(5 * self.rates)
        return self.backlogs.astype(np.float32), {}

    def step(self, action):
        self.backlogs[action] = 0
        cost = float(self.costs @ self.backlogs)
        self.backlogs += self.np_random.poisson(self.rates)
        return self.backlogs.astype(np.float32), -cost, False, False, {}


class BlendedCartPole(gymnasium.ObservationWrapper):
    """CartPole through noisy sensors, each a linear blend of its inputs that `layout` draws."""

    TYPICAL_SIZES = np.array([0.5, 0.5, 0.1, 0.8])

    def __init__(self, sensors=60, noise=0.05, layout=0):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.blends = np.random.default_rng(layout).normal(scale=0.5, size=(sensors, 4))
        self.noise, self.observation_space = noise, unbounded(sensors)

    def observation(self, observation):
        readings = self.blends @ (observation / self.TYPICAL_SIZES)
        return self.np_random.normal(readings, self.noise).astype(np.float32)


def stacked_cartpole(frames=4):
    """The cart's position and the pole's angle in the last frames, [frames, 2], and no speeds."""
    env = gymnasium.make("CartPole-v1")
    positions = wrappers.TransformObservation(env, lambda state: state[::2], unbounded(2))
    return wrappers.FrameStackObservation(positions, frames)


class NoisyGrid(gymnasium.ObservationWrapper):
    """A MiniGrid agent's view as 56 × 56 RGB pixels, each moved by up to `noise` levels."""

    def __init__(self, task="minigrid:MiniGrid-Empty-Random-5x5-v0", noise=2):
        from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

        super().__init__(ImgObsWrapper(RGBImgPartialObsWrapper(gymnasium.make(task))))
        self.noise = noise

    def observation(self, observation):
        noise = self.np_random.integers(-self.noise, self.noise + 1, observation.shape)
        return (observation + noise).clip(0, 255).astype(np.uint8)
