"""Estimating a policy's return, on episodes that no learner sees."""

import math
import warnings
from typing import NamedTuple

import torch

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, GroundTruth
from torchlmdp.errors import checked_seed, whole
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.policies.base import Policy, require_same_spaces


class Measurement(NamedTuple):
    """An estimate of a return, its standard error, and the episodes that a stand-in limit cut."""

    value: float
    error: float
    cut: int


def mean_return(env: Environment, policy: Policy, episodes: int = 1000, seed: int = 0) -> float:
    """An unbiased estimate of the policy's expected return.

    It is the mean of the episodes' returns, or, where the environment knows its optimal values,
    V* minus the mean of what the policy's actions gave up, which has less noise.
    """
    measured = measure(env, policy, whole("episodes", episodes), checked_seed("seed", seed))
    for warning in cut_warnings(env, measured.cut):
        warnings.warn(warning, stacklevel=2)
    return measured.value


def measure(env: Environment, policy: Policy, episodes: int, seed: int) -> Measurement:
    monitor = Monitor(env)
    require_same_spaces(policy, env.spec.observation, env.spec.num_actions)
    sampler = Sampler(monitor, episodes, torch.Generator().manual_seed(seed))
    rollout = sampler.rollout(policy, episodes, keep_from=env.spec.horizon)
    value, regret = float(rollout.returns.mean()), monitor.regret()
    if regret is not None and isinstance(env, GroundTruth):
        value = env.optimal_return() - regret / episodes
    error = float(rollout.returns.std()) / episodes**0.5 if episodes > 1 else 0.0
    return Measurement(value, error, int((rollout.lengths == env.spec.horizon).sum()))


def cut_warnings(env: Environment, cut: int) -> list[str]:
    """What to say if `cut` episodes reached the horizon, where that is only a stand-in."""
    warning = (
        f"The environment has no time limit, and {cut:,} evaluation episodes were cut at "
        f"{env.spec.horizon:,} steps, so the return counts only those steps. Set env.horizon."
    )
    return [warning] if cut and env.spec.open_ended else []


def beats_uniform(policy: Measurement, uniform: Measurement, optimal: float | None) -> bool:
    """Whether the policy is clearly better than uniform play, or is as good as any can be."""
    needed = 2 * math.hypot(policy.error, uniform.error)
    if optimal is not None:
        if optimal - policy.value <= 3 * policy.error + 1e-6 * abs(optimal):
            return True
        # Whatever the noise, a twentieth of the way is no gain, and half of it is one.
        way = optimal - uniform.value
        needed = min(max(needed, way / 20), way / 2)
    return policy.value - uniform.value > needed + 1e-9 * abs(uniform.value)
