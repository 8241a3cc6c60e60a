"""The noisy-input lock, with the wrapper's clutter in place of its white noise."""

import gymnasium
import numpy as np

from experiments.benchmarks.bit_lock import BitLock
from torchlmdp.envs import Clutter, NoisyInputLock


class Codes(BitLock):
    """The lock's eight informative inputs alone. NumPy steps one episode faster than torch does."""

    def __init__(self, layout):
        lock = NoisyInputLock(seed=layout)
        self.model, self.codes, self.sigma = lock.model, lock._codes.numpy(), lock._sigma
        self.transitions = self.model.transitions.numpy().cumsum(-1)
        self.rewards = self.model.rewards.numpy()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.codes.shape[1:])
        self.action_space = gymnasium.spaces.Discrete(lock.spec.num_actions)

    def observe(self):
        return np.float32(self.np_random.normal(self.codes[self.state], self.sigma))


def cluttered_lock(layout=0):
    return Clutter(Codes(layout), 248, layout=layout)


gymnasium.register("ClutteredLock-v0", cluttered_lock, max_episode_steps=10)
