"""A policy's value from a log, with a 95% interval that either holds or is not given."""

import math
from dataclasses import dataclass, field, replace

import scipy
import torch
from torch import Tensor

from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.ope.diagnostics import NOTABLE, mean_ratio, model_warnings
from torchlmdp.logs.ope.fqe import ROUNDING, Influence, held_out_residuals
from torchlmdp.logs.ope.importance import Ratios
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.selection.sequential import SHORT_HORIZON

_ALWAYS_WEIGHTED = 5  # Steps. Up to this, logged propensities are used however wild their ratios.
_FEWEST_WEIGHTED = 10  # Episodes that the policy could have played, where actions have terms.
_Z = 1.96
_UNSEEN = 1.6  # Outcomes. Where so many are expected, none shows in one log of five.


@dataclass(frozen=True)
class ValueEstimate:
    """A policy's expected return, `value`, with a 95% interval from `low` to `high`.

    Where the log supports no interval, those two are NaN and `warnings` say why. `logged` is the
    log's own mean return. `ips`, `snips` and `direct` are the estimates of importance sampling, of
    its self-normalised form, and of fitted Q evaluation alone.
    """

    value: float
    low: float
    high: float
    logged: float
    warnings: list[str] = field(default_factory=list)
    ips: float = math.nan
    snips: float = math.nan
    direct: float = math.nan

    def __str__(self) -> str:
        interval = f"95% interval {self.low:.4g} to {self.high:.4g}"
        lines = [
            f"{self.value:.4g} ({'no interval' if math.isnan(self.low) else interval}), "
            f"beside the log's {self.logged:.4g}",
            f"IPS {self.ips:.4g}, self-normalised IPS {self.snips:.4g}, direct {self.direct:.4g}",
        ]
        return "\n".join([*lines, *self.warnings])


def supported(estimate: ValueEstimate) -> ValueEstimate:
    """The estimate, without its interval if it has a warning."""
    return replace(estimate, low=math.nan, high=math.nan) if estimate.warnings else estimate


def doubly_robust(regressions: LoggedRegressions, ratios: Ratios) -> ValueEstimate:
    """The value of the `ratios`' target policy, from their episodes.

    It is V̂ at the starts plus a weighted sum of Bellman residuals. Where logged propensities can
    weight whole episodes, that is the textbook estimate, which assumes nothing of the features.
    Otherwise it rests on them. Its interval then holds only if it has no `warnings`.
    """
    log, judged = regressions.log, ratios.rows
    mean, error = _mean_and_error(ratios.final[log.episodes[judged & (log.steps == 0)]])
    lasts = ratios.lasting == log.longest and abs(mean - 1) < 2 * NOTABLE + 2 * error
    cut = log.unfinished()[judged].sum() / (judged & (log.steps == 0)).sum()
    weighable = log.propensities is not None and bool(cut <= NOTABLE)
    if log.spec.terms is not None:  # An untried combination may well beat every logged outcome.
        weighable &= bool(ratios.final.count_nonzero() >= _FEWEST_WEIGHTED * judged.double().mean())
    if weighable and (lasts or log.longest <= _ALWAYS_WEIGHTED):
        estimate = _textbook(regressions, ratios)
    else:
        fallback = _model_based if log.spec.terms is None else _direct
        estimate = fallback(regressions, ratios)
        if estimate.warnings and weighable and mean > 0 and log.longest <= SHORT_HORIZON:
            estimate = _textbook(regressions, ratios)
    worst, best = _extreme_returns(log)
    if worst == best:
        estimate.warnings.append(
            "Every episode earned the same, so the log cannot tell how much a rare one may differ."
        )
    least, most = _feasible(log, len(regressions))
    value, low, high = (
        min(max(x, least), most) for x in (estimate.value, estimate.low, estimate.high)
    )
    return replace(estimate, value=value, low=low, high=high, ips=ratios.ips, snips=ratios.snips)


