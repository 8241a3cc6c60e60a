"""Real-valued actions: a fit is precise, stays where the log has data, and can be judged."""

import math

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import torchlmdp
from torchlmdp import InputError
from torchlmdp.algorithms import Agent, LoggedData, collect, fit_offline
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity
from torchlmdp.policies import UniformPolicy

pytestmark = pytest.mark.filterwarnings("error")

PRICES, PAIRS, LINE = spaces.Box(0, 100, (1,)), spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))
X = np.random.default_rng(1).uniform(-1, 1, (2000, 1))


def log(actions, rewards, space, seed=0, **options):
    noisy = np.random.default_rng(seed).normal(rewards, 0.1)
    return LoggedData(X, actions, noisy, X, np.ones(len(X)), action_space=space, **options)


def uniform(low, high, entries=1, seed=0):
    return np.random.default_rng([seed, 2]).uniform(low, high, (len(X), entries))


def revenue(prices):
    return prices[:, 0] * np.clip(1 - prices[:, 0] / 20, 0, 1)


@pytest.mark.parametrize("typos", [0, 3])
def test_prices_from_a_small_part_of_the_box_give_the_best_one(typos):
    prices = uniform(8, 12)
    prices[:typos] = 99
    fit = fit_offline(log(prices, revenue(prices), PRICES))
    assert fit.policy.act(X, 0) == pytest.approx(10, abs=0.2)
    assert fit.estimate.value == pytest.approx(5, abs=0.02) and math.isnan(fit.estimate.low)


@pytest.mark.parametrize("shape", [lambda gap: -(gap**2), lambda gap: np.exp(-((gap / 0.08) ** 2))])
def test_an_optimum_between_the_knots_is_found(shape):
    prices = uniform(0, 100)
    policy = fit_offline(log(prices, shape(prices[:, 0] / 100 - 0.27), PRICES)).policy
    assert policy.act(X[:9], 0) == pytest.approx(27, abs=2)


@pytest.mark.parametrize(
    ("centre", "width"),
    [(50 + 30 * X, 3 + 0 * X), (np.where(X > 0.2, 60, 10), np.where(X > 0.2, 20, 2))],
    ids=["sloped", "segments"],
)
def test_a_fit_keeps_to_the_range_that_a_rule_gave_each_observation(centre, width, tmp_path):
    """Within the log, a higher price always pays more."""
    prices = centre + width * uniform(-1, 1)
    fit = fit_offline(log(prices, prices[:, 0] / 10, PRICES))
    torchlmdp.save_policy(fit.policy, tmp_path)
    played = torchlmdp.load_policy(tmp_path).act(X, 0)
    low, high = np.quantile((played - centre) / width, [0.01, 0.99])
    assert 0.8 < low < high < 1.05
    inputs = torch.tensor(X), torch.zeros(len(X))
    exported = torch.export.export(fit.policy.export(), inputs).module()
    assert exported(*inputs).numpy() == pytest.approx(played, abs=1e-3)


def test_a_rule_that_left_no_choice_is_kept_and_valued_as_the_log():
    prices = 50 + 20 * X
    fit = fit_offline(log(prices, prices[:, 0], PRICES))
    assert fit.policy.act(X, 0) == pytest.approx(prices, abs=0.1)
    assert fit.estimate.value == pytest.approx(prices.mean(), abs=0.1)


def test_entries_that_were_logged_together_stay_together():
    actions = uniform(-0.8, 0.8, 2) @ [[1, 1], [0, 0.25]]
    played = fit_offline(log(actions, actions @ [1, -1], PAIRS)).policy.act(X, 0)
    assert played @ [1, -1] == pytest.approx(0.2, abs=0.02)


def test_a_few_tested_prices_give_one_of_them_with_an_interval():
    prices = np.random.default_rng(0).choice([7, 9.99, 13, 14.5], X.shape)
    fit = fit_offline(log(prices, revenue(prices), PRICES, propensities=0 * X + 0.25))
    assert (fit.policy.act(X, 0) == np.float32(9.99)).all()
    assert 4.9 < fit.estimate.low < 5 < fit.estimate.high < 5.1


@pytest.mark.parametrize("gridded", [False, True])
def test_entries_that_matter_only_together_get_the_best_pair_and_an_interval(gridded):
    actions = (uniform(-1.25, 1.25, 2) * 2).round() / 2 if gridded else uniform(-1, 1, 2)
    given = np.full(len(X), 1 / 25 if gridded else 1 / 4)
    fit = fit_offline(log(actions, actions.sum(1) ** 2, PAIRS, propensities=given), Identity(LINE))
    worth = (fit.policy.act(X, 0).sum(1) ** 2).mean()
    assert worth > 3.95 and 2 < fit.estimate.low < worth < fit.estimate.high


