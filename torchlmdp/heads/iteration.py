"""Least-squares value iteration, backward or discounted. It holds the only maximum over actions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.heads.regression import Buffer, Fit, Linear, NextActions
from torchlmdp.heads.values import Confidence

_BONUS_EVERY = 10  # Sweeps. A bonus follows the residuals, which change slowly.
_TOLERANCE = 1e-4  # The share of the values' size that an iteration may leave undone.


@dataclass
class Estimate:
    """One step's `fit` and its bonus. The highest action value stays within `bounds`."""

    fit: Fit
    confidence: Confidence
    bounds: tuple[float, float]

    @property
    def targets(self) -> Tensor:
        """[n]: what the last regression fitted, for each of the step's transitions in order."""
        return self.fit.targets

    @cached_property
    def action_values(self) -> Tensor:
        """[m, A, ...]: Q at the step's stored states."""
        return self.confidence.values(self.fit.values, lambda: self.fit.regressor.leverages)

    @property
    def state_values(self) -> Tensor:
        """V at the states that the step before leads to."""
        return best_values(self.action_values, self.fit.regressor.next_actions).clamp(*self.bounds)

    def frozen(self) -> nn.Module:
        """A module that gives these values at any state."""
        return self.fit.regressor.frozen(self.fit, self.confidence)


class Bonus:
    """What a backup adds to its fitted values: here nothing. V stays within the targets' range.

    A target is a reward plus γV, so that range cannot outgrow the rewards' over 1 − γ.
    """

    def __call__(self, regressor: Linear, targets: Tensor, step: int) -> Estimate:
        return self.estimate(regressor.fit(targets), step)

    def estimate(self, fit: Fit, step: int) -> Estimate:
        return Estimate(fit, self.confidence(fit, step), self.bounds(fit, step))

    def confidence(self, fit: Fit, step: int) -> Confidence:
        return Confidence(fit.offset)

    def before_fit(self, regressor: Linear) -> Tensor | None:
        """[m, A]: the bonus, if it does not depend on the targets."""
        return None

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        low, high = fit.targets.aminmax()
        return float(low), float(high)

    def possible(self, rewards: Tensor, discount: float, terminal: float) -> tuple[float, float]:
        """The range of discounted values, within which an iteration starts."""
        low, high = (float(each) / (1 - discount) for each in rewards.aminmax())
        return min(low, terminal), max(high, terminal)


@dataclass
class FixedBonus(Bonus):
    """Adds β·min(1, √(φᵀΛ⁻¹φ)). A negative `beta` is a penalty."""

    beta: float

    def confidence(self, fit: Fit, step: int) -> Confidence:
        return Confidence(fit.offset, self.beta, widest=1.0)

    def before_fit(self, regressor: Linear) -> Tensor | None:
        return self.beta * regressor.leverages.clamp(max=1).sqrt() if self.beta else None

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        low, high = super().bounds(fit, step)
        return low + min(self.beta, 0), high + max(self.beta, 0)

    def possible(self, rewards: Tensor, discount: float, terminal: float) -> tuple[float, float]:
        return super().possible(torch.cat([rewards, rewards + self.beta]), discount, terminal)


@dataclass
class Pessimism(Bonus):
    """What has never been tried is worth less than anything that has, `times` over.

    The penalty is in proportion to λ·φᵀΛ⁻¹φ, which is 1 with no data and near 0 after one visit.
    """

    times: float = 1.0

    def confidence(self, fit: Fit, step: int) -> Confidence:
        low, high = fit.regressor.rows.rewards.aminmax()
        gap, ridge = float(fit.offset - fit.targets.min() + high - low) or 1.0, fit.regressor.ridge
        return Confidence(fit.offset, 0.0, -self.times * gap * ridge, 1 / ridge)


Backup = Callable[[Any, Tensor, int], Estimate]


def plan_backward(
    buffers: Sequence[Buffer], backup: Backup, values: Tensor | None = None, discount: float = 1.0
) -> Iterator[Estimate]:
    """Q_h ← the regression of r + γ·max_a Q_{h+1}(x′, a), from the last step back to the first.

    `backup(buffer, targets, step)` fits a step. A `Bonus` is one, for buffers that are regressions.
    `values` are those of the states after the last step, which otherwise earn nothing.
    """
    for step, buffer in reversed(list(enumerate(buffers))):
        estimate = backup(buffer, buffer.targets(values), step)
        yield estimate
        values = discount * estimate.state_values if step else None


