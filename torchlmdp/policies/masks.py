"""The legal actions of a batch, from a mask in any form that a user gives to `act`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.columns import as_array, as_table, by_name, column_names
from torchlmdp.envs.outcomes import listed_mask, observed_mask
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require


def given_mask(spec: EnvSpec, observations: Any, batch: Tensor, mask: Any) -> Tensor | None:
    """Bool [B, A]: `mask`, or else the one inside the `observations` that became `batch`."""
    if mask is None and not spec.masked:
        return None
    if mask is None:
        mask = _inside(spec, observations, batch)
    require(
        mask is not None,
        "This policy was learned with an action mask, and without one it may play an illegal "
        "action. Pass mask= to act, with 1 for each legal action.",
    )
    first = spec.first_action
    actions = spec.labels or range(first, first + spec.num_actions)
    mask = in_action_order(mask, actions, spec.mask_columns)
    flags = torch.as_tensor(as_array(mask))
    shape = len(batch), spec.num_actions
    require(
        flags.shape in (shape, shape[1:]) and ((flags == 0) | (flags == 1)).all(),
        f"mask must hold 1 for each legal action and 0 for the others, in the shape "
        f"{list(shape)}. It has the shape {list(flags.shape)}.",
    )
    legal = flags.bool().expand(shape)
    if not legal.any(1).all():
        raise InputError(
            f"mask allows no action in row {int(legal.any(1).int().argmin())}. If its episode has "
            "ended, leave the row out, or allow it any action."
        )
    return legal


def _inside(spec: EnvSpec, observations: Any, batch: Tensor) -> Any:
    """The log's mask columns, or else an `action_mask`."""
    names = spec.mask_columns
    table = {str(key): column for key, column in (as_table(observations) or {}).items()}
    if not names or not set(names) <= table.keys():
        return observed_mask(spec.observation, observations, batch)
    if len(names) < spec.num_actions:
        return listed_mask(table[names[0]])
    return by_name(table, names)


def in_action_order(mask: Any, actions: Sequence[Any] | None, columns: Sequence[str] | None) -> Any:
    """A mask with keys as an array. Its keys are the `actions`, or else the known `columns`.

    Other keys are taken in their order, unless they show that they are meant as either.
    `actions` is None for a log of whole numbers, which count upwards.
    """
    is_series = hasattr(mask, "iloc") and mask.ndim == 1
    if is_series and np.ndim(mask.iloc[0]):
        return listed_mask(mask)
    if (table := dict(mask.items()) if is_series else as_table(mask)) is None:
        return mask
    keys = [str(key) for key in table]
    if actions is None:
        actions = sorted(keys, key=int) if all(key.isdecimal() for key in keys) else ()
    names = [str(action) for action in actions]
    if {*names} == {*keys}:
        return _columns(table, names)
    if columns and len(columns) >= len(names) and (column_names(table) or {*columns} <= {*keys}):
        return _columns(table, columns)
    require(
        not {*names} & {*keys} or list(table) == list(range(len(table))),
        f"mask has the columns {keys[:10]}, and needs one for each of the actions {names[:10]}.",
    )
    return _columns(table, keys)


def _columns(table: Mapping[Any, Any], names: Sequence[str]) -> np.ndarray:
    """[B, A], or [A] from one row."""
    flags = by_name(table, names)
    return flags if any(map(np.ndim, table.values())) else flags[0]
