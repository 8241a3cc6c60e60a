"""Choosing a log's features: the learner's rule picks a linear model, a table or a richer one."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchlmdp.data.episodes import stored_episodes
from torchlmdp.features.base import Crossed, Encoder, Featurizer
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.features.joined import concat
from torchlmdp.features.observed import Identity
from torchlmdp.features.polynomial import Polynomial
from torchlmdp.features.selected import Distinct, Selected, fingerprints, real_space
from torchlmdp.heads.iteration import Bonus
from torchlmdp.heads.regression import NextActions
from torchlmdp.logs.columns import (
    MOST_UNSELECTED,
    ROWS_PER_WEIGHT,
    Selecting,
    read,
    require_tables,
)
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.regressions import LoggedRegressions, calibrated
from torchlmdp.matrices.rows import Rows, one_term_each
from torchlmdp.planning.grown import GrownRidge, Rule, SparseStates, as_sparse
from torchlmdp.representation.model_choice import Halves, simplest
from torchlmdp.representation.relevance import tested_inputs
from torchlmdp.selection.conjunction_search import Conjunction, Literal
from torchlmdp.selection.sequential import Episodes

_FEWEST_ROWS = 60  # Of a log, to choose at all, and of each action, to go beyond a linear model.
_MOST_ENTRIES = 2**25  # Of a candidate's features at all rows.
_MOST_FOURIER, _MOST_SMOOTH = 224, 8  # Fourier features, and the inputs that they cover.
_MOST_TERMS, _DEPTH, _ROUNDS = 64, 4, 8  # Of conjunctions, of the tests in one, and of growth.
_LOOK_AHEAD = 32  # Steps. Values over so many have the shapes that features must express.
_WORTH = 20.0  # A conjunction must explain more than the best of thousands would by chance.


def state_features(log: EpisodeLog, selecting: Selecting) -> tuple[Featurizer, Selecting]:
    """The features of the model that the rule picks, and whether to select among them.

    Each reads all inputs, whichever of them the rule relied on, so that no confounder is lost.
    """
    require_tables(len(log.states_at(None)), log.spec.num_actions)
    inputs = Identity(log.spec.observation)
    linear = calibrated(inputs, log)
    if not selecting or len(log) < _FEWEST_ROWS or len(log) * inputs.width > _MOST_ENTRIES:
        return linear, selecting
    if log.states_recur and len(log.origins) <= inputs.width:  # The inputs are a table already.
        return linear, selecting
    episodes = stored_episodes(log.dataset.chunks, Crossed(inputs, 1))
    everything, core = [*range(inputs.width)], sorted(tested_inputs(episodes, {}).kept)
    values = read(log, linear, torch.arange(len(log.origins)), inputs.width, lambda x, _: inputs(x))
    halves = Halves(episodes, core)
    residuals = {"selected": (plain := halves.linear(core))}
    if inputs.width <= MOST_UNSELECTED:
        residuals["all"] = halves.linear(everything)
    if len(log) >= _FEWEST_ROWS * log.spec.num_actions:
        richer = [("nonlinear", halves.fourier(core, False, plain))]
        countable = torch.equal(values, values.round()) and len(values) ** 2 <= _MOST_ENTRIES
        if countable and log.states_recur:
            # A table knows nothing of a new value, so it comes first only if all inputs matter.
            richer.insert(core != everything, ("table", halves.table(everything, plain)))
        residuals.update(richer)
    model = simplest({name: halves.held_out(each) for name, each in residuals.items()})
    if model in ("selected", "all"):
        return linear, model == "selected" and selecting
    if model == "table":
        table = Selected(inputs, everything, Distinct(fingerprints(values).unique()))
        return calibrated(table, log), True
    return calibrated(_nonlinear(log, inputs, values, core), log), True


def item_features(
    log: EpisodeLog, options: Sequence[Featurizer], selecting: Selecting
) -> tuple[Featurizer, Selecting]:
    """The first of `options` that no other beats on held-out rows, and whether to select in it."""
    options = [calibrated(each, log) for each in options]
    if not selecting or len(log) < _FEWEST_ROWS:
        return options[-1], selecting
    entries = len(log.origins) * options[0].num_actions * options[0].width
    dense = options[0].width <= MOST_UNSELECTED and entries <= _MOST_ENTRIES
    candidates = [(each, selecting) for each in options] + [(options[0], False)] * dense
    fits = [_planned(log, features, bool(selects)) for features, selects in candidates]
    taken = [each.distinct[0].taken() for each in fits]
    columns = torch.arange(sum(x.shape[1] for x in taken)).split([x.shape[1] for x in taken])
    # Each row is an episode of one step, which earns its target. The actions share their weights.
    inputs, steps = torch.cat(taken, 1).repeat_interleave(2, 0), torch.arange(2 * len(log)) % 2
    targets = fits[len(options) - 1].targets
    halves = Halves(Episodes(inputs, inputs, steps, 0 * log.steps, targets, log.terminated), [])
    losses = (halves.held_out(halves.linear(each.tolist())) for each in columns)
    return simplest(dict(zip(candidates, losses, strict=True)))


def _planned(log: EpisodeLog, featurizer: Featurizer, selecting: bool) -> LoggedRegressions:
    """One regression for all steps, with the columns and the targets of a short greedy plan."""
    regressions = LoggedRegressions(log, featurizer, min(log.limit or log.longest, _LOOK_AHEAD))
    regressions.choose_columns(Bonus(), selecting)
    return regressions


def _nonlinear(
    log: EpisodeLog, inputs: Identity, values: Tensor, core: Sequence[int]
) -> Encoder | Featurizer:
    """Products of pairs of inputs, conjunctions of tests, and Fourier features of the `core`."""
    affordable = len(log) * math.comb(inputs.width + 2, 2) <= _MOST_ENTRIES
    base = Polynomial(inputs.space, 2) if affordable else inputs
    planned, paired = _planned(log, calibrated(base, log), True), []
    if isinstance(base, Polynomial):
        factors = base._factors[planned.distinct[0].columns] - 1  # −1 is the constant.
        paired = factors[factors.amin(1) >= 0].unique().tolist()
    found = _conjunctions(log, values, planned.targets, paired)
    grown = GrownConjunctions(inputs, len(found) + 1, _DEPTH)
    grown._add(found)
    if not 0 < len(core) <= _MOST_SMOOTH:
        return concat(base, grown)
    width = min(len(log) // (2 * ROWS_PER_WEIGHT * log.spec.num_actions), _MOST_FOURIER)
    return concat(base, grown, Selected(inputs, [*core], Fourier(real_space(len(core)), width)))


def _conjunctions(
    log: EpisodeLog, values: Tensor, targets: Tensor, paired: list[int]
) -> list[Conjunction]:
    """Those on the states' `values` [m, d] that explain the `targets` [n].

    An input that matters only in a product has no effect alone for growth to start from. So each
    of the `paired` ones starts as two tests, on either side of its median.
    """
    values, actions = values[log.before], one_term_each(log.actions)
    places, count = torch.arange(len(targets)), log.spec.num_actions
    states = SparseStates(as_sparse(values), places, 0)
    problem = Rows.single(places * count + actions, torch.full_like(places, -1), targets)
    seeds = [
        Rule((Literal(column, *bounds),), -1)
        for column, median in zip(paired, values[:, paired].median(0).values.tolist(), strict=True)
        for bounds in ((-math.inf, median), (median, math.inf))
    ]
    terms, random = [Rule((), action) for action in range(count)], np.random.default_rng(0)
    for _ in range(_ROUNDS):
        regressor = GrownRidge(
            states, problem, count, list(dict.fromkeys([*terms, *seeds])), NextActions()
        )
        grown = regressor.grow(regressor.fit(targets), _MOST_TERMS + count, _DEPTH, random, _WORTH)
        fit = regressor.fit(targets)
        weights = regressor.parts(fit.weights)[0]
        residuals = targets - fit.offset - regressor.taken(regressor.general.values(weights))
        former = terms
        terms = [
            _recut(term, weight, values, actions, residuals)
            for term, weight in zip(grown, weights.tolist(), strict=True)
        ]
        if set(terms) == set(former):
            break
    return list(dict.fromkeys(term.conjunction for term in terms if term.conjunction))


def _recut(term: Rule, weight: float, values: Tensor, actions: Tensor, residuals: Tensor) -> Rule:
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
    return Rule(tuple(sorted(set(tests))), term.action)
