"""Checking what a caller passes, and converting it to tensors."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchlmdp.errors import InputError

Array = Tensor | ArrayLike
Matrix: TypeAlias = "Tensor | scipy.sparse.csc_array"
Backend = Literal["torch", "cvxpy"]


def as_real(name: str, value: Array) -> Tensor:
    """Return `value` as a finite real tensor outside any graph, sharing memory where it can."""
    if isinstance(value, Tensor):
        tensor = value.detach().to_dense()
    else:
        try:
            array: Any = value.toarray() if scipy.sparse.issparse(value) else np.asarray(value)  # type: ignore
            if not array.flags.writeable or any(stride < 0 for stride in array.strides):
                array = array.copy()  # Torch can share neither kind of array.
            tensor = torch.from_numpy(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name} must be a tensor or array of numbers, "
                f"but this {type(value).__name__} does not convert to one: {error}"
            ) from error
    if tensor.is_complex():
        raise InputError(f"{name} is complex. Pass real numbers.")
    # A sum is the cheapest pass that a NaN or an infinity cannot survive.
    if tensor.is_floating_point() and not math.isfinite(tensor.sum()):
        bad = ~tensor.isfinite()
        if bad.any():
            first = torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)
            where = f" at index {[int(i) for i in first]}" if first else ""
            raise InputError(
                f"{name} holds a NaN or an infinity{where} ({int(bad.sum())} in all). "
                "Remove or replace such entries."
            )
    return tensor


def sparse_entries(value: Any) -> Tensor | None:
    """A sparse matrix of torch as a coalesced list of entries on the CPU, and otherwise None."""
    if not isinstance(value, Tensor) or value.layout == torch.strided or value.ndim != 2:
        return None
    entries = value.detach().cpu().to_sparse_coo().coalesce()
    # A hybrid tensor lists whole rows.
    return entries.to_dense().to_sparse() if entries.dense_dim() else entries


def as_matrix(name: str, value: Any) -> Matrix:
    """As `as_real`, but a sparse matrix of SciPy or torch stays sparse, in float64 on the CPU."""
    if (entries := sparse_entries(value)) is not None:
        value = scipy.sparse.coo_array(
            (entries.values().numpy(), entries.indices().numpy()), value.shape
        )
    if not scipy.sparse.issparse(value) or value.ndim != 2:
        return as_real(name, value)
    matrix = scipy.sparse.csc_array(value)
    as_real(f"The list of nonzeros of {name}", matrix.data)
    matrix = matrix.astype(np.float64)
    matrix.sum_duplicates()
    return matrix


def check_shape(name: str, tensor: Matrix, **sizes: int | None) -> None:
    """Require one dimension per keyword, of that size unless it is None."""
    if tensor.ndim != len(sizes) or any(
        size not in (None, actual)
        for size, actual in zip(sizes.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(key if size is None else f"{key}={size}" for key, size in sizes.items())
        raise InputError(f"{name} must have shape [{wanted}], but has {list(tensor.shape)}.")


def per_target(name: str, value: Array, count: int, device: torch.device) -> Tensor:
    """Return one nonnegative float64 per target, [count], from a number or from [count]."""
    tensor = as_real(name, value).to(device, torch.float64)
    if tensor.ndim == 0:
        tensor = tensor.expand(count)
    check_shape(name, tensor, targets=count)
    if (tensor < 0).any():
        raise InputError(f"{name} must be zero or more, but holds {float(tensor.min()):g}.")
    return tensor


def check_options(tol: float, max_iterations: int, backend: Backend) -> None:
    """Check the options that every solver takes."""
    if not 0 < tol < 1:
        raise InputError(f"tol must lie strictly between 0 and 1, but is {tol}.")
    if max_iterations < 1:
        raise InputError(f"max_iterations must be at least 1, but is {max_iterations}.")
    checked_backend(backend)


def checked_backend(backend: Backend) -> Backend:
    """`backend`, if it is one."""
    if backend not in ("torch", "cvxpy"):
        raise InputError(f"backend must be torch or cvxpy, not {backend!r}.")
    return backend


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any input is, and float32 otherwise."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
