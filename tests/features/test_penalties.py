import cvxpy as cp
import numpy as np
import pytest
import torch
from torch import nn, optim

from torchlmdp.errors import InputError
from torchlmdp.features import GroupLasso, GroupMCP, SparseGroupLasso

IDS = [4, 4, 0, 7, 7, 7, 2, 9]
PENALTIES = [GroupLasso(0.8), SparseGroupLasso(0.8, 0.3), GroupMCP(0.8, knee=2.0)]


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def group_norms(x, ids):
    """(√size, ‖·‖) of each group of columns of a cvxpy matrix."""
    members = [np.flatnonzero(np.array(ids) == group) for group in sorted(set(ids))]
    return [(np.sqrt(len(own)), cp.norm(x[:, own], "fro")) for own in members]


@pytest.mark.parametrize("l1_ratio", [0, 0.3, 1])
@pytest.mark.parametrize("even", [True, False])
def test_convex_steps_and_values_match_cvxpy(l1_ratio, even):
    start = draw(3, 8) * torch.tensor([0.1, 0.1, 2, 1, 1, 1, 0.05, 3])
    steps = torch.full_like(start, 0.7) if even else draw(3, 8, seed=1).exp()
    x = cp.Variable((3, 8))
    grouped = sum(size * norm for size, norm in group_norms(x, IDS))
    value = 0.8 * ((1 - l1_ratio) * grouped + l1_ratio * cp.sum(cp.abs(x)))
    distance = cp.sum(cp.square(x - start.numpy()) / (2 * steps.numpy()))
    cp.Problem(cp.Minimize(distance + value)).solve(solver=cp.SCS, eps=1e-9)
    penalty = SparseGroupLasso(0.8, l1_ratio) if l1_ratio else GroupLasso(0.8)
    penalty.prox_(start, 0.7 if even else steps, groups=IDS)
    assert np.allclose(start, x.value, atol=1e-6)
    assert np.array_equal(start == 0, abs(x.value) < 1e-6)
    assert 0 < (start == 0).sum() < start.numel()
    assert penalty(start, groups=IDS) == pytest.approx(value.value, abs=1e-5)


def test_the_mcp_step_matches_repeated_linearisation_in_cvxpy():
    start = draw(3, 8) * torch.tensor([0.1, 0.1, 0.6, 0.7, 0.7, 0.7, 0.05, 3])
    steps = 0.3 + draw(3, 8, seed=1).sigmoid() / 2
    x, slopes = cp.Variable((3, 8)), cp.Parameter(5, nonneg=True, value=np.zeros(5))
    norms = group_norms(x, IDS)
    distance = cp.sum(cp.square(x - start.numpy()) / (2 * steps.numpy()))
    problem = cp.Problem(cp.Minimize(distance + slopes @ cp.hstack([n for _, n in norms])))
    for _ in range(15):
        problem.solve(solver=cp.SCS, eps=1e-9)
        slopes.value = np.array([0.8 * max(0, size - norm.value / 2) for size, norm in norms])
    shrunk = start.clone()
    GroupMCP(0.8, knee=2.0).prox_(shrunk, steps, groups=IDS)
    assert np.allclose(shrunk, x.value, atol=1e-5)
    assert torch.equal(shrunk[:, 7], start[:, 7])
    assert (shrunk[:, :2] == 0).all()
    assert 0 < shrunk[:, 3:6].norm() < start[:, 3:6].norm()


