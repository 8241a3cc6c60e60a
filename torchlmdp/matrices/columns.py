"""Preparing the columns of a regression: their scale, an intercept, and a block for each action."""

import torch
from torch import Tensor

TINY = 1e-30
MOST_SPREADS = 10.0
_QUANTILE_ROWS = 4096
_SMALLEST_CODE = 100  # Of the values that stand for "unknown" or "never", such as 999.


def centre_and_spread(values: Tensor, counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """[n, c] → each column's mean and standard deviation, which is never 0.

    A column that varies by no more than its rounding gets its own size as its spread, or 1.
    Each row may stand for `counts` [n].
    """

    def mean(rows: Tensor) -> Tensor:
        return rows.mean(0) if counts is None else counts @ rows / counts.sum()

    centre = values[0] + mean(values - values[0])  # Exact for a constant column.
    spread = mean((values - centre).square()).sqrt()
    varies = spread > torch.finfo(torch.float32).eps * centre.abs()
    return centre, torch.where(varies, spread, centre.abs().clamp(min=1))


def quantiles(values: Tensor, tail: float) -> tuple[Tensor, Tensor, Tensor]:
    """[n, c] → each column's `tail` quantile from either end, and its median.

    Where a column has large values, its repeats count once, so that a sentinel is never among
    these, however often it occurs. Elsewhere they count in full: a feature that saturates at 1 is
    no sentinel. Of three values, such as a flag's and a sentinel, the two closer ones are given.
    """
    ordered = values[:: 1 + len(values) // _QUANTILE_ROWS].T.contiguous().sort().values
    ranks = torch.nn.functional.pad(ordered.diff() != 0, (1, 0)).cumsum(1)
    large = ordered.abs().amax(1, keepdim=True) > _SMALLEST_CODE
    ranks = ranks.where(large, torch.arange(ranks.shape[1], device=ranks.device))
    last = ranks[:, -1]
    edge = torch.where(last < 3, 0, (tail * last).long().clamp(min=1))
    places = torch.stack([edge, last - edge, last // 2], 1)
    low, high, median = ordered.gather(1, torch.searchsorted(ranks, places)).unbind(1)
    three, high_is_odd = large[:, 0] & (last == 2), high - median > median - low
    return median.where(three & ~high_is_odd, low), median.where(three & high_is_odd, high), median


def robust_centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """`centre_and_spread`, for columns with rare values.

    A wild one, far beyond the middle 98% of its column, is pulled in, as a sentinel should be. No
    other is more than `MOST_SPREADS` from the centre.
    """
    low, high, _ = quantiles(values, 0.01)
    margin = torch.where(high > low, 3 * (high - low), torch.inf)
    values = values.clamp(low - margin, high + margin)
    centre, spread = centre_and_spread(values)
    return centre, spread.maximum((values - centre).abs().amax(0) / MOST_SPREADS)


def unit_columns(values: Tensor) -> Tensor:
    """A float32 copy of [n, c], centred, with columns of norm 1. Constant columns become 0.

    This is the standardisation for wide matrices, of which it makes only one copy.
    """
    if not values.is_floating_point():
        values = values.float() if values.element_size() == 1 else values.double()
    centred = (values - values[:1]).float()
    centred -= centred.mean(0)
    norms = torch.cat([part.square().sum(0) for part in slabs(centred)]).sqrt()
    return centred.div_(norms.clamp(min=TINY))


def magnitudes(values: Tensor) -> Tensor:
    """[n, c] → each column's largest size in float64, or 1 for a column of zeros."""
    largest = values.abs().amax(0).double()
    return torch.where(largest > 0, largest, 1)


def with_intercept(features: Tensor) -> Tensor:
    """[..., s] → [..., s + 1], the last column 1."""
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


def in_blocks(rows: Tensor, blocks: Tensor | None, count: int) -> Tensor:
    """[..., c] → [..., count·c]: each row in its own block, and zeros in the others."""
    if blocks is None:
        return rows
    in_block = blocks[..., None] == torch.arange(count, device=rows.device)
    return (in_block[..., None] * rows[..., None, :]).flatten(-2)


def slabs(values: Tensor) -> tuple[Tensor, ...]:
    """Groups of columns small enough that their temporaries stay in the cache."""
    width = max(16, 2**18 // max(1, values.shape[0]))
    return values.split(width, dim=1) if values.shape[1] > width else (values,)
