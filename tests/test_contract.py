"""Every public nn.Module is a good torch citizen. A new one needs one line in CASES."""

import copy
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.envs import GymEnv

import torchlmdp
from torchlmdp import features, heads
from torchlmdp.envs import EnvSpec, ObservationSpec
from torchlmdp.integrations import sb3, torchrl
from torchlmdp.policies.base import Mixture, RollIn, UniformPolicy
from torchlmdp.policies.greedy import linear_policy as greedy_on
from torchlmdp.selection.conjunction_search import Literal

BOX, BITS = spaces.Box(-1, 1, (4,)), spaces.MultiBinary(4)
IMAGE = spaces.Box(-1, 1, (12, 12, 3))
SPEC = EnvSpec(ObservationSpec.of(BOX), num_actions=3, horizon=2)


def draw(*shape, seed=99):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


class Case(NamedTuple):
    """`build(seed)` gives a module whose state depends on the seed, where it has any.

    `inputs` has a batch dimension first. `call` runs the module on them.
    """

    build: Callable
    inputs: torch.Tensor = draw(6, 4)
    call: Callable = lambda module, inputs: module(inputs)
    differentiable: bool = True


def updated(head, seed, *shape):
    head.update(draw(*shape, seed=seed))
    return head


def lsvi_head(seed):
    head, features = heads.LSVIHead(4, 2, 0.5), draw(9, 4, seed=seed)
    head.fit(features, torch.arange(9) % 2, 10 * features[:, 0], -features, features[:, 1] > 0)
    return head


def cover_head(seed):
    head, features = heads.CoverHead(4, 2, 0.5), draw(9 + seed, 4, seed=seed)
    actions = torch.arange(len(features)) % 2
    head.fit(features, actions, -features, features[:, 1] > 0, features[:2], updates=2)
    return head


def ridge_q(seed):
    head = updated(heads.RidgeQ(4), seed, 9, 4)
    head.fit(draw(9, 4, seed=seed), draw(9, seed=seed))
    return head


def emulator(seed):
    head, states = heads.Emulator(4), (draw(200, 4, seed=seed) > 0).float()
    head.fit(states, states[:, [seed, 3, 3, 3]])
    return head


def greedy_cover(seed):
    head, reached = heads.GreedyCover(4), torch.eye(4).double()
    head.fit(reached[: 2 + seed], lambda direction: (None, reached[direction.argmax()]))
    return head


def gate(seed):
    gated = features.Gate(features.Fourier(BOX, 5, seed=seed), inputs=True, outputs=True)
    gated.inputs.weight.data = draw(4, seed=seed)
    return gated


def grown(seed):
    encoder = features.GrownConjunctions(BOX, 4, 2)
    encoder._add([(Literal(seed, 0, 1),), (Literal(2, -1, 0), Literal(3, 0, 1))])
    return encoder


def linear_policy(seed):
    crossed, columns = features.Crossed(features.Identity(BOX), 3), torch.arange(4)[None]
    return greedy_on(SPEC, crossed, columns, draw(1, 3, 5, seed=seed))


def act(policy, inputs):
    """A policy takes one batch dimension, as a vector environment gives it."""
    flat, generator = inputs.flatten(0, -2), torch.Generator().manual_seed(0)
    members = torch.zeros(len(flat), dtype=torch.long)
    return policy(flat, 0, generator, members).view(inputs.shape[:-1])


def transform(seed):
    base = GymEnv("CartPole-v1")
    base.set_seed(seed)
    added = torchrl.EllipticalBonusTransform(base, episodic=False, seed=seed)
    env = base.append_transform(added)
    env.step(env.reset().set("action", torch.tensor([1, 0])))
    return added.clone()


def replay(module, inputs):
    batch = inputs.shape[:-1]
    flags = torch.zeros(*batch, 1, dtype=torch.bool)
    following = {"observation": inputs, "reward": flags.to(inputs.dtype), "done": flags}
    data = {"observation": inputs, "action": torch.zeros(*batch, 2), "next": following}
    return module(TensorDict(data, batch))["next", "intrinsic_reward"]


