"""Sparse discounted LSVI: select the inputs that matter, and learn one head on those alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.algorithms.inputs import doubts, named_reasons
from torchlmdp.algorithms.lsvi_discounted import DiscountedLSVI
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.envs.base import Environment
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.planning.basis import Basis
from torchlmdp.planning.race import Race
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.stores import Store
from torchlmdp.policies.base import UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.solvers.relevance import Reason, Relevance, relevant_inputs

_FEW = 4  # So few inputs are all kept: a needless one costs less than a missing one.
_SELECT_GROWTH = 1.5  # Inputs are selected again when the episodes multiply by this.


class SparseDiscountedLSVI(DiscountedLSVI):
    """`DiscountedLSVI` on a basis of the few of the featurizer's columns that matter.

    It plays uniformly until it has found some, and selects again as the episodes grow. The other
    keywords are `DiscountedLSVI`'s, whose defaults follow the basis in use.
    """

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
        growth: float = 0.15,
        discount: float | None = None,
        explore: float = 0.3,
        race: float = 0.2,
    ) -> None:
        self._found, self._selected_at, self._changed_at = Relevance({}, False), 0, 0
        self._basis: Basis = None  # type: ignore[assignment]
        super().__init__(
            env, featurizer, episodes, seed, steps=steps, beta=beta, ridge=ridge, growth=growth,
            discount=discount, explore=explore, race=race,
        )  # fmt: skip
        self._require_fixed_features()
        self._adopt_basis()
        self._rebuild()

    def run(self) -> Iterator[Progress]:
        if calibration := self._calibrate():
            self._scale.update(calibration)
            self._rescale_featurizer()
            self._rebuild()
            yield Progress(whole_episodes=calibration)
        while self.sampler.remaining:
            self._rounds += 1
            progress = self._round() if self._found.kept else self._look_around()
            # A race is between finished plans, which a new selection would not reach.
            racing = self._race.candidates and self.sampler.spent >= 1 - self.race
            growth = (
                _SELECT_GROWTH**0.5 if self._changed_at == self._selected_at else _SELECT_GROWTH
            )
            if self.sampler.episodes >= growth * self._selected_at and not racing:
                self._select()
            kept = {"selection/kept_inputs": len(self._found.kept)}
            yield replace(progress, scalars=progress.scalars | kept)

    def _look_around(self) -> Progress:
        """Uniform actions show best what actions move."""
        sampler = self.sampler
        first = min(20, math.ceil(sampler.budget / 25))
        episodes = max(first, math.ceil((_SELECT_GROWTH - 1) * sampler.episodes))
        rollout, _ = self._play(UniformPolicy(self.spec), min(episodes, sampler.remaining))
        return self._progress({}, rollout)

    def _select(self) -> None:
        episodes, former = stored_episodes(self.experience.pieces, self.featurizer), self._found
        width, self._selected_at = self.featurizer.width, self.sampler.episodes
        given = dict.fromkeys(range(width if width <= _FEW else 0), Reason("few"))
        self._found = relevant_inputs(episodes, list(former.kept), given)
        if self._found.kept.keys() != former.kept.keys():
            self._changed_at = self._selected_at
        if self._basis.choose(sorted(self._found.kept), episodes):
            self._adopt_basis()
            self._rebuild()

    def _adopt_basis(self) -> None:
        self._table = self._basis.table
        self.beta, self.ridge, self.discount = self._settings(self.spec, self._table is not None)
        seen = self._scale.state()
        self._scale = RewardScale(self.spec.horizon, self.spec.reward_range, self.discount)
        self._scale.restore(seen)
        if self._table is not None:
            self._race = Race()  # A table's last plan is its best.

    def _rescale_featurizer(self) -> bool:
        return self._basis.follow()

    def _new_store(self) -> Store:
        if self._basis is None:
            seed = self.generator.initial_seed()
            self._basis = Basis(self.spec, self.featurizer, self.experience, seed)
        return self._basis.store(self.ridge)

    def _greedy(
        self,
        heads: Sequence[nn.Module],
        *,
        frozen: bool = False,
        columns: Sequence[Tensor] | None = None,
    ) -> ValuePolicy:
        return self._basis.policy(heads, frozen)

    def kept_inputs(self) -> dict[str, str]:
        return named_reasons(self._found.kept, self.featurizer)

    def choices(self) -> list[str]:
        return [*super().choices(), self._basis.describe()]

    def warnings(self) -> list[str]:
        found = super().warnings() + doubts(self._found) + self._basis.warnings()
        if self._table is None and self._changed_at > self.sampler.episodes / 2:
            found.append(
                f"The kept inputs last changed after {self._changed_at} of {self.sampler.episodes} "
                "episodes, so the policy had little time to use them. Raise episodes."
            )
        return found

    def state_dict(self) -> dict[str, Any]:
        kept = [[column, *reason] for column, reason in self._found.kept.items()]
        selection = [kept, self._found.incomplete, self._selected_at, self._changed_at]
        return super().state_dict() | {"selection": selection, "basis": self._basis.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept, incomplete, self._selected_at, self._changed_at = state["selection"]
        self._found = Relevance({column: Reason(*why) for column, *why in kept}, incomplete)
        self._basis.restore(state["basis"])
        self._adopt_basis()
        super().load_state_dict(state)
