"""The one learner by least-squares value iteration. It needs no environment and no budget."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.planning.batches import Batch, largest_batch, next_size
from torchlmdp.planning.bonuses import Estimate, Pessimism, ScaledBonus
from torchlmdp.planning.loops import plan_backward, plan_discounted
from torchlmdp.planning.race import Candidate, Race
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import Dithered, Restless, ValuePolicy
from torchlmdp.policies.inverse_gap import inverse_gap_draw
from torchlmdp.representation.base import Representation, frozen_copy
from torchlmdp.serialization import describe, rebuild

_MOST_SWEEPS = 2000
_UNIFORM_SHARE = 0.02  # Of the budget: the most that one batch of uniform play may take.
# A bonus for each term cannot see that two were always taken together. Uniform draws part them.
_TERM_EPSILON = 0.06
# After n steps, `act` gives up the rewards' mean deviation once in this times √n draws.
_SHARPNESS = 8.0


class Turn(NamedTuple):
    """What is played until the next update: `policy`, with a share `epsilon` of uniform actions.

    With `judged`, its episodes count for it in the race. `scalars` describe the plan behind it.
    """

    policy: Policy
    batch: Batch
    epsilon: float = 0.0
    judged: bool = False
    stop: int | None = None  # Where an episode had better be cut, if only steps are counted.
    scalars: Mapping[str, float] = {}


class Learner:
    """Least-squares value iteration on a `representation`, whose features may change as it learns.

    Play about a `batch`, by `act` or by its `behaviour`. Give the transitions to `observe`, and
    call `update`.

    Exploring plans are optimistic. Approximate values need not improve from one plan to the next,
    so where the representation's values are not exact, greedy plans take turns with them once the
    rewards have shown some difference. Those plans race: `policy` is the one that has played best.
    With `share_steps`, heads for each step pool their data while the steps appear to be alike.
    """

    def __init__(
        self, spec: EnvSpec, representation: Representation, share_steps: bool = True
    ) -> None:
        self.spec, self.representation, self.dataset = spec, representation, Dataset()
        self.scale, self.race = RewardScale(spec.horizon, spec.reward_range), Race()
        self._share_steps = share_steps
        self._rounds, self._wanted, self._planned_at = 0, 1, 0
        self._spent: float | None = None
        self.turn = Turn(UniformPolicy(spec), Batch(1, math.inf))

    @property
    def behaviour(self) -> Policy:
        """The exploring policy. It lasts until the next update."""
        policy: Any = self.turn.policy
        tuning, epsilon = self.representation.tuning, self.turn.epsilon
        if epsilon and tuning.restless:
            policy = Restless(policy, self.scale.spread() * (1 - tuning.discount))
        return Dithered(policy, epsilon) if epsilon else policy

    @property
    def batch(self) -> Batch:
        """How much it wants to see before the next update."""
        return self.turn.batch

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
        policy, epsilon = (candidate, 0.0) if candidate else (self.turn.policy, self.turn.epsilon)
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
        self.dataset.add(rollout.pieces)
        self.scale.update(rollout)
        vars(self).pop("_sharpness", None)
        if self.turn.judged:
            self.race.record(self.turn.policy, returns)

    def update(self, spent: float | None = None) -> Progress:
        """Learn from what was observed, and choose the next `behaviour`.

        `spent` is the share of the budget that is used, if there is a budget.
        """
        representation, played = self.representation, self.turn
        self._rounds, self._spent = self._rounds + 1, spent
        if self._final_race():
            self.turn = self._rematch(self.representation.tuning.race / (2 * Race.size))
            return Progress(dict(played.scalars))
        representation.update(self.dataset, self._replan, spent or 0.0)
        if not representation.tuning.cautions:
            self.race.clear()
        self.turn = self._next_turn()
        self._planned_at = len(self.dataset.pieces)
        scalars = {**played.scalars, **representation.scalars}
        if (information := representation.log_determinant()) is not None:
            scalars["lsvi/log_determinant"] = information
        return Progress(scalars, histograms=representation.histograms)

    @property
    def policy(self) -> ValuePolicy:
        """A frozen snapshot of the best policy so far. Reading it does not affect the learning."""
        if self.race.candidates:
            return frozen_copy(self.race.winner().policy)
        if not (self.dataset.pieces and self.representation.ready):
            return self._greedy([], frozen=True)
        caution = next(iter(self.representation.tuning.cautions), 1)
        return self._greedy(self.plan(Pessimism(self._scale(), caution), final=True), frozen=True)

    def plan(self, bonus: ScaledBonus, share: bool = False, final: bool = False) -> list[Estimate]:
        """An estimate for each step from the first, or the one that serves all steps.

        With `share`, steps that are alike pool their data. A `final` plan does so too, iterates for
        longer, and leaves no trace.
        """
        representation, dataset = self.representation, self.dataset
        if representation.horizon is not None:
            pools = self._share_steps and (share or final)
            if pools and (shared := representation.shared(dataset)) is not None:
                regressors = [shared] * representation.horizon
            else:
                regressors = [representation.regressor(dataset, x) for x in range(dataset.depth)]
            return list(plan_backward(regressors, bonus))[::-1]
        regressor, tuning = representation.regressor(dataset, None), representation.tuning
        start, warm = representation.starts.values(regressor, bonus.hopeful)
        # Going on from the last plan of the same kind takes fewer sweeps than a new one does.
        reach = (0.5 if warm and not final else 3) / (1 - tuning.discount)
        sweeps = tuning.sweeps or min(math.ceil(reach) + 6, _MOST_SWEEPS)
        estimate = plan_discounted(
            regressor, bonus, tuning.discount, sweeps, start, tuning.trace, tuning.greedy_traces
        )
        if not final:
            representation.starts.keep(estimate, bonus.hopeful)
        return [estimate]

    def _replan(self, cautious: bool = False) -> list[Estimate]:
        return self.plan(Pessimism(self._scale()) if cautious else self._bonus())

    def _scale(self) -> RewardScale:
        horizon, tuning = self.representation.horizon, self.representation.tuning
        self.scale.look_ahead(horizon or self.spec.horizon, None if horizon else tuning.discount)
        return self.scale

    def _bonus(self) -> ScaledBonus:
        """That of the coming turn."""
        tuning = self.representation.tuning
        turn = self._rounds % (1 + len(tuning.cautions))
        early = self._spent is not None and self._spent < tuning.explore
        searching = early or self.scale.uniform
        if not searching and turn < len(tuning.cautions):
            return Pessimism(self._scale(), tuning.cautions[turn])
        beta = tuning.beta if searching or tuning.lasting or self._spent is None else 0.0
        return tuning.optimism(self._scale(), beta, self.dataset.episodes)

    def _next_turn(self) -> Turn:
        tuning, dataset, spent = self.representation.tuning, self.dataset, self._spent or 0.0
        if not self.representation.ready:
            growth = min(1.0, _UNIFORM_SHARE / spent) if spent else 1.0
            size = max(1, int(growth * dataset.episodes))
            return Turn(UniformPolicy(self.spec), Batch(size, growth * dataset.transitions))
        batch = largest_batch(dataset.episodes, dataset.transitions, tuning.growth, spent)
        bonus = self._bonus()
        if not bonus.hopeful:
            plan = self.plan(bonus)
            return Turn(
                self._greedy(plan, frozen=True), batch, 0.0, True, scalars=plan_scalars(plan)
            )
        if self._spent is None and len(self.race.candidates) > 1 and self._rounds // 3 % 2:
            # With no budget there is no final race, so the candidates play now and then.
            return Turn(self.race.most_promising().policy, batch, judged=True)
        policy, scalars = self._explorer(bonus)
        epsilon = tuning.epsilons[self._rounds % len(tuning.epsilons)]
        if self.spec.terms is not None:
            epsilon = epsilon or _TERM_EPSILON
        if epsilon * self.spec.horizon < 1:  # With more uniform actions, no two episodes are alike.
            played = min(self._wanted, self.turn.batch.episodes)
            self._wanted = next_size(played, self.representation.freshness(self._planned_at))
            batch = batch._replace(episodes=min(self._wanted, batch.episodes))
        return Turn(policy, batch, epsilon, False, self._stop(), scalars)

    def _stop(self) -> int | None:
        """Where to cut exploring episodes, which a poor policy would fill with one mishap.

        There is no need where mishaps end episodes. And until the rewards differ, the way to a
        better one may be long.
        """
        stop, scale = self.representation.tuning.cut, self.scale
        if stop >= scale.longest or scale.low == scale.high:
            return None
        return None if self.dataset.column("terminated").any() else int(stop)

    def _explorer(self, optimism: ScaledBonus) -> tuple[Policy, dict[str, float]]:
        # Sharing is cheap for counts. Every other plan does without, to find steps that differ.
        plan = self.plan(optimism, share=self.representation.tabular and self._rounds % 2 == 0)
        return self._greedy(plan), plan_scalars(plan)

    def _final_race(self) -> bool:
        late = self._spent is not None and self._spent >= 1 - self.representation.tuning.race
        return late and len(self.race.candidates) > 1

    def _rematch(self, share: float) -> Turn:
        """The most promising candidate plays for `share` of the budget."""
        growth, dataset = share / (self._spent or 1.0), self.dataset
        batch = Batch(max(1, round(growth * dataset.episodes)), growth * dataset.transitions)
        return Turn(self.race.most_promising().policy, batch, judged=True)

    def _greedy(self, plan: list[Estimate], frozen: bool = False) -> ValuePolicy:
        stationary = self.representation.horizon is None
        return self.representation.policy([each.head() for each in plan], stationary, frozen)

    def state(self, *callers: Any) -> dict[str, Any]:
        """All that it needs to go on, as tensors and plain values.

        It also holds any records of the `callers`, in which its policies keep their identity.
        """
        policy, batch, *rest, scalars = self.turn
        return {
            "experience": self.dataset.state(),
            "scale": self.scale.state(),
            "counters": [self._rounds, self._wanted, self._planned_at],
            "representation": self.representation.state(),
            # Described together, a candidate that is playing stays one policy.
            "policies": describe([self.race.candidates, policy, *callers]),
            "turn": [list(batch), *rest, dict(scalars)],
        }

    def restore(
        self, state: Mapping[str, Any], featurizer: nn.Module | None, device: torch.device
    ) -> list[Any]:
        """The inverse of `state`, which returns the callers' records.

        Any modules of the user's are copied from `featurizer`.
        """
        self.dataset.restore(state["experience"])
        self.scale.restore(state["scale"])
        self._rounds, self._wanted, self._planned_at = state["counters"]
        self.representation.restore(state["representation"], self.dataset)
        candidates, policy, *callers = rebuild(state["policies"], featurizer)
        self.race.candidates = [Candidate(each.to(device), returns) for each, returns in candidates]
        if policy is not None:
            batch, *rest = state["turn"]
            self.turn = Turn(policy.to(device), Batch(*batch), *rest)
        return callers


def plan_scalars(estimates: Iterable[Estimate]) -> dict[str, float]:
    """A plan's mean bonus and Bellman error, for the dashboard."""
    sums: Tensor = torch.stack([each.sums() for each in estimates]).sum(0)
    count, bonus, squares = sums.tolist()
    return {"lsvi/bonus": bonus / count, "lsvi/bellman_error": (squares / count) ** 0.5}
