"""What a bandit meets in a service: change, rare and huge rewards, new categories and actions."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.agent.exploration import ThompsonShares, drawn
from torchlmdp.agent.posterior import Posterior
from torchlmdp.algorithms import Agent, LoggedData
from torchlmdp.heads import EllipticalBonus


def reals(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


def serve(agent, seen, pay, batch=100):
    """Its actions, where `pay(rows, actions)` gives the rewards of a slice of `seen`."""
    chosen = []
    for first in range(0, len(seen), batch):
        rows = slice(first, first + batch)
        ids = range(len(seen[rows]))
        chosen.append(agent.act(seen[rows], episodes=ids))
        agent.observe(pay(rows, chosen[-1]), episodes=ids)
    return np.concatenate(chosen)


def noisy(best, random):
    """Pays 1 with a probability of 0.7 for the `best` action, and of 0.2 for any other."""
    luck = random.random(len(best))
    return lambda rows, actions: 1.0 * (luck[rows] < np.where(actions == best[rows], 0.7, 0.2))


def test_its_draws_are_not_those_of_a_users_generator_with_the_same_seed():
    seen = np.random.default_rng(0).random((400, 1))
    actions = Agent(reals(1), spaces.Discrete(2), horizon=1, seed=0).act(seen, episodes=range(400))
    assert abs(np.corrcoef(seen[:, 0], actions)[0, 1]) < 0.2


def test_the_posterior_is_that_of_a_ridge_regression_on_the_rows():
    random, ridges = np.random.default_rng(0), np.array([0.5, 2, 30])
    rows = np.concatenate([np.ones((2, 20, 1)), random.normal(size=(2, 20, 3))], 2)
    fit = Posterior.of(rows.mT @ rows, ridges, np.arange(3), EllipticalBonus(3, blocks=2))
    asked = np.float32([[1, 0.3, -2]])
    values, leverages = fit.read(asked)
    for action, own in enumerate(rows):
        inverse = np.linalg.inv(own[:, :3].T @ own[:, :3] + np.diag(ridges))
        weights = inverse @ own[:, :3].T @ (own[:, 3] - rows[..., 3].mean())
        assert values[0, action] == pytest.approx(asked[0] @ weights, abs=1e-5)
        assert leverages[0, action] == pytest.approx(asked[0] @ inverse @ asked[0], rel=1e-5)


def test_shares_are_near_thompsons_and_are_the_probabilities_of_the_draws():
    values, legal = np.tile([3.0, 2, 9], (10_000, 1)), np.tile([True, True, False], (10_000, 1))
    odds = ThompsonShares(np.zeros(3))(values, np.ones_like(values), legal)
    actions, reported = drawn(odds, np.arange(10_000) / 10_000)
    assert reported == pytest.approx(np.bincount(actions)[actions] / 10_000, abs=1e-3)
    assert actions.max() == 1 and actions.mean() == pytest.approx(stats.norm.cdf(-1), abs=0.03)


@pytest.mark.parametrize("age", [3000, 30_000])
def test_it_is_right_again_soon_after_a_change_at_any_age(age):
    random = np.random.default_rng(0)
    seen = random.normal(size=(age + 2000, 3))
    best = (seen.argmax(1) + (np.arange(len(seen)) >= age)) % 3
    agent = Agent(reals(3), spaces.Discrete(3), 1)
    assert (serve(agent, seen, noisy(best, random)) == best)[-500:].mean() > 0.8
    assert "changed" in agent.choices()[-1]


def test_a_bandit_with_a_row_for_each_action_follows_a_drift_and_goes_on_once_saved(tmp_path):
    random, angles = np.random.default_rng(0), np.linspace(0, np.pi, 6000)[:, None]
    seen, agent = random.normal(size=(6000, 30, 2)), Agent(reals(30, 2), spaces.Discrete(30), 1)
    worth = seen[..., 0] * np.cos(angles) + seen[..., 1] * np.sin(angles)
    paid = worth + random.normal(size=(6000, 1))
    pay = lambda rows, actions: paid[rows][range(len(actions)), actions]  # noqa: E731
    assert worth[range(6000), serve(agent, seen, pay)].mean() > 0.8 * worth.max(1).mean()
    save_policy(agent.policy, tmp_path)
    policy, asked = load_policy(tmp_path), torch.from_numpy(seen[-50:]).float()
    assert (policy.act(seen[-50:], 0) == worth[-50:].argmax(1)).mean() > 0.5
    exported = torch.export.export(policy.export(), (asked, torch.zeros(50))).module()
    torch.testing.assert_close(exported(asked, torch.zeros(50)), policy.action_values(asked, 0))
    agent.save(tmp_path / "agent.pt")
    twins = agent, Agent.load(tmp_path / "agent.pt")
    assert np.array_equal(*(serve(each, seen[:600], pay) for each in twins))


@pytest.mark.parametrize("from_a_log", [False, True])
def test_rows_that_only_happen_to_be_as_many_as_the_actions_are_read_together(from_a_log):
    random = np.random.default_rng(0)
    seen, agent = random.normal(size=(2000, 3, 3)), Agent(reals(3, 3), spaces.Discrete(3), 1)
    pay, actions = noisy(best := seen[:, 0].argmax(1), random), random.integers(3, size=2000)
    if from_a_log:
        agent.learn_from(LoggedData(seen, actions, pay(slice(None), actions), seen, best >= 0))
    else:
        serve(agent, seen, pay)
    assert (agent.policy.act(seen, 0) == best).mean() > 0.85


def test_rows_that_name_many_items_are_valued_item_by_item():
    random = np.random.default_rng(0)
    items, worth = random.integers(300, size=(4000, 4, 1)), random.random(300)
    agent = Agent(spaces.MultiDiscrete(np.full((4, 1), 300)), spaces.Discrete(4), 1)
    offered = worth[items[..., 0]]
    serve(agent, items, lambda rows, actions: offered[rows][range(len(actions)), actions])
    assert offered[range(4000), agent.policy.act(items, 0)].mean() > 0.95 * offered.max(1).mean()


def test_it_notices_that_an_action_which_it_had_given_up_has_improved():
    rates, luck = np.tile([0.5, 0.2, 0.2], (13_000, 1)), np.random.default_rng(0).random(13_000)
    rates[10_000:, 2] = 0.8
    agent, seen = Agent(spaces.Discrete(1), spaces.Discrete(3), 1), np.zeros(13_000, int)
    chosen = serve(agent, seen, lambda rows, a: luck[rows] < rates[rows][range(len(a)), a])
    assert (chosen[9000:10_000] == 0).mean() > 0.95 and (chosen[-1000:] == 2).mean() > 0.9


def test_it_notices_that_an_action_has_improved_in_one_context_however_old_it_is():
    late = []
    for seed in range(3):
        random, rates = np.random.default_rng(seed), np.full((38_000, 4), 0.2)
        luck, seen = random.random(38_000), random.integers(4, size=38_000)
        rates[range(38_000), seen], changed = 0.5, (np.arange(38_000) >= 30_000) & (seen == 0)
        rates[changed, 1] = 0.9
        pay = lambda rows, a: luck[rows] < rates[rows][range(len(a)), a]  # noqa: B023, E731
        chosen = serve(Agent(spaces.Discrete(4), spaces.Discrete(4), 1, seed), seen, pay, 250)
        late.append((chosen[changed][-200:] == 1).mean())
    assert np.median(late) > 0.8


def test_it_follows_a_slow_drift():
    random, angles = np.random.default_rng(0), np.linspace(0, np.pi, 12_000)
    seen = random.normal(size=(12_000, 2))
    best = 1 * (seen[:, 0] * np.cos(angles) + seen[:, 1] * np.sin(angles) > 0)
    chosen = serve(Agent(reals(2), spaces.Discrete(2), 1), seen, noisy(best, random))
    assert (chosen == best)[6000:].mean() > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_rare_clicks_find_the_best_banner_and_nothing_is_forgotten(seed):
    luck, rates = np.random.default_rng(seed).random(40_000), np.array([1, 1, 2, 1, 1]) / 100
    agent = Agent(spaces.Discrete(1), spaces.Discrete(5), 1, seed)
    chosen = serve(agent, np.zeros(40_000, int), lambda rows, a: luck[rows] < rates[a], 500)
    assert (chosen[-4000:] == 2).mean() > 0.9 and "changed" not in agent.choices()[-1]


@pytest.mark.parametrize("at", [0, 1000])
@pytest.mark.parametrize("size", [1e5, -1e5])
def test_one_huge_reward_does_no_harm(at, size):
    random = np.random.default_rng(0)
    seen, windfall = random.normal(size=(3000, 3)), size * (np.arange(3000) == at)
    agent, pay = Agent(reals(3), spaces.Discrete(3), 1), noisy(seen.argmax(1), random)
    serve(agent, seen, lambda rows, actions: pay(rows, actions) + windfall[rows])
    assert (agent.policy.act(seen, 0) == seen.argmax(1)).mean() > 0.9
    assert agent.log().rewards.abs().max() >= 99_999


def test_rare_large_orders_count_in_full():
    luck = np.random.default_rng(0).random(4000)
    agent = Agent(spaces.Discrete(1), spaces.Discrete(2), 1)
    actions = np.arange(4000) % 2
    rewards = np.where(actions, 500.0 * (luck < 0.01), luck < 0.5)
    seen = np.zeros(4000, int)
    agent.learn_from(LoggedData(seen, actions, rewards, seen, np.ones(4000, bool)))
    means = [rewards[actions == action].mean() for action in (0, 1)]
    assert agent.policy.action_values([0], 0)[0].tolist() == pytest.approx(means, abs=0.5)


def test_a_windfall_on_trial_is_followed_up_and_its_recurrence_is_no_change():
    luck, pulls = np.random.default_rng(0).random(12_000), [0]

    def pay(rows, actions):  # The second action pays 500 on every hundredth pull, from its 40th.
        counts = pulls[-1] + actions.cumsum()
        pulls.append(counts[-1])
        return np.where(actions, 500.0 * (counts % 100 == 40), luck[rows] < 0.5)

    agent = Agent(spaces.Discrete(1), spaces.Discrete(2), 1)
    assert serve(agent, np.zeros(12_000, int), pay)[-3000:].mean() > 0.9
    assert "changed" not in agent.choices()[-1]


def episodes(agent, rounds, show, pay):
    """Ten episodes of two steps at a time. Returns the rewards of the last."""
    for _ in range(rounds):
        seen = show()
        for step in range(2):
            paid, seen = pay(seen, agent.act(seen, episodes=range(10))), show()
            agent.observe(paid, seen, step == 1, episodes=range(10))
    return paid


def test_one_huge_reward_does_no_harm_in_episodes():
    random, agent = np.random.default_rng(0), Agent(spaces.Discrete(2), spaces.Discrete(2), 2)
    show = lambda: random.integers(2, size=10)  # noqa: E731
    episodes(agent, 5, show, lambda seen, actions: 1.0 * (seen == actions))
    agent.act(np.zeros(50, int), episodes=range(50), mask=[0, 1])
    agent.observe(1e5 * np.eye(50)[0], np.zeros(50, int), True, episodes=range(50))
    assert agent.policy.act([0, 1], 0, mask=[1, 1]).tolist() == [0, 1]


BEST = {"us": "a", "uk": "b", "de": "c", "fr": "a", "es": "b"}


def from_a_log_of_two_countries(horizon):
    past = pd.DataFrame({"country": ["us", "uk"] * 30, "action": [*"abc"] * 20})
    past["reward"] = past.country.map(BEST) == past.action
    log = LoggedData.from_frame(past, None, observations=["country"])
    agent = Agent(log.space, log.labels, horizon)
    agent.learn_from(log)
    return agent


@pytest.mark.parametrize("horizon", [1, 2])
def test_new_categories_are_learned_and_logged_by_name(horizon, tmp_path):
    agent, random = from_a_log_of_two_countries(horizon), np.random.default_rng(0)
    first, countries = agent.policy, pd.DataFrame({"country": [*BEST]})
    show = lambda: countries.sample(10, replace=True, random_state=random)  # noqa: E731
    pay = lambda seen, actions: seen.country.map(BEST).to_numpy() == actions  # noqa: E731
    for _ in range(30):
        if horizon == 1:
            agent.observe(
                pay(seen := show(), agent.act(seen, episodes=range(10))), episodes=range(10)
            )
        else:
            episodes(agent, 1, show, pay)
        assert len(agent.policy.act(countries, 0)) == 5
    agent.save(tmp_path / "agent.pt")
    agent = Agent.load(tmp_path / "agent.pt")
    assert agent.policy.act(countries, 0).tolist() == [*BEST.values()]
    log = agent.log()
    assert {log.space.labels[0][code] for code in log.observations.flatten()} == {*BEST}
    assert log.observations.min() == 0 and len(first.spec.observation.labels[0]) == 2


def test_a_second_log_brings_its_categories_and_a_refused_call_brings_none():
    agent = from_a_log_of_two_countries(1)
    with pytest.raises(InputError, match="2 rows"):
        agent.act(pd.DataFrame({"country": ["it", "pl"]}), episodes=[0])
    with pytest.raises(InputError, match="spelling"):
        agent.act(pd.DataFrame({"country": ["it", "IT"]}), episodes=[0, 1])
    later = pd.DataFrame({"country": "de", "action": [*"abc"] * 20, "reward": [0, 0, 1] * 20})
    agent.learn_from(LoggedData.from_frame(later, None, observations=["country"]))
    assert agent.spec.observation.labels == [["uk", "us", "de"]]
    assert agent.policy.act(pd.DataFrame({"country": ["de", "uk"]}), 0).tolist() == ["c", "b"]


@pytest.mark.parametrize("horizon", [1, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_actions_that_are_added_are_learned_logged_and_saved(horizon, masked, tmp_path):
    agent, seen, worth = Agent(spaces.Discrete(2), ["a", "b"], horizon), [0, 1] * 5, "bac"

    def play(rounds):
        mask = [1] * agent.spec.num_actions if masked else None
        for _ in range(rounds * horizon):
            paid = [*map(worth.index, agent.act(seen, episodes=range(10), mask=mask))]
            agent.observe(paid, seen, False, episodes=range(10))
        return mask

    mask = play(20)
    agent.act([0], episodes=["late"], mask=mask)
    agent.add_actions(["c"])
    agent.save(tmp_path / "agent.pt")
    agent = Agent.load(tmp_path / "agent.pt")
    agent.observe([1], [0], True, episodes=["late"])
    mask = play(20)
    assert agent.policy.act([0, 1], 0, mask=mask).tolist() == ["c", "c"]
    log = agent.log()
    assert log.labels == ["a", "b", "c"] and len(log) == 400 * horizon + 1
    assert not masked or log.masks[:, 2].sum() == 200 * horizon


def test_numbered_actions_count_on_and_known_ones_are_refused():
    agent = Agent(reals(1), spaces.Discrete(2, start=1, dtype=np.int32), 1)
    agent.add_actions([3, 4])
    chosen = agent.act(np.zeros((50, 1)), episodes=range(50))
    assert {*chosen} == {1, 2, 3, 4} and chosen.dtype == np.int32
    named, box = Agent(reals(1), ["call"], 1), Agent(reals(1), spaces.Box(0, 1), 1)
    cases = [(agent, [4], "already"), (named, ["Call"], "Spell"), (named, "mail", "list")]
    for each, labels, message in [*cases, (box, [2], "entries")]:
        with pytest.raises(InputError, match=message):
            each.add_actions(labels)


def test_a_category_of_many_values_costs_what_its_data_does_and_is_learned(tmp_path):
    random = np.random.default_rng(0)
    users, likes = 100 * random.integers(300, size=6000), random.integers(3, size=50_000)
    agent = Agent(spaces.Discrete(50_000), spaces.Discrete(3), 1)
    serve(agent, users, lambda rows, actions: actions == likes[users[rows]], 200)
    save_policy(agent.policy, tmp_path)
    policy, asked = load_policy(tmp_path), torch.from_numpy(users[:500, None])
    assert (policy.act(users, 0) == likes[users]).mean() > 0.98
    assert (tmp_path / "policy.pt").stat().st_size < 8 * 50_000
    exported = torch.export.export(policy.export(), (asked, asked[:, 0] * 0)).module()
    torch.testing.assert_close(exported(asked, asked[:, 0] * 0), policy.action_values(asked, 0))


def test_very_many_actions_are_served_or_refused_at_once(monkeypatch):
    seen, agent = np.random.default_rng(0).normal(size=(300, 50)), Agent(reals(50), 20_000, 1)
    serve(agent, seen, lambda rows, actions: actions % 2)
    assert agent._learner._sums.nbytes < 2e7
    monkeypatch.setattr("torchlmdp.memory._group_limit", lambda: {"this test allows": 1e9})
    with pytest.raises(InputError, match="1,000,000 actions"):
        Agent(reals(50), spaces.Discrete(10**6), 1)


@pytest.mark.parametrize(
    ("inputs", "rule"),
    [
        (10, lambda x: x[:, 1] * x[:, 4] > 0),
        (3, lambda x: np.sin(3 * x[:, 0]) > 0),
        (2, lambda x: np.hypot(*x.T) > 1.2),
        (400, lambda x: x[:, 7] + x[:, 300] ** 2 + x[:, 300] > 1),
    ],
    ids=["a product", "a wave", "a ring", "a curve among clutter"],
)
def test_it_learns_rewards_that_are_not_linear_and_goes_on_exactly_once_saved(inputs, rule):
    random = np.random.default_rng(0)
    seen, agent = random.normal(size=(4300, inputs)), Agent(reals(inputs), spaces.Discrete(2), 1)
    pay = noisy(rule(seen), random)
    serve(agent, seen[:4000], pay, 50)
    policy, asked = agent.policy, torch.from_numpy(seen[-300:]).float()
    assert (policy.act(seen, 0) == rule(seen)).mean() > 0.85
    exported = torch.export.export(policy.export(), (asked, torch.zeros(300))).module()
    torch.testing.assert_close(exported(asked, torch.zeros(300)), policy.action_values(asked, 0))
    twins = agent, copy.deepcopy(agent)
    assert np.array_equal(*(serve(each, seen[:600], pay) for each in twins))
    assert torch.equal(*(each.log().propensities for each in twins))


def test_what_it_holds_beside_its_log_does_not_grow_with_age(monkeypatch):
    monkeypatch.setattr("torchlmdp.agent.bandit._PAGE", 64)
    random, agent = np.random.default_rng(0), Agent(reals(2), spaces.Discrete(2), 1)
    seen = random.normal(size=(6000, 2))
    serve(agent, seen, noisy(seen[:, 0] > 0, random))
    assert len(agent._learner._rewards) <= 32 * 64 and len(agent.log()) == 6000
    assert (agent.policy.act(seen, 0) == (seen[:, 0] > 0)).mean() > 0.9


def test_episodes_go_on_from_the_latest_steps_once_they_are_very_many(monkeypatch):
    monkeypatch.setattr("torchlmdp.agent.planner._MEMORY", 200)
    random, agent = np.random.default_rng(0), Agent(spaces.Discrete(2), spaces.Discrete(2), 2)
    for flip in 0, 1:
        pay = lambda seen, actions, flip=flip: 1.0 * (seen ^ flip == actions)  # noqa: E731
        episodes(agent, 25, lambda: random.integers(2, size=10), pay)
        assert agent.policy.act([0, 1], 0).tolist() == [flip, 1 - flip]
    assert agent._learner._live[0].dataset.transitions < 260 and len(agent.log()) == 1000
