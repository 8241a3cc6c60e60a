"""Estimating a policy's return, on episodes that no learner sees."""

import math
import warnings
from typing import NamedTuple

import torch

from torchlmdp.data.sampler import Rollout, Sampler
from torchlmdp.envs.base import Environment, GroundTruth
from torchlmdp.errors import checked_seed, whole
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.policies.base import Policy

_FEWEST_CUT = 5  # Episodes, before an evaluation gives up on the rest.


class Measurement(NamedTuple):
    """An estimate of a return, its standard error, and how many of its `episodes` were `cut`."""

    value: float
    error: float
    cut: int
    episodes: int = 0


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
    rollout = play(monitor, policy, episodes, torch.Generator().manual_seed(seed))
    episodes = len(rollout.returns)
    value, regret = float(rollout.returns.mean()), monitor.regret()
    if regret is not None and isinstance(env, GroundTruth):
        value = env.optimal_return() - regret / episodes
    error = float(rollout.returns.std()) / episodes**0.5 if episodes > 1 else 0.0
    return Measurement(value, error, int(rollout.cut.sum()), episodes)


def play(env: Environment, policy: Policy, episodes: int, generator: torch.Generator) -> Rollout:
    """Whole episodes, but for any that had to be cut because they did not end.

    Those are slow, so no more episodes start once a tenth of `episodes` were cut.
    """
    sampler = Sampler(env, episodes, generator)
    most_cut = max(_FEWEST_CUT, episodes // 10) if env.spec.open_ended else episodes
    batches, cut = [], 0
    while sampler.remaining and cut < most_cut:
        ended = sampler.episodes - cut
        size = env.batch_size(min(sampler.remaining, most_cut - cut + ended))
        batches.append(sampler.rollout(policy, size, stop=env.max_steps, keep_from=env.max_steps))
        cut += int(batches[-1].cut.sum())
    return Rollout.joined(batches)


def cut_warnings(env: Environment, cut: int) -> list[str]:
    """What the return means, if `cut` episodes of an environment without a time limit were cut."""
    warning = (
        f"The environment has no time limit, and {cut:,} evaluation episodes were cut at "
        f"{env.max_steps:,} steps, so the return is the sum of rewards over at most so many steps. "
        "To choose that number, set env.horizon."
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