def plan_discounted(
    regressor: Linear,
    bonus: Bonus,
    discount: float,
    sweeps: int | None = None,
    start: Tensor | None = None,
    trace: float = 0.0,
    terminal: float = 0.0,
) -> Estimate:
    """Q ← the regression of r + γ·max_a Q(x′, a), from the action values `start` [m, A].

    It takes so many `sweeps`, or stops when the targets have settled. With a `trace`, they are
    λ-returns. `terminal` is the value that follows a termination.
    """
    rewards = regressor.rows.rewards
    values = torch.full(regressor.shape, terminal).to(rewards) if start is None else start
    values = values.clamp(*bonus.possible(rewards, discount, terminal))
    extra = None if start is None else bonus.before_fit(regressor)
    fit = regressor.fit(backed_up(regressor, values, discount, trace, terminal, extra))
    for sweep in range((sweeps or math.ceil(-math.log(_TOLERANCE) / (1 - discount))) - 1):
        if sweep % _BONUS_EVERY == 0:
            confidence = bonus.confidence(fit, 0)
            extra = confidence.bonus(regressor.leverages) if confidence.uses_leverages else None
        values, bounds = fit.values + fit.offset, bonus.bounds(fit, 0)
        targets = backed_up(regressor, values, discount, trace, terminal, extra, bounds)
        change, fit = targets - fit.targets, regressor.refit(targets, fit)
        if not sweeps and change.abs().max() <= _TOLERANCE * (1 - discount) * targets.abs().max():
            break
    return bonus.estimate(fit, 0)


def backed_up(
    buffer: Buffer,
    action_values: Tensor,
    discount: float,
    trace: float,
    terminal: float,
    bonus: Tensor | None = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Tensor:
    """[n]: the targets r + γV(x′), or with a `trace` their λ-returns.

    V is the best of `action_values` + `bonus` [m, A], held within `bounds`.
    """

    def best(table: Tensor) -> Tensor:
        return best_values(table, buffer.next_actions).clamp(*bounds)

    values = best(action_values if bonus is None else action_values + bonus)
    targets = buffer.targets(discount * values, discount * terminal)
    if not trace or buffer.successors is None:
        return targets
    # A return replaces the fitted value alone, so each step along it keeps its bonus.
    plain = values if bonus is None else best(action_values)
    return lambda_returns(targets, plain[buffer.rows.after], buffer.successors, discount * trace)


def lambda_returns(targets: Tensor, values: Tensor, successors: Tensor, decay: float) -> Tensor:
    """G_t = r_t + γ((1 − λ)V_{t+1} + λG_{t+1}), as in Peng's Q(λ) (Peng and Williams, 1996).

    That is G_t = y_t + γλ(G_{t+1} − V_{t+1}), for the one-step `targets` y and the `decay` γλ.
    `values` holds V_{t+1}, and `successors` the row of step t + 1, or −1 where G_t = y_t.
    """
    carried = (successors >= 0).to(targets) * decay
    errors = carried * (targets[successors] - values)
    while carried.max() > _TOLERANCE:  # Each pass doubles the steps that a return spans.
        errors = errors + carried * errors[successors]
        carried, successors = carried * carried[successors], successors[successors]
    return targets + errors


def best_values(action_values: Tensor, next_actions: NextActions) -> Tensor:
    """[m, A, ...] → [m, ...]: the highest value of a legal action, or that of a given policy."""
    terms, probabilities = next_actions.terms, next_actions.probabilities
    if probabilities is not None:
        values = legal_values(action_values, next_actions._replace(legal=None)) * probabilities
        return values.sum(1) if terms is None else values.sum(1) / len(terms.sizes)
    if terms is not None and terms.smooth and next_actions.legal is None:
        values = legal_values(action_values, next_actions)
        return values[:, 0] + (terms.shares(terms.best(values)) * (values - values[:, :1])).sum(1)
    if terms is not None:
        return terms.by_entry(legal_values(action_values, next_actions)).amax(2).mean(1)
    if next_actions.legal is None and next_actions.states is not None:
        return action_values.amax(1)[next_actions.states]
    return legal_values(action_values, next_actions).amax(1)


def legal_values(action_values: Tensor, next_actions: NextActions) -> Tensor:
    """The action values, with −∞ for each illegal action."""
    values = action_values if next_actions.states is None else action_values[next_actions.states]
    if next_actions.legal is None:
        return values
    legal = next_actions.legal.view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.masked_fill(~legal, -torch.inf)
