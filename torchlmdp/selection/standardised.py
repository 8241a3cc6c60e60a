"""The standardised columns of a wide matrix, without a float copy of one that is stored smaller."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.errors import require
from torchlmdp.matrices.checks import Matrix
from torchlmdp.matrices.columns import TINY, slabs, unit_columns
from torchlmdp.selection.significance import central_moments, tail_weight

EXPLAINED = 1e-5  # A column with less than this share of its variance left counts as explained.


class StandardColumns:
    """n `rows` of c columns, centred and of norm 1. Constant columns are 0.

    Bits, bytes and sparse values stay as they are, beside each column's centre and scale. `tails`
    [c] is each column's `tail_weight`.
    """

    def __init__(self, values: Matrix) -> None:
        self._values: Any = values
        self.rows, self._sparse = values.shape[0], not isinstance(values, Tensor)
        if not isinstance(values, Tensor):
            self._centre, moments = _sparse_moments(values)
        elif values.element_size() == 1:
            self._values = values.view(torch.uint8) if values.dtype == torch.bool else values
            self._centre, moments = _byte_moments(self._values, values.dtype == torch.bool)
        else:
            self._values = unit_columns(values)
            moments = central_moments(self._values)
            self._centre = torch.zeros_like(moments[0])
        require(moments.isfinite().all(), "features and targets must be finite, and some are not.")
        self._scale = (self.rows * moments[0]).clamp(min=TINY).rsqrt() * (moments[0] > 0)
        self.tails = tail_weight(moments)

    def __getitem__(self, columns: Any) -> Tensor:
        """Float32 [n, ·]: a few columns."""
        chosen = self._values[:, np.asarray(columns, int) if self._sparse else columns]
        chosen = torch.from_numpy(chosen.toarray()) if self._sparse else chosen
        return (chosen - self._centre[columns]).mul_(self._scale[columns]).float()

    def products(self, others: Tensor) -> Tensor:
        """[t, c]: the inner products with the columns of `others` [n, t]."""
        values, others = self._values, others.to(self._centre)
        centred = (others - others.mean(0)).T.contiguous()
        if self._sparse:
            products = torch.from_numpy(centred.numpy() @ values)
        elif values.is_floating_point():
            products = centred @ values
        else:
            products = torch.cat([centred @ part.float() for part in slabs(values)], 1)
        return products.mul_(self._scale).float()


def standardised(values: Matrix, blocks: Tensor | None = None) -> list[StandardColumns]:
    """The rows of each of `blocks` [n] that has enough of them, standardised separately.

    That costs more than a test does, so several tests can share it.
    """
    masks = [] if blocks is None else [blocks == each for each in blocks.unique()]
    groups = (values[x if isinstance(values, Tensor) else x.cpu().numpy()] for x in masks)
    return [
        StandardColumns(rows)
        for rows in (groups if masks else [values])
        if rows.shape[0] > 2 and rows.shape[1]
    ]


def narrowed(blocks: list[StandardColumns], columns: Tensor) -> list[StandardColumns]:
    return [StandardColumns(block[columns]) for block in blocks if len(columns)]


def orthonormal(columns: Tensor) -> Tensor:
    """Float64 [n, rank]: an orthonormal basis of `columns` [n, c], whose norms are 1 or 0."""
    columns = columns.double()
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    return columns @ (vectors / values.sqrt())[:, values > EXPLAINED]


def residuals(values: Tensor, basis: Tensor) -> Tensor:
    """The part of `values` [n, t] that is not in the span of an orthonormal `basis`."""
    return torch.addmm(values, basis, basis.T @ values, alpha=-1)


def _byte_moments(values: Tensor, bits: bool) -> tuple[Tensor, Tensor]:
    """The columns' means, and their `central_moments`. Those of `bits` follow from the means."""
    mean = torch.cat([part.float().sum(0) for part in slabs(values)]) / len(values)
    if bits:
        powers = [mean * (1 - mean) ** k + (1 - mean) * (-mean) ** k for k in (2, 3, 4)]
        return mean, torch.stack(powers)
    parts = (part.float() for part in slabs(values))
    return mean, torch.cat([central_moments(part.sub_(part.mean(0))) for part in parts], 1)


def _sparse_moments(values: Any) -> tuple[Tensor, Tensor]:
    (rows, width), filled = values.shape, np.diff(values.indptr)
    mean, column_of = values.sum(0) / rows, np.repeat(np.arange(width), filled)
    deviations = values.data - mean[column_of]
    sums = [
        np.bincount(column_of, deviations**k, width) + (rows - filled) * (-mean) ** k
        for k in (2, 3, 4)
    ]
    moments = np.stack(sums) / rows
    moments *= moments[0] > (np.finfo(np.float32).eps * mean) ** 2  # More than rounding.
    return torch.from_numpy(mean), torch.from_numpy(moments)
