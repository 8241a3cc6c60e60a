"""Noticing that the world has changed."""

from typing import NamedTuple

import numpy as np

_MEMORIES = 64 * 4 ** np.arange(5)  # In rows.
_EVIDENCE = 7.0  # In nats, beyond what the luckiest of the sums would show.
WINDOW = 256  # Rewards, which `has_fallen` sets beside four times as many before them.
_FALL = 6.0  # In standard errors.


def has_fallen(rewards: np.ndarray) -> bool:
    """Whether the latest rewards are clearly below those before, for a fit that shows no errors."""
    earlier, latest = rewards[-5 * WINDOW : -WINDOW], rewards[-WINDOW:]
    if len(earlier) < WINDOW:
        return False
    error = (earlier.var() / len(earlier) + max(earlier.var(), latest.var()) / WINDOW) ** 0.5
    return bool(earlier.mean() - latest.mean() > _FALL * error)


class RecentErrors(NamedTuple):
    """Σφe and its `variances`, both [memories, 2A, w], in which each row fades as others follow.

    In a steady world the errors e of a fit have no trend along any of its features φ, so each sum
    is a martingale. Delyon's inequality bounds it by Σφ²(e² + 2σ²) / 3, however skewed e is.
    An action has a second sum for the few rows in which it was not greedy, or the rest would drown
    them out.
    """

    sums: np.ndarray
    variances: np.ndarray

    @staticmethod
    def none(actions: int, width: int) -> "RecentErrors":
        return RecentErrors(*np.zeros((2, len(_MEMORIES), 2 * actions, width), np.float32))

    def adding(
        self, features: np.ndarray, actions: np.ndarray, trials: np.ndarray, errors: np.ndarray
    ) -> "RecentErrors":
        """With new rows, whose `errors` are in units of σ. `trials` mark those not greedy."""
        rows = np.append(np.arange(len(errors)), trials.nonzero())
        actions = 2 * actions[rows] + (np.arange(len(rows)) >= len(errors))
        fading = np.exp(-len(errors) / _MEMORIES, dtype=np.float32)[:, None, None]
        sums, variances, order = self.sums * fading, self.variances * fading**2, actions.argsort()
        features, actions, errors = features[rows[order]], actions[order], errors[rows[order], None]
        firsts = np.append(True, actions[1:] != actions[:-1]).nonzero()[0]
        sums[:, actions[firsts]] += np.add.reduceat(features * errors, firsts)
        variances[:, actions[firsts]] += np.add.reduceat(features**2 * (errors**2 + 2), firsts) / 3
        return RecentErrors(sums, variances)

    def since_change(self) -> int | None:
        """About how many rows have followed a change, if there has been one."""
        sums = self.sums[:, ::2]
        evidence = (sums**2 / (self.variances[:, ::2] + 1)).max((1, 2)) / 2
        changed = evidence.max() > np.log(sums.size) + _EVIDENCE
        return int(_MEMORIES[evidence.argmax()]) if changed else None

    def rising(self, categories: np.ndarray) -> np.ndarray:
        """[A]: the odds that each action now pays σ more than its fit, or 1 if they are less.

        It may do so overall, or in its trials in one of the `categories`, which are columns. Along
        a number, the trials of any curved reward would seem to rise.
        """
        overall = (self.sums[..., 0] - self.variances[..., 0] / 2).max(0).reshape(-1, 2).max(1)
        sums, variances = self.sums[:, 1::2, categories], self.variances[:, 1::2, categories]
        partly = (abs(sums) / 2 - variances / 8).max((0, 2), initial=0) - np.log1p(len(categories))
        return np.exp(np.maximum(overall, partly).clip(0, _EVIDENCE))
