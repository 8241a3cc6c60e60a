"""A log that is made by running a policy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment
from torchlmdp.policies.adapted import adapted
from torchlmdp.policies.base import Policy, known_probabilities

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
    log = {name: torch.cat([getattr(chunk, name) for chunk in chunks]) for name in _COLUMNS}
    if env.spec.masked:
        for name, which in ("masks", "before"), ("next_masks", "after"):
            log[name] = torch.cat([p.frames.legal[getattr(p, which)] for p in chunks])  # type: ignore[index]
    actions = env.spec.own_actions(log["actions"])
    return {
        **log,
        "actions": actions,
        "propensities": _propensities(adapted(policy, env.spec), log),
    }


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
