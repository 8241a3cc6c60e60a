"""Fitted Q evaluation: value iteration with a given policy in place of the maximum."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.heads.iteration import Bonus, Estimate, best_values
from torchlmdp.heads.regression import Fit, Linear, Regressor
from torchlmdp.logs.regressions import LoggedRegressions

ROUNDING = 1e-4  # Of the values' range: the most that stopping and ridges leave of an exact fit.
_UNTRIED = 0.75  # A leverage. For indicators it is 1 before the first visit, and ½ after it.


class PolicyBackup(Bonus):
    """Backs up the policy that takes each action with `probabilities[step]`, [states, A]."""

    def __init__(self, probabilities: Sequence[Tensor]) -> None:
        self.probabilities = probabilities

    def __call__(self, regressor: Regressor, targets: Tensor, step: int) -> Estimate:
        fit = regressor.fit(targets)
        following = copy.copy(fit.regressor)
        following.next_actions = following.next_actions._replace(
            probabilities=self.probabilities[step]
        )
        return self.estimate(fit._replace(regressor=following), step)


class _ClippedBackup(PolicyBackup):
    """Clips Q rather than V, so that V is exactly the policy's mean of Q."""

    def estimate(self, fit: Fit, step: int) -> Estimate:
        estimate = super().estimate(fit, step)
        estimate.action_values = estimate.action_values.clamp(*estimate.bounds)
        return estimate


def held_out_residuals(
    regressions: LoggedRegressions, probabilities: Sequence[Tensor], training: Tensor
) -> tuple[Tensor, Tensor]:
    """[n] each, from a fit to the rows `training`: V̂ at the starts, and the Bellman residuals."""
    log, first = regressions.log, regressions.steps[0]
    values, residuals = torch.zeros(2, len(log), dtype=torch.float64)
    backup = _ClippedBackup(probabilities)
    plan = regressions.plan(regressions.regressors(training), backup, probabilities)
    for step, estimate in zip(reversed(range(len(regressions))), plan, strict=True):
        if len(rows := log.rows_at(step)):
            errors = estimate.fit.targets - estimate.fit.regressor.taken(estimate.action_values)
            residuals[rows] = errors[rows] if regressions.pooled else errors
    values[first.members] = estimate.state_values[first.start]
    return values * (log.steps == 0), residuals


class Influence(NamedTuple):
    """V̂ at the `starts`, and for each of the n rows its part in the estimate.

    `terms` are its `weights` times its Bellman residuals, and `absorbed` is the variance of the
    noise that the fit takes out of its residual. `untried` and `running` are the shares of the
    policy's episodes that take an untried action, and that outlast the steps. `guess` is Q̂'s mean
    over those actions. Targets lie between `worst` and `best`.
    """

    starts: Tensor
    terms: Tensor
    weights: Tensor
    residuals: Tensor
    absorbed: Tensor
    untried: float
    guess: float
    running: float
    worst: float
    best: float


def influence(
    regressions: LoggedRegressions,
    regressors: Sequence[Linear],
    probabilities: Sequence[Tensor],
    starts: Tensor,
    ratios: Tensor,
) -> Influence:
    """Back the values up, and then carry the policy's visits forward through the same fits.

    A row's weight is its importance ratio, from `ratios` [n], plus its influence on the fit in the
    directions that the ratios miss.
    """
    log, first, count = regressions.log, regressions.steps[0], int(starts.sum())
    discount = 1.0 if log.discount is None else log.discount
    merged = regressions.merged(regressors)
    estimates = regressions.plan(merged, PolicyBackup(probabilities), probabilities)
    # Only weights are kept, as a long horizon's values would fill the memory.
    plan = [(e.fit.regressor, e.fit.weights, e.fit.offset, e.bounds) for e in estimates][::-1]

    def fitted(step: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Q at the rows and at the untried actions, V, and where V is not held at a bound."""
        regressor, weights, offset, (low, high) = plan[step]
        action_values = regressor.values(weights) + offset
        free = best_values(action_values, regressor.next_actions)
        values = free.clamp(low, high)
        follows = (free - values).abs() <= ROUNDING * (high - low or 1)
        guesses = action_values[regressors[step].leverages > _UNTRIED]
        return regressors[step].taken(action_values), guesses, values, follows

    taken, guesses, values, free = fitted(0)
    firsts = first.start[starts[first.members]]
    direct, arriving = values[firsts], firsts.bincount(minlength=len(values)).double() / count
    terms, weights, residuals, absorbed = torch.zeros(4, len(starts), dtype=torch.float64)
    untried, guessed, weighted = 0.0, 0.0, int((log.steps * (ratios > 0)).max())
    worst, best = min(each[3][0] for each in plan), max(each[3][1] for each in plan)
    for step, (regression, regressor) in enumerate(zip(regressions.steps, regressors, strict=True)):
        rows = slice(None) if regressions.pooled else regression.members
        unknown = regressor.leverages > _UNTRIED
        visits = arriving.new_zeros(regressor.shape)
        visits.index_add_(0, regressor.next_actions.states, arriving[:, None] * probabilities[step])  # type: ignore[arg-type]
        untried += abs(float(visits[unknown].sum()))
        guessed += float(visits[unknown] @ guesses)
        if step <= weighted:
            known = ratios[rows] * (log.steps[rows] == step) * (discount**step / count)
            visits -= regressor.totals(known)
            shares = regressor.influence(visits) + known * regressor.rows.counts
        else:
            shares = regressor.influence(visits)
        errors, last = -taken, step + 1 == len(plan)
        if not last and plan[step + 1][1] is not plan[step][1]:
            taken, guesses, values, free = fitted(step + 1)
        targets = regressor.targets(None if last else discount * values)
        low, high = map(float, targets.aminmax())
        errors, worst, best = errors + targets, min(worst, low), max(best, high)
        terms[rows] += shares * errors
        weights[rows] += shares
        if step == 0 or not regressions.pooled:
            fit = regressor.fit(regressor.fit(errors).residuals)  # Less what the ridge left.
            residuals[rows] = fit.residuals
            absorbed[rows] = regressor.taken(regressor.leverages) * regressor.noise(fit) ** 2
        if last:
            running = float(shares @ (~log.terminated[rows]).double())
            break
        arriving = (regressor.rows.after + 1).bincount(shares, len(values) + 1)[1:]
        arriving, running = arriving * free * discount, 0.0
        mass = float(arriving.abs().sum())
        if regressions.pooled and not 10 * ROUNDING < mass < 1 / ROUNDING:
            break
    guess = guessed / (untried or 1)
    return Influence(
        direct, terms, weights, residuals, absorbed, untried, guess, running, worst, best
    )
