"""How much to play before planning again."""

from typing import NamedTuple

# A batch doubles if this share of its information was fresh, and halves if less than that was.
_FRESH, _STALE = 0.85, 0.6
_GROWING_SHARE = 1 / 3  # Of the budget. Batches then stop growing, which leaves plans for the end.


class Batch(NamedTuple):
    """Whole episodes, until there are so many, or they have taken so many `steps`."""

    episodes: int
    steps: float


def largest_batch(episodes: int, steps: int, growth: float, spent: float) -> Batch:
    """`growth` times the data so far, which has used the share `spent` of the budget."""
    share = growth * min(1.0, _GROWING_SHARE / spent if spent else 1.0)
    return Batch(max(1, int(share * episodes)), share * steps)


def next_size(episodes: int, fresh: float) -> int:
    """Batches double while their episodes learn different things, and halve when they repeat.

    `fresh` is the last batch's rise in log det Λ, over what its rows would have added alone.
    """
    return 2 * episodes if fresh > _FRESH else episodes if fresh > _STALE else max(1, episodes // 2)
