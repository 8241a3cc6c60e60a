"""LSVI-UCB (Jin, Yang, Wang and Jordan, 2019)."""

from collections.abc import Sequence

from torchlmdp.algorithms.lsvi import LSVI, plan_scalars
from torchlmdp.envs.base import Environment
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.planning.alike import most_shared
from torchlmdp.planning.bonuses import Bonus, Estimate, Optimism, Pessimism, TheoremBonus
from torchlmdp.planning.loops import plan_backward
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.stores import FeatureStore, Store, TableStore
from torchlmdp.policies.base import Policy


class LSVIUCB(LSVI):
    """Optimistic least-squares value iteration, with a head for each step.

    `beta` multiplies a bonus that is scaled to the rewards and their noise. With
    `schedule="theory"` the bonus is the theorem's instead, β·dH·√log(2dT/δ)·√(φᵀΛ⁻¹φ) on features
    as they are. A batch of episodes is at most `growth` times all those before it, so `growth=0`
    replans after every episode. With `share_steps`, one-hot features pool their counts over the
    steps for as long as the data shows no difference between them.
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
        self.schedule, self.share_steps = schedule, bool(share_steps)
        super().__init__(env, featurizer, episodes, seed, steps, beta, ridge, growth)

    def _explorer(self) -> tuple[Policy, dict[str, float]]:
        # Sharing is cheap for counts. Every other plan does without, to find steps that differ.
        share = self._table is not None and self._rounds % 2 == 1
        plan = self._plan(self._optimism(), share)
        return self._greedy([each.head() for each in plan]), plan_scalars(plan)

    @property
    def policy(self) -> Policy:
        plan = self._plan(Pessimism(self._scale), share=True)
        return self._greedy([each.head() for each in plan], frozen=True)

    def _plan(self, bonus: Bonus, share: bool) -> list[Estimate]:
        """An estimate for each step that has data, from the first."""
        return list(plan_backward(self._regressors(share), bonus))[::-1]

    def _regressors(self, share: bool) -> Sequence[Linear]:
        if not self.dataset.pieces:
            return []
        shared = self._store.shared() if share and self.share_steps else None
        return self._store.regressors() if shared is None else [shared] * self.spec.horizon

    def _optimism(self) -> Bonus:
        if self.schedule == "theory":
            return TheoremBonus(self._scale, self.beta, self.featurizer.dim, self.sampler.budget)
        return Optimism(self._scale, self.beta, self.sampler.episodes)

    def _new_store(self) -> Store:
        dataset, horizon = self.dataset, self.spec.horizon
        featurizer, states = self.featurizer, self.sampler.budget * horizon
        per_state = featurizer.width * featurizer.num_actions // featurizer.blocks
        shared = min(states, most_shared(horizon) / per_state) if self.share_steps else 0
        self._require_memory(horizon, states + 5 * shared)
        if self._table is not None:
            return TableStore(dataset, self.ridge, self._table, self.spec.num_actions, horizon)
        return FeatureStore(dataset, self.ridge, self.featurizer, self.schedule == "scaled")
