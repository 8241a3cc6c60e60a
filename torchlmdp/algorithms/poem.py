"""POEM with practical defaults: emulators and Greedy Cover over stored transitions."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.poem_planning import Plan, Reward, plan_for_reward
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.features.grown import GrownConjunctions, grown_parts
from torchlmdp.features.observed import computes_as
from torchlmdp.heads.cover import Cover
from torchlmdp.matrices.checks import Backend, checked_backend
from torchlmdp.migrations import current_state
from torchlmdp.planning.growth import grow_for_dynamics
from torchlmdp.policies.base import Mixture, Policy, RollIn, UniformPolicy
from torchlmdp.representation.separate import SeparateSteps
from torchlmdp.representation.state_table import StateTable, find_table
from torchlmdp.serialization import describe, rebuild
from torchlmdp.training.encoders import train_encoders, training_figures
from torchlmdp.training.trainer import PathPoint

_MOST_STEPS_KEPT = 4  # Of each roll-in, before the step that it explores.
_ROLL_IN_BYTES = 1.25e9  # Fewer steps are kept if their observations would take more.
_MOST_LISTED = 2**19  # With more conjunctions than this, it grows those that it needs,
_GROWN_WIDTH = 2048  # and at most so many.
_FIRST_POOLED = 2  # By this step, even a state that takes two moves to return to has recurred.


class POEM(Algorithm):
    """Reward-free exploration by policy covers (Golowich, Moitra and Rohatgi), then planning.

    `explore` spends the budget and never reads the reward. `plan` spends nothing, so one
    exploration serves many rewards. A policy covers an anchor when it gives it `share` of the best
    probability that any policy does. `max_policies` caps each cover, by default at what its
    episodes can sample. `backend` solves the emulator's program.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        share: float = 0.5,
        max_policies: int | None = None,
        backend: Backend = "torch",
    ) -> None:
        self._too_many = computes_as(featurizer, Conjunctions) and featurizer.width > _MOST_LISTED
        if isinstance(featurizer, Conjunctions) and self._too_many:
            grown = GrownConjunctions(featurizer.space, _GROWN_WIDTH, featurizer.depth)
            featurizer = grown.to(featurizer.device)
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._share = number("share", share, 0, 1, above=True)
        self._max_policies = None if max_policies is None else whole("max_policies", max_policies)
        budget, horizon, actions = self.sampler.budget, self.spec.horizon, self.spec.num_actions
        require(
            budget >= 2 * actions * horizon,
            f"{self.sampler.limit} is too small: POEM tries each of {actions} actions at each of "
            f"{horizon} steps, so it needs at least {2 * actions * horizon}, and usually 20 to 40 "
            "times that. Raise episodes, or use algo=lsvi_discounted for a long horizon.",
        )
        self._steps_kept = self._fit_in_memory()
        self._separate = SeparateSteps(
            self.spec, self.featurizer, self.dataset, checked_backend(backend)
        )
        self._pooling = True  # Until the steps are found to differ.
        self._pooled_columns: list[int] = []
        self._covers: dict[int, Policy] = {0: UniformPolicy(self.spec)}
        self._step = 0  # The next step to explore.
        self._depths: list[int] = []  # How many steps each finished sweep reached.
        self._planned: tuple[int, Plan] | None = None  # With the episodes that it was made on.

    def explore(self) -> None:
        """Spend the budget on a cover for every step."""
        for _ in self.run():
            pass

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        while self.sampler.remaining:
            step, episodes = self._step, self._next_episodes()
            # Acting uniformly at step + 1 too gives that step the samples of the published method,
            # which rolls in two steps ahead, at no cost in episodes.
            rollout = self.sampler.rollout(
                self.cover(step), episodes, stop=step + 2, keep_from=step - self._steps_kept
            )
            self.dataset.add(rollout.chunks)
            if step == 0:
                self._separate.start_sweep()
            data = StepData(self.dataset, self.featurizer, step)
            paths = self._learn_features(data)
            if step + 1 < self.spec.horizon and len(data) and not data.ended.all():
                scalars = self._cover_next_step(data, episodes)
                self._step += 1
            else:  # No episode goes further, so what is left of the budget starts another sweep.
                scalars = {}
                self._depths.append(step + 1)
                self._step = 0
            losses, histograms = training_figures(paths)
            yield Progress(losses, step=step, by_step=scalars, histograms=histograms)

    def cover(self, step: int) -> Policy:
        """A mixture that reaches every state it can at `step`, and acts uniformly from there on."""
        require(step in self._covers, f"Step {step} has no cover: no episode has explored it.")
        return RollIn(self._covers[step], step)

    def covers(self) -> dict[int, Policy]:
        return {step: self.cover(step) for step in self._covers}

    def plan(self, reward: Reward | None = None) -> Policy:
        """The best policy for the environment's reward, or for `reward`.

        `reward(observations, actions, step)` takes a batch, with the actions as the environment
        numbers them, and returns [B].
        """
        return self._plan_for(reward).policy

    @property
    def policy(self) -> Policy:
        return self._current_plan().policy

    @property
    def draft_policy(self) -> Policy:
        if columns := self._pooled_columns:
            return StateTable(self.spec, self.featurizer, self.dataset, columns).plan()[0]
        return self._separate.draft_policy() if self.dataset.chunks else UniformPolicy(self.spec)

    def choices(self) -> list[str]:
        count = len(self._pooled_columns)
        pooled = f"The steps are alike, so they share a table of {count:,} features."
        grown = "The conjunctions are too many to list, so it grows those that it needs."
        return super().choices() + [pooled] * bool(count) + [grown] * self._too_many

    def selected(self) -> dict[int, list[str]]:
        plan = self._current_plan()
        return {
            step: [plan.featurizer.name(column) for column in sorted(columns.tolist())]
            for step, columns in enumerate(plan.columns)
        }

    def warnings(self) -> list[str]:
        plan = self._current_plan()
        remedy = f"{self.sampler.limit} is too small, or the features miss what matters."
        blind = sum(not len(columns) for columns in plan.columns[1:])
        if warnings := super().warnings():
            return warnings
        if 2 * blind > len(plan.columns):
            return [
                f"At {blind} of {len(plan.columns)} steps no feature was found to matter. Unless "
                f"the state has no effect there, {remedy}"
            ]
        if not plan.beats_uniform:
            return [
                "The plan is no better than uniform play, as far as its data shows. Unless actions "
                f"have no effect, {remedy}"
            ]
        return []

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            **self._separate.state(),
            "modules": describe([self._separate.frozen, self._covers]),
            "step": self._step,
            "depths": list(self._depths),
            "pooled": [self._pooling, list(self._pooled_columns)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        super().load_state_dict(state)
        frozen, covers = rebuild(state["modules"], self.featurizer)
        self._separate.restore(state, frozen)
        self._covers = {step: cover.to(self.featurizer.device) for step, cover in covers.items()}
        self._step, self._depths = state["step"], list(state["depths"])
        self._pooling, self._pooled_columns = state["pooled"]
        self._planned = None

    def _learn_features(self, data: StepData) -> list[list[PathPoint]]:
        """Train the step's encoders and grow its conjunctions, if the featurizer has any."""
        step, actions = data.step, self.spec.num_actions
        paths = train_encoders(self.featurizer, self.dataset, actions, self.generator, step)
        if len(data) and step + 1 < self.spec.horizon:
            for part in grown_parts(self.featurizer):
                grow_for_dynamics(part, data)
        self._separate.freeze(step)
        return paths

    def _cover_next_step(self, data: StepData, episodes: int) -> dict[str, float]:
        """Emulate the step that `episodes` episodes have just explored, and cover its anchors."""
        step, spec, featurizer, dataset = data.step, self.spec, self.featurizer, self.dataset
        # A policy is worth having if the next step's episodes can try each action after it.
        max_policies = self._max_policies or max(2, episodes // (2 * spec.num_actions))
        table = None
        if self._pooling and (step >= _FIRST_POOLED or self._pooled_columns):
            table = find_table(spec, featurizer, dataset, self._pooled_columns)
            self._pooling, self._pooled_columns = bool(table), table.columns if table else []
        if table:
            self._separate.assume(step, table.columns)
            cover, scalars = table.cover(step, max_policies)
        else:
            cover, scalars = self._separate.cover(step, episodes, self._share, max_policies)
        self._covers[step + 1] = self._covers[step]  # Unless there is something to aim for.
        if cover.policies and (len(cover.uncovered) > 1 or data.ended.any()):
            members, weights = cover.policies, cover.weights.float().cpu()
            if table and (earlier := self._earlier_members(step, max_policies - len(members))):
                members = members + earlier
                weights = torch.cat([3 * weights, torch.ones(len(earlier)) / len(earlier)])
            self._covers[step + 1] = Mixture(members, weights.to(featurizer.device))
        return scalars | cover_scalars(cover)

    def _earlier_members(self, step: int, most: int) -> list[Policy]:
        """Evenly spaced members of the covers so far.

        Those of a table stay near the states that were once the least tried, and so keep the rest
        of the states covered while the new members go further.
        """
        covers = (self._covers[each] for each in range(step + 1))
        members = list(
            dict.fromkeys(x for each in covers for x in getattr(each, "members", [each]))
        )
        return members[:: math.ceil(len(members) / most)] if most else []

    def _next_episodes(self) -> int:
        """The next step's share of what is left of the budget."""
        step, depths, depth = self._step, self._depths, self.spec.horizon
        if len(depths) > 1 and depths[-1] <= max(depths[:-1]):
            depth = max(depths)
        elif depths:  # Episodes have ended short of the horizon, but more of them may get further.
            depth = min(depth, 2 * max(*depths, step))
        if step + 1 >= depth:
            return self.sampler.remaining
        # Later roll-ins add to a step's data. The last steps have few of those, so the last step
        # gets a larger share.
        return math.ceil(self.sampler.remaining / (depth - step + min(depth / 5, _MOST_STEPS_KEPT)))

    def _plan_for(self, reward: Reward | None) -> Plan:
        require(self.dataset.count(0), "There is nothing to plan on. Call explore() first.")
        columns = self._separate.columns
        return plan_for_reward(
            self.spec, self.featurizer, self.dataset, reward, columns, self._pooled_columns
        )

    def _current_plan(self) -> Plan:
        """The plan for the environment's reward, which is kept until more episodes are played."""
        if not self.dataset.chunks:
            return Plan(UniformPolicy(self.spec), self.featurizer, [], True)
        if self._planned is None or self._planned[0] != self.sampler.episodes:
            self._planned = self.sampler.episodes, self._plan_for(None)
        return self._planned[1]

    def _fit_in_memory(self) -> int:
        """Refuse a job that cannot fit, and return how many steps of a roll-in to keep."""
        step_bytes = self.sampler.budget * self.spec.observation.stored_bytes
        kept = min(_MOST_STEPS_KEPT, int(_ROLL_IN_BYTES / step_bytes))
        # An episode stores those steps, the one that it explores and the next. Selection holds the
        # features of one step's transitions, and a standardised copy.
        stored = min(kept + 2, self.spec.horizon)
        self._require_room(stored + 1, rows=2 * stored / self.spec.horizon, visited_only=True)
        return kept


def cover_scalars(cover: Cover[Any]) -> dict[str, float]:
    return {
        "cover/size": len(cover.policies),
        "cover/uncovered_anchors": int(cover.uncovered.sum()),
        "emulator/anchors": len(cover.uncovered),
    }
