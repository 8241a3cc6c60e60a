"""Tasks on one or two real inputs, in which a fixed rule has a value that is known exactly."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from torchlmdp.algorithms import LoggedData
from torchlmdp.envs import EnvSpec, ObservationSpec
from torchlmdp.policies import Policy

LINE = spaces.Box(-1, 1, (1,), np.float32)


class Rule(Policy):
    """Follows `decide(observations)`, but for a uniform action in a `share` of the steps."""

    def __init__(self, spec, decide, share=0.0):
        super().__init__(spec)
        self.decide, self.share = decide, share

    def forward(self, observations, step, generator, state, legal=None):
        size = (len(observations),)
        uniform = torch.randint(self.spec.num_actions, size, generator=generator)
        explores = torch.rand(size, generator=generator) < self.share
        return torch.where(explores, uniform, self.decide(observations).long())


class Stripes:
    """One step and 20 uniformly logged actions. The best action changes every 0.05 along x.

    It pays 1 with probability 0.6, and the others with 0.2. The policy always takes it.
    """

    truth = 0.6

    def __init__(self):
        spec = EnvSpec(ObservationSpec.of(LINE), 20, 1)
        self.policy = Rule(spec, lambda x: self.best(x[:, 0]))

    @staticmethod
    def best(x):
        return (20 * x) // 1 % 20

    def log(self, episodes, seed, propensities):
        random = np.random.default_rng(seed)
        x = random.uniform(-1, 1, (episodes, 1)).astype(np.float32)
        actions = random.integers(20, size=episodes)
        paid = random.random(episodes) < np.where(actions == self.best(x[:, 0]), 0.6, 0.2)
        logged = np.full(episodes, 1 / 20) if propensities else None
        ended = np.ones(episodes, bool)
        return LoggedData(x, actions, 1.0 * paid, x, ended, space=LINE, propensities=logged)


class Band:
    """Action 1 is right where |x| > 0.5, and action 0 elsewhere. The log is right 9 times in 10.

    With one step, the right action pays 1. With more, every step pays 1, and a wrong action ends
    the episode half of the time. The policy always takes action 0, which a fit that is linear in x
    takes to be as good as the log.
    """

    def __init__(self, horizon=1):
        self.horizon = horizon
        self.truth = 0.5 if horizon == 1 else float((0.75 ** np.arange(horizon)).sum())
        self.policy = Rule(EnvSpec(ObservationSpec.of(LINE), 2, horizon), lambda x: 0 * x[:, 0])

    def log(self, episodes, seed, propensities):
        random, shape = np.random.default_rng(seed), (episodes, self.horizon)
        x = random.uniform(-1, 1, (episodes, self.horizon + 1, 1)).astype(np.float32)
        right = random.random(shape) < 0.9
        actions = ((abs(x[:, :-1, 0]) > 0.5) == right).astype(int)
        if self.horizon == 1:
            rewards, ended = 1.0 * right, np.ones(shape, bool)
        else:
            rewards, ended = np.ones(shape), ~right & (random.random(shape) < 0.5)
        cut = ~ended & (np.arange(self.horizon) == self.horizon - 1)
        played = ended.cumsum(1) - ended == 0
        columns = x[:, :-1], actions, rewards, x[:, 1:], ended, cut
        return LoggedData(
            *(column[played] for column in columns),
            space=LINE,
            propensities=np.where(right, 0.9, 0.1)[played] if propensities else None,
            horizon=self.horizon,
        )


class Offers(gymnasium.Env):
    """One step, and three offers that are taken with probability 0.4, 0.5 + 0.4x and 0.2 + 0.6y².

    `policy` makes offer 1 where x > 0 and offer 2 elsewhere, which is worth (0.7 + 0.4) / 2.
    """

    observation_space, action_space = spaces.Box(-1, 1, (2,), np.float32), spaces.Discrete(3)
    truth = 0.55

    def __init__(self):
        spec = EnvSpec(ObservationSpec.of(self.observation_space), 3, 1)
        self.policy = Rule(spec, lambda inputs: torch.where(inputs[:, 0] > 0, 1, 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inputs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.inputs, {}

    def step(self, action):
        x, y = self.inputs
        taken = self.np_random.random() < (0.4, 0.5 + 0.4 * x, 0.2 + 0.6 * y**2)[action]
        return self.inputs, float(taken), True, False, {}
