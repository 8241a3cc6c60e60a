"""rlberry-scool's LSVI-UCB. It runs in an environment of its own, which has no torch."""

import time

from rlberry_scool.agents.linear import LSVIUCBAgent

from experiments.tasks.linear import HORIZON, LinearTask


class RowOfAction:
    def __init__(self, env):
        self.shape = env.observation_space.shape[1:]

    def map(self, observation, action):
        return observation[action]


def lsvi_ucb(seed, episodes, dim):
    """Its time is quadratic in the episodes, so its bonus is tuned on a quarter of them."""
    scale = max((0.01, 0.1, 1), key=lambda each: _fit(seed, episodes // 4, dim, each)["share"])
    return _fit(seed, episodes, dim, scale)


def _fit(seed, episodes, dim, scale):
    task = LinearTask(dim, seed)
    agent = LSVIUCBAgent(
        task, HORIZON, RowOfAction, gamma=1.0, bonus_scale_factor=scale, seeder=seed
    )
    started = time.process_time()
    agent.fit(episodes)
    seconds = time.process_time() - started
    share = task.share_of_optimum(lambda states, step: [agent.policy(each) for each in states])
    return {"share": share, "seconds": seconds}
