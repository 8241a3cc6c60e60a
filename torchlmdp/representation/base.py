"""The contract of a representation."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.iteration import Estimate
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear
from torchlmdp.planning.exploration import Exploration, Optimism
from torchlmdp.planning.schedule import Settings
from torchlmdp.policies.greedy import ValuePolicy


@dataclass(frozen=True)
class Traits:
    """How LSVI should treat some kind of features.

    With a `horizon`, each step has weights of its own, and with a `clock` the features show the
    step. Where values are `exact` the latest plan is the best, and elsewhere greedy plans race.
    Those scale their penalty by `pessimism`. A discounted plan takes so many `sweeps` on λ-returns
    of that `trace`, or else what its discount calls for. Uniform play comes first, for at most the
    share `warm_up` of a budget.
    """

    settings: Settings = Settings()  # noqa: RUF009  It is immutable.
    exploration: Exploration = Optimism()  # noqa: RUF009
    horizon: int | None = None
    clock: bool = False
    exact: bool = False
    # Which plans pool the steps' data: the last or every other if a test allows, or always all.
    sharing: Literal["last", "alternate", "always"] = "last"
    pessimism: float = 1.0
    sweeps: int | None = None
    trace: float = 0.0
    warm_up: float = 0.05

    def given(self, settings: Mapping[str, float]) -> "Traits":
        """These, with the fields of `Settings` that a user has set."""
        return replace(self, settings=replace(self.settings, **settings))


@dataclass
class Report:
    """What a representation tells its user: as `Algorithm` and `Progress` name these."""

    selected: dict[int, list[str]] = field(default_factory=dict)
    kept_inputs: dict[str, str] = field(default_factory=dict)
    choices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Update:
    """Whether the features have `changed`, and figures of that for the dashboard."""

    changed: bool = False
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Tensor] = field(default_factory=dict)


class Replan(Protocol):
    """Fits the learner's head to the features as they are now. Returns each step's estimate."""

    def __call__(self, greedy: bool = False) -> list[Estimate]: ...


class Representation(ABC):
    """Features that may change as a dataset grows, and that dataset's regressions on them.

    It keeps what it derives from the data, so it must always be given the same dataset.
    """

    spec: EnvSpec
    featurizer: Any  # What the head reads: a featurizer, or an encoder with an `index`.
    traits: Traits
    ready = True  # False while a plan would mean nothing.
    _stored: ClassVar[tuple[str, ...]] = ()  # The attributes that `state` holds as they are.

    def waits(self, dataset: Dataset) -> bool:
        """Whether it would rather have more uniform play before its first update."""
        return False

    @abstractmethod
    def update(self, dataset: Dataset, replan: Replan) -> Update:
        """Suit the features to the data."""

    @abstractmethod
    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        """Each step's regression, or the one of all. With `share`, alike steps pool their data."""

    def head(self) -> LSVIHead:
        """A new head for these features."""
        traits, spec, width = self.traits, self.spec, self.featurizer.width
        per_action = getattr(self.featurizer, "blocks", spec.num_actions) < spec.num_actions
        discount, ridge = 1.0 if traits.horizon else traits.settings.discount, traits.settings.ridge
        options: Any = {"horizon": traits.horizon, "trace": traits.trace, "per_action": per_action}
        return LSVIHead(width, spec.num_actions, discount, ridge=ridge, **options).to(
            self.featurizer.device
        )

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        """Greedy on `head`. Unless `frozen`, it lasts until the next update."""
        featurizer = frozen_copy(self.featurizer) if frozen else self.featurizer
        return ValuePolicy(self.spec, featurizer, head)

    def report(self, dataset: Dataset) -> Report:
        return Report()

    def planning_bytes(self, transitions: float) -> float:
        """What a plan on so many transitions holds, at the least: Q and its bonus at each state."""
        return 2 * 8 * transitions * self.spec.num_actions

    def state(self) -> dict[str, Any]:
        """Tensors and plain values, without what follows from the dataset."""
        return {name: copy.copy(getattr(self, name)) for name in self._stored}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name in self._stored:
            setattr(self, name, state[name])


def frozen_copy(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False).eval()
