"""POEM for long tasks: one emulator and one cover for all steps."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.explorer import MOST_MOVES, Explorer, count_moves
from torchlmdp.algorithms.poem_planning import Reward, checked_rewards
from torchlmdp.envs.base import Environment
from torchlmdp.errors import require, whole
from torchlmdp.features.base import Crossed, Encoder, Featurizer
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.policies.base import Mixture, Policy, RollIn, UniformPolicy
from torchlmdp.policies.planned import PlannedPolicy
from torchlmdp.representation.relevance import named_reasons

_OUT_OF_REACH = (
    "The reward is the same wherever exploration has been, so the plan has nothing to head for. "
    "If it pays somewhere else, raise the budget."
)


class DiscountedPOEM(Algorithm):
    """Reward-free exploration by the covers of a `CoverHead`, and then planning for any reward.

    It suits long episodes whose state has up to about six dimensions, however it is observed. While
    it explores, each action is held for `hold` steps: by default a hundredth of the horizon, at
    most 8, and 1 on a grid. The emulator has at most so many `anchors`.
    """

    _one_head, _paced, _lists_actions = True, True, False

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        hold: int | None = None,
        anchors: int = 4000,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        spec, features = self.spec, self.featurizer
        require(
            isinstance(features, Crossed) and not grown_parts(features),
            "DiscountedPOEM needs fixed or learned features of the state alone. Use "
            "featurizer=identity, mlp or cnn.",
        )
        require(
            spec.terms is None or (count_moves(spec) <= MOST_MOVES and not spec.masked),
            "DiscountedPOEM tries three levels of each entry of an action, in every combination, "
            "so it takes at most four entries, and no mask on them. Use +exp=auto.",
        )
        options = None if hold is None else whole("hold", hold), whole("anchors", anchors)
        for part in learned_parts(features):
            part.share()
        encoder: Any = features.encoder
        self.explorer = Explorer(spec, encoder, self.dataset, seed, *options)
        self._cover: Mixture | None = None

    def explore(self) -> None:
        """Spend the budget on covers. The reward is never read."""
        for _ in self.run():
            pass

    def run(self) -> Iterator[Progress]:
        while self.sampler.remaining:
            rollout, self._cover = self.explorer.play(self.sampler), None
            self.dataset.add(rollout.chunks)
            yield replace(self.explorer.update(self.sampler), whole_episodes=rollout)

    def plan(self, reward: Reward | None = None) -> PlannedPolicy:
        """The best policy for the environment's reward, or for `reward`.

        `reward(observations, actions, step)` is as for `POEM`, but the step is always 0. The
        policy's `value` is its predicted discounted return. If `in_reach` is false, it warns.
        """
        policy = self._plan_for(reward)
        if not policy.in_reach:
            warnings.warn(_OUT_OF_REACH, stacklevel=2)
        return policy

    def cover(self, step: int | None = None) -> Policy:
        """A mixture that spreads over all that can be reached, and acts uniformly from `step` on.

        By default that is half of the horizon.
        """
        if self._cover is None:
            self._require_head()
            cover = self.explorer.head.cover()
            self._cover = Mixture(self.explorer.policies(cover.policies), cover.weights.float())
        return RollIn(
            self._cover, self.spec.horizon // 2 if step is None else whole("step", step, 0)
        )

    def covers(self) -> dict[int, Policy]:
        return {self.spec.horizon // 2: self.cover()} if self.explorer.head else {}

    @property
    def policy(self) -> Policy:
        return self._plan_for(None) if self.explorer.head else UniformPolicy(self.spec)

    def kept_inputs(self) -> dict[str, str]:
        entries = self.explorer.entries
        return {} if entries is None else named_reasons(self.explorer.kept, entries)

    def choices(self) -> list[str]:
        return [
            *super().choices(),
            f"It explored with actions held for {self.explorer.hold} steps.",
        ]

    def warnings(self) -> list[str]:
        return [] if getattr(self.policy, "in_reach", False) else [_OUT_OF_REACH]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"explorer": self.explorer.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.explorer.restore(state["explorer"])
        self._cover = None

    def _require_head(self) -> None:
        require(self.explorer.head, "There is nothing to plan on. Call explore() first.")

    def _plan_for(self, reward: Reward | None) -> PlannedPolicy:
        self._require_head()
        if reward is None:
            return self.explorer.plan(self.dataset.column("rewards"))
        paid, batches = checked_rewards(self.spec, reward), self.dataset.batches(None)
        return self.explorer.plan(torch.cat([paid(replace(x, steps=0 * x.steps)) for x in batches]))
