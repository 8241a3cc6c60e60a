"""A baseline: epoch-wise optimistic Lasso (after Zhu, Wang and Lee, 2023)."""

from collections.abc import Iterator

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.baselines.lasso import lasso_policy, names_by_step
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.policies.greedy import ValuePolicy


class EpochLasso(Algorithm):
    """Refits each time that the episodes double, after a uniform first epoch.

    The bonus is `beta`·√(2·log(2d)/n) times the targets' range, and `strength` is as in `LassoFQI`.
    A bonus that is the same in every state leads nowhere in particular, so every policy must be
    exploratory.

    Departures: the bonus is the Lasso's error rate, with no confidence set behind it; values are
    clipped to the best target seen; and the final policy is a last fit without the bonus.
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
        beta: float = 0.3,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._strength, self._beta = number("strength", strength, above=True), number("beta", beta)
        self._require_fixed_features()
        # Every observation is stored. A Lasso holds one step's features and a standardised copy.
        self._require_room(frames=self.spec.horizon + 1, rows=2)

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        sampler = self.sampler
        while sampler.remaining:
            epoch = min(max(sampler.episodes, 8 * self.spec.num_actions), sampler.remaining)
            rollout = sampler.rollout(self._fit(self._beta), epoch)
            self.dataset.add(rollout.chunks)
            yield Progress(whole_episodes=rollout)

    def selected(self) -> dict[int, list[str]]:
        return names_by_step(self.policy)

    @property
    def policy(self) -> ValuePolicy:
        return self._fit(beta=0)

    def _fit(self, beta: float) -> ValuePolicy:
        return lasso_policy(self.spec, self.dataset, self.featurizer, self._strength, beta)
