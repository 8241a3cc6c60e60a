"""Fitted Q-iteration with a Lasso at each step, for the two Lasso baselines."""

import copy
import math

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.iteration import Bonus, plan_backward
from torchlmdp.heads.regression import Fit
from torchlmdp.heads.values import Confidence, FittedQ, fitted
from torchlmdp.matrices.columns import centre_and_spread, with_intercept
from torchlmdp.planning.selected import SelectingRegressor
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.solvers import lasso


def lasso_policy(
    spec: EnvSpec, dataset: Dataset, featurizer: Featurizer, strength: float, beta: float = 0
) -> ValuePolicy:
    """Greedy on the fitted values. With `beta`, on optimistic ones, clipped to the best target."""
    featurizer = copy.deepcopy(featurizer).eval()
    steps = [StepData(dataset, featurizer, step) for step in range(dataset.depth)]
    regressors = [_Lasso(data, strength, beta) for data in steps]
    plan = list(plan_backward(regressors, _Clipped() if beta else Bonus()))[::-1]
    columns = [regressor.columns for regressor in regressors]
    return ValuePolicy(spec, featurizer, [estimate.frozen() for estimate in plan], columns)


def names_by_step(policy: ValuePolicy) -> dict[int, list[str]]:
    """The names of the features that each step's Lasso kept."""
    steps = enumerate(() if policy.columns is None else policy.columns)
    return {step: list(map(policy.featurizer.name, columns.tolist())) for step, columns in steps}


class _Lasso(SelectingRegressor):
    """A Lasso for each block, whose values are raised by `beta` times its rate of error."""

    def __init__(self, data: StepData, strength: float, beta: float) -> None:
        super().__init__(data)
        self._strength, self._beta = strength, beta

    def fit(self, targets: Tensor) -> Fit:
        data, featurizer = self.data, self.data.featurizer
        features, blocks = data.features(), data.blocks
        weights = targets.new_zeros(featurizer.blocks, featurizer.width + 1)
        for block in range(featurizer.blocks):
            rows = slice(None) if blocks is None else blocks == block
            block_targets = targets[rows]
            rate = math.sqrt(2 * math.log(2 * featurizer.dim) / max(1, len(block_targets)))
            if len(block_targets) > 1 and block_targets.std() > 0:
                weights[block] = _regression(features[rows], block_targets, self._strength * rate)
            else:
                weights[block, -1] = (block_targets if len(block_targets) else targets).mean()
            weights[block, -1] += self._beta * rate * (targets.max() - targets.min())
        self.columns = weights[:, :-1].any(0).nonzero().squeeze(1)
        kept = torch.cat([weights[:, self.columns], weights[:, -1:]], 1)
        states, actions = with_intercept(data.states(self.columns).double()), featurizer.num_actions
        return Fit(self, targets, 0.0, kept, fitted(states, kept).expand(-1, actions))  # type: ignore[arg-type]

    def frozen(self, fit: Fit, confidence: Confidence) -> FittedQ:
        return FittedQ(confidence, fit.weights)


class _Clipped(Bonus):
    def confidence(self, fit: Fit, step: int) -> Confidence:
        return Confidence(top=float(fit.targets.max()))


def _regression(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """[d + 1]: a Lasso on standardised columns and targets, in the given units. Intercept last."""
    mean, spread = centre_and_spread(features)
    scale = float(targets.std())
    fit = lasso(
        (features - mean) / spread, (targets - targets.mean()) / scale, alpha=penalty, tol=1e-4
    )
    slopes = fit.weights * scale / spread
    return torch.cat([slopes, (targets.mean() - slopes @ mean.double())[None]])
