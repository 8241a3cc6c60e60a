"""Importance ratios: how much likelier the policy makes a logged episode than the log's own did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchlmdp.heads.ridge import least_squares
from torchlmdp.logs.columns import require_tables
from torchlmdp.logs.episode_log import ROWS_PER_STATE, EpisodeLog
from torchlmdp.logs.regressions import LoggedRegressions, StepRegression
from torchlmdp.matrices.columns import with_intercept

FEWEST_EPISODES = 30  # Below this, a mean is too far from normal for its interval.
_MOST_INPUTS = 1024  # Of the regression that estimates propensities.


class Ratios(NamedTuple):
    """[n] each: the policy's `probabilities` of the logged actions, and those over the log's.

    `products` are the `single` ratios multiplied along each episode, and `final` [episodes] the
    last of them. They leave enough effective episodes before the step `lasting`. `heaviest` is the
    ratio that the smallest propensity could give. `ips` and `snips` are the per-decision importance
    sampling estimates, plain and self-normalised.
    """

    probabilities: Tensor
    single: Tensor
    products: Tensor
    final: Tensor
    lasting: int
    heaviest: float
    ips: float
    snips: float


def importance_ratios(
    regressions: LoggedRegressions,
    probabilities: Sequence[Tensor],
    propensities: Tensor,
    rows: Tensor,
) -> Ratios:
    """The ratios in the episodes of `rows` [n]. An episode that lacks its start has none."""
    log = regressions.log
    latest = log.by_episode((rows & (log.steps == 0)).double())
    count, lasting = float(latest.sum()), log.longest
    # The bar rises more slowly than the episodes, so that more steps pass as a log grows.
    enough = max(2 * count**0.5, FEWEST_EPISODES)
    chosen, products = torch.zeros(2, len(rows), dtype=torch.float64)
    rewards, ips, snips = log.discounted(log.rewards), 0.0, 0.0
    for step in range(log.longest):
        now, nearest = log.rows_at(step), min(step, len(regressions) - 1)
        places = torch.searchsorted(regressions.steps[nearest].states, log.before[now])
        entries = log.actions[now].view(len(now), -1)
        chosen[now] = probabilities[nearest][places[:, None], entries].prod(1)
        latest[log.episodes[now]] *= chosen[now] / propensities[now]
        products[now] = latest[log.episodes[now]]
        if latest.sum().square() <= enough * latest.square().sum():
            lasting = min(lasting, step)
        total = products[now] @ rewards[now]
        ips, snips = ips + float(total / count), snips + float(total / latest.sum())
    heaviest = float(chosen.max() / propensities.min())
    return Ratios(chosen, chosen / propensities, products, latest, lasting, heaviest, ips, snips)


def mean_ratio(log: EpisodeLog, ratios: Tensor, rows: Tensor) -> tuple[float, float]:
    """The mean of `ratios` [n] over `rows`, and its standard error.

    It is 1, less the share of the policy's actions that the log's policy never takes.
    """
    excess = log.by_episode((ratios - 1) * rows)
    return 1 + float(excess.sum() / rows.sum()), float(excess.norm() / rows.sum())


def advantage_score(log: EpisodeLog, ratios: Tensor) -> float:
    """In standard errors: the gain from taking the policy's action once, and the log's otherwise.

    It needs only the single `ratios` [n], so it is precise where their products are not.
    """
    rewards = log.discounted(log.rewards)
    to_go = log.by_episode(rewards).cumsum(0)[log.episodes] - rewards.cumsum(0) + rewards
    centred = to_go - (log.steps.bincount(to_go) / log.steps.bincount())[log.steps]
    return z_score(log, (ratios - 1) * centred)


def z_score(log: EpisodeLog, amounts: Tensor) -> float:
    """The sum of `amounts` [n] in standard errors, taking whole episodes to be independent."""
    totals = log.by_episode(amounts)
    return float(totals.sum() / totals.norm().clamp(min=1e-300))


def logging_propensities(regressions: LoggedRegressions) -> Tensor:
    """[n]: as logged, or else counted where observations recur and regressed where they do not.

    Those of actions with terms cannot be estimated, since the entries may depend on each other.
    """
    log, actions = regressions.log, regressions.log.spec.num_actions
    if log.propensities is not None:
        return log.propensities
    if log.spec.terms is not None:
        return torch.full_like(log.rewards, torch.nan)
    probabilities = torch.ones_like(log.rewards)
    for regression in regressions.distinct:
        rows, taken = regression.members, log.actions[regression.members]
        if (cells := _cells(regression)) is not None:
            pairs = cells * actions + taken
            probabilities[rows] = pairs.bincount()[pairs].double() / cells.bincount()[cells]
            continue
        require_tables(len(rows), actions)
        fitted = _regressed(regression, one_hot(taken, actions).double())
        if regression.next_actions.legal is not None:
            fitted *= regression.next_actions.legal[regression.start].scatter(1, taken[:, None], 1)
            fitted /= fitted.sum(1, keepdim=True)
        probabilities[rows] = fitted.gather(1, taken[:, None])[:, 0]
    return probabilities


def expected_from_features(regressions: LoggedRegressions, amounts: Tensor) -> Tensor:
    """[n]: `amounts` [n], as the kind of fit that estimates propensities predicts them."""
    expected = torch.zeros_like(amounts)
    for regression in regressions.distinct:
        values = amounts[regression.members]
        if (cells := _cells(regression)) is not None:
            expected[regression.members] = (cells.bincount(values) / cells.bincount())[cells]
        else:
            expected[regression.members] = _regressed(regression, values[:, None])[:, 0]
    return expected


def _cells(regression: StepRegression) -> Tensor | None:
    """Each row's state if states recur, or else its place in a table, if the fit is one."""
    if len(regression.states) * ROWS_PER_STATE <= len(regression.members):
        return regression.start
    return regression.whole.rows.pairs // regression.whole.shape[1] if regression.tabular else None


def _regressed(regression: StepRegression, targets: Tensor) -> Tensor:
    """`targets` [rows, T], by least squares on each row's state, with isotonic calibration.

    A line alone would put no probability near 0, and so hide where the log never goes.
    """
    ridge: Any = regression.whole
    inputs = ridge.states.flatten(1)[:, :_MOST_INPUTS][ridge.rows.pairs // ridge.shape[1]].double()
    fitted = with_intercept(inputs) @ least_squares(inputs, targets)[0]
    for scores, column in zip(fitted.T, targets.T, strict=True):
        places = scores.unique(return_inverse=True)[1]
        sizes = places.bincount()
        means = scipy.optimize.isotonic_regression(places.bincount(column) / sizes, weights=sizes).x
        scores.copy_(torch.tensor(means)[places])
    return fitted
