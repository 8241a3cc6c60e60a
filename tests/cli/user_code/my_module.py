"""What a user might write: environments of their own, a featurizer and an algorithm."""

import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.features.base import Encoder
from torchlmdp.policies.base import UniformPolicy


class Corridor(gymnasium.Env):
    """Pays `prize` for matching the parity of the place at each of `size` steps.

    The observation is the place's indicator, then a constant and a copy of the first entry. While
    the file `fuse` exists, it holds a number of episodes and what goes wrong after that many.
    """

    resets = episodes = 0

    def __init__(self, size=3, dtype="float32", actions=2, prize=1.0, spread=0, fuse=None, nan=""):
        self.size, self.prize, self.fuse, self.nan = size, prize, fuse and Path(fuse), nan
        self.scales = np.logspace(-spread, spread, size + 3)
        high = 1 if dtype == "bool" else 10**spread
        self.observation_space = spaces.Box(0, high, (size + 3,), np.dtype(dtype).type)
        self.action_space = spaces.Discrete(actions, start=-1)

    def observe(self):
        entries = np.r_[np.arange(self.size + 1) == self.place, 1, self.place == 0] * self.scales
        entries[0] = np.nan if self.nan == "observation" and self.time == 2 else entries[0]
        return entries.astype(self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Corridor.resets += 1
        Corridor.episodes += seed is None or seed > 1000  # The check of copies uses small seeds.
        if self.fuse and self.fuse.exists():
            after, trouble = self.fuse.read_text().split()
            if Corridor.episodes > int(after):
                self.fuse.unlink(missing_ok=True)
                if trouble == "nan":
                    return np.full(self.size + 3, np.nan, np.float32), {}
                if trouble == "raise":
                    raise ZeroDivisionError("the simulator fell over")
                if trouble == "group":  # As a scheduler or `timeout` sends it.
                    assert os.getpgrp() == os.getppid(), "the run must lead a group of its own"
                    os.killpg(os.getpgrp(), signal.SIGTERM)
                else:
                    os.kill(os.getpid(), int(trouble))
        self.place = self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.place += int(action + 1 == self.place % min(2, self.action_space.n))
        self.time += 1
        reward = self.prize * (self.place == self.size)
        reward = np.inf if self.nan == "reward" and self.time == 2 else reward
        return self.observe(), reward, self.time == self.size, False, {}


gymnasium.register("MyEnv-v0", Corridor, max_episode_steps=20)
gymnasium.register("Endless-v0", Corridor)
gymnasium.register("Unseeded-v0", lambda: Corridor(spread=np.random.rand()))


class Rotated(Encoder):
    """The observation through a random layer, or NaN from step `broken` on."""

    def __init__(self, space, broken=99):
        super().__init__(space.size)
        self.layer, self.broken = torch.nn.Linear(space.size, space.size), broken

    def forward(self, observations, step=0):
        features = self.layer(observations.float()).detach()
        return features * torch.nan if step >= self.broken else features


class Watcher(Algorithm):
    """Acts uniformly, and reports one of everything that a dashboard can show."""

    @property
    def policy(self):
        return UniformPolicy(self.spec)

    def run(self):
        while self.sampler.remaining:
            rollout = self.sampler.rollout(self.policy, 10)
            norms = {"norms": torch.tensor([1.0, torch.nan, 3.0]), "empty": torch.zeros(0)}
            yield Progress({"my/own_figure": 1.0}, rollout, histograms=norms)
            yield Progress({"my/own_figure": 2.0, "representation/odd_loss": 0.5})

    def codes(self, observations, step):
        return observations[:, :4].float()

    def kept_inputs(self):
        return {"x1\n": "actions move it"}

    def choices(self):
        return ["It acts uniformly."]

    def rules(self):
        return ["step 1: *a* and <b>"]


class Stepless(Watcher):
    def __init__(self, env, featurizer, episodes, seed):
        super().__init__(env, featurizer, episodes, seed)
