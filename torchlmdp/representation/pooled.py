"""POEM's model of a task whose steps are alike: each is emulated from all steps' transitions."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.candidates import Candidates
from torchlmdp.data.dataset import Dataset, Rewards, Transitions
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.matching import earlier_equals
from torchlmdp.data.steps import StepData
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.selected import Distinct, Selected, fingerprints
from torchlmdp.heads.emulator import Emulator
from torchlmdp.heads.iteration import Bonus, Estimate, plan_backward
from torchlmdp.heads.regression import NextActions, Table
from torchlmdp.heads.values import TableQ
from torchlmdp.matrices.columns import TINY
from torchlmdp.matrices.rows import Rows
from torchlmdp.planning.reach import EmulatedStep, beats_uniform, occupancy
from torchlmdp.planning.stationarity import counts_agree, pooling_predicts
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.model_choice import recur
from torchlmdp.selection.sequential import STEP, Episodes, Reason, relevant_inputs

_MOST_ANCHORS = 256  # Or as many as a cover has policies. The least tried states come first.
# Features for each input. An expansion such as conjunctions repeats every input that matters in
# so many columns that selecting among them takes minutes, and it tells no more states apart.
_MOST_EXPANSION = 2
_REWARD_SAMPLES = 16  # Of each state and action, at which a user's reward is evaluated.
_MOST_UNSEEN = 8  # Real values may span this many times the states that were seen.


class KnownTable(Table):
    """A table that does not shrink. What was never tried is worth the lowest target."""

    def __init__(self, rows: Rows, shape: tuple[int, int], next_actions: NextActions) -> None:
        super().__init__(rows, shape, TINY, next_actions)

    def mean(self, targets: Tensor) -> Any:
        return targets.amin(0) if targets.ndim > 1 else float(targets.min())

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        return sums * (self.leverages if sums.ndim == 2 else self.leverages[..., None])

    def influence(self, visits: Tensor) -> Tensor:
        return self.taken(self.solve(visits)) * self.rows.counts


class PooledSteps:
    """All steps' transitions between states, which are the distinct values of `columns`.

    Where a test finds that the step changes what follows a state and action, each step counts its
    transitions in full, and all steps' together as one more. It computes on the CPU.
    """

    def __init__(
        self, spec: EnvSpec, featurizer: Any, dataset: Dataset, columns: list[int]
    ) -> None:
        self.columns, self._spec, self._dataset = columns, spec, dataset
        device, actions = featurizer.device, spec.num_actions
        narrow = Selected(copy.deepcopy(featurizer.encoder).eval(), columns).to(device)
        data = StepData(dataset, featurizer, None)
        hashes = data.read("states", lambda seen, _: fingerprints(narrow(seen))).cpu()
        hashes, states = hashes.unique(return_inverse=True)
        self._encoder = Selected(narrow.inputs, columns, Distinct(hashes)).to(device)
        self._shape = len(hashes) + 1, actions  # The last state stands for all unseen ones.

        rows, self._steps = dataset.rows(None, actions), dataset.column("steps")
        before = states[rows.pairs // actions]
        self._rows = rows._replace(
            pairs=before * actions + rows.pairs % actions,
            after=states[rows.after].masked_fill(rows.after < 0, -1),
        )
        starts = before[self._steps == 0]
        self._starts = starts.bincount(minlength=self._shape[0]).double() / len(starts)
        # The clock may have ended the last step's episodes, so those rows tell only of rewards.
        self._inner = self._steps < spec.horizon - 1

        self._next_actions, self._one_mask_each = NextActions(), True
        if (masks := data.legal()) is not None:
            legal = torch.ones(self._shape, dtype=torch.bool).index_put_((states,), masks.cpu())
            self._next_actions = NextActions(legal)
            self._one_mask_each = torch.equal(legal[states], masks.cpu())

    @property
    def predictive(self) -> bool:
        """Whether the other steps' transitions help to predict each step's."""
        pairs, after, steps = (x[self._inner] for x in (*self._rows[:2], self._steps))
        return self._one_mask_each and pooling_predicts(pairs, after, steps)

    def emulate(self, step: int, latest: int, max_policies: int) -> EmulatedStep | None:
        """The anchors are the least tried states that `step` can lead to. None if there are none.

        `latest` is the number of episodes that explored the step.
        """
        (states, actions), unpaid = self._shape, self._unpaid_rows()
        if self._steps_agree(unpaid, self._inner):
            tables = [self._table(unpaid, step, alike=True)] * (step + 1)
        else:
            tables = [self._table(unpaid, each, alike=False) for each in range(step + 1)]
        rows, tried = tables[-1].rows, tables[-1].visits()
        under_uniform = occupancy([*tables, tables[-1]], [None] * (step + 2), self._starts)[-1]
        novelty = (1 / (1 + tried)).mean(1) * (under_uniform.sum(1) > 0)
        count = min(max(max_policies, _MOST_ANCHORS), int(novelty.count_nonzero()))
        if not count:
            return None
        novelty, anchors = novelty.topk(count)

        emulator = Emulator(states, blocks=actions)
        quality = emulator.fit_indicators(
            rows.pairs // actions, rows.after, rows.pairs % actions, rows.counts, anchors
        )
        arrivals = emulator.vectors.view(count, actions, -1)[..., :states].permute(2, 1, 0)
        arrivals = arrivals.contiguous()
        return EmulatedStep(
            emulator,
            quality,
            tables,
            self._starts,
            arrivals,
            novelty,
            sampled=tried.amin(1)[anchors] * actions / (1 + latest),
            policy=partial(self._cover_member, arrivals),
        )

    def plan(self, reward: Rewards | None = None) -> tuple[Policy, bool]:
        """The best policy for the stored rewards or `reward`, and whether it beats uniform play."""
        rows, steps = self._rows, range(self._spec.horizon)
        alike = self._steps_agree(self._unpaid_rows(), self._inner)
        if reward is not None:
            rewards = self._mean_rewards(reward)
        elif self._steps_agree(rows._replace(after=0 * rows.after), self._steps >= 0):
            rewards = [rows.rewards for _ in steps]
        else:  # Another step's reward counts only within the range of this step's.
            by_step = (rows.rewards[self._steps == each] for each in steps)
            rewards = [
                rows.rewards.clamp(*paid.aminmax()) if len(paid) else 0 * rows.rewards
                for paid in by_step
            ]
            alike = False
        tables = [
            KnownTable(
                rows._replace(rewards=rewards[step], counts=self._weights(step, alike)),
                self._shape,
                self._next_actions,
            )
            for step in steps
        ]
        plan = list(plan_backward(tables, Bonus()))[::-1]
        policy = self._greedy([each.action_values for each in plan])
        return policy, beats_uniform(plan, self._starts)

    def _unpaid_rows(self) -> Rows:
        return self._rows._replace(rewards=torch.zeros_like(self._rows.rewards))

    def _steps_agree(self, rows: Rows, chosen: Tensor) -> bool:
        cells, order = (self._steps * self._shape[0] * self._shape[1] + rows.pairs)[chosen].sort()
        return counts_agree(rows.take(chosen).take(order), cells)

    def _weights(self, step: int, alike: bool) -> Tensor:
        """[n]: how much each row counts at `step`."""
        pairs, weights = self._rows.pairs, self._rows.counts
        if not alike:
            weights = (self._steps == step) + 1 / pairs.bincount(weights)[pairs]
        return weights if step == self._spec.horizon - 1 else weights * self._inner

    def _table(self, rows: Rows, step: int, alike: bool) -> KnownTable:
        """The step's regressor, on merged rows since a cover fits it many times."""
        merged, _ = rows._replace(counts=self._weights(step, alike)).merged()
        return KnownTable(merged, self._shape, self._next_actions)

    def _mean_rewards(self, reward: Rewards) -> list[Tensor]:
        """For each step, [n]: the mean that `reward` would give each row's state and action."""
        sampled = earlier_equals(self._rows.pairs) < _REWARD_SAMPLES
        chunks = self._dataset.chunks
        masks = sampled.split([len(chunk) for chunk in chunks])
        parts = [chunk[mask] for chunk, mask in zip(chunks, masks, strict=True) if mask.any()]
        pairs, rewards = self._rows.pairs[sampled], []
        for step in range(self._spec.horizon):
            given = torch.cat([reward(replace(x, steps=0 * x.steps + step)).cpu() for x in parts])
            rewards.append((pairs.bincount(given) / pairs.bincount())[self._rows.pairs])
        return rewards

    def _cover_member(self, arrivals: Tensor, plan: list[Estimate], weights: Tensor) -> Policy:
        """Covers hold very many tables, so these keep only the actions' ranks, in half floats."""
        ranks = []
        for values in *(each.action_values for each in plan), arrivals @ weights:
            best = values == values.amax(1, keepdim=True)  # Ties stay ties.
            ranks.append(values.argsort(1).argsort(1).masked_fill(best, 2**10).half())
        return self._greedy(ranks)

    def _greedy(self, action_values: list[Tensor]) -> Policy:
        heads = [TableQ(table.to(self._encoder.device)) for table in action_values]
        return ValuePolicy(self._spec, self._encoder, heads)


