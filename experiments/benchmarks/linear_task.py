"""The stationary linear MDP of lsvi_speed.py. It needs only NumPy and Gymnasium, 0.29 or later.

Run by a Python that has rlberry-scool, it trains that library's LSVI-UCB and prints the result:
linear_task.py SEED BONUS_SCALE EPISODES DIM
"""

import functools
import json
import sys
import time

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
        best = own = np.zeros(STATES)
        for step in reversed(range(HORIZON)):
            best = (self.rewards + self.transitions @ best).max(1)
            own = (self.rewards + self.transitions @ own)[range(STATES), act(self.features, step)]
        return own.mean() / best.mean()


def train_rlberry(seed, bonus_scale, episodes, dim):
    from rlberry_scool.agents.linear import LSVIUCBAgent

    class OwnRow:
        shape = (dim,)

        def map(self, observation, action):
            return observation[action]

    task = LinearTask(dim, seed)
    agent = LSVIUCBAgent(
        task, HORIZON, lambda env: OwnRow(), gamma=1.0, bonus_scale_factor=bonus_scale, seeder=seed
    )
    started = time.process_time()
    agent.fit(episodes)
    seconds = time.process_time() - started
    share = task.share_of_optimum(lambda states, step: [agent.policy(each) for each in states])
    return {"seconds": seconds, "share": share}


if __name__ == "__main__":
    seed, bonus_scale, episodes, dim = sys.argv[1:]
    print(json.dumps(train_rlberry(int(seed), float(bonus_scale), int(episodes), int(dim))))