POLICY = {"call": act, "differentiable": False}
CASES = {
    "Conjunctions": Case(lambda seed: features.Conjunctions(BITS, 2), (draw(6, 4) > 0).float()),
    "CoverHead": Case(cover_head),
    "Crossed": Case(lambda seed: features.Crossed(features.Fourier(BOX, 5, seed=seed), 3)),
    "EllipticalBonus": Case(lambda seed: updated(heads.EllipticalBonus(4), seed, 9, 4)),
    "EllipticalBonusTransform": Case(transform, call=replay),
    "Emulator": Case(emulator),
    "GrownConjunctions": Case(grown, differentiable=False),
    "EncoderExtractor": Case(lambda seed: sb3.EncoderExtractor(BOX, gate(seed))),
    "EpisodicBonus": Case(lambda s: updated(heads.EpisodicBonus(2, 4), s, 2, 4), draw(6, 2, 4)),
    "Fourier": Case(lambda seed: features.Fourier(BOX, 5, seed=seed)),
    "Gate": Case(gate),
    "GreedyCover": Case(greedy_cover),
    "Identity": Case(lambda seed: features.Identity(BOX)),
    "OneHot": Case(lambda seed: features.OneHot(BITS), draw(6, 4) > 0, differentiable=False),
    "PerAction": Case(lambda seed: features.PerAction(spaces.Box(-1, 1, (3, 4))), draw(6, 3, 4)),
    "Polynomial": Case(lambda seed: features.Polynomial(BOX, 2)),
    "RadialBasis": Case(lambda seed: features.RadialBasis(BOX, 5, seed=seed)),
    "Tiles": Case(lambda seed: features.Tiles(BOX, seed=seed), differentiable=False),
    "LSVIHead": Case(lsvi_head),
    "RidgeQ": Case(ridge_q),
    "CNN": Case(lambda seed: features.CNN(IMAGE, seed=seed), draw(6, 12, 12, 3)),
    "Learned": Case(lambda seed: features.Learned(features.Fourier(BOX, 5, seed=seed), BOX)),
    "MLP": Case(lambda seed: features.MLP(BOX, seed=seed)),
    "Softmax": Case(lambda seed: features.Softmax(BOX, horizon=2, seed=seed)),
    "ValuePolicy": Case(linear_policy, **POLICY),
    "Mixture": Case(lambda seed: Mixture([linear_policy(seed), linear_policy(2)]), **POLICY),
    "RollIn": Case(lambda seed: RollIn(linear_policy(seed), 1), **POLICY),
    "UniformPolicy": Case(lambda seed: UniformPolicy(SPEC), **POLICY),
}
ABSTRACT = {"Encoder", "Featurizer", "Policy"}


def public_modules():
    packages = [torchlmdp, sb3, torchrl] + [
        importlib.import_module(f"torchlmdp.{info.name}")
        for info in pkgutil.iter_modules(torchlmdp.__path__)
        if info.ispkg
    ]
    public = {n: getattr(p, n) for p in packages for n in getattr(p, "__all__", ())}
    return {n: x for n, x in public.items() if inspect.isclass(x) and issubclass(x, nn.Module)}


def test_every_public_module_has_a_case():
    assert not public_modules().keys() - ABSTRACT - CASES.keys()


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.mark.parametrize("name", CASES)
def test_is_built_without_global_randomness(name):
    before = torch.get_rng_state()
    assert name in [kind.__name__ for kind in type(CASES[name].build(0)).__mro__]
    assert torch.equal(before, torch.get_rng_state())


def test_state_dict_round_trips_into_a_differently_seeded_instance(case, tmp_path):
    module, fresh = case.build(0), case.build(1)
    torch.save(module.state_dict(), tmp_path / "state.pt")
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(case.call(fresh, case.inputs), case.call(module, case.inputs))


def test_a_deep_copy_agrees_and_shares_nothing(case):
    module = case.build(0)
    twin, expected = copy.deepcopy(module), case.call(module, case.inputs).clone()
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert torch.equal(case.call(twin, case.inputs), expected)


def test_to_moves_every_tensor_and_casts_the_outputs(case):
    module = case.build(0)
    expected = case.call(module, case.inputs)
    wide = case.inputs.double() if case.inputs.is_floating_point() else case.inputs
    actual = case.call(module.double(), wide)
    assert actual.dtype == (torch.float64 if expected.is_floating_point() else expected.dtype)
    torch.testing.assert_close(actual.to(expected), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(case.call(module.float(), case.inputs).to(expected), expected)
    parts = list(module.to("meta").modules())
    plain = [x for part in parts for x in vars(part).values() if isinstance(x, torch.Tensor)]
    assert all(tensor.is_meta for tensor in [*module.parameters(), *module.buffers(), *plain])


def test_keeps_leading_batch_dimensions(case):
    module = case.build(0)
    nested = case.call(module, case.inputs.unflatten(0, (2, -1)))
    torch.testing.assert_close(nested, case.call(module, case.inputs).unflatten(0, (2, -1)))


def test_forward_changes_nothing(case):
    module, inputs = case.build(0), case.inputs.clone()
    before = copy.deepcopy(module.state_dict())
    case.call(module, inputs)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(inputs, case.inputs)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].differentiable])
def test_gradients_reach_the_inputs(name):
    case = CASES[name]
    inputs = case.inputs.clone().requires_grad_()
    outputs = case.call(case.build(0), inputs)
    (outputs * draw(*outputs.shape, seed=5)).sum().backward()
    assert inputs.grad.isfinite().all() and inputs.grad.any()


def test_runs_under_compile(case):
    module = case.build(0)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = case.call(torch.compile(module, backend="aot_eager"), case.inputs)
        torch.testing.assert_close(compiled, case.call(module, case.inputs))
