"""The best expected return, for the environments whose model can be read."""

from typing import Any

import torch
from gymnasium import wrappers

from torchlmdp.envs.base import Environment, GroundTruth, vouches_for
from torchlmdp.envs.deep_sea import DeepSea
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.envs.instances import layers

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
    if isinstance(env, GymEnvironment) and vouches_for(env, "instance"):
        *outer, core = layers(env.instance(0))
        if _is_toy_text(core) and all(type(layer) in _HARMLESS for layer in outer):
            return _best_start_value(core, env.spec.num_actions, env.spec.horizon)
    return None


def _is_toy_text(core: Any) -> bool:
    """Whether the table `P` and the initial distribution are the whole truth about `core`."""
    return (
        all(
            getattr(method, "__module__", "").startswith("gymnasium.envs.toy_text.")
            for method in (core.step, core.reset)
        )
        and hasattr(core, "P")
        and hasattr(core, "initial_state_distrib")
        # Taxi's fickle passenger changes destination outside the table.
        and not getattr(core, "fickle_passenger", False)
    )


def _best_start_value(core: Any, actions: int, horizon: int) -> float:
    """Backward induction on a toy-text environment's table."""
    entries = [
        (state * actions + action, *outcome)
        for state, by_action in core.P.items()
        for action, outcomes in by_action.items()
        for outcome in outcomes
    ]
    pairs, probabilities, successors, rewards, ends = torch.tensor(entries, dtype=torch.float64).T
    start = torch.tensor(core.initial_state_distrib, dtype=torch.float64)
    values = torch.zeros_like(start)
    for _ in range(horizon):
        gains = probabilities * (rewards + (1 - ends) * values[successors.long()])
        values = pairs.long().bincount(gains, len(start) * actions).view(-1, actions).amax(1)
    return float(start @ values)
