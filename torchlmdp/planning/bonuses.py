"""What a plan adds to its fitted values, or takes from them, where it has little data."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.heads.values import Confidence
from torchlmdp.planning.regressors import Fit, Regressor
from torchlmdp.planning.reward_scale import RewardScale

_FAILURE_PROBABILITY = 0.05


class Estimate(NamedTuple):
    """Q at a step's stored states, [m, A, ...], and the `bounds` that its maximum stays within."""

    fit: Fit
    confidence: Confidence
    action_values: Tensor
    bounds: tuple[float, float]

    def head(self) -> nn.Module:
        """A frozen head that gives these values at any state."""
        return self.fit.regressor.head(self.fit, self.confidence)

    def sums(self) -> Tensor:
        """Sums over the transitions of 1, the bonus and the squared Bellman error."""
        regressor = self.fit.regressor
        bonus = self.confidence.bonus(regressor.taken(regressor.leverages))
        columns = torch.ones_like(bonus), bonus, regressor.squared_errors(self.fit)
        return torch.stack(columns) @ regressor.rows.counts


class Bonus:
    """No bonus: Q is as fitted, and V stays within the range of the targets."""

    def __call__(self, regressor: Regressor, targets: Tensor, step: int) -> Estimate:
        return self.estimate(regressor.fit(targets), step)

    def estimate(self, fit: Fit, step: int) -> Estimate:
        confidence = self.confidence(fit, step)
        if confidence.noise or confidence.novelty:
            values = confidence.values(fit.values, fit.regressor.leverages)
        else:  # Leverages cost more than the fit.
            values = (fit.values + fit.offset).clamp(max=confidence.top)
        return Estimate(fit, confidence, values, self.bounds(fit, step))

    def confidence(self, fit: Fit, step: int) -> Confidence:
        return Confidence(fit.offset, 0.0, 0.0, math.inf, math.inf)

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        low, high = fit.targets.aminmax()
        return float(low), float(high)


@dataclass
class ScaledBonus(Bonus):
    """V stays within what the rewards allow, or if `hopeful`, what better ones might."""

    scale: RewardScale
    hopeful: ClassVar[bool] = False

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        return self.scale.bounds(step, self.hopeful)


@dataclass
class Optimism(ScaledBonus):
    """The elliptical bonus, scaled to the rewards and their noise, after so many `episodes`.

    For one-hot features it is β(deviations·σ/√n + retry/n) after n visits, and β·unknown before.
    """

    hopeful = True
    beta: float
    episodes: int
    deviations: float | None = None

    def confidence(self, fit: Fit, step: int) -> Confidence:
        scale, ridge = self.scale, fit.regressor.ridge
        unknown = 2 * scale.worth()
        # A few equal outcomes do not prove that there is no noise, so every action is retried.
        retry = scale.spread() * self.episodes**0.5 / (5 * scale.horizon)
        # Bonuses add up along an episode, whereas independent errors add up in squares.
        deviations = self.deviations or 1.5 / scale.horizon**0.5
        noise, novelty = deviations * fit.regressor.noise(fit), unknown * ridge + retry
        top = self.bounds(fit, step)[1]
        return Confidence(fit.offset, self.beta * noise, self.beta * novelty, 1 / ridge, top)


@dataclass
class Curiosity(ScaledBonus):
    """An episode that tries something new at every step is worth twice the rewards' range."""

    hopeful = True

    def confidence(self, fit: Fit, step: int) -> Confidence:
        novelty = 2 * self.scale.spread() / self.scale.ahead(step)
        return Confidence(fit.offset, 0.0, novelty, math.inf, math.inf)


@dataclass
class TheoremBonus(ScaledBonus):
    """β·dH·√log(2dT/δ)·√(φᵀΛ⁻¹φ), for `dim` features and a `budget` of episodes."""

    hopeful = True
    beta: float
    dim: int
    budget: int

    def confidence(self, fit: Fit, step: int) -> Confidence:
        size = self.dim * self.scale.horizon
        logarithm = math.log(2 * size * self.budget / _FAILURE_PROBABILITY)
        beta = self.beta * size * logarithm**0.5 * self.scale.worth(1)
        return Confidence(fit.offset, beta, 0.0, math.inf, self.bounds(fit, step)[1])


@dataclass
class Pessimism(ScaledBonus):
    """What has never been tried is worth less than anything that has, `times` over."""

    times: float = 1.0

    def confidence(self, fit: Fit, step: int) -> Confidence:
        penalty = self.times * (fit.offset - float(fit.targets.min()) + self.scale.spread())
        ridge = fit.regressor.ridge
        return Confidence(fit.offset, 0.0, -penalty * ridge, 1 / ridge, math.inf)
