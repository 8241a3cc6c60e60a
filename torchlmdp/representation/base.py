"""The contract of a representation."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import number, require
from torchlmdp.planning.bonuses import Estimate, Optimism, scaled_optimism
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.starts import WarmStarts
from torchlmdp.policies.greedy import ValuePolicy

_SHARES = "discount", "explore", "race"


@dataclass(frozen=True)
class Tuning:
    """How LSVI plans and explores on some kind of features. Users may set the first six."""

    beta: float = 1.0  # Multiplies the bonus.
    ridge: float = 1e-3
    discount: float = 0.99  # Where one head serves all steps.
    growth: float = 0.15  # A batch is at most this share of the data before it.
    explore: float = 0.3  # The first share of the budget, in which every plan is optimistic.
    race: float = 0.2  # The last share, in which the best plans so far play against each other.
    # From the rewards' scale, β and the episodes so far.
    optimism: Callable[[RewardScale, float, int], Optimism] = scaled_optimism
    lasting: bool = True  # Whether optimism outlasts `explore`, once the returns differ.
    # The shares of uniform actions that exploring batches take turns at.
    epsilons: Sequence[float] = (0.0,)
    restless: bool = False  # Whether such batches shun what their own episode has done already.
    # The pessimism of the greedy plans that take turns with optimistic ones, and enter the race.
    # Without any, values are taken to be exact, so that the latest plan is the best.
    cautions: Sequence[float] = ()
    cut: float = math.inf  # The step at which exploring episodes may be cut.
    sweeps: int | None = None  # Of a discounted plan. None is as many as the discount calls for.
    trace: float = 0.0  # The λ of the targets.
    greedy_traces: bool = False  # Whether such a target ends at the first exploring action.


def checked_settings(**given: float | None) -> dict[str, Any]:
    """The fields of `Tuning` that a user has set, each within its range."""
    settings = {
        name: number(name, value, 0, 1 if name in _SHARES else math.inf, above=name == "ridge")
        for name, value in given.items()
        if value is not None
    }
    require(
        settings.get("discount") != 1,
        "discount must be below 1. For undiscounted values use algo=lsvi_ucb.",
    )
    return settings


class Replan(Protocol):
    """Plans on the features as they are now, and returns an estimate for each head."""

    def __call__(self, cautious: bool = False) -> list[Estimate]: ...


class HasPolicy(Protocol):
    dataset: Dataset

    @property
    def policy(self) -> ValuePolicy: ...


class Representation(ABC):
    """Turns a dataset into regressors, on features that may change as the dataset grows.

    It keeps whatever it derives from the data, so it must always be given the same dataset.
    `settings` are the fields of `Tuning` that the user has set.
    """

    defaults = Tuning()
    featurizer: Any  # What the heads read: a featurizer, or an encoder with an `index`.
    horizon: int | None = None  # The steps that each have a head. With None, one serves all.
    tabular = False  # Whether the features are indicators of states.
    ready = True  # False while it needs uniform play before a plan would mean anything.
    _stored: ClassVar[Sequence[str]] = ()  # The attributes that `state` holds as they are.

    def __init__(self, spec: EnvSpec, settings: Mapping[str, Any]) -> None:
        self.spec, self.settings, self._starts = spec, settings, WarmStarts()
        # For the dashboard, from the last update.
        self.scalars: dict[str, float] = {}
        self.histograms: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return self.featurizer.device

    @property
    def tuning(self) -> Tuning:
        return replace(self.defaults, **self.settings)

    @property
    def starts(self) -> WarmStarts:
        return self._starts

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:  # noqa: B027
        """Suit the features to the data.

        `spent` is the share of the budget that is used, and 0 if there is no budget.
        """

    @abstractmethod
    def regressor(self, dataset: Dataset, step: int | None) -> Linear:
        """The regression of the transitions at `step`, or with None of all steps."""

    def shared(self, dataset: Dataset) -> Linear | None:
        """One regression that can stand for every step's, if the steps appear to be alike."""
        return None

    def freshness(self, first_piece: int) -> float:
        """The share of the information in the pieces from `first_piece` on that was fresh."""
        return 1.0

    def log_determinant(self) -> float | None:
        """log det(Λ / ridge), summed over the regressors, where that is kept."""
        return None

    def planning_bytes(self, transitions: float) -> float:
        """What a plan on so many transitions holds, at the least: Q and its bonus at each state."""
        return 2 * 8 * transitions * self.spec.num_actions

    def policy(self, heads: Sequence[nn.Module], stationary: bool, frozen: bool) -> ValuePolicy:
        """Greedy on heads that the regressors made. Unless `frozen`, it lasts until an update."""
        featurizer = frozen_copy(self.featurizer) if frozen else self.featurizer
        return ValuePolicy(self.spec, featurizer, heads, self._columns(), stationary)

    def _columns(self) -> Sequence[Tensor] | None:
        """The featurizer's columns that each step's head reads, if not all."""
        return None

    def selected(self, learner: HasPolicy) -> dict[int, list[str]]:
        """The names of the features that the learner's policy reads at each step, if it selects."""
        return {}

    def kept_inputs(self) -> dict[str, str]:
        """The name of each input that is in use, and why, where inputs were selected."""
        return {}

    def choices(self) -> list[str]:
        """What it has decided for itself, in sentences."""
        return []

    def warnings(self, dataset: Dataset) -> list[str]:
        """Signs that the data was too little for the features."""
        return []

    def state(self) -> dict[str, Any]:
        """Tensors and plain values, without what follows from the dataset."""
        stored = {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self._stored}
        return stored | {"starts": self.starts.state()}

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        """The inverse of `state`. What an earlier format did not store starts afresh."""
        for name in self._stored:
            setattr(self, name, state.get(name.lstrip("_"), getattr(self, name)))
        self.starts.restore(state.get("starts", {}), self.device)


