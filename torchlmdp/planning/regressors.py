"""The regression that fitted Q-iteration solves again and again, and its form for a table."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.heads.values import Confidence, ListedQ, TableQ

# Of the conjugate gradients that fit an action's terms jointly.
# A refit takes few, since the next sweep goes on from it.
_FIT_ITERATIONS, _REFIT_ITERATIONS, _TOLERANCE = 30, 2, 1e-4


class Fit(NamedTuple):
    """The `regressor`'s fit of `targets` − `offset`. `values` [m, A] is ⟨φ, w⟩ at its states.

    For K targets at once, each of these has a last dimension of K, and `offset` is a tensor.
    """

    regressor: "Linear"
    targets: Tensor
    offset: Any
    weights: Tensor
    values: Tensor

    @property
    def residuals(self) -> Tensor:
        return self.targets - self.offset - self.regressor.taken(self.values)


class Regressor(ABC):
    """A regression on n `rows` that start from m states.

    A row's `after` indexes the `next_actions` of the next step's regressor.
    """

    rows: Rows
    next_actions = NextActions()

    def targets(self, next_values: Tensor | None, ending: float = 0.0) -> Tensor:
        """[n, ...]: the reward plus the next state's value, which is `ending` after an end."""
        if next_values is None:
            return self.rows.rewards
        padded = torch.cat([next_values, next_values.new_full((1, *next_values.shape[1:]), ending)])
        return _along(self.rows.rewards, padded) + padded[self.rows.after]

    @abstractmethod
    def fit(self, targets: Tensor) -> Fit:
        """Regress `targets` [n, ...]."""


class Linear(Regressor):
    """Ridge regression on fixed features. It shrinks towards the mean target.

    Where an action is several terms, its value is the mean of theirs, and they are fitted jointly.
    """

    ridge: float
    shape: tuple[int, int]  # m and A.
    successors: Tensor | None = None  # [n]: the row that continues each one's episode, or −1.
    prior: Tensor | float = 0.0  # The weights that the ridge pulls towards.
    _weights: Tensor | float = 1.0

    @property
    @abstractmethod
    def leverages(self) -> Tensor:
        """[m, A]: φᵀΛ⁻¹φ, the square of the elliptical bonus."""

    @abstractmethod
    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        """The ridge weights, from each state and action's total target [m, A, ...].

        With `start`, the totals are of the residuals that those weights leave.
        """

    @abstractmethod
    def values(self, weights: Tensor) -> Tensor:
        """[m, A, ...]: ⟨φ, w⟩."""

    @abstractmethod
    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """A frozen head that gives these values at any state."""

    @abstractmethod
    def evaluate(self, head: nn.Module) -> Tensor:
        """[m, A]: the values of a head that an earlier state of this regressor made."""

    def weighted(self, weights: Tensor) -> "Linear":
        """The same problem, with each row counted `weights` [n] times as much."""
        raise NotImplementedError

    def taken(self, table: Tensor) -> Tensor:
        """[m, A, ...] → [n, ...]: each row's entry, or the mean of its terms' entries."""
        pairs = self.rows.pairs
        entries = table.flatten(0, 1).index_select(0, pairs.flatten())
        return entries if pairs.ndim == 1 else entries.unflatten(0, pairs.shape).mean(1)

    def totals(self, amounts: Tensor) -> Tensor:
        """[n, ...] → [m, A, ...]: the sum over the transitions from each state and action."""
        totals = amounts.new_zeros(self.shape[0] * self.shape[1], *amounts.shape[1:])
        counted = amounts * _along(self.rows.counts, amounts)
        for pairs in self.rows.pairs.view(len(amounts), -1).unbind(1):
            totals.index_add_(0, pairs, counted)
        return totals.unflatten(0, self.shape)

    def visits(self) -> Tensor:
        """[m, A]: the number of transitions from each state and action."""
        return self.totals(torch.ones_like(self.rows.counts))

    def mean(self, targets: Tensor) -> Any:
        """The transitions' mean target. It is exact for a constant, so that actions then tie."""
        mean = targets[0] + self.rows.counts @ (targets - targets[0]) / self.rows.counts.sum()
        return mean if mean.ndim else float(mean)

    def fit(self, targets: Tensor) -> Fit:
        offset = self.mean(targets)
        weights = self.solve(self.totals(targets - offset))
        if self.rows.pairs.ndim == 1:
            return Fit(self, targets, offset, weights, self.values(weights))
        weights = torch.zeros_like(weights) + self.prior
        start = Fit(self, targets, offset, weights, self.values(weights))
        return self._joint_fit(start, _FIT_ITERATIONS)

    def refit(self, targets: Tensor, last: Fit) -> Fit:
        """`fit`, as a correction to `last`: when the change is small, so is its rounding."""
        start = last._replace(targets=targets, offset=self.mean(targets))
        if self.rows.pairs.ndim == 2:
            return self._joint_fit(start, _REFIT_ITERATIONS)
        weights = self.solve(self.totals(start.residuals), last.weights)
        return start._replace(weights=weights, values=self.values(weights))

    def _joint_fit(self, start: Fit, iterations: int) -> Fit:
        """Conjugate gradients from `start`, with each term's own regression as the preconditioner.

        Alone, a term would be credited with the effect of the terms that were often taken with it.
        """
        entries = self.rows.pairs.shape[1]
        counts = entries * _along(self.rows.counts, start.targets)
        weights, residuals = start.weights, start.residuals
        direction, change, last = 0.0 * weights, 0.0 * residuals, 1.0
        for _ in range(iterations):
            step = self.solve(self.totals(residuals), weights) - weights
            effect = self.taken(self.values(step))
            pull = self.ridge * ((weights - self.prior) * step).sum()
            size = float((counts * residuals * effect).sum() - pull)
            if size <= _TOLERANCE * (counts * residuals.square()).sum() / entries:
                break
            direction, change = step + size / last * direction, effect + size / last * change
            curvature = (counts * change.square()).sum() + self.ridge * direction.square().sum()
            length, last = size / curvature, size
            weights, residuals = weights + length * direction, residuals - length * change
        return start._replace(weights=weights, values=self.values(weights))

    def influence(self, visits: Tensor) -> Tensor:
        """[n]: each row's share in the fitted value, summed over `visits` [m, A] to the states."""
        counts = self.rows.counts
        shares = self.taken(self.values(self.solve(visits))) * counts
        return shares + (visits.sum() - shares.sum()) * counts / counts.sum()

    def squared_errors(self, fit: Fit) -> Tensor:
        """[n]: the mean squared residual of each row's transitions."""
        return self.rows.scatter + fit.residuals.square()

    def noise(self, fit: Fit) -> float:
        """The targets' standard deviation around the fit.

        Rows count by their leverage, so that a quiet state that is visited all the time does not
        hide the noise in the others.
        """
        shares, freedom = self._noise_shares
        return (float(shares @ self.squared_errors(fit)) / freedom) ** 0.5

    @cached_property
    def _noise_shares(self) -> tuple[Tensor, float]:
        row_leverages = self.taken(self.leverages)
        shares = row_leverages * self.rows.counts
        freedom = float(shares @ (1 - row_leverages * self._weights))
        return shares * self._weights, max(freedom, 0.5)


