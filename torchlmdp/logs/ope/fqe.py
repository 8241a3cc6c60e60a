"""Fitted Q evaluation: value iteration with a given policy in place of the maximum."""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.heads.iteration import Bonus, Estimate, best_values
from torchlmdp.heads.regression import Linear
from torchlmdp.logs.ope.target_policy import Target
from torchlmdp.logs.regressions import LoggedRegressions

ROUNDING = 1e-4  # Of the values' range: the most that stopping and ridges leave of an exact fit.
_SETTLED = 1e-6  # A change in targets, as a share of their range, that is not worth another fit.
_UNTRIED = 0.75  # A leverage. For indicators it is 1 before the first visit, and ½ after it.


class PolicyBackup(Bonus):
    """Backs up a `target` policy.

    Once a pooled regression's targets have settled, it repeats its last estimate.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self._last: tuple[Linear, Tensor, Estimate] | None = None

    def __call__(self, regressor: Linear, targets: Tensor, step: int) -> Estimate:
        rule = self.target.probabilities[step]
        if self._last and self._last[0] is regressor and self._last[1] is rule:
            change = (targets - self._last[2].targets).abs().max()
            if change <= _SETTLED * (targets.max() - targets.min()):
                return self._last[2]
        fit = regressor.fit(targets)
        following = copy.copy(fit.regressor)
        following.next_actions = following.next_actions._replace(probabilities=rule)
        self._last = regressor, rule, self.estimate(fit._replace(regressor=following), step)
        return self._last[2]


class Step(NamedTuple):
    """One step's Q̂ [cells, A] and V̂ [states], and its rows' `targets` and Bellman `residuals`."""

    action_values: Tensor
    values: Tensor
    targets: Tensor
    residuals: Tensor


def evaluated(
    regressions: LoggedRegressions, regressors: Sequence[Linear], target: Target
) -> Iterator[Step]:
    """Back the policy's values up through `regressors`, and then give each step's, from the first.

    Where V̂ is held within the targets' range, Q̂ moves with it, so that V̂ stays its mean.
    """
    discount = 1.0 if regressions.log.discount is None else regressions.log.discount
    estimates = regressions.plan(regressions.merged(regressors), PolicyBackup(target))
    # Only weights are kept, as a long horizon's values would fill the memory.
    plan = [(e.fit.regressor, e.fit.weights, e.fit.offset, e.bounds) for e in estimates][::-1]

    def fitted() -> Iterator[tuple[Tensor, Tensor, Tensor] | None]:
        for step, (following, weights, offset, bounds) in enumerate(plan):
            if step == 0 or weights is not plan[step - 1][1]:
                action_values = following.values(weights) + offset
                free = best_values(action_values, following.next_actions)
                moved = (free.clamp(*bounds) - free)[regressions.steps[step].start]
                taken = regressors[step].taken(action_values) + moved
            yield action_values, free.clamp(*bounds), taken
        yield None

    for regressor, (now, later) in zip(regressors, pairwise(fitted()), strict=True):
        assert now is not None
        targets = regressor.targets(None if later is None else discount * later[1])
        yield Step(now[0], now[1], targets, targets - now[2])


def held_out_residuals(regressions: LoggedRegressions, target: Target, training: Tensor) -> Tensor:
    """[2, n], from a fit to the rows `training`: V̂ at the starts, and each row's own residual."""
    log, found = regressions.log, torch.zeros(2, len(regressions.log), dtype=torch.float64)
    steps = evaluated(regressions, regressions.regressors(training), target)
    for step, regression, each in zip(range(log.longest), regressions.steps, steps, strict=False):
        rows = log.rows_at(step)
        places = rows if regressions.pooled else slice(None)
        found[0, rows] = each.values[regression.start[places]] * (step == 0)
        found[1, rows] = each.residuals[places]
    return found


class Influence:
    """Each row's part in the estimate, from carrying the policy's visits forward through the fits.

    A row's weight is its importance ratio, from `ratios` [n], plus its influence on the fit in the
    directions that the ratios miss. `terms` are the `weights` times the Bellman residuals, and
    `absorbed` is the variance of the noise that the fit takes out of a row's `residuals`. `direct`
    is V̂ at the `starts`. `untried` and `running` are the shares of the policy's episodes that take
    an untried action, and that outlast the steps. `guess` is Q̂'s mean over those actions. Targets
    lie between `worst` and `best`.
    """

    def __init__(
        self,
        regressions: LoggedRegressions,
        regressors: Sequence[Linear],
        target: Target,
        starts: Tensor,
        ratios: Tensor,
    ) -> None:
        log, first = regressions.log, regressions.steps[0]
        discount, firsts = (
            1.0 if log.discount is None else log.discount,
            first.start[starts[first.members]],
        )
        arriving = firsts.bincount(minlength=len(first.states)).double() / len(firsts)
        self.terms, self.weights, self.residuals, self.absorbed = ratios.new_zeros(4, len(log))
        self.untried, self.running, self.worst, self.best = 0.0, 0.0, torch.inf, -torch.inf
        guessed, weighted = 0.0, int((log.steps * (ratios > 0)).max())
        for step, each in enumerate(evaluated(regressions, regressors, target)):
            regressor = regressors[step]
            rows = slice(None) if regressions.pooled else regressions.steps[step].members
            cells, unknown = regressor.next_actions.states, regressor.leverages > _UNTRIED
            visits = arriving.new_zeros(regressor.shape)
            visits.index_add_(0, cells, arriving[:, None] * target.probabilities[step])  # type: ignore[arg-type]
            self.untried += abs(float(visits[unknown].sum()))
            guessed += float(visits[unknown] @ each.action_values[unknown])
            if step <= weighted:
                known = ratios[rows] * (log.steps[rows] == step) * (discount**step / len(firsts))
                shares = regressor.influence(visits - regressor.totals(known))
                shares += known * regressor.rows.counts
            else:
                shares = regressor.influence(visits)
            low, high = map(float, each.targets.aminmax())
            self.worst, self.best = min(self.worst, low), max(self.best, high)
            self.terms[rows] += shares * each.residuals
            self.weights[rows] += shares
            if step == 0:
                self.direct = each.values[firsts]
            if step == 0 or not regressions.pooled:
                fit = regressor.fit(regressor.fit(each.residuals).residuals)  # Less the ridge's.
                self.residuals[rows] = fit.residuals
                self.absorbed[rows] = (
                    regressor.taken(regressor.leverages) * regressor.noise(fit) ** 2
                )
            if step + 1 == len(regressors):
                self.running = float(shares @ (~log.terminated[rows]).double())
                break
            following = len(regressions.steps[step + 1].states)
            arriving = discount * (regressor.rows.after + 1).bincount(shares, following + 1)[1:]
            if regressions.pooled and not 10 * ROUNDING < arriving.abs().sum() < 1 / ROUNDING:
                break
        self.guess = guessed / (self.untried or 1)
