"""Sparse matrices, bits and bytes give what their dense floats give."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Lasso

from torchlmdp import InputError
from torchlmdp.selection.standardised import StandardColumns
from torchlmdp.solvers import lasso, select

FORMS = {
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "torch_coo": lambda dense: torch.tensor(dense).to_sparse(),
    "torch_rows": lambda dense: torch.tensor(dense).to_sparse(1),
    "torch_csr": lambda dense: torch.tensor(dense).to_sparse_csr(),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def problem(width=300):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, width)) * (random.random((200, width)) < 0.2)
    X[:, 1], X[:, 2] = 0.1, 1e4 + random.normal(size=200)
    return X, 2 * X[:, 7] - X[:, 20] + 0.1 * random.normal(size=200), random


@pytest.mark.parametrize(
    "stored",
    [lambda X: torch.tensor(X > 0), lambda X: torch.tensor(X.clip(-9, 9)).char(), sparse.csc_array],
)
def test_units_match_a_plain_standardisation(stored):
    values = stored(problem()[0])
    dense = values.toarray() if sparse.issparse(values) else values.double().numpy()
    spread = np.where(np.ptp(dense, 0) > 0, dense.std(0), np.inf)
    plain = (dense - dense.mean(0)) / spread
    others, units = torch.randn(200, 3) + 5, StandardColumns(values)
    assert units[[1, 2, 7]].numpy() == pytest.approx(plain[:, [1, 2, 7]] / 200**0.5, abs=1e-5)
    assert units.products(others).T.numpy() == pytest.approx(
        plain.T @ others.numpy() / 200**0.5, abs=1e-4
    )
    spikes = np.maximum(abs((plain**3).mean(0)), ((plain**4).mean(0) - 3).clip(0) ** 0.5)
    assert units.tails.numpy() == pytest.approx(spikes, abs=1e-3)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_selection_reads_sparse_features(form):
    X, y, random = problem()
    for blocks in None, random.integers(2, size=200):
        assert sorted(select(form(X), y, blocks).columns.tolist()) == [7, 20]


@pytest.mark.parametrize("width", [30, 300])
@pytest.mark.parametrize("form", [np.asarray, *FORMS.values()], ids=["dense", *FORMS])
def test_a_weighted_lasso_matches_scikit_learn(form, width):
    X, y, random = problem(width)
    X[:, 2], weights = 0, random.integers(4, size=200)
    theirs = Lasso(0.01, fit_intercept=False, tol=1e-12).fit(X, y, weights).coef_
    for backend in "torch", "cvxpy":
        ours = lasso(form(X), y, 0.01, sample_weights=weights, backend=backend).weights
        assert ours.dtype == torch.float64 and ours.numpy() == pytest.approx(theirs, abs=1e-3)


def test_a_matrix_too_large_to_densify_is_solved():
    X = sparse.random_array((100_000, 200_000), density=2e-5, format="lil", rng=0)  # 160 GB dense.
    y = np.arange(100_000) % 50 == 0
    X[y.nonzero()[0], 123] = 1
    X = X.tocsr()
    tracemalloc.start()
    chosen, weights = select(X, y).columns, lasso(X, y, 1e-3).weights
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chosen[0] == 123 and weights.nonzero().tolist() == [[123]] and peak < 2e8


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1], [1, np.nan]])
def test_bad_sample_weights_are_refused(weights):
    with pytest.raises(InputError, match="sample_weights"):
        lasso(np.eye(2), [1, 2], 0.1, sample_weights=weights)


def test_a_nan_among_the_nonzeros_is_refused():
    with pytest.raises(InputError, match="NaN"):
        lasso(sparse.csr_array([[np.nan, 0], [0, 1]]), [1, 2], 0.1)
