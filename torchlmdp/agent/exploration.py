"""How a bandit explores: as Thompson sampling does, with probabilities that are known exactly."""

from typing import NamedTuple

import numpy as np
import torch

from torchlmdp.agent.posterior import Posterior

_FLOOR = 0.02  # The most traffic that goes to poor actions while nothing hints at a change.


class ThompsonShares(NamedTuple):
    """Each action's share is about the probability that it is the best.

    An action that lies z standard errors below the best has odds of exp(−z − z²/2) against it.
    Those are near a normal posterior's, and need no draws, as in Maillard sampling. A standard
    error is `noise` times the root of a leverage. No value counts as below the `lowest` reward.

    Only trying an action shows that it has improved, so each also gets its part of the `floors`
    times gap / (`variance` + gap²). That is most at one deviation of the rewards, since a small gap
    hides any change, and a wide one is dear.
    """

    floors: np.ndarray
    noise: float = 1.0
    variance: float = 1.0
    lowest: float = 0.0

    @staticmethod
    def of(fit: Posterior, noise: float, lowest: float, rising: np.ndarray) -> "ThompsonShares":
        """For the variance `noise`, where `rising` multiplies the floor of each regression.

        The posterior is narrowed, as sampling explores more than pays where weights are many.
        """
        floors = 2 * fit.variance**0.5 * np.minimum(_FLOOR * rising, len(rising) / 2)
        width = (8 + fit.settled / len(rising)) ** -0.25
        return ThompsonShares(floors, width * noise**0.5, fit.variance, lowest - fit.mean)

    def __call__(
        self, values: np.ndarray, leverages: np.ndarray, legal: np.ndarray | None
    ) -> np.ndarray:
        """The odds [B, A] of the actions."""
        values = np.maximum(values, self.lowest, dtype=float)
        allowed = values if legal is None else np.where(legal, values, self.lowest)
        gaps = np.maximum.reduce(allowed, 1, keepdims=True) - values
        errors = gaps / (np.sqrt(leverages, dtype=float) * self.noise)
        floors = self.floors * gaps / (gaps.shape[1] * (self.variance + gaps * gaps))
        odds = np.exp(errors * (-0.5 * errors - 1)) + floors
        return odds if legal is None else odds * legal


def seeded(uniforms: np.ndarray) -> torch.Generator:
    """A generator for draws that take more than one of `uniforms` for each decision."""
    return torch.Generator().manual_seed(int(uniforms.view(np.int64)[0]))


def drawn(odds: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An action for each row of `odds` [B, A] and each of `uniforms` [B], and its probability."""
    totals = np.add.accumulate(odds, 1)
    whole = totals[:, -1]
    actions = (totals > (whole * uniforms)[:, None]).argmax(1)
    return actions, odds[np.arange(len(odds)), actions] / whole
