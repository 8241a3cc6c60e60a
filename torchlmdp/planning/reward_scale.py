"""The size of a task's rewards, in which every bonus is measured."""

import math
from dataclasses import dataclass

import torch

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Rollout
from torchlmdp.selection.sequential import SHORT_HORIZON


@dataclass
class RewardScale:
    """The extremes of the rewards, `known` or seen so far, and of the episodes seen.

    Values add up the rewards until the `horizon`, or with a `discount` for ever.
    """

    horizon: int
    discount: float | None = None
    known: bool = False
    low: float = math.inf
    high: float = -math.inf
    worst_return: float = math.inf
    best_return: float = -math.inf
    shortest: float = math.inf
    longest: float = 0.0

    def update(self, rollout: Rollout) -> None:
        for chunk in rollout.chunks:
            self.low = min(self.low, float(chunk.rewards.min()))
            self.high = max(self.high, float(chunk.rewards.max()))
        if len(rollout.returns):
            self.worst_return = min(self.worst_return, float(rollout.returns.min()))
            self.best_return = max(self.best_return, float(rollout.returns.max()))
            self.shortest = min(self.shortest, float(rollout.lengths.min()))
            self.longest = max(self.longest, float(rollout.lengths.max()))

    @property
    def uniform(self) -> bool:
        """Whether every episode has earned the same, so that no policy is known to be better."""
        return self.worst_return >= self.best_return

    @property
    def effective_horizon(self) -> float:
        """The horizon, or 1 / (1 − γ) if that is shorter."""
        return min(self.horizon, self._ahead(0))

    def worth(self, steps: float | None = None) -> float:
        """The size of a return over so many `steps`, or over the effective horizon."""
        if self._relative:
            largest, seen = self.high - self.low, self.best_return - self.worst_return
        else:
            largest, seen = max(-self.low, self.high), max(-self.worst_return, self.best_return)
        return max(min(seen, (steps or self.effective_horizon) * largest), largest) or 1.0

    def spread(self) -> float:
        """The range of one reward, and its size while all have been the same."""
        return self.high - self.low or self.worth() / self.effective_horizon

    def bounds(self, step: int) -> tuple[float, float]:
        """The least and the most that an optimist can hope to earn from `step` on."""
        steps, idle = self._ahead(step), self.low if self._relative else 0.0
        bottom, top = steps * min(self.low, idle), steps * max(self.high, idle)
        # Unless the range is known, the best reward may be still to come.
        return bottom, top if self.known else top + steps * self.spread() + 2 * self.worth()

    @property
    def _relative(self) -> bool:
        """Whether only differences count: where episodes have one length, an offset is idle."""
        return self.shortest == self.longest and self.low < self.high

    def _ahead(self, step: int) -> float:
        return self.horizon - step if self.discount is None else 1 / (1 - self.discount)


def terminal_value(dataset: Dataset, discount: float, optimistic: bool = False) -> float:
    """The discounted value that follows a termination. It is 0, unless a clock alone sets the end.

    Such an end tells nothing of the actions, and beside values of r / (1 − γ) a 0 would be a cliff
    that no feature foresees. So the rewards go on: at their mean after a long episode, and after a
    short one at the level nearest 0, which keeps the values true where it can. While all rewards
    are equal, that matters only to an optimist, who might otherwise prefer the end.
    """
    steps, terminated, rewards = map(dataset.column, ("steps", "terminated", "rewards"))
    low, high = map(float, rewards.aminmax())
    if not (torch.equal(terminated, steps == dataset.depth - 1) and (optimistic or low < high)):
        return 0.0
    level = float(rewards.mean()) if dataset.depth > SHORT_HORIZON else min(max(0.0, low), high)
    return level / (1 - discount)
