"""The standardised columns of a wide matrix, without a float copy of one that is stored smaller."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from torchlmdp.errors import require
from torchlmdp.matrices.checks import Matrix
from torchlmdp.matrices.columns import TINY, slabs, unit_columns
from torchlmdp.selection.significance import central_moments, tail_weight, tail_weight_of


class StandardColumns(ABC):
    """n `rows` of c columns, centred and of norm 1. Constant columns are 0.

    `tails` [c] is each column's `tail_weight`.
    """

    rows: int
    tails: Tensor

    @abstractmethod
    def __getitem__(self, columns: Any) -> Tensor:
        """Float32 [n, ·]: a few columns."""

    @abstractmethod
    def products(self, others: Tensor) -> Tensor:
        """[c, t]: the inner products with the columns of `others` [n, t]."""


class Standardised:
    """A matrix [n, c] whose rows are split into `blocks`, each standardised separately.

    Making one costs more than a test does, so several tests can share it. Indexing takes columns.
    """

    def __init__(self, values: Matrix, blocks: Tensor | None = None) -> None:
        dense, width = isinstance(values, Tensor), values.shape[1]
        self.indices = torch.arange(width, device=values.device if dense else "cpu")
        masks = [] if blocks is None else [blocks == each for each in blocks.unique()]
        groups = (
            (values[mask if dense else mask.cpu().numpy()] for mask in masks) if masks else [values]
        )
        self.blocks = [standardise(rows) for rows in groups if rows.shape[0] > 2 and width]
        require(
            all(block.tails.isfinite().all() for block in self.blocks),
            "features and targets must be finite, and some are not.",
        )

    def __getitem__(self, columns: Tensor) -> "Standardised":
        part = copy.copy(self)
        part.indices = self.indices[: len(columns)]
        part.blocks = [_Floats(x[columns], x.tails[columns]) for x in self.blocks if len(columns)]
        return part


def standardise(values: Matrix) -> StandardColumns:
    if not isinstance(values, Tensor):
        return _Sparse(values)
    return _Bytes(values) if values.element_size() == 1 else _Floats(unit_columns(values))


class _Floats(StandardColumns):
    """Columns that are standardised already."""

    def __init__(self, columns: Tensor, tails: Tensor | None = None) -> None:
        self._columns, self.rows = columns, len(columns)
        self.tails = tail_weight(columns) if tails is None else tails

    def __getitem__(self, columns: Any) -> Tensor:
        return self._columns[:, columns]

    def products(self, others: Tensor) -> Tensor:
        return (others.T @ self._columns).T  # For a few `others`, this order is the quicker.


class _Stored(StandardColumns):
    """Keeps the values as they are, beside each column's centre and scale."""

    def __init__(self, values: Any, centre: Tensor, moments: Tensor) -> None:
        self._values, self.rows, self._centre = values, values.shape[0], centre
        self._scale = (self.rows * moments[0]).clamp(min=TINY).rsqrt() * (moments[0] > 0)
        self.tails = tail_weight_of(moments).float()


class _Bytes(_Stored):
    """Bits and small integers, which become floats only a slab at a time."""

    def __init__(self, values: Tensor) -> None:
        bits = values.dtype == torch.bool
        values = values.view(torch.uint8) if bits else values
        centre = torch.cat([part.float().sum(0) for part in slabs(values)]) / len(values)
        if bits:
            on, off = centre, 1 - centre
            moments = torch.stack([on * off**power + off * (-on) ** power for power in (2, 3, 4)])
        else:
            parts = (part.float() for part in slabs(values))
            moments = torch.cat([central_moments(part.sub_(part.mean(0))) for part in parts], 1)
        super().__init__(values, centre, moments)

    def __getitem__(self, columns: Any) -> Tensor:
        chosen = self._values[:, columns].float()
        return chosen.sub_(self._centre[columns]).mul_(self._scale[columns])

    def products(self, others: Tensor) -> Tensor:
        centred = (others - others.mean(0)).T.contiguous()
        products = torch.cat([centred @ part.float() for part in slabs(self._values)], 1)
        return products.mul_(self._scale).T


class _Sparse(_Stored):
    def __init__(self, values: "scipy.sparse.csc_array") -> None:
        (rows, width), filled = values.shape, np.diff(values.indptr)
        centre, column_of = values.sum(0) / rows, np.repeat(np.arange(width), filled)
        deviations = values.data - centre[column_of]
        sums = [
            np.bincount(column_of, deviations**k, width) + (rows - filled) * (-centre) ** k
            for k in (2, 3, 4)
        ]
        moments = np.stack(sums) / rows
        moments *= moments[0] > (np.finfo(np.float32).eps * centre) ** 2  # More than rounding.
        super().__init__(values, torch.from_numpy(centre), torch.from_numpy(moments))

    def __getitem__(self, columns: Any) -> Tensor:
        chosen = torch.from_numpy(self._values[:, np.asarray(columns, int)].toarray())
        return ((chosen - self._centre[columns]) * self._scale[columns]).float()

    def products(self, others: Tensor) -> Tensor:
        centred = others.double() - others.double().mean(0)
        return (torch.from_numpy(self._values.T @ centred.numpy()) * self._scale[:, None]).float()
