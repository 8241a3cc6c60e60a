"""Fitted Q-iteration with a Lasso at each step, for the two Lasso baselines."""

import copy
import math

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.iteration import best_values
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.solvers import lasso


def lasso_policy(
    spec: EnvSpec, dataset: Dataset, featurizer: Featurizer, strength: float, beta: float = 0
) -> ValuePolicy:
    """Greedy on the fitted values. With `beta`, on optimistic ones, clipped to the best target."""
    featurizer, heads, columns, values = copy.deepcopy(featurizer).eval(), [], [], None
    for step in reversed(range(dataset.depth)):
        data = StepData(dataset, featurizer, step)
        targets = data.targets(values)
        weights = _weights(data, targets, strength, beta)
        columns.append(kept := weights[:, :-1].any(0).nonzero().squeeze(1))
        confidence = Confidence(top=float(targets.max()) if beta else math.inf)
        heads.append(FittedQ(confidence, torch.cat([weights[:, kept], weights[:, -1:]], 1)))
        values = best_values(heads[-1](data.states(kept)), data.next_actions)
        values = values.clamp(*targets.aminmax())
    return ValuePolicy(spec, featurizer, heads[::-1], columns[::-1])


def names_by_step(policy: ValuePolicy) -> dict[int, list[str]]:
    """The names of the features that each step's Lasso kept."""
    steps = enumerate(() if policy.columns is None else policy.columns)
    return {step: list(map(policy.featurizer.name, columns.tolist())) for step, columns in steps}


def _weights(data: StepData, targets: Tensor, strength: float, beta: float) -> Tensor:
    """[blocks, width + 1]: a Lasso for each block, raised by `beta` times its rate of error."""
    featurizer, features, blocks = data.featurizer, data.features(), data.blocks
    weights = targets.new_zeros(featurizer.blocks, featurizer.width + 1)
    for block in range(featurizer.blocks):
        rows = slice(None) if blocks is None else blocks == block
        block_targets = targets[rows]
        rate = math.sqrt(2 * math.log(2 * featurizer.dim) / max(1, len(block_targets)))
        if len(block_targets) > 1 and block_targets.std() > 0:
            weights[block] = _regression(features[rows], block_targets, strength * rate)
        else:
            weights[block, -1] = (block_targets if len(block_targets) else targets).mean()
        weights[block, -1] += beta * rate * (targets.max() - targets.min())
    return weights


def _regression(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """[d + 1]: a Lasso on standardised columns and targets, in the given units. Intercept last."""
    mean, spread = centre_and_spread(features)
    scale = float(targets.std())
    fit = lasso(
        (features - mean) / spread, (targets - targets.mean()) / scale, alpha=penalty, tol=1e-4
    )
    slopes = fit.weights * scale / spread
    return torch.cat([slopes, (targets.mean() - slopes @ mean.double())[None]])
