"""Ridge regression on dense features, with a Gram matrix Λ that is updated as rows arrive."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.heads.values import Confidence, LinearQ, Standardizer, fitted, leverages
from torchlmdp.matrices.columns import magnitudes
from torchlmdp.planning.regressors import Fit, Linear

_RESCALE_GROWTH = 4  # Column scales are chosen again when the states have multiplied by this,
_LARGEST_SCALED = 1e5  # or when a scaled feature reaches this.
_CHUNK_ROWS = 8192  # Rows added to Λ at once, so that their float64 copies stay in the cache.

Scaling = Callable[[Tensor], Standardizer]


class Ridge(Linear):
    """A `RidgeQ` over the features of states that are cached as they arrive.

    `scaling` makes a standardizer from the features, so that neither the ridge nor the bonus
    depends on their units. `columns` records which columns of a featurizer they are.
    """

    def __init__(
        self,
        actions: int,
        blocks: int,
        ridge: float,
        scaling: Scaling | None,
        columns: Tensor | None = None,
        terms: ActionTerms | None = None,
    ) -> None:
        self.next_actions = NextActions(terms=terms)
        self.shape, self.ridge, self.columns = (0, actions), ridge, columns
        self._blocks, self._scaling = blocks, scaling
        self._standardizer: Standardizer | None = None
        self._standardized_on = 0

    def add(self, states: Tensor, legal: Tensor | None, rows: Rows) -> float:
        """Append `states` [m, A or 1, c], their `legal` actions, and the `rows` from them.

        Returns Σ log(1 + φᵀΛ⁻¹φ) over the rows, with Λ as it was before them.
        """
        known, actions = self.shape
        if not known:
            self._states, self.rows = states[:0], rows.take(slice(0))
        if self._scaling is not None:
            states = self._standardized(states, self._scaling)
        elif not known:
            self._factor()
        # A few new rows lower the stored leverages by a low-rank term, which is quicker to apply.
        few = rows.pairs.numel() <= self.q.bonus.dim // 4
        if known:
            before = leverages(states, self.whitener)
        else:  # Λ is still the ridge alone.
            before = (states.square().sum(2).double() / self.ridge).expand(-1, actions)
        stale = torch.cat([self.leverages, before]) if few and known else None
        self._states = torch.cat([self._states, states])
        self.rows = Rows.joined(self.rows, rows)
        self.shape = len(self._states), actions
        downdates = self._update(rows)
        if stale is not None and all(downdate is not None for downdate in downdates):
            downdate = nn.utils.rnn.pad_sequence(downdates, batch_first=True)  # type: ignore[arg-type]
            vars(self)["leverages"] = (stale - leverages(self._states, downdate)).clamp(min=0)
        if legal is not None:
            earlier = self.next_actions.legal
            earlier = legal.new_ones(known, actions) if earlier is None else earlier
            self.next_actions = self.next_actions._replace(legal=torch.cat([earlier, legal]))
        return float(before.take(rows.pairs - known * actions).log1p().sum())

    @property
    def states(self) -> Tensor:
        """[m, A or 1, c]: the features as they were given."""
        scaler = self._standardizer
        return self._states if scaler is None else scaler.restore(self._states)

    @cached_property
    def leverages(self) -> Tensor:
        return leverages(self._states, self.whitener)

    def leverages_of(self, states: Tensor) -> Tensor:
        """[m, A]: φᵀΛ⁻¹φ at states that are not stored."""
        states = states if self._standardizer is None else self._standardizer(states)
        return leverages(states, self.whitener)

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        if start is None:
            return self.q.bonus.solve(self._moments(sums) + self.ridge * self.prior)
        return start + self.q.bonus.solve(self._moments(sums) - self.ridge * (start - self.prior))

    def values(self, weights: Tensor) -> Tensor:
        return fitted(self._states, weights)

    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        return LinearQ(fit.weights, self.whitener, confidence, self._standardizer)

    def coefficients(self, fit: Fit) -> Tensor:
        """[blocks, c + 1]: the fit as weights on the given features, and an intercept."""
        assert self._standardizer is not None
        weights = self._standardizer.unscaled(fit.weights)
        weights[:, -1] += fit.offset
        return weights

    def given(self, coefficients: Tensor, targets: Tensor) -> Fit:
        """The inverse of `coefficients`: weights that were found in another way, as a fit."""
        assert self._standardizer is not None
        slopes, scaler = coefficients[:, :-1], self._standardizer
        intercepts = (coefficients[:, -1] + slopes @ scaler.shift) / scaler.constant
        weights = torch.cat([slopes * scaler.scale, intercepts[:, None]], 1)
        return Fit(self, targets, 0.0, weights, self.values(weights))

    def evaluate(self, head: nn.Module) -> Tensor:
        return head(self.states)

    def weighted(self, weights: Tensor) -> Self:
        regressor = copy.copy(self)
        regressor.rows = self.rows._replace(counts=self.rows.counts * weights)
        regressor._weights = weights
        regressor._factor()
        return regressor

    def bounded(self) -> Self:
        """The same fit, whose leverages are those of columns that are scaled into [−1, 1]."""
        played = self.rows.pairs.flatten() // (self.shape[1] // self._states.shape[1])
        other, scales = copy.copy(self), magnitudes(self._states.flatten(0, 1)[played])
        scales = scales.to(self._states.dtype)
        other._states = self._states / scales
        other._factor()
        other._states, other.q, other.whitener = self._states, self.q, other.whitener / scales
        return other

    def _moments(self, sums: Tensor) -> Tensor:
        """[m, A, ...] → Σφy, [blocks, c, ...]."""
        states = self._states.flatten(0, 1)
        moments = sums.to(states.dtype).reshape(len(states), -1).mT @ states
        return moments.view(self._blocks, *sums.shape[2:], -1).movedim(-1, 1).double()

    def _standardized(self, states: Tensor, scaling: Scaling) -> Tensor:
        """Scale new states. The scales are fitted again if the states are too many or too large."""
        total = self.shape[0] + states.shape[0]
        if self._standardizer is not None and total <= _RESCALE_GROWTH * self._standardized_on:
            scaled = self._standardizer(states)
            if float(scaled.abs().max()) < _LARGEST_SCALED:
                return scaled
        stored = self.states
        self._standardizer, self._standardized_on = scaling(torch.cat([stored, states])), total
        self._states = self._standardizer(stored)
        self._factor()
        return self._standardizer(states)

    def _factor(self) -> None:
        """Build Λ afresh from all stored rows."""
        width, device = self._states.shape[-1], self._states.device
        self.q = RidgeQ(width, self.ridge, blocks=self._blocks).to(device)
        self._update(self.rows)

    def _update(self, rows: Rows) -> list[Tensor | None]:
        """Add `rows` to Λ. Returns each block's low-rank downdate of Λ⁻¹, where it has one."""
        actions, states, rows = self.shape[1], self._states, rows.by_term()
        places = rows.pairs // actions if states.shape[1] == 1 else rows.pairs
        size = max(_CHUNK_ROWS, 4 * states.shape[2] * self._blocks)
        for first in range(0, max(1, len(places)), size):
            chunk = slice(first, first + size)
            features = states.flatten(0, 1)[places[chunk]] * rows.counts[chunk, None].sqrt()
            downdates = self.q.bonus._update(features, rows.pairs[chunk] % actions)
        # Λ is factored in float64. Its factor is well enough conditioned to apply in float32.
        self.whitener = self.q.bonus.whitener.to(states.dtype)
        for name in "leverages", "_noise_shares":
            vars(self).pop(name, None)
        return downdates
