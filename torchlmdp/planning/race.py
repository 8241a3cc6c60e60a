"""Judging plans by the episodes that they play."""

from collections.abc import Iterable
from statistics import mean, pstdev, pvariance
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
        self.candidates: list[Candidate] = []  # The latest first.

    def clear(self) -> None:
        self.candidates = []

    def record(self, policy: Policy, returns: Iterable[float]) -> None:
        """Credit `policy` with these episodes. A new one takes the worst one's place."""
        known = next((each for each in self.candidates if each.policy is policy), None)
        if known is not None:
            known.returns.extend(returns)
        elif played := list(returns):
            worst = self.ranked()[self.size - 1 :]
            kept = [each for each in self.candidates if all(each is not other for other in worst)]
            self.candidates = [Candidate(policy, played), *kept]

    def ranked(self) -> list[Candidate]:
        """Best first, and among equals the latest."""
        return sorted(self.candidates, key=lambda each: -mean(each.returns))

    def winner(self) -> Candidate:
        """The latest one that is not clearly worse than the best. More data tends to help.

        Clearly is by more than a standard error, so that a lucky episode does not decide.
        """
        best, deviation = self.ranked()[0], self._deviation()

        def keeps_up(each: Candidate) -> bool:
            error = deviation * (1 / len(each.returns) + 1 / len(best.returns)) ** 0.5
            return mean(each.returns) >= mean(best.returns) - error

        return next(filter(keeps_up, self.candidates))

    def _deviation(self) -> float:
        """Of one episode's return. Until a candidate has played two, that among all of them."""
        freedom = sum(len(each.returns) - 1 for each in self.candidates)
        if not freedom:
            return pstdev(each.returns[0] for each in self.candidates)
        squares = sum(len(each.returns) * pvariance(each.returns) for each in self.candidates)
        return (squares / freedom) ** 0.5

    def most_promising(self) -> Candidate:
        """The one with the highest upper confidence bound on its expected return."""
        deviation = self._deviation()
        return max(
            self.candidates,
            key=lambda each: mean(each.returns) + 2 * deviation / len(each.returns) ** 0.5,
        )
