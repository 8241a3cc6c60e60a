"""Judging plans by the episodes that they play."""

from statistics import mean, pstdev
from typing import Any, NamedTuple

from torch import nn

from torchlmdp.policies.base import Policy
from torchlmdp.serialization import describe, rebuild


class Candidate(NamedTuple):
    """A frozen policy, and the returns of the learning episodes that it has played."""

    policy: Policy
    returns: list[float]


class Race:
    """Keeps the best few policies so far, since approximate values can worsen with more data."""

    size = 4

    def __init__(self) -> None:
        self.candidates: list[Candidate] = []

    def enter(self, policy: Policy) -> Candidate:
        """The new candidate, in the worst one's place. It must play before the next call."""
        self.candidates = [Candidate(policy, []), *self.ranked()[: self.size - 1]]
        return self.candidates[0]

    def record(self, candidate: Candidate, returns: list[float]) -> None:
        candidate.returns.extend(returns)
        self.candidates = [each for each in self.candidates if each.returns]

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

    def state(self) -> list[Any]:
        return describe(self.candidates)

    def restore(self, state: list[Any], featurizer: nn.Module) -> None:
        pairs = rebuild(state, featurizer)
        self.candidates = [Candidate(policy.to(featurizer.device), own) for policy, own in pairs]
