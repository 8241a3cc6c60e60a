"""Sparse discounted LSVI: select the inputs that matter, and learn one head on those alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.algorithms.inputs import WHOLE, doubts, named_reasons
from torchlmdp.algorithms.lsvi_discounted import DiscountedLSVI
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.envs.base import Environment
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.planning.basis import Basis
from torchlmdp.planning.race import Race
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.stores import Store
from torchlmdp.policies.base import UniformPolicy
from torchlmdp.policies.greedy import Dithered, ValuePolicy
from torchlmdp.selection.sequential import STEP, Episodes, Reason, Relevance, relevant_inputs

_FEW = 4  # So few inputs are all kept: a needless one costs less than a missing one.
# The most episodes, and share of the budget, before the first selection. Whole observations that
# recur so soon are few enough for a table, and need no selection.
_FIRST_LOOK, _FIRST_SHARE = 20, 0.04
_STRAY = 0.5  # Half of the actions lead on, and half show what actions move.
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
            self._basis.follow()
            self._rebuild()
            yield Progress(whole_episodes=calibration)
        while self.sampler.remaining:
            self._rounds += 1
            progress = self._round() if self._found.any_input else self._look_around()
            if self._selection_due():
                self._select()
            kept = {"selection/kept_inputs": len(self._found.kept)}
            yield replace(progress, scalars=progress.scalars | kept)

    def _round(self) -> Progress:
        """In a table, new places look like known ones until their inputs are kept.

        No bonus draws a plan there, so every other early batch strays from it at random.
        """
        early = self.sampler.spent < self.explore or self._scale.uniform
        partial = self._table is not None and len(self._found.kept) < self.featurizer.width
        if not (early and partial and self._rounds % 2):
            return super()._round()
        policy, scalars = self._explorer()
        rollout, _ = self._play(Dithered(policy, _STRAY), self._batches.largest())
        return self._progress(scalars, rollout)

    def _look_around(self) -> Progress:
        """Uniform actions show best what actions move."""
        sampler = self.sampler
        first = min(_FIRST_LOOK, math.ceil(_FIRST_SHARE * sampler.budget))
        episodes = max(first, math.ceil((_SELECT_GROWTH - 1) * sampler.episodes))
        rollout, _ = self._play(UniformPolicy(self.spec), min(episodes, sampler.remaining))
        return self._progress({}, rollout)

    def _selection_due(self) -> bool:
        if self._race.candidates and self.sampler.spent >= 1 - self.race:
            return False  # The race is between finished plans.
        unsettled = self._changed_at == self._selected_at
        growth = _SELECT_GROWTH**0.5 if unsettled else _SELECT_GROWTH
        return self.sampler.episodes >= growth * self._selected_at or not self._found.any_input

    def _select(self) -> None:
        episodes, former = stored_episodes(self.dataset.pieces, self.featurizer), self._found
        self._selected_at, self._found = self.sampler.episodes, self._relevant(episodes)
        kept = self._found.kept
        if STEP not in kept and self._basis.steps_differ(sorted(kept), episodes):
            kept[STEP] = Reason("rules")
        if kept.keys() != former.kept.keys():
            self._changed_at = self._selected_at
        if self._basis.choose(sorted(kept), episodes):
            self._adopt_basis()
            self._rebuild()

    def _relevant(self, episodes: Episodes) -> Relevance:
        everything, former = range(self.featurizer.width), self._found.kept
        whole = self.sampler.episodes <= _FIRST_LOOK or WHOLE in former.values()
        if whole and self._basis.suits_table(everything, episodes):
            return Relevance(dict.fromkeys(everything, WHOLE), False)
        given = dict.fromkeys(everything, Reason("few")) if len(everything) <= _FEW else {}
        return relevant_inputs(episodes, [j for j in former if former[j] != WHOLE], given)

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
            self._basis = Basis(self.spec, self.featurizer, self.dataset, seed)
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
        if STEP in self._found.kept and self.featurizer.blocks < self.spec.num_actions:
            found.append(
                "The step seems to matter, and one head cannot tell. Use algo=sparse_lsvi."
            )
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
