"""One step's stored transitions, read as features."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from torchlmdp.data.candidates import Candidates
from torchlmdp.data.dataset import Dataset, Part, Transitions, joined, observations
from torchlmdp.features.base import Featurizer, finite, row_of
from torchlmdp.features.declared import passes_entries
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import Buffer, NextActions
from torchlmdp.matrices.columns import unit_columns
from torchlmdp.matrices.rows import Rows, one_term_each
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.selection.dynamics import Dynamics, find_dynamics

_CHEAP_SEARCH = 2**28  # Products of a feature and a next feature.


class StepData(Buffer):
    """Reads the n transitions at `step` through `featurizer`, onto its device, oldest first.

    The step's m states are those that a transition starts from or arrives at. `step` and `chunks`
    are as in `Dataset`. Pooled steps are featurized as the first.
    """

    def __init__(
        self,
        dataset: Dataset,
        featurizer: Featurizer,
        step: int | None,
        chunks: range | None = None,
    ) -> None:
        self.dataset, self.featurizer, self.step = dataset, featurizer, step or 0
        self._selection = step, chunks
        self._parts, self._device = dataset.parts(step, chunks), featurizer.device

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self._parts)

    @property
    def empty(self) -> bool:
        """Whether there is not even a state."""
        return not self._parts

    @cached_property
    def actions(self) -> Tensor:
        """[n]: each transition's action, or one of its terms. `rows` has them all."""
        return one_term_each(self._column(lambda part: part.rows.actions))

    @property
    def blocks(self) -> Tensor | None:
        """[n]: each transition's block of the features, or None if there is only one."""
        return None if self.featurizer.blocks == 1 else self.actions

    @cached_property
    def rows(self) -> Rows:  # type: ignore[override]
        step, chunks = self._selection
        return self.dataset.rows(step, self.featurizer.num_actions, chunks).to(self._device)

    @property
    def next_actions(self) -> NextActions:  # type: ignore[override]
        return NextActions(self.legal())

    @property
    def ended(self) -> Tensor:
        return self.rows.after < 0

    def legal(self, which: str = "states") -> Tensor | None:
        """[·, A]: the legal actions at the `states`, or `before` or `after` each transition."""
        if not self.dataset.masked:
            return None
        actions = self.featurizer.num_actions
        return self._column(lambda part: part.rows.frames.legal_at(part.frames(which), actions))

    def states(self, columns: Tensor | None = None, which: str = "states") -> Tensor:
        """[·, A or 1, c]: all or chosen features of every action, at the same places as `legal`."""
        featurizer, step = self.featurizer, self.step + (which == "after")
        if columns is None or not self._bits:
            return self.read(which, lambda seen, _: featurizer.rows(seen, step, columns))
        places = torch.arange(self._bits)[:, None] * featurizer.width + columns.cpu()
        chosen = self._column(lambda part: part.rows.frames.entries(part.frames(which), places))
        return chosen.to(featurizer._like.dtype)

    def regressor(self, states: Tensor) -> Ridge:
        """The fit of `heads.ridge.least_squares`, for the rows and these features of the states."""
        actions = self.featurizer.num_actions
        return Ridge(states, self.rows, actions, 1.0, self.next_actions, Standardizer.by_spread)

    def narrowed(self, *known: Tensor) -> tuple["StepData", Candidates]:
        """The same transitions, read through the candidates that they or `known` bring."""
        seen = (x for which in ("before", "after") for x in observations(self._parts, which))
        candidates, data = Candidates(self.featurizer, seen, *known), copy.copy(self)
        data.featurizer = candidates.featurizer
        return data, candidates

    def features(self) -> Tensor:
        """[n, width]: the features of the action that was taken."""
        featurizer = self.featurizer
        return self.read(
            "before", lambda seen, span: featurizer.taken(seen, self.actions[span], self.step)
        )

    def mean_features(self, which: str = "after") -> Tensor:
        """[n, width]: the features `after` or `before` each transition, averaged over actions."""
        step = self.step + (which == "after")
        return self.read(which, lambda seen, _: self.featurizer.averaged(seen, step))

    def compact_features(self) -> Tensor:
        """`features`, but stored bits stay bits. They take a quarter of the room of floats."""
        if not self._bits:
            return self.features()
        rows = self.actions.cpu() % self._bits
        return self._read_bits("before", lambda bits, span: row_of(bits, rows[span]))

    def _compact_arrivals(self) -> Tensor:
        """In proportion to `mean_features`. Stored bits are counted over the actions, in bytes."""
        if not 0 < self._bits < 256:
            return self.mean_features()
        counts = self._read_bits(
            "after", lambda bits, _: bits.view(torch.uint8).sum(1, dtype=torch.uint8)
        )
        return counts if self._bits > 1 else counts.view(torch.bool)

    @cached_property
    def _bits(self) -> int:
        """How many rows of features an observation is, if they are its packed bits. Otherwise 0."""
        featurizer = self.featurizer
        packed = passes_entries(featurizer) and all(x.rows.frames.packed for x in self._parts)
        return featurizer.num_actions // featurizer.blocks if packed else 0

    def _read_bits(self, which: str, read: Callable[[Tensor, slice], Tensor]) -> Tensor:
        shape = self._bits, self.featurizer.width
        chunks = observations(self._parts, which, torch.bool)
        whole = joined(len(self), chunks, lambda seen, span: read(seen.view(-1, *shape), span))
        return whole.to(self._device)

    @property
    def going(self) -> Tensor | slice:
        """The transitions whose episode went on."""
        return ~self.ended if self.ended.any() else slice(None)

    def dynamics(
        self, features: Tensor, seeds: Tensor | None, arrivals: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None, Dynamics]:
        """The `features`, mean next features and blocks of the rows `going`, and their dynamics.

        Ended episodes are left out. As zeros, they would make every column predictable.
        """
        going = self.going
        features, actions = features[going], self.actions[going]
        arrivals = (self._compact_arrivals() if arrivals is None else arrivals)[going]
        blocks = None if self.blocks is None else actions
        # All else waits on the first step, so there the search of all pairs is worth any cost.
        wide = not self.step or features.numel() * arrivals.shape[1] <= _CHEAP_SEARCH
        contrasts = self._contrasts(features, actions) if wide else None
        found = find_dynamics(features, arrivals, actions, blocks, seeds, contrasts)
        return features, arrivals, blocks, found

    def _contrasts(self, features: Tensor, actions: Tensor) -> Iterator[Tensor]:
        """The part of the features that the choice of action decides."""
        if self.blocks is None:
            yield features.float() - self.mean_features("before")[self.going]
            return
        for digit in range(int(actions.max()).bit_length()):  # Any two actions differ in one.
            coins = (actions >> digit & 1).float()
            yield unit_columns(features) * (coins - coins.mean())[:, None]

    @torch.no_grad()
    def read(self, which: str, featurize: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """`featurize(observations, their rows)` of every chunk of those observations, joined."""
        size = sum(len(part.frames(which)) for part in self._parts)
        chunks, device = observations(self._parts, which), self._device
        features = joined(size, chunks, lambda seen, span: featurize(seen.to(device), span))
        return finite(features, self.step + (which == "after"))

    def _column(self, read: Callable[[Part], Tensor]) -> Tensor:
        columns = [read(part) for part in self._parts]
        return (columns[0] if len(columns) == 1 else torch.cat(columns)).to(self._device)


def step_data(chunks: Sequence[Transitions], featurizer: Featurizer, step: int) -> StepData:
    """The transitions at `step` of episodes that are used once, and not stored."""
    return StepData(Dataset(chunks), featurizer, step)
