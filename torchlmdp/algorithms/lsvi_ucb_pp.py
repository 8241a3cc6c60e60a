"""A practical LSVI-UCB++ (after He, Zhao, Zhou and Gu, 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.learner import Learner, plan_scalars
from torchlmdp.algorithms.presets import LSVIUCB
from torchlmdp.envs.base import Environment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.base import Head
from torchlmdp.heads.iteration import Bonus, Estimate, best_values
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear
from torchlmdp.planning.exploration import UpperBound
from torchlmdp.representation.base import Representation
from torchlmdp.serialization import describe, rebuild

# The quietest rows count this many times as much as the noisiest.
_MOST_WEIGHT = 16

Plan = dict[int, list[nn.Module]]


class LSVIUCBPlusPlus(LSVIUCB):
    """LSVI-UCB with regression weighted by estimated variance, and monotone values.

    The optimistic values are the lowest of the last `memory` plans' and the pessimistic ones the
    highest. The gap between them bounds the error of the variance estimate. Plans are forgotten
    when a reward widens the known range, since they were not optimistic about it, and when the
    features change.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        beta: float = 1.0,
        ridge: float = 1e-3,
        growth: float = 0.2,
        share_steps: bool = True,
        memory: int = 3,
    ) -> None:
        self.memory = whole("memory", memory)
        knobs: dict[str, Any] = {"beta": beta, "ridge": ridge, "growth": growth, "steps": steps}
        super().__init__(env, featurizer, episodes, seed, share_steps=share_steps, **knobs)

    def _learner_on(self, representation: Representation, share_steps: bool) -> Learner:
        return _MonotoneLearner(self.spec, representation, share_steps, self.memory)


class Envelope(Head, kind="envelope"):
    """The lowest of several heads' values."""

    def __init__(self, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([head(inputs) for head in self.heads]).amin(0)

    def leverages(self, inputs: Tensor) -> Tensor:
        return self.heads[-1].leverages(inputs)  # type: ignore[operator]


@dataclass
class _Monotone(Estimate):
    """An estimate that is no higher than the earlier plans' `heads`, of which its own is last."""

    heads: list[nn.Module]

    @cached_property
    def action_values(self) -> Tensor:
        return self.frozen()(self.fit.regressor.states)

    def frozen(self) -> nn.Module:
        return Envelope(self.heads)


@dataclass
class _VarianceWeighted(UpperBound):
    """A backup that carries pessimistic values beside the optimistic ones, to weigh rows by.

    A plan is an upper and a lower head for each step. It fills `plan`, given the `earlier` ones.
    """

    earlier: Sequence[Plan] = ()
    plan: Plan = field(default_factory=dict)
    lower: Tensor | None = None  # The pessimistic values of the step after.

    def __call__(self, regressor: Any, targets: Tensor, step: int) -> Estimate:
        low_targets, steps = regressor.targets(self.lower), self.scale.horizon - step
        weighted = regressor.weighted(_precisions(regressor, targets, low_targets, steps))
        high, low = super().__call__(weighted, targets, step), weighted.fit(low_targets)
        noise, novelty = high.confidence.noise, high.confidence.novelty
        penalty = replace(high.confidence, offset=low.offset, noise=-noise, novelty=-novelty)
        self.plan[step] = [high.frozen(), weighted.frozen(low, penalty)]
        uppers, lowers = zip(
            *(x[step] for x in (*self.earlier, self.plan) if step in x), strict=True
        )
        lower = torch.stack([head(regressor.states) for head in lowers]).amax(0)
        self.lower = best_values(lower, regressor.next_actions).clamp(*high.bounds)
        return _Monotone(high.fit, high.confidence, high.bounds, list(uppers))


class _MonotoneLearner(Learner):
    def __init__(
        self, spec: EnvSpec, representation: Representation, share_steps: bool, memory: int
    ) -> None:
        super().__init__(spec, representation, share_steps)
        self._memory, self._planned_for = memory, 0.0
        self._plans: list[Plan] = []

    def _planned(self, bonus: Bonus) -> tuple[LSVIHead, dict[str, float]]:
        spread = self.scale.high - self.scale.low
        if spread > 1.5 * self._planned_for or not self._heads:  # Or the features have changed.
            self._plans, self._planned_for = [], spread
        earlier = self._plans[max(0, len(self._plans) + 1 - self._memory) :]
        backup = _VarianceWeighted(**vars(bonus), earlier=earlier)
        head, plan = self._refit(backup)
        self._plans = [*earlier, backup.plan]
        return head, plan_scalars(plan)

    def state(self, *callers: Any) -> dict[str, Any]:
        return super().state(*callers) | {"monotone": [describe(self._plans), self._planned_for]}

    def restore(
        self, state: Mapping[str, Any], featurizer: nn.Module | None, device: torch.device
    ) -> list[Any]:
        plans, self._planned_for = rebuild(state.get("monotone", [[], 0.0]))
        self._plans = [
            {step: [x.to(device) for x in plan[step]] for step in plan} for plan in plans
        ]
        return super().restore(state, featurizer, device)


def _precisions(regressor: Linear, high: Tensor, low: Tensor, steps: int) -> Tensor:
    """[n]: weights that are inversely proportional to each row's estimated variance.

    `high` and `low` are the rows' optimistic and pessimistic targets.
    """

    def expected(targets: Tensor) -> Tensor:
        return targets - regressor.fit(targets).residuals

    variance = expected(regressor.squared_errors(regressor.fit(high))).clamp(min=0)
    # The estimate is too low where the next values are still uncertain, or the row is new.
    variance += expected(high - low).square() / steps
    noisy = _MOST_WEIGHT**0.5 * variance.mean()
    if noisy == 0:
        return torch.ones_like(variance)
    variance += noisy * regressor.taken(regressor.leverages).sqrt()
    return (noisy / variance).clamp(1, _MOST_WEIGHT)
