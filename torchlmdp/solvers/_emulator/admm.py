"""ADMM for the emulator's program, and the search for a widening that makes it feasible.

A step solves one linear system for all anchors. It is a sum of two Kronecker products, so two small
eigendecompositions make it diagonal, and a step costs a few matrix products.
"""

import math

import torch
from torch import Tensor

from torchlmdp.solvers._emulator.anderson import Anderson
from torchlmdp.solvers._emulator.constraints import Constraint, Fit, Mass, Sign
from torchlmdp.solvers._emulator.problem import WIDENING_STEP, Problem, Solution

CHECK_EVERY = 10
# Easy programs end before acceleration would repay its cost.
ACCELERATE_AFTER = 60
ACCELERATE_EVERY = 5
# A widened program that takes longer than this is barely feasible, and is widened again.
WIDENED_ITERATIONS = 100


def solve(problem: Problem, tol: float, max_iterations: int) -> Solution:
    """Solve the program as given or, if it is infeasible, widened."""
    trial = _Splitting(problem, 1.0, tol)
    used = trial.run(max_iterations, reach=_reach(problem))
    if not trial.infeasible:
        return Solution(trial.point, trial.converged, used, 1.0)

    # The nearest nonnegative point is the answer at any widening that admits it.
    fallback = _Splitting(problem, math.inf, tol)
    used += fallback.run(max_iterations - used, reach=math.inf)
    enough = max(1.0, problem.widening_for(fallback.point))
    while (widening := WIDENING_STEP * trial.needed) < enough and used < max_iterations:
        trial = _Splitting(problem, widening, tol)
        used += trial.run(min(WIDENED_ITERATIONS, max_iterations - used), reach=0.0)
        if trial.converged:
            return Solution(trial.point, True, used, widening)
    return Solution(fallback.point, fallback.converged, used, enough)


def _reach(problem: Problem) -> float:
    """Return a squared distance that exceeds the size of both the start and the regressions."""
    start = float((problem.start.square() @ problem.metric).sum())
    fits = problem.centres.square().sum(dim=1) / problem.targets.square().sum(dim=0)
    return 4 * max([start, *fits.nan_to_num(nan=0.0, posinf=0.0).tolist()])


