"""The emulator's convex program: its inputs, its back ends and its report."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlmdp.errors import ConvergenceWarning, InputError
from torchlmdp.matrices.checks import (
    Array,
    Backend,
    as_real,
    check_options,
    check_shape,
    per_target,
    result_dtype,
)
from torchlmdp.solvers._emulator import admm
from torchlmdp.solvers._emulator.problem import build_problem

# Coefficients in the constraints. Clarabel takes about half a minute at this size.
CVXPY_LIMIT = 1_000_000


@dataclass(frozen=True)
class EmulatorReport:
    """How the program ended, measured at the returned vectors."""

    converged: bool
    iterations: int
    widening: float  # The factor applied to `mass` and `tolerances`; 1.0 when they were feasible.
    mass: float  # Σ‖μʲ‖₁.
    worst_negative: float  # The size of the most negative ⟨φᵢ,μʲ⟩; 0.0 when none is negative.
    worst_error: float  # The largest mean squared error of a coordinate, in tolerances' units.
    objective: float  # The squared distance from the start.


@dataclass(frozen=True)
class EmulatorFit:
    """The emulator's `vectors` [m, k], and the solver's report."""

    vectors: Tensor
    report: EmulatorReport


def emulator_program(
    features: Array,
    targets: Array,
    weights: Array,
    start: Array,
    *,
    tolerances: Array,
    mass: float,
    tol: float = 1e-3,
    max_iterations: int = 5000,
    backend: Backend = "torch",
) -> EmulatorFit:
    """Find the emulator nearest to `start`.

    Minimises Σⱼ meanᵢ⟨φᵢ, μʲ − startʲ⟩², plus a small ridge, subject to Σⱼ‖μʲ‖₁ ≤ mass, to
    ⟨φᵢ,μʲ⟩ ≥ 0 for every sample and anchor, and, for each coordinate ℓ, to
    meanᵢ(⟨φᵢ,ŵ_ℓ⟩ − Σⱼ⟨φᵢ,μʲ⟩·targets[j,ℓ])² ≤ tolerances[ℓ]. If no such point exists, `mass` and
    `tolerances` are multiplied by `report.widening`, usually within twice the least needed.

    Args:
        features: [n, k], the samples' features φ.
        targets: [m, T], each anchor's next-step features φ̄, averaged over actions.
        weights: [k, T], the regression ŵ of each next-step coordinate on the features.
        start: [m, k], the vectors to stay near.
        tolerances: [T] or a number, the mean squared error ε allowed in each coordinate.
        mass: the bound C′ on the vectors' total ℓ₁ norm.
        tol: the relative accuracy of the objective and of each constraint.
        max_iterations: after this many, warn with `ConvergenceWarning` and return the last point.
        backend: "torch", or "cvxpy" for small problems.
    """
    check_options(tol, max_iterations, backend)
    features, targets = as_real("features", features), as_real("targets", targets)
    weights, start = as_real("weights", weights), as_real("start", start)
    check_shape("features", features, samples=None, features=None)
    check_shape("targets", targets, anchors=None, coordinates=None)
    (samples, dim), (anchors, coordinates) = features.shape, targets.shape
    check_shape("weights", weights, features=dim, coordinates=coordinates)
    check_shape("start", start, anchors=anchors, features=dim)
    if 0 in (samples, dim, anchors):
        raise InputError(
            "The emulator's program needs at least one sample, feature and anchor, "
            f"but has {samples}, {dim} and {anchors}."
        )
    if not 0 < mass < math.inf:
        raise InputError(f"mass must be positive and finite, but is {mass}.")
    tolerances = per_target("tolerances", tolerances, coordinates, features.device)

    dtype = result_dtype(features, start)
    features, targets, weights, start = (
        tensor.to(features.device, torch.float64) for tensor in (features, targets, weights, start)
    )
    problem = build_problem(features, targets, weights, start, tolerances, float(mass), tol)
    if backend == "torch":
        solution = admm.solve(problem, tol, max_iterations)
    else:
        size = anchors * dim * (len(problem.rows) + dim + coordinates)
        if size > CVXPY_LIMIT:
            raise InputError(
                f"This program has {size:,} coefficients, and the cvxpy back end takes at most "
                f"{CVXPY_LIMIT:,}. Use backend='torch'."
            )
        from torchlmdp.solvers._cvxpy import solve_emulator

        solution = solve_emulator(problem, max_iterations)

    point = solution.point
    report = EmulatorReport(
        converged=solution.converged,
        iterations=solution.iterations,
        widening=solution.widening,
        mass=problem.mass_of(point),
        worst_negative=max(0.0, -float(problem.predictions(point).min())),
        worst_error=float(problem.errors(point).max()) ** 2 if coordinates else 0.0,
        objective=problem.objective(point),
    )
    if not report.converged:
        warnings.warn(
            f"The emulator's program stopped after {report.iterations} iterations, short of "
            f"tol={tol:g}. Raise max_iterations, tol, mass or tolerances.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return EmulatorFit((point @ problem.basis.T).to(dtype), report)