def pool_steps(
    spec: EnvSpec,
    featurizer: Featurizer,
    dataset: Dataset,
    former: list[int],
    rewards: Rewards | None = None,
) -> PooledSteps | None:
    """The pooled steps, if the values of the columns that matter recur and the steps are alike.

    `former` columns stay. With `rewards`, those that bear on the reward matter too.
    """
    # A state must have the same features at every step, and all through the run.
    changing = reads_the_step(featurizer) or learned_parts(featurizer) or grown_parts(featurizer)
    if changing or not isinstance(featurizer, Crossed):
        return None
    chunks = [_paid(chunk, rewards) for chunk in dataset.chunks]
    known = torch.tensor(former, dtype=torch.long, device=featurizer.device)
    seen = (batch for chunk in chunks for batch in chunk.frames.batches())
    candidates = Candidates(featurizer, seen, known)
    episodes = stored_episodes(chunks, candidates.featurizer)
    # Selection standardises the inputs in place, so this is read first.
    integer = torch.stack([(x == x.round()).all(0) for x in episodes.batches()]).all(0)
    kept = list(range(len(candidates.columns)))
    if not _are_states(kept, episodes, integer):
        if len(kept) > _MOST_EXPANSION * _count_inputs(spec.observation):
            return None
        former = candidates.places(known).tolist()
        given = dict.fromkeys(former if former != kept else [], Reason("moved"))
        kept = sorted(relevant_inputs(episodes, given=given).kept.keys() - {STEP})
        if not kept or not _are_states(kept, episodes, integer):
            return None
    pooled = PooledSteps(spec, featurizer, dataset, candidates.columns[kept].tolist())
    return pooled if pooled.predictive else None


