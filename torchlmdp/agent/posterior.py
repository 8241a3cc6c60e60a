"""A Bayesian ridge regression for each action, from sums alone."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchlmdp.agent.review import evidence
from torchlmdp.heads.elliptical import EllipticalBonus

_PRECISION = 1e-6  # The least ridge, and the least deviation as a share of the mean reward.


class Posterior(NamedTuple):
    """Rewards are `mean` + ⟨φ, w⟩ for the `weights` [A, w], and noise of the variance `noise`.

    ‖Wφ‖² is a row's leverage, for the `whitener` [A, w, w]. `variance` is that of the rewards.
    `strengths` [w] are χ² statistics of the columns, and `ridges` [w] are for the next fit.
    `settled` counts the weights that the data has settled, in all. Where actions have `Entries`,
    A is 1, and φ has a copy of the basis for each of their functions.
    """

    weights: np.ndarray
    whitener: np.ndarray
    ridges: np.ndarray
    strengths: np.ndarray
    mean: float = 0.0
    variance: float = 1.0
    noise: float = 1.0
    settled: float = 0.0

    @staticmethod
    def of(sums: np.ndarray, ridges: np.ndarray, kinds: Any, head: EllipticalBonus) -> "Posterior":
        """From each action's Σ[φ, y][φ, y]ᵀ, where φ starts with 1.

        Each fit takes one step of MacKay's rule for the ridges, λ = σ²·γ / Σw², where γ weights are
        settled. A column that stands out has a ridge of its own. The others share one with those
        of their `kinds` [w], and fade together if they are idle.
        """
        count, total, squares = sums[:, 0, 0].sum(), sums[:, 0, -1].sum(), sums[:, -1, -1].sum()
        mean, units = total / count, ridges**-0.5  # In these units, every ridge is 1.
        variance = max(squares / count - mean**2, (_PRECISION * mean) ** 2) or 1.0
        moments = (sums[:, -1, :-1] - mean * sums[:, 0, :-1]) * units
        head.assign(torch.from_numpy(sums[:, :-1, :-1] * (units[:, None] * units)))
        whitener = head.whitener.numpy()
        weights = (moments[:, None] @ whitener.mT @ whitener)[:, 0]
        unsettled = np.vecdot(whitener.mT, whitener.mT).clip(max=1 - _PRECISION**2)
        settled = (1 - unsettled).sum(0)
        residual = max(count * variance - np.vdot(weights, moments + weights), 0)
        noise = (residual + variance) / (max(count - settled.sum(), 0) + 1)

        strengths = (weights**2 / (unsettled * (1 - unsettled))).sum(0) / noise
        columns, weights = np.arange(len(units)), weights * units
        alone = (evidence(strengths, len(sums)) > 2 * np.log(len(units))) | (columns == 0)
        pools = np.where(alone, columns + kinds.max() + 1, kinds)
        sizes = np.bincount(pools, (weights**2).sum(0) / noise)[pools] + 1 / ridges
        ridges = ((np.bincount(pools, settled)[pools] + 1) / sizes).clip(
            _PRECISION, count * len(units)
        )
        whitener = whitener.astype(np.float32, order="C") * units.astype(np.float32)
        scalars = map(float, (mean, variance, noise, settled.sum()))
        return Posterior(weights.astype(np.float32), whitener, ridges, strengths, *scalars)

    def predicted(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """[n]: the reward of each row's action."""
        return np.vecdot(features, self.weights.take(actions, 0)).astype(float) + self.mean

    def read(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[B, w] → ⟨φ, w⟩ and the leverages, both [B, A]."""
        actions, width = self.weights.shape
        whitened = features.dot(self.whitener.reshape(-1, width).T).reshape(-1, actions, width)
        return features.dot(self.weights.T), np.vecdot(whitened, whitened)
