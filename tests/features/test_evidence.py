"""Penalties that are attached without a strength."""

import io
from functools import partial

import pytest
import torch
from torch import nn, optim

from torchlmdp.features import Gate, GroupLasso, GroupMCP, SparseGroupLasso

INPUTS = 20
ADAM = partial(optim.Adam, lr=0.02)


def attached(penalty, make_optimizer=ADAM, gated=True):
    layer = nn.Linear(INPUTS, 1)
    nn.init.constant_(layer.weight, 0.05)
    nn.init.zeros_(layer.bias)
    model = Gate(layer) if gated else layer
    optimizer = make_optimizer(model.parameters())
    penalty.attach(optimizer, model)
    return model, optimizer


def train(model, optimizer, effects, steps=range(400), scale=1.0, rows=20_000):
    """Regress on the first inputs, in minibatches of a buffer; return the inputs left open."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(rows, INPUTS, generator=generator)
    targets = inputs[:, : len(effects)] @ torch.tensor(effects)
    targets += 0.3 * torch.randn(rows, generator=generator)
    for step in steps:
        batch = torch.randint(rows, (64,), generator=generator.manual_seed(step))
        optimizer.zero_grad()
        (scale * (model(inputs[batch])[:, 0] - targets[batch]).square().mean()).backward()
        optimizer.step()
    weights = model.group_norms() if isinstance(model, Gate) else model.weight[0]
    return weights.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("penalty", "make_optimizer", "scale", "gated"),
    [
        (GroupMCP(), ADAM, 1e-4, True),
        (GroupLasso(), partial(optim.AdamW, lr=0.02), 1e6, True),
        (SparseGroupLasso(), partial(optim.RMSprop, lr=0.005), 1, True),
        (GroupMCP(), partial(optim.SGD, lr=1e-5, momentum=0.9), 1e3, True),
        (GroupLasso(), partial(optim.SGD, lr=0.03), 1, False),
    ],
)
def test_only_the_noise_closes_at_any_scale(penalty, make_optimizer, scale, gated):
    model, optimizer = attached(penalty, make_optimizer, gated)
    assert train(model, optimizer, [1, -1, 0.15], scale=scale) == [0, 1, 2]


def test_the_chance_correlations_of_a_small_buffer_close():
    assert train(*attached(GroupMCP()), [1.0, -1.0], range(600), rows=300) == [0, 1]


def test_weak_inputs_stay_open_when_all_matter():
    assert train(*attached(GroupMCP()), [1] + [0.1] * (INPUTS - 1)) == list(range(INPUTS))


@pytest.mark.parametrize("penalty", [GroupMCP(), GroupLasso(100), GroupMCP(100)])
def test_an_input_stays_open_even_if_none_matters(penalty):
    assert train(*attached(penalty), [0.0], range(300))


def test_a_closed_input_opens_when_it_comes_to_matter():
    model, optimizer = attached(GroupMCP())
    assert train(model, optimizer, [1.0]) == [0]
    assert train(model, optimizer, [1.0, 0.0, -1.0], range(400, 600)) == [0, 2]


def test_the_optimisers_state_resumes_it_exactly():
    (model, optimizer), (resumed, fresh) = attached(GroupMCP()), attached(GroupMCP())
    train(model, optimizer, [1.0], range(131))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    fresh.load_state_dict(state)
    for pair in (model, optimizer), (resumed, fresh):
        assert len(train(*pair, [1.0], range(131, 200))) < INPUTS
    assert torch.equal(model.group_norms(), resumed.group_norms())
