"""Transitions as the rows of a regression."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """n rows, each of which stands for `counts` transitions that differ only in their reward.

    `pairs` is state·A + action. `after` is the next state, and −1 where nothing follows.
    `rewards` is the mean reward and `scatter` its variance within the row.
    """

    pairs: Tensor
    after: Tensor
    counts: Tensor
    rewards: Tensor
    scatter: Tensor

    @staticmethod
    def single(pairs: Tensor, after: Tensor, rewards: Tensor) -> "Rows":
        """Rows of one transition each."""
        return Rows(pairs, after, torch.ones_like(rewards), rewards, torch.zeros_like(rewards))

    @staticmethod
    def joined(*parts: "Rows") -> "Rows":
        return Rows(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, chosen: Tensor | slice) -> "Rows":
        """Some of the rows."""
        return Rows(*(column[chosen] for column in self))

    def merged(self, groups: Tensor | None = None) -> tuple["Rows", Tensor]:
        """One row for all that agree in their group, pair and next state, sorted in that order.

        Also returns, for each merged row, the place of one of the rows in it.
        """
        keys = self.pairs if groups is None else groups * (self.pairs.max() + 1) + self.pairs
        keys, owners = (keys * (self.after.max() + 2) + self.after + 1).unique(return_inverse=True)
        places = torch.arange(len(owners), device=owners.device)
        firsts = keys.scatter_reduce(0, owners, places, "amin", include_self=False)

        def total(amounts: Tensor) -> Tensor:
            return amounts.new_zeros(len(keys)).index_add_(0, owners, amounts)

        counts = total(self.counts)
        shares = self.counts / counts[owners].clamp(min=1e-300)
        # Measured from one of the row's rewards, equal ones have exactly that mean and no scatter.
        excess = self.rewards - self.rewards[firsts][owners]
        mean = total(shares * excess)
        scatter = total(shares * (self.scatter + (excess - mean[owners]).square()))
        rewards = self.rewards[firsts] + mean
        return Rows(self.pairs[firsts], self.after[firsts], counts, rewards, scatter), firsts


class NextActions(NamedTuple):
    """Where the rows of the step before arrive: at `states` [k], with `legal` [k, A] actions.

    None stands for each state in turn, and for every action. To evaluate a policy, its
    `probabilities` [k, A, ...] take the place of the best action.
    """

    legal: Tensor | None = None
    states: Tensor | None = None
    probabilities: Tensor | None = None
