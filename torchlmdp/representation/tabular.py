"""Indicators of states: the regression is a table of counts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.rows import Rows, pairs_of
from torchlmdp.data.state_index import StateIndex
from torchlmdp.data.time_limit import short_limit
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.observed import OneHot
from torchlmdp.features.selected import Nearest, fingerprints
from torchlmdp.planning.regressors import BanditTable, Linear, ListedTable
from torchlmdp.planning.stationarity import counts_agree
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Incremental, Replan, Tuning


class Tabular(Incremental):
    """A table of the states that were visited. Equal transitions are merged into one row.

    With a `OneHot` encoder, a state is its index. Without, observations are vectors and each
    distinct one is a state. A frozen policy then treats a new vector as the nearest that was seen.
    It has a head for each step if it is `stepwise`, or once it finds that a short clock ends the
    episodes of a task that declares none.
    """

    _stored: ClassVar[Sequence[str]] = ("_built_from", "horizon")
    tabular = True

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        encoder: OneHot | None,
        device: torch.device,
        stepwise: bool,
    ) -> None:
        super().__init__(spec, settings)
        self.featurizer, self._device = encoder, device
        # Values are exact, so the discount only has to be felt within the horizon.
        discount = 0.99 if spec.open_ended else max(0.99, 1 - 0.5 / spec.horizon)
        self.defaults = Tuning(ridge=1e-4, discount=discount)
        self.horizon = spec.horizon if stepwise else None
        self._clear()

    @property
    def device(self) -> torch.device:
        return self._device

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:
        if self._index.masked != self.spec.masked:  # The first mask has just appeared.
            self._rebuild(len(dataset.pieces))
        if self.spec.open_ended and "discount" not in self.settings:
            horizon = short_limit(self.spec, dataset)
            if horizon != self.horizon:
                self.horizon = horizon
                self._rebuild(len(dataset.pieces))

    def planning_bytes(self, transitions: float) -> float:
        states = math.inf if self.featurizer is None else self.featurizer.width
        return super().planning_bytes(min(states, transitions)) * (self.horizon or 1)

    def _clear(self) -> None:
        self._index = StateIndex(self.spec.num_actions, self.spec.terms, self.spec.masked)
        self._log_determinant = 0.0
        self._vectors: list[Tensor] = []  # Of each state, if there is no encoder.
        self._steps = nothing = torch.zeros(0, dtype=torch.long)
        pairs = self.spec.best_actions(torch.zeros(0, self.spec.num_actions))
        self._rows = Rows.single(pairs, nothing, nothing.double())
        self._tables: list[Linear] = []

    def _add(self, dataset: Dataset, pieces: range) -> float:
        return sum(self._count(dataset.pieces[number]) for number in pieces)

    def _count(self, piece: Transitions) -> float:
        rows = self._index.rows(piece, torch.cat([*map(self._numbered, piece.frames.chunks())]))
        steps = torch.zeros_like(piece.steps) if self._pooled else piece.steps
        if not self._pooled:  # Nothing is earned after an episode that is cut before the horizon.
            cut = piece.truncated & (steps < (self.horizon or 0) - 1)
            rows = rows._replace(after=rows.after.masked_fill(cut, -1))
        alone = self._measure(rows, steps, piece.steps)
        steps = torch.cat([self._steps, steps])
        self._rows, firsts = Rows.joined(self._rows, rows).merged(steps)
        self._steps, self._tables = steps[firsts], []
        return alone

    def _numbered(self, observations: Tensor) -> Tensor:
        if self.featurizer is not None:
            return self._index.add(self.featurizer.index(observations.to(self._device)).cpu())[0]
        states, fresh = self._index.add(fingerprints(observations))
        self._vectors = [torch.cat([*self._vectors, observations[fresh].float()])]
        return states

    def _measure(self, rows: Rows, heads: Tensor, steps: Tensor) -> float:
        """Add new rows to log det Λ, and return what their episodes would have added alone."""
        cells, cell, counts = self._cells(rows, heads).unique(
            return_inverse=True, return_counts=True
        )
        known, order = self._cells(self._rows, self._steps).flatten().sort()
        totals = nn.functional.pad(self._rows.by_term().counts[order].cumsum(0), (1, 0))
        visits = (
            totals[torch.searchsorted(known, cells + 1)] - totals[torch.searchsorted(known, cells)]
        )
        leverages = 1 / (visits + self.tuning.ridge)
        self._log_determinant += float((counts * leverages).log1p().sum())
        # Only visits at the same step are surely of different episodes, which a replan can spare.
        meetings, together = pairs_of(steps, cell, len(cells)).unique(return_counts=True)
        episodes = torch.ones_like(counts).scatter_reduce(
            0, meetings % len(cells), together, "amax"
        )
        return float((episodes * (counts / episodes * leverages).log1p()).sum())

    def _cells(self, rows: Rows, steps: Tensor) -> Tensor:
        """A number for each row's step and pair, in the shape of the pairs."""
        return pairs_of(steps, rows.pairs, len(self._index) * self.spec.num_actions)

    def regressor(self, dataset: Dataset, step: int | None) -> Linear:
        self._catch_up(dataset, step is None)
        if not self._tables:
            keys, sizes = self._keys(), self._steps.bincount(minlength=1).tolist()
            by_step = zip(*(column.split(sizes) for column in self._rows), strict=True)
            self._tables = [self._table(Rows(*columns), keys) for columns in by_step]
        return self._tables[step or 0]

    def shared(self, dataset: Dataset) -> Linear | None:
        self._catch_up(dataset, False)
        if not counts_agree(self._rows, self._steps):
            return None
        return self._table(self._rows.merged()[0], self._keys())

    def _keys(self) -> Tensor:
        keys = torch.arange(len(self._index)) if self.featurizer is None else self._index.keys
        return keys.to(self._device)

    def _table(self, rows: Rows, keys: Tensor) -> ListedTable:
        rows, arrivals = rows.to(self._device), self._index.next_actions.to(self._device)
        table = BanditTable if self.horizon == 1 else ListedTable
        return table(rows, keys, self.spec.num_actions, self.tuning.ridge, arrivals)

    def log_determinant(self) -> float:
        return self._log_determinant

    def policy(self, heads: Sequence[nn.Module], stationary: bool, frozen: bool) -> ValuePolicy:
        if self.featurizer is not None:
            return super().policy(heads, stationary, frozen)
        encoder = Nearest(self._vectors[0], exact=not frozen).to(self._device)
        return ValuePolicy(self.spec, encoder, heads, stationary=stationary)
