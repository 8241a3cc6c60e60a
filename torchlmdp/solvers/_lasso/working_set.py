"""The Lasso's outer loop: solve on a few columns per target, check all columns, and repeat."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.solvers._lasso.design import CHUNK, Design
from torchlmdp.solvers._lasso.interior import interior_point
from torchlmdp.solvers._lasso.problem import Batch, shrink_into_ball, take_grams
from torchlmdp.solvers._lasso.proximal import proximal_gradient

LEAST_WIDTH = 32
INTERIOR_ITERATIONS = 60
# Rounds in which a target's objective does not fall, before it is given up as rounding-bound.
STALLS = 4


class Outcome(NamedTuple):
    """Weights [t, d], and for each target its duality gap, convergence and iterations, [t]."""

    weights: Tensor
    gaps: Tensor
    converged: Tensor
    iterations: Tensor


@dataclass(frozen=True)
class _Group:
    """Targets whose working sets have one width."""

    rows: Tensor  # [t] which targets
    columns: Tensor  # [t, s]
    weights: Tensor  # [t, s]
    squares: Tensor  # [t, s] the Gram diagonal


class WorkingSets:
    """Solves the Lasso for `targets` [t, n], with `level` [t] as alpha, or as radius if `ball`."""

    def __init__(
        self, design: Design, targets: Tensor, level: Tensor, ball: bool, tol: float, limit: int
    ) -> None:
        self.design, self.level, self.ball = design, level[:, None], ball
        self.tol, self.limit = tol, limit
        self.correlations = design.correlate(targets)
        self.energy = targets.square().mean(dim=1, keepdim=True)
        self.objective = torch.full_like(level, torch.inf)
        self.stalls = torch.zeros_like(level, dtype=torch.long)
        self.outcome = Outcome(
            weights=torch.zeros_like(self.correlations),
            gaps=torch.zeros_like(level),
            converged=torch.zeros_like(level, dtype=torch.bool),
            iterations=torch.zeros_like(self.stalls),
        )

    def solve(self, start: Tensor | None) -> Outcome:
        """Run from zero, or from `start` [t, d]."""
        pending = [self._first_group(start)]
        while pending:
            pending += [self._improve(*choice) for choice in self._review(pending.pop())]
        return self.outcome

    def _first_group(self, start: Tensor | None) -> _Group:
        rows = torch.arange(len(self.level), device=self.level.device)
        if start is None:
            weights = torch.zeros_like(self.level)
            return _Group(rows, weights.long(), weights, torch.zeros_like(weights))
        # Some solution has at most n nonzeros, so a far denser start only costs memory.
        width = int((start != 0).sum(dim=1).max().clamp(1, 2 * self.design.samples + LEAST_WIDTH))
        columns = start.abs().topk(width, dim=1, sorted=False).indices
        weights = start.gather(1, columns)
        if self.ball:
            weights = shrink_into_ball(weights, self.level)
        return _Group(rows, columns, weights, torch.zeros_like(weights))

    def _batch(self, rows: Tensor, columns: Tensor, squares: Tensor) -> Batch:
        correlations = self.correlations[rows[:, None], columns]
        return Batch(correlations, squares, self.energy[rows], self.level[rows], self.ball)

    def _review(self, group: _Group) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Record the finished targets. Return the others' rows, next columns and weights there."""
        rows, columns, weights, outcome = group.rows, group.columns, group.weights, self.outcome
        correlations = self.correlations
        if len(rows) < len(correlations):
            correlations = correlations[rows]
        if weights.any():
            gradient = self.design.gradient(columns, weights, correlations)
        else:
            gradient = -correlations
        inside = gradient.gather(1, columns)
        scores = gradient.abs_().scatter_(1, columns, 0.0)
        certificate = self._batch(rows, columns, group.squares).certify(
            weights, inside, outside=scores.amax(dim=1, keepdim=True)
        )
        objective, gaps, relative_gaps = (part[:, 0] for part in certificate)
        stalled = ~(objective < self.objective[rows])
        self.stalls[rows] += stalled
        self.objective[rows] = torch.minimum(objective, self.objective[rows])
        outcome.gaps[rows], outcome.converged[rows] = gaps, relative_gaps <= self.tol
        done = outcome.converged[rows] | (outcome.iterations[rows] >= self.limit)
        done |= self.stalls[rows] >= STALLS
        outcome.weights[rows[done, None], columns[done]] = weights[done]

        # A warm start that is worse than zero can be so large that rounding swamps every step.
        weights = weights * (objective[:, None] <= self.energy[rows] / 2)
        nonzero = weights != 0
        scores.scatter_(1, columns, inside.abs_().masked_fill_(nonzero, torch.inf))
        wanted = (2 * nonzero.sum(dim=1)).clamp(min=LEAST_WIDTH)
        wanted = torch.where(stalled, wanted.clamp(min=2 * columns.shape[1]), wanted)
        widths = wanted.double().log2().ceil().exp2().long().masked_fill(done, 0)
        # Near the full width, one Gram matrix shared by all targets is faster.
        widths[2 * widths > self.design.dim] = self.design.dim
        choices = []
        for width in widths[widths > 0].unique().tolist():
            members = (widths == width).nonzero()[:, 0]
            ranked = scores if len(members) == len(scores) else scores[members]
            if width == self.design.dim:
                chosen = torch.arange(width, device=rows.device).expand(len(members), -1)
            else:
                chosen = ranked.topk(width, dim=1, sorted=False).indices
            # The scores are spent, so their memory carries the weights over to the new columns.
            ranked.scatter_(1, chosen, 0.0).scatter_(1, columns[members], weights[members])
            choices.append((rows[members], chosen, ranked.gather(1, chosen)))
        return choices

    def _improve(self, rows: Tensor, columns: Tensor, weights: Tensor) -> _Group:
        """Solve each target on its working set."""
        width = columns.shape[1]
        size = self.design.batch_size(width)
        squares = torch.empty_like(weights)
        # Tighter than the outer test, so that a solved working set passes it despite rounding.
        tol = self.tol / 4
        for at in range(0, len(rows), size):
            part = slice(at, at + size)
            gram = self.design.restrict(columns[part])
            diagonal = gram.diagonal(dim1=-2, dim2=-1)
            squares[part] = diagonal.masked_fill(diagonal == 0, 1.0)
            batch = self._batch(rows[part], columns[part], squares[part])
            left = max(1, self.limit - int(self.outcome.iterations[rows[part]].max()))
            # By this many steps proximal gradient has cost about as much as the interior method.
            patience = min(left, max(128, 2 * width))
            found, unsolved, used = proximal_gradient(batch, gram, weights[part], tol, patience)
            self.outcome.iterations[rows[part]] += used
            limit = min(INTERIOR_ITERATIONS, left - used)
            for some in unsolved.split(max(1, CHUNK // width**2)) if len(unsolved) else ():
                grams = take_grams(gram, some)
                found[some], used = interior_point(batch.take(some), grams, found[some], tol, limit)
                self.outcome.iterations[rows[part][some]] += used
            weights[part] = found
        return _Group(rows, columns, weights, squares)
