"""Keeping stock: the classic lost-sales problem, with a lead time of two periods."""

import gymnasium
import numpy as np
from gymnasium import spaces

HOLDING_COST, LOST_SALE_COST = 1, 9


class Stock(gymnasium.Env):
    """Each product has Poisson demand of its mean in `demands`. An order is at most `largest`."""

    def __init__(self, demands=(5,), largest=10):
        self.demands, count = np.array(demands, float), len(demands)
        orders = [largest + 1] * count
        self.action_space = spaces.MultiDiscrete(orders) if count > 1 else spaces.Discrete(*orders)
        self.observation_space = spaces.Dict(
            on_hand=spaces.Box(0, np.inf, (count,)), in_transit=spaces.Box(0, largest, (count,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.on_hand, self.in_transit = 2 * self.demands, self.demands
        return self._observation(), {}

    def step(self, action):
        surplus = self.on_hand - self.np_random.poisson(self.demands)
        cost = np.maximum(HOLDING_COST * surplus, -LOST_SALE_COST * surplus).sum()
        self.on_hand, self.in_transit = surplus.clip(0) + self.in_transit, np.ravel(action)
        return self._observation(), -float(cost), False, False, {}

    def _observation(self):
        return {"on_hand": np.float32(self.on_hand), "in_transit": np.float32(self.in_transit)}
