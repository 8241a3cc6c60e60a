"""The smooth basis of a Box action, against SciPy's splines and against search on a grid."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.interpolate import BSpline

from torchlmdp.envs.actions import action_terms

BOXES = {
    "one": spaces.Box(-2, 6, (1,)),
    "two": spaces.Box(np.float32([0, -1]), np.float32([100, 1])),
    "three": spaces.Box(-1, 1, (3,)),
    "one is fixed": spaces.Box(np.float32([0, 5, -1]), np.float32([1, 5, 1])),
    "whole": spaces.Box(np.int64([0, 3]), np.int64([100, 6]), dtype=np.int64),
}
every_box = pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)


def grid(terms, count):
    axes = [torch.linspace(0, 1, count)] * len(terms.sizes)
    return terms.at(torch.cartesian_prod(*axes).view(-1, len(axes)))


def drawn(terms, rows=200):
    return torch.randn(rows, terms.count, generator=torch.Generator().manual_seed(0)).double()


def test_an_entrys_shares_are_its_b_splines():
    terms, own = action_terms(BOXES["one"]), torch.linspace(-2, 6, 50)
    knots = [-2, -2, *np.linspace(-2, 6, 4), 6, 6]
    expected = BSpline.design_matrix(own.numpy(), knots, 2).toarray()
    assert np.allclose(terms.shares(terms.positions(own)), expected, atol=1e-6)


@every_box
def test_shares_are_weights_of_a_mean(box):
    terms = action_terms(box)
    shares = terms.shares(grid(terms, 9))
    assert shares.min() >= 0 and np.allclose(shares.sum(1), 1)


@every_box
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_best_action_is_that_of_a_fine_grid(box, unit):
    """Coordinate ascent may stop at a lower peak, which these rough functions often have."""
    terms = action_terms(box)
    values = drawn(terms)
    found = (terms.shares(terms.best(unit * (values + 1000))) * values).sum(1)
    searched = (values @ terms.shares(grid(terms, 21)).T).amax(1)
    assert (found > searched - 1e-3).double().mean() >= (1 if len(terms.sizes) == 1 else 0.8)
    assert (searched - found).mean() < 0.03 * searched.mean()


def test_a_coupled_quadratic_is_fitted_and_solved_exactly():
    terms = action_terms(BOXES["three"])
    points, peak = grid(terms, 5), torch.tensor([0.27, -0.6, 0.1])
    errors = (terms.actions(points) - peak).double()
    heights = -errors.square().sum(1) - 0.2 * errors.sum(1).square()
    values = torch.linalg.pinv(terms.shares(points), rtol=1e-6) @ heights
    assert np.allclose(terms.shares(points) @ values, heights, atol=1e-5)
    assert np.allclose(terms.actions(terms.best(values[None]))[0], peak, atol=0.005)


def test_a_profile_is_q_along_an_entry_from_the_best_action():
    terms = action_terms(BOXES["two"])
    values = drawn(terms, 1)
    profile = terms.profiles(values)[0, 1]
    moved = terms.best(values).repeat(len(profile), 1)
    moved[:, 1] = 5 + 4 * (torch.arange(len(profile)) + 0.5) / len(profile)
    assert np.allclose(profile.diff(), 2 * (terms.shares(moved) @ values[0]).diff(), atol=1e-5)


@pytest.mark.parametrize(("name", "volume"), [("two", 200), ("one is fixed", 2), ("whole", 404)])
def test_the_cells_tile_the_box(name, volume):
    terms = action_terms(BOXES[name])
    cells = [each.isfinite().nonzero()[:, 0] for each in terms.profiles(drawn(terms, 1))[0]]
    positions, volumes = terms.within(torch.cartesian_prod(*cells), torch.Generator())
    assert volumes.sum() == pytest.approx(volume) and terms.volume == pytest.approx(volume)
    actions = terms.actions(positions)
    assert len(actions.unique(dim=0)) == len(actions)
    assert all(map(BOXES[name].contains, actions[::7].numpy()))


def test_terms_that_span_some_actions_keep_to_their_range():
    whole = action_terms(BOXES["two"])
    terms = whole.spanning(torch.tensor([[8, 0.5], [12, 0.5], [9, 0.5]]))
    low, high = terms.actions(terms.best(drawn(terms))).aminmax(dim=0)
    assert low.tolist() == [8, 0.5] and high.tolist() == [12, 0.5]
    assert torch.equal(terms.bounds, whole.bounds)


def test_uniform_whole_numbers_include_the_ends_in_full():
    terms = action_terms(BOXES["whole"])
    actions = terms.actions(terms.uniform(4000, torch.Generator().manual_seed(0)))
    assert np.allclose(actions[:, 1].bincount()[3:], 1000, rtol=0.1)
