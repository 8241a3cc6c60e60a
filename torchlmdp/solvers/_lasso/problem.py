"""A batch of Lasso problems, each on its own few columns: proximal map and duality gap."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The relative rounding error allowed in a gradient. Without it no point could be certified when
# alpha is near zero, the radius is huge, or a column is far larger than the rest.
ROUNDING = 32 * torch.finfo(torch.float64).eps
# An exact fit has an objective of zero, so a gap is measured against at least this share of the
# objective at w = 0.
OBJECTIVE_FLOOR = 1e-6


class Certificate(NamedTuple):
    """Per problem, [t, 1]: the objective, the duality gap, and the gap that `tol` bounds."""

    objective: Tensor
    gap: Tensor
    relative_gap: Tensor


@dataclass(frozen=True)
class Batch:
    """What t problems on s columns each need besides their Gram matrices. All is float64."""

    correlations: Tensor  # [t, s] Xᵀy/n
    squares: Tensor  # [t, s] the Gram diagonal, with 1 for a column of zeros
    energy: Tensor  # [t, 1] ‖y‖²/n
    level: Tensor  # [t, 1] the radius if `ball`, and otherwise alpha
    ball: bool

    def take(self, rows: Tensor) -> "Batch":
        return Batch(
            self.correlations[rows],
            self.squares[rows],
            self.energy[rows],
            self.level[rows],
            self.ball,
        )

    def prox(self, point: Tensor, steps: Tensor) -> Tensor:
        """Apply the penalty's proximal map, or project on the ball, with a step per entry."""
        sizes, multiplier = point.abs(), self.level
        if self.ball:
            order = (sizes / steps).argsort(dim=1, descending=True)
            excess = sizes.gather(1, order).cumsum(dim=1) - self.level
            multipliers = excess / steps.gather(1, order).cumsum(dim=1)
            multiplier = multipliers.amax(dim=1, keepdim=True).clamp_(min=0)
        return self.feasible(sizes.addcmul_(multiplier, steps, value=-1).relu_().copysign_(point))

    def feasible(self, weights: Tensor) -> Tensor:
        return shrink_into_ball(weights, self.level) if self.ball else weights

    def certify(
        self, weights: Tensor, gradient: Tensor, outside: Tensor | None = None
    ) -> Certificate:
        """Bound how far `weights` [t, s] are from optimal, given the loss's `gradient` there.

        `outside` [t, 1] is the largest size of the gradient on all other columns.
        """
        sizes, norms = weights.abs(), self.squares.sqrt()
        length, spread = sizes.sum(dim=1, keepdim=True), (sizes * norms).norm(dim=1, keepdim=True)
        rounding = ROUNDING * (self.energy.sqrt() + spread)
        steepest = (gradient.abs() - rounding * norms).amax(dim=1, keepdim=True).clamp_(min=0)
        if outside is not None:
            steepest = torch.maximum(steepest, outside)
        slope = dot(gradient, weights)
        loss = (self.energy + slope - dot(self.correlations, weights)).clamp_(min=0) / 2
        if self.ball:
            objective, gap = loss, self.level * steepest + slope
        else:
            # The dual point is the residual, shrunk until it is feasible.
            shrink = torch.where(steepest > self.level, self.level / steepest, 1.0)
            objective = loss + self.level * length
            gap = (1 - shrink).square() * loss + self.level * length + shrink * slope
        gap = (torch.minimum(gap, objective) - rounding * spread).clamp_(min=0)
        scale = torch.maximum(objective, OBJECTIVE_FLOOR / 2 * self.energy)
        return Certificate(objective, gap, torch.where(gap == 0, 0.0, gap / scale))


def shrink_into_ball(weights: Tensor, radius: Tensor) -> Tensor:
    length = weights.abs().sum(dim=1, keepdim=True)
    return weights * torch.where(length > radius, radius / length, 1.0)


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Return the rows' inner products, [t, 1]."""
    return (left * right).sum(dim=1, keepdim=True)


def times(gram: Tensor, weights: Tensor) -> Tensor:
    """Multiply `weights` [t, s] by their own Gram matrices [t, s, s], or by a shared one [s, s]."""
    return weights @ gram if gram.ndim == 2 else torch.bmm(weights[:, None], gram)[:, 0]


def take_grams(gram: Tensor, rows: Tensor) -> Tensor:
    """Return the Gram matrices of the problems `rows`, which are sorted and distinct."""
    return gram if gram.ndim == 2 or len(rows) == len(gram) else gram[rows]
