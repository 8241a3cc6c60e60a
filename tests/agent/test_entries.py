"""Bandits whose actions have entries: real numbers, or too many combinations to list."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tests.agent.test_bandit import reals, serve
from torchlmdp.algorithms import Agent, LoggedData
from torchlmdp.evaluation import estimate_value

NOISE = np.random.default_rng(0).normal(0, 0.1, 8000)
SEEN = np.random.default_rng(1).normal(size=(8000, 2))


def served(space, reward, rounds=3000):
    """An agent, and the `reward(rows, actions)` that it earned in each round, without the noise."""
    agent = Agent(reals(2), space, 1)
    pay = lambda rows, chosen: reward(rows, chosen) + NOISE[:rounds][rows]  # noqa: E731
    actions = serve(agent, SEEN[:rounds], pay)
    return agent, reward(slice(0, rounds), actions)


@pytest.mark.parametrize(
    "shape", [lambda gap: -4 * gap**2, lambda gap: -abs(gap), lambda gap: np.exp(-100 * gap**2)]
)
def test_the_best_real_number_is_found_and_the_log_judges_its_neighbour(shape):
    agent, _ = served(spaces.Box(0, 1), lambda rows, actions: shape(actions[:, 0] - 0.27))
    assert agent.policy.act(SEEN[:20], 0) == pytest.approx(0.27, abs=0.02)
    estimate = estimate_value(lambda rows: np.full((len(rows), 1), 0.3), agent.log())
    assert estimate.low < shape(0.03) < estimate.high < estimate.low + 0.4


@pytest.mark.parametrize(
    ("space", "volume"),
    [
        (spaces.Box(-1, 2, (2,)), 9),
        (spaces.Box(np.float32([0, 1]), np.float32([4, 1])), 4),
        (spaces.Box(0, 99, (1,), int), 100),
        (spaces.MultiDiscrete([2, 9, 9, 9]), 1458),
    ],
)
def test_propensities_are_the_densities_of_the_draws(space, volume):
    agent, _ = served(space, lambda rows, actions: 0.05 * (actions[:, 0] > 0), 30)
    actions = agent.act(SEEN, episodes=range(8000))
    agent.observe(NOISE, episodes=range(8000))
    weights = 1 / agent.log(skip=30).propensities.numpy()  # They undo any preference.
    assert weights.mean() == pytest.approx(volume, rel=0.1) and weights.std() > 0.1 * volume
    assert all(map(space.contains, actions[:100]))


@pytest.mark.parametrize(
    ("reward", "best"),
    [(lambda a, b: (a + b) ** 2, 4), (lambda a, b: -4 * (a - b) ** 2 - (a + b - 0.6) ** 2, 0)],
)
def test_two_entries_that_matter_together(reward, best):
    agent, earned = served(spaces.Box(-1, 1, (2,)), lambda rows, actions: reward(*actions.T))
    assert reward(*agent.policy.act(SEEN[:20], 0).T) == pytest.approx(best, abs=0.02)
    assert earned[-1000:].mean() > best - 0.25


def test_the_best_number_follows_the_observation_and_outlasts_a_windfall():
    best, windfall = 0.5 + 0.3 * np.tanh(SEEN[:, 0]), 1e5 * (np.arange(8000) == 500)
    reward = lambda rows, actions: windfall[rows] - 4 * (actions[:, 0] - best[rows]) ** 2  # noqa: E731
    agent, _ = served(spaces.Box(0, 1), reward)
    assert abs(agent.policy.act(SEEN, 0)[:, 0] - best).mean() < 0.04


@pytest.mark.parametrize(
    "best", [np.repeat([0.27, 0.7], [6000, 2000]), np.linspace(0.2, 0.7, 8000)]
)
def test_the_best_number_is_followed_as_it_moves(best):
    reward = lambda rows, actions: -4 * (actions[:, 0] - best[rows]) ** 2  # noqa: E731
    agent, earned = served(spaces.Box(0, 1), reward, 8000)
    assert agent.policy.act(SEEN[:20], 0) == pytest.approx(0.7, abs=0.1)
    assert earned[-1500:].mean() > -0.08  # The first best number would earn −0.74.


def test_masked_levels_are_never_drawn():
    agent, legal = Agent(reals(2), spaces.MultiDiscrete([6] * 4), 1), np.arange(24) % 6 != 5
    for _ in range(10):
        actions = agent.act(SEEN[:50], episodes=range(50), mask=legal)
        agent.observe(actions.sum(1), episodes=range(50))
    assert agent.log().actions.max() == 4
    assert agent.policy.act(SEEN[:1], 0, mask=legal).tolist() == [[4] * 4]


def revenue(prices, best):
    return prices[:, 0] * (1 - prices[:, 0] / (2 * best)).clip(0)


@pytest.mark.parametrize("best", [10, 30])
def test_it_soon_finds_the_best_price_after_a_long_log(best):
    box, prices = spaces.Box(0, 100), np.random.default_rng(2).uniform(8, 12, (8000, 1))
    agent, paid = Agent(reals(2), box, 1), revenue(prices, best) + NOISE
    agent.learn_from(LoggedData(SEEN, prices, paid, SEEN, np.ones(8000, bool), action_space=box))
    pay = lambda rows, actions: revenue(actions, best) + NOISE[::-1][rows]  # noqa: E731
    played = serve(agent, SEEN[:3000], pay)
    assert agent.policy.act(SEEN[:20], 0) == pytest.approx(best, abs=1)
    assert revenue(played[500:], best).mean() > 0.97 * best / 2


def after_few_prices(box, best, horizon=1, low=8, high=12):
    """An agent that has learned from such prices. The next observations are the next rows."""
    prices = np.random.default_rng(2).uniform(low, high, (2000, 1)).astype(box.dtype)
    paid, ends = revenue(prices, best) + NOISE[:2000], np.arange(2000) % horizon == horizon - 1
    agent = Agent(reals(2), box, horizon)
    agent.learn_from(LoggedData(SEEN[:2000], prices, paid, SEEN[1:2001], ends, action_space=box))
    return agent


@pytest.mark.parametrize("horizon", [1, 2])
@pytest.mark.parametrize("top", [100, 1000])
def test_it_starts_among_the_prices_of_its_log(top, horizon):
    agent = after_few_prices(spaces.Box(0, top), 10, horizon)
    assert np.median(agent.policy.act(SEEN[:200], 0)) == pytest.approx(10, abs=0.7)
    played = agent.act(SEEN, episodes=range(8000))
    assert 8 <= played.min() < played.max() <= 12 and (abs(played - 10) < 1).mean() > 0.6
    agent.observe(NOISE, SEEN, True, episodes=range(8000))
    assert agent.log().actions.numpy() == pytest.approx(played, abs=1e-3)
    assert (1 / agent.log().propensities).mean() == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize(
    ("box", "best", "logged"),
    [
        (spaces.Box(0, 100), 3, (8, 12)),
        (spaces.Box(0, 100), 30, (10.1, 10.1)),
        (spaces.Box(0, 100), 30, (10, 10.000002)),
        (spaces.Box(0, 100, (1,), int), 30, (8, 12)),
        (spaces.Box(0, 1000), 300, (8, 12)),
    ],
)
def test_it_moves_on_from_a_log_of_few_prices(box, best, logged, tmp_path):
    agent = after_few_prices(box, best, 1, *logged)
    pay = lambda rows, actions: revenue(actions, best) + NOISE[::-1][rows]  # noqa: E731
    serve(agent, SEEN[:60], pay, 20)
    agent.save(tmp_path / "agent.pt")
    played = serve(agent, SEEN[:2000], pay, 50)
    assert agent.policy.act(SEEN[:20], 0) == pytest.approx(best, rel=0.05)
    assert revenue(played[1000:], best).mean() > 0.97 * best / 2
    assert np.array_equal(serve(Agent.load(tmp_path / "agent.pt"), SEEN[:2000], pay, 50), played)


@pytest.mark.parametrize("shape", [(), (1,), (2, 2)])
@pytest.mark.parametrize("value", [0, 0.12, 1])
def test_a_log_of_one_action_leaves_room_around_it(shape, value):
    box, actions = spaces.Box(0, 1, shape), np.full((3, *shape), value, np.float32)
    agent, ones = Agent(reals(2), box, 1), np.ones(3)
    agent.learn_from(LoggedData(SEEN[:3], actions, ones, SEEN[:3], ones > 0, action_space=box))
    played = agent.act(SEEN[:50], episodes=range(50))
    assert played.shape == (50, *shape) and played.std() > 0 and abs(played - value).max() < 0.1


def test_longer_episodes_move_on_from_the_logged_prices_too():
    agent, random = after_few_prices(spaces.Box(0, 100), 20, horizon=2), np.random.default_rng(3)
    seen = random.normal(size=(81, 25, 2))
    for turn in range(80):
        paid = revenue(agent.act(seen[turn], episodes=range(25)), 20) + random.normal(0, 0.1, 25)
        agent.observe(paid, seen[turn + 1], turn % 2 == 1, episodes=range(25))
    assert revenue(agent.policy.act(SEEN[:200], 0), 20).mean() > 9.5  # The log's best earns 8.4.


def test_the_action_columns_of_logs_are_matched_by_name(tmp_path):
    box, random = spaces.Box(0, 1, (2,)), np.random.default_rng(0)
    rows = pd.DataFrame(random.random((600, 3)), columns=["x", "price", "dose"])
    rows["reward"] = rows.price - rows.dose
    first, second = (
        LoggedData.from_frame(part, None, names, observations=["x"], action_space=box)
        for part, names in [(rows[:100], ["price", "dose"]), (rows[100:], ["dose", "price"])]
    )
    agent = Agent(first.space, box, 1)
    agent.learn_from(first)
    agent.save(tmp_path / "agent.pt")
    agent = Agent.load(tmp_path / "agent.pt")
    agent.learn_from(second)
    assert agent.policy.act(rows[:1], 0)[0] == pytest.approx([1, 0], abs=0.1)
