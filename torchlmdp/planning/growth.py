"""Filling a featurizer's grown conjunctions with those that stored transitions call for."""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Transitions
from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.data.steps import StepData
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.features.base import Crossed
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.planning.bonuses import ScaledBonus
from torchlmdp.planning.grown import GrownRidge, SparseReader, SparseStates, as_sparse
from torchlmdp.planning.loops import best_values, plan_discounted
from torchlmdp.planning.reward_scale import RewardScale

# A column is never given up, so it must explain more than the best of millions would by chance.
_WORTH = 30.0
_MOST_TERMS = 48  # For one target of one step.
_DISCOUNT, _SWEEPS, _TRACE = 0.95, 16, 0.8  # Of the value iteration between two turns of growth.


def grow_for_dynamics(part: GrownConjunctions, data: StepData) -> None:
    """Add conjunctions of the next state that reveal its origin, and those that predict them.

    A next state's origin is the state and action that led to it. In the first of two passes it is
    only the action, and in the second the prediction that the first pass made.
    """
    data = StepData(data.dataset, Crossed(part.inputs, data.featurizer.num_actions), data.step)
    going = ~data.ended.cpu()
    before = as_sparse(data.features().cpu())
    if not going.all():
        _explain(part, before, data, going.double())
    if not going.any():
        return
    after = as_sparse(data.mean_features().cpu()[going])
    origins = torch.nn.functional.one_hot(data.actions.cpu()).double().mT
    for last in False, True:
        next_features = torch.zeros_like(origins)
        for next_feature, origin in zip(next_features, origins, strict=True):
            next_feature[going] = _explain(part, after, None, origin[going], keep=last)[:, 0]
        predicted = [
            _explain(part, before, data, next_feature, keep=last) for next_feature in next_features
        ]
        origins = torch.stack(
            [table.gather(1, data.actions.cpu()[:, None])[:, 0] for table in predicted]
        )


def grow_by_step(
    part: GrownConjunctions,
    dataset: Dataset,
    actions: int,
    rewards: Callable[[Transitions], Tensor] = lambda part: part.rewards,
    terms: ActionTerms | None = None,
) -> None:
    """Add the conjunctions that each step's action values need, from the last step back."""
    values = torch.zeros(0)
    for step in reversed(range(dataset.depth)):
        data = StepData(dataset, Crossed(part.inputs, actions), step)
        if not len(data):
            continue
        after = data.rows.after.cpu()
        following = torch.nn.functional.pad(values, (0, 1))[after if len(values) else 0 * after]
        targets = dataset.gather(step, rewards).double().cpu() + following
        states, legal = as_sparse(data.states()[:, 0].cpu()), data.legal()
        table = _explain(part, states, data, targets, pairs=data.rows.pairs.cpu())
        values = best_values(
            table, NextActions(None if legal is None else legal.cpu(), terms=terms)
        )


def grow_pooled(
    part: GrownConjunctions, dataset: Dataset, actions: int, terms: ActionTerms | None = None
) -> None:
    """Add the conjunctions that one discounted head needs, as far as half of the room left."""
    regressor = SparseReader(part.inputs, actions, terms).regressor(dataset, [])
    rewards, random, start = regressor.rows.rewards, np.random.default_rng(0), None
    bonus = ScaledBonus(RewardScale(1, [float(rewards.min()), float(rewards.max())], _DISCOUNT))
    room = (part.width - len(part._held()) + 1) // 2
    for _ in range(2 * part.depth if room else 0):
        plan = plan_discounted(regressor, bonus, _DISCOUNT, _SWEEPS, start, _TRACE)
        regressor.grow(plan.fit, room, part.depth, random, _WORTH)
        start = plan.action_values
    part._add([term.conjunction for term in regressor.terms])


def _explain(
    part: GrownConjunctions,
    states: "scipy.sparse.csr_array",
    data: StepData | None,
    targets: Tensor,
    pairs: Tensor | None = None,
    keep: bool = True,
) -> Tensor:
    """[m, A]: the fit of `targets` [n] to new conjunctions on `states`, for the actions of `data`.

    Without `pairs`, each target has its own state. Without `data`, there is one action.
    """
    actions, places = 1 if data is None else data.featurizer.num_actions, torch.arange(len(targets))
    if pairs is None:
        pairs = places if data is None else places * actions + data.actions.cpu()
    ends = torch.full_like(places, -1)
    rows, hashes = Rows.single(pairs, ends, targets), torch.arange(states.shape[0])
    regressor = GrownRidge(SparseStates(states, hashes, 0), rows, actions, [])
    random, fit = np.random.default_rng(0), regressor.fit(targets)
    for _ in range(2 * part.depth):
        former = regressor.terms
        regressor.grow(fit, _MOST_TERMS, part.depth, random, _WORTH)
        fit = regressor.fit(targets)
        if regressor.terms == former:
            break
    if keep:
        part._add([term.conjunction for term in regressor.terms])
    return regressor.general(fit.weights) + fit.offset
