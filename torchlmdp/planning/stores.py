"""Stored transitions as regressors: counted for indicators, and cached for any other features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.steps import Rows, StepData
from torchlmdp.errors import require
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.scaled import KernelEncoder
from torchlmdp.heads.values import Standardizer
from torchlmdp.planning.alike import counts_agree, shared_ridge
from torchlmdp.planning.regressors import Linear, ListedTable, NextActions
from torchlmdp.planning.ridge import Ridge

_OUTCOMES = 2**31  # More than the next states that a table can hold.
# A single dense head keeps about this many transitions, and as many again each time that the
# data grows by a factor of e.
_KEPT_ROWS = 8192


class Store(ABC):
    """Turns the whole episodes of `dataset` into a regressor for each step, or one for all."""

    def __init__(self, dataset: Dataset, ridge: float) -> None:
        self._dataset, self._ridge = dataset, ridge

    @abstractmethod
    def add(self, pieces: range) -> float:
        """Take in these pieces of the experience, which are the next ones.

        Returns their rows' information if each had come alone.
        """

    @abstractmethod
    def regressors(self) -> Sequence[Linear]:
        """One for each step that has been reached, or the one that serves all steps."""

    def shared(self) -> Linear | None:
        """One regressor with the transitions of every step, if the steps appear to be alike."""
        return None

    @abstractmethod
    def log_determinant(self) -> float:
        """log det(Λ / ridge), summed over the regressors."""


class TableStore(Store):
    """Counts of distinct transitions, so that planning costs no more as episodes pile up.

    `encoder` has a `width`, and an `index` of each observation. `steps` is the horizon, or 0 for a
    single table that looks past time limits.
    """

    def __init__(
        self, dataset: Dataset, ridge: float, encoder: Any, actions: int, steps: int
    ) -> None:
        super().__init__(dataset, ridge)
        self._encoder, self._steps = encoder, steps
        self._actions, self._pairs = actions, encoder.width * actions
        most = (2**63 // _OUTCOMES - 1) // max(steps, 1)
        require(
            self._pairs <= most,
            f"featurizer has {self._pairs:,} pairs of a state and an action, and this table can "
            f"number {most:,}. Declare fewer states, or use +exp=auto.",
        )
        like = torch.zeros(0, dtype=torch.float64, device=encoder.device)
        # A key is (step, pair, outcome + 1). Its moments are Σ1, Σr and Σr², for r less the
        # first reward, so that a large offset does not round the variance away.
        self._keys, self._moments, self._origin = like.long(), like.new_zeros(0, 3), 0.0
        self._states, self._log_determinant, self._options = like.long(), 0.0, NextActions()
        self._arrivals: dict[tuple[int, ...], int] = {}  # With masks, an outcome is one of these.

    def add(self, pieces: range) -> float:
        return sum(self._add(self._dataset.pieces[index]) for index in pieces)

    def _add(self, piece: Transitions) -> float:
        device = self._encoder.device
        states = torch.cat([self._encoder.index(seen.to(device)) for seen in piece.frames.chunks()])
        self._states = torch.cat([self._states, states]).unique()
        cells = states[piece.before] * self._actions + piece.actions.to(device)
        if self._steps:
            cells += piece.steps.to(device) * self._pairs
        if piece.frames.legal is not None:
            states = self._numbered(states, piece.frames.legal.to(device))
        stops = piece.terminated | (piece.truncated & (piece.steps < self._steps - 1))
        outcomes = torch.where(stops.to(device), 0, states[piece.after] + 1)
        self._origin = self._origin if len(self._keys) else float(piece.rewards[0])
        rewards = piece.rewards.double().to(device) - self._origin
        self._keys, self._moments = _merged(
            torch.cat([self._keys, cells * _OUTCOMES + outcomes]),
            torch.cat([self._moments, rewards[:, None] ** torch.arange(3, device=device)]),
        )
        cells, cell, counts = cells.unique(return_inverse=True, return_counts=True)
        leverages = 1 / (self._visits(cells) - counts + self._ridge)
        self._log_determinant += float((counts * leverages).log1p().sum())
        # Only visits at the same step are surely of different episodes, which a replan can spare.
        visits, together = (piece.steps.to(device) * len(cells) + cell).unique(return_counts=True)
        episodes = torch.ones_like(counts).scatter_reduce(0, visits % len(cells), together, "amax")
        return float((episodes * (counts / episodes * leverages).log1p()).sum())

    def _visits(self, cells: Tensor) -> Tensor:
        """How many stored transitions each (step, pair) has."""
        totals = torch.nn.functional.pad(self._moments[:, 0].cumsum(0), (1, 0))
        first, end = (torch.searchsorted(self._keys, x * _OUTCOMES) for x in (cells, cells + 1))
        return totals[end] - totals[first]

    def _numbered(self, states: Tensor, legal: Tensor) -> Tensor:
        """A number for each state with its mask, since one state may come with several."""
        distinct, index = torch.cat([states[:, None], legal], 1).unique(dim=0, return_inverse=True)
        known = self._arrivals
        numbers = [known.setdefault(tuple(row), len(known)) for row in distinct.tolist()]
        table = states.new_tensor(list(known))
        self._options = NextActions(table[:, 1:].bool(), self._places(table[:, 0].contiguous()))
        return states.new_tensor(numbers)[index]

    def regressors(self) -> list[Linear]:
        steps = self._keys // (self._pairs * _OUTCOMES)
        edges = [0, *steps.bincount().cumsum(0).tolist()]
        rows = self._rows(self._keys, self._moments, self._origin)
        return [self._table(rows.take(slice(low, high))) for low, high in pairwise(edges)]

    def shared(self) -> Linear | None:
        if not counts_agree(self._rows(self._keys, self._moments, 0), self._keys // _OUTCOMES):
            return None
        merged = _merged(self._keys % (self._pairs * _OUTCOMES), self._moments)
        return self._table(self._rows(*merged, self._origin))

    def log_determinant(self) -> float:
        return self._log_determinant

    def _table(self, rows: Rows) -> ListedTable:
        return ListedTable(rows, self._states, self._actions, self._ridge, self._options)

    def _places(self, states: Tensor) -> Tensor:
        """Among the states that were seen. Tables hold no others, however many there may be."""
        return torch.searchsorted(self._states, states)

    def _rows(self, keys: Tensor, moments: Tensor, origin: float) -> Rows:
        counts, sums, squares = moments.mT.contiguous()
        means = sums / counts
        scatter = (squares / counts - means.square()).clamp(min=0)
        pairs, after = keys // _OUTCOMES % self._pairs, keys % _OUTCOMES - 1
        pairs = self._places(pairs // self._actions) * self._actions + pairs % self._actions
        if not self._arrivals:
            after = torch.where(after < 0, after, self._places(after))
        return Rows(pairs, after, counts, means + origin, scatter)


class FeatureStore(Store):
    """A ridge regressor for each step, on `columns[step]` if given. A state is featurized once."""

    def __init__(
        self,
        dataset: Dataset,
        ridge: float,
        featurizer: Featurizer,
        standardize: bool = True,
        columns: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__(dataset, ridge)
        self._featurizer, self._columns = featurizer, columns
        kernel = isinstance(featurizer, Crossed) and isinstance(featurizer.encoder, KernelEncoder)
        # A few chosen columns need an intercept, which standardising adds.
        scaled = columns is not None or (standardize and not kernel)
        self._scaling = Standardizer.by_range if scaled else None
        self._regressors: list[Ridge] = []

    def add(self, pieces: range) -> float:
        alone = 0.0
        for step in range(self._dataset.depth):
            data = StepData(self._dataset, self._featurizer, step, pieces)
            if not data.empty:
                columns = None if self._columns is None else self._columns[step]
                if step == len(self._regressors):
                    self._regressors.append(self._empty(columns))
                alone += self._regressors[step].add(data.states(columns), data.legal(), data.rows)
        return alone

    def regressors(self) -> list[Ridge]:
        return self._regressors

    def shared(self) -> Linear | None:
        return None if self._columns else shared_ridge(self._regressors, self._empty(None))

    def log_determinant(self) -> float:
        return sum(float(each.q.bonus.log_determinant()) for each in self._regressors)

    def _empty(self, columns: Tensor | None) -> Ridge:
        actions, blocks = self._featurizer.num_actions, self._featurizer.blocks
        return Ridge(actions, blocks, self._ridge, self._scaling, columns)


class PooledStore(FeatureStore):
    """One ridge regressor for all steps, which looks past time limits.

    Transitions are kept in proportion to their leverage. That bounds the cost of planning, and
    stops the states that a good policy dwells in from crowding out those that it must avoid.
    """

    def __init__(
        self,
        dataset: Dataset,
        ridge: float,
        featurizer: Featurizer,
        columns: Tensor | None = None,
    ) -> None:
        chosen = None if columns is None else [columns]
        super().__init__(Dataset(pooled=True), ridge, featurizer, columns=chosen)
        self._source = dataset

    def add(self, pieces: range) -> float:
        alone = 0.0
        for index in pieces:
            piece = self._source.pieces[index]
            self._dataset.extend([piece[self._informative(piece)] if index else piece])
            alone += super().add(range(index, index + 1))
        return alone

    def _informative(self, piece: Transitions) -> Tensor:
        (regressor,) = self._regressors
        data = StepData(Dataset([piece], pooled=True), self._featurizer, 0)
        leverages = regressor.leverages_of(data.states(regressor.columns, "before")).cpu()
        own = leverages[torch.arange(len(piece)), piece.actions]
        features = regressor.q.weights.numel()
        shares = (own * max(_KEPT_ROWS / features, 8)).clamp(max=1)
        # A row is kept each time that the running total passes a whole number; the first always.
        marks = (shares.cumsum(0) - shares[0]).floor()
        return marks.diff(prepend=marks.new_full((1,), -1)) > 0


def _merged(keys: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    distinct, index = keys.unique(return_inverse=True)
    return distinct, moments.new_zeros(len(distinct), 3).index_add_(0, index, moments)
