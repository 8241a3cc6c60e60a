"""scikit-learn's classification data sets as contextual bandits."""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces
from sklearn import datasets

from experiments.common import EVALUATION_SEED
from torchlmdp.envs import Clutter


@functools.cache
def _load(name):
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return inputs.astype(np.float32), labels


class DataSetBandit(gymnasium.Env):
    """Shows a row's raw inputs, and pays 1 for its label. An episode is one round.

    `layout` holds a quarter of the rows out. They appear only if `reset` asks for one by the
    option `row`.
    """

    def __init__(self, name, layout=0):
        self.inputs, self.labels = _load(name)
        order = np.random.default_rng(layout).permutation(len(self.labels))
        self.training_rows, self.held_out_rows = np.split(order, [3 * len(order) // 4])
        self.observation_space = spaces.Box(-np.inf, np.inf, self.inputs.shape[1:], np.float32)
        self.action_space = spaces.Discrete(int(self.labels.max()) + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = options["row"] if options else self.np_random.choice(self.training_rows)
        return self.inputs[self.row].copy(), {}

    def step(self, action):
        reward = float(action == self.labels[self.row])
        return self.inputs[self.row].copy(), reward, True, False, {}


def cluttered_digits(layout=0, inputs=1000):
    return Clutter(DataSetBandit("digits", layout), inputs, layout=layout)


def training_rounds(env, rounds, seed):
    """Observations [rounds, d] and their labels, drawn with replacement from the training rows."""
    rows = np.random.default_rng([seed, 2]).choice(env.unwrapped.training_rows, rounds)
    return _observe(env, rows, seed)


def held_out_rounds(env, seed):
    """The observation and the label of each row that training never shows."""
    return _observe(env, env.unwrapped.held_out_rows, EVALUATION_SEED + seed)


def _observe(env, rows, seed):
    env.reset(seed=seed)
    observations = [env.reset(options={"row": row})[0] for row in rows]
    return np.stack(observations), env.unwrapped.labels[rows]
