"""The standardised columns of a wide matrix, without a float copy of one that is stored smaller."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchlmdp.matrices.columns import TINY, slabs, unit_columns
from torchlmdp.selection.significance import central_moments, spikiness, spikiness_of


class Units(ABC):
    """n `rows` of c columns, centred and of norm 1. Constant columns are 0. `spikes` is [c]."""

    rows: int
    spikes: Tensor

    @abstractmethod
    def __getitem__(self, columns: Any) -> Tensor:
        """Float32 [n, ·]: a few columns."""

    @abstractmethod
    def against(self, others: Tensor) -> Tensor:
        """[c, t]: the inner products with the columns of `others` [n, t]."""


def units_of(values: Tensor | sparse.csc_array) -> Units:
    if not isinstance(values, Tensor):
        return _Sparse(values)
    return _Bytes(values) if values.element_size() == 1 else Floats(unit_columns(values))


class Floats(Units):
    """Columns that are standardised already."""

    def __init__(self, units: Tensor, spikes: Tensor | None = None) -> None:
        self._units, self.rows = units, len(units)
        self.spikes = spikiness(units) if spikes is None else spikes

    def __getitem__(self, columns: Any) -> Tensor:
        return self._units[:, columns]

    def against(self, others: Tensor) -> Tensor:
        return (others.T @ self._units).T  # For a few `others`, this order is the quicker.


class _Stored(Units):
    """Keeps the values as they are, beside each column's centre and scale."""

    def __init__(self, values: Any, centre: Tensor, moments: Tensor) -> None:
        self._values, self.rows, self._centre = values, values.shape[0], centre
        self._scale = (self.rows * moments[0]).clamp(min=TINY).rsqrt() * (moments[0] > 0)
        self.spikes = spikiness_of(moments).float()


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

    def against(self, others: Tensor) -> Tensor:
        centred = (others - others.mean(0)).T.contiguous()
        products = torch.cat([centred @ part.float() for part in slabs(self._values)], 1)
        return products.mul_(self._scale).T


class _Sparse(_Stored):
    def __init__(self, values: sparse.csc_array) -> None:
        (rows, width), filled = values.shape, np.diff(values.indptr)
        centre, owners = values.sum(0) / rows, np.repeat(np.arange(width), filled)
        gaps = values.data - centre[owners]
        sums = [
            np.bincount(owners, gaps**k, width) + (rows - filled) * (-centre) ** k
            for k in (2, 3, 4)
        ]
        moments = np.stack(sums) / rows
        moments *= moments[0] > (np.finfo(np.float32).eps * centre) ** 2  # More than rounding.
        super().__init__(values, torch.from_numpy(centre), torch.from_numpy(moments))

    def __getitem__(self, columns: Any) -> Tensor:
        chosen = torch.from_numpy(self._values[:, np.asarray(columns, int)].toarray())
        return ((chosen - self._centre[columns]) * self._scale[columns]).float()

    def against(self, others: Tensor) -> Tensor:
        centred = others.double() - others.double().mean(0)
        return (torch.from_numpy(self._values.T @ centred.numpy()) * self._scale[:, None]).float()
