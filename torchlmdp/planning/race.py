"""Judging plans by the episodes that they play."""

from collections.abc import Iterable
from statistics import mean, pstdev
from typing import NamedTuple

from torchlmdp.policies.base import Policy


class Candidate(NamedTuple):
    """A frozen policy, and the returns of the learning episodes that it has played."""

    policy: Policy
    returns: list[float]


class Race:
    """Keeps the best few policies so far, since approximate values can worsen with more data."""

    size = 4

    def __init__(self) -> None:
        self.candidates: list[Candidate] = []

    def clear(self) -> None:
        self.candidates = []

    def record(self, policy: Policy, returns: Iterable[float]) -> None:
        """Credit `policy` with these episodes. A new one takes the worst one's place."""
        known = next((each for each in self.candidates if each.policy is policy), None)
        if known is not None:
            known.returns.extend(returns)
        elif played := list(returns):
            self.candidates = [Candidate(policy, played), *self.ranked()[: self.size - 1]]

    def ranked(self) -> list[Candidate]:
        """Best first, and among equals the latest."""
        return sorted(self.candidates, key=lambda each: -mean(each.returns))

    def most_promising(self) -> Candidate:
        """The one with the highest upper confidence bound on its expected return."""
        deviation = mean(pstdev(each.returns) for each in self.candidates)
        return max(
            self.candidates,
            key=lambda each: mean(each.returns) + 2 * deviation / len(each.returns) ** 0.5,
        )
