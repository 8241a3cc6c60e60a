"""The cvxpy back end: slow, for small problems, and independent of the torch solvers."""

import warnings

import cvxpy as cp
import numpy as np
import torch
from torch import Tensor

from torchlmdp.solvers._emulator.problem import WIDENING_STEP, Problem, Solution


def solve_lasso(
    X: Tensor, Y: Tensor, level: Tensor, ball: bool, tol: float, max_iterations: int
) -> tuple[Tensor, bool, int]:
    """Return weights [T, d], whether every target converged, and the most iterations taken."""
    weights, target = cp.Variable(X.shape[1]), cp.Parameter(len(X))
    bound = cp.Parameter(nonneg=True)
    loss = cp.sum_squares(_numpy(X) @ weights - target) / (2 * len(X))
    if ball:
        program = cp.Problem(cp.Minimize(loss), [cp.norm1(weights) <= bound])
    else:
        program = cp.Problem(cp.Minimize(loss + bound * cp.norm1(weights)))
    found, converged, iterations = X.new_zeros(Y.shape[1], X.shape[1]), True, 0
    for index, (values, value) in enumerate(zip(_numpy(Y.T), level.tolist(), strict=True)):
        # Clarabel's tolerances are partly absolute, so each target is brought to a size of one.
        unit = float(np.sqrt(np.mean(values**2)))
        if unit == 0:
            continue
        target.value, bound.value = values / unit, value / unit
        used = _solve(program, max_iterations, tol_gap_abs=tol / 100, tol_gap_rel=tol / 100)
        converged &= used > 0 and program.status == cp.OPTIMAL
        iterations = max(iterations, used)
        if weights.value is not None:
            found[index] = unit * torch.tensor(weights.value)
    return found, converged, iterations


def solve_emulator(problem: Problem, max_iterations: int) -> Solution:
    """Solve the emulator's program with Clarabel, widening it first if it is infeasible."""
    rows, basis, start = _numpy(problem.rows), _numpy(problem.basis), _numpy(problem.start)
    # Clarabel's tolerances are partly absolute, so the unknowns are brought to a size near one.
    unit = problem.mass / start.size
    point = cp.Variable(start.shape)
    fitted = _numpy(problem.targets).T @ point @ np.diag(_numpy(problem.spectrum.sqrt()))
    misfit = unit * fitted - _numpy(problem.centres)
    errors = cp.norm(cp.multiply(misfit, 1 / _numpy(problem.radii)[:, None]), 2, axis=1)
    distance = cp.sum_squares((point - start / unit) @ np.diag(_numpy(problem.metric.sqrt())))

    def constraints(widening: cp.Expression) -> list[cp.Constraint]:
        mass = cp.sum(cp.abs(point @ basis.T)) / start.size
        return [point @ rows.T >= 0, mass <= widening, errors <= cp.sqrt(widening)]

    widening = 1.0
    program = cp.Problem(cp.Minimize(distance), constraints(cp.Constant(widening)))
    iterations = _solve(program, max_iterations)
    if program.status != cp.OPTIMAL:
        least = cp.Variable()
        search = cp.Problem(cp.Minimize(least), constraints(least))
        iterations += _solve(search, max_iterations)
        needed = 0.0 if least.value is None else np.asarray(least.value).item()
        if search.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE) and needed > 1:
            widening = WIDENING_STEP * needed
            program = cp.Problem(cp.Minimize(distance), constraints(cp.Constant(widening)))
            iterations += _solve(program, max_iterations)
    found = start if point.value is None else unit * np.asarray(point.value)
    converged = program.status == cp.OPTIMAL
    return Solution(torch.tensor(found).to(problem.start), converged, iterations, widening)


def _solve(program: cp.Problem, max_iterations: int, **options: float) -> int:
    """Run Clarabel and return its iterations. The caller reports a failure, from the status."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        try:
            program.solve(cp.CLARABEL, canon_backend="SCIPY", max_iter=max_iterations, **options)
        except cp.SolverError:
            return 0
    return int(program.solver_stats.num_iters or 0)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float64).numpy()
