import copy
import io

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import nn

from torchlmdp.errors import InputError
from torchlmdp.features import (
    Conjunctions,
    Crossed,
    Encoder,
    Featurizer,
    Gate,
    GroupLasso,
    GroupMCP,
    Identity,
    PerAction,
    SparseGroupLasso,
)
from torchlmdp.serialization import describe, rebuild


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mlp(inputs, outputs, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        hidden = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        return nn.Sequential(hidden, nn.Linear(32, outputs))


def train(model, optimizer, steps):
    """Fit a function of the first 3 of 20 inputs on fresh noisy batches; return the last loss."""
    for step in range(steps):
        inputs = draw(128, 21, seed=step)
        targets = inputs[:, 0] + inputs[:, 1].abs() + inputs[:, 2].tanh() + 0.1 * inputs[:, 20]
        loss = (model(inputs[:, :20])[:, 0] - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def stored(module, own=None):
    file = io.BytesIO()
    torch.save(describe(module), file)
    return rebuild(torch.load(io.BytesIO(file.getvalue()), weights_only=True), own)


def close_every_other(gate):
    for side in gate.sides().values():
        values = 0.5 + draw(side.weight.numel()).abs()
        values[::2] = 0
        side.weight.data = values.view_as(side.weight)
    return gate


@pytest.mark.parametrize("penalty", [GroupLasso(0.02), SparseGroupLasso(0.02), GroupMCP(0.02)])
def test_adam_closes_exactly_the_irrelevant_inputs(penalty):
    gate = Gate(mlp(20, 1))
    optimizer = torch.optim.Adam(gate.parameters(), lr=0.01)
    penalty.attach(optimizer, gate)
    assert train(gate, optimizer, 600) < 0.05
    assert gate.surviving_groups().tolist() == [0, 1, 2]
    assert (gate.group_norms()[3:] == 0).all()


def test_adam_zeroes_the_irrelevant_columns_of_a_first_layer():
    network = mlp(20, 1)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    GroupLasso(0.03).attach(optimizer, network[0][0], following=network)
    assert train(network, optimizer, 600) < 0.05
    assert network[0][0].weight.any(0).nonzero().flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_the_next_layer_cannot_undo_the_penalty(side):
    def gate_after_training(bound):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(layer.weight, 0.5)
        gate = Gate(layer) if side == "inputs" else Gate(nn.Identity(), outputs=1)
        model = gate if side == "inputs" else nn.Sequential(gate, layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        following = None if side == "inputs" else layer
        GroupLasso(0.2).attach(optimizer, gate, following=following, bound=bound)
        for _ in range(300):
            optimizer.zero_grad()
            ((model(torch.ones(1)) - 1).square() / 2).backward()
            optimizer.step()
        return gate.group_norms().item()

    # With the weight at its bound this is the Lasso, whose answer is 1 − strength.
    assert gate_after_training(bound=1) == pytest.approx(0.8, abs=1e-3)
    assert gate_after_training(bound=100) < 0.5


def test_groups_close_together_under_their_own_ids():
    gate = Gate(nn.Identity(), inputs=[7, 3, 7, 5])
    gate.inputs.weight.data = torch.tensor([3, 0.5, 4, 2])
    assert gate.group_norms().tolist() == [0.5, 2, 5]
    GroupLasso(1).prox_(gate, 1.0)
    assert gate.surviving_groups().tolist() == [5, 7]
    assert gate.surviving_entries().tolist() == [0, 2, 3]
    assert torch.allclose(gate.group_norms(), torch.tensor([0, 1, 5 - 2**0.5]))


def test_a_pruned_network_is_smaller_and_gives_the_same_outputs():
    gate = close_every_other(Gate(nn.Sequential(mlp(20, 8), nn.Tanh()), True, True))
    inputs, pruned = draw(2, 5, 20), gate.prune()
    expected = gate(inputs)[..., gate.surviving_entries("outputs")]
    shapes = [tuple(m.weight.shape) for m in pruned.modules() if isinstance(m, nn.Linear)]
    assert shapes == [(32, 10), (32, 32), (4, 32)]
    assert torch.allclose(pruned(inputs), expected, atol=1e-6)
    assert torch.equal(pruned.surviving_groups(), gate.surviving_groups())
    own = nn.Sequential(mlp(20, 8, seed=1), nn.Tanh())
    assert torch.equal(stored(pruned, own)(inputs), pruned(inputs))
    assert torch.equal(stored(gate, own)(inputs), gate(inputs))
    again = close_every_other(pruned).prune()
    assert torch.allclose(again(inputs), pruned(inputs)[..., 1::2], atol=1e-6)


def test_pruning_leaves_alone_the_layers_that_mix_their_columns():
    images = draw(5, 4, 5)
    for first in nn.Flatten(), nn.Sequential(nn.Sigmoid(), nn.Flatten()):
        network = nn.Sequential(first, mlp(20, 8), nn.Softmax(-1))
        gate = close_every_other(Gate(network, torch.arange(20).view(4, 5), 8))
        assert torch.allclose(gate.prune()(images), gate(images)[:, 1::2], atol=1e-6)


@pytest.mark.parametrize(
    ("inner", "shape"),
    [
        (Conjunctions(MultiBinary(4), 2), (4,)),
        (Crossed(Identity(Box(0, 1, (2, 3))), 3), (2, 3)),
        (PerAction(Box(0, 1, (3, 6))), (3, 6)),
    ],
)
def test_a_gated_feature_map_keeps_its_contract(inner, shape):
    observations, columns = (draw(7, *shape) > 0).to(torch.int8), torch.tensor([2, 0])
    gate = Gate(inner, True, True)
    assert torch.equal(gate(observations, 0), inner(observations, 0))
    pruned = stored(close_every_other(gate).prune())
    assert pruned.width == inner.width // 2
    assert pruned.name(1) == gate.name(3) == inner.name(3)
    whole = gate(observations, 0).unflatten(-1, (-1, inner.width))
    assert torch.equal(pruned(observations, 0), whole[..., 1::2].flatten(-2))
    for each in gate, pruned:
        if isinstance(inner, Encoder):
            assert isinstance(each, Encoder)
            chosen = each.columns(observations, 0, columns)
            assert torch.equal(chosen, each(observations)[:, columns])
        else:
            assert isinstance(each, Featurizer)
            assert each(observations).shape == (7, 3, each.dim)
            rows = each.rows(observations, 0)
            assert torch.equal(each.rows(observations, 0, columns), rows[..., columns])
            assert torch.equal(each.taken(observations, torch.full((7,), 2), 0), rows[:, -1])


def test_a_module_can_narrow_itself():
    class Projection(Encoder):
        def __init__(self, matrix):
            super().__init__(matrix.shape[1])
            self.matrix = matrix

        def forward(self, observations, step=0):
            return (observations @ self.matrix).cos()

        def keep_inputs(self, kept):
            return Projection(self.matrix[kept])

        def keep_outputs(self, kept):
            return Projection(self.matrix[:, kept])

    gate, inputs = close_every_other(Gate(Projection(draw(6, 4)), 6, True)), draw(5, 6)
    pruned = gate.prune()
    assert pruned.module.matrix.shape == (3, 2)
    assert torch.allclose(pruned(inputs), gate(inputs)[:, 1::2], atol=1e-5)


def test_it_behaves_as_a_module():
    gate, inputs = close_every_other(Gate(mlp(20, 4), True, True)), draw(3, 20)
    fresh = Gate(mlp(20, 4, seed=1), True, True)
    fresh.load_state_dict(gate.state_dict())
    for other in fresh, copy.deepcopy(gate), torch.compile(gate, backend="eager", fullgraph=True):
        assert torch.equal(other(inputs), gate(inputs))
    assert torch.autograd.gradcheck(gate.double().prune(), inputs.double().requires_grad_())
    channels = Gate(Identity(Box(0, 1, (2, 2, 3))).double(), inputs=[0, 1, 2])
    assert copy.deepcopy(channels)(torch.ones(1, 2, 2, 3)).dtype == torch.float64


def test_bad_input_is_refused_by_name():
    layer = nn.Linear(3, 2)
    for name, call in [
        ("inputs", lambda: Gate(layer, [0, 1])),
        ("inputs", lambda: Gate(layer, [0.5, 1, 2])),
        ("inputs", lambda: Gate(nn.ReLU())),
        ("inputs", lambda: Gate(layer, False)),
        ("inputs", lambda: Gate(Identity(Discrete(3)))),
        ("outputs", lambda: Gate(layer, outputs=3)),
        ("side", lambda: Gate(layer).group_norms("outputs")),
        ("Every output", lambda: close_every_other(Gate(nn.Linear(3, 1), outputs=True)).prune()),
    ]:
        with pytest.raises(InputError, match=f"^{name}"):
            call()