def _textbook(regressions: LoggedRegressions, ratios: Ratios) -> ValueEstimate:
    """Each episode is weighted to its end, and corrected by a Q̂ that was fitted without it."""
    log, rows = regressions.log, ratios.rows
    one, *other = (
        held_out_residuals(regressions, ratios.target, ~fold) * fold
        for fold in ((log.half(), ~log.half()) if rows.all() else (rows,))
    )
    (starts, residuals), judged = sum(other, one), log.episodes[rows & (log.steps == 0)]

    def weighted(amounts: Tensor) -> Tensor:
        return log.by_episode(log.discounted(amounts) * ratios.products)[judged]

    direct, final, ips = log.by_episode(starts)[judged], ratios.final[judged], weighted(log.rewards)
    mean, error = _mean_and_error(final)
    uncovered = 1 - mean > 3 * error  # The policy does things that the log's never does.
    cut = float((log.unfinished() * ratios.products).sum()) / len(judged)
    cut = min(cut + ratios.target.uncovered, 1)  # The share of episodes that may earn anything.
    # The model's part averages 0, so any multiple of it is unbiased. Take the least variable.
    control = direct + weighted(residuals) - ips
    centred = control - control.mean()
    # That is not so of a smoothed policy, whose model also carries it back to the policy itself.
    smoothed = ratios.target.densities is not None
    whole = cut or uncovered or smoothed or not centred.any()
    share = 1.0 if whole else float(-(centred @ ips) / (centred @ centred))
    share = min(max(share, 0), 1)
    returns = ips + share * control
    value = float(returns.mean())
    deviations = (returns - value) / len(judged)

    # A heavy row whose residual happens to be small must not hide the noise that the others show.
    errors = torch.lerp(log.rewards, residuals, share)[ratios.products > 0].abs()
    noise = (
        float(errors.kthvalue(math.ceil(0.9 * len(errors))).values) / 1.645 if len(errors) else 0
    )
    variance = max(
        float(deviations.square().sum()), (noise * float(final.norm()) / len(judged)) ** 2
    )
    # Ratios average 1. What they fall short by belongs to rows too unlikely to have shown, as when
    # the log's policy learned to avoid an action. Those count as the heaviest that could have.
    shortfall = max(1 - mean + error, 0)
    heaviest = max(ratios.heaviest, float(final.max())) / len(judged)
    variance += noise**2 * shortfall * min(heaviest, shortfall)
    skew = float(deviations.pow(3).sum()) / variance if variance else 0.0
    # A window holds few episodes, however large the log is.
    margin = (_quantile(deviations.square()) if smoothed else _Z) * math.sqrt(variance)
    below, above = (_wilson(margin, max(jump, 0)) for jump in (-skew, skew))
    # Outcomes too rare to have shown in the weighted episodes: the rule of three, more or less.
    rare = _Z**2 / (int(final.count_nonzero()) + _Z**2)
    worst, best = _extreme_returns(log)
    down, up = max(value - worst, 0), max(best - value, 0)
    earned = log.by_episode(log.discounted(log.rewards))[judged]
    below = max(below, down * max(rare, _unseen_share(final, earned < value)))
    above = max(above, up * max(rare, _unseen_share(final, earned > value)))
    if uncovered:  # What the log cannot show may have any return. Weighting bounds the rest.
        below = max(below, down - _least_mean(final * (earned - worst)))
        above = max(above, up - _least_mean(final * (best - earned)))
    low, high = value - below - cut * down, value + above + cut * up
    if not rows.all():  # The other rows may have chosen the policy, so their Q̂ flatters it.
        direct = log.by_episode(held_out_residuals(regressions, ratios.target, rows)[0])[judged]
    return ValueEstimate(value, low, high, log.mean_return(), direct=float(direct.mean()))


def _unseen_share(ratios: Tensor, shown: Tensor) -> float:
    """The share of the policy's episodes that may have an outcome which only light ones have shown.

    A log's policy seldom plays what it thinks poor, so a few episodes with large `ratios` stand for
    much of the value. If a rare outcome missed them all, no sample variance shows what it adds. So
    bound its rate among the k episodes heavier than any `shown`: a rate p leaves no trace with
    probability (1 − p)ᵏ. A ratio is fixed before its outcome, so that holds if the log's policy
    adapts. Episodes count by the roots of their ratios, which evens out their variances.
    """
    heavy = ratios > (ratios * shown).max()
    if not heavy.any():
        return 0.0
    # Ratios average 1, so one that is a notable part of their sum has shown only by chance.
    share = min(float((ratios * heavy).mean()), max(1 - float((ratios * ~heavy).mean()), 0))
    roots = ratios[heavy].clamp(max=NOTABLE * len(ratios)).sqrt()
    return share * (1 - math.exp(-_UNSEEN * float(roots.square().sum() / roots.sum().square())))


