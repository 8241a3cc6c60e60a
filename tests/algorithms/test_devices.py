"""Every learner on a pretend GPU. It finds tensors that are left on the CPU, and nothing more."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.algorithms.test_invariance import HORIZON, LEARNERS, ONLINE, Guarded
from torchlmdp.algorithms import POEM, DiscountedLSVI
from torchlmdp.envs import EnvSpec, GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import CNN, MLP, Identity
from torchlmdp.policies import UniformPolicy

GPU = torch.device("cuda", 0)
# Their other tensors lend only a shape or values, and may be anywhere.
LENIENT = {"copy_", "view_as", "new_tensor", "_has_compatible_shallow_copy_type", "__deepcopy__"}


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def placed(result, gpu):
    for tensor in tensors_in(result) if gpu else ():
        tensor.untyped_storage().on_gpu = True
    return result


class PretendGPU(TorchFunctionMode):
    """Marks the storage of each tensor that would be on the GPU, and refuses what CUDA would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        given = tensors_in(args, kwargs)
        gpu = any(map(on_gpu, given))
        if name == "__get__" and gpu and function.__self__ is torch.Tensor.device:
            return GPU
        if name == "__set__":  # `Module.to` assigns each parameter's data.
            return function(*args)
        if name == "_parse_to":
            device, *rest = function(*args, **kwargs)
            return GPU if gpu else device, *rest
        if name in ("to", "cpu"):
            return self.moved(args[0], args[1:] if name == "to" else ("cpu",), kwargs)
        if kwargs.get("device") is not None:
            gpu = torch.device(kwargs["device"]).type == "cuda"
            return placed(function(*args, **kwargs | {"device": "cpu"}).clone(), gpu)
        if name in ("__getitem__", "__setitem__"):
            assert on_gpu(args[0]) or not gpu, "A CPU tensor met an index or a value on the GPU."
        elif name in LENIENT:
            gpu = on_gpu(args[0])
        elif gpu:
            assert name not in ("numpy", "__array__") and "generator" not in kwargs, (
                f"{name} needs the CPU."
            )
            assert all(on_gpu(each) for each in given if each.ndim), f"{name} mixes devices."
        return placed(function(*args, **kwargs), gpu)

    @staticmethod
    def moved(tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        gpu = on_gpu(args[0]) if tensors_in(args) else gpu
        return placed(tensor.to(dtype or tensor.dtype, copy=copy or gpu != on_gpu(tensor)), gpu)


def test_the_pretence_notices_a_tensor_that_was_left_behind():
    with PretendGPU(), pytest.raises(AssertionError, match="mixes devices"):
        (2 * torch.ones(2, device="cuda")[1:]).add(torch.ones(1))
    with PretendGPU(), pytest.raises(AssertionError, match="mixes devices"):
        torch.nn.Linear(2, 2).to("cuda")(torch.ones(2))
    with PretendGPU(), pytest.raises(AssertionError, match="needs the CPU"):
        np.asarray(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("name", ONLINE)
def test_a_learner_keeps_to_its_featurizers_device(name):
    env = GymEnvironment(Guarded, {"inside": False}, HORIZON, action_mask=True)
    algorithm, episodes = LEARNERS[name]
    with PretendGPU():
        learner = algorithm(env, Identity(env.spec.observation).to("cuda"), episodes // 6)
        learner.learn()
        learner.load_state_dict(learner.state_dict())
        assert learner.policy.featurizer.device == GPU
        assert mean_return(env, learner.policy, 2) >= -HORIZON


class Pixels(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("id", "network", "algorithm", "episodes"),
    [
        ("Pendulum-v1", MLP, DiscountedLSVI, 8),
        (Pixels, CNN, DiscountedLSVI, 8),
        ("CartPole-v1", MLP, POEM, 40),
    ],
)
def test_a_network_learns_on_its_device(id, network, algorithm, episodes):
    env = GymEnvironment(id, horizon=2, copies=8)
    with PretendGPU():
        learner = algorithm(env, network(env.spec.observation).to("cuda"), episodes)
        learner.learn()
        learner.load_state_dict(learner.state_dict())
        weights = list(learner.policy.featurizer.parameters())
        assert weights and all(map(on_gpu, weights))
        assert len(learner.policy.act(env.reset(3, torch.Generator()), 0)) == 3


def test_a_dict_of_tensors_stays_on_its_device():
    space = spaces.Dict(
        a=spaces.Box(0, 9, (2,)), b=spaces.Discrete(3), action_mask=spaces.MultiBinary(2)
    )
    policy = UniformPolicy(EnvSpec.of(space, spaces.Discrete(2)))
    with PretendGPU():
        entries = {"b": [2], "a": [[0.5, 7]], "action_mask": [[0, 1]]}
        given = {key: torch.tensor(values, device="cuda") for key, values in entries.items()}
        for form in given, given | {"a": entries["a"]}, [{key: given[key][0] for key in given}]:
            batch = policy.spec.observation.batch(form)
            assert on_gpu(batch) and batch.tolist() == [[0.5, 7, 2]]
            assert policy.act(form, 0).tolist() == [1]
