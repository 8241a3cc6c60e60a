"""An interval holds, or is not given."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from experiments.tasks.hard_logs import banner_log, confounded_log, joint_log, joint_reward
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.envs import EnvSpec, ObservationSpec
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity, OneHot
from torchlmdp.policies import Policy

LINE = spaces.Box(-1, 1, (1,))


class Rule(Policy):
    def __init__(self, decide, actions, horizon=1):
        super().__init__(EnvSpec(ObservationSpec.of(LINE), actions, horizon))
        self.decide = decide

    def forward(self, observations, step, generator, state, legal=None):
        return torch.as_tensor(self.decide(observations[:, 0].numpy())).long()


def waves(x, actions):
    """A best action that no line can follow."""
    return (np.abs(x) * 5 * actions).astype(int) % actions


def uniform_log(seed, actions, rate, horizon=1, episodes=1000):
    """The best action pays with probability `rate`, and the others a third as often."""
    random, size = np.random.default_rng(seed), episodes * horizon
    x, taken = random.uniform(-1, 1, size + 1), random.integers(actions, size=size)
    rewards = random.random(size) < np.where(taken == waves(x[:-1], actions), rate, rate / 3)
    ends = np.arange(size) % horizon == horizon - 1
    propensities = np.full(size, 1 / actions)
    return LoggedData(x[:-1], taken, rewards, x[1:], ends, propensities=propensities)


@pytest.mark.parametrize(
    ("actions", "rate", "horizon", "widest"),
    [(20, 0.6, 1, 0.4), (20, 0.02, 1, 0.15), (3, 0.6, 3, 1.2)],
)
def test_propensities_give_an_interval_that_holds_whatever_the_features(
    actions, rate, horizon, widest
):
    policy = Rule(lambda x: waves(x, actions), actions, horizon)
    logs = (uniform_log(seed, actions, rate, horizon) for seed in range(20))
    found = [estimate_value(policy, log, Identity(LINE)) for log in logs]
    assert sum(each.low <= rate * horizon <= each.high for each in found) >= 18
    assert np.mean([each.high - each.low for each in found]) < widest
    assert np.mean([each.value for each in found]) == pytest.approx(rate * horizon, abs=widest / 5)


def test_the_other_estimates_are_those_worked_by_hand():
    """The two rows of action 1 have the ratios 4 and 2."""
    zeros, rewards = np.zeros(4), [1.0, 0.5, 7, 7]
    data = LoggedData(
        zeros, [1, 1, 0, 0], rewards, zeros, np.ones(4), propensities=[0.25, 0.5, 0.5, 0.75]
    )
    found = estimate_value(Rule(np.ones_like, 2), data, Identity(LINE))
    assert (found.ips, found.snips) == pytest.approx((5 / 4, 5 / 6))
    assert "IPS 1.25, self-normalised IPS 0.8333" in str(found)


def test_what_the_logs_policy_never_does_may_have_any_value():
    """The log takes action 1 only where it pays. A line through its rewards says it always does."""
    x = np.random.default_rng(0).uniform(-1, 1, 1000)
    data = LoggedData(x, x > 0, x > 0, x, np.ones(1000), propensities=np.ones(1000))
    found = estimate_value(Rule(np.ones_like, 2), data, Identity(LINE))
    assert found.low < 0.5 < found.high


def skilled_log(propensities):
    """The log's policy is right 9 times in 10 on a rule that no line expresses."""
    random = np.random.default_rng(0)
    x, right = random.uniform(-1, 1, 4000), random.random(4000) < 0.9
    given = np.where(right, 0.9, 0.1) if propensities else None
    return LoggedData(x, (abs(x) > 0.5) == right, right, x, np.ones(4000), propensities=given)


@pytest.mark.filterwarnings("error")
def test_wrong_features_without_propensities_get_no_interval_and_a_reason():
    found = fit_offline(skilled_log(False), Identity(LINE)).estimate
    assert math.isnan(found.low) and math.isnan(found.high)
    assert "no interval" in str(found) and "Bellman test" in str(found)


def test_a_fit_that_is_worse_than_its_log_is_refused_unless_asked_for():
    with pytest.raises(InputError, match="worse than the log's own"):
        fit_offline(skilled_log(True), Identity(LINE))
    fit, x = (
        fit_offline(skilled_log(True), Identity(LINE), allow_worse=True),
        np.linspace(-1, 1, 999),
    )
    assert fit.estimate.low < (fit.policy.act(x, 0) == (abs(x) > 0.5)).mean() < fit.estimate.high


