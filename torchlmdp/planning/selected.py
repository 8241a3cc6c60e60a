"""The regressor that chooses its columns for the targets at hand."""

import torch
from torch import Tensor

from torchlmdp.data.steps import StepData
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import Fit, NextActions, Regressor
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.selection.stepwise import select


class SelectingRegressor(Regressor):
    """Least squares on the `known` columns and, with `search`, on those chosen for each target.

    A column is chosen if it predicts the reward or the next value. `rewards` [n] replace the stored
    ones. `columns` are those of the latest fit.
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
        self.columns = self.rows.pairs[:0] if known is None else known

    def fit(self, targets: Tensor) -> Fit:
        data, rewards = self.data, self.rows.rewards
        if self._search and targets.min() < targets.max():
            narrow, candidates = data.narrowed(self.columns)
            parts, kept = parts_of(targets, rewards), candidates.places(self.columns)
            found = select(narrow.compact_features(), parts, data.blocks, kept)
            self.columns = candidates.columns[found.columns]
        return self._least_squares().fit(targets)

    def _least_squares(self) -> Ridge:
        """The regressor of `heads.ridge.least_squares`, on the `columns`."""
        states, actions = self.data.states(self.columns).double(), self.data.featurizer.num_actions
        return Ridge(states, self.rows, actions, 1.0, self.next_actions, Standardizer.by_spread)


def parts_of(targets: Tensor, rewards: Tensor) -> Tensor:
    """[n, 2]: the reward and the next value. Apart, a small one is not lost beside a noisy one."""
    values = targets - rewards
    # The subtraction leaves rounding errors, which would pass for a signal in a constant value.
    values *= bool(values.max() - values.min() > 1e-12 * targets.abs().max())
    return torch.stack([rewards, values], 1)
