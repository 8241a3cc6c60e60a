"""An exported policy gives the policy's own action values, in every runtime."""

import os

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp import features as F
from torchlmdp.algorithms import LSVIUCB, PCID, POEM, LoggedData, LSVIUCBPlusPlus, fit_offline
from torchlmdp.envs import EnvSpec, GymEnvironment, ObservationSpec, PCIDLock, SparseLock
from torchlmdp.features.base import as_featurizer
from torchlmdp.features.selected import Distinct, Selected, fingerprints
from torchlmdp.heads import LSVIHead
from torchlmdp.heads.values import FittedQ, TableQ
from torchlmdp.policies import UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy, linear_policy

BOX, BITS, GRID = spaces.Box(-1, 1, (4,)), spaces.MultiBinary(4), spaces.MultiDiscrete([3, 2])
ROWS, IMAGE = spaces.Box(-1, 1, (3, 4)), spaces.Box(0, 255, (8, 8, 3), np.uint8)


def sample(space, count, seed=0):
    space.seed(seed)
    return torch.from_numpy(np.array([space.sample() for _ in range(count)]))


class Clocked(F.Encoder):
    def forward(self, observations, step=0):
        return observations * (step + 1)


def random_policy(space, *parts):
    """Two steps with a head, on every third column, and one without."""
    generator = torch.Generator().manual_seed(0)
    features = F.concat(*parts)
    features = F.Crossed(features, 3) if isinstance(features, F.Encoder) else features
    columns = [torch.arange(step, features.width, 3) for step in (0, 1)]
    weights = [torch.randn(features.blocks, len(own) + 1, generator=generator) for own in columns]
    spec = EnvSpec(ObservationSpec.of(space), 3, 3)
    return linear_policy(spec, features, columns, weights), sample(space, 9)


def seen_states():
    seen = sample(BOX, 9) * torch.tensor([1, 1e-41, 0, 1e30])
    encoder = Selected(
        F.Identity(BOX), [0, 1, 2, 3], Distinct(fingerprints(seen[:6]).sort().values)
    )
    table = torch.arange(21.0).view(7, 3).sin()
    return ValuePolicy(
        EnvSpec(ObservationSpec.of(BOX), 3, 3), encoder, LSVIHead(7, 3, fits=[TableQ(table)])
    ), seen


def listed_by_step():
    """A table of some of the states seen, in which the step is part of the state."""
    seen = sample(BOX, 9)
    hashes = fingerprints(torch.cat([seen[:, :1], torch.arange(9)[:, None] % 3], 1)).sort().values
    encoder = Selected(F.Identity(BOX), [0], Distinct(hashes), clock=True)
    head = FittedQ(states=torch.tensor([0, 2, 3, 5, 8]), table=torch.arange(18.0).view(6, 3).sin())
    return ValuePolicy(EnvSpec(ObservationSpec.of(BOX), 3, 3), encoder, [head] * 3), seen


def learned(algorithm, env, features, episodes):
    policy = algorithm(env, features(env.spec.observation), episodes).learn()
    return policy, env.reset(9, torch.Generator().manual_seed(1))


def lake(algorithm):
    policy, _ = learned(algorithm, GymEnvironment("FrozenLake-v1", horizon=4), F.OneHot, 30)
    return policy, torch.arange(9)


def logged(space, features):
    """Action 1 is never logged."""
    seen, random = sample(space, 401), np.random.default_rng(0)
    actions = 2 * random.integers(2, size=400)
    rewards = seen[:-1, 0].numpy() * (actions - 1) + random.normal(0, 0.1, 400)
    data = LoggedData(seen[:-1], actions, rewards, seen[1:], actions * 0, np.arange(400) % 2)
    return fit_offline(data, features(space)).policy, seen[:9]


CASES = {
    "fixed": lambda: random_policy(
        BOX,
        F.Identity(BOX),
        F.Fourier(BOX, 6),
        F.RadialBasis(BOX, 6),
        F.Tiles(BOX, 2, 3),
        F.Polynomial(BOX, 2),
    ),
    "trained": lambda: random_policy(
        BOX,
        F.Softmax(BOX, 3),
        F.MLP(BOX, penalty="group_lasso").prune(),
        F.Gate(F.Fourier(BOX, 6), True, True),
        Clocked(4),
        Selected(F.Identity(BOX), [1, 3], clock=True),
    ),
    "image": lambda: random_policy(IMAGE, F.CNN(IMAGE)),
    "bits": lambda: random_policy(BITS, F.Conjunctions(BITS, 3), F.OneHot(BITS), F.OneHot(BITS)),
    "grid": lambda: random_policy(GRID, F.Identity(GRID), F.Tiles(GRID, 2, 3)),
    "rows": lambda: random_policy(ROWS, F.PerAction(ROWS), F.Identity(ROWS)),
    "seen": seen_states,
    "listed": listed_by_step,
    "table": lambda: lake(LSVIUCB),
    "envelope": lambda: learned(LSVIUCBPlusPlus, SparseLock(16, 2, 3), F.PerAction, 40),
    "poem": lambda: learned(POEM, SparseLock(16, 2, 3), F.PerAction, 300),
    "decoded": lambda: learned(PCID, PCIDLock(horizon=2), F.Identity, 300),
    "logged table": lambda: logged(GRID, F.OneHot),
    "logged dense": lambda: logged(BOX, F.Identity),
}


