"""The features of a fit to a log: the user's, or those that the learners' rule picks."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.data.episodes import stored_episodes
from torchlmdp.envs.columns import is_frame
from torchlmdp.errors import InputError, require
from torchlmdp.features.base import Crossed, Encoder, Featurizer, require_features
from torchlmdp.features.declared import name_entries
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.grown import GrownConjunctions, grown_parts
from torchlmdp.features.items import ItemFeatures
from torchlmdp.features.joined import concat
from torchlmdp.features.observed import Identity
from torchlmdp.features.polynomial import Polynomial
from torchlmdp.features.selected import Distinct, Selected, fingerprints, real_space
from torchlmdp.heads.iteration import Bonus
from torchlmdp.heads.regression import NextActions
from torchlmdp.logs.actions import ActionSet, Numbered, numbered
from torchlmdp.logs.columns import (
    FEWEST_ROWS,
    MOST_UNSELECTED,
    ROWS_PER_WEIGHT,
    Selecting,
)
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, layout_of
from torchlmdp.logs.readers.cells import column_layout
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.matrices.rows import Rows, one_term_each
from torchlmdp.planning.grown import GrownRidge, Rule, SparseStates, as_sparse
from torchlmdp.planning.growth import grow_for_values
from torchlmdp.representation.model_choice import Halves, simplest
from torchlmdp.representation.relevance import tested_inputs
from torchlmdp.selection.conjunction_search import Conjunction, Literal

_FEWEST_ROWS = 60  # Of a log, to choose at all, and of each action, to go beyond a linear model.
_MOST_ENTRIES = 2**25  # Of a candidate's features at all rows.
_MOST_FOURIER, _MOST_SMOOTH = 224, 8  # Fourier features, and the inputs that they cover.
_DEPTH, _MOST_RULES, _ROUNDS = 4, 64, 8  # Tests in a conjunction, conjunctions, rounds of growth.
_WORTH = 20.0  # A conjunction must explain more than the best of thousands would by chance.
_LOOK_AHEAD = 32  # Steps. Values over so many have the shapes that features must express.


def numbered_for(
    data: LoggedData, featurizer: Encoder | Featurizer | None, actions: Any, items: Any = None
) -> Numbered:
    """The log in `actions`, or else in those that `items` or `featurizer` know, if any."""
    layout = layout_of(data, featurizer)
    if isinstance(featurizer, ItemFeatures) and actions is None:
        return numbered(data, layout, featurizer.labels, extend=True)
    if items is None:
        actions = getattr(featurizer, "num_actions", None) if actions is None else actions
        return numbered(data, layout, actions)
    require(
        is_frame(items) and len(items.columns) and items.index.is_unique,
        "items must be a DataFrame of features, with one row for each action as its index.",
    )
    try:
        return numbered(data, layout, list(items.index))
    except InputError as error:
        remedy = "The index of items must hold the actions, as after items.set_index(...)."
        raise InputError(f"{remedy} {error}") from error


def suited_features(
    log: EpisodeLog, given: Encoder | Featurizer | None, selecting: Selecting, items: Any = None
) -> tuple[Featurizer, Selecting]:
    """A featurizer that is ready to read `log`, and whether to select among its columns."""
    if given is None and items is None:
        return _state_features(log, selecting)
    if given is None:
        return _item_features(log, selecting, items)
    require_features(given)
    given = copy.deepcopy(given)
    if isinstance(given, ItemFeatures):
        given = given.of_actions(ActionSet.of(log.spec).values())
    if items is not None:
        require(isinstance(given, Encoder), "With items, featurizer must encode the state alone.")
        given = _by_item(given, items, log)  # type: ignore[arg-type]
    featurizer = log.calibrated(given)
    name_entries(featurizer, log.spec.observation)
    for part in grown_parts(featurizer):
        if not part.trained:
            grow_for_values(part, log.spec, log.dataset, None if log.discount else log.longest)
    return featurizer, selecting


def _state_features(log: EpisodeLog, selecting: Selecting) -> tuple[Featurizer, Selecting]:
    """Each model reads all inputs, whichever the rule relied on, so that no confounder is lost."""
    inputs = Identity(log.spec.observation)
    linear = log.calibrated(inputs)
    if not selecting or len(log) < _FEWEST_ROWS or len(log) * inputs.width > _MOST_ENTRIES:
        return linear, selecting
    if log.states_recur and len(log.origins) <= inputs.width:  # The inputs are a table already.
        return linear, selecting
    episodes = stored_episodes(log.dataset.chunks, Crossed(inputs, 1))
    everything, core = [*range(inputs.width)], sorted(tested_inputs(episodes, {}).kept)
    values = log.features(linear, torch.arange(len(log.origins)))[:, 0]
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
    if model == "nonlinear":
        return log.calibrated(_nonlinear(log, inputs, values, core)), True
    table = Selected(inputs, everything, Distinct(fingerprints(values).unique()))
    return log.calibrated(table), True


def _nonlinear(
    log: EpisodeLog, inputs: Identity, values: Tensor, core: Sequence[int]
) -> Encoder | Featurizer:
    """Products of pairs of inputs, conjunctions of tests, and Fourier features of the `core`."""
    affordable = len(log) * math.comb(inputs.width + 2, 2) <= _MOST_ENTRIES
    base = Polynomial(inputs.space, 2) if affordable else inputs
    plan, paired = planned(log, log.calibrated(base), True), []
    if isinstance(base, Polynomial):
        factors = base._factors[plan.distinct[0].columns] - 1  # −1 is the constant.
        paired = factors[factors.amin(1) >= 0].unique().tolist()
    found = _conjunctions(log, values[log.before], plan.targets, paired)
    grown = GrownConjunctions(inputs, len(found) + 1, _DEPTH)
    grown._add(found)
    if not 0 < len(core) <= _MOST_SMOOTH:
        return concat(base, grown)
    width = min(len(log) // (2 * ROWS_PER_WEIGHT * log.spec.num_actions), _MOST_FOURIER)
    return concat(base, grown, Selected(inputs, [*core], Fourier(real_space(len(core)), width)))


def _item_features(
    log: EpisodeLog, selecting: Selecting, items: Any
) -> tuple[Featurizer, Selecting]:
    # A label of one item alone, such as its title, would take credit that new items must share.
    log.calibrated(inputs := Identity(log.spec.observation))
    shared, every = (_by_item(inputs, items, log, holders) for holders in (2, 1))
    if not selecting or len(log) < _FEWEST_ROWS:
        return every, selecting
    models = [(shared, True)] + [(every, True)] * (not shared.items.equal(every.items))
    entries = len(log.origins) * shared.num_actions * shared.width
    models += [(shared, False)] * (shared.width <= MOST_UNSELECTED and entries <= _MOST_ENTRIES)
    fits, half = [planned(log, *model) for model in models], log.half()
    losses = []
    for fit in fits:
        one, other = (fit.steps[0].on(x).fit(fits[0].targets).residuals for x in (half, ~half))
        losses.append(other.where(half, one).square()[:, None] / fits[0].targets.var())
    return simplest(dict(zip(models, losses, strict=True)))


def planned(log: EpisodeLog, featurizer: Featurizer, selecting: bool) -> LoggedRegressions:
    """One regression for all steps, with the columns and the targets of a short greedy plan."""
    regressions = LoggedRegressions(log, featurizer, min(log.limit or log.longest, _LOOK_AHEAD))
    regressions.choose_columns(Bonus(), selecting)
    return regressions


def _by_item(encoder: Encoder, items: Any, log: EpisodeLog, holders: int = 1) -> ItemFeatures:
    """A label that was seldom played, or that under `holders` items have, blends the others."""
    layout = column_layout(items)
    described, plays = Identity(layout), log.actions.bincount(minlength=len(items))
    table: Tensor = described(layout.batch(items.set_axis(layout.columns, axis=1)))
    # Centred numbers keep their products with the state's features apart from those features.
    centre, spread = centre_and_spread(table)
    table = table.where(((table == 0) | (table == 1)).all(0), (table - centre) / spread)
    widths = [len(labels or [0]) for labels in layout.labels or ()]
    for indicators, is_labelled in zip(table.split(widths, 1), layout.categorical, strict=True):
        if is_labelled:
            known = plays.to(table) @ indicators
            known *= (known >= FEWEST_ROWS) & (indicators.sum(0) >= holders)
            indicators[indicators @ known == 0] = known / known.sum().clamp(min=1)
    names = [described.name(column) for column in range(described.width)]
    # An indicator of a rare item could only say that it is untried, and pessimism would bury it.
    frequent = (plays >= FEWEST_ROWS).nonzero()[:, 0]
    return ItemFeatures(encoder, table, names, frequent, log.spec.labels or ()).to(encoder.device)


def _conjunctions(
    log: EpisodeLog, values: Tensor, targets: Tensor, paired: list[int]
) -> list[Conjunction]:
    """Those on the rows' `values` [n, d] that explain the `targets` [n].

    An input that matters only in a product has no effect alone for growth to start from. So each
    of the `paired` ones starts as two tests, on either side of its median.
    """
    actions, places, count = (
        one_term_each(log.actions),
        torch.arange(len(log)),
        log.spec.num_actions,
    )
    states = SparseStates(as_sparse(values), places, 0)
    problem = Rows.single(places * count + actions, torch.full_like(places, -1), targets)
    seeds = [
        Rule((Literal(column, *bounds),), -1)
        for column, median in zip(paired, values[:, paired].median(0).values.tolist(), strict=True)
        for bounds in ((-math.inf, median), (median, math.inf))
    ]
    rules, random = [Rule((), action) for action in range(count)], np.random.default_rng(0)
    for _ in range(_ROUNDS):
        regressor = GrownRidge(
            states, problem, count, list(dict.fromkeys([*rules, *seeds])), NextActions()
        )
        grown = regressor.grow(regressor.fit(targets), _MOST_RULES + count, _DEPTH, random, _WORTH)
        fit = regressor.fit(targets)
        weights = regressor.parts(fit.weights)[0]
        residuals = targets - fit.offset - regressor.taken(regressor.general.values(weights))
        former = rules
        rules = [
            _recut(rule, weight, values, actions, residuals)
            for rule, weight in zip(grown, weights.tolist(), strict=True)
        ]
        if set(rules) == set(former):
            break
    return list(dict.fromkeys(rule.conjunction for rule in rules if rule.conjunction))


def _recut(rule: Rule, weight: float, values: Tensor, actions: Tensor, residuals: Tensor) -> Rule:
    """Move each threshold from a quantile to where it fits best, and update the `residuals`."""
    tests = list(rule.conjunction)

    def passes(test: Literal) -> Tensor:
        return (values[:, test.column] >= test.low) & (values[:, test.column] <= test.high)

    for place, test in enumerate(tests):
        others = (actions == rule.action) | (rule.action < 0)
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
    return Rule(tuple(sorted(set(tests))), rule.action)
