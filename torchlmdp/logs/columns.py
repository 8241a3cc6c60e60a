"""Which of a featurizer's columns a regression on logged rows should read."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from torchlmdp.data.dataset import joined
from torchlmdp.data.matching import row_fingerprints, rows_of
from torchlmdp.data.state_index import Numbering
from torchlmdp.features.base import Featurizer, finite
from torchlmdp.features.declared import passes_entries
from torchlmdp.features.items import ItemFeatures
from torchlmdp.features.observed import indicators_of
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.memory import require_memory
from torchlmdp.planning.selected import parts_of
from torchlmdp.selection.stepwise import select

_CHUNK_ENTRIES = 2**22
_WORKING_TABLES = 7  # Of float64, at the peak of a fit: values, leverages and probabilities.
FEWEST_ROWS = 30  # An action with fewer cannot show an effect alone, so such actions test as one.
_LARGEST_CODE = 64  # Indicators that join a dense fit, whose cost grows with their square.
MOST_UNSELECTED, ROWS_PER_WEIGHT = 256, 5

# Whether to select columns. "many" reads them all wherever the rows can afford that.
Selecting = bool | Literal["many"]


def read(
    log: EpisodeLog,
    featurizer: Featurizer,
    states: Tensor,
    entries: int,
    featurize: Callable[[Tensor, slice], Tensor],
) -> Tensor:
    """`featurize(observations, their places)` of `states`, which gives so many `entries` each."""
    require_memory(
        12 * len(states) * entries,
        f"featurizer, with {entries:,} features for each of {len(states):,} observations,",
        "Use fewer of either.",
    )

    def featurized(chunk: Tensor, places: slice) -> Tensor:
        return featurize(log.observations(chunk).to_dense().to(featurizer.device), places).cpu()

    widest = max(entries, featurizer.width, log.spec.observation.size)
    return finite(joined(len(states), states.split(max(1, _CHUNK_ENTRIES // widest)), featurized))


def require_tables(rows: int, actions: int, kept: int = 0) -> None:
    """Refuse to work on tables [rows, actions] that cannot fit, beside so many that are `kept`."""
    require_memory(
        8 * (_WORKING_TABLES + kept) * rows * actions,
        f"A log with {actions:,} actions at each of {rows:,} observations",
        "Use fewer rows, coarser observations, or fewer actions.",
    )


def stays_sparse(log: EpisodeLog, featurizer: Featurizer) -> bool:
    """Whether sparse observations serve as the features, so that nothing fills in their zeros."""
    return log.transitions.frames.data.is_sparse and passes_entries(featurizer)


class ColumnSearch:
    """Chooses columns from the log's `rows` (indices), whose features are read as at `step`.

    It keeps those that predict the reward, the next value or the end, and those on which the log's
    actions were chosen. No test of outcomes can clear the latter: an estimate would credit their
    effect to the action, and a penalty would not see what was never tried.
    """

    def __init__(
        self, log: EpisodeLog, featurizer: Featurizer, rows: Tensor, step: int, selecting: Selecting
    ) -> None:
        if selecting == "many":
            affordable = featurizer.dim * ROWS_PER_WEIGHT <= len(rows)
            selecting = featurizer.width > MOST_UNSELECTED or not affordable
        self._selects = selecting
        self._log, self._featurizer, self._rows, self._step = log, featurizer, rows, step
        self._by_state = featurizer.blocks == featurizer.num_actions  # Actions share one row.
        self._states, self._start = log.before[rows].unique(return_inverse=True)
        self._actions = log.actions[rows].view(len(rows), -1)  # A column for each entry.
        self._strictness = math.log(len(rows) + 1) / 2  # As BIC.

    @cached_property
    def _one_hot(self) -> Tensor | None:
        """The columns that are lit, if the features are indicators of states. All are needed."""
        if (encoder := indicators_of(self._featurizer)) is not None:
            lit = read(self._log, self._featurizer, self._states, 1, lambda x, _: encoder.index(x))
            return lit[lit >= 0].unique()
        if not self._by_state or not len(self._bits):
            return None
        features = self._state_features
        squares = _column_sums(features * features)
        varied = squares - _column_sums(features) ** 2 / len(features) > 1e-6 * squares
        varied[self._bits] = False
        return None if varied.any() or not len(code := self._code(self._bits[:0])) else code

    def columns(self, targets: Tensor, among: Tensor | None = None) -> Tensor:
        """The columns for `targets`, which has one for each row, from all rows or those `among`."""
        if self._one_hot is not None:
            return self._one_hot.sort().values
        if not self._selects:
            return torch.arange(self._featurizer.width)
        log, places = self._log, torch.arange(len(targets))
        places = places if among is None else places[among]
        outcomes = parts_of(targets, log.rewards[self._rows])
        if outcomes[:, 1].any():  # Ends are often plainer than a sparse reward.
            outcomes = torch.cat([outcomes, log.terminated[self._rows, None]], 1)
        features = self._taken if among is None else rows_of(self._taken, places)
        found = [self._confounders]
        for actions in self._actions[places].unbind(1) if self._by_state else [None]:
            blocks = None if actions is None else tested_actions(actions)
            found += [
                select(features, outcomes[places], blocks, strictness=self._strictness).columns
            ]
        return self._with_codes(torch.cat(found).unique())

    @cached_property
    def _confounders(self) -> Tensor:
        features, count = self._taken, self._featurizer.num_actions
        if self._by_state:
            tested = (tested_actions(each) for each in self._actions.unbind(1))
            numbers = [each.unique(return_inverse=True)[1] for each in tested]
            require_tables(len(self._rows), sum(int(each.max()) + 1 for each in numbers))
            chosen = torch.cat([*map(torch.nn.functional.one_hot, numbers)], 1).float()
        else:  # What tells the action that was taken from another one.
            generator = torch.Generator().manual_seed(0)
            shifts = torch.randint(1, max(count, 2), self._actions.shape, generator=generator)
            features = torch.cat([features, self._features_of((self._actions + shifts) % count)])
            if isinstance(self._featurizer, ItemFeatures):
                # Indicators of the popular items would take the credit that new items must share.
                features = features[:, : self._featurizer.products]
            chosen = (torch.arange(len(features)) < len(self._rows)).float()
        return select(features, chosen, strictness=self._strictness).columns

    def _with_codes(self, columns: Tensor) -> Tensor:
        """A chosen indicator brings the rest of its one-hot code, so no value is the default."""
        if not self._by_state:
            return columns
        bits, whole = columns[torch.isin(columns, self._bits)], [columns]
        while len(bits):
            features = self._state_features.index_select(1, bits)
            apart = features.t() @ _lit(features.index_select(1, bits.new_zeros(1))) == 0
            apart[0] = True
            code = self._code(bits[apart])
            if len(code) <= _LARGEST_CODE or torch.isin(columns, code).all():
                whole.append(code)
            bits = bits[~apart]
        return torch.cat(whole).unique()

    def _code(self, chosen: Tensor) -> Tensor:
        """`chosen` indicators and all that are never lit with them, if no state lights two."""
        features = self._state_features
        apart = features.t() @ _lit(features.index_select(1, chosen)) == 0
        others = self._bits[apart[self._bits]]
        copies = row_fingerprints(features.index_select(1, others).t())
        code = torch.cat([chosen, others[Numbering().add(copies)[1]]])
        return code if (_lit(features.index_select(1, code)) <= 1).all() else code[:0]

    @cached_property
    def _bits(self) -> Tensor:
        """The columns that hold both 0 and 1, and nothing else."""
        features = self._state_features
        binary = _column_sums((features * features - features).abs()) == 0
        lit = _column_sums(features)
        return (binary & (lit > 0) & (lit < len(features))).nonzero()[:, 0]

    @cached_property
    def _state_features(self) -> Tensor:
        log, featurizer = self._log, self._featurizer
        if stays_sparse(log, featurizer):
            return log.observations(self._states).float()
        step, width = self._step, featurizer.width
        rows = read(log, featurizer, self._states, width, lambda x, _: featurizer.rows(x, step))
        return rows[:, 0]

    @cached_property
    def _taken(self) -> Tensor:
        """The features of each row's state and action."""
        if self._by_state:
            return rows_of(self._state_features, self._start)
        return self._features_of(self._actions)

    def _features_of(self, actions: Tensor) -> Tensor:
        featurizer, states = self._featurizer, self._states[self._start]

        def featurize(seen: Tensor, places: slice) -> Tensor:
            entries = actions[places].to(seen.device).unbind(1)
            return torch.stack([featurizer.taken(seen, x, self._step) for x in entries]).mean(0)

        return read(self._log, featurizer, states, featurizer.width, featurize)


def tested_actions(actions: Tensor) -> Tensor:
    """The actions, with −1 for the rare ones if that makes a group worth testing."""
    rare = actions.bincount()[actions] < FEWEST_ROWS
    return actions.masked_fill(rare, -1) if len(actions[rare].unique()) > FEWEST_ROWS else actions


def _column_sums(values: Tensor) -> Tensor:
    return values.sum(0).to_dense()


def _lit(indicators: Tensor) -> Tensor:
    """[m, c], dense or sparse → how many each row lights."""
    return indicators @ indicators.new_ones(indicators.shape[1], layout=torch.strided)
