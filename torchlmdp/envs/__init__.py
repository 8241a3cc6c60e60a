"""Batched episodic environments, and the Gymnasium adapter."""

from torchlmdp.envs import registration  # noqa: F401  It registers the locks with Gymnasium.
from torchlmdp.envs.base import Environment, Step
from torchlmdp.envs.block_locks import DiabolicalLock, PCIDLock
from torchlmdp.envs.clutter import Clutter
from torchlmdp.envs.deep_sea import DeepSea
from torchlmdp.envs.finite import FiniteLinearMDP
from torchlmdp.envs.gym import GymEnvironment, check_copies
from torchlmdp.envs.locks import SignedLock, SparseLock
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.sensor_locks import ImageLock, NoisyInputLock
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.envs.tree_lock import TreeLock

__all__ = [
    "Clutter",
    "DeepSea",
    "DiabolicalLock",
    "EnvSpec",
    "Environment",
    "FiniteLinearMDP",
    "GymEnvironment",
    "ImageLock",
    "NoisyInputLock",
    "ObservationSpec",
    "PCIDLock",
    "SignedLock",
    "SparseLock",
    "Step",
    "TreeLock",
    "check_copies",
]
