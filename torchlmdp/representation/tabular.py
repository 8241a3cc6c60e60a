"""States that recur: the regression is a table of counts."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.state_index import StateIndex
from torchlmdp.data.time_limit import short_limit
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, finite
from torchlmdp.features.observed import OneHot
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.linear import Corrected, Ridge
from torchlmdp.heads.regression import Linear, NextActions, Table
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.planning.schedule import Settings
from torchlmdp.planning.stationarity import counts_agree
from torchlmdp.representation.base import Replan, Representation, Traits, Update

_LINEAR_RIDGE = 0.1  # In visits to distinct states and actions.


class Tabular(Representation):
    """A table of the states that were visited. Equal transitions are merged into one row.

    With a `OneHot` encoder, a state is its index. With a featurizer, each distinct vector of
    features is a state, and the table corrects a function that is linear in the first `linear` of
    them, which is all that an unseen state has. There is a table for each step up to the `horizon`,
    or once it finds that a short clock ends the episodes of a task that declares none.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, float],
        featurizer: OneHot | Crossed,
        horizon: int | None,
        linear: int = 0,
    ) -> None:
        self.spec, self.featurizer, self._linear = spec, featurizer, linear
        self._finds_limit = spec.open_ended and "discount" not in settings
        # Values are exact, so the discount only has to be felt within the horizon.
        discount = max(Settings.discount, 0 if spec.open_ended else 1 - 0.5 / spec.horizon)
        defaults = Settings(ridge=1e-4, discount=discount)
        self.traits = Traits(defaults, horizon=horizon, exact=True, sharing="alternate").given(
            settings
        )
        self._forget()

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        horizon = short_limit(self.spec, dataset) if self._finds_limit else self.traits.horizon
        if changed := horizon != self.traits.horizon:
            self.traits = replace(self.traits, horizon=horizon)
            self._forget()
        return Update(changed)

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        self._count(dataset)
        horizon = self.traits.horizon
        if horizon and share and counts_agree(self._rows, self._steps):
            return self._tables([self._rows.merged()[0]]) * horizon
        ends = self._steps.bincount().cumsum(0).tolist()
        return self._tables([self._rows.take(slice(*span)) for span in pairwise([0, *ends])])

    def planning_bytes(self, transitions: float) -> float:
        states = self.featurizer.width if isinstance(self.featurizer, OneHot) else len(self._index)
        return super().planning_bytes(min(states, transitions)) * (self.traits.horizon or 1)

    def state(self) -> dict[str, Any]:
        return {"horizon": self.traits.horizon}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.traits = replace(self.traits, horizon=state["horizon"])
        self._forget()

    def _forget(self) -> None:
        self._index = StateIndex(self.spec.num_actions, self.spec.terms)
        self._features: list[Tensor] = []  # Of each state, for the linear function.
        self._steps = nothing = torch.zeros(0, dtype=torch.long)
        pairs = self.spec.best_actions(torch.zeros(0, self.spec.num_actions))
        self._rows, self._counted = Rows.single(pairs, nothing, nothing.double()), 0

    def _count(self, dataset: Dataset) -> None:
        horizon = self.traits.horizon
        for chunk in dataset.chunks[self._counted :]:
            rows = self._index.rows(
                chunk, torch.cat([*map(self._numbered, chunk.frames.batches())])
            )
            if horizon:  # Nothing is earned after an episode that is cut before the horizon.
                cut = (chunk.truncated & (chunk.steps < horizon - 1)) | (horizon == 1)
                rows = rows._replace(after=rows.after.masked_fill(cut, -1))
            steps = torch.cat([self._steps, chunk.steps * bool(horizon)])
            self._rows, firsts = Rows.joined(self._rows, rows).merged(steps)
            self._steps = steps[firsts]
        self._counted = len(dataset.chunks)

    @torch.no_grad()
    def _numbered(self, observations: Tensor) -> Tensor:
        observations = observations.to(self.featurizer.device)
        if isinstance(self.featurizer, OneHot):
            return self._index.add(self.featurizer.index(observations).cpu())[0]
        rows = finite(self.featurizer.rows(observations, 0))
        states, fresh = self._index.add(fingerprints(rows[:, 0]).cpu())
        self._features = [torch.cat([*self._features, rows[fresh, :, : self._linear]])]
        return states

    def _tables(self, by_step: list[Rows]) -> list[Linear]:
        device, actions = self.featurizer.device, self.spec.num_actions
        keys, arrivals = self._index.keys.to(device), self._index.next_actions.to(device)
        shape, ridge = (len(keys), actions), self.traits.settings.ridge
        tables: Any = [Table(rows.to(device), shape, ridge, arrivals, keys) for rows in by_step]
        if not self._features:
            return tables

        def general(rows: Rows) -> Ridge:
            states = self._features[0]
            return Ridge(states, rows, actions, _LINEAR_RIDGE, NextActions(), Standardizer.by_bulk)

        return [Corrected(table, general) for table in tables]
