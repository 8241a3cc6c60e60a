"""Exploring by covers on behalf of an LSVI learner, for as long as its reward gives no lead."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torchlmdp.algorithms.base import Progress
from torchlmdp.algorithms.explorer import MOST_MOVES, Explorer, count_moves
from torchlmdp.algorithms.learner import Learner, Round
from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Sampler
from torchlmdp.data.time_limit import short_limit
from torchlmdp.features.base import Crossed
from torchlmdp.policies.base import UniformPolicy
from torchlmdp.representation.selected_inputs import SelectedInputs


def gives_a_lead(dataset: Dataset) -> bool:
    """Whether the returns have depended on anything but the actions' own costs."""
    rewards, actions = dataset.column("rewards"), dataset.column("actions")
    if rewards.any() and dataset.column("terminated").any():
        return True
    kinds = actions.view(len(actions), -1).unique(dim=0, return_inverse=True)[1]
    usual = torch.zeros_like(rewards).scatter_reduce(0, kinds, rewards, "amax", include_self=False)
    return not torch.allclose(rewards, usual[kinds], atol=0)


class Scout:
    """Takes over the rounds of a `learner` that selects its inputs, if it needs that.

    The learner gets all the data. Once there is a lead, the emulator's plans for the reward
    alternate with its covers. Playing them corrects the emulator, and enters them in the race.
    After a third of the budget that was then left, LSVI takes over, until a last plan on all the
    data joins the final race.
    """

    def __init__(self, learner: Learner, sampler: Sampler) -> None:
        self._learner, self._sampler, spec = learner, sampler, learner.spec
        self.explorer: Explorer | None = None
        selects = isinstance(learner.representation, SelectedInputs)
        self._done = not selects or count_moves(spec) > MOST_MOVES
        self._raced = False  # Whether a plan on all the data has joined the last race.
        self._until: float | None = None  # The share of the budget, once there is a lead.

    def due(self) -> bool:
        """Whether the next round is its own. Tables and short episodes do well by optimism."""
        learner, features = self._learner, self._learner.representation
        if self._done or self.explorer or not features.ready:
            racing = learner.schedule.races(features.traits.settings) and not self._raced
            return bool(self.explorer) and (racing or not self._done)
        choice, spec = features.choice, learner.spec  # type: ignore[attr-defined]
        if gives_a_lead(learner.dataset) or (spec.terms is not None and spec.masked):
            self._done = True
        elif (
            choice.kind != "table"
            and not short_limit(spec, learner.dataset)
            and isinstance(features.featurizer, Crossed)
        ):
            self._start()
            learner.round = Round(UniformPolicy(spec), learner.round.size)
        return self.explorer is not None

    def play(self) -> Progress:
        """One round, after which the learner's next `round` may hold a plan to be judged."""
        learner, sampler, explorer = self._learner, self._sampler, self.explorer
        assert explorer is not None
        if last := self._done:
            explorer.update(sampler, last)
            self._enter_plan(explorer)
        judged, self._raced = learner.round.judged, last
        rollout = explorer.play(sampler, learner.round.policy if judged else None)
        learner.observe(rollout, sampler.uncut(rollout))
        learner.schedule.spent = spent = sampler.spent
        if last:
            return replace(learner.update(), whole_episodes=rollout)
        if self._until is None and gives_a_lead(learner.dataset):
            self._until = spent + (1 - spent) / 3
        self._done = spent >= (self._until or 1)
        progress = explorer.update(sampler)
        learner.round = Round(UniformPolicy(learner.spec), learner.round.size)
        if self._done or (self._until is not None and not judged):
            self._enter_plan(explorer)
        elif self._until is not None and explorer.head:  # Every other episode tries the plan.
            plan = explorer.plan(learner.dataset.column("rewards"))
            explorer.members = [each for member in explorer.members for each in (member, plan)]
        return replace(progress, whole_episodes=rollout)

    def _enter_plan(self, explorer: Explorer) -> None:
        learner = self._learner
        if explorer.head:
            plan = explorer.plan(learner.dataset.column("rewards"))
            learner.round = Round(plan, learner.round.size, judged=True)
            if not (self._sampler.remaining or learner.race.candidates):  # It cannot be played.
                learner.race.record(plan, [plan.value])

    def state(self) -> dict[str, Any]:
        explorer = self.explorer and self.explorer.state()
        return {"phase": [self._done, self._raced, self._until], "explorer": explorer}

    def restore(self, state: Mapping[str, Any]) -> None:
        (self._done, self._raced, self._until), self.explorer = state["phase"], None
        if state["explorer"]:
            self._start().restore(state["explorer"])

    def _start(self) -> Explorer:
        learner, seed = self._learner, self._sampler.generator.initial_seed()
        encoder = learner.representation.featurizer.encoder
        self.explorer = Explorer(learner.spec, encoder, learner.dataset, seed)
        return self.explorer
