"""The regressor that chooses its columns for the targets at hand."""

import torch
from torch import Tensor

from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.data.steps import StepData
from torchlmdp.heads.values import Standardizer
from torchlmdp.planning.regressors import Fit, Regressor
from torchlmdp.planning.ridge import Ridge
from torchlmdp.selection.stepwise import select


class Selected(Regressor):
    """Least squares on the `known` columns and, with `search`, on those chosen for each target.

    A column is chosen if it predicts the reward or the next value. `rewards` [n] replace the stored
    ones.
    """

    def __init__(
        self,
        data: StepData,
        known: Tensor | None = None,
        search: bool = True,
        rewards: Tensor | None = None,
    ) -> None:
        self.data, self._search, self.next_actions = data, search, NextActions(data.legal())
        self.rows = data.rows if rewards is None else data.rows._replace(rewards=rewards)
        self.known = self.rows.pairs[:0] if known is None else known

    def fit(self, targets: Tensor) -> Fit:
        return self.chosen_for(targets).fit(targets)

    def chosen_for(self, targets: Tensor) -> Ridge:
        data, columns, rewards = self.data, self.known, self.rows.rewards
        if self._search and targets.min() < targets.max():
            narrow, candidates = data.narrowed(columns)
            parts, kept = parts_of(targets, rewards), candidates.places(columns)
            found = select(narrow.compact_features(), parts, data.blocks, kept)
            columns = candidates.columns[found.columns]
        return least_squares_on(data, columns, data.states(columns), self.rows)


def parts_of(targets: Tensor, rewards: Tensor) -> Tensor:
    """[n, 2]: the reward and the next value. Apart, a small one is not lost beside a noisy one."""
    values = targets - rewards
    # The subtraction leaves rounding errors, which would pass for a signal in a constant value.
    values *= bool(values.max() - values.min() > 1e-12 * targets.abs().max())
    return torch.stack([rewards, values], 1)


def least_squares_on(data: StepData, columns: Tensor, states: Tensor, rows: Rows) -> Ridge:
    """The regressor of `heads.ridge.least_squares`, on `states` that hold the step's `columns`."""
    featurizer = data.featurizer
    ridge = Ridge(featurizer.num_actions, featurizer.blocks, 1.0, Standardizer.by_spread, columns)
    ridge.add(states.double(), data.legal(), rows)
    return ridge
