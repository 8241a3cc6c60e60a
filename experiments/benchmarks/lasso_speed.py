"""Time the Lasso against scikit-learn (many targets) and celer (one target).

    python experiments/benchmarks/lasso_speed.py [--quick] [--threads 1]

Every solver gets the same float64 problem, in the memory layout it prefers, and is asked for the
same duality gap. The table's gap is recomputed here from the weights that each returns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import celer
import numpy as np
import torch
from sklearn.linear_model import lasso_path
from threadpoolctl import threadpool_limits

from torchlmdp.solvers import lasso

SPARSITY = 10
NOISE = 0.5
# Peers bound the gap by a share of ‖y‖²/n. Ours is a share of the objective, which is stricter.
GAP = 1e-8


def make_problem(size: int, targets: int, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return X [size, size], Y [size, targets] and the universal threshold as alpha."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((size, size))
    weights = np.zeros((size, targets))
    for column in weights.T:
        column[rng.choice(size, SPARSITY, replace=False)] = rng.standard_normal(SPARSITY)
    Y = X @ weights + NOISE * rng.standard_normal((size, targets))
    return X, Y, NOISE * np.sqrt(2 * np.log(size) / size)


def worst_gap(X: np.ndarray, Y: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Return the largest duality gap of a target, as a share of its ‖y‖²/n."""
    n = len(X)
    residuals = Y - X @ weights
    primal = (residuals**2).sum(0) / (2 * n) + alpha * np.abs(weights).sum(0)
    duals = residuals / np.maximum(1, np.abs(X.T @ residuals).max(0) / (n * alpha))
    dual = ((Y**2).sum(0) - ((Y - duals) ** 2).sum(0)) / (2 * n)
    return float(((primal - dual) / (Y**2).mean(0)).max())


def with_sklearn(X: np.ndarray, Y: np.ndarray, alpha: float) -> np.ndarray:
    """Its fastest route: the Gram matrix and XᵀY computed once, and no input checks."""
    gram, correlations = X.T @ X, Y.T @ X
    options = {"alphas": np.array([alpha]), "precompute": gram, "tol": GAP, "check_input": False}
    paths = [lasso_path(X, y, Xy=Xy, **options) for y, Xy in zip(Y.T, correlations, strict=True)]
    return np.hstack([path[1] for path in paths])


def with_celer(X: np.ndarray, Y: np.ndarray, alpha: float) -> np.ndarray:
    return celer.Lasso(alpha, fit_intercept=False, tol=GAP).fit(X, Y[:, 0]).coef_[:, None]


def with_torchlmdp(X: np.ndarray, Y: np.ndarray, alpha: float) -> np.ndarray:
    return lasso(X, Y, alpha, tol=GAP).weights.numpy()


def compare(
    name: str, peer: Callable[..., np.ndarray], size: int, targets: int, repeats: int, seed: int
) -> None:
    """Print median times. The solvers take turns, so that a busy machine slows both alike."""
    X, Y, alpha = make_problem(size, targets, seed)
    runs = {name: (peer, np.asfortranarray(X), np.asfortranarray(Y))}
    runs["torchlmdp"] = (with_torchlmdp, X, Y)
    times: dict[str, list[tuple[float, float]]] = {solver: [] for solver in runs}
    found = {}
    for _ in range(repeats):
        for solver, (solve, design, values) in runs.items():
            wall, cpu = time.perf_counter(), time.process_time()
            found[solver] = solve(design, values, alpha)
            times[solver].append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = {
        solver: [statistics.median(clock) for clock in zip(*pairs, strict=True)]
        for solver, pairs in times.items()
    }
    for solver, (wall, cpu) in medians.items():
        print(
            f"{targets:>7} {solver:<13} {wall:>8.4f} {cpu:>8.4f} {medians[name][0] / wall:>9.1f}× "
            f"{medians[name][1] / cpu:>8.1f}× {worst_gap(X, Y, found[solver], alpha):>8.1e} "
            f"{np.abs(found[solver] - found[name]).max():>10.1e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small problem, for a smoke test")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    size = 300 if args.quick else 2000
    torch.set_num_threads(args.threads)
    print(f"n = d = {size}, k = {SPARSITY}, {args.threads} thread(s)")
    print("targets solver          wall s    CPU s wall gain  CPU gain      gap  max |Δw|")
    with threadpool_limits(args.threads):
        compare("scikit-learn", with_sklearn, size, size, repeats=3, seed=args.seed)
        compare("celer", with_celer, size, 1, repeats=21, seed=args.seed)


if __name__ == "__main__":
    main()
