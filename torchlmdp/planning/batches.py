"""How many episodes to play before planning again."""

from torchlmdp.data.sampler import Sampler

_FRESH = 0.6


class BatchSchedule:
    """Batches double while their episodes learn different things, and halve when they repeat.

    A batch is at most `growth` times all those before it.
    """

    def __init__(self, sampler: Sampler, growth: float) -> None:
        self._sampler, self._growth = sampler, growth
        self.wanted = 1

    def largest(self) -> int:
        sampler = self._sampler
        # The cap by the budget leaves enough plans for the end of a run.
        most = int(self._growth * min(sampler.episodes, sampler.budget / 3))
        return max(1, min(most, sampler.remaining))

    def size(self) -> int:
        return min(self.wanted, self.largest())

    def update(self, size: int, fresh: float) -> None:
        """`fresh` is a batch's rise in log det Λ, over what its rows would have added alone."""
        self.wanted = 2 * size if fresh > _FRESH else max(1, size // 2)