def _model_based(regressions: LoggedRegressions, ratios: Ratios) -> ValueEstimate:
    """The ratios weight the residuals for as long as they last, and the fit does from there on."""
    log, rows = regressions.log, ratios.rows
    starts = rows & (log.steps == 0)
    complete = int(starts.sum()) == len(log.episodes[rows].unique_consecutive())
    products = ratios.products.where(log.steps < ratios.lasting * complete, 0)
    found = Influence(regressions, regressions.regressors(rows), ratios.target, starts, products)

    direct, correction = float(found.direct.mean()), float(found.terms.sum())
    deviations = found.terms.clone()
    deviations[starts] += (found.direct - direct - correction) / len(found.direct)
    # A fit absorbs the noise of a pair that was seen once or twice, so that is added back.
    squares = log.by_episode(deviations).square()
    squares += 2 * log.by_episode(found.weights.square() * found.absorbed)
    width, value = _quantile(squares) * float(squares.sum().sqrt()), direct + correction
    if not width < found.best - found.worst:  # The weights have blown up, and tell nothing.
        value = direct
    least, most = _feasible(log, len(regressions))
    value = min(max(value, least), most)
    worst, best = min(found.worst, value), max(found.best, value)
    width += ROUNDING * max(best - worst, 1e-6 * abs(value))
    if log.discount is not None and regressions.pooled:
        width += abs(found.running) * log.discount * max(-least, most)
    mean, error = mean_ratio(log, ratios.single, rows)
    untried = min(max(found.untried, (1 - mean) * (1 - mean > 2 * NOTABLE + 3 * error)), 1)
    guess = min(max(found.guess, worst), best) if found.untried else value
    # A rare reward may have missed the few rows that carry most of the weight.
    weight = float(found.weights.square().sum() / found.weights.abs().sum().clamp(min=1e-300))
    down, up = (weight * abs(float(x)) for x in (log.rewards - log.rewards.mean()).aminmax())
    low = value - _wilson(width, down) - untried * (max(value, guess) - worst)
    high = value + _wilson(width, up) + untried * (best - min(value, guess))
    warnings = model_warnings(regressions, found, ratios)
    return ValueEstimate(value, low, high, log.mean_return(), warnings, direct=direct)


def _direct(regressions: LoggedRegressions, ratios: Ratios) -> ValueEstimate:
    """Fitted Q evaluation alone, for actions with terms. No test would show all of its bias."""
    log, rows = regressions.log, ratios.rows
    starts = held_out_residuals(regressions, ratios.target, rows)[0]
    value = float(starts[rows & (log.steps == 0)].mean())
    reason = "An interval needs propensities, and enough logged actions close to the policy's."
    if log.rounded:
        reason = "The logged actions lie between the levels, and were rounded to them."
    elif ratios.target.uncovered > NOTABLE:
        reason = (
            f"{ratios.target.uncovered:.0%} of the policy's actions lie outside the logged range, "
            "or between the few values that the log has."
        )
    reason = f"This is fitted Q evaluation alone, which may be far off. {reason}"
    return ValueEstimate(value, math.nan, math.nan, log.mean_return(), [reason], direct=value)


def _wilson(margin: float, jump: float) -> float:
    """A normal `margin`, for a sum whose variance grows as outcomes of size `jump` are added."""
    shift = _Z**2 * jump / 2
    return shift + math.hypot(margin, shift)


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    return float(values.mean()), float(values.std(correction=0)) / len(values) ** 0.5


def _least_mean(values: Tensor) -> float:
    """The lower end of an interval for the mean of `values`, which are never negative."""
    mean, error = _mean_and_error(values)
    return max(mean - _Z * error, 0)


def _extreme_returns(log: EpisodeLog) -> tuple[float, float]:
    """The returns of an episode that meets each step's worst logged reward, and its best."""
    counts, rewards = log.steps.bincount(), log.discounted(log.rewards)
    low, high = (
        rewards.new_zeros(len(counts)).scatter_reduce(
            0, log.steps, rewards, how, include_self=False
        )
        for how in ("amin", "amax")
    )
    ended = counts < counts[0]  # An episode that has ended earns 0.
    low, high = low.where(~ended, low.clamp(max=0)), high.where(~ended, high.clamp(min=0))
    return float(low.sum()), float(high.sum())


def _feasible(log: EpisodeLog, steps: int) -> tuple[float, float]:
    """The lowest and the highest return that the logged rewards allow."""
    horizon = steps if log.discount is None else 1 / (1 - log.discount)
    # Rewards that take many values may go as far again beyond those that were seen.
    slack = float(log.rewards.max() - log.rewards.min()) * (len(log.rewards.unique()) > 2)
    least, most = log.possible_returns(horizon)
    return least - horizon * slack, most + horizon * slack


def _quantile(squares: Tensor) -> float:
    """Student's, with as many degrees of freedom as episodes carry the variance."""
    freedom = float(squares.sum().square() / squares.square().sum())
    return float(scipy.special.stdtrit(max(freedom, 1), 0.975)) if squares.any() else 0.0
