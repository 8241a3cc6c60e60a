"""The legal actions of a batch, from a mask in any form that a user gives to `act`."""

from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.columns import as_array, by_name, column_names, is_frame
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
    if is_frame(mask):
        mask = _in_action_order(spec, mask)
    flags = torch.as_tensor(mask if isinstance(mask, Tensor) else as_array(mask)).cpu()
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
    keys = {str(key): key for key in getattr(observations, "keys", tuple)()}
    if not names or not set(names) <= keys.keys():
        return observed_mask(spec.observation, observations, batch)
    if len(names) < spec.num_actions:
        return listed_mask(observations[keys[names[0]]])
    return by_name(observations, names)


def _in_action_order(spec: EnvSpec, frame: Any) -> Any:
    """Columns are matched to the actions' labels or the log's mask columns, or else by position."""
    given = set(map(str, frame.columns))
    labels = [str(label) for label in spec.labels or ()]
    if set(labels) == given:
        return by_name(frame, labels)
    names = spec.mask_columns or ()
    if len(names) == spec.num_actions and (column_names(frame) or set(names) <= given):
        return by_name(frame, names)
    return frame