# Each conversion takes seconds. With EXPORT_ALL set, all are converted, and Inductor compiles.
ALL = "EXPORT_ALL" in os.environ


def exported(name):
    policy, seen = CASES[name]()
    steps = torch.arange(9) % 5
    expected = torch.stack([policy.action_values(seen, int(s))[i] for i, s in enumerate(steps)])
    assert expected.std() > 0
    return policy.export(), seen, steps, expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_module_gives_each_row_the_values_of_its_step(name):
    module, seen, steps, expected = exported(name)
    assert torch.allclose(module(seen, steps), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES if ALL else ["fixed", "seen", "listed", "logged dense"])
def test_every_runtime_agrees_for_any_batch(name, tmp_path):
    module, seen, steps, expected = exported(name)
    batch = {0: torch.export.Dim("batch", max=2**31)}
    program = torch.export.export(module, (seen[:3], steps[:3]), dynamic_shapes=(batch, batch))
    torch.onnx.export(program, f=tmp_path / "policy.onnx", external_data=False, verbose=False)
    assert os.listdir(tmp_path) == ["policy.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="inductor" if ALL else "eager")

    def onnx(seen, steps):
        return torch.tensor(
            session.run(None, {"observations": seen.numpy(), "step": steps.numpy()})[0]
        )

    for run in program.module(), compiled, onnx:
        assert torch.allclose(run(seen, steps), expected, rtol=1e-4, atol=1e-4)
    assert torch.allclose(onnx(seen[4:5], steps[4:5]), expected[4:5], atol=1e-4)


def test_the_module_is_a_copy_and_other_policies_are_refused():
    policy, seen = random_policy(BOX, F.Fourier(BOX, 6))
    before = policy.action_values(seen, 0)
    for buffer in policy.export().buffers():
        buffer.zero_()
    assert torch.equal(policy.action_values(seen, 0), before)
    with pytest.raises(InputError, match="no action values"):
        UniformPolicy(policy.spec).export()


@pytest.mark.filterwarnings("ignore")
def test_the_export_of_a_masked_policy_takes_the_mask():
    policy, seen = random_policy(BOX, F.Identity(BOX))
    policy.spec.mark_masked()
    steps, mask = torch.zeros(9, dtype=torch.long), torch.arange(27).view(9, 3) % 2 == 0
    module = torch.export.export(policy.export(), (seen, steps, mask)).module()
    assert module(seen, steps, mask).argmax(1).equal(policy.act(seen, steps, mask))
    with pytest.raises(InputError, match="learned with an action mask"):
        policy.export()(seen, steps)


@pytest.mark.filterwarnings("ignore")
def test_tracing_before_any_call_leaves_the_module_as_it_was():
    spec, features = EnvSpec.of(BOX, spaces.Box(-1, 1, (1,)), 1), F.Crossed(F.Identity(BOX), 5)
    weights = torch.arange(25.0).view(5, 5).sin()
    policy = linear_policy(spec, features, [torch.arange(4)], [weights])
    module, inputs = policy.export(), (sample(BOX, 9), torch.zeros(9, dtype=torch.long))
    traced = torch.export.export(module, inputs).module()(*inputs)
    assert module(*inputs).tolist() == traced.tolist() == policy.act(*inputs).tolist()


@pytest.mark.filterwarnings("ignore")
def test_onnx_gives_the_real_valued_actions_that_act_does(tmp_path):
    spec = EnvSpec.of(BOX, spaces.Box(-2, 3, (2,)), 1)
    generator, steps = torch.Generator().manual_seed(0), torch.zeros(9, dtype=torch.long)
    weights = torch.randn(spec.num_actions, 5, generator=generator).double()
    featurizer = as_featurizer(F.Identity(BOX), spec.num_actions)
    policy = ValuePolicy(spec, featurizer, [FittedQ(weights=weights)])
    seen, batch = torch.rand(9, 4, generator=generator), {0: torch.export.Dim("batch", max=2**31)}
    inputs = seen[:3], steps[:3]
    program = torch.export.export(policy.export(), inputs, dynamic_shapes=(batch, batch))
    torch.onnx.export(program, f=tmp_path / "policy.onnx", external_data=False, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (found,) = session.run(None, {"observations": seen.numpy(), "step": steps.numpy()})
    assert np.allclose(found, policy.act(seen, 0), atol=1e-4)