class Table(Linear):
    """One-hot features, whose Gram matrix is the diagonal of visit counts."""

    def __init__(
        self, rows: Rows, shape: tuple[int, int], ridge: float, next_actions: NextActions
    ) -> None:
        self.rows, self.shape, self.ridge, self.next_actions = rows, shape, ridge, next_actions

    @cached_property
    def leverages(self) -> Tensor:
        return (self.visits() + self.ridge).reciprocal()

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        if start is None:
            return sums * self.leverages
        return start + (sums - self.ridge * start) * self.leverages

    def values(self, weights: Tensor) -> Tensor:
        return weights

    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        return TableQ(confidence.values(fit.values, self.leverages))

    def evaluate(self, head: nn.Module) -> Tensor:
        return head(slice(None))


class ListedTable(Table):
    """A table of the states with these `keys`, and of a last one that stands for all others."""

    def __init__(
        self, rows: Rows, keys: Tensor, actions: int, ridge: float, next_actions: NextActions
    ) -> None:
        super().__init__(rows, (len(keys) + 1, actions), ridge, next_actions)
        self._keys = keys

    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        keys, order = self._keys.sort()
        values = confidence.values(fit.values, self.leverages)
        return ListedQ(keys, values[nn.functional.pad(order, (0, 1), value=-1)])

    def evaluate(self, head: nn.Module) -> Tensor:
        return head(nn.functional.pad(self._keys, (0, 1), value=-1))

    def weighted(self, weights: Tensor) -> "ListedTable":
        rows = self.rows._replace(counts=self.rows.counts * weights)
        table = ListedTable(rows, self._keys, self.shape[1], self.ridge, self.next_actions)
        table._weights = weights
        return table


class BanditTable(ListedTable):
    """A table for one step, where a state that was never seen gets each action's mean reward."""

    def fit(self, targets: Tensor) -> Fit:
        fit, visits = super().fit(targets), self.visits()
        fit.values[-1] = (fit.values * visits).sum(0) / (visits.sum(0) + self.ridge)
        return fit


class KnownTable(Table):
    """A table that does not shrink. What was never tried is worth the lowest target."""

    def __init__(self, rows: Rows, shape: tuple[int, int], next_actions: NextActions) -> None:
        super().__init__(rows, shape, 1e-30, next_actions)

    def mean(self, targets: Tensor) -> Any:
        return targets.amin(0) if targets.ndim > 1 else float(targets.min())

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        return sums * (self.leverages if sums.ndim == 2 else self.leverages[..., None])

    def influence(self, visits: Tensor) -> Tensor:
        return self.taken(self.solve(visits)) * self.rows.counts


def _along(column: Tensor, like: Tensor) -> Tensor:
    """[n], shaped to broadcast over any further dimensions of `like`."""
    return column if like.ndim == 1 else column[:, None]
