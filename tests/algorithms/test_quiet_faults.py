"""Inputs that could give a wrong result in silence, or a false alarm."""

import warnings

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from scipy import sparse

from torchlmdp import InputError
from torchlmdp.algorithms import DiscountedLSVI, LoggedData, auto, fit_offline, select_inputs
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity
from torchlmdp.policies import Policy

pytestmark = pytest.mark.filterwarnings("ignore:The log cannot vouch")


def visits(seed=0, episodes=400, length=4, leaning=0.0):
    """Independent rows. Action 1 earns x, and is likelier for a member by `leaning`."""
    random, size = np.random.default_rng(seed), episodes * length
    rows = pd.DataFrame({"episode": np.arange(size) // length, "step": np.arange(size) % length})
    rows["x"], rows["member"] = random.normal(size=size), random.random(size) < 0.5
    rows["action"] = (random.random(size) < 0.5 + leaning * (2 * rows.member - 1)).astype(int)
    return rows.assign(reward=rows.action * rows.x + 0.3 * random.normal(size=size))


def fitted(frame, **roles):
    data = LoggedData.from_frame(frame, **roles)
    return fit_offline(data, Identity(data.space))


class Endless(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, shape=(1,), offset=0.0):
        self.observation_space, self.offset = Box(-np.inf, np.inf, shape, np.float64), offset

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        seen = self.offset + self.np_random.random(self.observation_space.shape)
        return seen, float(action), False, False, {}


@pytest.mark.parametrize("seed", range(4))
def test_a_missing_last_observation_is_not_taken_for_a_move(seed):
    found = select_inputs(LoggedData.from_frame(visits(seed, leaning=0.4)))
    assert list(found.reasons) == ["x"] and not found.warnings


def test_a_column_of_masks_is_obeyed_by_name_and_missed_when_absent():
    frame = visits()
    frame["legal"] = [
        [1, int(member or action)] for member, action in frame[["member", "action"]].values
    ]
    policy = fitted(frame, mask="legal").policy
    later = visits(1).assign(x=2.0)
    actions = policy.act(later.assign(legal=[[1, int(each)] for each in later.member]), 0)
    assert (actions == later.member).all()
    unmasked = LoggedData.from_frame(visits(1))
    with pytest.warns(UserWarning, match="lets it play illegal actions"):
        estimate_value(policy, unmasked, Identity(unmasked.space))


def test_an_offset_that_float32_cannot_hold_is_named():
    frame = visits().assign(clock=lambda rows: 1_700_000_000 + rows.index % 60)
    with pytest.warns(UserWarning, match=r"clock is near 1\.7e\+09 and varies by only 59"):
        LoggedData.from_frame(frame)
    for offset, named in (1e9, True), (1e3, False):
        env = GymEnvironment(Endless, {"offset": offset}, 5)
        learner = DiscountedLSVI(env, Identity(env.spec.observation), 10)
        learner.learn()
        assert any("Subtract its offset" in each for each in learner.warnings()) == named


class OwnClock(gymnasium.Env):
    observation_space, action_space = Discrete(7), Discrete(2)

    def __init__(self, shown):
        self.shown = shown

    def reset(self, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time if self.shown else action, float(action), self.time == 6, False, {}


@pytest.mark.parametrize("shown", [False, True])
def test_a_time_limit_that_is_neither_declared_nor_observed_is_named(shown):
    learner = auto(GymEnvironment(OwnClock, {"shown": shown}), episodes=20)
    learner.learn()
    assert any("env.horizon=6" in each for each in learner.warnings()) != shown


def test_the_cut_of_a_budget_in_steps_is_not_taken_for_the_environments_limit():
    learner = auto(GymEnvironment(OwnClock, {"shown": False}), steps=100)
    learner.learn()
    (warning,) = learner.warnings()
    assert "cut most episodes at 5 steps" in warning


@pytest.mark.filterwarnings("error:The policy looks worse")
def test_rounding_does_not_make_a_policy_look_worse_than_its_log():
    random = np.random.default_rng(0)
    seen, ends = random.normal(size=(421, 2)), np.arange(420) % 7 == 6
    data = LoggedData(seen[:-1], random.integers(2, size=420), np.full(420, 0.7), seen[1:], ends)
    assert fit_offline(data, Identity(Box(-9, 9, (2,)))).estimate.value == pytest.approx(4.9)


def test_a_deadline_that_late_starts_hide_is_named():
    frame = visits()
    with pytest.warns(UserWarning, match="end at the same step but start at different"):
        LoggedData.from_frame(frame[frame.step >= frame.episode % 3])
    with warnings.catch_warnings(action="error"):
        LoggedData.from_frame(frame[frame.step <= frame.episode % 4])


def test_a_count_that_the_log_showed_only_as_a_bit_is_noticed():
    frame = visits().assign(x=lambda rows: (rows.x > 0) * 1.0)
    policy = fitted(frame.assign(reward=frame.action * (3 - 2 * frame.x))).policy
    with pytest.warns(UserWarning, match="only 0 or 1 in the log"):
        policy.act(frame.assign(x=5.0), 0)


def test_rows_that_may_be_stacked_frames_come_with_a_notice():
    with pytest.warns(UserWarning, match="FlattenObservation"):
        auto(GymEnvironment(Endless, {"shape": (2, 4)}, 5), 10)


@pytest.mark.parametrize(("horizon", "named"), [(None, True), (50, False)])
def test_a_cut_by_the_budget_is_named(horizon, named):
    env = GymEnvironment(Endless, horizon=horizon)
    learner = DiscountedLSVI(env, Identity(env.spec.observation), steps=200)
    learner.learn()
    assert any("cut most episodes at 10 steps" in each for each in learner.warnings()) == named


def test_missing_arguments_are_named_and_unsigned_counts_are_read():
    counts = sparse.csr_array(np.eye(3, dtype=np.uint16) * 60_000)
    data = LoggedData(counts, [0, 1, 0], [0, 0, 1], counts, [1, 1, 1])
    assert data.observations.to_dense().diag().tolist() == [60_000] * 3
    with pytest.raises(InputError, match="given space="):
        Identity(data.space)
    with pytest.raises(InputError, match="episode must name a column"):
        LoggedData.from_frame(visits(), episode=None)


def test_a_foreign_policy_that_memorised_the_log_is_noticed():
    own, other = (LoggedData.from_frame(visits(seed)) for seed in (0, 1))

    class Nearest(Policy):
        def forward(self, observations, step, generator, state, legal=None):
            return own.actions[torch.cdist(observations, own.observations).argmin(1)]

    policy = Nearest(fitted(visits()).policy.spec)
    with pytest.warns(UserWarning, match="repeats the logged actions"):
        estimate_value(policy, own, Identity(own.space))
    assert not estimate_value(policy, other, Identity(other.space)).warnings
