"""Tests of what an estimate assumes: right features, right propensities and fresh episodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchlmdp.heads.regression import Linear
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.ope.fqe import Influence
from torchlmdp.logs.ope.importance import (
    FEWEST_EPISODES,
    Ratios,
    expected_from_features,
    mean_ratio,
    z_score,
)
from torchlmdp.logs.ope.probes import held_out, observation_probes, residual_probes
from torchlmdp.logs.regressions import LoggedRegressions

NOTABLE = 0.05  # A share of the policy's episodes.
SIGNIFICANT = 3.0  # Standard deviations. The tests together raise about 1 false alarm in 100.
_ROUNDING = 1e-3  # A smaller share of the values' range is not held against the features.
_CONFOUNDING = 0.05  # The mean square of the relative error that estimated propensities may have.


def ratio_warnings(log: EpisodeLog, single: Tensor, rows: Tensor) -> list[str]:
    """Ratios cannot average more than 1. Estimated propensities are rough, and get more room."""
    mean, error = mean_ratio(log, single, rows)
    if not mean - SIGNIFICANT * error > (1.5 if log.propensities is None else 1 + 2 * NOTABLE):
        return []
    return [
        "The policy repeats the logged actions more often than their propensities allow. Either "
        "it was fitted to these episodes, or the propensities are not those of the logged actions."
    ]


def model_warnings(
    regressions: LoggedRegressions, regressors: Sequence[Linear], found: Influence, ratios: Ratios
) -> list[str]:
    """Reasons to distrust an interval that rests on the features."""
    log, warnings = regressions.log, []
    regressed = log.propensities is None and not log.states_recur  # Neither known nor counted.
    shares = log.by_episode(found.weights.abs())
    effective = float(shares.sum().square() / shares.square().sum())
    if not effective >= FEWEST_EPISODES:
        warnings.append(
            f"Poor overlap, or too few episodes: the estimate rests on about {effective:.0f} of "
            f"them, and an interval needs {FEWEST_EPISODES}."
        )
    elif regressed and (few := shares.topk(FEWEST_EPISODES).values.sum() / shares.sum()) > 1 / 3:
        warnings.append(
            f"Poor overlap, or too few episodes: {FEWEST_EPISODES} of them carry {few:.0%} of the "
            "estimate, too few to test the features on. Give more, or the propensities."
        )
    used = torch.zeros_like(log.terminated)
    for regression, regressor in zip(regressions.distinct, regressors, strict=False):
        used[regression.members] = regressor.rows.counts > 0.5
    if _predictable(regressions, found, used, ratios):
        warnings.append(
            "The features fail a held-out Bellman test: their errors can be predicted in other "
            "episodes, so the estimate may be far off. Use richer features."
        )
    elif regressed and _confounded(regressions, ratios.probabilities, used):
        warnings.append(
            "The log's actions were chosen on something that the features cannot express, so the "
            "estimate may be far off. Use richer features, or give the propensities."
        )
    pooled = regressions.pooled
    finished = len(regressions) == log.limit if log.discount is None else pooled
    if not finished and found.running > NOTABLE:
        remedy = "The steps seem to differ, and the log has no later ones."
        if pooled:
            remedy = "The log shows no time limit: give LoggedData a horizon, or set discount."
        warnings.append(
            f"The estimate stops after {len(regressions)} steps, when {min(found.running, 1):.0%} "
            f"of the policy's episodes would go on. {remedy}"
        )
    return warnings


def shares_episodes(fitted: Tensor, given: Tensor) -> bool:
    """Whether two logs, as `episode_hashes`, hold copies of the same episodes.

    Small tasks repeat episodes by chance. But of the episodes that one log has once, chance would
    put some in the other twice: under any logging policy their counts there are a mixture of
    Poissons, so that N₁² ≤ 2·N₀·N₂. Copies break that bound.
    """
    if torch.equal(fitted.sort().values, given.sort().values):
        return len(given.unique()) > 1
    # Logs of the same starts, such as one list of customers, repeat some episodes and not others.
    both = [_seen_once(each >> 32) for each in (fitted, given)]
    common = torch.isin(given >> 32, both[0][torch.isin(*both)])
    if 2 * common.sum() > len(given) and torch.isin(given[common], fitted).double().mean() < 0.99:
        return False
    for one, other in (fitted, given), (given, fitted):
        singles, other = _seen_once(one), other.sort().values
        counts = torch.searchsorted(other, singles, right=True) - torch.searchsorted(other, singles)
        never, once, twice = counts.bincount(minlength=3)[:3].double()
        if once**2 > 2 * (never.sqrt() + 2) ** 2 * (twice.sqrt() + 2) ** 2:
            return True
    return False


def _seen_once(hashes: Tensor) -> Tensor:
    values, counts = hashes.unique(return_counts=True)
    return values[counts == 1]


def _confounded(regressions: LoggedRegressions, chosen: Tensor, used: Tensor) -> bool:
    """Whether the observation tells better than the features where the log follows the policy.

    `chosen` [n] is the policy's probability of each logged action. Residuals cannot test the
    features where that is seldom above 0, and estimated propensities would not show it.
    """
    log, expected = regressions.log, expected_from_features(regressions, chosen)
    excess, least = chosen - expected, _CONFOUNDING * expected[used].square().mean()
    for probe in observation_probes(log, excess, used):
        guesses = held_out(probe, excess, used, log.half(1))
        explained = (guesses @ excess) ** 2 / (guesses @ guesses) / guesses.count_nonzero()
        if _significant(log, guesses * excess) and explained > least:
            return True
    return False


def _predictable(
    regressions: LoggedRegressions, found: Influence, used: Tensor, ratios: Ratios
) -> bool:
    """Whether half of the episodes predict the other half's residuals, in the rows `used` [n].

    An error that follows the ratios is one that biases the estimate.
    """
    log, rounding = regressions.log, _ROUNDING * (found.best - found.worst)
    residuals, single = found.residuals * used, ratios.single
    for weights in single, single * single.roll(1).where(log.steps > 0, 1):
        errors = weights * residuals
        if abs(z_score(log, errors)) > SIGNIFICANT and errors.mean().abs() > rounding:
            return True
    for probe in residual_probes(regressions, residuals, used):
        for rows in used, used & (ratios.probabilities > 0):
            products = held_out(probe, residuals, rows, log.half(1)) * residuals
            if _significant(log, products) and products.sum() > rounding**2 * rows.sum():
                return True
    return False


def _significant(log: EpisodeLog, products: Tensor) -> bool:
    """Whether held-out guesses go with their targets. Each half has predicted the other."""
    odd = log.half(1)  # The rows that are tested may be one of the first halves.
    return (z_score(log, products * odd) + z_score(log, products * ~odd)) / 2 > SIGNIFICANT
