"""One-step logs as people have them: no featurizer, no context, new categories and new items."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchlmdp
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity, OneHot

pytestmark = pytest.mark.filterwarnings("error")


def read(frame, *observations):
    return LoggedData.from_frame(frame, episode=None, observations=list(observations))


def one_step(seen, actions, rewards):
    return LoggedData(seen, actions, rewards, seen, np.ones(len(seen)))


RULES = {
    "band": lambda x: abs(x[:, 0] - 0.2) < 0.33,
    "product": lambda x: (x[:, 1] - 0.3) * x[:, 2] > 0,
    "both": lambda x: (abs(x[:, 0]) < 0.6) & (x[:, 1] * x[:, 2] > 0),
}


@pytest.mark.parametrize("rule", RULES)
def test_without_a_featurizer_it_finds_rules_that_no_line_expresses(rule, tmp_path):
    random = np.random.default_rng(0)
    (seen, fresh), actions = random.uniform(-1, 1, (2, 3000, 6)), random.integers(2, size=3000)
    rewards = (actions == RULES[rule](seen)) + random.normal(0, 0.3, 3000)
    fit = fit_offline(one_step(seen, actions, rewards))
    torchlmdp.save_policy(fit.policy, tmp_path)
    value = (torchlmdp.load_policy(tmp_path).act(fresh, 0) == RULES[rule](fresh)).mean()
    assert value > 0.98 and fit.estimate.value == pytest.approx(value, abs=0.05)


def test_without_a_featurizer_a_linear_reward_keeps_the_inputs_themselves():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(1000, 5)), random.integers(2, size=1000)
    fit = fit_offline(one_step(seen, actions, actions * seen[:, 3] + random.normal(size=1000)))
    assert fit.selected == {0: ["x3"]}


def test_categories_that_matter_jointly_still_do_beside_a_new_value_of_another():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.choice(["p", "q"], (800, 2)), columns=["device", "plan"])
    frame["city"], frame["action"] = (
        random.choice(list("abcdef"), 800),
        np.arange(800) % 2,
    )
    best = frame.device == frame.plan
    frame["reward"] = (frame.action == best) + random.normal(0, 0.5, 800)
    policy = fit_offline(read(frame, "device", "plan", "city")).policy
    assert (policy.act(frame.assign(city="new"), 0) == best).all()


def test_labels_that_single_items_have_count_where_they_predict():
    random = np.random.default_rng(0)
    items = pd.DataFrame({"genre": ["folk", "jazz", "rock"]}, list("abc"))
    frame = pd.DataFrame({"taste": random.choice(items.genre, 600), "action": list("abc") * 200})
    frame["reward"] = (frame.action.map(items.genre) == frame.taste) + random.normal(0, 0.5, 600)
    policy = fit_offline(read(frame, "taste"), items=items).policy
    assert policy.act(pd.DataFrame({"taste": items.genre}), 0).tolist() == list("abc")


def test_the_policy_holds_a_head_that_reads_the_selected_features():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(200, 3)), np.arange(200) % 2
    policy = fit_offline(one_step(seen, actions, actions * seen[:, 1])).policy
    assert isinstance(policy.head, torchlmdp.heads.LSVIHead)
    torch.testing.assert_close(
        policy.head(torch.tensor(seen[:, 1:2])).float(), policy.action_values(seen, 0).float()
    )


def test_many_sentinels_do_not_hide_a_threshold():
    random = np.random.default_rng(0)
    seen, actions = random.uniform(0, 30, (1000, 1)), random.integers(2, size=1000)
    seen[:20] = 2**31
    best = seen[:, 0] > 15
    assert (
        fit_offline(one_step(seen, actions, actions == best)).policy.act(seen, 0) == best
    ).mean() > 0.95


def test_a_log_without_context_gives_the_best_arm_and_judges_a_table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"action": random.choice(["a", "b", "c"], 900), "propensity": 1 / 3})
    frame["reward"] = random.random(900) < frame.action.map({"a": 0.2, "b": 0.6, "c": 0.4})
    assert fit_offline(read(frame)).policy.act(frame[:2], 0).tolist() == ["b", "b"]
    found = estimate_value({"c": 0.5, "b": 0.5}, read(frame))
    assert found.low < 0.5 < found.high < 0.6


def shops(seed, names, actions=("call", "wait")):
    """A call pays 1 in most shops, and costs 1 in the first. Waiting pays nothing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"shop": random.choice(names, 1500), "x": random.normal(size=1500)})
    frame["action"], frame["propensity"] = random.choice(actions, 1500), 1 / len(actions)
    gain = np.where(frame.shop == "a", -1, 1) * (frame.action == "call")
    return frame.assign(reward=gain + random.normal(0, 0.1, 1500))


@pytest.mark.parametrize("encoder", [None, Identity, OneHot, "with a number"])
def test_a_new_category_gets_the_common_prediction_everywhere(encoder):
    frame, later = shops(0, list("abcd")), shops(1, list("abz"), ["call", "mail", "wait"])
    columns = ["shop", "x"] if encoder == "with a number" else ["shop"]
    data = read(frame.assign(reward=frame.reward + frame.x * (len(columns) - 1)), *columns)
    policy = fit_offline(data, encoder(data.space) if callable(encoder) else None).policy
    new = pd.DataFrame({"shop": ["z"], "x": [0.0]})
    values = policy.action_values(new, 0)
    assert float(values[0, 0] - values[0, 1]) == pytest.approx(0.5, abs=0.1)
    coded = torch.tensor([[-1.0, 0.0]])[:, : len(columns)]
    exported = torch.export.export(policy.export(), (coded, torch.zeros(1))).module()
    torch.testing.assert_close(exported(coded, torch.zeros(1)), values)
    found = estimate_value(policy, read(later, *columns))
    assert found.low < 2 / 3 < found.high < 0.8


