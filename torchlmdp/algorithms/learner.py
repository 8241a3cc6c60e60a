"""The one learner by least-squares value iteration. It needs no environment and no budget."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.iteration import Bonus, Estimate, Pessimism
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.planning.exploration import Optimism, UpperBound
from torchlmdp.planning.race import Candidate, Race
from torchlmdp.planning.reward_scale import RewardScale, terminal_value
from torchlmdp.planning.schedule import BatchSize, Schedule
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import Dithered, ValuePolicy
from torchlmdp.policies.inverse_gap import inverse_gap_draw
from torchlmdp.representation.base import Representation, Update, frozen_copy
from torchlmdp.serialization import describe, rebuild

_MOST_SWEEPS = 2000
# A bonus for each term cannot see that two were always taken together. Uniform draws part them.
_TERM_EPSILON = 0.06
# After n steps, `act` gives up the rewards' mean deviation once in this times √n draws.
_SHARPNESS = 8.0


class Round(NamedTuple):
    """What is played until the next update: `policy`, with a share `epsilon` of uniform actions.

    With `judged`, its episodes count for it in the race. `scalars` describe the plan behind it.
    """

    policy: Policy
    size: BatchSize
    epsilon: float = 0.0
    judged: bool = False
    stop: int | None = None  # Where an episode had better be cut, if only steps are counted.
    scalars: Mapping[str, float] = {}


class Learner:
    """An `LSVIHead` on a `representation`, whose features may change as it learns.

    Play the `round`, by `act` or by its `behaviour`. Give the transitions to `observe`, and call
    `update`.

    Approximate values need not improve from one plan to the next. So unless they are exact, greedy
    plans alternate with exploring ones once the returns differ, and `policy` is the one that has
    played best. With `share_steps`, steps that appear to be alike pool their data.
    """

    def __init__(
        self, spec: EnvSpec, representation: Representation, share_steps: bool = True
    ) -> None:
        self.spec, self.representation, self._share_steps = spec, representation, share_steps
        self.dataset, self.schedule, self.race = Dataset(), Schedule(), Race()
        known = spec.reward_range
        self.scale = RewardScale(spec.horizon, None, known is not None, *known or ())
        # The tests of inputs and models read an action's nearest levels, so they get exact ones.
        self._uniform = UniformPolicy(spec, on_levels=True)
        self.round = Round(self._uniform, BatchSize(1, math.inf))
        self._heads: dict[bool, LSVIHead] = {}  # With and without optimism. Each goes on as it was.
        self._planned_at = 0  # The dataset's chunks at that time.

    @property
    def behaviour(self) -> Policy:
        """The exploring policy. It lasts until the next update."""
        policy, epsilon = self.round.policy, self.round.epsilon
        if epsilon and isinstance(policy, ValuePolicy):
            policy = self.representation.traits.exploration.player(policy, self._outlook)
        return Dithered(policy, epsilon) if epsilon else policy

    def act(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        legal: Tensor | None = None,
        candidate: Policy | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Actions near those of `behaviour`, or of a race's `candidate`, and their propensities.

        Every legal action has some probability, so that a log of them can judge another policy.
        """
        policy, epsilon = (candidate, 0.0) if candidate else (self.round.policy, self.round.epsilon)
        if isinstance(policy, ValuePolicy):
            values = policy._values(observations, min(step, policy.spec.horizon - 1)).cpu()
            sharpness = self._sharpness
        else:
            values, sharpness = torch.zeros(len(observations), self.spec.num_actions), 1.0
        return inverse_gap_draw(
            values.double(), sharpness, epsilon, generator, legal, self.spec.terms
        )

    @cached_property
    def _sharpness(self) -> float:
        """The rewards' range would not do as their unit, since one windfall sets it."""
        rewards = self.dataset.column("rewards").double()
        deviation = float((rewards - rewards.mean()).abs().mean()) or self.scale.spread()
        return _SHARPNESS * len(rewards) ** 0.5 / deviation

    def observe(self, rollout: Rollout, returns: Iterable[float] = ()) -> None:
        """Store transitions. `returns` are of the episodes that `behaviour` played whole."""
        self.dataset.add(rollout.chunks)
        self.scale.update(rollout)
        vars(self).pop("_sharpness", None)
        if self.round.judged:
            self.race.record(self.round.policy, returns)

    def update(self) -> Progress:
        """Learn from what was observed, and choose the next `round`."""
        features, dataset, schedule = self.representation, self.dataset, self.schedule
        played, update = self.round, Update()
        schedule.rounds += 1
        if len(self.race.candidates) > 1 and schedule.races(features.traits.settings):
            size = schedule.race_size(dataset, features.traits.settings)
            self.round = Round(self.race.most_promising().policy, size, judged=True)
            return Progress(dict(played.scalars))
        if features.ready or schedule.past(features.traits.warm_up) or not features.waits(dataset):
            update = features.update(dataset, self._replan)
        if update.changed:
            self._heads = {}
        if features.traits.exact:
            self.race.clear()
        if not features.ready:
            self.round = Round(self._uniform, schedule.uniform_size(dataset))
        elif self._evaluates:
            head, scalars = self._planned(self._bonus())
            size = schedule.size(dataset, features.traits.settings)
            self.round = Round(features.policy(head, True), size, judged=True, scalars=scalars)
        else:
            self.round = self._exploring_round(update.changed)
        self._planned_at = len(dataset.chunks)
        return Progress({**played.scalars, **update.scalars}, histograms=update.histograms)

    @property
    def policy(self) -> ValuePolicy:
        """A frozen snapshot of the best policy so far. Reading it does not affect the learning."""
        if self.race.candidates:
            return frozen_copy(self.race.winner().policy)
        features = self.representation
        if not (self.dataset.chunks and features.ready):
            return ValuePolicy(self.spec, frozen_copy(features.featurizer), [])
        head = self._head(optimistic=False).snapshot()
        self._fit(head, self._greedy_bonus, self._share_steps, warm=False)
        return features.policy(head, True)

    @property
    def _early(self) -> bool:
        return self.schedule.early(self.representation.traits.settings) or self.scale.uniform

    @property
    def _evaluates(self) -> bool:
        """Whether the next round plays a greedy plan, for the race."""
        return not (self.representation.traits.exact or self._early or self.schedule.rounds % 2)

    @property
    def _greedy_bonus(self) -> Bonus:
        return Pessimism(self.representation.traits.pessimism)

    def _bonus(self) -> Bonus:
        """What the next round's plan adds to its values."""
        if self._evaluates:
            return self._greedy_bonus
        traits = self.representation.traits
        beta, episodes = traits.settings.beta, self.dataset.episodes
        return traits.exploration.bonus(self._outlook, beta, episodes, self._early)

    @property
    def _outlook(self) -> RewardScale:
        """The rewards' scale, over the horizon that the head plans for."""
        traits = self.representation.traits
        discount = None if traits.horizon else traits.settings.discount
        return replace(self.scale, horizon=traits.horizon or self.spec.horizon, discount=discount)

    def _head(self, optimistic: bool) -> LSVIHead:
        """The latest head of that kind, or else of the other, or else a new one."""
        known = self._heads.get(optimistic, self._heads.get(not optimistic))
        return self.representation.head() if known is None else known

    def _fit(self, head: LSVIHead, bonus: Bonus, share: bool, warm: bool) -> list[Estimate]:
        regressors = self.representation.regressors(self.dataset, share)
        if head.horizon is not None:
            return head.fit(regressors, bonus=bonus)
        # Going on from the last plan of the same kind takes fewer sweeps than a new one does.
        needed = math.ceil((0.5 if warm else 3) / (1 - head.discount)) + 6
        sweeps = self.representation.traits.sweeps or min(needed, _MOST_SWEEPS)
        terminal = 0.0
        if not self.representation.traits.clock:
            terminal = terminal_value(self.dataset, head.discount, isinstance(bonus, UpperBound))
        return head.fit(regressors, bonus=bonus, sweeps=sweeps, terminal_value=terminal)

    def _refit(self, bonus: Bonus, share: bool = False) -> tuple[LSVIHead, list[Estimate]]:
        optimistic = isinstance(bonus, UpperBound)
        head, warm = self._head(optimistic).snapshot(), optimistic in self._heads
        plan, self._heads[optimistic] = self._fit(head, bonus, share, warm), head
        return head, plan

    def _replan(self, greedy: bool = False) -> list[Estimate]:
        return self._refit(self._greedy_bonus if greedy else self._bonus())[1]

    def _planned(self, bonus: Bonus) -> tuple[LSVIHead, dict[str, float]]:
        # A plan that does without sharing finds the steps that differ.
        shares = self.representation.traits.sharing == "alternate" and self.schedule.rounds % 2 == 1
        head, plan = self._refit(bonus, self._share_steps and shares)
        return head, plan_scalars(plan)

    def _exploring_round(self, changed: bool) -> Round:
        features, dataset, scale = self.representation, self.dataset, self.scale
        exploration, (head, scalars) = features.traits.exploration, self._planned(self._bonus())
        policy, size = (
            features.policy(head, False),
            self.schedule.size(dataset, features.traits.settings),
        )
        epsilon = exploration.epsilon or _TERM_EPSILON * (self.spec.terms is not None)
        # With more uniform actions no two episodes are alike, and without a bonus none is wasted.
        if isinstance(exploration, Optimism) and epsilon * self.spec.horizon < 1:
            fresh = 0.0 if changed else self._freshness(policy)
            size = self.schedule.paced(size, self.round.size, fresh)
        # No cut is needed where mishaps end episodes, or wise before a better reward is known.
        cuts = exploration.cut < scale.longest and scale.low < scale.high
        stop = int(exploration.cut) if cuts and not dataset.column("terminated").any() else None
        return Round(policy, size, epsilon, False, stop, scalars)

    def _freshness(self, policy: ValuePolicy) -> float:
        """The latest transitions' leverages now, over what each would have if it had come alone."""
        played, chunks = self.round.policy, self.dataset.chunks[self._planned_at :]
        if not (isinstance(played, ValuePolicy) and chunks):
            return 1.0
        before, after = _leverages(played, chunks), _leverages(policy, chunks)
        return float(after.sum()) / (float((1 / (1 + 1 / before)).sum()) or 1.0)

    def state(self, *callers: Any) -> dict[str, Any]:
        """All that it needs to go on, as tensors and plain values.

        It also holds any records of the `callers`, in which its policies keep their identity.
        """
        policy, size, *rest, scalars = self.round
        return {
            "experience": self.dataset.state(),
            "scale": asdict(self.scale),
            "counters": [self.schedule.rounds, self.schedule.episodes, self._planned_at],
            "representation": self.representation.state(),
            # Described together, a candidate that is playing stays one policy.
            "policies": describe([self._heads, self.race.candidates, policy, *callers]),
            "round": [list(size), *rest, dict(scalars)],
        }

    def restore(
        self, state: Mapping[str, Any], featurizer: nn.Module | None, device: torch.device
    ) -> list[Any]:
        """The inverse of `state`, which returns the callers' records.

        Any modules of the user's are copied from `featurizer`. A state without a representation
        has its features fitted again from its data.
        """
        self.dataset.restore(state["experience"])
        self.scale = replace(self.scale, **state["scale"] | {"horizon": self.spec.horizon})
        self.schedule.rounds, self.schedule.episodes, self._planned_at = state["counters"]
        heads, candidates, policy, *callers = rebuild(state["policies"], featurizer)
        self._heads = {optimistic: head.to(device) for optimistic, head in heads.items()}
        self.race.candidates = [Candidate(each.to(device), returns) for each, returns in candidates]
        if policy is not None:
            size, *rest = state["round"]
            self.round = Round(policy.to(device), BatchSize(*size), *rest)
        if state["representation"] is not None:
            self.representation.restore(state["representation"])
        elif self.dataset.chunks and not isinstance(policy, UniformPolicy):
            self.representation.update(self.dataset, self._replan)
            self._planned_at = len(self.dataset.chunks)
        return callers