@pytest.mark.parametrize("step", [0.5, 2.5, 6.0])
def test_the_mcp_step_is_the_global_minimum_even_when_concave(step):
    start, grid = torch.linspace(-5, 5, 97).double(), torch.linspace(-5, 5, 10_001).double()
    size = grid.abs().clamp(max=2)
    objective = (grid - start[:, None]) ** 2 / (2 * step) + 0.8 * (size - size**2 / 4)
    GroupMCP(0.8, knee=2.0).prox_(start, step)
    assert torch.allclose(start, grid[objective.argmin(1)], atol=1e-3)
    assert GroupMCP(0.8, knee=2.0)(grid) == pytest.approx(0.8 * (size - size**2 / 4).sum())


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_zero_group_has_a_finite_gradient_and_stays_zero(penalty):
    weight = draw(3, 4).requires_grad_()
    assert torch.autograd.gradcheck(penalty, weight)
    weight.data[:, 1] = 0
    penalty(weight).backward()
    assert weight.grad.isfinite().all()
    before = weight.detach().clone()
    penalty.prox_(weight, 0.0)
    assert torch.allclose(weight, before)
    penalty.prox_(weight, 0.1)
    assert weight.isfinite().all()
    assert (weight[:, 1] == 0).all()


def test_output_groups_take_their_bias_and_convolutions_their_kernels():
    layer = nn.Conv2d(2, 3, 2).double()
    layer.weight.data = draw(3, 2, 2, 2) * torch.tensor([1, 0.01, 1])[:, None, None, None]
    layer.bias.data = torch.tensor([1, 0.01, 1]).double()
    by_hand = torch.cat([layer.weight.flatten(1), layer.bias[:, None]], 1).norm(dim=1).sum()
    assert torch.isclose(GroupLasso(1)(layer, "outputs"), by_hand)
    assert torch.isclose(GroupLasso(1)(layer), sum(layer.weight[:, c].norm() for c in range(2)))
    GroupLasso(1).prox_(layer, 0.2, "outputs")
    assert (layer(draw(5, 2, 4, 4)).abs().amax((0, 2, 3)) > 0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.SGD, {"lr": 0.1}),
        (optim.SGD, {"lr": 0.02, "momentum": 0.8}),
        (optim.Adam, {"lr": 0.03}),
        (optim.Adam, {"lr": 0.03, "amsgrad": True}),
        (optim.Adamax, {"lr": 0.05}),
        (optim.Adagrad, {"lr": 0.5}),
        (optim.Adadelta, {"lr": 1.0, "eps": 1e-3}),
        (optim.RMSprop, {"lr": 0.01, "momentum": 0.5}),
    ],
)
def test_every_optimiser_rests_at_the_penalised_minimum(kind, settings):
    inputs = draw(60, 6) * torch.tensor([1, 2, 0.5, 1, 2, 1])
    targets = inputs[:, :2] @ (draw(2, 3, seed=1) * torch.tensor([2, 0.3, 1])) + draw(60, 3, seed=2)
    x = cp.Variable((3, 6))
    loss = cp.sum_squares(inputs.numpy() @ x.T - targets.numpy()) / 120
    cp.Problem(cp.Minimize(loss + 0.6 * cp.sum(cp.norm(x, axis=0)))).solve()
    weight = nn.Parameter(draw(3, 6, seed=3))
    optimizer = kind([weight], **settings)
    GroupLasso(0.6).attach(optimizer, weight)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        optimizer.zero_grad()
        ((inputs @ weight.T - targets).square().sum() / 120).backward()
        optimizer.step()
        schedule.step()
    assert np.allclose(weight.detach(), x.value, atol=0.01)
    assert np.array_equal(weight == 0, abs(x.value) < 1e-5)
    assert (weight == 0).any()


def test_bad_input_is_refused_by_name():
    layer, penalty = nn.Linear(3, 2), GroupLasso(1)
    for name, call in {
        "strength": lambda: GroupLasso(-1),
        "strength must be given": lambda: GroupLasso().prox_(layer, 1),
        "window": lambda: penalty.attach(optim.SGD(layer.parameters()), layer, window=0),
        "l1_ratio": lambda: SparseGroupLasso(1, 2),
        "knee": lambda: GroupMCP(1, 0),
        "target": lambda: penalty(nn.ReLU()),
        "over": lambda: penalty(layer, "columns"),
        "groups": lambda: penalty(layer, groups=[0, 1]),
        "step": lambda: penalty.prox_(layer, -1),
        "optimizer": lambda: penalty.attach(optim.SGD([layer.bias]), layer),
    }.items():
        with pytest.raises(InputError, match=f"^{name}"):
            call()
