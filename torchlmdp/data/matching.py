"""Matching the rows of a log, dense or sparse, to find its episodes and know them again."""

import torch
from torch import Tensor

_CHUNK_ENTRIES = 2**18


def rows_of(frames: Tensor, which: Tensor) -> Tensor:
    """`frames[which]` for a list or a mask of rows, which a sparse tensor does not allow."""
    return frames.index_select(0, which.nonzero()[:, 0] if which.dtype == torch.bool else which)


def keys(rows: Tensor) -> Tensor:
    """[n, ...] → [n]: a 64-bit hash, equal for equal rows, whether they are dense or sparse."""
    rows = rows if rows.is_sparse else rows.reshape(len(rows), rows.shape[1:].numel()).cpu()
    dtype = torch.float64 if rows.dtype.itemsize == 8 else torch.float32
    words, generator = rows.shape[1] * dtype.itemsize // 4, torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, (words,), generator=generator) * 2 + 1
    hashes = torch.zeros(len(rows), dtype=torch.long)
    if rows.is_sparse and words:
        (owners, columns), values = (entries := rows.coalesce()).indices(), entries.values()
        factors = factors.view(rows.shape[1], -1)[columns]
        terms = _words(values, dtype).view_as(factors) * factors
        return hashes.index_add_(0, owners, terms.sum(1))
    size = max(1, _CHUNK_ENTRIES // max(words, 1))
    for part, own in zip(rows.split(size), hashes.split(size), strict=True) if words else ():
        torch.sum(_words(part, dtype) * factors, 1, out=own)
    return hashes


def _words(values: Tensor, dtype: torch.dtype) -> Tensor:
    bits = (values.to(dtype) + 0.0).contiguous().view(torch.int32)  # −0 becomes 0.
    return bits ^ (bits >> 20)  # Round numbers differ only in their top bits.


def distinct(hashes: Tensor) -> tuple[Tensor, Tensor]:
    """The first place of each distinct value, in order, and each entry's number among those."""
    values, index = hashes.unique(return_inverse=True)
    places = torch.arange(len(hashes))
    firsts, order = values.scatter_reduce(0, index, places, "amin", include_self=False).sort()
    return firsts, order.argsort()[index]


def first_rows(before: Tensor, after: Tensor, steps: Tensor, ended: Tensor) -> Tensor:
    """[n]: the first row of each row's episode, from the states `before` and `after` each.

    Rows in another order are joined to one that arrives at their state at their step. Where
    several do, any of them gives an episode that the log's policy could have played.
    """
    rows = torch.arange(len(steps))
    size = int(steps.max()) + 2
    starts, arrivals = before * size + steps, torch.where(ended, -1, after * size + steps + 1)
    follows = starts == arrivals.roll(1)
    follows[0] = False
    previous = rows - follows.long()
    if (~follows & (steps > 0) & torch.isin(starts, arrivals)).any():
        both = torch.cat([starts, arrivals]).unique(return_inverse=True)[1]
        wanted, offered = (_ranked(part) for part in both.chunk(2))
        offered, order = offered.sort()
        places = torch.searchsorted(offered, wanted).clamp(max=len(rows) - 1)
        previous = torch.where(offered[places] == wanted, order[places], rows)
    for _ in range(size.bit_length()):
        previous = previous[previous]
    return previous


def _ranked(values: Tensor) -> Tensor:
    """A number that tells both a value and how many equal ones came before it."""
    ordered, order = values.sort(stable=True)
    ranks = torch.arange(len(values)) - torch.searchsorted(ordered, ordered)
    return values * len(values) + ranks[order.argsort()]
