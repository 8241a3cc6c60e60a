"""The regression that value iteration solves again and again, and its form for a table."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.envs.actions import ActionTerms
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.matrices.rows import Rows

# Conjugate gradients fit an action's terms jointly. A refit takes two steps, as the next goes on.
_ITERATIONS, _TOLERANCE = 30, 1e-4


class NextActions(NamedTuple):
    """Where the rows of the step before arrive: at `states` [k], with `legal` [k, A] actions.

    None stands for each state in turn, and for every action. To evaluate a policy, its
    `probabilities` [k, A, ...] take the place of the best action. With `terms`, they are J times
    its mean shares.
    """

    legal: Tensor | None = None
    states: Tensor | None = None
    probabilities: Tensor | None = None
    terms: ActionTerms | None = None

    def to(self, device: torch.device) -> "NextActions":
        return NextActions(*(x.to(device) if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]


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


class Buffer:
    """n `rows` that start from m states. A row's `after` indexes the next step's `next_actions`."""

    rows: Rows
    next_actions = NextActions()
    successors: Tensor | None = None  # [n]: the row that continues each one's episode, or −1.

    def targets(self, next_values: Tensor | None, terminal: float = 0.0) -> Tensor:
        """[n, ...]: the reward plus the next state's value, which is `terminal` after an end."""
        if next_values is None:
            return self.rows.rewards
        padded = torch.cat(
            [next_values, next_values.new_full((1, *next_values.shape[1:]), terminal)]
        )
        return _along(self.rows.rewards, padded) + padded[self.rows.after]


class Linear(Buffer, ABC):
    """Ridge regression on fixed features. It shrinks towards the mean target.

    Where actions have terms, Q is a weighted mean of those, and they are fitted jointly.
    """

    ridge: float
    shape: tuple[int, int]  # m and A.
    states: Tensor  # As the frozen values read them.
    prior: Tensor | float = 0.0  # The weights that the ridge pulls towards.
    _weights: Tensor | float = 1.0  # How `weighted` has scaled the rows' counts.
    _known_shares: tuple[Any, Any] = None, None  # The rows' pairs, and the `shares` of those.

    @property
    def leverages(self) -> Tensor:
        """[m, A]: φᵀΛ⁻¹φ, the square of the elliptical bonus."""
        raise NotImplementedError

    @abstractmethod
    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        """The ridge weights, from each state and action's total target [m, A, ...].

        With `start`, the totals are of the residuals that those weights leave.
        """

    @abstractmethod
    def values(self, weights: Tensor) -> Tensor:
        """[m, A, ...]: ⟨φ, w⟩."""

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """A module that gives the values of `fit` at any state."""
        raise NotImplementedError

    def evaluate(self, frozen: Any) -> Tensor:
        """[m, A]: the values, with no bonus, of what a regressor of this kind has `frozen`."""
        return frozen.fitted(self.states) + frozen.confidence.offset

    def weighted(self, weights: Tensor) -> "Linear":
        """The same problem, with each row counted `weights` [n] times as much."""
        raise NotImplementedError

    def information(self) -> tuple[float, float]:
        """log det(Λ/λ), and the degrees of freedom: the sum of the transitions' leverages."""
        visits = self.visits()
        return float((visits / self.ridge).log1p().sum()), float((visits * self.leverages).sum())

    @property
    def shares(self) -> Tensor:
        """[n, A]: the weight of each term in each row's value."""
        if self._known_shares[0] is not self.rows.pairs:
            assert self.next_actions.terms is not None
            found = self.next_actions.terms.shares(self.rows.positions(self.shape[1]))
            self._known_shares = self.rows.pairs, found
        return self._known_shares[1]

    def taken(self, table: Tensor) -> Tensor:
        """[m, A, ...] → [n, ...]: each row's entry, or the weighted mean of its terms' entries."""
        if self.rows.pairs.ndim == 1:
            return table.flatten(0, 1).index_select(0, self.rows.pairs)
        by_term = table.index_select(0, self.rows.starts(self.shape[1]))
        return torch.einsum("na,na...->n...", self.shares.to(table), by_term)

    def totals(self, amounts: Tensor) -> Tensor:
        """[n, ...] → [m, A, ...]: the sum over the transitions from each state and action.

        Each entry of an action counts once, spread over the terms by their `shares`.
        """
        totals, pairs = amounts.new_zeros(*self.shape, *amounts.shape[1:]), self.rows.pairs
        counted = amounts * _along(self.rows.counts, amounts)
        if pairs.ndim == 1:
            return totals.flatten(0, 1).index_add_(0, pairs, counted).view_as(totals)
        spread = torch.einsum("na,n...->na...", self.shares.to(counted), pairs.shape[1] * counted)
        return totals.index_add_(0, self.rows.starts(self.shape[1]), spread)

    def visits(self) -> Tensor:
        """[m, A]: the number of transitions from each state and action."""
        return self.totals(torch.ones_like(self.rows.counts))

    def mean(self, targets: Tensor) -> Any:
        """The transitions' mean target. It is exact for a constant, so that actions then tie."""
        mean = targets[0] + self.rows.counts @ (targets - targets[0]) / self.rows.counts.sum()
        return mean if mean.ndim else float(mean)

    def fit(self, targets: Tensor) -> Fit:
        """Regress `targets` [n, ...]."""
        offset = self.mean(targets)
        weights = self.solve(self.totals(targets - offset))
        if self.rows.pairs.ndim == 1:
            return Fit(self, targets, offset, weights, self.values(weights))
        weights = torch.zeros_like(weights) + self.prior
        start = Fit(self, targets, offset, weights, self.values(weights))
        return self._joint_fit(start, _ITERATIONS)

    def refit(self, targets: Tensor, last: Fit) -> Fit:
        """`fit`, as a correction to `last`: when the change is small, so is its rounding."""
        start = last._replace(targets=targets, offset=self.mean(targets))
        if self.rows.pairs.ndim == 2:
            return self._joint_fit(start, 2)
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
            size = float(
                (counts * residuals * effect).sum() - self._pull(weights - self.prior, step)
            )
            if size <= _TOLERANCE * (counts * residuals.square()).sum() / entries:
                break
            direction, change = step + size / last * direction, effect + size / last * change
            curvature = (counts * change.square()).sum() + self._pull(direction, direction)
            length, last = size / curvature, size
            weights, residuals = weights + length * direction, residuals - length * change
        return start._replace(weights=weights, values=self.values(weights))

    def _pull(self, weights: Tensor, step: Tensor) -> Tensor:
        """Half of the ridge penalty's slope at `weights`, along `step`."""
        return self.ridge * (weights * step).sum()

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
        leverages = self.taken(self.leverages)
        shares = leverages * self.rows.counts
        freedom = max(float(shares @ (1 - leverages * self._weights)), 0.5)
        return (float((shares * self._weights) @ self.squared_errors(fit)) / freedom) ** 0.5


