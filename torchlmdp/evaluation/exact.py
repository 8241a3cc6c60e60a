"""Exact expected returns, for the environments whose model can be read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import wrappers
from torch import Tensor

from torchlmdp.envs.base import Environment, GroundTruth, vouches_for
from torchlmdp.envs.deep_sea import DeepSea
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.envs.instances import layers
from torchlmdp.errors import InputError
from torchlmdp.policies.base import greedy_probabilities
from torchlmdp.policies.greedy import ValuePolicy

_HARMLESS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
)


def optimal_return(env: Environment) -> float | None:
    """The best expected return within the environment's horizon, V*, or None if it is unknown."""
    if isinstance(env, GroundTruth | DeepSea):
        return env.optimal_return()
    if not _is_toy_text(env):
        return None
    return _start_value(env, lambda action_values, step: action_values.amax(1))


def exact_return(env: Environment, policy: ValuePolicy) -> float:
    """The expected return of an LSVI policy in one of Gymnasium's toy-text environments."""
    if not _is_toy_text(env):
        raise InputError("env has no table of transitions. Estimate the return from episodes.")

    core, legal = _layers(env)[-1], None
    if env.spec.masked:  # Taxi's.
        legal = torch.from_numpy(np.array([core.action_mask(state) for state in core.P], bool))

    def follow(action_values: Tensor, step: int) -> Tensor:
        values = policy.action_values(torch.arange(len(action_values))[:, None], step)
        return (action_values * greedy_probabilities(values, legal)).sum(1)

    return _start_value(env, follow)


def _layers(env: Any) -> list[Any]:
    return layers(env.instance(0))


def _is_toy_text(env: Environment) -> bool:
    """Whether the table `P` and the initial distribution are the whole truth about `env`."""
    if not isinstance(env, GymEnvironment) or not vouches_for(env, "instance"):
        return False
    *outer, core = _layers(env)
    return (
        all(type(layer) in _HARMLESS for layer in outer)
        and all(
            getattr(method, "__module__", "").startswith("gymnasium.envs.toy_text.")
            for method in (core.step, core.reset)
        )
        and hasattr(core, "P")
        and hasattr(core, "initial_state_distrib")
        # Taxi's fickle passenger changes destination outside the table.
        and not getattr(core, "fickle_passenger", False)
    )


def _start_value(env: Environment, choose: Callable[[Tensor, int], Tensor]) -> float:
    """Backward induction, in which `choose` turns a step's Q [S, A] into its V [S]."""
    core = _layers(env)[-1]
    actions = env.spec.num_actions
    entries = [
        (state * actions + action, *outcome)
        for state, by_action in core.P.items()
        for action, outcomes in by_action.items()
        for outcome in outcomes
    ]
    pairs, probabilities, successors, rewards, ends = torch.tensor(entries, dtype=torch.float64).T
    start = torch.tensor(core.initial_state_distrib, dtype=torch.float64)
    values = torch.zeros_like(start)
    for step in reversed(range(env.spec.horizon)):
        gains = probabilities * (rewards + (1 - ends) * values[successors.long()])
        values = choose(pairs.long().bincount(gains, len(start) * actions).view(-1, actions), step)
    return float(start @ values)
