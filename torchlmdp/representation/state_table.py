"""POEM's model of a task whose steps are alike: a `CoverHead` whose anchors are the states."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.candidates import Candidates
from torchlmdp.data.dataset import Dataset, Rewards, Transitions
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.matching import earlier_equals
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.selected import Distinct, Selected, fingerprints
from torchlmdp.heads.anchors import Plan
from torchlmdp.heads.cover import Cover
from torchlmdp.heads.cover_head import CoverHead
from torchlmdp.heads.values import TableQ
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import frozen_copy
from torchlmdp.representation.model_choice import recur
from torchlmdp.selection.groups import means_differ, pooling_predicts
from torchlmdp.selection.sequential import STEP, Episodes, Reason, relevant_inputs

_SCARCE = 0.25  # The share of the states that a cover heads for.
_SAMPLES = 16  # Of each state and action, at which a user's reward is evaluated.
_MOST_UNSEEN = 8  # Real values may span this many times the states that were seen.


class StateTable:
    """All steps' transitions between states, which are the distinct values of `columns`.

    It computes on the CPU.
    """

    def __init__(
        self, spec: EnvSpec, featurizer: Any, dataset: Dataset, columns: list[int]
    ) -> None:
        self.columns, self._spec, self._dataset = columns, spec, dataset
        narrow = Selected(frozen_copy(featurizer.encoder), columns).to(featurizer.device)
        data, actions = StepData(dataset, featurizer, None), spec.num_actions
        hashes = data.read("states", lambda seen, _: fingerprints(narrow(seen))).cpu()
        hashes, states = hashes.unique(return_inverse=True)
        self._encoder = Selected(narrow.inputs, columns, Distinct(hashes)).to(featurizer.device)

        rows, self._steps = dataset.rows(None, actions), dataset.column("steps")
        before, taken, ended = states[rows.pairs // actions], rows.pairs % actions, rows.after < 0
        self._pairs = before * actions + taken
        self._after = states[rows.after].masked_fill(ended, len(hashes))
        # The clock may have ended the last step's episodes, so those rows tell only of rewards.
        self._inner = inner = self._steps < spec.horizon - 1
        self.predictive = pooling_predicts(
            self._pairs[inner], self._after[inner], self._steps[inner]
        )
        if (masks := data.legal()) is not None:  # A state must have one mask.
            self.predictive &= len((states + fingerprints(masks.cpu())).unique()) == len(hashes)

        # With a higher discount, members keep retrying a move that only works in a similar state.
        self._head = CoverHead(len(hashes) + 1, actions, 1 - 2 / spec.horizon)
        starts, masks = before[self._steps == 0], data.legal("after")
        self._fidelity = self._head.fit(before, taken, self._after, ended, starts, next_mask=masks)

    def cover(self, step: int, max_policies: int) -> tuple[Cover[Policy], dict[str, float]]:
        """A cover of the least tried states that `step` can lead to, and the emulator's figures.

        A member acts uniformly at its goals, and so tries the actions there.
        """
        head, states = self._head, torch.arange(self._head.dim)
        tries = self._pairs.bincount(minlength=head.dim * head.num_actions).view(head.dim, -1)
        early = torch.isin(self._after, self._after[self._steps <= step])
        covered = tries.amin(1)[self._after].where(early, len(early)).double()
        cover: Any = head.cover(max_policies, _SCARCE, covered)
        members = [
            self._greedy([self._values(plan, plan.arrived(states))] * self._spec.horizon)
            for plan in cover.policies
        ]
        scalars = {
            "emulator/selected_features": len(self.columns),
            "emulator/worst_negative": self._fidelity.worst_negative,
            "emulator/held_out_error": self._fidelity.error,
        }
        return replace(cover, policies=members), scalars

    def plan(self, reward: Rewards | None = None) -> tuple[Policy, bool]:
        """The best policy for the stored rewards or `reward`, and whether actions seem to matter.

        Where the step changes what follows a state and action, each step counts its transitions in
        full, and all steps' together as one more.
        """
        pairs, steps, inner, last = self._pairs, self._steps, self._inner, self._spec.horizon - 1
        stored = self._dataset.column("rewards").double()
        # The next state enters through an arbitrary score, which differs between any two states.
        scores = (self._after + 1.0).double().square().sin()
        timed = reward is None and means_differ(stored, steps, pairs)
        alike = not (timed or means_differ(scores[inner], steps[inner], pairs[inner]))
        others = 1 / pairs.bincount()[pairs].double()

        def backward() -> Iterator[tuple[Tensor, Tensor]]:
            given = None if reward is None else self._mean_rewards(reward)
            for step in range(last, -1, -1):
                rewards, own = given(step) if given else stored, steps == step
                if timed:  # Another step's reward counts only within the range of this step's.
                    rewards = stored.clamp(*stored[own].aminmax()) if own.any() else 0 * stored
                weights = torch.ones_like(others) if alike else own + others
                yield rewards, weights * (inner | (step == last))

        tables = [self._values(plan) for plan in self._head.plan_backward(backward())]
        ends = (self._after[inner] == self._head.dim - 1).double()
        matter = means_differ(stored, pairs) or means_differ(ends * stored.mean(), pairs[inner])
        return self._greedy(tables[::-1]), matter

    def _mean_rewards(self, reward: Rewards) -> Callable[[int], Tensor]:
        """A step → [n]: the mean that `reward` would give each row's state and action there."""
        sampled, chunks = earlier_equals(self._pairs) < _SAMPLES, self._dataset.chunks
        masks, pairs = sampled.split([len(chunk) for chunk in chunks]), self._pairs[sampled]
        parts = [chunk[mask] for chunk, mask in zip(chunks, masks, strict=True) if mask.any()]

        def at(step: int) -> Tensor:
            given = torch.cat([reward(replace(x, steps=0 * x.steps + step)).cpu() for x in parts])
            return (pairs.bincount(given) / pairs.bincount())[self._pairs]

        return at

    def _values(self, plan: Plan, tied: Tensor | bool = False) -> TableQ:
        """The actions tie at the states `tied`, and at the last, which stands for unseen ones."""
        states = torch.arange(self._head.dim)
        return TableQ(plan(states).masked_fill(((states == states[-1]) | tied)[:, None], 0))

    def _greedy(self, tables: list[TableQ]) -> Policy:
        return ValuePolicy(self._spec, self._encoder, tables).to(self._encoder.device)