class Table(Linear):
    """One-hot features, whose Gram matrix is the diagonal of visit counts.

    `keys` identify the states to the frozen table, and are by default their numbers.
    """

    def __init__(
        self,
        rows: Rows,
        shape: tuple[int, int],
        ridge: float,
        next_actions: NextActions,
        keys: Tensor | None = None,
    ) -> None:
        self.rows, self.shape, self.ridge, self.next_actions = rows, shape, ridge, next_actions
        self.states = torch.arange(shape[0], device=rows.pairs.device) if keys is None else keys

    @cached_property
    def leverages(self) -> Tensor:
        return (self.visits() + self.ridge).reciprocal()

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        if start is None:
            return sums * self.leverages
        return start + (sums - self.ridge * start) * self.leverages

    def values(self, weights: Tensor) -> Tensor:
        return weights

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """Where nothing follows, as in a bandit, a new state gets each action's mean reward."""
        listed = self.listed(fit.values)
        if (self.rows.after < 0).all():
            visits = self.visits()
            listed["table"][-1] = (fit.values * visits).sum(0) / (visits.sum(0) + self.ridge)
        return FittedQ(confidence, **listed)

    def listed(self, values: Tensor) -> dict[str, Tensor]:
        """The keywords of a `FittedQ` whose table holds `values` [m, A]."""
        keys, order = self.states.sort()
        table = nn.functional.pad(values[order], (0, 0, 0, 1))
        leverages = nn.functional.pad(self.leverages[order], (0, 0, 0, 1), value=1 / self.ridge)
        return {"states": keys, "table": table, "table_leverages": leverages}

    def weighted(self, weights: Tensor) -> "Table":
        rows = self.rows._replace(counts=self.rows.counts * weights)
        table = type(self)(rows, self.shape, self.ridge, self.next_actions, self.states)
        table._weights = weights
        return table


def _along(column: Tensor, like: Tensor) -> Tensor:
    """[n], shaped to broadcast over any further dimensions of `like`."""
    return column if like.ndim == 1 else column[:, None]