def _stuck(violations: list[float]) -> bool:
    """Say whether the latter half of a run, with one entry per check, has made little progress.

    The smaller the violation, the longer the run must be.
    """
    iterations = CHECK_EVERY * (len(violations) - 1)
    latest, earlier = violations[-1], violations[len(violations) // 2]
    return iterations >= 150 and latest * iterations > 3 and latest > 0.8 * earlier


class _Splitting:
    """The iteration at one widening. An infinite one leaves only the sign constraint."""

    def __init__(self, problem: Problem, widening: float, tol: float) -> None:
        self.problem, self.widening, self.tol = problem, widening, tol
        self.point = problem.start
        self.converged = self.infeasible = False
        self.needed = widening  # If this attempt fails, no smaller widening is worth trying.
        self.bounded = math.isfinite(widening)
        self.attraction = problem.metric * problem.start
        self.sign = Sign(problem, torch.float32 if tol >= 1e-4 else torch.float64)
        self.constraints: list[Constraint] = [self.sign]
        if self.bounded:
            self.mass, self.fit = Mass(problem, widening), Fit(problem, widening)
            self.constraints += [self.mass, self.fit]

    def run(self, limit: int, reach: float) -> int:
        """Iterate until converged, infeasible or at `limit`, and return the iterations taken.

        A proof of infeasibility is slow to come when the program only just fails. So it also counts
        as infeasible once the dual bound puts every feasible point beyond the squared distance
        `reach` and far beyond the current point, or once a violation has stopped shrinking.
        """
        next_rebalance, least_violations = 0, [math.inf]
        anderson = None
        for iteration in range(limit + 1):
            if anderson is not None and iteration % ACCELERATE_EVERY == 1:
                self._unpack(anderson.extrapolate(self._pack()))
            if iteration:
                self._step()
            if iteration % CHECK_EVERY and iteration < limit:
                continue
            objective, bound = self.problem.objective(self.point), self._dual_bound()
            violation = self._violation(objective)
            # The term in the energy ends the search when the start is feasible but for rounding.
            energy = float((self.point.square() @ self.problem.spectrum).mean())
            allowed_gap = self.tol * objective + self.tol**3 * energy
            if violation <= self.tol and abs(objective - bound) <= allowed_gap:
                self.converged = True
                return iteration
            if self.bounded and iteration:
                least_violations.append(min(violation, least_violations[-1]))
                if iteration >= next_rebalance:
                    self.needed = max(self.needed, self._needed_widening())
                self.infeasible = (
                    self.needed > self.widening
                    or bound > max(reach, 10 * objective)
                    or (bound > objective and _stuck(least_violations))
                )
                if self.infeasible:
                    return iteration
            if iteration >= next_rebalance:
                for constraint in self.constraints if iteration else ():
                    constraint.rebalance()
                self._factor()
                if iteration >= ACCELERATE_AFTER:
                    anderson = Anderson(self._pack())
                # Ever rarer changes of penalty leave ADMM's convergence intact.
                next_rebalance = iteration + max(CHECK_EVERY, iteration // 5)
        return limit

    def _factor(self) -> None:
        """Diagonalise X ↦ X·system + (penalised Gram matrix of the targets)·X·diag(spectrum)."""
        problem = self.problem
        system = self.sign.stiffness()
        system.diagonal().add_(problem.metric + (self.mass.penalty if self.bounded else 0))
        identity = torch.eye(len(system)).to(system)
        self.whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(system).T, identity, upper=True
        )
        if not self.bounded:
            return
        spectrum, rotation = torch.linalg.eigh(
            (self.whitening.T * problem.spectrum) @ self.whitening
        )
        self.whitening = self.whitening @ rotation
        weighted = self.fit.targets * self.fit.penalty.sqrt()
        _, roots, self.directions = torch.linalg.svd(weighted, full_matrices=False)
        coupling = roots.square()[:, None] * spectrum.clamp(min=0)
        self.damping = coupling / (1 + coupling)

    def _step(self) -> None:
        point = self.attraction.clone()
        for constraint in self.constraints:
            point += constraint.pull()
        point = point @ self.whitening
        if self.bounded:
            point.addmm_(self.directions.T, (self.directions @ point).mul_(self.damping), alpha=-1)
        point = point @ self.whitening.T
        for constraint in self.constraints:
            constraint.advance(point)
        self.point = point

    def _pack(self) -> Tensor:
        """Return the whole state as one vector, in the norm in which a step is nonexpansive."""
        parts = [(part.state * part.penalty.sqrt()).flatten() for part in self.constraints]
        return torch.cat([part.to(self.sign.state) for part in parts])

    def _unpack(self, vector: Tensor) -> None:
        chunks = vector.split([constraint.state.numel() for constraint in self.constraints])
        for constraint, chunk in zip(self.constraints, chunks, strict=True):
            constraint.state.copy_(chunk.view_as(constraint.state)).div_(constraint.penalty.sqrt())

    def _dual_bound(self) -> float:
        """Return a lower bound on the objective of every feasible point."""
        force, support = self.sign.adjoint(self.sign.dual()), 0.0
        if self.bounded:
            mass, fit = self.mass.dual(), self.fit.dual()
            force += self.mass.adjoint(mass) + self.fit.adjoint(fit)
            support = self.mass.radius * float(mass.abs().max()) + sum(self._fit_support(fit))
        problem = self.problem
        return float((force * (2 * problem.start - force / problem.metric)).sum()) - 2 * support

    def _fit_support(self, dual: Tensor) -> tuple[float, float]:
        """Return the centres' and the radii's parts of the largest ⟨dual, z⟩ over the balls."""
        fit = self.fit
        return float((dual * fit.centres).sum()), float((fit.radii * fit.norm(dual)).sum())

    def _violation(self, objective: float) -> float:
        """Return the largest violation of a constraint, relative to that constraint's scale."""
        problem = self.problem
        excess = problem.widening_for(self.point) / self.widening - 1
        predictions = problem.predictions(self.point)
        lowest = float(predictions.min())
        if lowest >= 0:
            return excess
        scale = float(predictions.abs_().amax(dim=0) @ problem.shares)
        # When the answer is zero, only the distance moved gives a scale.
        return max(excess, -lowest / max(scale, 1e-2 * math.sqrt(objective)))

    def _needed_widening(self) -> float:
        """Return a lower bound, by Farkas' lemma, on the widening that makes the program feasible.

        On an infeasible program the duals grow without end, along a direction that proves it.
        """
        sign = self.sign.dual().sub_(self.sign.last_dual).clamp_(max=0)
        fit = self.fit.dual().sub_(self.fit.last_dual)
        # A feasible widening, as a multiple s² of this one, has by_mass·s² + by_fit·s + offset ≥ 0.
        offset, by_fit = self._fit_support(fit)
        if offset >= 0:
            return 0.0
        force = self.mass.apply(self.sign.adjoint(sign) + self.fit.adjoint(fit))
        by_mass = self.mass.radius * float(force.abs().max())
        root = -2 * offset / (by_fit + math.sqrt(by_fit**2 - 4 * by_mass * offset))
        return self.widening * root**2
