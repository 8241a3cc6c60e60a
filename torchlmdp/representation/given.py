"""A featurizer as the user gave it, under a ridge regression."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.grown import GrownConjunctions, grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.scaled import KernelEncoder, ScaledEncoder
from torchlmdp.heads.values import Standardizer
from torchlmdp.memory import require_memory
from torchlmdp.planning.bonuses import scaled_optimism
from torchlmdp.planning.growth import grow_by_step, grow_for_dynamics, grow_pooled
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.ridge import Ridge
from torchlmdp.planning.stationarity import fits_agree
from torchlmdp.representation.base import Incremental, Replan, Tuning
from torchlmdp.selection.sequential import SHORT_HORIZON
from torchlmdp.training.encoders import train_encoders, training_figures

# Uniform play gives a featurizer its scale: so many episodes, or this share of the budget.
_CALIBRATION_EPISODES, _CALIBRATION_SHARE = 20, 0.05
# A bonus on untrained features soon stops exploring, so this share of the budget is uniform.
_WARM_UP = 0.1
_RETRAIN_GROWTH = 2  # Encoders are trained again when the episodes multiply by this.
# A pooled regression keeps about this many transitions, and as many again each time that the
# data grows by a factor of e.
_KEPT_ROWS = 8192

# With one head, residuals are mostly bias, which does not average out along an episode. Iterating
# also amplifies the values that a fit invents away from the data. How firmly a plan must shun
# those places depends on the task, so the candidates take turns at two degrees of caution.
POOLED_TUNING = Tuning(
    beta=0.3, ridge=0.01, optimism=partial(scaled_optimism, deviations=1.0), cautions=(16, 3)
)


class GivenFeatures(Incremental):
    """The features of `featurizer`, computed once for each state.

    Its parts follow the data, if they are of a kind that does: scaled encoders take their ranges
    from it, and learned encoders and grown conjunctions are fitted again as the episodes double.
    Unless `standardize` is off, columns are brought to a common range and joined by a constant.
    """

    _stored: ClassVar[Sequence[str]] = ("_built_from", "_trained_on")

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        featurizer: Featurizer,
        generator: torch.Generator,
        defaults: Tuning,
        stepwise: bool,
        standardize: bool = True,
    ) -> None:
        super().__init__(spec, settings)
        self.featurizer, self.defaults, self._generator = featurizer, defaults, generator
        kernel = isinstance(featurizer, Crossed) and isinstance(featurizer.encoder, KernelEncoder)
        self._scaling = Standardizer.by_range if standardize and not kernel else None
        self.horizon, self._trained_on = spec.horizon if stepwise else None, 0
        self._clear()

    def require_room(self, heads: int) -> None:
        """Refuse so many heads, if each one's Gram matrix and its factor would not fit."""
        featurizer = self.featurizer
        require_memory(
            2 * 8 * heads * featurizer.blocks * featurizer.width**2,
            f"featurizer has {featurizer.dim:,} features, so LSVI",
            "Use fewer features, or +exp=auto or algo=poem, which select a few.",
            featurizer.device,
        )

    def planning_bytes(self, transitions: float) -> float:
        """Each state's features are kept too, but a pooled regression keeps only some states."""
        featurizer, columns = self.featurizer, self._columns()
        width = featurizer.width if columns is None else max(map(len, columns))
        states = transitions if self.horizon else min(transitions, _KEPT_ROWS)
        rows = featurizer.num_actions // featurizer.blocks
        return super().planning_bytes(states) + 4 * states * rows * width

    @property
    def ready(self) -> bool:  # type: ignore[override]
        parts: list[Any] = [*learned_parts(self.featurizer), *grown_parts(self.featurizer)]
        trained = self._trained_on > 0 or all(part.trained for part in parts)
        return trained and self.featurizer.calibrated

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:
        self.scalars, self.histograms = {}, {}
        featurizer, changed = self.featurizer, False
        if not featurizer.calibrated:
            if dataset.episodes < _CALIBRATION_EPISODES and spent < _CALIBRATION_SHARE:
                return
            featurizer.calibrate(dataset.sample().to(featurizer.device))
            changed = True
        changed |= self._rescale(dataset)
        if dataset.episodes >= _RETRAIN_GROWTH * self._trained_on and (
            self.ready or spent >= _WARM_UP
        ):
            changed |= self._train(dataset)
        if changed:
            self._rebuild(len(dataset.pieces))

    def _rescale(self, dataset: Dataset) -> bool:
        """Let encoders follow the data, whose range grows as the policy learns to go further."""
        encoders = [part for part in self.featurizer.modules() if isinstance(part, ScaledEncoder)]
        if not encoders:
            return False
        seen = dataset.sample()
        return any([encoder.rescale(seen.to(encoder.device)) for encoder in encoders])

    def _train(self, dataset: Dataset) -> bool:
        self._trained_on, actions = dataset.episodes, self.spec.num_actions
        paths = train_encoders(self.featurizer, dataset, actions, self._generator)
        self.scalars, self.histograms = training_figures(paths)
        for part in grown_parts(self.featurizer):
            self._grow(part, dataset)
        return bool(paths or grown_parts(self.featurizer))

    def _grow(self, part: GrownConjunctions, dataset: Dataset) -> None:
        if self.horizon is None or dataset.depth > SHORT_HORIZON:
            return grow_pooled(part, dataset, self.spec.num_actions, self.spec.terms)
        grow_by_step(part, dataset, self.spec.num_actions, terms=self.spec.terms)
        for step in range(dataset.depth - 1):  # A bonus can seek only what the features show.
            grow_for_dynamics(part, StepData(dataset, self.featurizer, step))

    def regressor(self, dataset: Dataset, step: int | None) -> Linear:
        self._catch_up(dataset, step is None)
        return self._regressors[step or 0]

    def shared(self, dataset: Dataset) -> Linear | None:
        data, pooled = StepData(dataset, self.featurizer, None), self._empty(None)
        if dataset.depth < 2 or dataset.transitions > _KEPT_ROWS * SHORT_HORIZON // 4:
            return None  # With so much data, each step has enough of its own.
        pooled.add(states := data.states(), data.legal(), data.rows)
        steps = dataset.column("steps").to(states.device)
        # The last step's episodes may have ended by the clock, so its rows only serve as a test.
        inner = steps < dataset.depth - 1
        scaled = Standardizer.by_range(states)(states).flatten(1)
        mixtures = torch.randn(scaled.shape[1], 3, generator=torch.Generator().manual_seed(0))
        agree = fits_agree(pooled, steps, inner, (scaled @ mixtures.to(scaled)).double())
        return pooled.weighted(inner.double()) if agree else None

    def state(self) -> dict[str, Any]:
        return super().state() | {"featurizer": self.featurizer.state_dict()}

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        super().restore(state, dataset)
        if "featurizer" in state:
            self.featurizer.load_state_dict(state["featurizer"])

    def log_determinant(self) -> float:
        return sum(float(each.q.bonus.log_determinant()) for each in self._regressors)

    def _clear(self) -> None:
        self._regressors: list[Ridge] = []
        self._thinned = Dataset()

    def _add(self, dataset: Dataset, pieces: range) -> float:
        if not self._pooled:  # An unfinished episode has a state beyond the deepest step.
            steps = range(min(dataset.depth + 1, self.spec.horizon))
            return sum(self._add_step(dataset, step, pieces) for step in steps)
        alone = 0.0
        for number in pieces:
            piece = dataset.pieces[number]
            self._thinned.add([piece[self._informative(piece)] if number else piece])
            alone += self._add_step(self._thinned, None, range(number, number + 1))
        return alone

    def _add_step(self, dataset: Dataset, step: int | None, pieces: range) -> float:
        data, head = StepData(dataset, self.featurizer, step, pieces), step or 0
        if data.empty:
            return 0.0
        columns = self._columns()
        chosen = None if columns is None else columns[head]
        if head == len(self._regressors):
            self._regressors.append(self._empty(chosen))
        return self._regressors[head].add(data.states(chosen), data.legal(), data.rows)

    def _empty(self, columns: Tensor | None) -> Ridge:
        actions, blocks = self.featurizer.num_actions, self.featurizer.blocks
        return Ridge(actions, blocks, self.tuning.ridge, self._scaling, columns, self.spec.terms)

    def _informative(self, piece: Transitions) -> Tensor:
        """[n]: the transitions that the pooled regression keeps, in proportion to their leverage.

        That bounds the cost of planning, and stops the states that a good policy dwells in from
        crowding out those that it must avoid.
        """
        (regressor,) = self._regressors
        states = StepData(Dataset([piece]), self.featurizer, None).states(which="before")
        leverages = regressor.leverages_of(states).cpu()
        leverages = leverages.gather(1, piece.actions.view(len(piece), -1)).sum(1)
        shares = (leverages * max(_KEPT_ROWS / regressor.q.weights.numel(), 8)).clamp(max=1)
        # A row is kept each time that the running total passes a whole number; the first always.
        marks = (shares.cumsum(0) - shares[0]).floor()
        return marks.diff(prepend=marks.new_full((1,), -1)) > 0
