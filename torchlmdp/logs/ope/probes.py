"""Fits that owe nothing to the features, with which to find what those have missed."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchlmdp.features.fourier import Fourier
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import real_space
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.logs.columns import MOST_UNSELECTED, tested_actions
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.selection.stepwise import select

_MOST_INPUTS, _MOST_ROWS, _FOURIER_FEATURES = 64, 20_000, 64  # They bound the time of a fit.
_NEIGHBOURS, _MOST_NEIGHBOURS = 4, 4096  # The rows that are averaged, and those searched.
_DEPTH, _BINS = 8, 64  # Of a tree, and of the quantiles at which it may cut an input.
_PRIOR_ROWS = 10  # A cell's mean is shrunk as if it had so many more rows, all 0.

# Some of the log's rows, and a fit: from their targets and those to learn from, a guess for each.
Probe = tuple[Tensor | slice, Callable[[Tensor, Tensor], Tensor]]


def held_out(probe: Probe, targets: Tensor, tested: Tensor, half: Tensor) -> Tensor:
    """[n]: each `tested` row's guess from those on the other side of `half`, and otherwise 0."""
    (rows, fit), guesses = probe, torch.zeros_like(targets)
    one, other = (fit(targets[rows], (tested & side)[rows]) for side in (half, ~half))
    guesses[rows] = other.where(half[rows], one)
    return guesses * tested


def residual_probes(
    regressions: LoggedRegressions, residuals: Tensor, used: Tensor
) -> Iterator[Probe]:
    """Tables of the state, the step and the past, and where states are rare, fits on the inputs."""
    log, first = regressions.log, regressions.steps[0]
    pairs, cells = log.before * log.spec.num_actions + log.actions, torch.zeros_like(log.steps)
    for step, each in enumerate(regressions.distinct):
        own = each.regressor.rows.pairs if each.tabular else log.actions[each.members]
        cells[each.members] = own * log.longest + step
    yield _table(cells, log.steps)
    yield _table(cells, (cells.roll(1) + 1) * (log.steps > 0))
    if len(log.origins) * 4 <= len(log):
        yield _table(pairs, log.steps * (not regressions.pooled))
        yield _table(log.before, log.steps * (not regressions.pooled))
        yield _table(pairs, (pairs.roll(1) + 1) * (log.steps > 0))
    if log.states_recur:
        return
    rows = _thinned(used, _MOST_ROWS)
    actions, past = tested_actions(log.actions[rows]), residuals.roll(1) * (log.steps > 0)
    inputs = _inputs(log, rows, residuals, actions, _MOST_INPUTS)
    inputs = torch.cat([inputs, past[rows, None].float()], 1)
    yield _tree(inputs, rows, actions)
    if log.spec.observation.size > _MOST_INPUTS and regressions.pooled and not first.tabular:
        selected = first.whole.states[first.cells[rows], :, :_MOST_INPUTS].mean(1)
        inputs = torch.cat([inputs, selected.float()], 1)
    yield _smooth(inputs, rows, actions)


def observation_probes(log: EpisodeLog, targets: Tensor, used: Tensor) -> list[Probe]:
    """A tree and nearest neighbours, which see the observation and the step but not the action."""
    rows = _thinned(used, _MOST_NEIGHBOURS)
    inputs = _inputs(log, rows, targets, None, MOST_UNSELECTED)
    scaled = Standardizer.by_spread(inputs)(inputs)[:, :-1]

    def neighbours(targets: Tensor, known: Tensor) -> Tensor:
        count = min(_NEIGHBOURS, int(known.sum()))
        nearest = torch.cdist(scaled, scaled[known]).topk(count, largest=False).indices
        return targets[known][nearest].sum(1) / _NEIGHBOURS

    return [_tree(inputs, rows, 0 * rows), (rows, neighbours)]


def _thinned(used: Tensor, most: int) -> Tensor:
    rows = used.nonzero()[:, 0]
    return rows[:: -(-len(rows) // most)]


def _inputs(
    log: EpisodeLog, rows: Tensor, targets: Tensor, groups: Tensor | None, most: int
) -> Tensor:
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

    def means(targets: Tensor, known: Tensor) -> Tensor:
        sizes = cells.bincount(known.double()) + _PRIOR_ROWS
        return (cells.bincount(targets * known) / sizes)[cells]

    return slice(None), means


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

    def grow(targets: Tensor, known: Tensor) -> Tensor:
        guesses, nodes, weights = torch.zeros_like(targets), groups, known.double()
        errors = targets * weights
        chance = torch.tensor(width * _BINS).log() * errors.square().sum() / (weights.sum() + 1)
        for depth in range(_DEPTH):
            if depth == _DEPTH // 2 and not guesses.any():
                break
            nodes = split(nodes, errors, weights)
            sums, sizes = nodes.bincount(errors), nodes.bincount(weights) + 1
            real = (1 - chance * sizes / sums.square()).clamp(min=0).nan_to_num()
            change = (real * sums / sizes)[nodes]
            guesses += change
            errors = errors - change * weights
        return guesses

    return rows, grow


def _smooth(inputs: Tensor, rows: Tensor, actions: Tensor) -> Probe:
    """A ridge fit for each action, on the inputs, their squares and Fourier features of them."""
    inputs = Standardizer.by_spread(inputs)(inputs)[:, :-1].clamp(-4, 4)
    fourier = Fourier(real_space(inputs.shape[1]), _FOURIER_FEATURES, 0.7)
    features = torch.cat([inputs, inputs.square(), fourier(inputs)], 1)
    features = Standardizer.by_range(features)(features)
    head = RidgeQ(features.shape[1], blocks=int(actions.max()) + 1)

    def ridge(targets: Tensor, known: Tensor) -> Tensor:
        weights = head.regress(features[known], targets[known, None], actions[known])
        return (features * weights[actions, :, 0]).sum(1).double()

    return rows, ridge
