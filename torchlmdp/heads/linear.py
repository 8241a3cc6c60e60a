"""Ridge regression on dense features, alone or beside a table that corrects it."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchlmdp.heads.regression import Fit, Linear, NextActions, Table
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.heads.values import Confidence, FittedQ, fitted, leverages
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer

_MOST_TERM_ROWS = 2**16

Scaling = Callable[[Tensor], Standardizer]


class Ridge(Linear):
    """A `RidgeQ` over the `rows` that start from `states`, [m, 1, c] or [m, A, c].

    With one row of features for a state, each of the `actions` has weights of its own, and with a
    row for each action they share them. `scaling` makes a standardizer from the features, so that
    neither the ridge nor the bonus depends on their units.
    """

    def __init__(
        self,
        states: Tensor,
        rows: Rows,
        actions: int,
        ridge: float,
        next_actions: NextActions,
        scaling: Scaling | None = None,
    ) -> None:
        self.states, self.rows, self.next_actions = states, rows, next_actions
        self.shape, self.ridge = (len(states), actions), ridge
        self._blocks = actions // states.shape[1]
        self.standardizer = None if scaling is None else scaling(states)
        self.limits = None if self.standardizer is None else self.standardizer.limits
        self._scaled = states if self.standardizer is None else self.standardizer(states)
        self._factor()

    def _factor(self) -> None:
        states, actions, rows = self._scaled, self.shape[1], self.rows
        rows = rows if rows.pairs.ndim == 1 else self._by_term()
        rows = rows if rows.counts.all() else rows.take(rows.counts > 0)
        taken = states.flatten(0, 1).index_select(0, rows.pairs // self._blocks)
        self.q = RidgeQ(states.shape[2], self.ridge, blocks=self._blocks).to(states.device)
        self.q.update(taken, rows.pairs % actions, rows.counts)
        # Λ is factored in float64. Its factor is well enough conditioned to apply in float32.
        self.whitener = self.q.bonus.whitener.to(states.dtype)
        for name in "leverages", "_plain_whitener":
            vars(self).pop(name, None)

    def _by_term(self) -> Rows:
        """A row for each term of each action, or of evenly spaced ones that stand for the rest.

        Their Λ gives the bonus, and only guides the joint fit, which reads every row.
        """
        stride = 1 + int(self.shares.count_nonzero()) // _MOST_TERM_ROWS
        shares, rows = self.shares[::stride], self.rows.take(slice(None, None, stride))
        owners, terms = shares.nonzero().T
        counts = stride * rows.pairs.shape[1] * shares[owners, terms] * rows.counts[owners]
        pairs = rows.starts(self.shape[1])[owners] * self.shape[1] + terms
        return Rows(pairs, pairs, counts, counts, counts)

    @cached_property
    def leverages(self) -> Tensor:
        return leverages(self._scaled, self.whitener)

    def leverages_of(self, states: Tensor) -> Tensor:
        """[m, A]: φᵀΛ⁻¹φ at states that are not stored."""
        scaler = self.standardizer
        return leverages(states if scaler is None else scaler(states), self.whitener)

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        states = self._scaled.flatten(0, 1)
        moments = sums.to(states.dtype).reshape(len(states), -1).mT @ states
        moments = moments.view(self._blocks, *sums.shape[2:], -1).movedim(-1, 1).double()
        if start is None:
            return self.q.bonus.solve(moments + self.ridge * self.prior)
        return start + self.q.bonus.solve(moments - self.ridge * (start - self.prior))

    def values(self, weights: Tensor) -> Tensor:
        return fitted(self._scaled, weights)

    def information(self) -> tuple[float, float]:
        bonus = self.q.bonus  # The leverages add up to tr Λ⁻¹(Λ − λI).
        freedom = bonus.blocks * bonus.dim - self.ridge * float(bonus.whitener.square().sum())
        return float(bonus.log_determinant()), max(freedom, 0.0)

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        return FittedQ(confidence, self.unscaled(fit.weights), self._plain_whitener, self.limits)

    @cached_property
    def _plain_whitener(self) -> Tensor:
        return self.unscaled(self.whitener.double()).to(self.whitener.dtype)

    def unscaled(self, weights: Tensor) -> Tensor:
        """Its weights [..., ·] → [..., c + 1]: those on the given features, and an intercept."""
        scaler = self.standardizer
        return nn.functional.pad(weights, (0, 1)) if scaler is None else scaler.unscaled(weights)

    def coefficients(self, fit: Fit) -> Tensor:
        """[blocks, c + 1]: `unscaled` weights, with the offset in their intercepts."""
        weights = self.unscaled(fit.weights)
        weights[:, -1] += fit.offset
        return weights

    def weighted(self, weights: Tensor) -> Self:
        regressor = copy.copy(self)
        regressor.rows = self.rows._replace(counts=self.rows.counts * weights)
        regressor._weights = weights
        regressor._factor()
        return regressor


class Corrected(Linear):
    """Q = ⟨φ, w⟩ + t(x, a): a `table` of what a regression on features leaves unexplained.

    The features generalise, and the table corrects them where it has data. With the table's ridge
    λ, eliminating t leaves a regression on each pair's mean target, in which n visits count as
    n(1 + λ)/(n + λ). `general` builds it from such rows. The weights are w and then t, flattened.
    """

    def __init__(self, table: Table, general: Callable[[Rows], Linear]) -> None:
        self.table, self.rows, self.next_actions = table, table.rows, table.next_actions
        self.shape, self.ridge, self._visits = table.shape, table.ridge, table.visits()
        self._shares = (1 + table.ridge) * table.leverages
        pairs = self._visits.flatten().nonzero()[:, 0]
        counts = (self._visits * self._shares).flatten()[pairs]
        self.general = general(Rows(pairs, pairs, counts, 0 * counts, 0 * counts))

    @property
    def leverages(self) -> Tensor:
        return self.table.leverages

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        if start is not None:
            sums = sums + self._visits * self.values(start)
        weights = self.general.solve(sums * self._shares)
        corrections = self.table.solve(sums - self._visits * self.general.values(weights))
        return torch.cat([weights.flatten(), corrections.flatten()])

    def parts(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """w, as [A, ·] or flat as `general` has it, and t [m, A]."""
        general, table = weights.tensor_split([len(weights) - self._visits.numel()])
        by_action = isinstance(self.general, Ridge)
        return general.view(self.shape[1], -1) if by_action else general, table.view(self.shape)

    def values(self, weights: Tensor) -> Tensor:
        general, table = self.parts(weights)
        return self.general.values(general) + table

    def _pull(self, weights: Tensor, step: Tensor) -> Tensor:
        general, table = self.parts(weights * step)
        return self.ridge * (table.sum() + self.general.ridge / (1 + self.ridge) * general.sum())

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """The features must be the first columns of those whose `fingerprints` are the keys."""
        assert isinstance(self.general, Ridge)
        general, table = self.parts(fit.weights)
        weights, limits = self.general.unscaled(general), self.general.limits
        return FittedQ(confidence, weights, limits=limits, **self.table.listed(table))

    def evaluate(self, frozen: Any) -> Tensor:
        return frozen.fitted(self.general.states, self.table.states) + frozen.confidence.offset
