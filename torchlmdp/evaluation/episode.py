"""What a policy sees and does in one episode."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment
from torchlmdp.policies.base import Policy

_MOST_INPUTS = 6


def trace_episode(
    env: Environment, policy: Policy, kept: Iterable[str], seed: int
) -> list[tuple[str, Tensor]]:
    """Named series: inputs [T, 1], then the actions' entries [T, k] and the rewards [T, 1].

    Of many inputs it gives those that were `kept`, and then the first that change.
    """
    (chunk,), *_ = Sampler(env, 1, torch.Generator().manual_seed(seed)).rollout(policy, 1)
    length, names = len(chunk.rewards), env.spec.observation.names
    inputs = chunk.observations.reshape(length, -1)
    changing = (inputs != inputs[0]).any(0).tolist()
    ranks = {name: rank for rank, name in enumerate(kept)}
    order = sorted(range(len(names)), key=lambda i: (ranks.get(names[i], len(ranks)), -changing[i]))
    return [
        *((names[i], inputs[:, [i]]) for i in order[:_MOST_INPUTS]),
        ("Action", env.spec.own_actions(chunk.actions).reshape(length, -1)),
        ("Reward", chunk.rewards[:, None]),
    ]
