"""Filling a featurizer's grown conjunctions with those that stored transitions call for.

One loop, `_grow`, does the growing. The public functions only say what it has to predict.
"""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Rewards
from torchlmdp.data.steps import StepData
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.heads.iteration import Bonus, best_values, plan_discounted
from torchlmdp.heads.regression import Fit, NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.planning.grown import GrownRidge, SparseReader, SparseStates, as_sparse
from torchlmdp.selection.sequential import SHORT_HORIZON

# A column is never given up, so it must explain more than the best of millions would by chance.
_WORTH = 30.0
_MOST_RULES = 48  # For one target of one step.
_DISCOUNT, _SWEEPS, _TRACE = 0.95, 16, 0.8  # Of the value iteration on all steps together.


def grow_for_values(
    part: GrownConjunctions, spec: EnvSpec, dataset: Dataset, horizon: int | None
) -> None:
    """Add the conjunctions that a head needs, for each step or with None for all."""
    grow = grow_pooled if horizon is None or dataset.depth > SHORT_HORIZON else grow_by_step
    grow(part, dataset, spec.num_actions, terms=spec.terms)


def grow_by_step(
    part: GrownConjunctions,
    dataset: Dataset,
    actions: int,
    rewards: Rewards = lambda part: part.rewards,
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
        table = _explain(part, states, data.rows.pairs.cpu(), actions, targets)
        values = best_values(
            table, NextActions(None if legal is None else legal.cpu(), terms=terms)
        )


def grow_pooled(
    part: GrownConjunctions, dataset: Dataset, actions: int, terms: ActionTerms | None = None
) -> None:
    """Add the conjunctions that one discounted head needs, as far as half of the room left."""
    regressor = SparseReader(part.inputs, actions, terms).regressor(dataset, [])
    start = None

    def values() -> Fit:
        nonlocal start
        plan = plan_discounted(regressor, Bonus(), _DISCOUNT, _SWEEPS, start, _TRACE)
        start = plan.action_values
        return plan.fit

    if room := (part.width - len(part._held()) + 1) // 2:
        _grow(part, regressor, values, room)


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
        revealed[going] = _explain(part, after, arrivals, 1, (taken[going] == action).double())[
            :, 0
        ]
        _explain(part, before, pairs, actions, revealed)


def _explain(
    part: GrownConjunctions,
    states: "scipy.sparse.csr_array",
    pairs: Tensor,
    actions: int,
    targets: Tensor,
) -> Tensor:
    """[m, A]: the fit of `targets` [n] to conjunctions on `states` [m, d], which are added.

    `pairs` [n] are each target's state times `actions`, plus its action.
    """
    rows = Rows.single(pairs, torch.full_like(pairs, -1), targets)
    seen = SparseStates(states, torch.arange(states.shape[0]), 0)
    regressor = GrownRidge(seen, rows, actions, [], NextActions())
    _grow(part, regressor, lambda: regressor.fit(targets), _MOST_RULES)
    fit = regressor.fit(targets)
    return regressor.general.values(regressor.parts(fit.weights)[0]) + fit.offset


def _grow(
    part: GrownConjunctions, regressor: GrownRidge, fit: Callable[[], Fit], most: int
) -> None:
    """Fit and grow in turn, until the rules settle, and add at most `most` of them to `part`."""
    random = np.random.default_rng(0)
    for _ in range(2 * part.depth):
        former = regressor.general.rules
        if regressor.grow(fit(), most, part.depth, random, _WORTH) == former:
            break
    part._add([rule.conjunction for rule in regressor.general.rules])
