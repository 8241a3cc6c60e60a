"""What each round is for, and how long it lasts. Nothing else in a learner knows of the budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torchlmdp.data.dataset import Dataset
from torchlmdp.errors import number, require

_UNIFORM_ROUND = 0.02  # Of the budget: the most that one round of uniform play may take.
_GROWING = 1 / 3  # Of the budget. Rounds then stop growing, which leaves plans for the end.
_RACE_ROUNDS = 8


@dataclass(frozen=True)
class Settings:
    """What a user may set of an LSVI learner. Each kind of features has defaults of its own."""

    beta: float = 1.0  # Multiplies the bonus.
    ridge: float = 1e-3
    discount: float = 0.99  # Where one head serves all steps.
    growth: float = 0.15  # A round plays at most this share of the data before it.
    explore: float = 0.3  # The first share of the budget, in which every round explores.
    race: float = 0.2  # The last share, in which the best policies so far play against each other.


def checked_settings(**given: float | None) -> dict[str, float]:
    """The fields of `Settings` that a user has set, each within its range."""
    shares = "discount", "explore", "race"
    settings = {
        name: number(name, value, 0, 1 if name in shares else math.inf, above=name == "ridge")
        for name, value in given.items()
        if value is not None
    }
    require(
        settings.get("discount") != 1,
        "discount must be below 1. For undiscounted values use algo=lsvi_ucb.",
    )
    return settings


class BatchSize(NamedTuple):
    """Whole episodes, until there are so many, or they have taken so many `steps`."""

    episodes: int
    steps: float


@dataclass
class Schedule:
    """Counts the `rounds`. Whoever owns a budget sets `spent` to the share of it that is used."""

    spent: float | None = None
    rounds: int = 0
    episodes: int = 1  # That an optimistic round should play.

    def past(self, share: float) -> bool:
        """Whether that share of a budget is used."""
        return self.spent is not None and self.spent >= share

    def early(self, settings: Settings) -> bool:
        return self.spent is not None and self.spent < settings.explore

    def races(self, settings: Settings) -> bool:
        """Whether known policies play next. A run without a budget has no end to save that for."""
        return self.rounds % 4 == 3 if self.spent is None else self.past(1 - settings.race)

    def race_size(self, dataset: Dataset, settings: Settings) -> BatchSize:
        if not self.spent:
            return self.size(dataset, settings)
        return _share_of(dataset, settings.race / _RACE_ROUNDS / self.spent)

    def uniform_size(self, dataset: Dataset) -> BatchSize:
        """The data doubles, by no more than a small share of the budget."""
        return _share_of(dataset, min(1.0, _UNIFORM_ROUND / self.spent) if self.spent else 1.0)

    def size(self, dataset: Dataset, settings: Settings) -> BatchSize:
        slowing = min(1.0, _GROWING / self.spent) if self.spent else 1.0
        return _share_of(dataset, settings.growth * slowing)

    def paced(self, size: BatchSize, played: BatchSize, fresh: float) -> BatchSize:
        """Rounds double while their episodes learn different things, and halve when they repeat.

        `fresh` is what the episodes just `played` learned, over what they would have if alone.
        """
        last = min(self.episodes, played.episodes)
        self.episodes = 2 * last if fresh > 3 / 4 else last if fresh > 0.5 else max(1, last // 2)
        return size._replace(episodes=min(self.episodes, size.episodes))


def _share_of(dataset: Dataset, share: float) -> BatchSize:
    return BatchSize(max(1, int(share * dataset.episodes)), share * dataset.transitions)
