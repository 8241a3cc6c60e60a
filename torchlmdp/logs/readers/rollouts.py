"""A log that is made by running a policy."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment
from torchlmdp.policies.adapted import adapted
from torchlmdp.policies.base import Policy, UniformPolicy, known_probabilities

_COLUMNS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "truncated",
    "steps",
)


def read_rollouts(env: Environment, policy: Policy, episodes: int, seed: int) -> dict[str, Any]:
    """The arrays that `LoggedData` takes, in episode order and in the environment's actions."""
    sampler = Sampler(env, episodes, torch.Generator().manual_seed(seed))
    chunks = [chunk.by_episode() for chunk in sampler.rollout(policy, episodes).chunks]
    log: dict[str, Any] = {
        name: torch.cat([getattr(chunk, name) for chunk in chunks]) for name in _COLUMNS
    }
    if env.spec.masked:
        for name, which in ("masks", "before"), ("next_masks", "after"):
            log[name] = torch.cat([p.frames.legal[getattr(p, which)] for p in chunks])  # type: ignore[index]
    positions = torch.cat([chunk.positions for chunk in chunks])
    if env.spec.smooth and not env.spec.masked:
        log["propensities"] = _densities(policy, positions)
    else:
        log["propensities"] = _propensities(adapted(policy, env.spec), log)
    return log | {"actions": env.spec.own_actions(positions)}


def _densities(policy: Policy, positions: Tensor) -> Tensor | None:
    """Those of a uniform policy. A greedy one has none."""
    if type(policy) is not UniformPolicy or (terms := policy.spec.terms) is None:
        return None
    volume = math.prod(terms.sizes) if policy.on_levels else terms.volume
    return torch.full((len(positions),), 1 / volume, dtype=torch.float64)


@torch.no_grad()
def _propensities(policy: Policy, log: Mapping[str, Tensor]) -> Tensor | None:
    steps = log["steps"]
    probabilities = torch.empty(len(steps), dtype=torch.float64)
    for step, rows in enumerate(steps.argsort().split(steps.bincount().tolist())):
        legal = log["masks"][rows] if "masks" in log else None
        known = known_probabilities(policy, log["observations"][rows], step, legal)
        if known is None:
            return None
        probabilities[rows] = known.gather(1, log["actions"][rows].view(len(rows), -1)).prod(1)
    # Rounding in a batch of another size may have turned a near tie the other way.
    return probabilities if probabilities.all() else None
