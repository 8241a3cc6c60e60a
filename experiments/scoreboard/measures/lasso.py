"""The Lasso on a Gaussian design. Each solver gets the memory layout that it prefers."""

import numpy as np

from experiments.scoreboard.measures import timed
from torchlmdp.solvers import lasso

NONZEROS, NOISE = 10, 0.5
# Peers bound the gap by this share of ‖y‖²/n. Ours is a share of the objective, which is stricter.
GAP = 1e-8


def solve(seed, size, targets, repeats, solver="torchlmdp"):
    """The median time, and the digits to which the duality gap is closed, as computed here."""
    random = np.random.default_rng(seed)
    X, weights = random.standard_normal((size, size)), np.zeros((size, targets))
    for column in weights.T:
        column[random.choice(size, NONZEROS, replace=False)] = random.standard_normal(NONZEROS)
    Y = X @ weights + NOISE * random.standard_normal((size, targets))
    alpha = NOISE * np.sqrt(2 * np.log(size) / size)
    if solver != "torchlmdp":
        X, Y = np.asfortranarray(X), np.asfortranarray(Y)
    found, seconds = zip(
        *(timed(SOLVERS[solver], X, Y, alpha) for _ in range(repeats)), strict=True
    )
    gap = max(_worst_gap(X, Y, found[0], alpha), np.finfo(float).eps)
    return {"seconds": np.median(seconds), "digits": -np.log10(gap)}


def _worst_gap(X, Y, weights, alpha):
    """The largest duality gap of a target, as a share of its ‖y‖²/n."""
    n, residuals = len(X), Y - X @ weights
    primal = (residuals**2).sum(0) / (2 * n) + alpha * np.abs(weights).sum(0)
    duals = residuals / np.maximum(1, np.abs(X.T @ residuals).max(0) / (n * alpha))
    dual = ((Y**2).sum(0) - ((Y - duals) ** 2).sum(0)) / (2 * n)
    return ((primal - dual) / (Y**2).mean(0)).max()


def _torchlmdp(X, Y, alpha):
    return lasso(X, Y, alpha, tol=GAP).weights.numpy()


def _scikit_learn(X, Y, alpha):
    """Its fastest route: the Gram matrix and XᵀY computed once, and no input checks."""
    from sklearn.linear_model import lasso_path

    gram, correlations = X.T @ X, Y.T @ X
    options = {"alphas": np.array([alpha]), "precompute": gram, "tol": GAP, "check_input": False}
    paths = [lasso_path(X, y, Xy=Xy, **options) for y, Xy in zip(Y.T, correlations, strict=True)]
    return np.hstack([path[1] for path in paths])


def _celer(X, Y, alpha):
    from celer import Lasso

    return Lasso(alpha, fit_intercept=False, tol=GAP).fit(X, Y[:, 0]).coef_[:, None]


SOLVERS = {"torchlmdp": _torchlmdp, "scikit-learn": _scikit_learn, "celer": _celer}
