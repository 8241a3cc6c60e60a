"""Discounted LSVI-UCB: one head for every step of a long horizon."""

import copy
import math
from typing import Any

from torch import nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.algorithms.lsvi import LSVI, plan_scalars
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import number, require
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.observed import indicators_of
from torchlmdp.planning.bonuses import Estimate, Optimism, Pessimism, ScaledBonus
from torchlmdp.planning.loops import plan_discounted
from torchlmdp.planning.race import Race
from torchlmdp.planning.stores import PooledStore, Store, TableStore
from torchlmdp.policies.base import Policy
from torchlmdp.serialization import describe, rebuild

# Iterating amplifies the values that a fit invents away from the data. How firmly a plan must shun
# those places depends on the task, so the candidates take turns among these.
_CAUTIONS = (16, 3)
_MOST_SWEEPS = 2000


class DiscountedLSVI(LSVI):
    """Optimistic least-squares value iteration with one discounted head, iterated from the last.

    Approximate values need not improve from one plan to the next. So once the share `explore` of
    the budget is spent, plans without a bonus take turns with optimistic ones, and the last share
    `race` plays the best of them against each other. One-hot features need neither.

    `beta`, `ridge` and `discount` default to 0.3, 0.01 and 0.99. For one-hot features, whose
    values are exact, they are 1, 0.0001 and at least 1 − 1/(2·horizon).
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
        growth: float = 0.15,
        discount: float | None = None,
        explore: float = 0.3,
        race: float = 0.2,
    ) -> None:
        self.explore, self.race = number("explore", explore, 0, 1), number("race", race, 0, 1)
        spec, self._given = spec_of(env), (beta, ridge, discount)
        tabular = indicators_of(as_featurizer(featurizer, spec.num_actions)) is not None
        beta, ridge, discount = self._settings(spec, tabular)
        self.discount = number("discount", discount, 0, 1)
        require(
            discount < 1, "discount must be below 1. For undiscounted values use algo=lsvi_ucb."
        )
        super().__init__(env, featurizer, episodes, seed, steps, beta, ridge, growth, self.discount)
        for encoder in learned_parts(self.featurizer):
            encoder.share()  # One head reads one set of features.
        self._starts: dict[bool, nn.Module] = {}  # The last values, with and without optimism.
        self._race = Race()

    def _settings(self, spec: EnvSpec, tabular: bool) -> list[float]:
        """`beta`, `ridge` and `discount`: as given, or else as they suit the features."""
        usual = 0.3, 0.01, 0.99
        if tabular:
            usual = 1.0, 1e-4, 0.99 if spec.open_ended else max(0.99, 1 - 0.5 / spec.horizon)
        pairs = zip(self._given, usual, strict=True)
        return [default if given is None else given for given, default in pairs]

    def _round(self) -> Progress:
        sampler, race = self.sampler, self._race
        if self._table is not None or self._scale.uniform or sampler.spent < self.explore:
            return super()._round()
        turn = self._rounds % (1 + len(_CAUTIONS))
        if len(race.candidates) > 1 and sampler.spent >= 1 - self.race:
            candidate, scalars = race.most_promising(), {}
            episodes = max(1, round(self.race * sampler.budget / (2 * race.size)))
        elif turn == len(_CAUTIONS):
            return super()._round()
        else:
            plan = self._plan(Pessimism(self._scale, _CAUTIONS[turn]))
            self._starts[False], scalars = plan.head(), plan_scalars([plan])
            candidate = race.enter(self._greedy([self._starts[False]], frozen=True))
            episodes = self._batches.largest()
        rollout, _ = self._play(candidate.policy, min(episodes, sampler.remaining))
        race.record(candidate, sampler.uncut(rollout))
        return self._progress(scalars, rollout)

    def _explorer(self) -> tuple[Policy, dict[str, float]]:
        # Residuals of dense features are mostly bias, which does not average out along an episode.
        deviations = 1.0 if self._table is None else 1.5 / self.spec.horizon**0.5
        plan = self._plan(Optimism(self._scale, self.beta, self.sampler.episodes, deviations))
        self._starts[True] = plan.head()
        return self._greedy([self._starts[True]]), plan_scalars([plan])

    @property
    def policy(self) -> Policy:
        if self._race.candidates:
            return copy.deepcopy(self._race.ranked()[0].policy)
        caution = Pessimism(self._scale, _CAUTIONS[0] if self._table is None else 1)
        heads = [self._plan(caution, thorough=True).head()] if self.dataset.pieces else []
        return self._greedy(heads, frozen=True)

    def _plan(self, bonus: ScaledBonus, thorough: bool = False) -> Estimate:
        """Iterate from the last plan of the same kind, which needs fewer sweeps than a new one."""
        (regressor,) = self._store.regressors()
        last = self._starts.get(bonus.hopeful)
        sweeps = math.ceil((3 if thorough or last is None else 0.5) / (1 - self.discount)) + 6
        start = None if last is None else regressor.evaluate(last)
        return plan_discounted(regressor, bonus, self.discount, min(sweeps, _MOST_SWEEPS), start)

    def _new_store(self) -> Store:
        self._require_memory(2 + Race.size // 2, 0)
        if self._table is not None:
            return TableStore(self.dataset, self.ridge, self._table, self.spec.num_actions, 0)
        return PooledStore(self.dataset, self.ridge, self.featurizer)

    def _rebuild(self) -> None:
        super()._rebuild()
        self._starts = {}

    def state_dict(self) -> dict[str, Any]:
        own = {"starts": describe(self._starts), "candidates": self._race.state()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        device = self.featurizer.device
        self._starts = {key: head.to(device) for key, head in rebuild(state["starts"]).items()}
        self._race.restore(state["candidates"], self.featurizer)
