"""Mehrotra's interior-point method on a batch of small Lasso problems.

It takes over where proximal gradient is slow, as its iteration count hardly depends on the
conditioning. It writes w = p − q with p, q ≥ 0, whose duals are λ + g and λ − g for the gradient g.
In the penalised form λ is alpha. In the ball form it is the dual of the slack radius − Σ(p + q).
"""

import torch
from torch import Tensor

from torchlmdp.solvers._lasso.problem import Batch, dot, take_grams, times

# Added to the Newton system's diagonal, relative to it, so that singular designs still factor.
JITTER = 1e-13


def interior_point(
    batch: Batch, gram: Tensor, incumbent: Tensor, tol: float, limit: int
) -> tuple[Tensor, int]:
    """Return weights [t, s], with gaps no worse than the `incumbent`'s, and the iterations."""
    best = incumbent.clone()
    best_gap = batch.certify(best, times(gram, best) - batch.correlations).relative_gap
    rows = torch.arange(len(best), device=best.device)
    weights, (primal, dual) = torch.zeros_like(best), _centre(batch)
    used = 0
    while len(rows) and used < limit:
        newton = _Newton(batch, gram, weights, primal, dual)
        weights, primal, dual = newton.step()
        used += 1
        # A barrier stiffer than the loss marks a weight that is on its way to zero.
        sparse = batch.feasible(weights * (newton.barrier < batch.squares))
        gap = batch.certify(sparse, times(gram, sparse) - batch.correlations).relative_gap
        better = gap < best_gap[rows]
        best[rows] = torch.where(better, sparse, best[rows])
        best_gap[rows] = torch.where(better, gap, best_gap[rows])
        going = ((best_gap[rows] > tol) & gap.isfinite()).nonzero()[:, 0]
        if len(going) < len(rows):
            batch, gram, rows = batch.take(going), take_grams(gram, going), rows[going]
            weights, primal, dual = weights[going], primal[going], dual[going]
    return best, used


def _centre(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a centred start: (p, q), then the slack in the ball form; and their duals."""
    count = 2 * batch.squares.shape[1] + batch.ball
    if batch.ball:
        multiplier = count * batch.energy / batch.level
    else:
        # Alpha = 0 leaves no interior, so it is raised to a value that rounding cannot see.
        least = 1e-20 * (batch.energy * batch.squares.amin(dim=1, keepdim=True)).sqrt()
        multiplier = torch.maximum(batch.level, least)
    return (batch.energy / multiplier).repeat(1, count), multiplier.repeat(1, count)


class _Newton:
    """One factored Newton system. Eliminating p, q and the duals leaves Gram + diag(barrier)."""

    def __init__(
        self, batch: Batch, gram: Tensor, weights: Tensor, primal: Tensor, dual: Tensor
    ) -> None:
        self.ball, self.weights, self.primal, self.dual = batch.ball, weights, primal, dual
        self.width = weights.shape[1]
        self.up, self.down, self.spare = self._split(primal / dual)
        self.barrier = (self.up + self.down).reciprocal()
        system = gram.expand(len(weights), -1, -1).clone()
        system.diagonal(dim1=1, dim2=2).add_(self.barrier + JITTER * batch.squares)
        self.factor = torch.linalg.cholesky_ex(system).L
        (p, q, _), (above, below, _) = self._split(primal), self._split(dual)
        # w is carried apart from p − q, which cancels badly when λ is small.
        self.drift = p - q - weights
        self.residual = times(gram, weights) - batch.correlations - (above - below) / 2
        if self.ball:
            self.border = self.barrier * (self.up - self.down)
            self.border_solution = self._solve(self.border)
            self.pivot = (
                self.spare
                + 4 * dot(self.up * self.barrier, self.down)
                + dot(self.border, self.border_solution)
            )

    def step(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights, primal and dual variables after a predictor and a corrector."""
        products = self.primal * self.dual
        _, primal, dual = self._direction(-products)
        length = self._longest(primal, dual)
        now = products.mean(dim=1, keepdim=True)
        predicted = ((self.primal + length * primal) * (self.dual + length * dual)).mean(1, True)
        aim = now * (predicted / now).clamp(0.1, 1.0) ** 3
        weights, primal, dual = self._direction(aim - products - length * primal * dual)
        length = 0.99 * self._longest(primal, dual)
        return (
            self.weights + length * weights,
            self.primal + length * primal,
            self.dual + length * dual,
        )

    def _direction(self, change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the direction that changes primal·dual by `change`, to first order."""
        free = change / self.dual
        free_up, free_down, free_spare = self._split(free)
        shift = free_up - free_down + self.drift
        weights = self._solve(self.barrier * shift - self.residual)
        if self.ball:
            total = (free_up + free_down).sum(dim=1, keepdim=True) + free_spare
            multiplier = (total + dot(self.border, weights - shift)) / self.pivot
            weights = weights - multiplier * self.border_solution
            gradient = self.barrier * (shift - weights) - multiplier * self.border
            dual = torch.cat([multiplier + gradient, multiplier - gradient, multiplier], dim=1)
        else:
            gradient = self.barrier * (shift - weights)
            dual = torch.cat([gradient, -gradient], dim=1)
        return weights, free - dual * self.primal / self.dual, dual

    def _longest(self, primal: Tensor, dual: Tensor) -> Tensor:
        """Return the longest step [t, 1], up to 1, that keeps every variable nonnegative."""
        fastest = torch.minimum(primal / self.primal, dual / self.dual).amin(dim=1, keepdim=True)
        return -1 / fastest.clamp(max=-1)

    def _solve(self, values: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, values[..., None], upper=False)
        return torch.linalg.solve_triangular(self.factor.mT, half, upper=True)[..., 0]

    def _split(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([self.width, 2 * self.width], dim=1)
