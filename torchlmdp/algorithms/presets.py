"""The named LSVI algorithms. Each is the one learner, on a representation of its own."""

from dataclasses import replace
from typing import Any

import torch

from torchlmdp.algorithms.learner import Learner
from torchlmdp.algorithms.lsvi import LSVI
from torchlmdp.envs.base import Environment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Crossed, Encoder, Featurizer, as_featurizer
from torchlmdp.features.frozen import remembering
from torchlmdp.features.grown import conjunction_name
from torchlmdp.features.learned import Learned, learned_parts
from torchlmdp.features.observed import indicators_of, rows_reading
from torchlmdp.features.scaled import KernelEncoder
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.planning.exploration import TheoremOptimism
from torchlmdp.planning.schedule import checked_settings
from torchlmdp.representation.base import Representation
from torchlmdp.representation.conjunctions import GrowingConjunctions
from torchlmdp.representation.fixed import FixedFeatures, fixed_traits
from torchlmdp.representation.learned import LearnedFeatures
from torchlmdp.representation.selected_columns import SelectedColumns
from torchlmdp.representation.selected_inputs import SelectedInputs
from torchlmdp.representation.tabular import Tabular
from torchlmdp.training.values import needs_twins


class LSVIUCB(LSVI):
    """LSVI-UCB (Jin, Yang, Wang and Jordan, 2019): an optimistic head for each step.

    `beta` multiplies a bonus that is scaled to the rewards and their noise. With
    `schedule="theory"` the bonus is the theorem's instead, β·dH·√log(2dT/δ)·√(φᵀΛ⁻¹φ) on features
    as they are. A batch of episodes is at most `growth` times all those before it, so `growth=0`
    replans after every episode. With `share_steps`, the steps pool their data for as long as it
    shows no difference between them.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        beta: float = 1.0,
        ridge: float = 1e-3,
        growth: float = 0.2,
        schedule: str = "scaled",
        share_steps: bool = True,
    ) -> None:
        require(
            schedule in ("scaled", "theory"),
            f"schedule must be scaled or theory, not {schedule!r}.",
        )
        settings = checked_settings(beta=beta, ridge=ridge, growth=growth)
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        spec, scaled = self.spec, schedule == "scaled"
        features = as_given(spec, settings, self.featurizer, self.generator, spec.horizon, scaled)
        if not scaled:
            optimism = TheoremOptimism(dim=self.featurizer.dim, budget=self.sampler.budget)
            features.traits = replace(features.traits, exploration=optimism)
        self._drive(self._learner_on(features, bool(share_steps)))

    def _learner_on(self, representation: Representation, share_steps: bool) -> Learner:
        return Learner(self.spec, representation, share_steps)


class SparseLSVI(LSVI):
    """LSVI-UCB on the features that predict the reward, the next value, or what actions move.

    It is a heuristic with no guarantee. `uniform` is the expected number of uniformly random
    actions in an episode.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        beta: float = 1.0,
        ridge: float = 1e-3,
        growth: float = 0.1,
        uniform: float = 0.2,
    ) -> None:
        settings = checked_settings(beta=beta, ridge=ridge, growth=growth)
        uniform = number("uniform", uniform)
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._require_room(self.spec.horizon + 1, 7, visited_only=True)
        epsilon = uniform / self.spec.horizon
        columns = SelectedColumns(
            self.spec, settings, remembering(self.featurizer), self.generator, epsilon
        )
        self._drive(Learner(self.spec, columns, share_steps=False))


class DiscountedLSVI(LSVI):
    """Optimistic LSVI with one discounted head for all steps, on the features that it is given.

    `beta` multiplies the bonus, and a batch is at most `growth` times the data before it. In the
    first share `explore` of the budget every plan is optimistic, and in the last share `race` the
    best plans play against each other. A setting left at None suits the kind of features.
    """

    _one_head = True

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        beta: float | None = None,
        ridge: float | None = None,
        growth: float | None = None,
        discount: float | None = None,
        explore: float | None = None,
        race: float | None = None,
    ) -> None:
        settings = checked_settings(
            beta=beta, ridge=ridge, growth=growth, discount=discount, explore=explore, race=race
        )
        encoder = featurizer.encoder if isinstance(featurizer, Crossed) else featurizer
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        if isinstance(encoder, Learned):  # Only now, so that a refusal leaves it as it was.
            encoder.suit_values(needs_twins(self.spec))
            self.featurizer = as_featurizer(encoder, self.spec.num_actions).to(encoder.device)
        self._drive(Learner(self.spec, self._representation(settings)))

    def _representation(self, settings: dict[str, Any]) -> Representation:
        return as_given(self.spec, settings, self.featurizer, self.generator, None)


class SparseDiscountedLSVI(DiscountedLSVI):
    """`DiscountedLSVI` on the few of the featurizer's columns that matter, in a basis that suits.

    It plays uniformly until it has found some, and selects again as the data grows.
    """

    def _representation(self, settings: dict[str, Any]) -> Representation:
        self._require_fixed_features()
        by_row = rows_reading(self.featurizer)
        return SelectedInputs(
            self.spec, settings, remembering(self.featurizer), self.generator, by_row
        )


class GrownLSVI(LSVI):
    """Discounted LSVI on at most `terms` conjunctions of `depth` tests on the featurizer's columns.

    The conjunctions generalise, and a table of the observations seen corrects them. `explore` and
    `race` are as in `DiscountedLSVI`.
    """

    _one_head = True

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        terms: int = 1000,
        depth: int = 4,
        discount: float = 0.95,
        explore: float = 0.3,
        race: float = 0.1,
    ) -> None:
        settings = checked_settings(discount=discount, explore=explore, race=race)
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        require(
            isinstance(self.featurizer, Crossed),
            "GrownLSVI tests features of the state alone. Use featurizer=identity.",
        )
        self._require_fixed_features()
        inputs: Any = remembering(self.featurizer).encoder
        sizes = whole("terms", terms), whole("depth", depth)
        self._drive(
            Learner(self.spec, GrowingConjunctions(self.spec, settings, inputs, seed, *sizes))
        )

    def selected(self) -> dict[int, list[str]]:
        """The conjunctions, with those first that move the policy's values most."""
        policy = self.policy
        used = policy.heads[0].conjunctions() if policy.heads else []
        return {0: [*dict.fromkeys(conjunction_name(x, policy.featurizer.encoder) for x in used)]}


def as_given(
    spec: EnvSpec,
    settings: dict[str, Any],
    featurizer: Featurizer,
    generator: torch.Generator,
    horizon: int | None,
    standardize: bool = True,
) -> Representation:
    """The representation of a user's features: counted, trained on values, or taken as they are."""
    if (indicators := indicators_of(featurizer)) is not None:
        return Tabular(spec, settings, indicators, horizon)
    featurizer = remembering(featurizer)
    encoder = featurizer.encoder if isinstance(featurizer, Crossed) else None
    if horizon is None:
        for part in learned_parts(featurizer):
            part.share()  # One head reads one set of features.
        if encoder is not None and not all(part.fixed for part in learned_parts(encoder)):
            return LearnedFeatures(spec, settings, encoder, generator)
    scaling = (
        Standardizer.by_range if standardize and not isinstance(encoder, KernelEncoder) else None
    )
    traits = fixed_traits(horizon).given(settings)
    features = FixedFeatures(spec, traits, featurizer, generator, scaling)
    features.require_room()
    return features
