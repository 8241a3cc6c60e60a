"""Preparing the columns of a regression: their scale, an intercept, and a block for each action."""

import torch
from torch import Tensor

TINY = 1e-30
MOST_SPREADS = 10.0
_QUANTILE_ROWS = 4096


def centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """[n, c] → each column's mean and standard deviation, which is never 0.

    A column that varies by no more than its rounding gets its own size as its spread, or 1.
    """
    centre = values[0] + (values - values[0]).mean(0)  # Exact for a constant column.
    spread = (values - centre).square().mean(0).sqrt()
    varies = spread > torch.finfo(torch.float32).eps * centre.abs()
    return centre, torch.where(varies, spread, centre.abs().clamp(min=1))


def robust_centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """`centre_and_spread`, for columns with rare values.

    A wild one, far beyond the middle 98% of its column, is pulled in, as a sentinel should be. No
    other is more than `MOST_SPREADS` from the centre.
    """
    sample = values[:: 1 + len(values) // _QUANTILE_ROWS].sort(0).values
    low, high = sample[(edge := (len(sample) + 80) // 100)], sample[-1 - edge]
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
