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


def sudden_change(random, rounds):
    """Inputs [rounds, 3] and each action's click rate. Halfway, the best actions move on."""
    inputs = random.normal(size=(rounds, 3))
    best = (inputs.argmax(1) + (np.arange(rounds) >= rounds // 2)) % 3
    return inputs, np.where(best[:, None] == np.arange(3), 0.7, 0.2)


def slow_drift(random, rounds):
    """Logistic click rates of four actions, whose weights turn one full circle."""
    inputs, weights = random.normal(size=(rounds, 5)), random.normal(size=(2, 5, 4)) / 5**0.5
    angles = np.linspace(0, 2 * np.pi, rounds)[:, None]
    scores = np.cos(angles) * (inputs @ weights[0]) + np.sin(angles) * (inputs @ weights[1])
    return inputs, 1 / (1 + np.exp(-2 * scores))


def rare_clicks(random, rounds):
    """Five banners and no context. One is clicked 2% of the time, and the others 1%."""
    return np.zeros((rounds, 1)), np.tile(random.permutation([0.02, *[0.01] * 4]), (rounds, 1))


def clicks(world, rounds, seed):
    """The inputs of one of those worlds, its click rates, and whether each action is clicked."""
    random = np.random.default_rng([seed, 3])
    inputs, rates = globals()[world](random, rounds)
    return inputs.astype(np.float32), rates, random.random((rounds, 1)) < rates


def earnings(rates, actions):
    """The mean click rate of `actions`, and its share of the way from uniform play to the best."""
    earned, uniform = rates[np.arange(len(rates)), actions].mean(), rates.mean()
    return {"mean_reward": earned, "share": (earned - uniform) / (rates.max(1).mean() - uniform)}
