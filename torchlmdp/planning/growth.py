"""Filling a featurizer's grown conjunctions with those that stored transitions call for."""

from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Rewards
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.heads.iteration import Bonus, best_values, plan_discounted
from torchlmdp.heads.regression import Fit, NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.planning.grown import GrownRidge, Sparse, SparseReader, SparseStates, as_sparse
from torchlmdp.selection.sequential import SHORT_HORIZON

# A column is never given up, so it must explain more than the best of millions would by chance.
_WORTH = 30.0
_MOST_RULES = 48  # For one target of one step.
DISCOUNT, SWEEPS, TRACE = 0.95, 8, 0.8  # Of a value iteration on conjunctions for all steps.


def grow_for_values(
    part: GrownConjunctions, spec: EnvSpec, dataset: Dataset, horizon: int | None
) -> None:
    """Add the conjunctions that each step needs, or with None or long episodes one head for all.

    One head takes at most half of the room that is left.
    """
    if horizon is not None and dataset.depth <= SHORT_HORIZON:
        return grow_by_step(part, spec, dataset, lambda chunk: chunk.rewards)
    regressor = SparseReader(part.inputs, spec.num_actions, spec.terms).regressor(dataset, [])

    def fits() -> Iterator[Fit]:
        start = None
        while True:
            plan = plan_discounted(regressor, Bonus(), DISCOUNT, 2 * SWEEPS, start, TRACE)
            start = plan.action_values
            yield plan.fit

    if room := (part.width - len(part._held()) + 1) // 2:
        _grow(part, regressor, fits(), room)


def grow_by_step(part: GrownConjunctions, spec: EnvSpec, dataset: Dataset, paid: Rewards) -> None:
    """Add the conjunctions that each step's action values need, from the last step back."""
    values = torch.zeros(0)
    for step in reversed(range(dataset.depth)):
        data = StepData(dataset, Crossed(part.inputs, spec.num_actions), step)
        if not len(data):
            continue
        after, legal = data.rows.after.cpu(), data.legal()
        following = torch.nn.functional.pad(values, (0, 1))[after if len(values) else 0 * after]
        targets = dataset.gather(step, paid).double().cpu() + following
        states, pairs = as_sparse(data.states()[:, 0].cpu()), data.rows.pairs.cpu()
        table = _explain(part, states, pairs, spec.num_actions, targets)
        values = best_values(table, NextActions(legal, terms=spec.terms).to(table.device))


def grow_for_dynamics(part: GrownConjunctions, data: StepData) -> None:
    """Add conjunctions of the next state that reveal the action, and those that predict them.

    It reads no reward. Conjunctions that predict the episode's end are added too.
    """
    actions = data.featurizer.num_actions
    data = StepData(data.dataset, Crossed(part.inputs, actions), data.step)
    going, taken = ~data.ended.cpu(), data.actions.cpu()
    before, pairs = as_sparse(data.features().cpu()), torch.arange(len(data)) * actions + taken
    after, arrivals = as_sparse(data.mean_features().cpu()[going]), torch.arange(int(going.sum()))
    if not going.all():
        _explain(part, before, pairs, actions, going.double())
    for action in taken[going].unique():
        revealed = torch.zeros(len(data), dtype=torch.float64)
        played = (taken[going] == action).double()
        revealed[going] = _explain(part, after, arrivals, 1, played)[:, 0]
        _explain(part, before, pairs, actions, revealed)


def _explain(
    part: GrownConjunctions, states: Sparse, pairs: Tensor, actions: int, targets: Tensor
) -> Tensor:
    """[m, A]: the fit of `targets` [n] to conjunctions on `states` [m, d], which are added.

    `pairs` [n] are each target's state times `actions`, plus its action.
    """
    rows = Rows.single(pairs, torch.full_like(pairs, -1), targets)
    seen = SparseStates(states, torch.arange(states.shape[0]), 0)
    regressor = GrownRidge(seen, rows, actions, [], NextActions())
    _grow(part, regressor, map(regressor.fit, repeat(targets)), _MOST_RULES)
    fit = regressor.fit(targets)
    return regressor.general.values(regressor.parts(fit.weights)[0]) + fit.offset


def _grow(part: GrownConjunctions, regressor: GrownRidge, fits: Iterator[Fit], most: int) -> None:
    """Fit and grow in turn, until the rules settle, and add at most `most` of them to `part`."""
    random = np.random.default_rng(0)
    for fit in islice(fits, 2 * part.depth):
        former = regressor.general.rules
        if regressor.grow(fit, most, part.depth, random, _WORTH) == former:
            break
    part._add([rule.conjunction for rule in regressor.general.rules])