@torch.no_grad()
def _leverages(policy: ValuePolicy, chunks: Sequence[Transitions]) -> Tensor:
    found = []
    for chunk in chunks:
        steps = 0 * chunk.steps if policy.stationary else chunk.steps
        observations, actions = chunk.observations, chunk.actions.view(len(chunk), -1)
        for step, rows in enumerate(steps.argsort().split(steps.bincount().tolist())):
            found.append(policy._leverages(observations[rows], step).cpu().gather(1, actions[rows]))
    return torch.cat(found)


def plan_scalars(plan: Sequence[Estimate]) -> dict[str, float]:
    """For the dashboard: the bonus at the mean leverage, the Bellman error and log det(Λ/λ)."""
    count = bonus = squares = 0.0
    regressors = dict.fromkeys(estimate.fit.regressor for estimate in plan)
    information = {regressor: regressor.information() for regressor in regressors}
    for estimate in plan:
        regressor = estimate.fit.regressor
        rows, (_, freedom) = float(regressor.rows.counts.sum()), information[regressor]
        bonus += rows * float(estimate.confidence.bonus(torch.tensor(freedom / rows)))
        squares += float(regressor.squared_errors(estimate.fit) @ regressor.rows.counts)
        count += rows
    return {
        "lsvi/bonus": bonus / count,
        "lsvi/bellman_error": (squares / count) ** 0.5,
        "lsvi/log_determinant": sum(size for size, _ in information.values()),
    }
