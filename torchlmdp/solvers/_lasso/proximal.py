"""Accelerated proximal gradient (FISTA) on a batch of small Lasso problems."""

import torch
from torch import Tensor

from torchlmdp.solvers._lasso.problem import Batch, dot, take_grams, times

FIRST_BURST = 16


def proximal_gradient(
    batch: Batch, gram: Tensor, start: Tensor, tol: float, limit: int
) -> tuple[Tensor, Tensor, int]:
    """Return weights [t, s], the indices of the problems still unsolved, and the iterations."""
    weights = start.clone()
    rows = torch.arange(len(start), device=start.device)
    curvature = torch.full_like(batch.level, 1.2)
    used = 0
    while len(rows) and used < limit:
        # Solved problems leave between bursts. Bursts double, so little momentum is lost.
        length = min(max(FIRST_BURST, used), limit - used)
        point, gradient, curvature = _burst(batch, gram, weights[rows], curvature, length)
        weights[rows] = point
        used += length
        unsolved = (batch.certify(point, gradient).relative_gap > tol).nonzero()[:, 0]
        batch, gram = batch.take(unsolved), take_grams(gram, unsolved)
        rows, curvature = rows[unsolved], curvature[unsolved]
    return weights, rows, used


def _burst(
    batch: Batch, gram: Tensor, point: Tensor, curvature: Tensor, length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Take `length` steps. Return the point, its gradient and the curvature bound [t, 1]."""
    gradient = times(gram, point) - batch.correlations
    ahead, ahead_gradient = point, gradient
    age = torch.zeros_like(curvature)
    for _ in range(length):
        # Steps inverse to the Gram diagonal make the method blind to the columns' scales.
        steps = (curvature * batch.squares).reciprocal_()
        move = batch.prox(torch.addcmul(ahead, steps, ahead_gradient, value=-1), steps).sub_(ahead)
        change, scaled = times(gram, move), move * batch.squares
        met = (dot(move, change) / dot(move, scaled)).nan_to_num_(nan=0.0, posinf=0.0)
        # A step that meets more curvature than it assumed is taken back, and the bound raised.
        safe = met <= curvature
        curvature = torch.where(safe, curvature, 1.2 * met)
        new = torch.where(safe, ahead + move, point)
        new_gradient = torch.where(safe, ahead_gradient + change, gradient)
        # Momentum restarts whenever it points uphill.
        age = (age + 1) * (dot(scaled, new - point) > 0)
        reach = 1 + age / (age + 3)
        ahead, ahead_gradient = point.lerp(new, reach), gradient.lerp(new_gradient, reach)
        point, gradient = new, new_gradient
    return point, times(gram, point) - batch.correlations, curvature
