"""Tests of whether a task's steps follow the same rules, so that they can share their data."""

import torch
from torch import Tensor

from torchlmdp.heads.regression import Linear
from torchlmdp.matrices.rows import Rows

# In standard deviations: how much the steps must differ before they are held to differ.
_SIGNIFICANT = 5.0
_MOST_GROUPS = 12


def counts_agree(rows: Rows, steps: Tensor) -> bool:
    """Whether states recur across steps, with no sign that the step changes what follows.

    If it does, outcomes at one step resemble each other more than the pair's other outcomes.
    `steps` [n] are the rows' steps.
    """
    rows = rows._replace(rewards=rows.rewards - rows.rewards[0])  # An offset would hide the noise.
    pairs, pair = rows.pair_numbers().unique(return_inverse=True)
    cells, cell = (steps * len(pairs) + pair).unique(return_inverse=True)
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
        cell_squares = total(cell, squares * precision)
        products = (total(cell, errors * precision.sqrt()).square() - cell_squares).sum()
        deviation = (2 * cell_squares.square() * (1 - 1 / total(cell, 1))).sum().sqrt()
        if products > _SIGNIFICANT * deviation + 1e-6:
            return False
    return True


def fits_agree(pooled: Linear, steps: Tensor, inner: Tensor, scores: Tensor) -> bool:
    """Whether one fit to all steps predicts left-out rows no worse than a fit to each step does.

    `steps` [n] are the rows' steps. Only the `inner` [n] rows show where they lead, and only they
    count in the pooled fit. `scores` [m, k] are arbitrary functions of the states, through which
    the next state enters.
    """
    rows = pooled.rows
    arrivals = torch.nn.functional.pad(scores, (0, 0, 0, 1))[rows.after]
    outcomes = torch.cat([rows.rewards[:, None], arrivals], 1)
    losses = _left_out_errors(pooled.weighted(inner.double()), outcomes)
    # A long horizon's steps are tested in runs. The last stands alone, as it most often differs.
    last = int(steps.max())
    groups = (steps * min(last, _MOST_GROUPS) // max(last, 1)).unique(return_inverse=True)[1]
    for group in groups.unique():
        members = groups == group
        losses[members] -= _left_out_errors(pooled.weighted(members.double()), outcomes)[members]
    losses[:, 1:] *= inner[:, None]

    def by_group(amounts: Tensor) -> Tensor:
        return amounts.new_zeros(len(groups.unique()), amounts.shape[1]).index_add_(
            0, groups, amounts
        )

    negligible = 1e-4 * (outcomes - outcomes.mean(0)).square().sum(0)
    deviations = by_group(losses.square()).sqrt() + negligible
    all_differ = losses.sum(0) > 2.5 * deviations.norm(dim=0)
    return not (all_differ.any() or (by_group(losses) > 3 * deviations).any())


def _left_out_errors(regressor: Linear, targets: Tensor) -> Tensor:
    """[n, k]: each row's squared error in the fit to all the others."""
    rows = regressor.rows
    # Fitted jointly, a row's terms each take up a part of its error.
    influence = regressor.taken(regressor.leverages) * rows.counts * rows.pairs[0].numel()
    return (regressor.fit(targets).residuals / (1 - influence[:, None]).clamp(min=1e-4)).square()
