"""Conjunctions of tests on the inputs, which grow where the Bellman errors are."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder
from torchlmdp.features.centred import centred
from torchlmdp.features.grown import conjunction_name
from torchlmdp.memory import require_memory
from torchlmdp.planning.bonuses import Optimism
from torchlmdp.planning.grown import GrownRidge, SparseReader, Term
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import HasPolicy, Replan, Representation, Tuning
from torchlmdp.selection.conjunction_search import Literal
from torchlmdp.serialization import describe, rebuild

# Uniform play shows what moves in an image: so many steps, or this share of the budget.
_FIRST_STEPS, _FIRST_SHARE = 1000, 0.01
_TURNS = 2  # Of planning and growing, after each batch.


def _curiosity(scale: RewardScale, beta: float, episodes: int) -> Optimism:
    """An episode that tries something new at every step is worth twice the rewards' range."""
    return Optimism(scale, novelty=beta * 2 * scale.spread() / scale.ahead(0))


class GrowingConjunctions(Representation):
    """At most `terms` conjunctions of `depth` tests on the columns of `inputs`, for all steps.

    The conjunctions generalise, and a table of the observations seen corrects them.
    """

    defaults = Tuning(
        discount=0.95,
        growth=0.1,
        race=0.1,
        optimism=_curiosity,
        lasting=False,  # Each plan starts from the last, so a greedy one would inherit the bonus.
        epsilons=[0.1],
        restless=True,
        cautions=[0],
        sweeps=8,
        trace=0.8,
        greedy_traces=True,
    )
    ready = False
    _stored: ClassVar[Sequence[str]] = ("ready",)

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        inputs: Encoder,
        seed: int,
        terms: int = 1000,
        depth: int = 4,
    ) -> None:
        super().__init__(spec, settings)
        self._inputs, self._seed, self._most_terms, self._depth = inputs, seed, terms, depth
        self._terms: list[Term] = []
        require_memory(
            2 * 8 * terms * spec.num_actions,
            f"terms={terms:,} with {spec.num_actions:,} actions",
            "Use fewer of either.",
        )
        self._look_through(inputs)

    def _look_through(self, encoder: Encoder) -> None:
        self.featurizer = Crossed(encoder, self.spec.num_actions).to(encoder.device)
        self._reader = SparseReader(encoder, self.spec.num_actions, self.spec.terms)
        self._latest: tuple[int, GrownRidge] | None = None

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:
        if not self.ready:
            if dataset.transitions < _FIRST_STEPS and spent < _FIRST_SHARE:
                return
            seen = dataset.sample().to(self._inputs.device)
            self._inputs.calibrate(seen)
            self._look_through(centred(self._inputs, seen))
            self.ready = True
        random = np.random.default_rng([self._seed, dataset.transitions])
        regressor = self.regressor(dataset, None)
        for _ in range(_TURNS):
            (plan,) = replan()
            regressor.grow(plan.fit, self._most_terms, self._depth, random)
            self.starts.forget(plan.action_values)
        self._terms = regressor.terms
        self.scalars = {"selection/conjunctions": len(regressor.terms)}

    def regressor(self, dataset: Dataset, step: int | None) -> GrownRidge:
        if self._latest is None or self._latest[0] != len(dataset.pieces):
            self._latest = len(dataset.pieces), self._reader.regressor(dataset, self._terms)
        return self._latest[1]

    def policy(self, heads: Sequence[nn.Module], stationary: bool, frozen: bool) -> ValuePolicy:
        return super().policy([head.to(self.device) for head in heads], stationary, frozen)

    def selected(self, learner: HasPolicy) -> dict[int, list[str]]:
        """The conjunctions, with those first that move the policy's values most."""
        heads, encoder = learner.policy.heads, self.featurizer.encoder
        used = heads[0].conjunctions() if heads else []
        return {0: list(dict.fromkeys(conjunction_name(each, encoder) for each in used))}

    def state(self) -> dict[str, Any]:
        return super().state() | describe({"view": self.featurizer.encoder, "terms": self._terms})

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        super().restore(state, dataset)
        self._look_through(rebuild(state["view"], self._inputs).to(self.device))
        self._terms = [
            Term(tuple(Literal(*test) for test in tests), action)
            for tests, action in state["terms"]
        ]
