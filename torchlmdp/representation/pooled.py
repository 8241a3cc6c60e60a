"""One table of all steps' transitions: the emulator of a task whose steps are alike."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.candidates import Candidates
from torchlmdp.data.dataset import Dataset, Rewards
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.steps import Rows
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.selected import Distinct, Selected, fingerprints
from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.values import TableQ
from torchlmdp.planning.bonuses import Bonus, Estimate
from torchlmdp.planning.loops import best_values, plan_backward
from torchlmdp.planning.reach import beats_uniform, occupancy
from torchlmdp.planning.regressors import KnownTable, NextActions
from torchlmdp.planning.stationarity import counts_agree, pooling_predicts
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.relevance import suits_table
from torchlmdp.selection.sequential import STEP, Reason, relevant_inputs

_MOST_ANCHORS = 256  # Of a cover that has fewer policies. The least tried states come first.
_SAMPLES = 16  # Of each state and action, on which a given reward is asked for at every step.


class SharedTable:
    """Stored transitions between the values of the `kept` columns, on the CPU.

    Where a test finds that the step changes what follows, each step trusts its own transitions,
    and all the others of a state and action count as one more.
    """

    @torch.no_grad()
    def __init__(self, spec: EnvSpec, featurizer: Any, dataset: Dataset, kept: list[int]) -> None:
        self.kept, self._spec, self._pieces = kept, spec, dataset.pieces
        device, pieces = featurizer.device, dataset.pieces
        narrow = Selected(copy.deepcopy(featurizer.encoder).eval(), kept).to(device)
        chunks = (seen.to(device) for piece in pieces for seen in piece.frames.chunks())
        hashes = torch.cat([fingerprints(narrow(seen)).cpu() for seen in chunks])
        hashes, states = hashes.unique(return_inverse=True)
        self._encoder = Selected(narrow.inputs, kept, Distinct(hashes)).to(device)
        self._shape = len(hashes) + 1, spec.num_actions  # The last state stands for the unseen.
        frames = states.split([len(piece.frames.data) for piece in pieces])
        columns = [
            (
                own[x.before],
                own[x.after].masked_fill(x.terminated, -1),
                x.steps,
                x.actions,
                x.rewards,
            )
            for x, own in zip(pieces, frames, strict=True)
        ]
        before, after, self._steps, actions, rewards = map(torch.cat, zip(*columns, strict=True))
        self._rows = Rows.single(before * spec.num_actions + actions, after, rewards.double())
        starts = before[self._steps == 0]
        self._starts = starts.bincount(minlength=self._shape[0]).double() / len(starts)
        self._options, self._one_mask_each = NextActions(), True
        if spec.masked:
            masks = torch.cat([x.frames.legal[x.before] for x in pieces])  # type: ignore[index]
            legal = torch.ones(self._shape, dtype=torch.bool).index_put_((before,), masks)
            self._options, self._one_mask_each = (
                NextActions(legal),
                torch.equal(legal[before], masks),
            )
        # The clock may have ended the last step's episodes, so those rows tell only of rewards.
        self._inner = self._steps < spec.horizon - 1

    @property
    def pays(self) -> bool:
        """Whether the steps predict each other."""
        pairs, after, steps = (x[self._inner] for x in (*self._rows[:2], self._steps))
        return self._one_mask_each and pooling_predicts(pairs, after, steps)

    def cover(self, step: int, share: float, tolerance: float, most: int) -> Cover[Any]:
        """Greedy Cover of the states that can be reached at `step`, as `POEM` describes it."""
        rows = self._rows._replace(rewards=self._rows.scatter)
        alike = self._agree(rows, self._inner)
        tables = [
            self._table(rows, each, alike, merge=True) for each in range(1 if alike else step)
        ]
        tables *= step if alike else 1
        tried = tables[-1].totals(torch.ones_like(tables[-1].rows.counts))
        novelty = (1 / (1 + tried)).mean(1) * (self._arrivals(tables, [None] * step) > 0)
        worth, anchors = novelty.topk(min(max(most, _MOST_ANCHORS), int(novelty.count_nonzero())))
        if not len(anchors):
            return Cover([], worth, worth.view(0, 0), worth.bool(), True)
        targets = torch.nn.functional.one_hot(anchors, self._shape[0]).double()
        best = self._starts @ self._value(_planned(tables, targets.T)[0])
        worth = worth / worth.max() if len(anchors) > most else torch.ones_like(worth)

        def solve(direction: Tensor) -> tuple[Policy, Tensor]:
            values = [each.action_values for each in _planned(tables, direction)]
            # Only the choices matter, and a cover holds very many tables.
            choices = [own.argsort(1).argsort(1).masked_fill(_best(own), 2**10) for own in values]
            return self._greedy([own.half() for own in choices]), self._arrivals(tables, values)

        greedy = GreedyCover(self._shape[0], tolerance, most)
        already = tolerance * tried.amin(1)[anchors] * self._spec.num_actions
        return greedy.fit(targets * worth[:, None], solve, share * best * worth, already * worth)

    def plan(self, reward: Rewards | None = None) -> tuple[Policy, bool]:
        """The best policy for the stored rewards or `reward`, and whether it beats uniform play."""
        rows, steps = self._rows, range(self._spec.horizon)
        alike = self._agree(rows._replace(rewards=rows.scatter), self._inner)
        if reward is not None:
            rewards = self._asked(reward)
        elif self._agree(rows._replace(after=0 * rows.after), self._steps >= 0):
            rewards = [rows.rewards for _ in steps]
        else:  # Another step's reward counts only within the range of this step's.
            own = (rows.rewards[self._steps == each] for each in steps)
            rewards = [rows.rewards.clamp(*x.aminmax()) if len(x) else rows.scatter for x in own]
            alike = False
        tables = [self._table(rows._replace(rewards=rewards[each]), each, alike) for each in steps]
        plan = _planned(tables, None)
        policy = self._greedy([each.action_values for each in plan])
        return policy, beats_uniform(plan, self._starts)

    def _agree(self, rows: Rows, chosen: Tensor) -> bool:
        cells, order = (self._steps * self._shape[0] * self._shape[1] + rows.pairs)[chosen].sort()
        return counts_agree(rows.take(chosen).take(order), cells)

    def _table(self, rows: Rows, step: int, alike: bool, merge: bool = False) -> KnownTable:
        counts = rows.counts
        if not alike:
            counts = (self._steps == step) + 1 / rows.pairs.bincount(counts)[rows.pairs]
        rows = rows._replace(
            counts=counts if step == self._spec.horizon - 1 else counts * self._inner
        )
        if merge:
            states = self._shape[0]
            keys, owners = (rows.pairs * states + rows.after + 1).unique(return_inverse=True)
            counts = owners.bincount(rows.counts)
            rows = Rows(keys // states, keys % states - 1, counts, 0 * counts, 0 * counts)
        return KnownTable(rows, self._shape, self._options)

    def _asked(self, reward: Rewards) -> list[Tensor]:
        """For each step, [n]: the mean that `reward` would give each row's state and action."""
        pairs, order = self._rows.pairs.sort(stable=True)
        asked = torch.empty_like(self._inner)
        asked[order] = torch.arange(len(pairs)) - torch.searchsorted(pairs, pairs) < _SAMPLES
        owns = asked.split([len(piece) for piece in self._pieces])
        parts = [piece[own] for piece, own in zip(self._pieces, owns, strict=True) if own.any()]
        pairs, rewards = self._rows.pairs[asked], []
        for step in range(self._spec.horizon):
            given = torch.cat([reward(replace(x, steps=0 * x.steps + step)).cpu() for x in parts])
            rewards.append((pairs.bincount(given) / pairs.bincount())[self._rows.pairs])
        return rewards

    def _arrivals(self, tables: list[KnownTable], values: Sequence[Tensor | None]) -> Tensor:
        """[m]: the probability of each state after the last of `tables`."""
        return occupancy([*tables, tables[-1]], [*values, None], self._starts)[-1].sum(1)

    def _value(self, estimate: Estimate) -> Tensor:
        return best_values(estimate.action_values, self._options)

    def _greedy(self, values: list[Tensor]) -> Policy:
        heads = [TableQ(own.to(self._encoder.device)) for own in values]
        return ValuePolicy(self._spec, self._encoder, heads)


