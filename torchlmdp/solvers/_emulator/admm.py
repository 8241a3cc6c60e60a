"""ADMM for the emulator's program, and the search for a widening that makes it feasible.

A step solves one linear system for all anchors. It is a sum of two Kronecker products, so two small
eigendecompositions make it diagonal, and a step costs a few matrix products.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torchlmdp.solvers._emulator.problem import WIDENING_STEP, Problem, Solution

CHECK_EVERY = 10
RELAXATION = 1.8
# A widened program that takes longer than this is barely feasible, and is widened again.
WIDENED_ITERATIONS = 100


def solve(problem: Problem, tol: float, max_iterations: int) -> Solution:
    """Solve the program as given or, if it is infeasible, widened."""
    # This squared distance exceeds the size of both the start and the regressions.
    fits = problem.centres.square().sum(dim=1) / problem.targets.square().sum(dim=0)
    reach = 4 * max([problem.objective(0 * problem.start), *fits.nan_to_num(0.0, 0.0).tolist()])
    first = _attempt(problem, 1.0, tol, max_iterations, reach)
    if first.converged or first.iterations == max_iterations:
        return first

    # The nearest nonnegative point is the answer at any widening that admits it.
    fallback = _attempt(problem, math.inf, tol, max_iterations - first.iterations, math.inf)
    used, widening = first.iterations + fallback.iterations, WIDENING_STEP
    enough = max(1.0, problem.widening_for(fallback.point))
    while widening < enough and used < max_iterations:
        trial = _attempt(problem, widening, tol, min(WIDENED_ITERATIONS, max_iterations - used), 0)
        used, widening = used + trial.iterations, WIDENING_STEP * widening
        if trial.converged:
            return trial._replace(iterations=used)
    return fallback._replace(iterations=used, widening=enough)


def _attempt(problem: Problem, widening: float, tol: float, limit: int, reach: float) -> Solution:
    """Iterate at one widening. An infinite one leaves only the sign constraint.

    It stops short of `limit` if the program seems infeasible: once the dual bound puts every
    feasible point beyond the squared distance `reach` and far beyond the current point, or once a
    violation has stopped shrinking.
    """
    point, violations = problem.start, [math.inf]
    constraints, next_rebalance = _constraints(problem, widening, tol), 0
    step: Any = None  # It is factored only once the start has failed the check.
    for iteration in range(limit + 1):
        if iteration:
            point = step(sum((x.pull() for x in constraints), problem.metric * problem.start))
            for constraint in constraints:
                constraint.advance(point)
        if iteration % CHECK_EVERY and iteration < limit:
            continue
        objective, bound = problem.objective(point), _dual_bound(problem, constraints)
        violation = problem.violation(point, widening)
        # The term in the energy ends the search when the start is feasible but for rounding.
        energy = float((point.square() @ problem.spectrum).mean())
        if violation <= tol and abs(objective - bound) <= tol * objective + tol**3 * energy:
            return Solution(point, True, iteration, widening)
        if iteration and math.isfinite(widening):
            violations.append(least := min(violation, violations[-1]))
            # The smaller the violation, the longer the run must be.
            long = iteration >= 150 and least * iteration > 3
            stuck = long and least > 0.8 * violations[len(violations) // 2]
            if bound > max(reach, 10 * objective) or (bound > objective and stuck):
                break
        if iteration >= next_rebalance:
            for constraint in constraints if iteration else ():
                constraint.rebalance()
            # Ever rarer changes of penalty leave ADMM's convergence intact.
            step, next_rebalance = _linear_step(problem, constraints), iteration * 6 // 5
    return Solution(point, False, iteration, widening)


class _Constraint:
    """`left`·X·`right` lies in a convex set, which is given by its projection and its support.

    The projection of `state` is the slack, and the rest the scaled dual. `penalty` has an entry for
    each row, each column or the whole, which stays `within` those multiples of its first value.
    """

    def __init__(
        self,
        start: Tensor,
        left: Tensor | None,
        right: Tensor,
        project: Callable[[Tensor], Tensor],
        support: Callable[[Tensor], Tensor | float],
        penalty: Tensor,
        within: tuple[float, float],
    ) -> None:
        self.left, self.right, self.project, self.support = left, right, project, support
        self.penalty, self._limits = penalty, [each * penalty for each in within]
        self.state = project(self._apply(start))
        self._last = self.state.clone(), torch.zeros_like(self.state)

    def _apply(self, point: Tensor) -> Tensor:
        return (point if self.left is None else self.left @ point).to(self.right) @ self.right

    def adjoint(self, values: Tensor) -> Tensor:
        values = values if self.left is None else self.left.T @ values
        return (values @ self.right.T).double()

    def pull(self) -> Tensor:
        """Begin a step: this constraint's term in its right-hand side, [m, k]."""
        slack = self.project(self.state)
        reflected = torch.lerp(self.state, slack, 2.0)
        self.state.sub_(slack, alpha=RELAXATION)
        return self.adjoint(reflected.mul_(self.penalty))

    def advance(self, point: Tensor) -> None:
        """End the step that led to `point`."""
        moved = point if self.left is None else self.left @ point
        self.state.addmm_(moved.to(self.right), self.right, alpha=RELAXATION)

    def split(self) -> tuple[Tensor, Tensor]:
        """The slack and the dual."""
        slack = self.project(self.state)
        return slack, (self.state - slack).mul_(self.penalty)

    def rebalance(self) -> None:
        """Move the penalty towards the ratio of the dual's movement to the slack's."""
        last, self._last = self._last, self.split()
        slack, dual = (
            (now - before).square_().sum_to_size(self.penalty.shape).sqrt()
            for now, before in zip(self._last, last, strict=True)
        )
        change = (1.5 * dual / slack / self.penalty).nan_to_num(nan=1.0).sqrt().clamp(0.1, 10.0)
        self.penalty = (self.penalty * change).clamp(*self._limits)
        torch.addcdiv(*self._last, self.penalty, out=self.state)


