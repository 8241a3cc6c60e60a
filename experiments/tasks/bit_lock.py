"""The sparse lock's latent model as a user might write it: a plain Gymnasium environment."""

import gymnasium
import numpy as np
import torch

from torchlmdp.envs.locks import lock_model


class BitLock(gymnasium.Env):
    """Shows `bits` bits: the state's indicator, four noisy copies of it, and Bernoulli(¼) noise."""

    def __init__(self, bits=1000, horizon=9, actions=5, live=4, layout=0):
        generator = torch.Generator().manual_seed(layout)
        self.model = lock_model(horizon, actions, live, generator)
        self.transitions = self.model.transitions.numpy().cumsum(-1)
        self.rewards = self.model.rewards.numpy()
        self.places = torch.randperm(bits, generator=generator)[: 5 * (live + 1)].numpy()
        self.observation_space = gymnasium.spaces.MultiBinary(bits)
        self.action_space = gymnasium.spaces.Discrete(actions)

    def observe(self):
        bits = self.np_random.random(self.observation_space.n) < 0.25
        copies = np.tile(np.arange(len(self.model.start)) == self.state, (5, 1))
        copies[1:] ^= self.np_random.random(copies[1:].shape) < 0.15
        bits[self.places] = copies.ravel()
        return bits.astype(np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.observe(), {}

    def step(self, action):
        taken = self.time, self.state, action
        self.state = int((self.transitions[taken][:-1] <= self.np_random.random()).sum())
        self.time += 1
        return self.observe(), self.rewards[taken], self.time == len(self.rewards), False, {}
