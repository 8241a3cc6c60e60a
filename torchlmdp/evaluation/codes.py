"""Learned state features beside the true states, on episodes that no learner sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, GroundTruth
from torchlmdp.policies.base import RollIn


class CodeSample(NamedTuple):
    """The codes [n, c] of n observations at `step`, and their latent states [n] if known."""

    step: int
    codes: Tensor
    states: Tensor | None


@torch.no_grad()
def sample_codes(
    env: Environment, algorithm: Algorithm, episodes: int, seed: int
) -> tuple[list[CodeSample], int]:
    """Codes at an early, a middle and a late step, and how many of `episodes` that took."""
    horizon, device = env.spec.horizon, algorithm.featurizer.device
    blank = torch.zeros(1, *env.spec.observation.shape, dtype=env.spec.observation.dtype)
    steps = [
        step
        for step in sorted({1, horizon // 2, horizon - 1})
        if 0 < step < horizon and algorithm.codes(blank.to(device), step) is not None
    ]
    batch = min(episodes // 9, env.max_batch)
    if not steps or not batch:
        return [], 0
    sampler = Sampler(env, episodes, torch.Generator().manual_seed(seed))
    policy, covers, samples = algorithm.policy, algorithm.covers(), []
    for step in steps:
        seen, states = [], []
        # A good policy avoids the bad states, so a third of the episodes end on a uniform action.
        for roll_in in (policy, covers.get(step, policy), RollIn(policy, step - 1)):
            for piece in sampler.rollout(roll_in, batch, stop=step, keep_from=step - 1).pieces:
                seen.append(piece[~piece.ended].next_observations)
                if isinstance(env, GroundTruth):
                    states.append(env.latent_states().clone())
        if sum(map(len, seen)):
            codes = algorithm.codes(torch.cat(seen).to(device), step)
            assert codes is not None
            samples.append(CodeSample(step, codes.cpu(), torch.cat(states) if states else None))
    return samples, sampler.episodes
