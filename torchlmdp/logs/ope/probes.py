"""Fits that owe nothing to the features, with which to find what those have missed."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchlmdp.features.fourier import Fourier
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import real_space
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import NextActions
from torchlmdp.logs.columns import MOST_UNSELECTED, tested_actions
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.selection.stepwise import select

_MOST_INPUTS, _MOST_ROWS, _FOURIER_FEATURES = 64, 20_000, 64  # They bound the time of a fit.
_NEIGHBOURS, _MOST_NEIGHBOURS = 4, 4096  # The rows that are averaged, and those searched.
_DEPTH, _BINS = 8, 64  # Of a tree, and of the quantiles at which it may split an input.
_PRIOR_ROWS = 10  # A cell's mean is shrunk as if it had so many more rows, all 0.

# From the targets [n] and the rows to learn from, a prediction for every row.
Probe = Callable[[Tensor, Tensor], Tensor]


def held_out(probe: Probe, targets: Tensor, rows: Tensor, half: Tensor) -> Tensor:
    """[n]: each row's prediction from the `rows` on the other side of `half`."""
    return probe(targets, rows & half).where(~half, probe(targets, rows & ~half)) * rows


def residual_probes(
    regressions: LoggedRegressions, residuals: Tensor, used: Tensor
) -> Iterator[Probe]:
    """Tables of the state, the step and the past, and where states are rare, fits on the inputs."""
    log = regressions.log
    pairs, states = log.before * log.spec.num_actions + log.actions, torch.zeros_like(log.steps)
    for step, each in enumerate(regressions.distinct):
        cells = each.regressor.rows.pairs if each.tabular else log.actions[each.members]
        states[each.members] = cells * log.longest + step
    yield _table(states, log.steps)
    yield _table(states, (states.roll(1) + 1) * (log.steps > 0))
    if len(log.origins) * 4 <= len(log):
        heads = log.steps * (not regressions.pooled)
        yield _table(pairs, heads)
        yield _table(log.before, heads)
        yield _table(pairs, (pairs.roll(1) + 1) * (log.steps > 0))
    if log.states_recur:
        return
    rows = _thinned(used, _MOST_ROWS)
    actions = tested_actions(log.actions[rows]).unique(return_inverse=True)[1]
    past = residuals.roll(1) * (log.steps > 0)
    inputs = _inputs(log, rows, residuals, actions, _MOST_INPUTS)
    inputs = torch.cat([inputs, past[rows, None].float()], 1)
    yield _tree(inputs, rows, actions)
    first = regressions.steps[0]
    if log.spec.observation.size > _MOST_INPUTS and regressions.pooled and not first.tabular:
        inputs = torch.cat([inputs, first.taken(rows, _MOST_INPUTS)], 1)
    yield _smooth(inputs, rows, actions)


def observation_probes(log: EpisodeLog, targets: Tensor, used: Tensor) -> list[Probe]:
    """A tree and nearest neighbours, which see the observation and the step but not the action."""
    rows = _thinned(used, _MOST_NEIGHBOURS)
    together = torch.zeros_like(rows)
    inputs = _inputs(log, rows, targets, together, MOST_UNSELECTED)
    return [_tree(inputs, rows, together), _neighbours(inputs, rows)]


