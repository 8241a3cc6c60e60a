"""A featurizer's features under a ridge regression."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.heads.linear import Ridge, Scaling
from torchlmdp.heads.regression import Linear, NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.memory import CHUNK_ENTRIES, require_memory
from torchlmdp.planning.exploration import Optimism
from torchlmdp.planning.growth import grow_for_values
from torchlmdp.planning.schedule import Settings
from torchlmdp.planning.stationarity import fits_agree
from torchlmdp.representation.base import Replan, Representation, Traits, Update
from torchlmdp.training.encoders import train_encoders, training_figures

_CALIBRATION_EPISODES = 20  # Of uniform play, which give a featurizer its scale.
# One head keeps about this many transitions, and as many again each time that the data grows by a
# factor of e.
_KEPT_ROWS = 8192
_MOST_SHARED = 100_000  # Transitions. With more, each step has enough of its own.


def fixed_traits(horizon: int | None) -> Traits:
    """Of a head for each step up to the `horizon`, or with None of one for all.

    One head's residuals are mostly bias, which does not average out along an episode. Iterating
    also amplifies the values that a fit invents away from the data, so greedy plans shun those.
    """
    if horizon is not None:
        return Traits(horizon=horizon, exact=True, warm_up=0.1)
    return Traits(Settings(beta=0.3, ridge=0.01), Optimism(deviations=1.0), pessimism=8)


class FixedFeatures(Representation):
    """The features of `featurizer`, computed once for each state and brought to one `scaling`.

    Its parts follow the data, if they are of a kind that does: scaled encoders take their ranges
    from it, and learned encoders and grown conjunctions are fitted again as the episodes double.
    """

    _stored: ClassVar[tuple[str, ...]] = ("_built_from", "_trained_on", "_kept")

    def __init__(
        self,
        spec: EnvSpec,
        traits: Traits,
        featurizer: Featurizer,
        generator: torch.Generator,
        scaling: Scaling | None = Standardizer.by_range,
    ) -> None:
        self.spec, self.traits, self.featurizer = spec, traits, featurizer
        self._generator, self._scaling, self._trained_on = generator, scaling, 0
        self._kept: list[Tensor] = []  # For one head: which of each chunk's transitions it reads.
        self._thinned = Dataset()
        self._forget(0)

    def require_room(self) -> None:
        """Refuse features whose Gram matrices and factors would not fit."""
        featurizer = self.featurizer
        require_memory(
            self._head_bytes(featurizer.width),
            f"featurizer has {featurizer.dim:,} features, so LSVI",
            "Use fewer features, or +exp=auto or algo=poem, which select a few.",
            featurizer.device,
        )

    def planning_bytes(self, transitions: float) -> float:
        """Each state's features are held as they are, scaled, and once more while they grow."""
        featurizer, width = self.featurizer, self._width
        states = transitions if self.traits.horizon else min(transitions, _KEPT_ROWS)
        features = 3 * 4 * states * featurizer.num_actions // featurizer.blocks * width
        return super().planning_bytes(states) + features + self._head_bytes(width)

    def _head_bytes(self, width: int) -> float:
        return 3 * 8 * (self.traits.horizon or 2) * self.featurizer.blocks * width**2

    @property
    def _width(self) -> int:
        return self.featurizer.width

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self.featurizer.calibrated and not self._untrained

    @property
    def _untrained(self) -> bool:
        parts: list[Any] = [*learned_parts(self.featurizer), *grown_parts(self.featurizer)]
        return not (self._trained_on or all(part.trained for part in parts))

    def waits(self, dataset: Dataset) -> bool:
        """A bonus on untrained features soon stops exploring, so those take all of the warm-up."""
        return self._untrained or dataset.episodes < _CALIBRATION_EPISODES

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        featurizer, update = self.featurizer, Update(changed=not self.featurizer.calibrated)
        if self.traits.horizon is None:
            self._thin(dataset)
        seen = dataset.sample(CHUNK_ENTRIES).to(featurizer.device)
        featurizer.calibrate(seen)
        update.changed |= featurizer.rescale(seen)  # A better policy goes further.
        if dataset.episodes >= 2 * self._trained_on:
            self._trained_on = dataset.episodes
            paths = train_encoders(featurizer, dataset, self.spec.num_actions, self._generator)
            update.scalars, update.histograms = training_figures(paths)
            for part in grown_parts(featurizer):
                grow_for_values(part, self.spec, dataset, self.traits.horizon)
            update.changed |= bool(paths or grown_parts(featurizer))
        if update.changed:
            self._forget(len(dataset.chunks))
        return update

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        horizon = self.traits.horizon
        if horizon is None:
            return [self._pooled(dataset)]
        always = self.traits.sharing == "always"
        if (share or always) and (shared := self._shared(dataset, always)) is not None:
            return [shared] * horizon
        # An unfinished episode has a state beyond the deepest step.
        self._read(dataset, range(min(dataset.depth + 1, horizon)))
        return [self._ridge(dataset, step) for step in range(min(dataset.depth, horizon))]

    def state(self) -> dict[str, Any]:
        return super().state() | {"featurizer": self.featurizer.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.featurizer.load_state_dict(state["featurizer"])
        self._thinned = Dataset()
        self._forget(self._built_from)

    def _forget(self, chunks: int) -> None:
        """Call this when the features change, with the number of chunks that there are."""
        self._built_from, self._unread = chunks, 0
        self._cache: dict[int | None, tuple[Tensor, Rows]] = {}
        self._latest: Ridge | None = None

    def _columns(self, step: int | None) -> Tensor | None:
        """The featurizer's columns that a step reads, if not all."""
        return None

    def _read(self, dataset: Dataset, steps: Any) -> None:
        """Featurize what is new. A resumed run forms the same batches, and so rounds alike."""
        while self._unread < len(dataset.chunks):
            chunks = range(self._unread, max(self._built_from, self._unread + 1))
            for step in steps:
                if not (data := StepData(dataset, self.featurizer, step, chunks)).empty:
                    states, rows = data.states(self._columns(step)), data.rows
                    if (known := self._cache.get(step)) is not None:
                        states, rows = torch.cat([known[0], states]), Rows.joined(known[1], rows)
                    self._cache[step] = states, rows
            self._unread, self._latest = chunks.stop, None

    def _ridge(self, dataset: Dataset, step: int | None, *read: Any) -> Ridge:
        legal = StepData(dataset, self.featurizer, step).legal()
        states, rows = read or self._cache[step]
        arrivals, ridge = NextActions(legal, terms=self.spec.terms), self.traits.settings.ridge
        return Ridge(states, rows, self.spec.num_actions, ridge, arrivals, self._scaling)

    def _pooled(self, dataset: Dataset) -> Ridge:
        known = len(self._thinned.chunks)
        self._thinned.add(x[kept] for x, kept in zip(dataset.chunks[known:], self._kept[known:]))  # noqa: B905
        self._read(self._thinned, [None])
        if self._latest is None:
            self._latest = self._ridge(self._thinned, None)
        return self._latest

    def _thin(self, dataset: Dataset) -> None:
        """Keep new transitions in proportion to their leverage.

        That bounds the cost of planning, and stops the states that a good policy dwells in from
        crowding out those that it must avoid.
        """
        ridge = self._pooled(dataset) if self._kept else None
        for chunk in dataset.chunks[len(self._kept) :]:
            shares = torch.ones(len(chunk))
            if ridge is not None:
                shares = (
                    self._leverages(ridge, chunk) * max(_KEPT_ROWS / ridge.q.weights.numel(), 8)
                ).clamp(max=1)
            # A row is kept whenever the running total passes a whole number; the first always.
            marks = (shares.cumsum(0) - shares[0]).floor()
            self._kept.append(marks.diff(prepend=marks.new_full((1,), -1)) > 0)

    def _leverages(self, ridge: Ridge, chunk: Transitions) -> Tensor:
        states = StepData(Dataset([chunk]), self.featurizer, None).states(which="before")
        return ridge.leverages_of(states).cpu().gather(1, chunk.actions.view(len(chunk), -1)).sum(1)

    def _shared(self, dataset: Dataset, always: bool) -> Linear | None:
        """One regression that can stand for every step's, if the steps appear to be alike."""
        if dataset.depth < 2 or (dataset.transitions > _MOST_SHARED and not always):
            return None
        data = StepData(dataset, self.featurizer, None)
        pooled = self._ridge(dataset, None, states := data.states(), data.rows)
        steps = dataset.column("steps").to(states.device)
        # The last step's episodes may have ended by the clock, so its rows only serve as a test.
        inner = steps < dataset.depth - 1
        if not always:
            scaled = Standardizer.by_range(states)(states).flatten(1)
            mixtures = torch.randn(scaled.shape[1], 3, generator=torch.Generator().manual_seed(0))
            if not fits_agree(pooled, steps, inner, (scaled @ mixtures.to(scaled)).double()):
                return None
        return pooled.weighted(inner.double())
