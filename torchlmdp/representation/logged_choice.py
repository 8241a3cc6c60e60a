"""Choosing a log's features: ever richer candidates, each judged on held-out episodes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchlmdp.data.episode_log import EpisodeLog
from torchlmdp.data.rows import Rows, one_term_each
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.features.joined import concat
from torchlmdp.features.observed import Identity
from torchlmdp.features.polynomial import Polynomial
from torchlmdp.features.selected import Distinct, Selected, fingerprints, real_space
from torchlmdp.planning.bonuses import Bonus
from torchlmdp.planning.grown import GrownRidge, SparseStates, Term, as_sparse
from torchlmdp.representation.logged import (
    ROWS_PER_STATE,
    LoggedRegressions,
    calibrated,
)
from torchlmdp.representation.logged_columns import (
    MOST_UNSELECTED,
    ROWS_PER_WEIGHT,
    Selecting,
    read,
)
from torchlmdp.selection.conjunction_search import Conjunction, Literal

_FEWEST_ROWS = 30  # Of each action in each half, on average, to try more than linear features.
_FEWEST_EPISODES = 8  # With fewer, a held-out half has no standard error to speak of.
_MOST_ENTRIES = 2**25  # Of a candidate's features at all rows.
_MOST_FOURIER, _MOST_SMOOTH = 224, 8  # Fourier features, and the inputs that they cover.
_MOST_TERMS, _DEPTH, _ROUNDS = 64, 4, 8  # Of conjunctions, of the tests in one, and of growth.
_LOOK_AHEAD = 32  # Steps. Values over so many have the shapes that features must express.
_WORTH = 20.0  # A conjunction must explain more than the best of thousands would by chance.

Features = Encoder | Featurizer


def chosen_features(
    log: EpisodeLog, inputs: Features, selecting: Selecting, richer: Features | None = None
) -> tuple[Featurizer, Selecting]:
    """The plainest candidate that no later one clearly beats, and whether to select its columns."""
    if not selecting or len(log) < 2 * _FEWEST_ROWS or log.episodes[-1] + 1 < _FEWEST_EPISODES:
        return calibrated(richer or inputs, log), selecting
    contest = _Contest(log, inputs, selecting)
    if richer is not None:
        contest.enter(lambda _: richer)
    entries = len(log.origins) * getattr(inputs, "num_actions", 1) * inputs.width
    if inputs.width <= MOST_UNSELECTED and entries <= _MOST_ENTRIES:
        contest.enter(lambda _: inputs, selecting=False)
    enough = len(log) >= 2 * _FEWEST_ROWS * log.spec.num_actions
    if isinstance(inputs, Identity) and enough and len(log) * inputs.width <= _MOST_ENTRIES:
        _enter_nonlinear(contest, log, inputs)
    make, selecting = contest.winner
    return calibrated(make(torch.ones_like(log.terminated)), log), selecting


class _Contest:
    """Keeps the `best` regressions so far, and how to make their features from some rows [n].

    Candidates are made from half of the episodes. A challenger and the best each predict the
    targets of both in the other half, and the challenger must win by a standard error.
    """

    def __init__(self, log: EpisodeLog, inputs: Features, selecting: Selecting) -> None:
        self._log, self._training = log, log.half(2)
        self._horizon = min(log.limit or log.longest, _LOOK_AHEAD)
        self.winner: tuple[Callable[[Tensor], Features], Selecting] = (lambda _: inputs), selecting
        self.best = self._fitted(inputs, True)

    def enter(self, make: Callable[[Tensor], Features], selecting: bool = True) -> Tensor:
        """Judge a candidate. Returns the columns that it has selected."""
        challenger = self._fitted(make(self._training), selecting)
        targets = torch.stack([self.best.targets, challenger.targets], 1)
        gains = self._errors(self.best, targets) - self._errors(challenger, targets)
        gains, rounding = self._log.by_episode(gains), 1e-4 * len(targets) * targets.var(0).sum()
        if gains.sum() > gains.norm() + rounding:
            self.best, self.winner = challenger, (make, selecting)
        return torch.cat([each.columns for each in challenger.distinct]).unique()

    def _fitted(self, features: Features, selecting: bool) -> LoggedRegressions:
        log = self._log
        regressions = LoggedRegressions(
            log, calibrated(features, log), self._horizon, self._training
        )
        regressions.choose_columns(Bonus(), selecting)
        return regressions

    def _errors(self, regressions: LoggedRegressions, targets: Tensor) -> Tensor:
        """[n]: the squared errors of the held-out rows, and 0 for the others."""
        errors = torch.zeros_like(self._log.rewards)
        for each in regressions.distinct:
            errors[each.members] = each.fit(targets[each.members]).residuals.square().sum(1)
        return errors * ~self._training


def _enter_nonlinear(contest: _Contest, log: EpisodeLog, inputs: Identity) -> None:
    """Products of pairs, conjunctions of tests, a table, and Fourier features."""
    states = torch.arange(len(log.origins))
    values = read(log, calibrated(inputs, log), states, inputs.width, lambda seen, _: inputs(seen))
    base: Encoder = inputs
    paired: list[int] = []
    if len(log) * math.comb(inputs.width + 2, 2) <= _MOST_ENTRIES:
        base = quadratic = Polynomial(inputs.space, 2)
        factors = quadratic._factors[contest.enter(lambda _: quadratic)] - 1  # −1 is the constant.
        paired = factors[factors.amin(1) >= 0].unique().tolist()

    targets, tested = contest.best.targets, set(paired)

    def with_conjunctions(rows: Tensor) -> Features:
        found = _conjunctions(log, values, targets, rows, paired)
        tested.update(test.column for conjunction in found for test in conjunction)
        grown = GrownConjunctions(inputs, len(found) + 1, _DEPTH)
        grown._add(found)
        return concat(base, grown)

    contest.enter(with_conjunctions)
    everything = list(range(inputs.width))
    recur = len(states) * ROWS_PER_STATE <= len(log) and len(states) ** 2 <= _MOST_ENTRIES
    if recur and torch.equal(values, values.round()):
        table = Selected(inputs, everything, Distinct(fingerprints(values).unique()))
        contest.enter(lambda _: table)
        return
    kept = everything if inputs.width <= _MOST_SMOOTH else sorted(tested)
    if 0 < len(kept) <= _MOST_SMOOTH:
        # A smooth function needs a little of every feature, so selection only costs time.
        affordable = len(log) // (2 * ROWS_PER_WEIGHT * log.spec.num_actions)
        fourier = Fourier(real_space(len(kept)), min(affordable, _MOST_FOURIER))
        smooth = concat(inputs, Selected(inputs, kept, fourier))
        contest.enter(lambda _: smooth, selecting=smooth.width > MOST_UNSELECTED)


def _conjunctions(
    log: EpisodeLog, values: Tensor, targets: Tensor, rows: Tensor, paired: list[int]
) -> list[Conjunction]:
    """Those on the states' `values` [m, d] that explain the `targets` [n] of `rows` [n].

    An input that matters only in a product has no effect alone for growth to start from. So each
    of the `paired` ones starts as two tests, on either side of its median.
    """
    values, targets = values[log.before[rows]], targets[rows]
    actions = one_term_each(log.actions[rows])
    places, count = torch.arange(len(targets)), log.spec.num_actions
    states = SparseStates(as_sparse(values), places, 0)
    problem = Rows.single(places * count + actions, torch.full_like(places, -1), targets)
    seeds = [
        Term((Literal(column, *bounds),), -1)
        for column, median in zip(paired, values[:, paired].median(0).values.tolist(), strict=True)
        for bounds in ((-math.inf, median), (median, math.inf))
    ]
    terms, random = [Term((), action) for action in range(count)], np.random.default_rng(0)
    for _ in range(_ROUNDS):
        regressor = GrownRidge(states, problem, count, list(dict.fromkeys([*terms, *seeds])))
        regressor.grow(regressor.fit(targets), _MOST_TERMS + count, _DEPTH, random, _WORTH)
        fit = regressor.fit(targets)
        residuals = targets - fit.offset - regressor.taken(regressor.general(fit.weights))
        former, weights = terms, fit.weights[: len(regressor.terms)].tolist()
        terms = [
            _recut(term, weight, values, actions, residuals)
            for term, weight in zip(regressor.terms, weights, strict=True)
        ]
        if set(terms) == set(former):
            break
    return list(dict.fromkeys(term.conjunction for term in terms if term.conjunction))


def _recut(term: Term, weight: float, values: Tensor, actions: Tensor, residuals: Tensor) -> Term:
    """Move each threshold from a quantile to where it fits best, and update the `residuals`."""
    tests = list(term.conjunction)

    def passes(test: Literal) -> Tensor:
        return (values[:, test.column] >= test.low) & (values[:, test.column] <= test.high)

    for place, test in enumerate(tests):
        others = (actions == term.action) | (term.action < 0)
        for other in tests[:place] + tests[place + 1 :]:
            others &= passes(other)
        if test.low == test.high or not others.any():
            continue
        residuals += weight * (others & passes(test))
        sign = 1.0 if test.low == -math.inf else -1.0
        cuts, ranks = (sign * values[others, test.column]).unique(return_inverse=True)
        best = int(ranks.bincount(weight * (2 * residuals[others] - weight)).cumsum(0).argmax())
        cut = sign * float(cuts[best : best + 2].mean())
        tests[place] = test._replace(high=cut) if sign > 0 else test._replace(low=cut)
        residuals -= weight * (others & passes(tests[place]))
    return Term(tuple(sorted(set(tests))), term.action)
