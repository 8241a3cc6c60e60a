"""One-step logs on which a 95% interval is hard to get right."""

import numpy as np
import pandas as pd
from gymnasium import spaces

from torchlmdp.algorithms import Agent, LoggedData

# By segment and banner, as multiples of the rate of banner 1, which is the same in both segments.
CLICK_RATES = np.array([[2, 1, 0.5], [0.5, 1, 3]])


def banner_log(rounds, rate, seed, batch=200):
    """An `Agent`'s own log. Always showing banner 1 is worth `rate`, and it learns not to."""
    random = np.random.default_rng(seed)
    agent = Agent(spaces.Discrete(2), spaces.Discrete(3), horizon=1, seed=seed)
    for ids in np.array_split(np.arange(rounds), -(-rounds // batch)):
        segments = random.integers(2, size=len(ids))
        shown = np.asarray(agent.act(segments, episodes=ids))
        agent.observe(random.random(len(ids)) < rate * CLICK_RATES[segments, shown], episodes=ids)
    return agent.log()


def confounded_log(rows, seed, actions=20, skill=0.5):
    """Actions 0 and 1 pay in alternate sixths of x, so each is worth 0.5. It has no propensities.

    The log's policy takes the one that pays in a share `skill` of the rows, and else any action.
    """
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.random(rows)})
    paying = np.floor(6 * frame.x).astype(int) % 2
    frame["action"] = paying.where(random.random(rows) < skill, random.integers(actions, size=rows))
    frame["reward"] = random.normal(frame.action == paying, 0.1)
    return LoggedData.from_frame(frame, None, observations=["x"])


def joint_reward(actions):
    """The two entries pay only together: 4 if they are at the same end, and 0 at opposite ones."""
    return np.square(np.asarray(actions).sum(1))


def joint_log(rows, seed):
    """Uniform draws from the five default levels of each entry of a Box."""
    random = np.random.default_rng(seed)
    seen, actions = random.normal(size=(rows, 2)), random.integers(-2, 3, (rows, 2)) / 2
    return LoggedData(
        seen,
        actions,
        random.normal(joint_reward(actions), 0.1),
        seen,
        np.ones(rows),
        action_space=spaces.Box(-1, 1, (2,)),
        propensities=np.full(rows, 1 / 25),
    )
