"""Logs that cannot judge a policy are refused, and others are not."""

import numpy as np
import pytest
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity

SEGMENTS, PLANE = spaces.Discrete(20), spaces.Box(-9, 9, (2,))


def one_step(seen, actions, rewards, rows=slice(None), **options):
    columns = seen, actions, rewards, seen, np.ones(len(seen))
    return LoggedData(*(column[rows] for column in columns), **options)


def clicks(seed, probabilities):
    random = np.random.default_rng(seed)
    actions = random.choice(len(probabilities), 5000, p=probabilities)
    return random.integers(20, size=5000), actions, random.random(5000) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_a_fresh_log_of_another_logging_policy_is_not_taken_for_the_fits_own(seed):
    skewed = np.r_[0.85, np.full(29, 0.15 / 29)]
    own = one_step(*clicks(seed, skewed))
    policy = fit_offline(own, Identity(SEGMENTS)).policy
    fresh = one_step(*clicks(100 + seed, np.full(30, 1 / 30)))
    assert estimate_value(policy, fresh, Identity(SEGMENTS)).value == pytest.approx(0.05, abs=0.05)
    with pytest.raises(InputError, match="these very episodes"):
        estimate_value(policy, own, Identity(SEGMENTS))


def test_any_part_of_the_fits_log_is_refused_but_not_the_same_customers_on_another_day():
    random = np.random.default_rng(0)
    seen = random.normal(size=(1500, 2))
    day, other_day = (random.integers(2, size=(2, 1500)) for _ in range(2))
    policy = fit_offline(one_step(seen, *day, slice(1000)), Identity(PLANE)).policy
    for rows in random.permutation(1000)[:100], slice(500, 1500), slice(None):
        with pytest.raises(InputError, match="these very episodes"):
            estimate_value(policy, one_step(seen, *day, rows), Identity(PLANE))
    for log in one_step(seen, *day, slice(1000, None)), one_step(seen, *other_day):
        assert estimate_value(policy, log, Identity(PLANE)).value == pytest.approx(0.5, abs=0.1)


def test_a_masked_policy_is_not_judged_on_a_log_without_masks():
    seen, actions, rewards = clicks(0, [0.5, 0.5])
    masks = np.c_[np.ones(5000), (actions == 1) | (seen > 9)]
    data = one_step(seen, actions, rewards, masks=masks, next_masks=masks)
    policy = fit_offline(data, Identity(SEGMENTS)).policy
    with pytest.raises(InputError, match="Give the log its masks"):
        estimate_value(policy, one_step(*clicks(1, [0.5, 0.5])), Identity(SEGMENTS))
