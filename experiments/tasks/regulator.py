"""A task whose best action lies inside its Box, and is known exactly."""

import gymnasium
import numpy as np
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

HORIZON = 100


class Regulator(gymnasium.Env):
    """x′ = Ax + Bu + noise, at a cost of xᵀx + 0.1·uᵀu. `layout` draws A and B.

    A is a rotation that neither grows nor decays, and every input moves every state.
    """

    def __init__(self, layout=0, states=4, inputs=2, bound=2.0, noise=0.1):
        random = np.random.default_rng(layout)
        self.A = np.linalg.qr(np.eye(states) + 0.3 * random.normal(size=(states, states)))[0]
        self.A *= np.sign(self.A.diagonal())
        self.B, self.noise = 0.3 * random.normal(size=(states, inputs)), noise
        self.observation_space = spaces.Box(-np.inf, np.inf, (states,))
        self.action_space = spaces.Box(-bound, bound, (inputs,))
        A, B, R = self.A, self.B, 0.1 * np.eye(inputs)
        P = solve_discrete_are(A, B, np.eye(states), R)
        self._gain = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, len(self.A))
        return np.float32(self.x), {}

    def step(self, action):
        cost = self.x @ self.x + 0.1 * action @ action
        noise = self.np_random.normal(0, self.noise, len(self.A))
        self.x = self.A @ self.x + self.B @ action + noise
        return np.float32(self.x), -float(cost), False, False, {}

    def riccati_action(self, observation):
        """The action of the optimal linear controller, clipped to the Box."""
        return np.clip(-self._gain @ observation, self.action_space.low, self.action_space.high)

    def mean_cost(self, act, seeds):
        """Of an episode under `act`, which maps one observation to an action."""
        total = 0.0
        for seed in seeds:
            observation, _ = self.reset(seed=seed)
            for _ in range(HORIZON):
                observation, reward, *_ = self.step(act(observation))
                total -= reward
        return total / len(seeds)
