import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError, features
from torchlmdp.features import (
    Conjunctions,
    Crossed,
    Encoder,
    Fourier,
    Gate,
    Identity,
    OneHot,
    PerAction,
    check_featurizer,
    concat,
)

BOX, BITS, GRID = spaces.Box(-1, 1, (3,)), spaces.MultiBinary(4), spaces.Box(0, 1, (2, 3))
MIXED = spaces.Dict({"room": spaces.Discrete(3), "place": BOX})


class Own(Encoder):
    def __init__(self, rule, **attributes):
        super().__init__(3)
        self.register_buffer("shift", torch.zeros(3))
        self.rule = rule
        vars(self).update(attributes)

    def forward(self, observations, step=0):
        return self.rule(self, observations)


class WrongAction(PerAction):
    def taken(self, observations, actions, step):
        return observations[:, 0]


@pytest.mark.parametrize(
    ("featurizer", "space"),
    [
        (Identity(MIXED), MIXED),
        (OneHot(spaces.Discrete(4)), spaces.Discrete(4)),
        (Conjunctions(BITS, 2), BITS),
        (Crossed(Gate(Fourier(BOX, 8)), 3), BOX),
        (concat(PerAction(GRID), Identity(GRID)), GRID),
        (Own(lambda self, x: x.sin() + self.shift), BOX),
    ],
)
def test_sound_featurizers_pass(featurizer, space):
    assert check_featurizer(featurizer, space, fresh=featurizer) is None


@pytest.mark.parametrize(
    ("featurizer", "message"),
    [
        (torch.nn.Linear(3, 3), "Subclass"),
        (Own(lambda _, x: x[..., :2]), r"returns the shape \[6, 2\]"),
        (Own(lambda _, x: x > 0), "floating-point"),
        (Own(lambda _, x: x.log()), "NaN"),
        (Own(lambda _, x: x.mul_(2)), "changes its input"),
        (Own(lambda self, x: x + self.shift.add_(1)), "changes shift in forward"),
        (Own(lambda _, x: x + torch.rand(3)), "second call"),
        (Own(lambda _, x: x - x.mean(0)), "in any batch"),
        (Own(lambda _, x: x[:, [2, 1, 0]]), "leading batch dimensions"),
        (Own(lambda _, x: x, table=torch.ones(3)), "featurizer.table is a plain tensor"),
        (Own(lambda _, x: x @ torch.eye(3)), r"after \.double\(\)"),
        (Own(lambda _, x: (x * 0).sqrt()), "gradient"),
        (Own(lambda _, x: x.missing), "fails on observations .* AttributeError"),
    ],
)
def test_each_fault_is_named(featurizer, message):
    with pytest.raises(InputError, match=message):
        check_featurizer(featurizer, BOX)


def test_a_shortcut_that_disagrees_and_hidden_state_are_named():
    with pytest.raises(InputError, match="method taken"):
        check_featurizer(WrongAction(GRID), GRID)
    first, second = (Own(lambda self, x: x * self.gain, gain=gain) for gain in (1, 2))
    with pytest.raises(InputError, match="outside its state_dict"):
        check_featurizer(first, BOX, fresh=second)


@pytest.mark.parametrize("learned", [features.MLP, features.Softmax])
def test_an_untrained_network_passes(learned):
    space = spaces.Box(-1, 1, (3,))
    horizon = {"horizon": 2} if learned is features.Softmax else {}
    check_featurizer(learned(space, **horizon), space)


def test_a_modules_device_is_that_of_its_children():
    class Mine(features.Encoder):
        def __init__(self):
            super().__init__(2)
            self.network = torch.nn.Linear(3, 2, device="meta")

    fixed = features.Identity(spaces.Box(-1, 1, (3,))).to("meta")
    joined = features.concat(features.concat(fixed, fixed), fixed)
    assert {each.device.type for each in (Mine(), joined, features.Crossed(joined, 2))} == {"meta"}
