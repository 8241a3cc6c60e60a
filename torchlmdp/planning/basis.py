"""The basis that a sparse learner puts on its kept inputs, and its experience as those show it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from torchlmdp.data.dataset import Dataset, Frames, Transitions
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer, as_featurizer
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.observed import PerAction
from torchlmdp.features.selected import Distinct, Selected, fingerprints, real_space
from torchlmdp.planning.stores import PooledStore, Store, TableStore
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.selection.sequential import SHORT_HORIZON, STEP, Episodes
from torchlmdp.serialization import describe, rebuild

_CHUNK_ENTRIES = 2**20
_MOST_SMOOTH = 10  # Inputs. Beyond this, one width of Fourier features is spread thin.
# With the default, one input would get features four times as fine as two do, which costs episodes.
_LONE_BANDWIDTH = 0.36


class Basis:
    """A table where the kept inputs' values recur, and otherwise Fourier features of them.

    Columns that differ by action are features already, and are used as they are. Planning reads a
    copy of `dataset` with the kept inputs alone, so its cost does not depend on the others.
    """

    _features: Distinct | Fourier | PerAction
    _narrow: Dataset

    def __init__(self, spec: EnvSpec, inputs: Featurizer, dataset: Dataset, seed: int) -> None:
        self._spec, self._inputs, self._source, self._seed = spec, inputs, dataset, seed
        self._by_action = not isinstance(inputs, Crossed)
        self._use([], Distinct(torch.zeros(1, dtype=torch.long)))

    @property
    def table(self) -> Distinct | None:
        return self._features if isinstance(self._features, Distinct) else None

    def suits_table(self, kept: Sequence[int], episodes: Episodes) -> bool:
        return not self._by_action and values_recur(kept, episodes)

    def steps_differ(self, kept: list[int], episodes: Episodes) -> bool:
        """Whether a table of the `kept` inputs has other outcomes at other steps."""
        horizon = self._spec.horizon
        if not kept or not 1 < horizon <= SHORT_HORIZON or not self.suits_table(kept, episodes):
            return False
        trial = Basis(self._spec, self._inputs, self._source, self._seed)
        trial.choose(kept, episodes)
        store = trial.store(1.0, horizon)
        store.add(range(len(self._source.pieces)))
        return store.shared() is None

    def choose(self, kept: list[int], episodes: Episodes) -> bool:
        """Suit the basis to the `kept` inputs, as `episodes` show them. Says if it has changed."""
        kept = [column for column in kept if column != STEP or not self._by_action]
        tabular = not kept or self.suits_table(kept, episodes)
        if kept == self._kept and tabular == (self.table is not None):
            return False
        if tabular:
            self._use(kept, Distinct(torch.zeros(1, dtype=torch.long)))
        elif self._by_action:
            self._use(kept, PerAction(real_space(self._spec.num_actions, len(kept))))
        else:
            lone: dict[str, Any] = {"bandwidth": _LONE_BANDWIDTH} if len(kept) == 1 else {}
            self._use(kept, Fourier(real_space(len(kept)), seed=self._seed, **lone))
        self.follow()
        return True

    def follow(self) -> bool:
        """Take in new experience. Says if that has changed the features."""
        self._catch_up()
        seen = torch.cat([piece.frames.data for piece in self._narrow.pieces])
        features, seen = self._features, seen.to(self._inputs.device)
        if not isinstance(features, Distinct):
            return isinstance(features, Fourier) and features.rescale(seen)
        self._features = Distinct(seen.unique()).to(seen.device)
        return not torch.equal(self._features.seen, features.seen)

    def store(self, ridge: float, steps: int = 0) -> Store:
        """An empty store of the narrowed experience. A table may have one for each of `steps`."""
        self._catch_up()
        actions = self._spec.num_actions
        if self.table is not None:
            table = self.table
            places = SimpleNamespace(width=table.width, device=table.device, index=table.place)
            return TableStore(self._narrow, ridge, places, actions, steps)
        return PooledStore(self._narrow, ridge, as_featurizer(self._features, actions))

    def policy(self, heads: Sequence[nn.Module], frozen: bool) -> ValuePolicy:
        """Greedy on a head of this basis, given whole observations."""
        featurizer: Any = self._inputs
        if self._by_action and not self._kept:
            heads = []
        if not self._by_action and not isinstance(self._features, PerAction):
            featurizer = Selected(featurizer.encoder, self._columns, self._features, self._clock)
            featurizer.to(self._inputs.device)
            if self.table is None:
                featurizer = Crossed(featurizer, self._spec.num_actions).to(featurizer.device)
        if frozen:
            featurizer = copy.deepcopy(featurizer).requires_grad_(False).eval()
        columns = [torch.tensor(self._columns)] if self._by_action else None
        heads = list(heads) * (self._spec.horizon if self._clock else 1)
        return ValuePolicy(self._spec, featurizer, heads, columns, stationary=not self._clock)

    def describe(self) -> str:
        kept = f"It kept {len(self._columns):,} of {self._inputs.width:,} inputs"
        kept += " and the step" * self._clock
        if not self._kept:
            return f"{kept}, so its policy reads none."
        if self.table is not None:
            count = len(self.table.seen)
            return f"{kept}. Their values recur, so it has a table of the {count:,} seen."
        if self._by_action:
            return f"{kept}. They differ by action, so values are linear in them."
        return f"{kept}. Their values seldom recur, so it has Fourier features of them."

    def warnings(self) -> list[str]:
        if not isinstance(self._features, Fourier) or len(self._kept) <= _MOST_SMOOTH:
            return []
        return [
            f"{len(self._kept)} inputs matter, which is too many for a fixed basis to be accurate. "
            "Give fewer, or use a learned featurizer or a deep agent."
        ]

    def state(self) -> list[Any]:
        return [self._kept, describe(self._features)]

    def restore(self, state: list[Any]) -> None:
        self._use(state[0], rebuild(state[1]))

    def _use(self, kept: list[int], features: Any) -> None:
        self._kept, self._features = kept, features.to(self._inputs.device)
        self._columns, self._clock = [each for each in kept if each != STEP], STEP in kept
        self._narrow = Dataset()

    def _catch_up(self) -> None:
        fresh = self._source.pieces[len(self._narrow.pieces) :]
        self._narrow.extend([self._narrowed(piece) for piece in fresh])

    @torch.no_grad()
    def _narrowed(self, piece: Transitions) -> Transitions:
        """For a table, a frame is only the kept inputs' fingerprint."""
        frames, device = piece.frames, self._inputs.device
        columns = torch.tensor(self._columns, dtype=torch.long, device=device)
        steps = torch.zeros(len(frames.data)).index_put_((piece.after,), piece.steps + 1.0)
        parts = []
        for seen, own in zip(frames.chunks(), steps.split(frames.chunk), strict=True):
            rows = self._inputs.rows(seen.to(device), 0, columns).cpu()
            if self._clock:
                rows = torch.cat([rows, own[:, None, None].to(rows)], 2)
            rows = rows if isinstance(self._features, PerAction) else rows[:, 0]
            parts.append(rows if self.table is None else fingerprints(rows))
        values = torch.cat(parts)
        if self._clock:  # With the step in view, nothing lies beyond the horizon.
            last = piece.steps == self._spec.horizon - 1
            piece = replace(piece, terminated=piece.terminated | last)
        frames = Frames(values, list(values.shape[1:]), values.dtype, False, piece.frames.legal)
        return replace(piece, frames=frames)


def values_recur(kept: Sequence[int], episodes: Episodes) -> bool:
    """Whether most values that an episode gives the `kept` inputs turn up in another too."""
    columns = torch.tensor([column for column in kept if column != STEP]).long()
    parts = episodes.inputs.split(max(1, _CHUNK_ENTRIES // episodes.inputs.shape[1]))
    hashes = torch.cat([fingerprints(part[:, columns]) for part in parts])
    states = (hashes + episodes.steps * (STEP in kept)).unique(return_inverse=True)[1]
    visits = (states * len(states) + (episodes.steps == 0).cumsum(0) - 1).unique()
    return bool(((visits // len(states)).bincount() == 1).sum() < len(visits) / 2)
