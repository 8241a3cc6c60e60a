"""Tests of what an estimate assumes: right features, right propensities and fresh episodes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.data.episode_log import EpisodeLog
from torchlmdp.data.rows import Rows
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.observed import Identity
from torchlmdp.heads.values import Standardizer
from torchlmdp.ope.fqe import Influence
from torchlmdp.ope.importance import FEWEST_EPISODES, Ratios, mean_ratio, z_score
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.ridge import Ridge
from torchlmdp.representation.logged import LoggedRegressions
from torchlmdp.representation.logged_columns import tested_actions
from torchlmdp.selection.stepwise import select

NOTABLE = 0.05  # A share of the policy's episodes.
SIGNIFICANT = 3.0  # Standard deviations. The tests together raise about 1 false alarm in 100.
_ROUNDING = 1e-3  # A smaller share of the values' range is not held against the features.
_MOST_INPUTS, _MOST_ROWS, _WAVES = 64, 20_000, 64  # They bound the time that the test takes.

# From the residuals [n] and the rows to learn from, a prediction for every row.
Probe = Callable[[Tensor, Tensor], Tensor]


def ratio_doubts(log: EpisodeLog, single: Tensor, rows: Tensor) -> list[str]:
    """Ratios cannot average more than 1. Estimated propensities are rough, and get more room."""
    mean, error = mean_ratio(log, single, rows)
    if not mean - SIGNIFICANT * error > (1.5 if log.propensities is None else 1 + 2 * NOTABLE):
        return []
    return [
        "The policy repeats the logged actions more often than their propensities allow. Either "
        "it was fitted to these episodes, or the propensities are not those of the logged actions."
    ]


def model_doubts(
    regressions: LoggedRegressions, regressors: Sequence[Linear], found: Influence, ratios: Ratios
) -> list[str]:
    """Reasons to distrust an interval that rests on the features."""
    log, doubts = regressions.log, []
    shares = log.by_episode(found.weights.abs())
    effective = float(shares.sum().square() / shares.square().sum())
    if not effective >= FEWEST_EPISODES:
        doubts.append(
            f"Poor overlap, or too few episodes: the estimate rests on about {effective:.0f} of "
            f"them, and an interval needs {FEWEST_EPISODES}."
        )
    used = torch.zeros_like(log.terminated)
    for regression, regressor in zip(regressions.distinct, regressors, strict=False):
        used[regression.members] = regressor.rows.counts > 0.5
    span = found.best - found.worst
    if _predictable(regressions, found.residuals, used, ratios.probabilities, ratios.single, span):
        doubts.append(
            "The features fail a held-out Bellman test: their errors can be predicted in other "
            "episodes, so the estimate may be far off. Use richer features."
        )
    pooled = regressions.pooled
    finished = len(regressions) == log.limit if log.discount is None else pooled
    if not finished and found.running > NOTABLE:
        remedy = "The steps seem to differ, and the log has no later ones."
        if pooled:
            remedy = "The log shows no time limit: give LoggedData a horizon, or set discount."
        doubts.append(
            f"The estimate stops after {len(regressions)} steps, when {min(found.running, 1):.0%} "
            f"of the policy's episodes would go on. {remedy}"
        )
    return doubts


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


def _predictable(
    regressions: LoggedRegressions,
    residuals: Tensor,
    used: Tensor,
    chosen: Tensor,
    ratios: Tensor,
    span: float,
) -> bool:
    """Whether half of the episodes predict the other half's `residuals` [n], in the rows `used`.

    `chosen` and `ratios` are the policy's probability of each row's action, alone and over the
    log's. An error that follows the ratios is one that biases the estimate.
    """
    log, rounding = regressions.log, _ROUNDING * span
    residuals, odd = residuals * used, log.half(1)  # `used` may be one of the first halves.
    for weights in ratios, ratios * ratios.roll(1).where(log.steps > 0, 1):
        errors = weights * residuals
        if abs(z_score(log, errors)) > SIGNIFICANT and errors.mean().abs() > rounding:
            return True
    for probe in _probes(regressions, residuals, used):
        for rows in used, used & (chosen > 0):
            guesses = probe(residuals, rows & odd).where(~odd, probe(residuals, rows & ~odd))
            products = guesses * residuals * rows
            score = (z_score(log, products * odd) + z_score(log, products * ~odd)) / 2
            if score > SIGNIFICANT and products.sum() > rounding**2 * rows.sum():
                return True
    return False


def _probes(regressions: LoggedRegressions, residuals: Tensor, used: Tensor) -> Iterator[Probe]:
    log = regressions.log
    actions = log.spec.num_actions
    pairs, states = log.before * actions + log.actions, torch.zeros_like(log.steps)
    for step, regression in enumerate(regressions.distinct):
        cells = (
            regression.regressor.rows.pairs
            if regression.tabular
            else log.actions[regression.members]
        )
        states[regression.members] = cells * log.longest + step
    history = (pairs.roll(1) + 1) * (log.steps > 0)
    yield _by_cell(states, log.steps)
    yield _by_cell(states, (states.roll(1) + 1) * (log.steps > 0))
    if len(log.origins) * 4 <= len(pairs):
        heads = log.steps * (not regressions.pooled)
        yield _by_cell(pairs, heads)
        yield _by_cell(log.before, heads)
        yield _by_cell(pairs, history)
    else:
        yield _by_waves(regressions, residuals, used)


def _by_cell(first: Tensor, second: Tensor) -> Probe:
    """The mean residual of the rows that agree in both, shrunk where they are few."""
    cells = (first * (second.max() + 1) + second).unique(return_inverse=True)[1]

    def probe(residuals: Tensor, rows: Tensor) -> Tensor:
        return (cells.bincount(residuals * rows) / (cells.bincount(rows.double()) + 10))[cells]

    return probe


def _by_waves(regressions: LoggedRegressions, residuals: Tensor, used: Tensor) -> Probe:
    """A ridge fit on the observation, the step and the last residual, and waves in those."""
    log, rows = regressions.log, used.nonzero()[:, 0]
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]
    seen, space = log.observations(log.before[rows]), log.spec.observation
    if space.size <= _MOST_INPUTS:
        inputs = Identity(space)(seen.to_dense())
    else:
        inputs = seen.flatten(1).float()
    if inputs.shape[1] > _MOST_INPUTS:
        # So strict a choice is evidence by itself, and it does no harm that it sees both halves.
        found = select(
            inputs, residuals[rows], tested_actions(log.actions[rows]), strictness=6
        ).columns
        inputs = inputs.index_select(1, found[:_MOST_INPUTS]).to_dense()
        first = regressions.steps[0].regressor
        if regressions.pooled and isinstance(first, Ridge):
            fitted = first.states.expand(-1, first.shape[1], -1)[..., :_MOST_INPUTS]
            pairs = first.rows.pairs[rows]
            inputs = torch.cat(
                [inputs, fitted[pairs // first.shape[1], log.actions[rows]].float()], 1
            )
    past = torch.stack([log.steps, residuals.roll(1) * (log.steps > 0)], 1)[rows].float()
    inputs = torch.cat([inputs, past], 1)
    inputs = Standardizer.by_spread(inputs)(inputs)[:, :-1].clamp(-4, 4)
    waves = Fourier(spaces.Box(-np.inf, np.inf, inputs.shape[1:]), _WAVES, 0.7)(inputs)
    features = torch.cat([inputs, inputs.square(), waves], 1)[:, None]
    taken = tested_actions(log.actions[rows]).unique(return_inverse=True)[1]
    actions, ones = int(taken.max()) + 1, torch.ones(len(rows), dtype=torch.float64)
    ridge = Ridge(actions, actions, 1.0, Standardizer.by_range)
    pairs = torch.arange(len(rows)) * actions + taken
    ridge.add(features, None, Rows(pairs, pairs, ones, ones, ones))

    def probe(residuals: Tensor, learned: Tensor) -> Tensor:
        guesses = torch.zeros_like(residuals)
        if learned[rows].any():
            fit = ridge.weighted(learned[rows].double()).fit(residuals[rows])
            guesses[rows] = residuals[rows] - fit.residuals
        return guesses

    return probe
