"""Transitions as the rows of a regression."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """n rows, each of which stands for `counts` transitions that differ only in their reward.

    `pairs` is state·A + action, and [n, J] where an action is J terms. `after` is the next state,
    and −1 where nothing follows. `rewards` is the mean reward and `scatter` its variance. An
    action that lies between levels is at `offsets` [n, J] from its `pairs`.
    """

    pairs: Tensor
    after: Tensor
    counts: Tensor
    rewards: Tensor
    scatter: Tensor
    offsets: Tensor | None = None

    @staticmethod
    def single(
        pairs: Tensor, after: Tensor, rewards: Tensor, offsets: Tensor | None = None
    ) -> "Rows":
        """Rows of one transition each."""
        ones, zeros = torch.ones_like(rewards), torch.zeros_like(rewards)
        return Rows(pairs, after, ones, rewards, zeros, offsets)

    @staticmethod
    def joined(*parts: "Rows") -> "Rows":
        *columns, offsets = zip(*parts, strict=True)
        joined = Rows(*map(torch.cat, columns))
        if all(each is None for each in offsets):
            return joined
        filled = [0.0 * x.pairs if x.offsets is None else x.offsets for x in parts]
        return joined._replace(offsets=torch.cat(filled))

    def positions(self, actions: int) -> Tensor:
        """[n] or [n, J]: each row's action, where there are so many actions or terms."""
        return self.pairs % actions + (0 if self.offsets is None else self.offsets)

    def starts(self, actions: int) -> Tensor:
        """[n]: the state that each row starts from, where there are so many actions."""
        return self.pairs.view(len(self.pairs), -1)[:, 0] // actions

    def take(self, chosen: Tensor | slice) -> "Rows":
        """Some of the rows."""
        return self._map(lambda column: column[chosen])

    def to(self, device: torch.device) -> "Rows":
        return self._map(lambda column: column.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        columns: Any = (None if column is None else change(column) for column in self)
        return Rows(*columns)

    def pair_numbers(self) -> Tensor:
        """[n]: `pairs`, or with terms a number for each distinct state and action."""
        pairs = self.pairs if self.offsets is None else self.pairs + self.offsets.double()
        return pairs if pairs.ndim == 1 else pairs.unique(dim=0, return_inverse=True)[1]

    def merged(self, groups: Tensor | None = None) -> tuple["Rows", Tensor]:
        """One row for all that agree in their group, pair and next state, sorted in that order.

        Also returns, for each merged row, the place of one of the rows in it.
        """
        pairs = self.pair_numbers()
        keys = pairs if groups is None else groups * (pairs.max() + 1) + pairs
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
        return self.take(firsts)._replace(counts=counts, rewards=rewards, scatter=scatter), firsts


def pairs_of(states: Tensor, actions: Tensor, num_actions: int) -> Tensor:
    """`states` [n] and `actions` [n] or [n, J] → the `pairs` of their rows."""
    return (states if actions.ndim == 1 else states[:, None]) * num_actions + actions


def one_term_each(actions: Tensor) -> Tensor:
    """[n]: the actions, or of actions [n, J] each entry in turn, for tests that need one a row."""
    if actions.ndim == 1:
        return actions
    rows = torch.arange(len(actions), device=actions.device)
    return actions[rows, rows % actions.shape[1]]
