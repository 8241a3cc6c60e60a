"""A function and a table are judged as the policy that they stand for."""

import numpy as np
import pandas as pd
import pytest

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"episode": np.arange(1200) // 2, "step": np.arange(1200) % 2})
FRAME["plan"], FRAME["propensity"] = RANDOM.choice(["free", "pro"], 1200), 0.5
FRAME["action"] = RANDOM.choice(["call", "wait"], 1200)
FRAME["reward"] = (FRAME.action == "call") * np.where(FRAME.plan == "pro", 1, -1)
FRAME = FRAME.sample(frac=1, random_state=0)
CALLS = (FRAME.plan == "pro") * 1.0


def judged(policy, observations=("plan",)):
    data = LoggedData.from_frame(FRAME, observations=list(observations))
    return estimate_value(policy, data, Identity(data.space))


@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: np.where(rows.plan == "pro", "call", "wait"),
        lambda rows, step: np.c_[rows.plan == "pro", rows.plan != "pro"],
        lambda rows: pd.DataFrame({"wait": rows.plan != "pro", "call": rows.plan == "pro"}),
        pd.DataFrame({"wait": 1 - CALLS, "call": CALLS}),
        np.c_[CALLS, 1 - CALLS],
    ],
)
def test_each_form_of_a_policy_gives_the_ips_of_pandas_and_an_interval_that_holds(policy):
    found = judged(policy)
    ratios = 2.0 * ((FRAME.action == "call") == CALLS)
    products = ratios[FRAME.sort_values("step").index].groupby(FRAME.episode).cumprod()
    assert found.ips == pytest.approx((products * FRAME.reward).sum() / 600)
    assert found.low < 2 * CALLS.mean() < found.high
    assert found.direct == pytest.approx(2 * CALLS.mean(), abs=0.1)


def test_a_table_may_know_more_than_the_observations_and_a_function_may_read_the_step():
    found = judged(np.c_[CALLS, 1 - CALLS], observations=[])
    assert found.low < 1 < found.high and found.low > 0.5
    found = judged(lambda rows, step: np.where((rows.plan == "pro") & (step == 1), "call", "wait"))
    assert found.low < 0.5 < found.high < 0.7


def test_a_random_function_is_asked_often_enough():
    random = np.random.default_rng(0)
    found = judged(
        lambda rows: np.where(
            (rows.plan == "pro") & (random.random(len(rows)) < 0.3), "call", "wait"
        )
    )
    assert found.value == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0.5, 0.6], "must sum to 1"),
        (np.full((7, 2), 0.5), "one for each of the log's 1,200 rows"),
        (lambda rows: "call", "for each"),
        (lambda rows: ["Call"] * len(rows), r"plays \['Call'\]"),
        ("policy.pt", "policy must be"),
    ],
)
def test_a_bad_policy_is_named(policy, message):
    with pytest.raises(InputError, match=message):
        judged(policy)


@pytest.mark.parametrize("propensity", ["propensity", False])
def test_an_array_may_have_a_column_for_an_action_that_the_log_never_took(propensity):
    """Half of the policy's decisions earn 1. The others may earn anything from 0 to 1."""
    frame = pd.DataFrame({"action": [0, 1] * 500, "reward": [0, 1] * 500, "propensity": 0.5})
    data = LoggedData.from_frame(frame, None, observations=[], propensity=propensity)
    found = estimate_value([0, 0.5, 0.5], data)
    assert found.ips == 0.5 and 0.3 < found.low < 0.5 and found.high == pytest.approx(1)


def test_a_function_sees_the_columns_as_they_were_read():
    levels = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    columns = {
        "mobile": RANDOM.random(1200) < 0.5,
        "tier": RANDOM.integers(0, 3, 1200),
        "level": pd.Categorical.from_codes(RANDOM.integers(0, 3, 1200), dtype=levels),
        "spend": RANDOM.random(1200),
    }
    frame = FRAME.drop(columns=["episode", "step"]).assign(**columns)

    def rule(rows):
        by_tier = np.array(["wait", "call", "wait"])[rows.tier]
        return np.where(~rows.mobile & (rows.level >= "mid"), "call", by_tier)

    data = LoggedData.from_frame(frame, None, observations=list(columns))
    by_hand = (2 * (rule(frame) == frame.action) * frame.reward).mean()
    assert estimate_value(rule, data, Identity(data.space)).ips == pytest.approx(by_hand)
    data = LoggedData.from_frame(
        frame.assign(tier=frame.tier + 2**60), None, observations=[*columns]
    )
    with pytest.raises(InputError, match="tier has whole numbers"):
        estimate_value(rule, data, Identity(data.space))


def test_probabilities_may_be_rounded_to_two_decimals():
    assert judged({"call": 0.33, "wait": 0.66}).ips == pytest.approx(judged([1 / 3, 2 / 3]).ips)
