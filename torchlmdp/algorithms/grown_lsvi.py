"""Grown LSVI: one discounted head, on conjunctions that grow where its Bellman errors are."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.lsvi import plan_scalars
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Crossed, Encoder, Featurizer
from torchlmdp.features.centred import centred
from torchlmdp.features.grown import conjunction_name
from torchlmdp.heads.grown import GrownQ
from torchlmdp.planning.bonuses import Curiosity, Estimate, ScaledBonus
from torchlmdp.planning.grown import GrownRidge, Term
from torchlmdp.planning.loops import plan_discounted
from torchlmdp.planning.race import Candidate, Race
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.states import SeenStates
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import Dithered, Restless, ValuePolicy
from torchlmdp.selection.conjunction_search import Literal
from torchlmdp.serialization import describe, rebuild

_LEAST_SHARE, _MOST_SHARE = 0.01, 0.04  # Of the budget, for one round. Rounds grow as it is spent.
_TURNS, _SWEEPS = 2, 8  # Of growth in a round, and of value iteration before each and after.
_STRAY = 0.1  # The share of uniform actions in an exploring episode.


class GrownLSVI(Algorithm):
    """Discounted LSVI on at most `terms` conjunctions of `depth` tests on the featurizer's columns.

    The conjunctions generalise, and a table of the observations seen corrects them. In the first
    share `explore` of the budget, plans are drawn to what is seldom tried. Then each plan also
    plays greedily, and in the last share `race` the best of them play against each other.
    """

    _one_head = _paced = True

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
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        require(
            isinstance(self.featurizer, Crossed),
            "GrownLSVI tests features of the state alone. Use featurizer=identity.",
        )
        self._require_fixed_features()
        self.terms, self.depth = whole("terms", terms), whole("depth", depth)
        self.explore, self.race = number("explore", explore, 0, 1), number("race", race, 0, 1)
        self.discount = number("discount", discount, 0, 1)
        require(discount < 1, "discount must be below 1.")
        self._scale = RewardScale(self.spec.horizon, self.spec.reward_range, self.discount)
        self._terms: list[Term] = []
        self._head: GrownQ | None = None
        self._race = Race()
        self._look_through(self._encoder)

    def run(self) -> Iterator[Progress]:
        if calibration := self._calibrate():
            self._scale.update(calibration)
            yield Progress(whole_episodes=calibration)
        while self.sampler.remaining:
            share = min(max(self.sampler.spent / 4, _LEAST_SHARE), _MOST_SHARE)
            if self._head is None and self.sampler.spent < share:
                yield Progress(whole_episodes=self._play(UniformPolicy(self.spec), share))
            elif len(self._race.candidates) > 1 and self.sampler.spent >= 1 - self.race:
                yield Progress(whole_episodes=self._try(self._race.most_promising(), share / 3))
            else:
                yield self._round(share)

    def _round(self, share: float) -> Progress:
        """Grow the terms and plan. Then explore around the plan, and unless it is early, try it."""
        if self._head is None:
            self._look_through(centred(self._encoder, self._first_observations()))
        early = self.sampler.spent < self.explore or self._scale.uniform
        plan = self._plan(Curiosity(self._scale) if early else ScaledBonus(self._scale), _TURNS)
        self._head, self._terms = self._head_of(plan), plan.fit.regressor.terms  # type: ignore
        greedy = self._greedy(self._head)
        explorer = Dithered(Restless(greedy, self._scale.spread() * (1 - self.discount)), _STRAY)
        played = [self._play(explorer, share if early else share / 2)]
        if not early and self.sampler.remaining:
            played.append(self._try(self._race.enter(greedy), share / 2))
        scalars = plan_scalars([plan]) | {"selection/conjunctions": len(self._terms)}
        return Progress(scalars, Rollout.joined(played))

    def _plan(self, bonus: ScaledBonus, turns: int) -> Estimate:
        """Iterate from the last plan, and grow the terms `turns` times on the way."""
        regressor = GrownRidge(self._states.read(), self._terms, self.discount)
        start = None if self._head is None else regressor.evaluate(self._head)
        random = np.random.default_rng([self.generator.initial_seed(), self.sampler.steps])
        plan = plan_discounted(regressor, bonus, self.discount, _SWEEPS, start)
        for _ in range(turns):
            regressor.grow(plan.fit, self.terms, self.depth, random)
            plan = plan_discounted(regressor, bonus, self.discount, _SWEEPS, plan.action_values)
        return plan

    def _play(self, policy: Policy, share: float) -> Rollout:
        """Spend `share` of the budget. Batches start small, as a plan may loop until it is cut."""
        sampler, played, size = self.sampler, [], 2
        first, spent = sampler.episodes, sampler.spent
        while size > 0 and sampler.remaining:
            played.append(sampler.rollout(policy, min(size, sampler.remaining)))
            count = sampler.episodes - first
            size = min(4 * size, math.floor(count * share / (sampler.spent - spent)) - count)
        rollout = Rollout.joined(played)
        self.dataset.extend(rollout.pieces)
        self._scale.update(rollout)
        self._require_storage()
        return rollout

    def _try(self, candidate: Candidate, share: float) -> Rollout:
        rollout = self._play(candidate.policy, share)
        self._race.record(candidate, self.sampler.uncut(rollout))
        return rollout

    @property
    def policy(self) -> Policy:
        if self._race.candidates:
            return copy.deepcopy(self._race.ranked()[0].policy)
        if not self.dataset.pieces:
            return self._greedy()
        return self._greedy(self._head_of(self._plan(ScaledBonus(self._scale), 0)))

    @property
    def _encoder(self) -> Any:
        return self.featurizer.encoder

    def _look_through(self, view: Encoder) -> None:
        self._view = view
        self._states = SeenStates(self.dataset, view, self.spec.num_actions)

    def _first_observations(self) -> torch.Tensor:
        return torch.cat([piece.observations for piece in self.dataset.pieces])

    def _head_of(self, plan: Estimate) -> Any:
        return plan.head().to(self.featurizer.device)

    def _greedy(self, *heads: GrownQ) -> ValuePolicy:
        featurizer = Crossed(copy.deepcopy(self._view), self.spec.num_actions)
        featurizer.requires_grad_(False).eval()
        return ValuePolicy(self.spec, featurizer, heads, stationary=True)

    def selected(self) -> dict[int, list[str]]:
        """The conjunctions of `policy`, with those first that move its values most."""
        heads: Any = self.policy.heads
        used = heads[0].conjunctions() if heads else []
        return {0: list(dict.fromkeys(conjunction_name(own, self._view) for own in used))}

    def warnings(self) -> list[str]:
        return super().warnings() or self._scale.warnings(self.sampler.episodes)

    def state_dict(self) -> dict[str, Any]:
        own = describe({"view": self._view, "head": self._head, "terms": self._terms})
        own |= {"scale": self._scale.state(), "candidates": self._race.state()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        device = self.featurizer.device
        self._look_through(rebuild(state["view"], self.featurizer).to(device))
        self._head = None if state["head"] is None else rebuild(state["head"]).to(device)
        self._terms = [
            Term(tuple(Literal(*test) for test in tests), action)
            for tests, action in state["terms"]
        ]
        self._scale.restore(state["scale"])
        self._race.restore(state["candidates"], self.featurizer)