@pytest.mark.parametrize("more", [{}, {"title": list("mnopqrstuvwx")}, {"by": [*"x" * 11, "y"]}])
def test_items_rank_one_that_was_never_played(more, tmp_path):
    """Customers like items of their own taste, and cheap ones. The last item is the cheapest."""
    random = np.random.default_rng(0)
    items = pd.DataFrame(
        {"price": np.linspace(9, 1, 12), "genre": ["jazz", "rock"] * 6}, list("abcdefghijkl")
    ).assign(**more)
    frame = pd.DataFrame({"taste": random.choice(["jazz", "rock"], 2000)})
    frame["action"] = random.choice(items.index[:-1], 2000, p=np.arange(1, 12) / 66)
    shown = items.loc[frame.action].reset_index()
    frame["reward"] = (shown.genre == frame.taste) - shown.price / 10 + random.normal(0, 0.1, 2000)
    torchlmdp.save_policy(fit_offline(read(frame, "taste"), items=items).policy, tmp_path)
    policy, customers = torchlmdp.load_policy(tmp_path), pd.DataFrame({"taste": ["jazz", "rock"]})
    assert policy.act(customers, 0).tolist() == ["k", "l"]
    values = policy.action_values(customers, 0)[1]
    assert float(values[-1] - values[-3]) == pytest.approx(0.2 * 8 / 11, abs=0.02)
    exported = policy.export()(torch.tensor([[0], [1]]), torch.zeros(2))
    torch.testing.assert_close(exported, policy.action_values(customers, 0))
    later = frame.assign(reward=frame.reward + 1)
    found = estimate_value(policy, read(later, "taste"), policy.featurizer)
    assert found.direct == pytest.approx(2 - items.price[-2:].mean() / 10, abs=0.1)
    with_new = read(later.replace({"action": {"a": "new"}}), "taste")
    again = estimate_value(policy, with_new, policy.featurizer)
    assert again.direct == pytest.approx(found.direct, abs=0.1)
    one = estimate_value({"k": 1}, with_new, policy.featurizer)
    assert one.direct == pytest.approx(1.5 - items.price["k"] / 10, abs=0.05)
    with pytest.raises(InputError, match="set_index"):
        fit_offline(read(frame, "taste"), items=items.reset_index())


def test_more_actions_than_can_be_tested_alone_still_rank_by_their_means():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(2000, 3)), np.arange(2000) % 200
    fit = fit_offline(one_step(seen, actions, seen[:, 1] + (actions == 77)))
    assert fit.selected == {0: ["x1"]} and (fit.policy.act(seen[:99], 0) == 77).mean() > 0.9


@pytest.mark.parametrize("encoder", [None, Identity])
def test_a_timestamp_keeps_its_seconds(encoder):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"sent": 1.7e9 + 60 * random.random(500), "action": [0, 1] * 250})
    late = frame.sent > 1.7e9 + 30
    data = read(frame.assign(reward=frame.action * (2 * late - 1)), "sent")
    policy = fit_offline(data, encoder and encoder(data.space)).policy
    assert (policy.act(frame, 0) == late).mean() > 0.95


def test_long_episodes_on_real_inputs_share_one_head_that_steers():
    """A point drifts by the action, and pays for its distance from 0.3. Episodes have 150 steps."""
    random = np.random.default_rng(0)
    actions, seen = random.integers(2, size=(8, 150)), random.uniform(-1, 1, (8, 151))
    for step in range(150):
        seen[:, step + 1] = 0.9 * seen[:, step] + random.normal(0.4 * actions[:, step] - 0.2, 0.05)
    before, after, cut = seen[:, :-1].ravel(), seen[:, 1:].ravel(), np.arange(1200) % 150 == 149
    data = LoggedData(before, actions.ravel(), -((after - 0.3) ** 2), after, 0 * cut, cut)
    policy = fit_offline(data).policy
    assert len(policy.heads) == 1
    assert policy.act(np.array([-0.5, 0.1, 0.6, 0.9]), 70).tolist() == [1, 1, 0, 0]


def test_one_huge_reward_does_not_decide_but_large_ones_that_recur_do():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(2000, 3)), random.integers(3, size=2000)
    best = seen.argmax(1)
    rewards = 1.0 * (random.random(2000) < np.where(actions == best, 0.7, 0.2))
    rewards[(actions == best).argmin()] = 1e5
    fit = fit_offline(data := one_step(seen, actions, rewards))
    assert (fit.policy.act(seen, 0) == best).mean() > 0.9 and data.rewards.max() == 1e5
    assert fit.estimate.value == pytest.approx(0.7, abs=0.1)
    with pytest.raises(InputError, match="very episodes"):
        estimate_value(fit.policy, data)
    orders = np.where(actions == 0, 1000.0 * (np.arange(2000) % 100 == 0), 1)
    fit = fit_offline(one_step(0 * seen, actions, orders))
    assert fit.policy.act(0 * seen[:1], 0) == 0
    assert fit.estimate.direct == pytest.approx(orders[actions == 0].mean(), rel=0.3)
