"""Quick checks on a modest number of inputs, for what tests of one input at a time miss."""

import torch
from torch import Tensor

from torchlmdp.matrices.columns import unit_columns
from torchlmdp.selection.dependence import evidence_threshold

_MOST_ACTIONS = 16  # Whose rewards are searched for pairs.


def left_out_errors(features: Tensor, targets: Tensor, blocks: Tensor | None) -> Tensor:
    """[n]: each row's error in a ridge fit to the others, at the ridge that makes these least.

    Rows with the same value of `blocks` [n] form a regression of their own, with an intercept.
    """
    columns, targets = unit_columns(features).double(), targets.double()
    ridges = torch.logspace(-4, 2, 7, dtype=torch.float64)
    errors = (targets - targets.mean())[:, None].repeat(1, len(ridges))
    for block in [None] if blocks is None else blocks.unique():
        rows = torch.ones_like(targets, dtype=torch.bool) if blocks is None else blocks == block
        if int(torch.as_tensor(rows).sum()) > 1:
            design, centred = (x[rows] - x[rows].mean(0) for x in (columns, targets))
            basis, sizes, _ = torch.linalg.svd(design, full_matrices=False)
            shares = sizes[:, None].square() / (sizes[:, None].square() + ridges)
            residuals = centred[:, None] - basis @ (shares * (basis.T @ centred)[:, None])
            errors[rows] = residuals / (1 - 1 / len(design) - basis.square() @ shares).clamp(
                min=1e-6
            )
    return errors[:, errors.square().sum(0).argmin()]


def predicts_better(errors: Tensor, rivals: Tensor) -> bool:
    """Whether the squares of `errors` [n] are below those of `rivals` by two standard errors."""
    gains = rivals.square() - errors.square()
    return bool(gains.sum() > 2 * gains.norm())


def joint_inputs(inputs: Tensor, errors: Tensor, actions: Tensor, episodes: Tensor) -> list[int]:
    """The inputs [n, d] whose product with another, or with itself, follows an action's `errors`.

    This finds effects such as an exclusive or, of which neither input shows a sign alone. Steps
    of one episode are not independent, so evidence is summed within each of `episodes` [n] first.
    """
    columns, found = unit_columns(inputs) * len(inputs) ** 0.5, set()
    common = actions.bincount().argsort(descending=True, stable=True)[:_MOST_ACTIONS]
    bar = evidence_threshold(len(common) * inputs.shape[1] ** 2)
    for action in common:
        rows = actions == action
        taken, weights = columns[rows], errors[rows].float()
        products = taken.T @ (taken * weights[:, None])
        spreads = taken.square().T @ (taken * weights[:, None]).square()
        for first, second in (products.square() > bar * spreads).triu().nonzero().tolist():
            sums = episodes[rows].bincount(taken[:, first] * taken[:, second] * weights)
            if sums.sum().square() > bar * sums.square().sum():
                found |= {first, second}
    return sorted(found)
