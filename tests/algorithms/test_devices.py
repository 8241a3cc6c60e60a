"""Every learner on a pretend GPU. It finds tensors that are left on the CPU, and nothing more."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.algorithms.test_invariance import HORIZON, LEARNERS, ONLINE, Guarded
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Identity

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
            assert name != "numpy" and "generator" not in kwargs, f"{name} needs the CPU."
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
