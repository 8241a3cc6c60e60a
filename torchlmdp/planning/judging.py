"""A policy's value from a log: fitted Q evaluation, made doubly robust, with an interval."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.planning.bonuses import Bonus, Estimate
from torchlmdp.planning.logs import Log, Stage, compacted
from torchlmdp.planning.loops import best_values, state_values
from torchlmdp.planning.regressors import Linear, Regressor
from torchlmdp.planning.residuals import predictable

_UNTRIED = 0.75  # A leverage. For indicators it is 1 before the first visit, and ½ after it.
_FEWEST_EPISODES = 30  # Below this, a mean is too far from normal for its interval.
_ROUNDING = 1e-4  # Of the values' range: the most that stopping and ridges leave of an exact fit.
_NOTABLE = 0.05  # A share of the policy's episodes.
_MEMORISED = 0.5  # An excess in the mean ratio that rough estimates of propensities seldom give.


@dataclass(frozen=True)
class ValueEstimate:
    """A policy's expected return, `value`, with a 95% interval from `low` to `high`.

    `logged` is the mean return of the log itself. `warnings` are reasons to distrust the interval.
    """

    value: float
    low: float
    high: float
    logged: float
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        figures = (
            f"{self.value:.4g} (95% interval {self.low:.4g} to {self.high:.4g}), "
            f"beside the log's {self.logged:.4g}"
        )
        return "\n".join([figures, *self.warnings])


class PolicyBackup(Bonus):
    """Backs up the policy that takes each action with `probabilities[step]`, [views, A, ...]."""

    def __init__(self, probabilities: Sequence[Tensor]) -> None:
        self._probabilities = probabilities

    def __call__(self, regressor: Regressor, targets: Tensor, step: int) -> Estimate:
        fit = regressor.fit(targets)
        following = copy.copy(fit.regressor)
        following.options = following.options._replace(probabilities=self._probabilities[step])
        return self.estimate(fit._replace(regressor=following), step)


def on_rows(stages: Sequence[Stage], rows: Tensor | None) -> list[Linear]:
    """Each step's regressor on the log's `rows` [n], or on all."""
    made = {stage: stage.regressor if rows is None else stage.on(rows) for stage in set(stages)}
    return [made[stage] for stage in stages]


def logged_return(log: Log) -> float:
    weights = 1 if log.discount is None else log.discount ** log.steps.double()
    return float((log.rewards * weights).sum() / (log.steps == 0).sum())


def quick_values(stages: Sequence[Stage], probabilities: Sequence[Tensor], rows: Tensor) -> Tensor:
    """[K]: fitted Q evaluation of K policies on `rows`, less a little for what was never tried."""
    log, first = stages[0].log, stages[0]
    regressors = on_rows(stages, rows)
    ends = probabilities[-1].new_zeros(len(stages[-1].views), probabilities[-1].shape[-1])
    (last,) = deque(
        log.plan(compacted(regressors), _Doubting(probabilities), ends, probabilities), 1
    )
    return state_values(last)[first.start[(rows & (log.steps == 0))[first.own]]].mean(0)


class _Doubting(PolicyBackup):
    def estimate(self, fit: Any, step: int) -> Estimate:
        estimate = super().estimate(fit, step)
        untried = (fit.regressor.leverages > _UNTRIED)[..., None]
        values, worst = estimate.action_values, estimate.bounds[0]
        # An untried action is taken to be a little worse than the average one.
        doubted = (3 * values.minimum(fit.offset) + worst) / 4
        return estimate._replace(action_values=doubted.where(untried, values))


def judge(
    stages: Sequence[Stage], probabilities: Sequence[Tensor], rows: Tensor | None = None
) -> ValueEstimate:
    """The value of the policy with `probabilities[step]`, from all episodes or those of `rows` [n].

    It is V̂ at the starts plus a weighted sum of Bellman residuals. A row's weight is the product of
    its episode's probability ratios, for as long as those leave enough episodes, plus the row's
    influence on the fit in the directions that the ratios miss. So it is right if the features
    are, and also if the ratios are right and last to the end.
    """
    log, regressors = stages[0].log, on_rows(stages, rows)
    rows = torch.ones_like(log.terminated) if rows is None else rows
    starts, wanted = rows & (log.steps == 0), _wanted(stages, probabilities)
    single = wanted / (_estimated(stages) if log.propensities is None else log.propensities)
    ratios, whole = _ratios(log, single, rows)
    trace = _trace(stages, regressors, probabilities, starts, ratios)

    least, most = _feasible(log, len(stages))
    direct, correction = float(trace.direct.mean()), float(trace.terms.sum())
    deviations = trace.terms.clone()
    deviations[starts] += (trace.direct - direct - correction) / len(trace.direct)
    # A fit absorbs the noise of a pair that was seen once or twice, so that is added back.
    squares = log.by_episode(deviations).square()
    squares += 2 * log.by_episode(trace.weights.square() * trace.noise)
    width, value = _quantile(squares) * float(squares.sum().sqrt()), direct + correction
    if not width < trace.best - trace.worst:  # The weights have blown up, and tell nothing.
        value = direct
    value = min(max(value, least), most)
    worst, best, untried = min(trace.worst, value), max(trace.best, value), min(trace.untried, 1)
    width += _ROUNDING * max(best - worst, 1e-6 * abs(value))
    if log.discount is not None and stages[0] is stages[-1]:
        width += abs(trace.running) * log.discount * max(-least, most)
    low = max(value - width - untried * (value - worst), least)
    high = min(value + width + untried * (best - value), most)

    warnings = _overlap_warnings(log, rows, single, trace.weights, untried)
    if not (whole and log.propensities is not None):
        used = torch.zeros_like(rows)
        for stage, regressor in dict(zip(stages, regressors, strict=True)).items():
            used[stage.own] = regressor.rows.counts > 0.5
        if predictable(stages, trace.residuals, used, wanted, single, best - worst):
            warnings.append(
                "The features fail a held-out Bellman test: their errors can be predicted in "
                "other episodes. The estimate may be biased by more than its interval shows. Use "
                "richer features."
            )
    pooled = stages[0] is stages[-1]
    finished = len(stages) == log.limit if log.discount is None else pooled
    if not finished and trace.running > _NOTABLE:
        warnings.append(
            f"The estimate stops after {len(stages)} steps, when {min(trace.running, 1):.0%} of "
            "the policy's episodes would go on. "
            + (
                "The log shows no time limit: give LoggedData a horizon, or set discount."
                if pooled
                else "The steps seem to differ, and the log has no later ones."
            )
        )
    return ValueEstimate(value, low, high, logged_return(log), warnings)


class _Trace(NamedTuple):
    """V̂ at the starts, and for each of the n rows its part in the estimate.

    `terms` are its `weights` times its Bellman residuals, whose variance is `noise` times what the
    fit absorbs. `untried` and `running` are the shares of the policy's episodes that take an
    untried action, and that outlast the steps. Targets lie between `worst` and `best`.
    """

    direct: Tensor
    terms: Tensor
    weights: Tensor
    residuals: Tensor
    noise: Tensor
    untried: float
    running: float
    worst: float
    best: float


def _trace(
    stages: Sequence[Stage],
    regressors: Sequence[Linear],
    probabilities: Sequence[Tensor],
    starts: Tensor,
    ratios: Tensor,
) -> _Trace:
    """Back the values up, and then carry the policy's visits forward through the same fits."""
    log, count = stages[0].log, int(starts.sum())
    discount = 1.0 if log.discount is None else log.discount
    estimates = log.plan(compacted(regressors), PolicyBackup(probabilities), None, probabilities)
    # Only weights are kept, as a long horizon's values would fill the memory.
    plan = [(e.fit.regressor, e.fit.weights, e.fit.offset, e.bounds) for e in estimates][::-1]

    def fitted(step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Q, V, and where V follows the fit, as it does unless it is held at a bound."""
        regressor, weights, offset, (low, high) = plan[step]
        action_values = regressor.values(weights) + offset
        free = best_values(action_values, regressor.options)
        values = free.clamp(low, high)
        return action_values, values, (free - values).abs() <= _ROUNDING * (high - low or 1)

    action_values, values, free = fitted(0)
    firsts = stages[0].start[starts[stages[0].own]]
    direct, arriving = values[firsts], firsts.bincount(minlength=len(values)).double() / count
    terms, weights, residuals, noise = torch.zeros(4, len(starts), dtype=torch.float64)
    untried, weighted = 0.0, int((log.steps * (ratios > 0)).max())
    for step, (stage, regressor) in enumerate(zip(stages, regressors, strict=True)):
        own = stage.own if len(stage.own) < len(starts) else slice(None)
        visits = torch.zeros_like(action_values)
        visits.index_add_(0, regressor.options.states, arriving[:, None] * probabilities[step])  # type: ignore[arg-type]
        untried += abs(float(visits[regressor.leverages > _UNTRIED].sum()))
        if step <= weighted:
            known = ratios[own] * (log.steps[own] == step) * (discount**step / count)
            shares = regressor.influence(visits - regressor.totals(known))
            shares += known * regressor.rows.counts
        else:
            shares = regressor.influence(visits)
        errors, last = -regressor.taken(action_values), step + 1 == len(plan)
        if not last and plan[step + 1][1] is not plan[step][1]:
            action_values, values, free = fitted(step + 1)
        errors += regressor.targets(None if last else discount * values)
        terms[own] += shares * errors
        weights[own] += shares
        if step == 0 or stage is not stages[0]:
            fit = regressor.fit(regressor.fit(errors).residuals)  # Less what the ridge left.
            residuals[own] = fit.residuals
            noise[own] = regressor.taken(regressor.leverages) * regressor.noise(fit) ** 2
        log.progress.update()
        if last:
            running = float(shares @ (~log.terminated[own]).double())
            break
        arriving = (regressor.rows.after + 1).bincount(shares, len(values) + 1)[1:]
        arriving, running = arriving * free * discount, 0.0
        mass = float(arriving.abs().sum())
        if stages[0] is stages[-1] and not 10 * _ROUNDING < mass < 1 / _ROUNDING:
            break
    worst, best = min(each[3][0] for each in plan), max(each[3][1] for each in plan)
    return _Trace(direct, terms, weights, residuals, noise, untried, running, worst, best)


def _feasible(log: Log, steps: int) -> tuple[float, float]:
    """The lowest and the highest return that the logged rewards allow."""
    reach = steps if log.discount is None else 1 / (1 - log.discount)
    # Rewards that take many values may go as far again beyond those that were seen.
    slack = float(log.rewards.max() - log.rewards.min()) * (len(log.rewards.unique()) > 2)
    least, most = log.possible_returns(reach)
    return least - reach * slack, most + reach * slack


def _quantile(squares: Tensor) -> float:
    """Student's, with as many degrees of freedom as episodes carry the variance."""
    from scipy.special import stdtrit

    freedom = float(squares.sum().square() / squares.square().sum())
    return float(stdtrit(max(freedom, 1), 0.975)) if squares.any() else 0.0


def _wanted(stages: Sequence[Stage], probabilities: Sequence[Tensor]) -> Tensor:
    """[n]: the probability that the policy gives each logged action, at its step."""
    log = stages[0].log
    wanted = torch.zeros_like(log.rewards)
    steps = log.steps.clamp(max=len(stages) - 1)
    for step, rows in enumerate(steps.argsort(stable=True).split(steps.bincount().tolist())):
        places = torch.searchsorted(stages[step].views, log.before[rows])
        wanted[rows] = probabilities[step][places, log.actions[rows]]
    return wanted


def _estimated(stages: Sequence[Stage]) -> Tensor:
    """[n]: the propensities, by counting where observations recur, and otherwise by regression."""
    log, actions = stages[0].log, stages[0].log.spec.num_actions
    probabilities = torch.ones_like(log.rewards)
    for stage in set(stages):
        index = stage.start
        if stage.tabular and len(stage.views) * 10 > len(index):
            index = stage.regressor.rows.pairs // actions
        if stage.tabular or len(stage.views) * 10 <= len(index):
            pairs = index * actions + stage.actions
            probabilities[stage.own] = pairs.bincount()[pairs].double() / index.bincount()[index]
            continue
        regressor: Any = stage.regressor
        inputs = regressor.states.flatten(1)[regressor.rows.pairs // actions].double()
        taken = torch.nn.functional.one_hot(stage.actions, actions).double()
        guesses = with_intercept(inputs) @ least_squares(inputs, taken)[0]
        guesses = guesses.clamp(min=len(inputs) ** -0.5 / actions)
        if stage.options.legal is not None:
            guesses = guesses * (stage.options.legal[index] | taken.bool())
        probabilities[stage.own] = (guesses * taken).sum(1) / guesses.sum(1)
    return probabilities


def _ratios(log: Log, single: Tensor, rows: Tensor) -> tuple[Tensor, bool]:
    """[n]: the product of the `single` ratios so far, and 0 from the step at which it is too wild.

    Also returns whether they last to the end of the policy's episodes.
    """
    count, products = int((rows & (log.steps == 0)).sum()), torch.zeros_like(single)
    if count < len(log.episodes[rows].unique_consecutive()):  # Some episodes lack their start.
        return products, False
    latest = log.by_episode((rows & (log.steps == 0)).double())
    for own in log.steps.argsort(stable=True).split(log.steps.bincount().tolist()):
        latest[log.episodes[own]] *= single[own]
        # The bar rises more slowly than the episodes, so that more steps pass as a log grows.
        if latest.sum().square() <= max(2 * count**0.5, _FEWEST_EPISODES) * latest.square().sum():
            return products, False
        products[own] = latest[log.episodes[own]]
    finished = log.by_episode(
        (log.terminated | (log.steps + 1 == (log.limit or 0) * (log.discount is None))).double()
    )
    return products, abs(
        float(latest @ finished.clamp(max=1)) / count - 1
    ) < 2 * _NOTABLE + 2 * float(latest.norm()) / count


def _overlap_warnings(
    log: Log, rows: Tensor, single: Tensor, weights: Tensor, untried: float
) -> list[str]:
    warnings = []
    # The ratios average 1, less the share of the policy's actions that the log's never takes.
    excess = log.by_episode((single - 1) * rows)
    mean, error = float(excess.sum() / rows.sum()), float(excess.norm() / rows.sum())
    missed = max(untried, -mean if -mean > 2 * _NOTABLE + 3 * error else 0)
    if missed > _NOTABLE:
        warnings.append(
            f"Poor overlap: in about {missed:.0%} of its episodes or more, the policy takes an "
            "action that the log has not tried in such a state, and whose value is a guess."
        )
    if log.propensities is not None and mean > 2 * _NOTABLE + 3 * error:
        warnings.append(
            "The propensities are too small for how often their actions were taken. Each must be "
            "the probability of the logged action."
        )
    elif rows.all() and mean > _MEMORISED + 3 * error:
        warnings.append(
            "The policy repeats the logged actions more often than the features can explain. If "
            "it was fitted to these episodes, the estimate is that of the log. Use other episodes."
        )
    shares = log.by_episode(weights.abs())
    effective = float(shares.sum().square() / shares.square().sum())
    if not effective >= _FEWEST_EPISODES:
        warnings.append(
            f"Poor overlap, or too few episodes: the estimate rests on about {effective:.0f} of "
            f"them, and its interval needs {_FEWEST_EPISODES}."
        )
    return warnings
