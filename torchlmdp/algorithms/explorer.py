"""Exploring by covers: a featurizer and a `CoverHead` on a dataset. It needs no environment."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Progress
from torchlmdp.data.dataset import Dataset
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.sampler import Rollout, Sampler
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import Selected
from torchlmdp.heads.anchors import Plan
from torchlmdp.heads.cover_head import CoverHead
from torchlmdp.policies.base import Policy
from torchlmdp.policies.planned import HeldMoves, InTurn, PlannedPolicy, listed_moves
from torchlmdp.representation.base import frozen_copy
from torchlmdp.representation.relevance import AFFORDABLE, tested_inputs, with_few_actions
from torchlmdp.selection.sequential import Reason
from torchlmdp.serialization import describe, rebuild

MOST_MOVES = 81  # Four entries of a Box.
_MOST_DRAWN = 16  # With more features, a picture shows the codes.
_ROUNDS = 40  # In a budget.
# The model's updates in a round, at most one for so many decisions. The first and the last rounds
# take four times as many.
_UPDATES, _PER_UPDATE = 120, 10
_DECISIONS, _LONGEST_HOLD = 100, 8  # By default an episode has so many decisions, or more.
_SMALL_STEP = 0.1  # A network reads an entry on a scale at which a step changes it by no more.
_SAMPLED = 2000  # Steps that measure this.
_MEMBERS, _SCARCE = 6, 0.1  # A round's cover has so many, for that share of the anchors.


def count_moves(spec: EnvSpec) -> int:
    """How many actions an emulator would tell apart."""
    sizes = [spec.num_actions] if spec.terms is None else [min(3, x) for x in spec.terms.sizes]
    return math.prod(sizes)


class Sketch(NamedTuple):
    """`anchors` [m, 2], those that covers have `covered`, the next `goals`, and `paths` [·, 2]."""

    names: list[str]
    anchors: Tensor
    covered: Tensor
    goals: Tensor
    paths: list[Tensor]


class Explorer:
    """Each round, `play` the members of a cover of the scarcest anchors, and `update`.

    One transition of the emulator is an action that is held for `hold` steps, so that its effect
    stands out. Where `encoder` reads the entries of a vector, those that no action moves are left
    out. A learned encoder is trained with the head's model.
    """

    def __init__(
        self,
        spec: EnvSpec,
        encoder: Encoder,
        dataset: Dataset,
        seed: int,
        hold: int | None = None,
        anchors: int = 4000,
    ) -> None:
        self.spec, self.encoder, self._dataset, self._seed = spec, encoder, dataset, seed
        self._given_hold, self._anchors = hold, anchors
        self._parts = [part for part in learned_parts(encoder) if not part.fixed]
        entries = encoder if isinstance(encoder, Identity) else getattr(encoder, "flatten", None)
        self.entries: Any = entries if len(spec.observation.shape) == 1 else None
        usual = min(max(round(spec.horizon / _DECISIONS), 1), _LONGEST_HOLD)
        self.hold = hold or (1 if spec.masked else usual)
        self.kept: dict[int, Reason] = {}  # If empty, every entry is read.
        self.head: Any = None
        self.members: list[PlannedPolicy] = []
        self._covered, self._selected_at = torch.zeros(0), 0

    def play(self, sampler: Sampler, policy: Policy | None = None) -> Rollout:
        """One round's episodes, of the cover or of `policy`."""
        cover = InTurn(self.members) if self.members else HeldMoves(self.spec, self.hold)
        return sampler.rollout(policy or cover, min(_round_size(sampler), sampler.remaining))

    def update(self, sampler: Sampler, last: bool = False) -> Progress:
        """Fit the head, and cover anew for the next round of `sampler`."""
        dataset = self._dataset
        if dataset.transitions >= 2 * self._selected_at:
            self._select()
        rows, moves = self._decisions()
        if not len(moves):
            return Progress()
        data = StepData(dataset, Crossed(self.encoder, self.spec.num_actions), None)
        inputs = self._inputs()
        read = (lambda seen: seen) if self._parts else inputs
        first, final = rows[:, 0], rows.amax(1)
        before, after = self._read("before", first, read), self._read("after", final, read)
        updates = min(_UPDATES, len(moves) // _PER_UPDATE)
        updates *= 4 if last or not sampler.remaining or self.head is None else 1
        if self.head is None:
            discount = 1 - self.hold / max(self.spec.horizon, _DECISIONS)
            options = count_moves(self.spec), discount, self._anchors, self._seed
            self.head = CoverHead(inputs.width, *options).to(self.encoder.device)
        masks, starts = data.legal("after"), (dataset.column("steps") == 0).nonzero()[:, 0]
        fidelity = self.head.fit(
            *(before, moves, after, dataset.column("terminated")[final]),
            self._read("before", starts, read),
            next_mask=None if masks is None else masks[final],
            updates=updates,
            encoder=inputs if self._parts else None,
        )
        self._covered = torch.nn.functional.pad(self._covered, (0, len(rows) - len(self._covered)))
        cover = self.head.cover(min(_MEMBERS, _round_size(sampler)), _SCARCE, self._covered)
        self.members = self.policies(cover.policies)
        self._covered += cover.reach.sum(0).clamp(max=1).float()[self.head.moves[:, 2].cpu()]
        scalars = {
            "cover/size": len(cover.policies),
            "cover/uncovered_anchors": int(cover.uncovered.sum()),
            "emulator/anchors": len(cover.uncovered),
            "emulator/held_out_error": fidelity.error,
        }
        return Progress(scalars)

    def plan(self, rewards: Tensor) -> PlannedPolicy:
        """The best policy for the `rewards` [n] of the steps that the head was last fitted to."""
        rows = self._decisions()[0][: len(self.head.moves)]
        return self.policies([self.head.plan((rewards[rows] * (rows >= 0)).sum(1))], False)[0]

    def policies(self, plans: list[Plan], explore: bool = True) -> list[PlannedPolicy]:
        featurizer = frozen_copy(Crossed(self._inputs(), self.spec.num_actions))
        return [PlannedPolicy.of(self.spec, featurizer, plan, self.hold, explore) for plan in plans]

    @torch.no_grad()
    def sketch(self) -> Sketch:
        """The anchors and the latest episodes, in the two coordinates that change most slowly."""
        head, inputs, dataset = self.head, self._inputs(), self._dataset
        plain = bool(head.tabular) or (not self._parts and inputs.width <= _MOST_DRAWN)
        points, moves = (head.features if plain else head.codes).cpu(), head.moves.cpu()
        pace = (points[moves[:, 0]] - points[moves[:, 2]]).std(0) / points.std(0)
        pace = pace.where(pace > 0, torch.inf)
        alike = points.T.corrcoef().view(len(pace), -1)[pace.argmin()].nan_to_num(1) ** 2
        axes = torch.stack([pace.argmin(), (pace / (1 - alike).clamp(min=1e-9)).argmin()])
        paths: list[Tensor] = []
        for chunk in dataset.chunks[-_MEMBERS:]:
            episodes = chunk.by_episode()
            episode = episodes[: int((episodes.steps == 0).cumsum(0).le(1).sum())]
            features = inputs(episode.observations.to(inputs.device))
            paths.append((features if plain else head(features)).cpu()[:, axes])
        likely = (self._covered > 0.5).float()
        covered = moves[:, 2].bincount(likely, len(points)) > 0
        goals = torch.zeros_like(covered)
        for member in self.members:
            if member.explores:
                goals[~(head.ended & head.tabular).cpu()] |= member.head.plan.goals.cpu()
        names = [inputs.name(axis) if plain else f"Code {axis}" for axis in axes.tolist()]
        return Sketch(names, points[:, axes], covered, goals, paths)

    def state(self) -> dict[str, Any]:
        return {
            "modules": describe([self.head, self.members]),
            "kept": [[column, *reason] for column, reason in self.kept.items()],
            "counters": [self.hold, self._covered.clone(), self._selected_at],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        head, members = rebuild(state["modules"], self.encoder)
        self.head = head and head.to(self.encoder.device)
        self.members = [member.to(self.encoder.device) for member in members]
        self.kept = {column: Reason(*why) for column, *why in state["kept"]}
        self.hold, self._covered, self._selected_at = state["counters"]

    def _inputs(self) -> Encoder:
        narrow = self.kept and self.entries is self.encoder
        return (
            Selected(self.encoder, sorted(self.kept)).to(self.encoder.device)
            if narrow
            else self.encoder
        )

    @torch.no_grad()
    def _read(self, which: str, rows: Tensor, read: Any) -> Tensor:
        """`read` of the observations `before` or `after` those rows, which go chunk by chunk."""
        found, first = [], 0
        for chunk in self._dataset.chunks:
            inside = rows[(rows >= first) & (rows < first + len(chunk))] - first
            first += len(chunk)
            for part in inside.split(chunk.frames.batch_size) if len(inside) else ():
                seen = chunk.frames.take(getattr(chunk, which)[part])
                found.append(read(seen.to(self.encoder.device)))
        return torch.cat(found)

    def _sampled_steps(self) -> list[Tensor]:
        """The observations before and after some steps from all through the dataset."""
        count = self._dataset.transitions
        rows = torch.arange(0, count, 1 + count // _SAMPLED)
        return [self._read(which, rows, lambda seen: seen) for which in ("before", "after")]

    def _decisions(self) -> tuple[Tensor, Tensor]:
        """The rows [n, hold] through which a move was held, with −1 after an end, and the moves."""
        dataset, moves = self._dataset, listed_moves(self.spec)
        actions, ends = dataset.column("actions"), dataset.column("terminated")
        successors, rows = (
            dataset.successors(),
            [(dataset.column("steps") % self.hold == 0).nonzero()[:, 0]],
        )
        for _ in range(self.hold - 1):
            rows.append(successors[rows[-1]].where(rows[-1] >= 0, -1))
        spans, actions = torch.stack(rows, 1), actions.view(len(actions), -1)
        alike = ((actions[spans] == actions[spans[:, :1]]).all(2) | (spans < 0)).all(1)
        matches = (actions[spans[:, 0], None] == moves.view(len(moves), -1)).all(2)
        usable = alike & matches.any(1) & ((spans[:, -1] >= 0) | ends[spans.amax(1)])
        return spans[usable], matches[usable].int().argmax(1)

    def _select(self) -> None:
        """Suit the encoder's scales, the entries that it reads and the hold to the data."""
        dataset, first, former = self._dataset, not self._selected_at, {*self.kept}
        seen, self._selected_at = dataset.sample().to(self.encoder.device), dataset.transitions
        self.encoder.calibrate(seen)
        if self.entries is not None:
            unpaid = [replace(chunk, rewards=0 * chunk.rewards) for chunk in dataset.chunks]
            episodes = stored_episodes(unpaid, Crossed(self.entries, self.spec.num_actions))
            # What is drawn once for each episode, such as a goal, would keep episodes apart.
            changes = episodes.inputs.diff(dim=0) != 0
            drawn = changes.any(0) & ~changes[episodes.starts].any(0)
            found = tested_inputs(with_few_actions(episodes, self.spec), self.kept).kept | self.kept
            # Among few entries, a needless one costs less than a missing one.
            width = self.entries.width
            if width > AFFORDABLE or (3 * len(found) < width and not drawn.any()):
                self.kept = found
            else:
                rest = (~drawn).nonzero()[:, 0].tolist() * bool(drawn.any())
                self.kept = {column: found.get(column, Reason("untested")) for column in rest}
        for part in self._parts:
            part.standardise(seen, 0)
            part.strengths.nan_to_num_(0.0)
            if part.flatten is not None:  # On its own scale, a still pixel's noise looks large.
                before, after = (part.prepared(x, 0) for x in self._sampled_steps())
                noise = (after - before).std(0, correction=0)
                least = noise.where(noise > 0, noise.max()).min().clamp(min=_SMALL_STEP)
                part.spread[0] *= (noise / least).clamp(min=1)
            if self.kept:
                left_out = [column not in self.kept for column in range(part.spread.shape[1])]
                part.spread[0, left_out] = torch.inf
        if {*self.kept} != former and self.entries is self.encoder:
            self.head = None
        states = self.entries.columns(seen, 0, torch.tensor([*self.kept])) if self.kept else seen
        if first and self._given_hold is None and (states == states.long()).all():
            self.hold = 1  # On a grid, every step shows its action's effect.


def _round_size(sampler: Sampler) -> int:
    return max(1, round(sampler.budget / _ROUNDS))
