"""A stationary linear MDP. It needs only NumPy and Gymnasium, so that rlberry can play it too."""

import functools

import gymnasium
import numpy as np

HORIZON, ACTIONS, STATES = 10, 4, 200


@functools.cache
def draw_model(dim, seed):
    """Features [S, A, dim], transitions [S, A, S] and rewards [S, A]."""
    rng = np.random.default_rng(seed)
    features = rng.dirichlet(np.full(dim, 2 / dim), (STATES, ACTIONS))
    transitions = features @ rng.dirichlet(np.full(STATES, 0.02), dim)
    return features, transitions, features @ rng.random(dim) ** 3


class LinearTask(gymnasium.Env):
    """The observation is a state's [A, dim] features, which mix `dim` next-state distributions."""

    reward_range = (0.0, 1.0)

    def __init__(self, dim=256, seed=0):
        self.features, self.transitions, self.rewards = draw_model(dim, seed)
        self.observation_space = gymnasium.spaces.Box(0, 1, (ACTIONS, dim), np.float64)
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(STATES)
        return self.features[self.state], {}

    def step(self, action):
        reward = self.rewards[self.state, action]
        self.state = self.np_random.choice(STATES, p=self.transitions[self.state, action])
        return self.features[self.state], reward, False, False, {}

    def share_of_optimum(self, act):
        """The exact return of `act(features [S, A, dim], step) → [S]`, over the best return."""
        best = played = np.zeros(STATES)
        for step in reversed(range(HORIZON)):
            best = (self.rewards + self.transitions @ best).max(1)
            actions = act(self.features, step)
            played = (self.rewards + self.transitions @ played)[range(STATES), actions]
        return played.mean() / best.mean()
