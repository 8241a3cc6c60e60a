"""Reading what a user's Gymnasium environment returns, or saying what is wrong with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.columns import as_array, as_table, column_names, is_frame
from torchlmdp.envs.observations import MASK, ObservationSpec
from torchlmdp.errors import InputError, require


def started(env: gymnasium.Env, seed: int) -> tuple[Any, Mapping[str, Any]]:
    """`env.reset`: the observation and the info."""
    wanted = "The environment needs reset(self, *, seed=None, options=None) → observation, info."
    try:
        outcome = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise InputError(wanted) from error
    pair = isinstance(outcome, tuple | list) and len(outcome) == 2
    require(pair and isinstance(outcome[1], Mapping | None), wanted)
    return outcome[0], outcome[1] or {}


def stepped(env: gymnasium.Env, action: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    """`env.step`, with a plain reward and plain flags."""
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" not in str(error):  # Gymnasium's wrappers may unpack it first.
            raise
        raise InputError(
            "The environment's step returns four items, as in the old Gym. Return five: "
            "observation, reward, terminated, truncated, info."
        ) from error
    return observation, as_reward(reward), bool(terminated), bool(truncated), info or {}


def as_reward(reward: Any) -> float:
    """A number, or an array that holds one."""
    if isinstance(reward, float | int):
        return float(reward)
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise InputError(f"The environment gave the reward {reward!r}, not one number.") from error


def stacked(space: ObservationSpec, observations: Sequence[Any], step: int) -> Tensor:
    """[B, *shape]. Observations with named entries, such as Series, give `space` their names."""
    try:
        if not step:
            space.adopt_names(space.named_by(observations))
        return space.stack(observations)
    except (LookupError, TypeError, ValueError) as error:
        require(
            all(observation is not None for observation in observations),
            f"The environment gave the observation None at step {step}. Return one from its "
            "observation space, also when the episode ends.",
        )
        raise InputError(
            f"The environment's observation at step {step} does not fit its observation space: "
            f"{type(error).__name__}: {error}"
        ) from error


def legal_actions(masks: Sequence[Any], ended: Sequence[bool], actions: int, step: int) -> Tensor:
    """Bool [B, A]. An episode that has ended needs no mask, and no legal action."""
    legal = np.ones((len(masks), actions), dtype=bool)
    for row, (mask, end) in enumerate(zip(masks, ended, strict=True)):
        flags = np.ravel(() if mask is None else mask).tolist()
        if end and not any(flags):
            continue
        if len(flags) != actions or not set(flags) <= {0, 1} or not any(flags):
            raise InputError(
                f"The environment's {MASK} at step {step} is {mask!r}. Until the episode ends, it "
                f"must be 0 or 1 for each of the {actions} actions, with at least one 1. Mend it, "
                f"or set env.{MASK}=false."
            )
        legal[row] = flags
    return torch.from_numpy(legal)


def observed_mask(space: ObservationSpec | None, given: Any, batch: Tensor) -> Tensor | None:
    """[B, ·]: the mask inside a `batch` of Dict observations, or in the form that was `given`."""
    paths = [] if space is None else [tuple(path) for path in space.paths]
    if space is not None and (MASK,) in paths:
        return batch.flatten(1).split(list(space.sizes), 1)[paths.index((MASK,))]
    if MASK not in (column_names(given) or ()):
        return None
    mask = (as_table(given) or {})[MASK]
    return (
        listed_mask(mask)
        if is_frame(given) or isinstance(given, list)
        else torch.from_numpy(as_array(mask))
    )


def listed_mask(rows: Iterable[Any]) -> Tensor:
    """[B, A]: a mask that comes as a list for each row, as in one column of a DataFrame."""
    return torch.from_numpy(np.stack([*map(as_array, rows)]))