class Incremental(Representation):
    """A representation whose regressors take in each new piece of the dataset once.

    They are built anew from all pieces at once when the features change. After a restore, that
    build and each addition since are repeated, which gives the very same numbers.
    """

    _stored: ClassVar[Sequence[str]] = ("_built_from",)

    def __init__(self, spec: EnvSpec, settings: Mapping[str, Any]) -> None:
        super().__init__(spec, settings)
        self._rebuild(0)

    @abstractmethod
    def _clear(self) -> None:
        """Start with empty regressors."""

    @abstractmethod
    def _add(self, dataset: Dataset, pieces: range) -> float:
        """Take in the next pieces. Returns their rows' information if each had come alone."""

    def _rebuild(self, pieces: int) -> None:
        """Call this when the features change, with the number of pieces that there are."""
        self._built_from = pieces
        self._pooled: bool | None = None
        self.starts.forget()

    def _catch_up(self, dataset: Dataset, pooled: bool) -> None:
        if pooled != self._pooled:
            self._clear()
            self._pooled, self._read = pooled, self._built_from
            self._information: dict[int, tuple[float, float]] = {}
            if self._built_from:
                self._add(dataset, range(self._built_from))
        for piece in range(self._read, len(dataset.pieces)):
            before = self.log_determinant() or 0.0
            alone = self._add(dataset, range(piece, piece + 1))
            self._information[piece] = (self.log_determinant() or 0.0) - before, alone
        self._read = len(dataset.pieces)

    def freshness(self, first_piece: int) -> float:
        if first_piece < self._built_from:
            return 0.0  # The features have just changed.
        latest = [self._information[piece] for piece in range(first_piece, self._read)]
        alone = sum(alone for _, alone in latest)
        return sum(together for together, _ in latest) / alone if alone else 1.0

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        super().restore(state, dataset)
        self._pooled = None


def frozen_copy(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False).eval()
