"""Rewards that have no others of their size."""

import numpy as np
import pytest

from torchlmdp.logs.outliers import bounded_rewards


@pytest.mark.parametrize(
    ("usual", "rare", "horizon", "counted"),
    [
        ([0, 1], [1e5, -1e5], 1, [2, -1]),
        ([0, 1], [1e5, 9e4, 8e4], 1, [1e5, 9e4, 8e4]),
        ([0, 0], [1], 1, [1]),
        ([0, 1], [50, 1e5], 100, [50, 2]),
    ],
    ids=["alone", "recurring", "a first click", "a goal and a fault"],
)
def test_only_a_reward_without_others_of_its_size_is_pulled_in(usual, rare, horizon, counted):
    assert bounded_rewards(np.array(usual * 9 + rare), horizon).tolist() == usual * 9 + counted
