"""The groups of weights that a penalty acts on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.errors import InputError, require
from torchlmdp.features.gate import Gate, group_ids

Target = Tensor | nn.Module
Ids = Sequence[int] | Tensor | None

LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class Groups:
    """`tensors` seen as one matrix, with a row for each slice along `dim`, and `ids` for the rows.

    With `dim=None` every entry is a row.
    """

    def __init__(self, tensors: list[Tensor], dim: int | None, ids: Ids) -> None:
        self.tensors, self.dim = tensors, dim
        self._members, self._sizes = None, torch.ones(len(self.matrix(tensors)))
        if ids is not None and len(self._sizes):
            ids = group_ids("groups", ids).flatten()
            require(
                len(ids) == len(self._sizes),
                f"groups has {len(ids)} ids for {len(self._sizes)} columns or rows.",
            )
            _, members, sizes = ids.unique(return_inverse=True, return_counts=True)
            if len(sizes) < len(ids):
                self._members, self._sizes = members, sizes

    def _rows_first(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1) if self.dim is None else tensor.movedim(self.dim, 0)

    def matrix(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._rows_first(tensor)[..., None].flatten(1) for tensor in tensors], 1)

    def write(self, matrix: Tensor, into: Sequence[Tensor] | None = None) -> None:
        """Copy `matrix` to the tensors, or `into` others of their shapes."""
        by_row = [self._rows_first(tensor) for tensor in into or self.tensors]
        chunks = matrix.split([view.shape[1:].numel() for view in by_row], 1)
        for tensor_rows, chunk in zip(by_row, chunks, strict=True):
            tensor_rows.copy_(chunk.reshape(tensor_rows.shape))

    def root_sizes(self, like: Tensor) -> Tensor:
        """[G]: the square root of each group's number of rows."""
        return self._sizes.to(like).sqrt()

    def total(self, matrix: Tensor) -> Tensor:
        """[rows, m] → [G]."""
        sums = matrix.sum(1)
        if self._members is None:
            return sums
        return sums.new_zeros(len(self._sizes)).index_add(0, self._members.to(sums.device), sums)

    def spread(self, values: Tensor) -> Tensor:
        """[G] → [rows, 1]."""
        return (values if self._members is None else values[self._members])[:, None]


def grouped(target: Target, over: Any, groups: Ids) -> list[Groups]:
    if isinstance(target, Gate):
        require(groups is None, "groups of a Gate are given to its constructor.")
        return [Groups([side.weight], None, side.groups) for side in target.sides(over).values()]
    if isinstance(target, LAYERS):
        weight, bias = target.weight, target.bias
    elif isinstance(target, Tensor) and target.ndim:
        weight, bias = target, None
    else:
        raise InputError(
            "target must be a Gate, a Linear or Conv layer, or a tensor of weights, "
            f"not a {type(target).__name__}."
        )
    dim = {None: min(1, weight.ndim - 1), "inputs": 1, "outputs": 0}.get(over, over)
    require(
        isinstance(dim, int) and -weight.ndim <= dim < weight.ndim,
        f"over must be inputs, outputs or one of the {weight.ndim} dimensions, not {over!r}.",
    )
    rows = dim % weight.ndim == 0
    require(
        rows or getattr(target, "groups", 1) == 1,
        "target is a grouped convolution, whose columns mix channels. Put a Gate before it.",
    )
    return [Groups([weight, bias] if rows and bias is not None else [weight], dim, groups)]