def can_share(featurizer: Featurizer) -> bool:
    """Whether its features are of the state alone, and the same at every step.

    Conjunctions do not count: a table gains nothing from them, and they take minutes to sift.
    """
    combined = (Conjunctions, GrownConjunctions)
    made = learned_parts(featurizer) or any(isinstance(x, combined) for x in featurizer.modules())
    return isinstance(featurizer, Crossed) and not made and not reads_the_step(featurizer)


def shared_table(
    spec: EnvSpec,
    featurizer: Featurizer,
    dataset: Dataset,
    former: list[int],
    rewards: Rewards | None,
) -> SharedTable | None:
    """The table of the columns that matter, if their values recur and the steps are alike.

    `former` columns stay. With `rewards`, those that bear on the reward matter too.
    """
    pieces = []
    for piece in dataset.pieces:
        own = torch.zeros(len(piece), dtype=torch.float64)
        for step in piece.steps.unique() if rewards else ():
            own[piece.steps == step] = rewards(piece[piece.steps == step]).to(own)  # type: ignore
        pieces.append(replace(piece, rewards=own, steps=piece.steps - piece.steps.min()))
    known = torch.tensor(former, dtype=torch.long, device=featurizer.device)
    seen = (chunk for piece in pieces for chunk in piece.frames.chunks())
    candidates = Candidates(featurizer, seen, known)
    episodes = stored_episodes(pieces, candidates.featurizer)
    kept = list(range(len(candidates.columns)))
    if not suits_table(kept, episodes):
        former = candidates.places(known).tolist()
        given = dict.fromkeys(former if former != kept else [], Reason("moved"))
        kept = sorted(relevant_inputs(episodes, given=given).kept.keys() - {STEP})
        if not kept or not suits_table(kept, episodes):
            return None
    table = SharedTable(spec, featurizer, dataset, candidates.columns[kept].tolist())
    return table if table.pays else None


def _planned(tables: list[KnownTable], values: Tensor | None) -> list[Estimate]:
    return list(plan_backward(tables, Bonus(), values))[::-1]


def _best(values: Tensor) -> Tensor:
    return values == values.amax(1, keepdim=True)
