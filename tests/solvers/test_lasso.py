"""The Lasso against hand calculations, its optimality conditions and cvxpy."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
import torch

from torchlmdp.errors import ConvergenceWarning, InputError
from torchlmdp.solvers import lasso
from torchlmdp.solvers._lasso import design as _lasso_design
from torchlmdp.solvers._lasso import solve as _lasso
from torchlmdp.solvers._lasso import working_set as _lasso_working_set

pytestmark = pytest.mark.filterwarnings("error::torchlmdp.errors.ConvergenceWarning")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def targets_for(X, count=3):
    return X[:, :5] @ normal(5, count, seed=1) + 0.3 * normal(len(X), count, seed=2)


def reference(X, y, alpha=None, radius=None):
    w = cp.Variable(X.shape[1])
    loss = cp.sum_squares(X.numpy() @ w - y.numpy()) / (2 * len(X))
    if radius is None:
        program = cp.Problem(cp.Minimize(loss + alpha * cp.norm1(w)))
    else:
        program = cp.Problem(cp.Minimize(loss), [cp.norm1(w) <= radius])
    program.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    return torch.from_numpy(w.value)


def objective(X, y, w, alpha=0.0):
    return float((X @ w - y).square().mean() / 2 + alpha * w.abs().sum())


def assert_optimal(X, Y, weights, alpha):
    """KKT: no correlation with the residual exceeds alpha, and the support's equal ±alpha."""
    correlations = X.T @ (Y - X @ weights) / len(X) / alpha
    assert correlations.abs().max() <= 1 + 1e-5
    assert ((correlations - weights.sign()) * weights).abs().max() <= 1e-5


HARD = {
    "wide": normal(20, 200),
    "duplicate, constant and zero": torch.cat(
        [normal(50, 35), normal(50, 35), torch.ones(50, 2), torch.zeros(50, 2)], dim=1
    ),
    "correlated": normal(50, 1, seed=3) + 1e-3 * normal(50, 70),
    "badly scaled": normal(50, 70) * torch.logspace(-3, 3, 70),
    "one sample": normal(1, 70),
    "low rank": normal(50, 4) @ normal(4, 80, seed=3),
    "bits": (normal(40, 100) > 0.6).double(),
    "powers": torch.linspace(0, 1, 60).double()[:, None] ** torch.arange(10),
}


def test_orthogonal_design_by_hand():
    X, y = 2 * torch.eye(4), torch.tensor([6.0, -4.0, 1.0, 0.0])
    # XᵀX/n = I and Xᵀy/n = (3, −2, ½, 0), so both forms soft-threshold that vector.
    torch.testing.assert_close(lasso(X, y, alpha=1.0).weights, torch.tensor([2.0, -1.0, 0.0, 0.0]))
    torch.testing.assert_close(lasso(X, y, radius=2.0).weights, torch.tensor([1.5, -0.5, 0.0, 0.0]))


@pytest.mark.parametrize("backend", ["torch", "cvxpy"])
@pytest.mark.parametrize("form", ["alpha", "radius"])
def test_weights_match_cvxpy_with_a_level_per_target(form, backend):
    X = normal(60, 90)
    Y, levels = targets_for(X), [0.02, 0.3, 2.0]
    fit = lasso(X, Y, backend=backend, **{form: torch.tensor(levels)})
    expected = [reference(X, y, **{form: level}) for y, level in zip(Y.T, levels, strict=True)]
    torch.testing.assert_close(fit.weights, torch.stack(expected, dim=1), atol=1e-5, rtol=0)
    assert fit.report.converged
    assert 0 <= fit.report.duality_gap < 1e-6


@pytest.mark.parametrize("name", HARD)
def test_hard_designs_match_cvxpy(name):
    X = HARD[name]
    y = targets_for(X, 1)[:, 0]
    for alpha in (1e-4, 0.1):
        best = objective(X, y, reference(X, y, alpha=alpha), alpha)
        assert objective(X, y, lasso(X, y, alpha).weights, alpha) <= best * (1 + 1e-6)
    for radius in (0.5, 30.0):
        weights = lasso(X, y, radius=radius).weights
        assert weights.abs().sum() <= radius * (1 + 1e-12)
        best = objective(X, y, reference(X, y, radius=radius))
        assert objective(X, y, weights) <= best * (1 + 1e-6) + 1e-9


