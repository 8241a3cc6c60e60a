"""Matching the rows of a log, dense or sparse, to find its episodes."""

import torch
from torch import Tensor

from torchlmdp.features.selected import fingerprints

_CHUNK_ENTRIES = 2**17


def rows_of(frames: Tensor, which: Tensor) -> Tensor:
    """`frames[which]` for a list or a mask of rows, which a sparse tensor does not allow."""
    return frames.index_select(0, which.nonzero()[:, 0] if which.dtype == torch.bool else which)


def row_fingerprints(rows: Tensor) -> Tensor:
    """[n, ...] → [n]: `fingerprints` of rows that may be many, sparse or finer than float32."""
    if rows.is_sparse:
        entries = rows.coalesce()
        (owners, columns), values = entries.indices(), entries.values()
        each = row_fingerprints(torch.stack([columns.double(), values.double()], 1))
        return owners.new_zeros(len(rows)).index_add_(0, owners, each * (each >> 32 | 1))
    rows, hashes = rows.reshape(len(rows), rows.shape[1:].numel()), []
    for part in rows.split(max(1, _CHUNK_ENTRIES // max(rows.shape[1], 1))):
        hashes.append(fingerprints(part))
        if part.element_size() == 8:
            hashes[-1] += 3 * fingerprints(part - part.float().to(part.dtype))
    return torch.cat(hashes)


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
        wanted, offered = (part * len(rows) + earlier_equals(part) for part in both.chunk(2))
        offered, order = offered.sort()
        places = torch.searchsorted(offered, wanted).clamp(max=len(rows) - 1)
        previous = torch.where(offered[places] == wanted, order[places], rows)
    for _ in range(size.bit_length()):
        previous = previous[previous]
    return previous


def earlier_equals(values: Tensor) -> Tensor:
    """[n] → [n]: how many equal values came before each."""
    ordered, order = values.sort(stable=True)
    ranks = torch.arange(len(values)) - torch.searchsorted(ordered, ordered)
    return ranks[order.argsort()]


def episode_hashes(
    seen: Tensor, actions: Tensor, rewards: Tensor, steps: Tensor, episodes: Tensor
) -> Tensor:
    """A hash of each of the `episodes`, whose upper half is that of its start.

    Each argument has a row for each of n transitions. `seen` holds their observations' hashes.
    """
    numbers, owners = episodes.unique(return_inverse=True)
    rows = (seen | 1) * (fingerprints(torch.column_stack([actions, rewards, steps])) | 1)
    start, whole = (
        torch.zeros_like(numbers).index_add_(0, owners, each) >> 32
        for each in (seen * (steps == 0), rows * (rows >> 32 | 1))
    )
    return start << 32 | whole & 0xFFFFFFFF
