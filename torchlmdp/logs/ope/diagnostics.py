"""Tests of what an estimate assumes: right features and right propensities."""

import torch
from torch import Tensor

from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.ope.fqe import Influence
from torchlmdp.logs.ope.importance import FEWEST_EPISODES, Ratios, expected
from torchlmdp.logs.ope.probes import held_out, observation_probes, residual_probes
from torchlmdp.logs.regressions import LoggedRegressions

NOTABLE = 0.05  # A share of the policy's episodes.
SIGNIFICANT = 3.0  # Standard deviations. The tests together raise about 1 false alarm in 100.
_ROUNDING = 1e-3  # A smaller share of the values' range is not held against the features.
_CONFOUNDING = 0.05  # The mean square of the relative error that estimated propensities may have.


def mean_ratio(log: EpisodeLog, single: Tensor, rows: Tensor) -> tuple[float, float]:
    """The mean of the ratios [n] over `rows`, and its standard error.

    It is 1, less the share of the policy's actions that the log's policy never takes.
    """
    excess = log.by_episode((single - 1) * rows)
    return 1 + float(excess.sum() / rows.sum()), float(excess.norm() / rows.sum())


def ratio_warnings(log: EpisodeLog, single: Tensor) -> list[str]:
    """Ratios cannot average more than 1. Estimated propensities are rough, and get more room."""
    mean, error = mean_ratio(log, single, torch.ones_like(log.terminated))
    if not mean - SIGNIFICANT * error > (1.5 if log.propensities is None else 1 + 2 * NOTABLE):
        return []
    return [
        "The policy repeats the logged actions more often than their propensities allow. Either "
        "it was fitted to these episodes, or the propensities are not those of the logged actions."
    ]


def model_warnings(regressions: LoggedRegressions, found: Influence, ratios: Ratios) -> list[str]:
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
    used = ratios.rows & regressions.steps[0].used if regressions.pooled else ratios.rows
    if _predictable(regressions, found, used, ratios):
        warnings.append(
            "The features fail a held-out Bellman test: their errors can be predicted in other "
            "episodes, so the estimate may be far off. Use richer features."
        )
    elif regressed and _confounded(regressions, ratios.chosen, used):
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


def _confounded(regressions: LoggedRegressions, chosen: Tensor, used: Tensor) -> bool:
    """Whether the observation tells better than the features where the log follows the policy.

    `chosen` [n] is the policy's probability of each logged action. Residuals cannot test the
    features where that is seldom above 0, and estimated propensities would not show it.
    """
    log, usual = regressions.log, expected(regressions, chosen)
    excess, least = chosen - usual, _CONFOUNDING * usual[used].square().mean()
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
        if abs(log.z_score(errors)) > SIGNIFICANT and errors.mean().abs() > rounding:
            return True
    for probe in residual_probes(regressions, residuals, used):
        for rows in used, used & (ratios.chosen > 0):
            products = held_out(probe, residuals, rows, log.half(1)) * residuals
            if _significant(log, products) and products.sum() > rounding**2 * rows.sum():
                return True
    return False


def _significant(log: EpisodeLog, products: Tensor) -> bool:
    """Whether held-out guesses go with their targets. Each half has predicted the other."""
    odd = log.half(1)  # The rows that are tested may be one of the first halves.
    return (log.z_score(products * odd) + log.z_score(products * ~odd)) / 2 > SIGNIFICANT
