"""Ways to explore. Each says what a plan adds to its values, and how often it acts at random."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from torchlmdp.heads.iteration import Bonus
from torchlmdp.heads.regression import Fit
from torchlmdp.heads.values import Confidence
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import RepeatPenalised, ValuePolicy

_FAILURE_PROBABILITY = 0.05


@dataclass
class UpperBound(Bonus):
    """Adds (`deviations`·σ + `width`)·u + (`novelty` + `untried`·λ)·u² to Q, within `scale`.

    u is the elliptical bonus √(φᵀΛ⁻¹φ), λ the ridge and σ the noise of the targets. For one-hot
    features u² is 1/(n + λ) after n visits, so only an action that was never tried gets `untried`.
    u² counts as at most `widest`. A step with n rows, after t `episodes`, also gets
    `thin`·(1/n − 1/t).
    """

    scale: RewardScale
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

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        return self.scale.bounds(step)

    def possible(self, rewards: Tensor, discount: float, terminal: float) -> tuple[float, float]:
        return self.scale.bounds(0)


@dataclass(frozen=True)
class Exploration:
    """ε-greedy: a share `epsilon` of the actions is uniform. Episodes may be cut at step `cut`."""

    epsilon: float = 0.0
    cut: float = math.inf

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> Bonus:
        """What a plan adds after so many `episodes`. While `early`, every round explores."""
        return Bonus()

    def player(self, policy: ValuePolicy, scale: RewardScale) -> Policy:
        """What plays an exploring plan, before any uniform actions."""
        return policy


@dataclass(frozen=True)
class Optimism(Exploration):
    """A bonus that is scaled to the rewards, and to `deviations` times their noise."""

    deviations: float | None = None

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> UpperBound:
        horizon = scale.effective_horizon
        # Bonuses add up along an episode, whereas independent errors add up in squares.
        deviations = self.deviations or 1.5 / horizon**0.5
        # A few equal outcomes do not prove that there is no noise, so every action is retried.
        retry = scale.spread() * episodes**0.5 / (5 * horizon)
        untried = 2 * scale.worth()
        return UpperBound(scale, beta * deviations, 0.0, beta * retry, beta * untried)


@dataclass(frozen=True)
class SelectionOptimism(Optimism):
    """Optimism for features that are being selected, which takes so many `visits` to a step.

    One visit does not show where an action leads, so novelty outlasts it. A step that few episodes
    reach looks dull only because nothing is selected there yet, so it gets a bonus too.
    """

    visits: float = 0.0

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> UpperBound:
        usual = super().bonus(scale, beta, episodes, early)
        novelty, thin = usual.novelty + usual.untried, usual.untried * self.visits
        return replace(usual, novelty=novelty, widest=1.0, thin=thin, episodes=episodes)


@dataclass(frozen=True)
class TheoremOptimism(Exploration):
    """β·dH·√log(2dT/δ)·u (Jin et al., 2019), for `dim` features and a `budget` of episodes."""

    dim: int = 1
    budget: int = 1

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> Bonus:
        size = self.dim * scale.horizon
        logarithm = math.log(2 * size * self.budget / _FAILURE_PROBABILITY)
        return UpperBound(scale, width=beta * size * logarithm**0.5 * scale.worth(1))


class LinUCB(Exploration):
    """For one step: a few standard errors of the fitted reward, which grow as √log t."""

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> Bonus:
        return UpperBound(scale, deviations=beta * math.log(1 + episodes) ** 0.5 / 3)


class CountBonus(Exploration):
    """Early on, an episode of untried actions is worth twice the range of the rewards."""

    def bonus(self, scale: RewardScale, beta: float, episodes: int, early: bool) -> Bonus:
        if not early:
            return Bonus()
        return UpperBound(scale, untried=beta * 2 * scale.spread() / scale.effective_horizon)

    def player(self, policy: ValuePolicy, scale: RewardScale) -> Policy:
        """Where states look alike, a greedy policy goes round in circles and finds no reward."""
        return RepeatPenalised(policy, scale.spread() / scale.effective_horizon)
