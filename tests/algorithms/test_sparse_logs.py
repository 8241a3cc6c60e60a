"""A sparse log gives the results of its dense copy, in the memory of its nonzeros."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import sparse

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline, select_inputs
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import GrownConjunctions, Identity, Polynomial


def corridor(width, episodes=300, words=3):
    """Action 1 moves right along 4 cells, and the last pays. `words` other columns are lit."""
    random = np.random.default_rng(0)
    actions = random.integers(2, size=(episodes, 5))
    cells = np.pad(actions.cumsum(1), ((0, 0), (1, 0))).clip(max=3)
    lit = np.c_[cells.ravel(), random.integers(4, width, (cells.size, words))]
    owners = np.arange(cells.size).repeat(words + 1)
    seen = sparse.csr_array(
        (np.ones(lit.size, np.float32), (owners, lit.ravel())), (cells.size, width)
    )
    rows = np.arange(cells.size).reshape(cells.shape)
    ends = np.tile(np.arange(5) == 4, episodes)
    rewards = (cells[:, 1:] == 3).ravel() * 1.0
    return seen[rows[:, :-1].ravel()], actions.ravel(), rewards, seen[rows[:, 1:].ravel()], ends


def logged(arrays, form):
    seen, actions, rewards, following, ends = arrays
    return LoggedData(form(seen), actions, rewards, form(following), ends)


FORMS = {
    "csr": lambda x: x,
    "coo of float64": lambda x: sparse.coo_matrix(x, dtype=np.float64),
    "bool": lambda x: x.astype(bool),
    "torch": lambda x: torch.from_numpy(x.toarray()).to_sparse_csr(),
}
SPACE = spaces.Box(0, 3, (40,))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("words", [0, 3])
def test_a_sparse_log_is_fitted_and_judged_as_its_dense_copy(form, words):
    arrays = corridor(40, words=words)
    stored = logged(arrays, FORMS[form])
    assert stored.observations.is_sparse
    seen, following = stored.observations.to_dense(), stored.next_observations.to_dense()
    full = LoggedData(seen, *arrays[1:3], following, arrays[4])
    ours, reference = (fit_offline(data, Identity(SPACE)) for data in (stored, full))
    assert ours.selected == reference.selected
    assert ours.estimate.value == pytest.approx(reference.estimate.value)
    ours.policy.fitted_on = None
    found, expected = (estimate_value(ours.policy, x, Identity(SPACE)) for x in (stored, full))
    assert found.value == pytest.approx(expected.value) == pytest.approx(3, abs=0.1)
    assert found.warnings == expected.warnings


@pytest.mark.parametrize("make", [lambda: Polynomial(SPACE, 1), lambda: GrownConjunctions(SPACE)])
def test_other_featurizers_and_the_selector_read_a_sparse_log(make):
    stored, full = (logged(corridor(40), form) for form in (FORMS["csr"], sparse.csr_array.toarray))
    assert fit_offline(stored, make()).selected == fit_offline(full, make()).selected
    assert select_inputs(stored).columns == select_inputs(full).columns


def test_a_log_that_would_fill_32_gigabytes_is_fitted():
    width = 400_000
    data = logged(corridor(width, episodes=2000), FORMS["csr"])
    fit = fit_offline(data, Identity(spaces.Box(0, 3, (width,))))
    assert set(fit.selected[0]) <= {"x0", "x1", "x2", "x3"}
    assert fit.estimate.value == pytest.approx(3, abs=0.1)


def test_a_nan_in_a_sparse_log_is_named():
    seen, *rest = corridor(40, episodes=2)
    seen[3, seen[[3]].indices[0]] = np.nan
    with pytest.raises(InputError, match=r"observations\[3, \d+\] is NaN"):
        LoggedData(seen, *rest)
