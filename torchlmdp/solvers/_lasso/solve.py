"""The Lasso for many targets at once: its inputs, its back ends and its report."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.errors import ConvergenceWarning, InputError
from torchlmdp.matrices.checks import (
    Array,
    Backend,
    Matrix,
    as_matrix,
    as_real,
    check_options,
    check_shape,
    per_target,
    result_dtype,
)
from torchlmdp.solvers._lasso.design import CHUNK, Design, SparseDesign
from torchlmdp.solvers._lasso.problem import Batch
from torchlmdp.solvers._lasso.working_set import WorkingSets

# cvxpy solves one target at a time, in a time that grows faster than the design's size.
CVXPY_DESIGN_LIMIT = 1_000_000
CVXPY_TOTAL_LIMIT = 20_000_000
CVXPY_TARGET_OVERHEAD = 5_000


@dataclass(frozen=True)
class LassoReport:
    """How the solve ended, over all targets."""

    converged: bool
    iterations: int  # The most that any target took.
    duality_gap: float  # The largest bound on a target's objective minus its optimum.


@dataclass(frozen=True)
class LassoFit:
    """The `weights` [d, T], or [d] for a 1-D target, and the solver's report."""

    weights: Tensor
    report: LassoReport


def lasso(
    X: Array,
    Y: Array,
    alpha: Array | None = None,
    *,
    radius: Array | None = None,
    sample_weights: Array | None = None,
    warm_start: Array | None = None,
    tol: float = 1e-8,
    max_iterations: int = 20_000,
    backend: Backend = "torch",
) -> LassoFit:
    """Fit each column y of `Y` by the Lasso, with no intercept.

    With `alpha`, minimises ‖Xw − y‖²/2n + alpha·‖w‖₁. With `radius`, minimises ‖Xw − y‖²/2n over
    ‖w‖₁ ≤ radius. The work is in float64 on `X`'s device, and the weights are float32 unless `X` or
    `Y` is float64. No gradient flows through the solve.

    Args:
        X: [n, d], the design. A sparse one, of SciPy or torch, stays sparse and is read on the CPU.
        Y: [n, T] or [n], the targets.
        alpha: a number or [T], the penalty. Give this or `radius`.
        radius: a number or [T], the ℓ₁ bound C.
        sample_weights: [n], which make the mean of the squared errors a weighted mean.
        warm_start: weights to start from, shaped like the result. cvxpy ignores them.
        tol: a target is solved when its duality gap is at most this share of its objective.
        max_iterations: after this many steps on a target, warn with `ConvergenceWarning`.
        backend: "torch", or "cvxpy" for small problems.
    """
    check_options(tol, max_iterations, backend)
    matrix, Y = as_matrix("X", X), as_real("Y", Y)
    check_shape("X", matrix, samples=None, features=None)
    # Of a sparse X, only the type and the device are needed here.
    like = matrix if isinstance(matrix, Tensor) else _empty_like(X)
    samples, dim = matrix.shape
    if samples == 0:
        raise InputError("X has no rows. The Lasso needs at least one sample.")
    targets = Y[:, None] if Y.ndim == 1 else Y
    check_shape("Y", targets, samples=samples, targets=None)
    count = targets.shape[1]
    if alpha is not None and radius is None:
        level, ball = per_target("alpha", alpha, count, like.device), False
    elif radius is not None and alpha is None:
        level, ball = per_target("radius", radius, count, like.device), True
    else:
        raise InputError("Give exactly one of alpha (the penalty) and radius (the ℓ₁ bound).")
    start = None
    if warm_start is not None:
        start = as_real("warm_start", warm_start)
        start = start[:, None] if start.ndim == 1 else start
        check_shape("warm_start", start, features=dim, targets=count)

    weights = like.new_zeros(dim, count, dtype=result_dtype(like, Y))
    if sample_weights is not None:
        matrix, targets = _weighted(matrix, targets, as_real("sample_weights", sample_weights))
    if weights.numel() == 0:
        report = LassoReport(converged=True, iterations=0, duality_gap=0.0)
    elif backend == "torch":
        report = _solve_torch(matrix, targets, level, ball, start, tol, max_iterations, out=weights)
    else:
        report = _solve_cvxpy(matrix, targets, level, ball, tol, max_iterations, out=weights)
    if not report.converged:
        warnings.warn(
            f"The Lasso stopped after {report.iterations} iterations with a duality gap of "
            f"{report.duality_gap:.3g}, short of tol={tol:g}. Raise max_iterations or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return LassoFit(weights[:, 0] if Y.ndim == 1 else weights, report)


def _empty_like(X: Any) -> Tensor:
    if isinstance(X, Tensor):
        return torch.empty(0, dtype=X.dtype, device=X.device)
    return torch.from_numpy(np.empty(0, X.dtype))


def _weighted(X: Matrix, Y: Tensor, weights: Tensor) -> tuple[Matrix, Tensor]:
    """The same rows, scaled so that their plain mean square is the weighted one."""
    check_shape("sample_weights", weights, samples=len(Y))
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weights must be zero or more, and not all zero.")
    roots = (weights.double() / weights.double().mean()).sqrt()[:, None]
    scaled = X * roots.to(X.device) if isinstance(X, Tensor) else (X * roots.cpu().numpy()).tocsc()
    return scaled, Y * roots.to(Y.device)


def _solve_torch(
    X: Matrix,
    Y: Tensor,
    level: Tensor,
    ball: bool,
    start: Tensor | None,
    tol: float,
    max_iterations: int,
    out: Tensor,
) -> LassoReport:
    design = Design(X, Y.shape[1]) if isinstance(X, Tensor) else SparseDesign(X, level.device)
    size = max(1, CHUNK // max(X.shape))
    converged, iterations, gaps = True, 0, torch.empty_like(level)
    for at in range(0, Y.shape[1], size):
        part = slice(at, at + size)
        solver = WorkingSets(design, Y[:, part].T.to(level), level[part], ball, tol, max_iterations)
        outcome = solver.solve(None if start is None else start[:, part].T.to(level))
        out[:, part], gaps[part] = outcome.weights.T, outcome.gaps
        converged &= bool(outcome.converged.all())
        iterations = max(iterations, int(outcome.iterations.max()))
    return LassoReport(converged, iterations, float(gaps.max()))


def _solve_cvxpy(
    X: Matrix, Y: Tensor, level: Tensor, ball: bool, tol: float, max_iterations: int, out: Tensor
) -> LassoReport:
    entries = X.shape[0] * X.shape[1]
    total = (entries + CVXPY_TARGET_OVERHEAD) * Y.shape[1]
    if entries > CVXPY_DESIGN_LIMIT or total > CVXPY_TOTAL_LIMIT:
        raise InputError(
            f"A {X.shape[0]:,} × {X.shape[1]:,} design with {Y.shape[1]:,} target(s) would take "
            "the cvxpy back end minutes or more. Use backend='torch'."
        )
    from torchlmdp.solvers._cvxpy import solve_lasso

    X, Y = as_real("X", X).to(level), Y.to(level)
    weights, converged, iterations = solve_lasso(X, Y, level, ball, tol, max_iterations)
    batch = Batch(
        Y.T @ X / len(X), X.square().mean(0), Y.square().mean(0)[:, None], level[:, None], ball
    )
    weights = batch.feasible(weights)
    out.copy_(weights.T)
    gaps = batch.certify(weights, (weights @ X.T - Y.T) @ X / len(X)).gap
    return LassoReport(converged, iterations, float(gaps.max()))