def test_an_input_that_bears_only_on_a_pair_is_selected():
    actions = uniform(-1, 1, 2)
    policy = fit_offline(log(actions, X[:, 0] * actions.prod(1), PAIRS), Identity(LINE)).policy
    assert (X[:, 0] * policy.act(X, 0).prod(1)).mean() > 0.48


def test_densities_give_an_interval_that_holds_whatever_the_features():
    """The reward is that of a wave in x, which a line misses. The log leans to high actions."""
    held = 0
    for seed in range(10):
        actions = uniform(0, 1, seed=seed) ** 0.5 / 2
        rewards = (np.cos(9 * X) * actions)[:, 0]
        data = log(actions, rewards, LINE, seed, propensities=8 * actions)
        found = estimate_value(lambda x: 0.25 + 0.2 * np.cos(9 * x), data, Identity(LINE))
        truth = (np.cos(9 * X) * (0.25 + 0.2 * np.cos(9 * X))).mean()
        held += found.low < truth < found.high < found.low + 0.4
    assert held >= 9 and found.direct < truth / 2


def test_a_policy_outside_the_logged_range_gets_no_interval():
    prices = uniform(8, 12)
    data = log(prices, revenue(prices), PRICES, propensities=0 * X + 0.25)
    found = estimate_value(lambda x: 0 * x + 50, data)
    assert math.isnan(found.low) and "outside the logged range" in str(found)
    partly = estimate_value(lambda x: np.where(x > 0.8, 50, 10), data)
    assert partly.high - partly.low > 0.05


def test_an_agents_log_judges_a_fixed_and_a_random_policy():
    agent = Agent(LINE, LINE, horizon=1)
    for ids in np.split(np.arange(len(X)), 4):
        agent.observe(-((agent.act(X[ids], episodes=ids)[:, 0] - 0.3) ** 2), episodes=ids)
    for policy, truth in (lambda x: 0 * x, -0.09), (UniformPolicy(agent.spec), -0.09 - 1 / 3):
        found = estimate_value(policy, agent.log())
        assert found.low < truth < found.high < found.low + 1
    with pytest.raises(InputError, match="very episodes"):
        estimate_value(agent.policy, agent.log())


class Order(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, dtype):
        self.action_space = spaces.Box(0, 8, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -float((action[0] - 3.0) ** 2), True, False, {}


@pytest.mark.parametrize(("dtype", "size"), [("float32", 8), ("int64", 9)])
def test_collect_records_how_likely_a_uniform_action_was(dtype, size):
    env = GymEnvironment(lambda: Order(dtype), horizon=1)
    data = collect(env, UniformPolicy(env.spec), 1000)
    low = (data.actions[:, 0] < 1) / data.propensities
    assert float(low.mean()) == pytest.approx(1, abs=0.25)
    assert float(data.propensities.reciprocal().mean()) == pytest.approx(size, abs=0.3)
    assert fit_offline(data).policy.act([0], 0) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("space", [PAIRS, None])
def test_the_entries_of_an_action_are_matched_by_name(space, tmp_path):
    def read(seed, columns):
        frame = pd.DataFrame(np.sign(uniform(-1, 1, 2, seed)), columns=["heat", "air"])
        frame = frame.assign(reward=frame.heat - frame.air, x=X[:, 0] + seed, propensity=0.25)
        return LoggedData.from_frame(frame, None, columns, observations=["x"], action_space=space)

    torchlmdp.save_policy(fit_offline(read(0, ["heat", "air"])).policy, tmp_path)
    policy, turned = torchlmdp.load_policy(tmp_path), read(1, ["air", "heat"])
    assert policy.spec.action_columns == ["heat", "air"]
    for judged in policy, lambda rows: pd.DataFrame({"heat": 1, "air": -1}, rows.index):
        assert estimate_value(judged, turned).value == pytest.approx(2, abs=0.02)


def test_episodes_may_list_their_entries_in_different_orders():
    actions = pd.DataFrame({"heat": [0.5], "air": [-0.5]})
    episodes = [
        {"observations": [0, 0], "actions": each, "rewards": [0], "terminations": [1]}
        for each in (actions, actions[["air", "heat"]])
    ]
    data = LoggedData.from_episodes(episodes, action_space=PAIRS)
    assert data.actions.tolist() == [[0.5, -0.5]] * 2
    episodes[1]["actions"] = actions.rename(columns={"air": "fan"})
    with pytest.raises(InputError, match=r"episodes\[1\].*matched by name"):
        LoggedData.from_episodes(episodes, action_space=PAIRS)
