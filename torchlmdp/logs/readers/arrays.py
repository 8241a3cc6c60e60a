"""A user's arrays as checked tensors on the CPU. Each refusal gives the array's `name`."""

from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from torchlmdp.envs.columns import as_array, as_table
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require
from torchlmdp.matrices.checks import sparse_entries


def as_tensor(name: str, values: Any) -> Tensor:
    try:
        # `as_array` copies, because torch cannot view a reversed or read-only array.
        array = values if isinstance(values, Tensor) else torch.from_numpy(as_array(values))
        array = array.to_dense()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be one array of numbers. For Dict or Tuple observations give space=, "
            "and for episodes of different lengths use LoggedData.from_episodes."
        ) from error
    require(array.ndim, f"{name} must have a row for each transition, not be a single number.")
    if array.is_floating_point():
        _refuse_flaws(name, (~array.isfinite()).nonzero())
    return array.detach().cpu()


def as_observations(name: str, values: Any, space: ObservationSpec | None) -> Tensor:
    if (entries := _sparse(name, values)) is not None:
        if space is None or (not any(space.paths) and entries.shape[1:] == tuple(space.shape)):
            return entries
        values = entries.to_dense()
    if space is None:
        batch = as_tensor(name, values)
        return batch[:, None] if batch.ndim == 1 else batch
    if not any(space.paths) and as_table(values) is None:
        values = as_tensor(name, values)  # A cast to the space's integers would hide a NaN.
    try:
        batch = space.batch(values)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} does not match space: {error}") from error
    return as_tensor(name, batch)


def as_column(name: str, values: Any, size: int) -> Tensor:
    column = as_tensor(name, values)
    require(
        column.shape in ((size,), (size, 1)),
        f"{name} has the shape {list(column.shape)}, but must be [{size}]: one number for each row "
        "of observations.",
    )
    return column.flatten()


def as_integers(name: str, values: Any, size: int) -> Tensor:
    column = as_column(name, values, size)
    require((column == column.long()).all(), f"{name} must be whole numbers.")
    return column.long()


def as_flags(name: str, values: Any, size: int) -> Tensor:
    column = as_column(name, values, size)
    require(((column == 0) | (column == 1)).all(), f"{name} must be true or false.")
    return column.bool()


def as_masks(name: str, values: Any, size: int) -> Tensor:
    masks = as_tensor(name, values)
    require(
        masks.ndim == 2 and len(masks) == size and ((masks == 0) | (masks == 1)).all(),
        f"{name} must be [{size}, actions], with 1 for each legal action and 0 for the others.",
    )
    return masks.bool()


def _sparse(name: str, values: Any) -> Tensor | None:
    """A sparse matrix as a coalesced tensor. Anything else gives None."""
    if scipy.sparse.issparse(values) and values.ndim == 2:
        listed = values.tocoo()
        places = torch.from_numpy(np.stack([listed.row, listed.col])).long()
        wide = listed.dtype.kind == "u" and listed.dtype.itemsize > 1  # torch cannot sum those.
        numbers = listed.data.astype(np.int64) if wide else listed.data
        values = torch.sparse_coo_tensor(places, numbers, listed.shape, check_invariants=True)
    if (entries := sparse_entries(values)) is not None:
        _refuse_flaws(name, entries.indices().T[~entries.values().isfinite()])
    return entries


def _refuse_flaws(name: str, places: Tensor) -> None:
    if len(places):
        raise InputError(f"{name}{places[0].tolist()} is NaN or infinite. Drop or mend it.")