def find_table(
    spec: EnvSpec,
    featurizer: Featurizer,
    dataset: Dataset,
    former: list[int],
    rewards: Rewards | None = None,
) -> StateTable | None:
    """The table, if the values of the columns that matter recur and the steps are alike.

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
    kept, space = list(range(len(candidates.columns))), spec.observation
    if not _are_states(kept, episodes, integer):
        # An expansion such as conjunctions repeats every input that matters in so many columns
        # that selecting among them takes minutes, and it tells no more states apart.
        if len(kept) > 2 * torch.where(space.categorical, space.high - space.low + 1, 1).sum():
            return None
        former = candidates.places(known).tolist()
        given = dict.fromkeys(former if former != kept else [], Reason("moved"))
        kept = sorted(relevant_inputs(episodes, given=given).kept.keys() - {STEP})
        if not kept or not _are_states(kept, episodes, integer):
            return None
    table = StateTable(spec, featurizer, dataset, candidates.columns[kept].tolist())
    return table if table.predictive else None


def _are_states(columns: list[int], episodes: Episodes, integer: Tensor) -> bool:
    """Whether the columns' values recur in other episodes, so that they can be a table's states.

    Real values must also fill the grid of their finest gaps. Two-valued columns need not, nor any
    if all are marked `integer`, since a maze's cells never do.
    """
    if not recur(episodes, columns):
        return False
    if integer[columns].all():
        return True
    seen = episodes.inputs[:, columns].unique(dim=0)
    gaps = [values.diff() for x in seen.double().mT if len(values := x.unique()) > 2]
    return math.prod(float(x.sum() / x.min()) + 1 for x in gaps) <= _MOST_UNSEEN * len(seen)


def _paid(chunk: Transitions, rewards: Rewards | None) -> Transitions:
    """The chunk with these rewards, or with none."""
    paid = torch.zeros(len(chunk), dtype=torch.float64)
    if rewards is not None:
        for step in chunk.steps.unique():
            paid[chunk.steps == step] = rewards(chunk[chunk.steps == step]).to(paid)
    return replace(chunk, rewards=paid)
