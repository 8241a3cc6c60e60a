"""POEM with practical defaults: emulators and Greedy Cover over stored transitions."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.data.dataset import Rewards, Transitions
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.features.grown import GrownConjunctions, grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.emulator import Emulator, EmulatorQuality
from torchlmdp.matrices.checks import Backend, checked_backend
from torchlmdp.matrices.columns import slabs
from torchlmdp.migrations import current_state
from torchlmdp.planning.bonuses import Bonus
from torchlmdp.planning.growth import grow_by_step, grow_for_dynamics
from torchlmdp.planning.loops import plan_backward
from torchlmdp.planning.reach import ReachPlanner, beats_uniform
from torchlmdp.planning.selected import Selected
from torchlmdp.policies.base import Mixture, Policy, Relay, RollIn, UniformPolicy
from torchlmdp.policies.greedy import linear_policy
from torchlmdp.representation.pooled import SharedTable, can_share, shared_table
from torchlmdp.serialization import describe, rebuild
from torchlmdp.training.encoders import next_state_summary, train_encoders, training_figures

Reward = Callable[[Tensor, Tensor, int], Tensor]

_LEGS = 2  # The steps before the last over which the final episodes spread out.
_MOST_STEPS_KEPT = 4  # Of each roll-in, before the step that it explores.
_ROLL_IN_BYTES = 1.25e9
_MOST_LISTED, _GROWN_WIDTH = 2**19, 2048  # More conjunctions than the first grow, into this room.
_FIRST_POOLED = 2  # By this step, even a state that takes two moves to return to has recurred.


class _Plan(NamedTuple):
    policy: Policy
    featurizer: Featurizer
    columns: list[Tensor]
    promising: bool


class POEM(Algorithm):
    """Reward-free exploration by policy covers (Golowich, Moitra and Rohatgi), then planning.

    `explore` spends the budget and never reads the reward. `plan` spends nothing, so one
    exploration serves many rewards. A policy covers an anchor when it gives it `share` of the best
    probability that any policy does. `max_policies` caps each cover, by default at what its
    episodes can sample. `backend` solves the emulator's program.
    """

    _legs: dict[int, list[Tensor]]  # The latest steps' anchors, and the weight of each.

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
        self._unlisted = type(featurizer) is Conjunctions and featurizer.width > _MOST_LISTED
        if isinstance(featurizer, Conjunctions) and self._unlisted:
            grown = GrownConjunctions(featurizer.space, _GROWN_WIDTH, featurizer.depth)
            featurizer = grown.to(featurizer.device)
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._share = number("share", share, 0, 1, above=True)
        self._max_policies = None if max_policies is None else whole("max_policies", max_policies)
        self._backend = checked_backend(backend)
        budget, horizon, actions = self.sampler.budget, self.spec.horizon, self.spec.num_actions
        require(
            budget >= 2 * actions * horizon,
            f"{self.sampler.limit} is too small: POEM tries each of {actions} actions at each of "
            f"{horizon} steps, so it needs at least {2 * actions * horizon}, and usually 20 to 40 "
            "times that. Raise episodes, or use algo=lsvi_discounted for a long horizon.",
        )
        self._steps_kept = self._fit_in_memory()
        self._start_sweep()
        self._covers: dict[int, Policy] = {0: UniformPolicy(self.spec)}
        self._moved: dict[int, Tensor] = {}  # The columns that earlier actions bear on, by step.
        self._squares: Any = 0.0  # Of each next feature, summed over the steps explored.
        self._step = 0  # The next step to explore.
        self._depths: list[int] = []  # How many steps each finished sweep reached.
        self._pooling = can_share(self.featurizer)  # Until the steps are found to differ.
        self._kept: list[int] = []  # The columns of the table that the steps share.
        self._planned: tuple[int, _Plan] | None = None

    def explore(self) -> None:
        """Spend the budget on a cover for every step."""
        for _ in self.run():
            pass

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        while self.sampler.remaining:
            step, horizon = self._step, self.spec.horizon
            episodes = self._next_episodes()
            # Acting uniformly at step + 1 too gives that step the samples of the published method,
            # which rolls in two steps ahead, at no cost in episodes.
            first = step - self._steps_kept
            for policy, share in self._roll_ins(step, episodes):
                rollout = self.sampler.rollout(policy, share, stop=step + 2, keep_from=first)
                self.dataset.add(rollout.pieces)
            if step == 0:
                self._start_sweep()
            losses, histograms = self._train_encoders(step)
            data = StepData(self.dataset, self._features, step)
            self._grow(data)
            if step + 1 < horizon and len(data) and not data.ended.all():
                scalars = self._cover_pooled(episodes) or self._cover_next_step(data, episodes)
                self._step += 1
            else:  # No episode goes further, so what is left of the budget starts another sweep.
                scalars = {}
                self._depths.append(step + 1)
                self._step = 0
            yield Progress(losses, step=step, by_step=scalars, histograms=histograms)

    def cover(self, step: int) -> Policy:
        """A mixture that reaches every state it can at `step`, and acts uniformly from there on."""
        require(step in self._covers, f"Step {step} has no cover: no episode has explored it.")
        return RollIn(self._covers[step], step)

    def covers(self) -> dict[int, Policy]:
        return {step: self.cover(step) for step in self._covers}

    def plan(self, reward: Reward | None = None) -> Policy:
        """The best policy for the environment's reward, or for `reward`.

        `reward(observations, actions, step)` takes a batch and the environment's own actions, and
        returns [B].
        """
        return self._plan(reward).policy

    @property
    def policy(self) -> Policy:
        return self._own_plan().policy

    @property
    def draft_policy(self) -> Policy:
        if self._kept:
            return SharedTable(self.spec, self.featurizer, self.dataset, self._kept).plan()[0]
        return self._fitted(self._features, self._planner.columns, search=False).policy

    def choices(self) -> list[str]:
        pooled = f"The steps are alike, so they share a table of {len(self._kept):,} features."
        grown = "The conjunctions are too many to list, so it grows those that it needs."
        return super().choices() + [pooled] * bool(self._kept) + [grown] * self._unlisted

    def selected(self) -> dict[int, list[str]]:
        plan = self._own_plan()
        return {
            step: [plan.featurizer.name(column) for column in sorted(columns.tolist())]
            for step, columns in enumerate(plan.columns)
        }

    def warnings(self) -> list[str]:
        plan = self._own_plan()
        remedy = f"{self.sampler.limit} is too small, or the features miss what matters."
        blind = sum(not len(columns) for columns in plan.columns[1:])
        if warnings := super().warnings():
            return warnings
        if 2 * blind > len(plan.columns):
            return [
                f"At {blind} of {len(plan.columns)} steps no feature was found to matter. Unless "
                f"the state has no effect there, {remedy}"
            ]
        if not plan.promising:
            return [
                "The plan is no better than uniform play, as far as its data shows. Unless actions "
                f"have no effect, {remedy}"
            ]
        return []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "modules": describe([self._features, self._covers]),
            "moved": dict(self._moved),
            "legs": dict(self._legs),
            "columns": dict(self._planner.columns),
            "squares": self._squares,
            "step": self._step,
            "depths": list(self._depths),
            "pooled": [self._pooling, list(self._kept)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        super().load_state_dict(state)
        device = self.featurizer.device
        features, covers = rebuild(state["modules"], self.featurizer)
        self._features = features.to(device)
        self._covers = {step: cover.to(device) for step, cover in covers.items()}
        self._moved = {step: columns.to(device) for step, columns in state["moved"].items()}
        legs = state.get("legs", {})
        self._legs = {step: [each.to(device) for each in leg] for step, leg in legs.items()}
        self._planner = ReachPlanner(self.dataset, self._features)
        for step, columns in state["columns"].items():
            self._planner.use(step, columns.to(device))
        self._step, self._depths = state["step"], list(state["depths"])
        self._pooling, self._kept = state["pooled"]
        self._squares, self._planned = torch.as_tensor(state["squares"]).to(device), None

    def _start_sweep(self) -> None:
        # Covers read this copy, in which a step's features stay as they were when it was explored.
        self._features = copy.deepcopy(self.featurizer).eval()
        for encoder in learned_parts(self._features):
            encoder.unshare(self.spec.horizon)
        self._planner = ReachPlanner(self.dataset, self._features)
        self._legs = {}

    def _roll_ins(self, step: int, episodes: int) -> list[tuple[Policy, int]]:
        """The policies that explore `step`, each with its share of the episodes.

        A cover takes one route to each state. That leaves the other routes through the last steps
        with too few samples to rank them, since no later covers pass there. So the budget's final
        episodes also start from earlier covers, and head for a random anchor at each step.
        """
        policies, legs = [self.cover(step)], {}
        while (
            episodes == self.sampler.remaining and (earlier := step - len(policies)) in self._legs
        ):
            objectives, weights = self._legs[earlier]
            columns = [self._planner.columns[earlier]] * (earlier + 1)
            members = [
                linear_policy(self.spec, self._features, columns, [own] * (earlier + 1))
                for own in objectives.unbind(-1)
            ]
            legs[earlier] = Mixture(members, weights.float())
            policies.append(Relay(self.cover(earlier), legs))
        shares = map(len, torch.arange(episodes).tensor_split(len(policies)))
        return [pair for pair in zip(policies, shares, strict=True) if pair[1]]

    def _train_encoders(self, step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        actions = self.spec.num_actions
        paths = train_encoders(self.featurizer, self.dataset, actions, self.generator, step)
        pairs = zip(learned_parts(self._features), learned_parts(self.featurizer), strict=True)
        for frozen, encoder in pairs:
            frozen.adopt(encoder, step)
        return training_figures(paths)

    def _grow(self, data: StepData) -> None:
        """New conjunctions take empty columns, so the covers so far stay as they are."""
        pairs = zip(grown_parts(self._features), grown_parts(self.featurizer), strict=True)
        for frozen, part in pairs if len(data) and data.step + 1 < self.spec.horizon else ():
            grow_for_dynamics(part, data)
            frozen._add(part._held())

    def _cover_pooled(self, episodes: int) -> dict[str, float] | None:
        """While the steps are alike, one table of all their data is every step's emulator."""
        step = self._step
        if not self._pooling or (step < _FIRST_POOLED and not self._kept):
            return None
        table = shared_table(self.spec, self.featurizer, self.dataset, self._kept, None)
        self._pooling, self._kept = table is not None, table.kept if table else []
        if table is None:
            return None
        self._legs = {}  # Every step's data serves the last ones.
        self._moved[step + 1] = torch.tensor(table.kept, device=self.featurizer.device)
        self._planner.use(step, self._moved[step + 1])
        cover = table.cover(step + 1, self._share, 1 / (1 + episodes), self._most(episodes))
        mixture = Mixture(cover.policies, cover.weights.float()) if cover.policies else None
        self._covers[step + 1] = (mixture or self._covers[step]).to(self.featurizer.device)
        return _cover_scalars(cover, len(table.kept))

    def _most(self, episodes: int) -> int:
        """A policy is worth having if the next step's episodes can try each action after it."""
        return self._max_policies or max(2, episodes // (2 * self.spec.num_actions))

    def _cover_next_step(self, data: StepData, episodes: int) -> dict[str, float]:
        """Select the features that take part in this step, emulate it, and cover its anchors."""
        step, featurizer, planner = data.step, self._features, self._planner
        moved = self._moved.get(step, data.actions[:0])
        data, candidates = data.narrowed(moved)
        features, blocks = data.compact_features(), data.blocks
        # Learned and grown features were made to matter, and are not those of the step before.
        made = learned_parts(featurizer) or grown_parts(featurizer)
        seeds = None if made else candidates.places(moved)
        summary = next_state_summary(self.featurizer, self.dataset, step) if made else None
        _, arrivals, _, dynamics = data.dynamics(features, seeds, summary)
        # A summary has columns of its own, which seed nothing.
        following = torch.arange(arrivals.shape[1]).to(moved) if made else candidates.columns
        self._moved[step + 1] = following[dynamics.moved]

        emulator = Emulator(
            features.shape[1], arrivals.shape[1], featurizer.blocks, backend=self._backend
        ).to(featurizer.device)
        quality = emulator.emulate(dynamics, features, arrivals, blocks, data.going)
        planner.use(step, candidates.columns[emulator.columns])

        most = self._most(episodes)
        squares = torch.cat([part.double().square().sum(0) for part in slabs(arrivals)])
        total = squares.new_zeros(max(featurizer.width, len(squares))) + self._squares
        self._squares = total.index_add(0, following, squares)
        many = len(emulator.anchors) > most
        worth = _novelty(emulator.anchors, self._squares[following]) if many else 1
        vectors = emulator.vectors
        objectives = vectors.T.reshape(featurizer.blocks, -1, len(vectors))
        best = planner.best(step, objectives)
        # This step's own episodes went on to sample the next one.
        already = emulator(features[-episodes:], blocks if blocks is None else blocks[-episodes:])
        already = already.mean(0).clamp(min=0)
        self._legs = {each: leg for each, leg in self._legs.items() if step - each < _LEGS}
        self._legs[step] = [objectives, (best + 1e-6) / (already + 1 / len(best))]
        greedy = GreedyCover(vectors.shape[1], 1 / (1 + episodes), most).to(featurizer.device)
        cover = greedy.fit(
            (vectors.T * worth).T,
            lambda direction: planner.solve(step, direction.view(featurizer.blocks, -1)),
            self._share * best * worth,
            already * worth,
        )
        if cover.policies and (len(vectors) > 1 or data.ended.any()):
            columns = [planner.columns[each] for each in range(step + 1)]
            members = [linear_policy(self.spec, featurizer, columns, own) for own in cover.policies]
            self._covers[step + 1] = Mixture(members, cover.weights.float())
        else:  # All next states look alike, so there is nothing to aim for.
            self._covers[step + 1] = self._covers[step]
        return exploration_scalars(emulator, quality, cover)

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

    def _plan(self, reward: Reward | None) -> _Plan:
        def given(part: Transitions) -> Tensor:
            if reward is None:
                return part.rewards
            step, actions = int(part.steps[0]), self.spec.own_actions(part.actions)
            values = torch.as_tensor(reward(part.observations, actions, step)).double()
            require(
                values.shape == (len(part),) and values.isfinite().all(),
                f"reward must return one finite number for each observation, and did not at "
                f"step {step}.",
            )
            return values

        require(self.dataset.count(0), "There is nothing to plan on. Call explore() first.")
        featurizer, known = copy.deepcopy(self.featurizer).eval(), self._planner.columns
        dataset, kept = self.dataset, self._kept
        if kept and (table := shared_table(self.spec, featurizer, dataset, kept, given)):
            policy, promising = table.plan(given if reward else None)
            return _Plan(policy, featurizer, [torch.tensor(table.kept)] * dataset.depth, promising)
        for part in grown_parts(featurizer):
            grow_by_step(part, dataset, self.spec.num_actions, given)
        encoders = learned_parts(featurizer)
        if encoders and reward is not None:  # Codes merge states that only this reward tells apart.
            generator, actions = torch.Generator().manual_seed(0), self.spec.num_actions
            train_encoders(featurizer, self.dataset, actions, generator, rewards=given)
        if any(encoder.shared or reward is not None for encoder in encoders):
            known = {}  # The columns have changed their meaning since they were selected.
        return self._fitted(featurizer, known, search=True, rewards=given if reward else None)

    def _fitted(
        self,
        featurizer: Featurizer,
        known: dict[int, Tensor],
        search: bool,
        rewards: Rewards | None = None,
    ) -> _Plan:
        """Fitted Q-iteration on the `known` columns and, with `search`, on any that matter."""
        dataset, regressors = self.dataset, []
        for step in range(dataset.depth):
            own = None if rewards is None else dataset.gather(step, rewards).to(featurizer.device)
            regressors.append(
                Selected(StepData(dataset, featurizer, step), known.get(step), search, own)
            )
        if not regressors:
            return _Plan(UniformPolicy(self.spec), featurizer, [], True)
        plan: Any = list(plan_backward(regressors, Bonus()))[::-1]
        columns = [each.fit.regressor.columns for each in plan]
        weights = [each.fit.regressor.coefficients(each.fit) for each in plan]
        policy = linear_policy(self.spec, featurizer, columns, weights)
        return _Plan(policy, featurizer, columns, not search or beats_uniform(plan))

    def _own_plan(self) -> _Plan:
        if not self.dataset.pieces:
            return self._fitted(self.featurizer, {}, search=False)
        if self._planned is None or self._planned[0] != self.sampler.episodes:
            self._planned = self.sampler.episodes, self._plan(None)
        return self._planned[1]

    def _fit_in_memory(self) -> int:
        """Refuse a job that cannot fit, and return how many steps of a roll-in to keep."""
        step_bytes = self.sampler.budget * self.spec.observation.stored_bytes
        kept = min(_MOST_STEPS_KEPT, int(_ROLL_IN_BYTES / step_bytes))
        # Selection holds about three copies of one step's features, and planning sees every step
        # that was kept.
        self._require_room(kept + 3, 3 * max(4, kept + 2) / self.spec.horizon, visited_only=True)
        return kept


def _novelty(anchors: Tensor, squares: Tensor) -> Tensor:
    """[m], at most 1. For indicators it goes as one over the visits to a state, at any step.

    When a cover cannot hold a policy for each anchor, the newest come first. On a grid those are
    the frontier, and the others have been explored at earlier steps.
    """
    leverages = (anchors.square() / squares.clamp(min=1e-300)).sum(1)
    return leverages / leverages.max()


def _cover_scalars(cover: Cover[Any], features: int) -> dict[str, float]:
    return {
        "cover/size": len(cover.policies),
        "cover/uncovered_anchors": int(cover.uncovered.sum()),
        "emulator/anchors": len(cover.uncovered),
        "emulator/selected_features": features,
    }


def exploration_scalars(
    emulator: Emulator, quality: EmulatorQuality, cover: Cover[Any]
) -> dict[str, float]:
    """The figures that describe one step of exploration."""
    return _cover_scalars(cover, len(emulator.columns)) | {
        "emulator/l1_mass": quality.mass,
        "emulator/worst_negative": quality.worst_negative,
        "emulator/worst_error": quality.worst_error,
        "emulator/widening": quality.widening,
    }
