"""The built-in environments under Gymnasium ids, such as `torchlmdp/SparseLock-v0`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from torchlmdp.envs.block_locks import DiabolicalLock, PCIDLock
from torchlmdp.envs.clutter import Clutter
from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.locks import SignedLock, SparseLock
from torchlmdp.envs.sensor_locks import ImageLock, NoisyInputLock
from torchlmdp.envs.tree_lock import TreeLock
from torchlmdp.errors import InputError

_CLASSES = SparseLock, SignedLock, TreeLock, DiabolicalLock, PCIDLock, NoisyInputLock, ImageLock
_LOCKS = {lock.__name__: lock for lock in _CLASSES}


class _SingleEpisode(gymnasium.Env):
    """One episode at a time of `batched`."""

    def __init__(self, batched: LatentEnvironment) -> None:
        self.batched = batched
        self.metadata = {"render_modes": [], "action_rows": batched.spec.action_rows}
        self.observation_space = batched.space
        self.action_space = spaces.Discrete(batched.spec.num_actions)
        self._generator = torch.Generator()
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._running = True
        return self.batched.reset(1, self._generator)[0].numpy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset first.")
        if not self.action_space.contains(np.asarray(action).item()):
            raise InputError(f"action must be in {self.action_space}, not {action!r}.")
        outcome = self.batched.step(torch.tensor([np.asarray(action).item()], dtype=torch.long))
        terminated, truncated = bool(outcome.terminated), bool(outcome.truncated)
        self._running = not (terminated or truncated)
        return outcome.observations[0].numpy(), float(outcome.rewards), terminated, truncated, {}


def _make(lock: str, render_mode: str | None = None, **settings: Any) -> gymnasium.Env:
    if render_mode is not None:
        # Stable-Baselines3 asks for a mode, and tries again without one on a TypeError.
        raise TypeError(f"render_mode must be None, because {lock} does not render.")
    batched = _LOCKS[lock](**settings)
    # A limit in the registry would be fixed, and would cut the episodes of a longer `horizon`.
    return gymnasium.wrappers.TimeLimit(_SingleEpisode(batched), batched.spec.horizon)


def _cluttered(
    task: str,
    task_kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
    **settings: Any,
) -> gymnasium.Env:
    rendering = {} if render_mode is None else {"render_mode": render_mode}
    return Clutter(gymnasium.make(task, **{**rendering, **(task_kwargs or {})}), **settings)


gymnasium.register("torchlmdp/Cluttered-v0", f"{__name__}:_cluttered")
for _name in _LOCKS:
    gymnasium.register(f"torchlmdp/{_name}-v0", f"{__name__}:_make", kwargs={"lock": _name})
