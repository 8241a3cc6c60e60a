"""A practical LSVI-UCB++ (after He, Zhao, Zhou and Gu, 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.learner import Learner, plan_scalars
from torchlmdp.algorithms.presets import LSVIUCB
from torchlmdp.envs.base import Environment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.values import Envelope
from torchlmdp.planning.bonuses import Estimate, ScaledBonus
from torchlmdp.planning.loops import plan_backward
from torchlmdp.planning.regressors import Linear
from torchlmdp.policies.base import Policy
from torchlmdp.representation.base import Representation
from torchlmdp.serialization import describe, rebuild

# The quietest rows count this many times as much as the noisiest.
_MOST_WEIGHT = 16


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
        return _VarianceWeighted(self.spec, representation, share_steps, self.memory)


class _VarianceWeighted(Learner):
    def __init__(
        self, spec: EnvSpec, representation: Representation, share_steps: bool, memory: int
    ) -> None:
        super().__init__(spec, representation, share_steps)
        self._memory, self._planned_for = memory, 0.0
        self._plans: list[list[Sequence[nn.Module]]] = []  # By step: the two heads.

    def _explorer(self, optimism: ScaledBonus) -> tuple[Policy, dict[str, float]]:
        representation, dataset = self.representation, self.dataset
        regressors = [representation.regressor(dataset, step) for step in range(dataset.depth)]
        spread = self.scale.high - self.scale.low
        if spread > 1.5 * self._planned_for or not representation.freshness(self._planned_at):
            self._plans, self._planned_for = [], spread
        earlier = self._plans[max(0, len(self._plans) + 1 - self._memory) :]
        plan: list[Sequence[nn.Module]] = []

        def backup(regressor: Any, targets: Tensor, step: int) -> Estimate:
            """Optimistic and pessimistic values, side by side in a last dimension."""
            high_targets, low_targets = targets.reshape(len(targets), -1).expand(-1, 2).unbind(1)
            steps = self.spec.horizon - step
            weighted = regressor.weighted(_precisions(regressor, high_targets, low_targets, steps))
            high, low_fit = optimism(weighted, high_targets, step), weighted.fit(low_targets)
            noise, novelty = high.confidence.noise, high.confidence.novelty
            low = replace(high.confidence, offset=low_fit.offset, noise=-noise, novelty=-novelty)
            upper, lower = high.action_values, low.values(low_fit.values, weighted.leverages)
            for old_high, old_low in (each[step] for each in earlier if step < len(each)):
                upper = torch.minimum(upper, regressor.evaluate(old_high))
                lower = torch.maximum(lower, regressor.evaluate(old_low))
            plan.insert(0, (high.head(), weighted.head(low_fit, low)))
            return high._replace(action_values=torch.stack([upper, lower], -1))

        scalars = plan_scalars(plan_backward(regressors, backup))
        self._plans = [*earlier, list(plan)]
        heads = [
            Envelope([each[step][0] for each in self._plans if step < len(each)])
            for step in range(len(plan))
        ]
        return representation.policy(heads, stationary=False, frozen=False), scalars

    def state(self, *callers: Any) -> dict[str, Any]:
        return super().state(*callers) | {
            "plans": describe(self._plans),
            "planned_for": self._planned_for,
        }

    def restore(
        self, state: Mapping[str, Any], featurizer: nn.Module | None, device: torch.device
    ) -> list[Any]:
        self._planned_for = state["planned_for"]
        self._plans = [
            [[head.to(device) for head in pair] for pair in plan]
            for plan in rebuild(state["plans"])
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
