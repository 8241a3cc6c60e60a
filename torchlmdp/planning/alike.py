"""Tests of whether a task's steps follow the same rules, so that they can share their data."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torchlmdp.data.steps import Rows
from torchlmdp.heads.values import Standardizer
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.ridge import Ridge

# In standard deviations: how much the steps must differ before they are held to differ.
_SIGNIFICANT = 5.0
# Dense steps are shared only if planning on all their features at every step reads this little.
_SHARED_ENTRIES = 2**31


def counts_agree(rows: Rows, cells: Tensor) -> bool:
    """Whether states recur across steps, with no sign that the step changes what follows.

    If it does, outcomes at one step resemble each other more than the pair's other outcomes.
    `cells` [n] numbers each row's step and pair, in order.
    """
    cells, cell = cells.unique_consecutive(return_inverse=True)
    pairs, pair = rows.pairs.unique(return_inverse=True)
    if len(cells) == len(pairs):
        return False

    def total(groups: Tensor, amounts: Tensor | float) -> Tensor:
        return groups.bincount(rows.counts * amounts)

    # The next state enters through arbitrary scores, which differ between any two states.
    scores = [((rows.after + 2.0).double() * rate).square().sin() for rate in (1.7, 2.9)]
    for outcome in rows.rewards, *scores:
        errors = outcome - (total(pair, outcome) / total(pair, 1))[pair]
        squares = errors.square() + rows.scatter * (outcome is rows.rewards)
        variance = (total(pair, squares) / total(pair, 1))[pair]
        precision = torch.where(variance > 1e-12 * outcome.square(), 1 / variance, 0)
        own = total(cell, squares * precision)
        products = (total(cell, errors * precision.sqrt()).square() - own).sum()
        deviation = (2 * own.square() * (1 - 1 / total(cell, 1))).sum().sqrt()
        if products > _SIGNIFICANT * deviation + 1e-6:
            return False
    return True


def pooling_predicts(pairs: Tensor, after: Tensor, steps: Tensor) -> bool:
    """Whether states recur across steps, and all steps predict a left-out row as well as its own.

    They must also beat its step alone, since steps with few rows for each state predict too badly
    to be a bar. The tensors are [n]. The score is Brier's, for the next state.
    """

    def score(groups: Tensor) -> float:
        groups = groups.unique(return_inverse=True)[1]
        outcomes = (groups * (after.max() + 2) + after + 1).unique(return_inverse=True)[1]
        others, same = groups.bincount()[groups] - 1, outcomes.bincount()[outcomes] - 1
        squares = groups.bincount((same + 1).double())[groups] - 2 * same - 1
        return float((2 * same / others.clamp(min=1) - squares / others.clamp(min=1) ** 2).sum())

    cells = pairs * (steps.max() + 1) + steps
    recur = len(cells.unique()) > len(pairs.unique())
    return recur and score(pairs) >= max(score(cells), score(steps))


def most_shared(steps: int) -> int:
    """The most feature values that `shared_ridge` takes on. It holds about five copies of them."""
    return _SHARED_ENTRIES // max(steps, 32)


def shared_ridge(regressors: Sequence[Ridge], shared: Ridge) -> Ridge | None:
    """The empty `shared`, filled with all steps' rows, if that predicts left-out ones no worse."""
    sizes, actions = [each.shape[0] for each in regressors], shared.shape[1]
    entries = sum(sizes) * regressors[0].q.bonus.dim * actions // regressors[0].q.bonus.blocks
    if len(sizes) < 2 or entries > most_shared(len(sizes)):
        return None
    states = torch.cat([each.states for each in regressors])
    masks = [each.options.legal for each in regressors if each.options.legal is not None]
    rows = Rows(*map(torch.cat, zip(*(each.rows for each in regressors), strict=True)))
    steps = torch.repeat_interleave(torch.tensor(sizes, device=states.device))
    edges = steps.new_tensor([0, *accumulate(sizes)])
    # The last step's episodes may have ended by the clock, so its rows only serve as a test.
    inner = steps < len(sizes) - 1
    after = torch.where(inner & (rows.after >= 0), rows.after + edges[steps + 1], -1)
    joined = rows._replace(pairs=rows.pairs + edges[steps] * actions, after=after)
    shared.add(states, torch.cat(masks) if masks else None, joined._replace(counts=inner.double()))
    # The next state enters through arbitrary mixtures of its features.
    scaled = Standardizer.by_range(states)(states).flatten(1)
    mixtures = torch.randn(scaled.shape[1], 3, generator=torch.Generator().manual_seed(0))
    scores = torch.nn.functional.pad(scaled @ mixtures.to(scaled), (0, 0, 0, 1)).double()
    for outcome in rows.rewards, *scores[after].unbind(1):
        tested = 1.0 if outcome is rows.rewards else inner
        parts = zip(regressors, outcome.split(sizes), strict=True)
        apart = torch.cat([_left_out_errors(each, own) for each, own in parts])
        losses = (_left_out_errors(shared, outcome) - apart) * tested
        # Step by step, since one step that differs, such as the last, is reason enough.
        negligible = 1e-4 * (outcome - outcome.mean()).square().sum()
        deviations = steps.bincount(losses.square()).sqrt() + negligible
        if (
            losses.sum() > 2.5 * deviations.norm()
            or (steps.bincount(losses) > 3 * deviations).any()
        ):
            return None
    return shared


def _left_out_errors(regressor: Linear, targets: Tensor) -> Tensor:
    """[n]: each row's squared error in the fit to all the others."""
    influence = regressor.taken(regressor.leverages) * regressor.rows.counts
    return (regressor.fit(targets).residuals / (1 - influence).clamp(min=1e-4)).square()