def test_a_shorter_life_than_the_logs_is_refused_though_every_reward_is_equal():
    """A wrong action ends the episode half of the time."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(600):
        x, right = random.uniform(-1, 1, 21), random.random(20) < 0.9
        ends = ~right & (random.random(20) < 0.5)
        length = int(ends.argmax()) + 1 if ends.any() else 20
        columns = {"actions": (abs(x[:20]) > 0.5) == right, "rewards": np.ones(20)}
        columns |= {"terminations": ends, "propensities": np.where(right, 0.9, 0.1)}
        episodes.append(
            {k: v[:length] for k, v in columns.items()} | {"observations": x[: length + 1]}
        )
    data = LoggedData.from_episodes(episodes)
    found = fit_offline(data, Identity(LINE), allow_worse=True).estimate
    assert found.low < 4 < found.high
    with pytest.raises(InputError, match="worse than the log's own"):
        fit_offline(data, Identity(LINE))


def adaptive_log(seed, rounds=600, batch=20):
    """SquareCB on a line for each action. It learns to avoid action 1 where the line is low."""
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, rounds)
    means, inputs = np.c_[0.5 + 0 * x, 0.2 + 0.6 * x**2], np.c_[x, np.ones(rounds)]
    taken, rewards, propensities = np.zeros((3, rounds))
    for first in range(0, rounds, batch):
        now, past = slice(first, first + batch), np.arange(rounds) < first
        rows = [past & (taken == action) for action in (0, 1)]
        lines = [np.linalg.lstsq(inputs[each], rewards[each], rcond=None)[0] for each in rows]
        gap = inputs[now] @ (lines[0] - lines[1])
        worse = 1 / (2 + 30 * first**0.5 * abs(gap))
        second = np.where(gap > 0, worse, 1 - worse)
        taken[now] = random.random(batch) < second
        propensities[now] = np.where(taken[now], second, 1 - second)
        rewards[now] = random.normal(means[now][range(batch), taken[now].astype(int)], 0.1)
    return LoggedData(x, taken, rewards, x, np.ones(rounds), propensities=propensities)


def test_the_log_of_a_learner_that_came_to_avoid_an_action_gives_intervals_that_hold():
    policy = Rule(np.ones_like, 2)
    found = [estimate_value(policy, adaptive_log(seed), Identity(LINE)) for seed in range(40)]
    assert sum(each.low < 0.4 < each.high for each in found) >= 36
    assert np.median([each.high - each.low for each in found]) < 0.7


def test_rare_rewards_or_costs_of_an_action_that_an_agent_avoids_are_allowed_for():
    logs = [banner_log(4000, 0.01, seed, batch=400) for seed in range(12)]
    for truth in 0.01, -0.01:
        found = [estimate_value([0, 1, 0], log, OneHot(log.space)) for log in logs]
        assert sum(each.low < truth < each.high for each in found) >= 11
        assert np.median([each.high - each.low for each in found]) < 0.1
        for log in logs:
            log.rewards *= -1


@pytest.mark.parametrize("logged", [True, False])
def test_rare_clicks_that_missed_the_few_heavy_rows_are_allowed_for(logged):
    """Action 1 has 20 rows and no click in one segment, and 1,600 rows and 16 in the other."""
    segments, rows = np.arange(4000) // 2000, np.arange(4000) % 2000
    shares = np.array([0.01, 0.8])[segments]
    taken = rows < 2000 * shares
    given = np.where(taken, shares, 1 - shares) if logged else None
    clicks = rows % 100 == 50
    data = LoggedData(segments, taken, clicks, segments, np.ones(4000), propensities=given)
    found = estimate_value([0, 1], data, OneHot(spaces.Discrete(2)))
    assert found.low < 0.005 and (0.01 + 0.05) / 2 < found.high < 0.15


def test_a_log_with_no_click_yet_gets_no_interval():
    found = estimate_value([0, 1], uniform_log(0, 2, rate=0), Identity(LINE))
    assert math.isnan(found.high) and "earned the same" in str(found)


@pytest.mark.parametrize(
    ("rows", "actions", "skill"), [(2000, 20, 0.5), (500, 20, 0.5), (200, 20, 0.5), (2000, 2, 1)]
)
def test_a_line_gets_no_interval_where_the_log_chose_by_stripes(rows, actions, skill):
    for seed in range(3):
        log = confounded_log(rows, seed, actions, skill)
        found = estimate_value({0: 1}, log, Identity(log.space))
        assert math.isnan(found.low) and found.warnings


def test_a_log_that_chose_by_a_threshold_on_the_features_keeps_its_interval():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 3000)
    taken = (x > 0) == (random.random(3000) < 0.9)
    data = LoggedData(x, taken, random.normal(0.5 + x * taken), x, np.ones(3000))
    found = estimate_value([0, 1], data, Identity(LINE))
    assert found.low < 0.5 < found.high < found.low + 0.3


def test_a_fits_interval_is_that_of_the_policy_that_it_returns():
    """Its halves often choose other corners of the Box than the whole log does."""
    for seed in range(12):
        log = joint_log(1000, seed)
        fit = fit_offline(log, Identity(spaces.Box(-9, 9, (2,))), allow_worse=True)
        worth = joint_reward(fit.policy.act(log.observations, 0)).mean()
        assert fit.estimate.low < worth < fit.estimate.high


def test_tables_of_states_by_actions_that_cannot_fit_are_refused():
    x, actions = np.linspace(-1, 1, 100_000), 200_000
    space = spaces.Discrete(actions)
    data = LoggedData(x, np.arange(100_000), x, x, np.ones(100_000), action_space=space)
    for call in fit_offline, lambda log: estimate_value({0: 1}, log):
        with pytest.raises(InputError, match=r"200,000 actions at each of 100,000 .* GB"):
            call(data)