def _are_states(columns: list[int], episodes: Episodes, integer: Tensor) -> bool:
    """Whether the columns' values recur in other episodes, so that they can be a table's states.

    Real values must also fill the grid of their finest gaps. Two-valued columns need not, nor any
    if all are marked `integer`, since a maze's cells never do. `PooledSteps.predictive` goes on to
    test that they act as states.
    """
    if not recur(episodes, columns):
        return False
    if integer[columns].all():
        return True
    seen = episodes.inputs[:, columns].unique(dim=0)
    gaps = [values.diff() for x in seen.double().mT if len(values := x.unique()) > 2]
    possible = math.prod(float(each.sum() / each.min()) + 1 for each in gaps)
    return possible <= _MOST_UNSEEN * len(seen)


def _count_inputs(space: ObservationSpec) -> int:
    """The observation's entries, where a Discrete one counts once for each of its values."""
    return int(torch.where(space.categorical, space.high - space.low + 1, 1).sum())


def _paid(chunk: Transitions, rewards: Rewards | None) -> Transitions:
    """The chunk with these rewards or with none, and with its steps counted from 0."""
    paid = torch.zeros(len(chunk), dtype=torch.float64)
    if rewards is not None:
        for step in chunk.steps.unique():
            paid[chunk.steps == step] = rewards(chunk[chunk.steps == step]).to(paid)
    return replace(chunk, rewards=paid, steps=chunk.steps - chunk.steps.min())
