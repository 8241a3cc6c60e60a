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
    """Adds (`deviations`·σ + `width`)·u + (`novelty` + `untried`·λ)·u² to Q.

    u is the elliptical bonus √(φᵀΛ⁻¹φ), λ the ridge and σ the noise of the targets. For one-hot
    features u² is 1/(n + λ) after n visits, so only an action that was never tried gets `untried`.
    u² counts as at most `widest`. A step with n rows, after t `episodes`, also gets
    `thin`·(1/n − 1/t).
    """

    hopeful = True
    deviations: float = 0.0
    width: float = 0.0
    novelty: float = 0.0
    untried: float = 0.0
    widest: float = math.inf
    thin: float = 0.0
    episodes: int = 1

    def confidence(self, fit: Fit, step: int) -> Confidence:
        ridge = fit.regressor.ridge
        noise = self.deviations and self.deviations * fit.regressor.noise(fit)
        offset = fit.offset + self.thin * max(1 / len(fit.targets) - 1 / self.episodes, 0)
        novelty, widest = self.novelty + self.untried * ridge, min(self.widest, 1 / ridge)
        return Confidence(offset, noise + self.width, novelty, widest, self.bounds(fit, step)[1])


def scaled_optimism(
    scale: RewardScale, beta: float, episodes: int, deviations: float | None = None
) -> Optimism:
    """β times a bonus that is scaled to the rewards and their noise, after so many `episodes`."""
    # A few equal outcomes do not prove that there is no noise, so every action is retried.
    retry = scale.spread() * episodes**0.5 / (5 * scale.horizon)
    # Bonuses add up along an episode, whereas independent errors add up in squares.
    deviations = deviations or 1.5 / scale.horizon**0.5
    return Optimism(
        scale, beta * deviations, 0.0, beta * retry, beta * 2 * scale.worth(), episodes=episodes
    )


def theorem_optimism(
    scale: RewardScale, beta: float, episodes: int, *, dim: int, budget: int
) -> Optimism:
    """β·dH·√log(2dT/δ)·u, for `dim` features and a `budget` of episodes."""
    size = dim * scale.horizon
    logarithm = math.log(2 * size * budget / _FAILURE_PROBABILITY)
    return Optimism(scale, width=beta * size * logarithm**0.5 * scale.worth(1))


@dataclass
class Pessimism(ScaledBonus):
    """What has never been tried is worth less than anything that has, `times` over."""

    times: float = 1.0

    def confidence(self, fit: Fit, step: int) -> Confidence:
        penalty = self.times * (fit.offset - float(fit.targets.min()) + self.scale.spread())
        ridge = fit.regressor.ridge
        return Confidence(fit.offset, 0.0, -penalty * ridge, 1 / ridge, math.inf)
