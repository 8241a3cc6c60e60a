"""Estimating a policy's return, on episodes that no learner sees."""

import torch

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, GroundTruth
from torchlmdp.errors import whole
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.policies.base import Policy, require_same_spaces


def mean_return(env: Environment, policy: Policy, episodes: int = 1000, seed: int = 0) -> float:
    """An unbiased estimate of the policy's expected return.

    It is the mean of the episodes' returns, or, where the environment knows its optimal values,
    V* minus the mean of what the policy's actions gave up, which has less noise.
    """
    episodes = whole("episodes", episodes)
    monitor = Monitor(env)
    require_same_spaces(policy, env.spec.observation, env.spec.num_actions)
    sampler = Sampler(monitor, episodes, torch.Generator().manual_seed(seed))
    returns = sampler.rollout(policy, episodes, keep_from=env.spec.horizon).returns
    regret = monitor.regret()
    if regret is None or not isinstance(env, GroundTruth):
        return float(returns.mean())
    return env.optimal_return() - regret / episodes
