"""One step's least squares on fixed rows, laid out to be fitted thousands of times.

Each of POEM's covers plans back through all earlier steps, so a run takes O(H²) of these fits.
"""

from torch import Tensor

from torchlmdp.heads.regression import Fit, NextActions, Regressor
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer


class TransitionRidge(Regressor):
    """The fit of `heads.ridge.least_squares`, for `rows` from `states` [m, A or 1, c].

    It is several times as quick as a `Ridge`, because tables over the states are in float32 and
    have the action as their outermost dimension. That is precise enough for a cover or a draft.
    """

    def __init__(
        self, states: Tensor, legal: Tensor | None, rows: Rows, actions: int, blocks: int
    ) -> None:
        self.rows, self.next_actions = rows, NextActions(legal)
        self.shape, self._blocks = (len(states), actions), blocks
        self._places = rows.pairs % actions * len(states) + rows.pairs // actions  # In [A, m].
        self._scaler = Standardizer.by_spread(states.double())
        features = self._scaler(states.double()).transpose(0, 1).flatten(0, 1)
        self._features = features.float().contiguous()
        head = RidgeQ(features.shape[1], blocks=blocks).to(states.device)
        head.update(features[self._places % len(features)], rows.pairs % actions)
        self._inverse_gram = head.bonus.whitener.mT @ head.bonus.whitener

    def fit(self, targets: Tensor) -> Fit:
        """The offset is part of the `weights`, which are [blocks, c + 1, K] for K targets."""
        columns = targets.reshape(len(targets), -1)
        shifted = columns - columns[0]  # A constant becomes exactly 0, so that the actions tie.
        mean = shifted.mean(0)
        totals = self._features.new_zeros(columns.shape[1], self.shape[0] * self.shape[1])
        weights = self._solve(totals.index_add_(1, self._places, (shifted - mean).float().T))
        weights[:, -1] += (columns[0] + mean) / self._scaler.constant
        values = self._values(weights).view(*self.shape[::-1], *targets.shape[1:])
        return Fit(self, targets, 0.0, weights, values.transpose(0, 1))  # type: ignore[arg-type]

    def influence(self, visits: Tensor) -> Tensor:
        """[n]: each row's share in the fitted value, summed over `visits` [m, A] to the states."""
        weights = self._solve(visits.T.float().reshape(1, -1))
        shares = self._values(weights).flatten().index_select(0, self._places).double()
        return shares + (visits.sum() - shares.sum()) / len(shares)

    def coefficients(self, fit: Fit) -> Tensor:
        """[blocks, c + 1]: one target's fit, as weights on the given features and an intercept."""
        return self._scaler.unscaled(fit.weights[..., 0])

    def _solve(self, totals: Tensor) -> Tensor:
        """Each action and state's total target [K, A·m] → the weights."""
        moments = totals.view(len(totals), self._blocks, -1) @ self._features
        return self._inverse_gram @ moments.double().permute(1, 2, 0)

    def _values(self, weights: Tensor) -> Tensor:
        """The weights → [blocks, ·, K], whose entries are in the order of [A, m, K]."""
        values = weights.float().mT.flatten(0, 1) @ self._features.T
        return values.view(self._blocks, weights.shape[2], -1).mT.contiguous()
