"""Bringing a regression's features to a common scale, and its weights back."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.matrices.columns import (
    MOST_SPREADS,
    centre_and_spread,
    quantiles,
    robust_centre_and_spread,
)

_FINEST = 1e-8  # No column's scale is a smaller share than this of the largest.
_WILD = 100  # A value so many times the range of the others away from them is a sentinel.


class Standardizer(NamedTuple):
    """(features − shift) / scale, and a last column of `constant`.

    Features are first held within any `limits` [2, c]. The constructors take rows [..., c].
    """

    shift: Tensor
    scale: Tensor
    constant: float
    limits: Tensor | None = None

    @classmethod
    def by_range(cls, rows: Tensor) -> "Standardizer":
        """Brings each column to the same range, and rows to a norm near 1."""
        rows, limits = without_sentinels(rows.flatten(0, -2))
        low, high = rows.amin(0), rows.amax(0)
        # Sparse columns stay sparse: only one that keeps clear of zero is moved.
        shift = torch.zeros_like(low).clamp(low, high)
        extent = torch.maximum(high - shift, shift - low)
        moved = extent[extent > 0]
        if len(moved):
            # A column that has never moved gets the finest scale, so that any move is noticed.
            extent = extent.clamp(min=max(moved.min(), moved.max() * _FINEST))
        extent = torch.where(high > low, extent, torch.maximum(extent, shift.abs()))
        extent = torch.where(extent > 0, extent, 1)
        sample = (rows[:: 1 + len(rows) // 1024] - shift) / extent
        norm = (1 + float(sample.square().sum(1).mean())) ** 0.5
        return cls(shift, extent * norm, 1 / norm, limits)

    @classmethod
    def by_spread(cls, rows: Tensor) -> "Standardizer":
        """Brings each column to mean 0 and variance 1. The constant is too large to be shrunk."""
        rows, limits = without_sentinels(rows.flatten(0, -2))
        return cls(*centre_and_spread(rows), 1e4, limits)

    @classmethod
    def by_bulk(cls, rows: Tensor) -> "Standardizer":
        """Brings rows to a norm near 1, by scales that no rare value sets or far exceeds."""
        centre, spread = robust_centre_and_spread(rows.flatten(0, -2))
        limits = centre + MOST_SPREADS * torch.stack([-spread, spread])
        return cls(centre, spread * max(1, len(centre)) ** 0.5, 1.0, limits)

    def __call__(self, rows: Tensor) -> Tensor:
        scaled = rows.new_full((*rows.shape[:-1], rows.shape[-1] + 1), self.constant)
        rows = rows if self.limits is None else rows.clamp(*self.limits)
        torch.sub(rows, self.shift, out=scaled[..., :-1]).div_(self.scale)
        # Products of negligible entries would be subnormal, which is many times slower.
        return nn.functional.hardshrink(scaled, 1e-10)

    def unscaled(self, weights: Tensor) -> Tensor:
        """Weights [..., c + 1] on scaled rows → the same function on [features, 1]."""
        slopes = weights[..., :-1] / self.scale
        intercepts = weights[..., -1] * self.constant - slopes @ self.shift.to(slopes)
        return torch.cat([slopes, intercepts[..., None]], -1)


def without_sentinels(rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """`rows` [n, c] within the limits [2, c] that pull in any sentinel, and those, if it has any.

    A column that is mostly flat, as an indicator or a bump is, has its rare values by design.
    """
    if len(rows) < 8:
        return rows, None
    low, high, _ = quantiles(rows[:: 1 + len(rows) // 32], 1 / 8)
    spans, ranges = high - low, rows.amax(0) - rows.amin(0)
    suspects = ((spans > 0) & (ranges > _WILD * spans)).nonzero()[:, 0]
    if not len(suspects):
        return rows, None
    low, high, _ = quantiles(rows[:, suspects], 0.01)
    wild = (ranges[suspects] > _WILD * (high - low)) & (_WILD * spans[suspects] > high - low)
    if not wild.any():
        return rows, None
    limits = rows.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, rows.shape[1])
    limits[:, suspects[wild]] = torch.stack([2 * low - high, 2 * high - low])[:, wild]
    return rows.clamp(*limits), limits
