"""Importance ratios: how much likelier the policy makes a logged episode than the log's own did."""

import scipy
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchlmdp.heads.ridge import least_squares
from torchlmdp.logs.episode_log import ROWS_PER_STATE
from torchlmdp.logs.ope.target_policy import Target
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.matrices.columns import with_intercept

FEWEST_EPISODES = 30  # Below this, a mean is too far from normal for its interval.
_MOST_INPUTS = 1024  # Of the regression that estimates propensities.


class Ratios:
    """The `target`'s ratios in the episodes of `rows` [n]. One that lacks its start has none.

    `chosen` [n] are the policy's probabilities of the logged actions, and `single` those over the
    `propensities`. `products` multiply them along each episode, and `final` [episodes] is the last.
    They leave enough effective episodes before the step `lasting`. `heaviest` is the ratio that the
    smallest propensity could give. `ips` and `snips` are the per-decision importance sampling
    estimates, plain and self-normalised.
    """

    def __init__(
        self,
        regressions: LoggedRegressions,
        target: Target,
        propensities: Tensor,
        rows: Tensor,
    ) -> None:
        log, self.target, self.rows = regressions.log, target, rows
        self.final = latest = log.by_episode((rows & (log.steps == 0)).double())
        count, self.lasting = float(latest.sum()), log.longest
        # The bar rises more slowly than the episodes, so that more steps pass as a log grows.
        enough = max(2 * count**0.5, FEWEST_EPISODES)
        self.chosen, self.products = latest.new_zeros(2, len(log))
        rewards, self.ips, self.snips = log.discounted(log.rewards), 0.0, 0.0
        for step in range(log.longest):
            now, nearest = log.rows_at(step), min(step, len(regressions) - 1)
            if target.densities is None:
                places = torch.searchsorted(regressions.steps[nearest].states, log.before[now])
                entries = log.actions[now].view(len(now), -1)
                self.chosen[now] = target.probabilities[nearest][places[:, None], entries].prod(1)
            else:
                self.chosen[now] = target.densities[now]
            latest[log.episodes[now]] *= self.chosen[now] / propensities[now]
            self.products[now] = latest[log.episodes[now]]
            if latest.sum().square() <= enough * latest.square().sum():
                self.lasting = min(self.lasting, step)
            total = self.products[now] @ rewards[now]
            self.ips += float(total / count)
            self.snips += float(total / latest.sum())
        self.single = self.chosen / propensities
        self.heaviest = float(self.chosen.max() / propensities.min())


def logging_propensities(regressions: LoggedRegressions) -> Tensor:
    """[n]: as logged, or else as the features predict them.

    Those of actions with terms cannot be estimated, since the entries may depend on each other.
    """
    log = regressions.log
    if log.propensities is not None:
        return log.propensities
    if log.spec.terms is not None:
        return torch.full_like(log.rewards, torch.nan)
    return expected(regressions, None)


def expected(regressions: LoggedRegressions, amounts: Tensor | None) -> Tensor:
    """[n]: the mean of `amounts` [n] at each row's state, or with None the share of its action.

    It counts where states recur or the fit is a table. Otherwise it is least squares on the
    features with isotonic calibration: a line alone would put no probability near 0, and so hide
    where the log never goes.
    """
    log, found = regressions.log, torch.zeros_like(regressions.log.rewards)
    for each in regressions.distinct:
        rows, taken = each.members, log.actions[each.members]
        recur = len(each.states) * ROWS_PER_STATE <= len(rows)
        if recur or each.tabular:
            cells = each.start if recur else each.cells
            pairs = cells * log.spec.num_actions + taken
            sums = (
                pairs.bincount()[pairs] if amounts is None else cells.bincount(amounts[rows])[cells]
            )
            found[rows] = sums.double() / cells.bincount()[cells]
            continue
        log.require_tables(len(rows))
        targets = one_hot(taken, log.spec.num_actions) if amounts is None else amounts[rows, None]
        inputs = each.whole.states.flatten(1)[:, :_MOST_INPUTS][each.cells].double()
        fitted = with_intercept(inputs) @ least_squares(inputs, targets.double())[0]
        for scores, column in zip(fitted.T, targets.T.double(), strict=True):
            _, places, sizes = scores.unique(return_inverse=True, return_counts=True)
            means = scipy.optimize.isotonic_regression(
                places.bincount(column) / sizes, weights=sizes
            )
            scores.copy_(torch.tensor(means.x)[places])
        if amounts is None and each.legal is not None:
            fitted *= each.legal[each.start].scatter(1, taken[:, None], 1)
            fitted /= fitted.sum(1, keepdim=True)
        found[rows] = fitted[torch.arange(len(rows)), taken if amounts is None else 0]
    return found
