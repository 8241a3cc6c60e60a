"""Bounding the pull of a reward that has no others of its size."""

import numpy as np

_RECURRING = 3  # So many rewards of one size count in full, however large they are.


def bounded_rewards(rewards: np.ndarray, horizon: int = 1) -> np.ndarray:
    """`rewards` [n], with each outlier pulled in to one span beyond the others.

    The span runs from the third lowest reward to the third highest. An outlier lies over `horizon`
    spans outside it, and so outweighs a whole episode. Without a span nothing is one, so the first
    clicks count. A clip by the usual deviation would erase all rare rewards.
    """
    if len(rewards) < 2 * _RECURRING:
        return rewards
    low, high = np.sort(rewards)[[_RECURRING - 1, -_RECURRING]]
    span = high - low or np.inf
    usual = (rewards >= low - horizon * span) & (rewards <= high + horizon * span)
    return np.where(usual, rewards, rewards.clip(low - span, high + span))