def _constraints(problem: Problem, widening: float, tol: float) -> list[_Constraint]:
    """Sign, mass and fit. Each sample and each coordinate has its own penalty, as few ever bind."""
    start, mass = problem.start, widening * problem.mass
    # Only the sign's state grows with the samples, so it is in single precision if that will do.
    rows = (problem.rows * problem.shares.sqrt()[:, None]).T.contiguous()
    rows = rows.float() if tol >= 1e-4 else rows
    penalty = torch.full_like(rows[:1], 10.0)
    sign = _Constraint(start, None, rows, torch.relu, lambda _: 0.0, penalty, (0.03, 300))
    if not math.isfinite(widening):
        return [sign]
    norms = problem.targets.norm(dim=0)
    norms = torch.where(norms > 0, norms, problem.radii)[:, None]
    centres, radii = problem.centres / norms, math.sqrt(widening) * problem.radii[:, None] / norms

    def onto_l1_ball(values: Tensor) -> Tensor:
        sizes = values.abs()
        while (excess := float(sizes.sum()) - mass) > 1e-9 * mass:  # Newton's method.
            sizes = (sizes - excess / int(sizes.count_nonzero())).relu_()
        return sizes.copysign_(values)

    def onto_balls(values: Tensor) -> Tensor:
        return centres.lerp(values, (radii / (values - centres).norm(2, 1, True)).clamp_(max=1))

    return [
        sign,
        _Constraint(
            *(start, None, problem.basis.T, onto_l1_ball),
            lambda dual: mass * dual.abs().max(),
            0.3 * problem.metric.median(),
            (1e-3, 1e4),
        ),
        _Constraint(
            *(start, problem.targets.T / norms, problem.spectrum.sqrt().diag(), onto_balls),
            lambda dual: (dual * centres).sum() + (radii * dual.norm(2, 1, True)).sum(),
            torch.full_like(radii, 0.3),
            (1e-2, 1e4),
        ),
    ]


def _linear_step(problem: Problem, constraints: list[_Constraint]) -> Callable[[Tensor], Tensor]:
    """The inverse of X ↦ X·system + (penalised Gram matrix of the targets)·X·diag(spectrum)."""
    sign, others = constraints[0], cast(Any, constraints[1:])
    system = (sign.right * sign.penalty).double() @ sign.right.double().T
    system.diagonal().add_(problem.metric + (others[0].penalty if others else 0))
    whitening = torch.linalg.inv(torch.linalg.cholesky(system)).T
    if not others:
        return lambda pull: pull @ whitening @ whitening.T
    spectrum, rotation = torch.linalg.eigh((whitening.T * problem.spectrum) @ whitening)
    weighted = others[1].penalty.sqrt() * others[1].left
    _, roots, directions = torch.linalg.svd(weighted, full_matrices=False)
    coupling, whitening = roots.square()[:, None] * spectrum.clamp(min=0), whitening @ rotation
    damping = coupling / (1 + coupling)

    def step(pull: Tensor) -> Tensor:
        point = pull @ whitening
        return point.addmm_(directions.T, directions @ point * damping, alpha=-1) @ whitening.T

    return step


def _dual_bound(problem: Problem, constraints: list[_Constraint]) -> float:
    """A lower bound on the objective of every feasible point."""
    force, support = torch.zeros_like(problem.start), 0.0
    for constraint in constraints:
        dual = constraint.split()[1]
        force, support = force + constraint.adjoint(dual), support + float(constraint.support(dual))
    return float((force * (2 * problem.start - force / problem.metric)).sum()) - 2 * support
