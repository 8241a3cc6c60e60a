"""The emulator's three constraints as ADMM sees them: A·X ∈ C, with a cheap projection onto C."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchlmdp.solvers._emulator.problem import Problem

RELAXATION = 1.8


class Constraint(ABC):
    """A constraint's state: the projection of `state` is the slack, and the rest the scaled dual.

    Penalties start at `penalty` and stay between `least` and `most` times that.
    """

    def __init__(self, point: Tensor, penalty: Tensor, least: float, most: float) -> None:
        self.penalty, self.least, self.most = penalty, least * penalty, most * penalty
        self.state = self.project(self.apply(point))
        self.last_slack, self.last_dual = self.state.clone(), torch.zeros_like(self.state)

    @abstractmethod
    def apply(self, point: Tensor) -> Tensor:
        """Return A·X."""

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        """Return Aᵀ·values, [m, k]."""

    @abstractmethod
    def project(self, values: Tensor) -> Tensor:
        """Return the nearest point of C, as a new tensor."""

    @abstractmethod
    def norm(self, values: Tensor) -> Tensor:
        """Return one norm for each penalty."""

    def pull(self) -> Tensor:
        """Begin a step: return this constraint's term in its right-hand side, [m, k]."""
        self.slack = self.project(self.state)
        return self.adjoint(torch.lerp(self.state, self.slack, 2.0).mul_(self.penalty))

    def advance(self, point: Tensor) -> None:
        """End the step that led to `point`."""
        self.state.add_(self.apply(point).sub_(self.slack), alpha=RELAXATION)

    def dual(self) -> Tensor:
        return (self.state - self.project(self.state)).mul_(self.penalty)

    def rebalance(self) -> None:
        """Move the penalty towards the ratio of the dual's movement to the slack's."""
        slack = self.project(self.state)
        dual = (self.state - slack).mul_(self.penalty)
        ratio = self.norm(dual - self.last_dual) / self.norm(slack - self.last_slack)
        change = (1.5 * ratio / self.penalty).nan_to_num(nan=1.0).sqrt().clamp(0.1, 10.0)
        self.penalty = (self.penalty * change).clamp(self.least, self.most)
        torch.addcdiv(slack, dual, self.penalty, out=self.state)
        self.last_slack, self.last_dual = slack, dual


class Sign(Constraint):
    """Predictions [m, u] are nonnegative. Each row has its own penalty, as few rows ever bind.

    This is the only state that grows with the samples, so `dtype` can make it single precision.
    """

    def __init__(self, problem: Problem, dtype: torch.dtype) -> None:
        self.rows = (problem.rows * problem.shares.sqrt()[:, None]).to(dtype)
        self.columns = self.rows.T.contiguous()
        self.magnitude = self.rows.new_empty(len(problem.start), len(self.rows))
        super().__init__(problem.start, self.rows.new_full((len(self.rows),), 10.0), 0.03, 300)
        self.weighted = self.rows * self.penalty[:, None]

    def apply(self, point: Tensor) -> Tensor:
        return point.to(self.rows) @ self.columns

    def adjoint(self, values: Tensor) -> Tensor:
        return (values @ self.rows).double()

    def project(self, values: Tensor) -> Tensor:
        return values.relu()

    def norm(self, values: Tensor) -> Tensor:
        return values.square().sum(dim=0).sqrt_()

    def rebalance(self) -> None:
        super().rebalance()
        torch.mul(self.rows, self.penalty[:, None], out=self.weighted)

    def stiffness(self) -> Tensor:
        """Return this constraint's term in the step's linear system, [k, k]."""
        return self.weighted.double().T @ self.rows.double()

    # The slack is (state + |state|)/2, which lets a step run in place, in two passes.
    def pull(self) -> Tensor:
        return (torch.abs(self.state, out=self.magnitude) @ self.weighted).double()

    def advance(self, point: Tensor) -> None:
        self.state.sub_(self.magnitude, alpha=RELAXATION / (2 - RELAXATION))
        self.state.addmm_(
            point.to(self.rows), self.columns, beta=1 - RELAXATION / 2, alpha=RELAXATION
        )


class Mass(Constraint):
    """The vectors [m, k] lie in an ℓ₁ ball."""

    def __init__(self, problem: Problem, widening: float) -> None:
        self.basis = problem.basis
        self.radius = widening * problem.mass
        self.threshold = 0.0
        super().__init__(problem.start, 0.3 * problem.metric.median(), 1e-3, 1e4)

    def apply(self, point: Tensor) -> Tensor:
        return point @ self.basis.T

    def adjoint(self, values: Tensor) -> Tensor:
        return values @ self.basis

    def norm(self, values: Tensor) -> Tensor:
        return values.norm()

    def project(self, values: Tensor) -> Tensor:
        # Newton's method on the threshold. From the last call's, one or two steps find it.
        sizes = values.abs()
        while True:
            kept = (sizes - self.threshold).relu_()
            excess = float(kept.sum()) - self.radius
            if abs(excess) <= 1e-9 * self.radius or (excess < 0 and self.threshold == 0):
                return kept.copysign_(values)
            count = float(kept.sign().sum())
            threshold = max(self.threshold + excess / count, 0.0) if count else 0.0
            if math.isclose(threshold, self.threshold, rel_tol=1e-14):
                return kept.copysign_(values)
            self.threshold = threshold


class Fit(Constraint):
    """Each coordinate's emulated regression [T, k] lies in a ball. Each has its own penalty."""

    def __init__(self, problem: Problem, widening: float) -> None:
        norms = problem.targets.norm(dim=0)
        norms = torch.where(norms > 0, norms, problem.radii)[:, None]
        self.targets = problem.targets.T / norms
        self.centres = problem.centres / norms
        self.radii = math.sqrt(widening) * problem.radii[:, None] / norms
        self.roots = problem.spectrum.sqrt()
        super().__init__(problem.start, torch.full_like(self.radii, 0.3), 1e-2, 1e4)

    def apply(self, point: Tensor) -> Tensor:
        return (self.targets @ point).mul_(self.roots)

    def adjoint(self, values: Tensor) -> Tensor:
        return (self.targets.T @ values).mul_(self.roots)

    def project(self, values: Tensor) -> Tensor:
        shrink = (self.radii / self.norm(values - self.centres)).clamp_(max=1)
        return torch.lerp(self.centres, values, shrink)

    def norm(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=1, keepdim=True)
