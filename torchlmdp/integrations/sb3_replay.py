"""Logged transitions, such as a cover's, in a Stable-Baselines3 replay buffer."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_wrapper
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require
from torchlmdp.logs.actions import numbered, own_actions
from torchlmdp.logs.logged import LoggedData
from torchlmdp.logs.recoding import recoded


def fill_replay_buffer(model: OffPolicyAlgorithm, data: LoggedData) -> None:
    """Add `data` to the replay buffer of `model`, such as a DQN or a SAC.

    The buffer has a column for each environment, and each gets a stretch of consecutive rows. The
    last stretch is completed with the first rows, so up to n_envs − 1 of them are stored twice.
    """
    buffer, env = getattr(model, "replay_buffer", None), model.get_env()
    if buffer is None or env is None or buffer.optimize_memory_usage:
        raise InputError(
            "model needs an environment and a replay buffer, as DQN has, and "
            "optimize_memory_usage=False."
        )
    length = math.ceil(len(data) / buffer.n_envs)
    require(
        length <= buffer.buffer_size,
        f"data has {len(data):,} transitions, and the buffer holds only "
        f"{buffer.buffer_size * buffer.n_envs:,}. Raise buffer_size.",
    )
    moved = unwrap_vec_wrapper(env, VecTransposeImage)
    space = (moved.venv if moved else env).observation_space
    layout = ObservationSpec.of(space)
    seen, following = (
        recoded(each.to_dense(), data.space, layout)
        for each in (data.observations, data.next_observations)
    )
    coded = numbered(data, layout, model.action_space)
    if isinstance(model.action_space, spaces.Box):  # They are not rounded, but stored in [−1, 1].
        given = own_actions(data).reshape(len(data), *model.action_space.shape)
        actions = model.policy.scale_action(given.numpy())
    else:
        actions = coded.spec.own_actions(coded.actions).numpy()
    transposed = moved is not None and not getattr(moved, "skip", False)
    rewards, terminated = data.rewards.numpy(), data.terminated.numpy()
    # Multi-step returns must not run on where the next row of a column is not the successor.
    jumps = (following != seen.roll(-1, 0)).flatten(1).any(1)
    cut = (jumps | data.truncated).numpy()
    for place in range(length):
        rows = (place + length * np.arange(buffer.n_envs)) % len(data)
        timeouts = (cut[rows] | (place == length - 1)) & ~terminated[rows]
        timeouts &= buffer.handle_timeout_termination
        before = _as_stored(seen[rows], space, transposed)
        after = _as_stored(following[rows], space, transposed)
        infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts]
        buffer.add(before, after, actions[rows], rewards[rows], terminated[rows] | timeouts, infos)


def _as_stored(frames: Tensor, space: spaces.Space, transposed: bool) -> Any:
    if isinstance(space, spaces.Dict):
        parts = frames.split(list(ObservationSpec.of(space).sizes), 1)
        return {
            key: _as_stored(part, space[key], transposed)
            for key, part in zip(space.spaces, parts, strict=True)
        }
    values = frames.numpy().reshape(len(frames), *(space.shape or ()))
    return np.moveaxis(values, -1, 1) if transposed and is_image_space(space) else values
