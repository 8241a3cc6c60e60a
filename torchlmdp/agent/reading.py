"""What a user hands to an agent, checked and copied into arrays."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require
from torchlmdp.logs.decisions import EpisodeId
from torchlmdp.policies.base import checked_batch
from torchlmdp.serialization import plain_scalar

_LARGEST_REWARD = 1e30  # Values are float32, in which sums of larger rewards would overflow.


def checked_ids(episodes: Any) -> list[EpisodeId]:
    """Distinct ids as plain strings and integers, from one id or any sequence of them."""
    ids = episodes.tolist() if hasattr(episodes, "tolist") else episodes
    if type(ids) is not list:
        ids = [ids] if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) else [*ids]
    if not {*map(type, ids)} <= {str, int}:
        ids = [each.item() if isinstance(each, Tensor) else plain_scalar(each) for each in ids]
        for name in ids:
            if type(name) not in (str, int):
                raise InputError(f"episodes must hold strings or integers as ids, not {name!r}.")
    if len({*ids}) < len(ids):
        repeated = next(name for name, count in Counter(ids).items() if count > 1)
        raise InputError(f"episodes has the id {repeated!r} more than once.")
    return ids


def by_id(given: Any, ids: Sequence[EpisodeId]) -> Any:
    """A Series or DataFrame that is indexed by the text `ids`, in their order."""
    texts = hasattr(given, "loc") and all(isinstance(name, str) for name in ids)
    return given.loc[ids] if texts and {*given.index} == {*ids} else given


def checked_observations(
    layout: ObservationSpec, name: str, observations: Any, count: int
) -> tuple[ObservationSpec, np.ndarray]:
    """`layout` with any new names, categories and texts, and a copy of the batch in it."""
    if (batch := layout.plain_array(observations)) is None:
        if not count and isinstance(observations, list | tuple) and not observations:
            observations = torch.empty(0, *layout.shape, dtype=layout.dtype)
        layout = layout.meeting(observations)
        given = checked_batch(layout, layout.batch(observations), name).detach().cpu()
        layout.require_inside(given)
        batch = checked_batch(layout, given.to(layout.dtype, copy=True), name).numpy()
    if len(batch) != count:
        raise InputError(f"{name} has {len(batch)} rows, and episodes has {count} ids.")
    return layout, batch


def checked_numbers(name: str, given: Any, count: int) -> list[float]:
    try:
        values = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from error
    if values.size != count:
        raise InputError(f"{name} has {values.size} values, and episodes has {count} ids.")
    listed = values.ravel().tolist()
    if not all(map(_LARGEST_REWARD.__ge__, map(abs, listed))):
        raise InputError(
            f"{name} has a NaN, or a value beyond ±{_LARGEST_REWARD:g}. Leave that episode out."
        )
    return listed


def checked_flags(name: str, given: Any, count: int, default: bool) -> list[bool]:
    if given is None or isinstance(given, bool):
        return [default if given is None else given] * count
    values = checked_numbers(name, given, count)
    require({*values} <= {0, 1}, f"{name} must hold booleans.")
    return [*map(bool, values)]