def _thinned(used: Tensor, most: int) -> Tensor:
    rows = used.nonzero()[:, 0]
    return rows[:: -(-len(rows) // most)]


def _inputs(log: EpisodeLog, rows: Tensor, targets: Tensor, groups: Tensor, most: int) -> Tensor:
    """[rows, d]: the step, and the observation or the `most` entries that predict `targets` [n]."""
    seen, space = log.observations(log.before[rows]), log.spec.observation
    inputs = Identity(space)(seen.to_dense()) if space.size <= most else seen.flatten(1).float()
    if inputs.shape[1] > most:
        # So strict a choice is evidence by itself, and it does no harm that it sees both halves.
        found = select(inputs, targets[rows], groups, strictness=6).columns
        inputs = inputs.index_select(1, found[:most])
    return torch.cat([inputs.to_dense(), log.steps[rows, None].float()], 1)


def _table(first: Tensor, second: Tensor) -> Probe:
    """The mean target of the rows that agree in both, shrunk where they are few."""
    cells = (first * (second.max() + 1) + second).unique(return_inverse=True)[1]

    def probe(targets: Tensor, learned: Tensor) -> Tensor:
        sizes = cells.bincount(learned.double()) + _PRIOR_ROWS
        return (cells.bincount(targets * learned) / sizes)[cells]

    return probe


def _tree(inputs: Tensor, rows: Tensor, groups: Tensor) -> Probe:
    """A regression tree for each group. A node adds its mean error, less what chance explains."""
    count, width = inputs.shape
    edges = inputs.sort(0).values[torch.arange(1, _BINS) * count // _BINS]
    bins = torch.searchsorted(edges.T.contiguous(), inputs.T.contiguous()).T
    slots = bins + _BINS * torch.arange(width)

    def split(nodes: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
        """Each row's node after the splits that lower the squared error most."""
        places, size = (nodes[:, None] * width * _BINS + slots).flatten(), int(nodes.max()) + 1
        sums, sizes = (
            places.bincount(each.repeat_interleave(width), size * width * _BINS)
            .view(size, width, _BINS)
            .cumsum(2)
            for each in (errors, weights)
        )
        gains = sums.square() / (sizes + _PRIOR_ROWS)
        gains += (sums[..., -1:] - sums).square() / (sizes[..., -1:] - sizes + _PRIOR_ROWS)
        best = gains.flatten(1).argmax(1)[nodes]
        right = bins.gather(1, best[:, None] // _BINS)[:, 0] > best % _BINS
        large = sizes[nodes, 0, -1] > 2 * _PRIOR_ROWS
        return (2 * nodes + (right & large)).unique(return_inverse=True)[1]

    def probe(targets: Tensor, learned: Tensor) -> Tensor:
        guesses, nodes, weights = torch.zeros_like(targets), groups, learned[rows].double()
        errors = targets[rows] * weights
        chance = torch.tensor(width * _BINS).log() * errors.square().sum() / (weights.sum() + 1)
        for depth in range(_DEPTH):
            if depth == _DEPTH // 2 and not guesses.any():
                break
            nodes = split(nodes, errors, weights)
            sums, sizes = nodes.bincount(errors), nodes.bincount(weights) + 1
            real = (1 - chance * sizes / sums.square()).clamp(min=0).nan_to_num()
            change = (real * sums / sizes)[nodes]
            guesses[rows] += change
            errors = errors - change * weights
        return guesses

    return probe


def _neighbours(inputs: Tensor, rows: Tensor) -> Probe:
    """The mean target of the nearest rows, in units of each input's spread."""
    inputs = Standardizer.by_spread(inputs)(inputs)[:, :-1]

    def probe(targets: Tensor, learned: Tensor) -> Tensor:
        guesses, known = torch.zeros_like(targets), learned[rows]
        if known.sum() >= _NEIGHBOURS:
            nearest = torch.cdist(inputs, inputs[known]).topk(_NEIGHBOURS, largest=False).indices
            guesses[rows] = targets[rows[known]][nearest].mean(1)
        return guesses

    return probe


def _smooth(inputs: Tensor, rows: Tensor, actions: Tensor) -> Probe:
    """A ridge fit for each action, on the inputs, their squares and Fourier features of them."""
    inputs = Standardizer.by_spread(inputs)(inputs)[:, :-1].clamp(-4, 4)
    fourier = Fourier(real_space(inputs.shape[1]), _FOURIER_FEATURES, 0.7)
    features = torch.cat([inputs, inputs.square(), fourier(inputs)], 1)[:, None]
    count, ones = int(actions.max()) + 1, torch.ones(len(rows), dtype=torch.float64)
    pairs = torch.arange(len(rows)) * count + actions
    problem = Rows(pairs, pairs, ones, ones, ones)
    ridge = Ridge(features, problem, count, 1.0, NextActions(), Standardizer.by_range)

    def probe(targets: Tensor, learned: Tensor) -> Tensor:
        guesses = torch.zeros_like(targets)
        if learned[rows].any():
            fit = ridge.weighted(learned[rows].double()).fit(targets[rows])
            guesses[rows] = targets[rows] - fit.residuals
        return guesses

    return probe
