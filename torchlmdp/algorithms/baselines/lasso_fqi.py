"""A baseline: Lasso fitted Q-iteration (after Hao, Lattimore, Szepesvári and Wang, 2021)."""

import math
from collections.abc import Iterator

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.baselines.lasso import lasso_policy, names_by_step
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy


class LassoFQI(Algorithm):
    """Explore for the share `explore` of the budget, fit once, and commit for the rest.

    It needs the features to be well conditioned under `behaviour`, which is uniform by default.
    The penalty is `strength`·σ·√(2·log(2d)/n), where σ is the spread of the targets.

    Departures: every step's fit uses all the episodes, where the analysis gives each its own fold,
    and the penalty follows the targets' spread instead of its bound, H.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        strength: float = 0.5,
        explore: float = 1.0,
        behaviour: Policy | None = None,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._strength = number("strength", strength, above=True)
        share = number("explore", explore, 0, 1, above=True)
        self._exploring = math.ceil(share * self.sampler.budget)
        self._behaviour = behaviour or UniformPolicy(self.spec)
        self._committed: ValuePolicy | None = None
        self._require_fixed_features()
        # Every observation is stored. A Lasso holds one step's features and a standardised copy.
        self._require_room(frames=self.spec.horizon + 1, rows=2)

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        sampler, horizon = self.sampler, self.spec.horizon
        while sampler.remaining:
            batch = min(math.ceil(sampler.budget / 8), sampler.remaining)
            if (left := self._exploring - sampler.episodes) > 0:
                rollout = sampler.rollout(self._behaviour, min(batch, left))
                self.dataset.add(rollout.chunks)
            else:
                self._committed = self.policy
                rollout = sampler.rollout(self._committed, batch, keep_from=horizon)
            yield Progress(whole_episodes=rollout)

    def selected(self) -> dict[int, list[str]]:
        return names_by_step(self.policy)

    @property
    def policy(self) -> ValuePolicy:
        if self._committed is not None:
            return self._committed
        return lasso_policy(self.spec, self.dataset, self.featurizer, self._strength)
