"""Logs whose actions are those of a Box, or have too many combinations to list."""

import math

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import torchlmdp
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, collect, fit_offline, select_inputs
from torchlmdp.envs import EnvSpec, GymEnvironment
from torchlmdp.evaluation import estimate_value, mean_return
from torchlmdp.features import Identity, OneHot
from torchlmdp.policies import UniformPolicy

pytestmark = pytest.mark.filterwarnings("error")

DOSES = spaces.Box(np.float32([0, -2]), np.float32([8, 2]))
LEVELS = EnvSpec.of(spaces.Discrete(1), DOSES, levels=5)
SWITCHES = spaces.MultiDiscrete([2, 5, 3, 4, 3, 3], start=[0, -2, 1, 0, 0, 7])


def benefit(x, actions):
    """The first dose is best at 4. The second is best at the end that x points to."""
    return x * actions[:, 1] - (actions[:, 0] - 4) ** 2 / 8


def doses(seed, rows=2000, on_levels=False):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.uniform(-1, 1, (rows, 3)), columns=["x", "y", "z"])
    shares = random.integers(5, size=(rows, 2)) / 4 if on_levels else random.random((rows, 2))
    frame[["first", "second"]] = actions = DOSES.low + shares * (DOSES.high - DOSES.low)
    frame["reward"] = random.normal(benefit(frame.x, actions), 0.3)
    return frame.assign(propensity=1 / 25)


def read(frame, space=DOSES):
    columns = ["first", "second"]
    return LoggedData.from_frame(frame, None, columns, observations=[*"xyz"], action_space=space)


def test_actions_between_the_levels_give_the_best_ones_and_no_interval(tmp_path):
    fit, fresh = fit_offline(read(doses(0), LEVELS)), doses(1)
    torchlmdp.save_policy(fit.policy, tmp_path)
    actions = torchlmdp.load_policy(tmp_path).act(fresh, 0)
    assert benefit(fresh.x, actions).mean() > 0.93 * 2 * fresh.x.abs().mean()
    exported = fit.policy.export()(torch.tensor(fresh[[*"xyz"]].to_numpy()), torch.zeros(2000))
    assert np.array_equal(exported, actions)
    for found in fit.estimate, estimate_value(fit.policy, read(fresh, LEVELS)):
        assert found.value == pytest.approx(0.85, abs=0.15)
        assert math.isnan(found.low) and "rounded" in str(found)


def test_a_spec_sets_the_number_of_levels():
    spec = EnvSpec.of(spaces.Discrete(1), DOSES, levels=2)
    assert set(fit_offline(read(doses(0), spec)).policy.act(doses(1), 0)[:, 0]) <= {0, 8}


def test_actions_on_the_levels_get_an_interval_that_holds_though_the_entries_interact():
    """Only one combination of the 25 pays, which no sum of terms expresses."""
    held = 0
    for seed in range(20):
        frame = doses(seed, 1000, on_levels=True)
        paid = (frame["first"] == 6) & (frame["second"] == -1)
        data = read(frame.assign(reward=paid * (frame.y > 0)))
        found = estimate_value(lambda rows: [[6, -1]] * len(rows), data, Identity(data.space))
        held += found.low < 0.5 < found.high < found.low + 0.5
    assert held >= 18 and found.direct < 0.3


def test_a_table_gives_each_entry_its_probabilities():
    frame = doses(0, on_levels=True)
    table = [0, 0.5, 0.5, 0, 0, *[0.2] * 5]
    found = estimate_value(table, read(frame))
    assert found.low < -0.25 < found.high
    assert found.ips == pytest.approx((2.5 * frame["first"].isin([2, 4]) * frame.reward).mean())


def test_what_no_interval_could_cover_gets_none_or_is_refused():
    frame, random = doses(0, 500, on_levels=True), np.random.default_rng(0)
    between = estimate_value(lambda rows: [[4.5, 0]] * len(rows), read(frame, LEVELS))
    smooth = estimate_value(lambda rows: [[4.5, 0]] * len(rows), read(frame))
    assert math.isnan(smooth.low) and "between the few values" in str(smooth)
    unweighted = estimate_value(lambda rows: [[4, 0]] * len(rows), read(frame.iloc[:, :-1]))
    assert np.isnan([between.low, unweighted.low, unweighted.ips]).all()
    assert "nearest levels" in str(between) and "propensities" in str(unweighted)
    with pytest.raises(InputError, match="at random"):
        estimate_value(
            lambda rows: random.choice([0, 2], len(rows))[:, None] * [1, 1], read(frame, LEVELS)
        )


class Dials(gymnasium.Env):
    """Each dial that is at the end which the coin names pays an equal share of 1."""

    observation_space, action_space = spaces.Discrete(2), SWITCHES

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin = int(self.np_random.integers(2))
        return self.coin, {}

    def step(self, action):
        reward = np.mean(action == SWITCHES.start + self.coin * (SWITCHES.nvec - 1))
        return self.reset()[0], float(reward), False, False, {}


@pytest.mark.parametrize("options", [{}, {"discount": 0.5}, {"discount": None}])
def test_a_collected_log_of_many_combinations_is_solved(options):
    env = GymEnvironment(Dials, horizon=3)
    data = collect(env, UniformPolicy(env.spec), 300)
    assert data.propensities.unique().tolist() == pytest.approx([1 / 1080])
    fit = fit_offline(data, OneHot(data.space), **options)
    assert mean_return(env, fit.policy, 20) == pytest.approx(3)
    assert fit.estimate.value > 1.5 * fit.estimate.logged and math.isnan(fit.estimate.high)


def test_entries_that_were_logged_together_take_no_credit_for_each_other():
    """The first switch pays 1 and the second costs 0.3, but nine times in ten they move as one."""
    random = np.random.default_rng(0)
    actions = random.integers(2, size=(400, 4, 12))
    actions[..., 1] = actions[..., 0] ^ (random.random((400, 4)) < 0.1)
    episodes = [
        {"observations": random.normal(size=(5, 2)), "actions": each, "terminations": [0, 0, 0, 1]}
        | {"rewards": each[:, 0] - 0.3 * each[:, 1]}
        for each in actions
    ]
    data = LoggedData.from_episodes(episodes, action_space=spaces.MultiBinary(12))
    policy = fit_offline(data, Identity(spaces.Box(-9, 9, (2,)))).policy
    assert policy.act(np.zeros((4, 2)), np.arange(4))[:, :2].tolist() == [[1, 0]] * 4
    assert policy.heads[0].whitener is policy.heads[1].whitener


def test_a_level_that_was_never_logged_is_not_played_and_the_inputs_are_found():
    frame = doses(0).query("second < 1.4")
    assert fit_offline(read(frame, LEVELS), pessimism=0).policy.act(frame, 0)[:, 1].max() == 1
    assert select_inputs(read(frame)).columns == [0]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (None, "give their bounds as action_space"),
        (spaces.Box(-np.inf, np.inf, (2,)), "unbounded"),
        (spaces.Box(-2, 2, (2,)), "in entry 0, which the action space bounds by -2 and 2"),
        (spaces.Box(-9, 9, (3,)), r"the shape \[2\], and the action space has \[3\]"),
    ],
)
def test_a_space_that_does_not_fit_the_actions_is_named(space, message):
    with pytest.raises(InputError, match=message):
        read(doses(0, 20), space)
