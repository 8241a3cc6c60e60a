"""A practical LSVI-UCB++ (after He, Zhao, Zhou and Gu, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.learner import Learner, plan_scalars
from torchlmdp.algorithms.presets import LSVIUCB
from torchlmdp.envs.base import Environment
from torchlmdp.errors import whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.base import Head
from torchlmdp.heads.iteration import Bonus, Estimate, best_values
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear
from torchlmdp.planning.exploration import UpperBound
from torchlmdp.representation.base import Representation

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
        learner = _MonotoneLearner(self.spec, representation, share_steps)
        learner.memory = self.memory
        return learner


class Envelope(Head, kind="envelope"):
    """One step's values: the lowest of several plans' optimistic `heads`, the latest last.

    For the next plan it also holds their pessimistic `lowers`, and the rewards' `spread` at the
    first plan since they were all forgotten.
    """

    def __init__(
        self, heads: Sequence[nn.Module], lowers: Sequence[nn.Module] = (), spread: float = 0.0
    ) -> None:
        super().__init__()
        self.heads: Any = nn.ModuleList(heads)
        self.lowers, self.spread = nn.ModuleList(lowers), spread

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([head(inputs) for head in self.heads]).amin(0)

    def leverages(self, inputs: Tensor) -> Tensor:
        return self.heads[-1].leverages(inputs)


@dataclass
class _Monotone(Estimate):
    """An estimate that is no higher than the earlier ones in its `envelope`."""

    envelope: Envelope

    @cached_property
    def action_values(self) -> Tensor:
        return self.envelope(self.fit.regressor.states)

    def frozen(self) -> nn.Module:
        return self.envelope


@dataclass
class _VarianceWeighted(UpperBound):
    """A backup that carries pessimistic values beside the optimistic ones, to weigh rows by.

    Each step's envelope goes on from its `earlier` one, and keeps the last `memory` plans.
    """

    earlier: Sequence[Envelope] = ()
    memory: int = 1
    spread: float = 0.0
    lower: Tensor | None = None  # The pessimistic values of the step after.

    def __call__(self, regressor: Linear, targets: Tensor, step: int) -> Estimate:
        low_targets, steps = regressor.targets(self.lower), self.scale.horizon - step
        weighted = regressor.weighted(_precisions(regressor, targets, low_targets, steps))
        high, low = super().__call__(weighted, targets, step), weighted.fit(low_targets)
        noise, novelty = high.confidence.noise, high.confidence.novelty
        penalty = replace(high.confidence, offset=low.offset, noise=-noise, novelty=-novelty)
        known = self.earlier[step] if step < len(self.earlier) else Envelope([])
        uppers = [*known.heads, high.frozen()][-self.memory :]
        lowers = [*known.lowers, weighted.frozen(low, penalty)][-self.memory :]
        lower = torch.stack([head(regressor.states) for head in lowers]).amax(0)
        self.lower = best_values(lower, regressor.next_actions).clamp(*high.bounds)
        envelope = Envelope(uppers, lowers, self.spread)
        return _Monotone(high.fit, high.confidence, high.bounds, envelope)


class _MonotoneLearner(Learner):
    memory: int

    def _planned(self, bonus: Bonus) -> tuple[LSVIHead, dict[str, float]]:
        # A change of features leaves a head with no fits.
        earlier, spread = self._head(optimistic=True).fits, self.scale.high - self.scale.low
        if earlier and spread <= 1.5 * earlier[0].spread:
            spread = earlier[0].spread
        else:
            earlier = ()
        backup = _VarianceWeighted(
            **vars(bonus), earlier=earlier, memory=self.memory, spread=spread
        )
        head, plan = self._refit(backup)
        return head, plan_scalars(plan)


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
