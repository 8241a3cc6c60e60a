import copy
import math

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from torchlmdp.errors import InputError
from torchlmdp.heads.elliptical import EllipticalBonus, EpisodicBonus
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.serialization import describe, rebuild


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def solved_bonus(rows, queries, ridge):
    rows, queries = rows.double(), queries.double()
    matrix = rows.T @ rows + ridge * torch.eye(rows.shape[1], dtype=torch.float64)
    return (queries * torch.linalg.solve(matrix, queries.T).T).sum(1).sqrt()


@pytest.mark.parametrize("batch", [1, 3, 50])
def test_bonus_and_determinant_match_a_direct_solve(batch):
    rows, queries, head = normal(150, 16), normal(7, 16, seed=1).double(), EllipticalBonus(16, 0.3)
    for part in rows.split(batch):
        head.update(part)
    torch.testing.assert_close(head(queries), solved_bonus(rows, queries, 0.3))
    expected = torch.logdet(torch.eye(16) + rows.double().T @ rows.double() / 0.3)
    torch.testing.assert_close(head.log_determinant(), expected)


def test_many_nearly_equal_float32_rows():
    rows, head = 100 + 1e-3 * normal(20_000, 32), EllipticalBonus(32)
    for part in [*rows[:1000].split(1), *rows[1000:].split(8)]:
        head.update(part)
    queries = torch.cat([rows[:3], normal(3, 32)])
    expected = solved_bonus(rows, queries, 1).float()
    torch.testing.assert_close(head(queries), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("batch", [2, 100])
def test_huge_duplicated_columns_stay_finite(batch):
    rows, head = 1e9 * normal(100, 1).expand(-1, 8), EllipticalBonus(8)
    for part in rows.split(batch):
        head.update(part)
    assert 0 < head(rows).max() < 1


@pytest.mark.parametrize("diagonal", [False, True])
def test_one_hot_features_give_the_count_bonus(diagonal):
    head = EllipticalBonus(2, 0.5, blocks=3, diagonal=diagonal)
    head.update(torch.eye(2)[[0] * 6], torch.tensor([1, 2, 2, 2, 2, 2]))
    counts = torch.tensor([[0.0, 1, 5], [0, 0, 0]])
    torch.testing.assert_close(head(torch.eye(2)[:, None]), (counts + 0.5).rsqrt())
    assert head.log_determinant() == pytest.approx(math.log(3 * 11))


def test_the_elliptical_potential_bound_holds():
    rows, head, total = nn.functional.normalize(normal(300, 10)), EllipticalBonus(10), 0.0
    for row in rows:
        total += float(head(row)) ** 2
        head.update(row[None])
    assert head.log_determinant() <= total <= 2 * head.log_determinant() <= 20 * math.log(31)


def test_blocks_equal_the_crossed_features():
    rows, targets, actions = normal(40, 4), normal(40, seed=1), torch.arange(40) % 3
    crossed = (torch.eye(3)[:, :, None] * rows[:, None, None]).flatten(-2)
    taken = crossed[torch.arange(40), actions]
    head = RidgeQ(4, 0.2, blocks=3)
    head.update(rows, actions)
    head.fit(rows, targets, actions)
    weights = torch.linalg.solve(taken.T @ taken + 0.2 * torch.eye(12), taken.T @ targets)
    torch.testing.assert_close(head(rows[:, None]), crossed @ weights)
    expected = solved_bonus(taken, crossed.flatten(0, 1), 0.2).view(40, 3).float()
    torch.testing.assert_close(head.bonus(rows[:, None]), expected)


def test_each_environment_has_its_own_episode():
    rows, queries, head = normal(6, 3, 4), normal(3, 4, seed=1).double(), EpisodicBonus(3, 4)
    for step, row in enumerate(rows):
        head.update(row, torch.tensor([True, True, step < 2]))
        head.reset(torch.tensor([False, step == 3, False]))
    kept = [rows[:, 0], rows[4:, 1], rows[:2, 2]]
    expected = [solved_bonus(own, queries, 0.1)[env] for env, own in enumerate(kept)]
    torch.testing.assert_close(head(queries), torch.stack(expected))


@pytest.mark.parametrize(
    "make", [lambda: EllipticalBonus(4), lambda: EpisodicBonus(3, 4), lambda: RidgeQ(4)]
)
def test_module_contract(make):
    head, queries = make(), normal(2, 3, 4, seed=1).requires_grad_()
    head.update(normal(3, 4))
    if isinstance(head, RidgeQ):
        head.fit(normal(3, 4), normal(3))
    values, fresh = head(queries), make()
    fresh.load_state_dict(head.state_dict())
    compiled = torch.compile(head, backend="eager", fullgraph=True)
    for twin in fresh, copy.deepcopy(head).half(), rebuild(describe(head)), compiled:
        assert torch.equal(twin(queries), values)
    head.update(normal(3, 4, seed=2))
    values.sum().backward()
    assert values.shape == (2, 3) and queries.grad.abs().min() > 0


def test_bad_input_is_refused_and_changes_nothing():
    head = EllipticalBonus(3, blocks=2)
    for call, message in [
        (lambda: EllipticalBonus(3, ridge=0), "ridge"),
        (lambda: EllipticalBonus(10**6), "GB"),
        (lambda: head(torch.ones(2, 4)), "shape"),
        (lambda: head.update(torch.ones(2, 3)), "actions"),
        (lambda: head.update(torch.full((1, 3), math.nan), torch.tensor([0])), "finite"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not head.gram.any()


def test_regress_is_a_ridge_fit_that_passes_gradients():
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(2, 12, 3, dtype=torch.float64, generator=generator)
    head, actions = RidgeQ(3, 0.5, blocks=2), torch.arange(12) % 2
    for action, weights in enumerate(head.regress(features, targets, actions)):
        own = actions == action
        other = Ridge(0.5, fit_intercept=False).fit(features[own], targets[own])
        assert torch.allclose(weights.T, torch.tensor(other.coef_))
    assert not head.weights.any() and not head.bonus.gram.any()
    inputs = features.requires_grad_(), targets.requires_grad_()
    assert torch.autograd.gradcheck(lambda x, y: head.regress(x, y, actions), inputs)


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_fit_on_other_rows_than_those_of_the_gram_matrix_is_refused(diagonal):
    head, rows, actions = (
        RidgeQ(4, blocks=2, diagonal=diagonal),
        normal(60, 4),
        torch.arange(60) % 2,
    )
    head.update(rows, actions)
    head.fit(rows.flip(0) * (1 + 1e-7), rows[:, 0], actions.flip(0))
    others = [(rows[30:], actions[30:]), (rows, 1 - actions), (normal(60, 4, seed=5), actions)]
    others += [] if diagonal else [(rows * torch.tensor([1, -1, 1, 1]), actions)]
    for features, taken in others:
        with pytest.raises(InputError, match="not the rows that update was given"):
            head.fit(features, features[:, 0], taken)


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: EllipticalBonus(4), lambda: EpisodicBonus(3, 4), lambda: RidgeQ(4)]
)
def test_a_head_survives_inference_mode(make, made_inside):
    rows = normal(3, 4)
    with torch.inference_mode(made_inside):
        head = make()
    with torch.inference_mode():
        head.load_state_dict(make().state_dict())
        head.update(rows)
        if isinstance(head, RidgeQ):
            head.fit(rows, rows[:, 0])
        expected, state = head(rows), {k: v.clone() for k, v in head.state_dict().items()}
    head.update(rows)
    head.load_state_dict(state)
    values = head(rows.requires_grad_())
    values.sum().backward()
    assert torch.equal(values, expected) and rows.grad.any()
