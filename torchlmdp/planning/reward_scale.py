"""The size of a task's rewards, in which every bonus is measured."""

import math
from collections.abc import Sequence
from typing import Any

from torchlmdp.data.sampler import Rollout

_SEEN = "low", "high", "worst_return", "best_return", "shortest", "longest"


class RewardScale:
    """The extremes of the rewards, known or seen so far, and of the episodes seen.

    With `discount`, every step looks 1 / (1 − discount) steps ahead.
    """

    def __init__(
        self, horizon: int, reward_range: Sequence[float] | None, discount: float | None = None
    ) -> None:
        self._known = reward_range is not None
        self.look_ahead(horizon, discount)
        self.low, self.high = reward_range or (math.inf, -math.inf)
        self.worst_return, self.best_return = math.inf, -math.inf
        self.shortest, self.longest = math.inf, 0.0

    def look_ahead(self, horizon: int, discount: float | None) -> None:
        """From now on, values add up to `horizon`, or with a `discount` for ever."""
        self._reach = None if discount is None else 1 / (1 - discount)
        self.horizon = min(horizon, self._reach or horizon)

    def update(self, rollout: Rollout) -> None:
        for piece in rollout.pieces:
            self.low = min(self.low, float(piece.rewards.min()))
            self.high = max(self.high, float(piece.rewards.max()))
        if len(rollout.returns):
            self.worst_return = min(self.worst_return, float(rollout.returns.min()))
            self.best_return = max(self.best_return, float(rollout.returns.max()))
            self.shortest = min(self.shortest, float(rollout.lengths.min()))
            self.longest = max(self.longest, float(rollout.lengths.max()))

    @property
    def uniform(self) -> bool:
        """Whether every episode has earned the same, so that no plan is known to be better."""
        return self.worst_return >= self.best_return

    def warnings(self, episodes: int) -> list[str]:
        if episodes < 2 or self.worst_return != self.best_return:
            return []
        return [
            f"Every episode returned {self.best_return:g}. If the task allows another "
            "return, exploration has not found it: raise episodes, or give finer features.",
        ]

    @property
    def level(self) -> float:
        """The reward that is worth nothing.

        While all episodes have one length, a constant added to the rewards changes no choice, so
        it is the lowest one. Otherwise it is what an episode earns after its end.
        """
        return self.low if self.shortest == self.longest and self.low < self.high else 0.0

    def after_end(self, hopeful: bool) -> float:
        """The reward of a step after an end. Even if all are equal, an end holds out no hope."""
        return self.low if hopeful and self.shortest == self.longest else self.level

    def ahead(self, step: int) -> float:
        """The steps that a value at `step` adds up."""
        return self._reach or self.horizon - step

    def worth(self, steps: float | None = None) -> float:
        """The size of a return over `steps` steps, or the horizon. It is 1 while all are 0."""
        if self.shortest == self.longest and self.low < self.high:
            largest, seen = self.high - self.low, self.best_return - self.worst_return
        else:
            largest, seen = max(-self.low, self.high), max(-self.worst_return, self.best_return)
        return max(min(seen, (steps or self.horizon) * largest), largest) or 1.0

    def spread(self) -> float:
        """The range of one reward, and its size while all have been the same."""
        return self.high - self.low or self.worth() / self.horizon

    def bounds(self, step: int, hopeful: bool = False) -> tuple[float, float]:
        """The least and the most that can be earned from `step` on."""
        steps = self.ahead(step)
        bottom, top = steps * min(self.low, self.level), steps * max(self.high, self.level)
        if hopeful and not self._known:  # The best reward may be still to come.
            top += steps * self.spread() + 2 * self.worth()
        return bottom, top

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SEEN}

    def restore(self, state: dict[str, Any]) -> None:
        for name in _SEEN:
            setattr(self, name, state[name])
