import itertools

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary

from torchlmdp.errors import InputError
from torchlmdp.features import Conjunctions
from torchlmdp.serialization import describe, rebuild

CUBE = torch.tensor(list(itertools.product([0, 1], repeat=5)), dtype=torch.int8)


@pytest.mark.parametrize(("depth", "width"), [(1, 11), (3, 131), (9, 3**5)])
def test_every_column_is_what_its_name_says(depth, width):
    encoder = Conjunctions(MultiBinary(5), depth)
    names = [encoder.name(column) for column in range(encoder.width)]
    assert len(set(names)) == encoder.width == width
    assert names[:3] == ["true", "x0", "!x0"]
    lengths = [name.count("x") for name in names]
    assert lengths == sorted(lengths)
    expected = torch.ones(32, width)
    for column, name in enumerate(names[1:], 1):
        for literal in name.split(" & "):
            expected[:, column] *= CUBE[:, int(literal[-1])] != literal.startswith("!")
    assert torch.equal(encoder(CUBE), expected)
    chosen = torch.tensor([width - 1, 0, 7, 7])
    assert torch.equal(encoder.columns(CUBE, 0, chosen), expected[:, chosen])


def test_it_behaves_as_a_module():
    encoder = Conjunctions(MultiBinary(5), 2)
    expected = encoder(CUBE)
    assert torch.equal(rebuild(describe(encoder))(CUBE), expected)
    assert torch.equal(encoder(CUBE.view(4, 8, 5)).flatten(0, 1), expected)
    assert torch.equal(torch.compile(encoder, backend="eager", fullgraph=True)(CUBE), expected)
    assert torch.autograd.gradcheck(encoder.double(), CUBE[:2].double().requires_grad_())


def test_other_observations_are_refused():
    for space in Box(-1, 1, (4,)), Discrete(3):
        with pytest.raises(InputError, match="0 or 1"):
            Conjunctions(space)
    floats = Conjunctions(Box(0, 1, (5,)))
    assert torch.equal(floats(CUBE.float()), Conjunctions(MultiBinary(5))(CUBE))
    with pytest.raises(InputError, match="0 or 1"):
        floats(CUBE / 2)


def test_too_many_are_refused_with_the_estimate():
    with pytest.raises(InputError, match=r"8\.2e\+10 conjunctions.*GB.*featurizer\.depth"):
        Conjunctions(MultiBinary(200), 5)
    with pytest.raises(InputError, match="makes over"):
        Conjunctions(MultiBinary(5000), 5000)
