"""Which of a featurizer's columns a regression on logged rows should read."""

import math
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from torchlmdp.data.matching import row_fingerprints, rows_of
from torchlmdp.data.state_index import Numbering
from torchlmdp.features.base import Featurizer
from torchlmdp.features.items import ItemFeatures
from torchlmdp.features.observed import indicators_of
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.selection.stepwise import parts_of, select

FEWEST_ROWS = 30  # An action with fewer cannot show an effect alone, so such actions test as one.
_LARGEST_CODE = 64  # Indicators that join a dense fit, whose cost grows with their square.
MOST_UNSELECTED, ROWS_PER_WEIGHT = 256, 5

# Whether to select columns. "many" reads them all wherever the rows can afford that.
Selecting = bool | Literal["many"]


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
        self._log, self._featurizer, self._rows, self._step = log, featurizer, rows, step
        self._by_state = featurizer.blocks == featurizer.num_actions  # Actions share one row.
        self._states, self._start = log.before[rows].unique(return_inverse=True)
        self._actions = log.actions[rows].view(len(rows), -1)  # A column for each entry.
        self._strictness = math.log(len(rows) + 1) / 2  # As BIC.
        self._needed = self._one_hot()  # The columns, if they do not depend on the targets.
        if self._needed is None and not selecting:
            self._needed = torch.arange(featurizer.width)

    def columns(self, targets: Tensor, among: Tensor | None = None) -> Tensor:
        """The columns for `targets`, which has one for each row, from all rows or those `among`."""
        if self._needed is not None:
            return self._needed
        outcomes = parts_of(targets, self._log.rewards[self._rows])
        if outcomes[:, 1].any():  # Ends are often plainer than a sparse reward.
            outcomes = torch.cat([outcomes, self._log.terminated[self._rows, None]], 1)
        parts = self._taken, outcomes, self._actions
        features, outcomes, actions = parts if among is None else (rows_of(x, among) for x in parts)
        found = [self._confounders]
        for blocks in map(tested_actions, actions.T) if self._by_state else [None]:
            found.append(select(features, outcomes, blocks, strictness=self._strictness).columns)
        if (terms := self._log.spec.terms) is not None and terms.count > len(terms.values):
            # A column may bear only on how two entries act together.
            rows = self._rows if among is None else self._rows[among]
            pairs = terms.shares(self._log.transitions.positions[rows])[:, len(terms.values) :]
            together = torch.sub(*pairs.chunk(2, 1)) * (outcomes - outcomes.mean(0)).sum(1, True)
            found.append(select(features, together, strictness=self._strictness).columns)
        return self._with_codes(torch.cat(found).unique())

    @cached_property
    def _confounders(self) -> Tensor:
        features, count = self._taken, self._featurizer.num_actions
        if self._by_state:
            tested = map(tested_actions, self._actions.T)
            chosen = torch.cat([*map(torch.nn.functional.one_hot, tested)], 1).float()
        else:  # What tells the action that was taken from another one.
            generator = torch.Generator().manual_seed(0)
            shifts = torch.randint(1, max(count, 2), self._actions.shape, generator=generator)
            features = torch.cat([features, self._features_of((self._actions + shifts) % count)])
            if isinstance(self._featurizer, ItemFeatures):
                # Indicators of the popular items would take the credit that new items must share.
                features = features[:, : self._featurizer.products]
            chosen = (torch.arange(len(features)) < len(self._rows)).float()
        return select(features, chosen, strictness=self._strictness).columns

    def _one_hot(self) -> Tensor | None:
        """The columns that are lit, if the features are indicators of states."""
        if (encoder := indicators_of(self._featurizer)) is not None:
            lit = self._log.read(encoder, self._states, 1, lambda seen, _: encoder.index(seen))
            return lit[lit >= 0].unique()
        if not len(self._bits):
            return None
        features = self._state_features
        squares = _column_sums(features * features)
        varied = squares - _column_sums(features) ** 2 / len(features) > 1e-6 * squares
        varied[self._bits] = False
        return None if varied.any() or not len(code := self._code(self._bits[:0])) else code

    def _with_codes(self, columns: Tensor) -> Tensor:
        """A chosen indicator brings the rest of its one-hot code, so no value is the default."""
        bits, whole = columns[torch.isin(columns, self._bits)], [columns]
        while len(bits):
            apart = self._never_lit_with(bits[:1])[bits] | (bits == bits[0])
            code = self._code(bits[apart])
            if len(code) <= _LARGEST_CODE or torch.isin(columns, code).all():
                whole.append(code)
            bits = bits[~apart]
        return torch.cat(whole).unique()

    def _code(self, chosen: Tensor) -> Tensor:
        """`chosen` indicators and all that are never lit with them, if no state lights two."""
        others = self._bits[self._never_lit_with(chosen)[self._bits]]
        copies = row_fingerprints(self._state_features.index_select(1, others).t())
        code = torch.cat([chosen, others[Numbering().add(copies)[1]]]).sort().values
        return code if (self._lit(code) <= 1).all() else code[:0]

    def _never_lit_with(self, indicators: Tensor) -> Tensor:
        return self._state_features.t() @ self._lit(indicators) == 0

    def _lit(self, indicators: Tensor) -> Tensor:
        """How many of these columns each state lights."""
        features = self._state_features
        return features.index_select(1, indicators) @ torch.ones(len(indicators)).to(features.dtype)

    @cached_property
    def _bits(self) -> Tensor:
        """The columns of a state's features that hold both 0 and 1, and nothing else."""
        if not self._by_state:
            return self._rows[:0]
        features = self._state_features
        binary = _column_sums((features * features - features).abs()) == 0
        lit = _column_sums(features)
        return (binary & (lit > 0) & (lit < len(features))).nonzero()[:, 0]

    @cached_property
    def _state_features(self) -> Tensor:
        if self._log.stays_sparse(self._featurizer):
            return self._log.observations(self._states).float()
        return self._log.features(self._featurizer, self._states, self._step)[:, 0]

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

        return self._log.read(featurizer, states, featurizer.width, featurize)


def tested_actions(actions: Tensor) -> Tensor:
    """The actions numbered from 0, with one number for the rare ones if those are many."""
    rare = actions.bincount()[actions] < FEWEST_ROWS
    pooled = rare & (len(actions[rare].unique()) > FEWEST_ROWS)
    return actions.masked_fill(pooled, -1).unique(return_inverse=True)[1]


def _column_sums(values: Tensor) -> Tensor:
    return values.sum(0).to_dense()
