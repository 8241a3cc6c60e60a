"""Conjunctions of tests on the inputs, which grow where the Bellman errors are."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder
from torchlmdp.features.centred import centred
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear
from torchlmdp.memory import require_memory
from torchlmdp.planning.exploration import CountBonus
from torchlmdp.planning.grown import Rule, SparseReader
from torchlmdp.planning.growth import DISCOUNT, SWEEPS, TRACE
from torchlmdp.planning.schedule import Settings
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Replan, Representation, Traits, Update
from torchlmdp.selection.conjunction_search import Literal
from torchlmdp.serialization import describe, rebuild

_FIRST_STEPS = 1000  # Of uniform play, which shows what moves in an image.
TRAITS = Traits(
    Settings(discount=DISCOUNT, growth=0.1, race=0.1),
    CountBonus(0.1),
    pessimism=0,
    sweeps=SWEEPS,
    trace=TRACE,
)


class GrowingConjunctions(Representation):
    """At most `most` conjunctions of `depth` tests on the columns of `inputs`, for all steps.

    The conjunctions generalise, and a table of the observations seen corrects them.
    """

    ready = False
    _latest: tuple[int, Any]  # The regression, and how many chunks it has read.
    _stored: ClassVar[tuple[str, ...]] = ("ready",)

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, float],
        inputs: Encoder,
        seed: int,
        most: int = 1000,
        depth: int = 4,
    ) -> None:
        self.spec, self.traits = spec, TRAITS.given(settings)
        self._inputs, self._seed, self._most, self._depth = inputs, seed, most, depth
        self._rules: list[Rule] = []
        require_memory(
            2 * 8 * most * spec.num_actions,
            f"terms={most:,} with {spec.num_actions:,} actions",
            "Use fewer of either.",
        )
        self._look_through(inputs)

    def waits(self, dataset: Dataset) -> bool:
        return dataset.transitions < _FIRST_STEPS

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        if not self.ready:
            seen = dataset.sample().to(self._inputs.device)
            self._inputs.calibrate(seen)
            self._look_through(centred(self._inputs, seen))
            self.ready = True
        random = np.random.default_rng([self._seed, dataset.transitions])
        for _ in range(2):
            (plan,) = replan()
            self._rules = self._latest[1].grow(plan.fit, self._most, self._depth, random)
        return Update(False, {"selection/conjunctions": len(self._rules)})

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        if self._latest[0] != len(dataset.chunks):
            self._latest = len(dataset.chunks), self._reader.regressor(dataset, self._rules)
        return [self._latest[1]]

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        return super().policy(head, frozen).to(self.featurizer.device)

    def state(self) -> dict[str, Any]:
        return super().state() | describe({"view": self.featurizer.encoder, "rules": self._rules})

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._look_through(rebuild(state["view"], self._inputs).to(self.featurizer.device))
        self._rules = [
            Rule(tuple(Literal(*test) for test in tests), action)
            for tests, action in state["rules"]
        ]

    def _look_through(self, encoder: Encoder) -> None:
        self.featurizer = Crossed(encoder, self.spec.num_actions).to(encoder.device)
        self._reader = SparseReader(encoder, self.spec.num_actions, self.spec.terms)
        self._latest = 0, None