@pytest.mark.parametrize(
    "name", ["wide", "duplicate, constant and zero", "badly scaled", "low rank"]
)
@pytest.mark.parametrize("level", [{"alpha": 0.0}, {"radius": 1e12}])
def test_no_regularisation_is_least_squares(name, level):
    X = HARD[name]
    Y = targets_for(X)
    expected = X @ torch.linalg.lstsq(X, Y, driver="gelsd").solution
    torch.testing.assert_close(X @ lasso(X, Y, **level).weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("level", [{"alpha": 1e30}, {"radius": 0.0}])
def test_full_regularisation_is_zero(level):
    X = normal(20, 40)
    assert not lasso(X, targets_for(X), **level).weights.any()


@pytest.mark.parametrize("level", [{"alpha": 0.1}, {"alpha": 0.0}, {"radius": 1.0}])
def test_zero_and_empty_inputs(level):
    X = normal(20, 40)
    assert not lasso(X, torch.zeros(20, 2), **level).weights.any()
    assert not lasso(0 * X, targets_for(X), **level).weights.any()
    assert lasso(X, torch.zeros(20, 0), **level).weights.shape == (40, 0)
    assert lasso(X[:, :0], targets_for(X), **level).weights.shape == (0, 3)


@pytest.mark.parametrize(("dim", "count"), [(150, 60), (400, 12)], ids=["gram", "no gram"])
def test_sparse_and_dense_targets_together(dim, count):
    X = normal(100, dim)
    Y, alpha = targets_for(X, count), torch.logspace(-2.3, 0.5, count).double()
    weights = lasso(X, Y, alpha).weights
    assert_optimal(X, Y, weights, alpha)
    sizes = (weights != 0).sum(dim=0)
    assert sizes.min() < 3 < 64 < sizes.max()


@pytest.mark.parametrize("dim", [40, 150], ids=["gram", "no gram"])
def test_small_chunks_give_the_same_answer(monkeypatch, dim):
    for module in (_lasso, _lasso_design, _lasso_working_set):
        monkeypatch.setattr(module, "CHUNK", 700)
    monkeypatch.setattr(_lasso_design, "KEPT", 2000)
    X = (normal(60, dim) > 0).double()
    Y = targets_for(X, 6)
    assert_optimal(X, Y, lasso(X.bool(), Y, 0.05).weights, 0.05)


@pytest.mark.parametrize("level", [{"alpha": 0.05}, {"radius": 2.0}])
def test_warm_starts(level):
    X = normal(60, 150)
    Y = targets_for(X)
    cold = lasso(X, Y, **level)
    assert lasso(X, Y, warm_start=cold.weights, **level).report.iterations == 0
    for start in (normal(150, 3), 1e30 * normal(150, 3), torch.zeros(150, 3)):
        given = start.clone()
        warm = lasso(X, Y, warm_start=start, **level)
        torch.testing.assert_close(warm.weights, cold.weights, atol=1e-6, rtol=0)
        assert torch.equal(start, given)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_do_not_matter(scale):
    X = normal(40, 60)
    Y = targets_for(X)
    expected = lasso(X, Y, 0.05).weights
    torch.testing.assert_close(lasso(X, scale * Y, scale * 0.05).weights / scale, expected)
    torch.testing.assert_close(lasso(scale * X, Y, scale * 0.05).weights * scale, expected)


def test_input_types():
    X = (normal(40, 10) > 0).double()
    y = X[:, 0] + 2 * X[:, 1]
    expected = lasso(X, y, 0.01).weights
    assert expected.shape == (10,)
    assert expected.dtype == torch.float64
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32):
        torch.testing.assert_close(lasso(X.to(dtype), y.long(), 0.01).weights, expected.float())
    torch.testing.assert_close(lasso(X.numpy()[::-1], y.numpy()[::-1], 0.01).weights, expected)
    torch.testing.assert_close(lasso(X, y.tolist(), np.float64(0.01)).weights, expected)
    assert not lasso(X.requires_grad_(), y.requires_grad_(), 0.01).weights.requires_grad


@pytest.mark.parametrize("backend", ["torch", "cvxpy"])
def test_stopping_short_warns_and_the_gap_still_bounds_the_error(backend):
    X = HARD["wide"]
    y = targets_for(X, 1)[:, 0]
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        fit = lasso(X, y, 0.01, max_iterations=2, backend=backend)
    excess = objective(X, y, fit.weights, 0.01) - objective(X, y, reference(X, y, 0.01), 0.01)
    assert not fit.report.converged
    assert 0 < excess <= fit.report.duality_gap


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": torch.tensor([[1.0, 2.0], [torch.nan, 0.0]])}, r"X holds a NaN.*\[1, 0\]"),
        ({"Y": torch.tensor([1.0, torch.inf])}, "Y holds a NaN or an infinity"),
        ({"X": torch.ones(2)}, "X must have shape"),
        ({"X": torch.ones(0, 2), "Y": torch.ones(0)}, "no rows"),
        ({"X": [["a", "b"], ["c", "d"]]}, "array of numbers"),
        ({"X": torch.eye(2) * 1j}, "complex"),
        ({"Y": torch.ones(3)}, "Y must have shape.*samples=2"),
        ({"alpha": -1.0}, "zero or more"),
        ({"alpha": float("nan")}, "alpha holds a NaN"),
        ({"alpha": torch.ones(2)}, "alpha must have shape"),
        ({"alpha": None}, "exactly one"),
        ({"radius": 1.0}, "exactly one"),
        ({"warm_start": torch.ones(3)}, "warm_start must have shape"),
        ({"tol": 0.0}, "tol"),
        ({"max_iterations": 0}, "max_iterations"),
        ({"backend": "scipy"}, "backend"),
        ({"X": torch.zeros(2, 600_000), "backend": "cvxpy"}, "backend='torch'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        lasso(**{"X": torch.eye(2), "Y": torch.ones(2), "alpha": 0.1} | change)


def test_the_torch_back_end_does_not_import_cvxpy():
    code = (
        "import sys; from torchlmdp.solvers import lasso; lasso([[1.0]], [1.0], 0.1); "
        "assert 'cvxpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["wide", "correlated"])
@pytest.mark.parametrize("level", [{"alpha": 0.01}, {"radius": 2.0}])
def test_cuda_matches_cpu(name, level):
    X = HARD[name]
    Y = targets_for(X)
    weights = lasso(X.cuda(), Y.cuda(), **level).weights
    assert weights.is_cuda
    torch.testing.assert_close(
        X @ weights.cpu(), X @ lasso(X, Y, **level).weights, atol=1e-4, rtol=0
    )
