"""The learner in a loop that its user owns."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import Agent, LoggedData
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import estimate_value, mean_return
from torchlmdp.features import Identity
from torchlmdp.policies import UniformPolicy
from torchlmdp.policies.inverse_gap import inverse_gap_draw

BOX = spaces.Box(-np.inf, np.inf, (3,))


def bandit(**options):
    return Agent(BOX, spaces.Discrete(3, start=1), horizon=1, **options)


def contexts(count, seed=0):
    """The best action is the place of the largest entry, from 1."""
    seen = np.random.default_rng(seed).normal(size=(count, 3)) * [1, 100, 0.01]
    return seen, 1 + (seen / [1, 100, 0.01]).argmax(1)


def play_rounds(agent, count, seed=0):
    seen, best = contexts(count, seed)
    chosen = []
    for first in range(0, count, 10):
        rows = slice(first, first + 10)
        ids = [f"{seed}-{row}" for row in range(first, first + 10)]
        chosen += agent.act(seen[rows], episodes=ids).tolist()
        agent.observe(chosen[rows] == best[rows], episodes=ids)
    return chosen


def accuracy(policy):
    seen, best = contexts(500, seed=99)
    return np.mean(policy.act(seen, 0) == best)


def play_steps(agent, envs, shown, steps, masked=False):
    """Each environment's place is its id, which every new episode takes again."""
    ids, taken = np.arange(len(envs)), []
    for _ in range(steps):
        mask = np.stack([info["action_mask"] for _, info in shown]) if masked else None
        actions = agent.act(np.stack([seen for seen, _ in shown]), episodes=ids, mask=mask)
        outcomes = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        seen, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        agent.observe(rewards, np.stack(seen), terminated, truncated, episodes=ids)
        shown[:] = [
            env.reset() if any(each[2:4]) else (each[0], each[4])
            for env, each in zip(envs, outcomes, strict=True)
        ]
        taken.append(actions)
    return np.stack(taken)


def started(task, count, **options):
    envs = [gymnasium.make(task, **options) for _ in range(count)]
    return envs, [env.reset(seed=seed) for seed, env in enumerate(envs)]


def masked_log_of_categories():
    frame = pd.DataFrame({"a": ["x", "y", "x"], "b": 0.5, "c": 1.5, "action": [1, 2, 3]})
    frame = frame.assign(reward=1.0, legal=[[1, 1, 1]] * 3)
    return LoggedData.from_frame(frame, episode=None, observations=[*"abc"], mask="legal")


def one_step_log(seen, actions, rewards):
    ended = np.ones(len(seen), bool)
    return LoggedData(seen, actions, rewards, seen, ended, ~ended)


def test_it_learns_from_rewards_that_come_late_out_of_order_or_never():
    agent, (seen, best), random = bandit(), contexts(1000), np.random.default_rng(0)
    paid, answered = {}, 0
    for row in range(1000):
        paid[row] = agent.act(seen[row : row + 1], episodes=[row])[0] == best[row]
        if row % 50 == 49:
            due = [int(each) for each in random.permutation(list(paid))[:40] if each % 5]
            agent.observe([paid.pop(each) for each in due], episodes=due)
            answered += len(due)
    assert accuracy(agent.policy) > 0.85
    assert len(agent.log()) == answered and agent.waiting == list(paid)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.observe([1, 1], episodes=["open", "stranger"]), "'stranger' waits for no"),
        (lambda a: a.observe([1, 1], episodes=["open", "0-3"]), "'0-3' waits for no"),
        (lambda a: a.observe([1, 1], episodes=["open", "open"]), "more than once"),
        (lambda a: a.observe([np.nan], episodes=["open"]), "NaN"),
        (lambda a: a.observe([None], episodes=["open"]), "NaN"),
        (lambda a: a.observe([1e40], episodes=["open"]), "beyond"),
        (lambda a: a.learn_from(masked_log_of_categories()), "columns of categories"),
        (lambda a: a.observe([1, 0], episodes=["open"]), "2 values"),
        (lambda a: a.observe([1], [[0, np.inf, 0]], episodes=["open"]), "infinite x1"),
        (lambda a: a.act(np.ones((2, 3)), episodes=["new", "open"]), "still waits"),
        (lambda a: a.act([[0, np.nan, 0]], episodes=["new"]), "NaN or infinite x1"),
        (lambda a: a.act(np.ones((2, 3)), episodes=["new"]), "2 rows"),
        (lambda a: a.act(np.ones((1, 3)), episodes=[1.5]), "strings or integers"),
        (lambda a: a.act(np.ones((1, 3)), episodes=["new"], mask=[[0, 0, 0]]), "no action"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    refused, spared = bandit(), bandit()
    for agent in refused, spared:
        play_rounds(agent, 20)
        agent.act(np.ones((1, 3)), episodes=["open"])
    with pytest.raises(InputError, match=message):
        call(refused)
    assert refused.waiting == ["open"]
    assert play_rounds(refused, 20, seed=1) == play_rounds(spared, 20, seed=1)
    assert torch.equal(refused.log().propensities, spared.log().propensities)


def test_the_oldest_waiting_decisions_make_room():
    agent = bandit(most_waiting=3)
    for name in "abcde":
        agent.act(np.ones((1, 3)), episodes=[name])
    assert (agent.waiting, agent.dropped) == (["c", "d", "e"], 2)
    with pytest.raises(InputError, match="most_waiting=3"):
        agent.observe([1], episodes=["a"])
    with pytest.raises(InputError, match="most_waiting is 3"):
        agent.act(np.ones((4, 3)), episodes=range(4))


def test_a_restart_loses_no_decision(tmp_path):
    agent = bandit()
    play_rounds(agent, 200)
    agent.act(np.ones((2, 3)), episodes=["7", 7])
    agent.save(tmp_path / "agent.pt")
    loaded = Agent.load(str(tmp_path / "agent.pt"))
    assert loaded.waiting == ["7", 7]
    for each in agent, loaded:
        each.observe([1, 0], episodes=[7, "7"])
    assert play_rounds(loaded, 200, seed=1) == play_rounds(agent, 200, seed=1)
    assert torch.equal(loaded.log().rewards, agent.log().rewards)


def test_a_restart_goes_on_in_the_middle_of_episodes_with_a_network_and_box_actions(tmp_path):
    envs, shown = started("Pendulum-v1", 4, max_episode_steps=7)
    agent = Agent(envs[0].observation_space, envs[0].action_space)
    play_steps(agent, envs, shown, 118)
    assert "network" in agent.choices()[0]
    agent.save(tmp_path / "agent.pt")
    played = [
        play_steps(each, *started("Pendulum-v1", 4, max_episode_steps=7), 22)
        for each in (Agent.load(tmp_path / "agent.pt"), agent)
    ]
    assert np.array_equal(*played) and set(played[0].flat) <= {-2, -1, 0, 1, 2}
    assert agent.log().actions.shape == (560, 1)


def test_it_solves_a_task_of_many_steps_and_logs_it_in_episode_order():
    envs, shown = started("FrozenLake-v1", 4, is_slippery=False)
    agent = Agent(envs[0].observation_space, envs[0].action_space, horizon=100)
    play_steps(agent, envs, shown, 500)
    assert mean_return(GymEnvironment("FrozenLake-v1", {"is_slippery": False}), agent.policy) == 1
    log = agent.log()
    going = ~(log.terminated | log.truncated)[:-1]
    assert len(log) == 2000 and (log.steps.diff()[going] == 1).all()
    assert torch.equal(log.next_observations[:-1][going], log.observations[1:][going])


def test_masks_are_obeyed_and_logged():
    envs, shown = started("Taxi-v4", 3)
    agent = Agent(envs[0].observation_space, envs[0].action_space, horizon=200)
    play_steps(agent, envs, shown, 250, masked=True)
    log = agent.log()
    going = ~(log.terminated | log.truncated)[:-1]
    assert log.rewards.min() == -1  # An illegal action costs 10.
    assert torch.equal(log.next_masks[:-1][going], log.masks[1:][going])
    with pytest.raises(InputError, match="mask"):
        agent.act([0], episodes=["new"])


def test_draws_follow_the_probabilities_that_are_reported():
    values = torch.tensor([[1.0, 0.9, 0.0, 5.0]]).double().expand(40_000, -1)
    legal = torch.tensor([[True, True, True, False]]).expand(40_000, -1)
    actions, reported = inverse_gap_draw(values, 10, 0.3, torch.Generator().manual_seed(0), legal)
    by_hand = 0.1 + 0.7 * torch.tensor([1 - 1 / 4 - 1 / 13, 1 / 4, 1 / 13]).double()
    assert torch.allclose(reported, by_hand[actions])
    assert torch.allclose(actions.bincount().double() / 40_000, by_hand, atol=0.01)


def test_its_log_judges_another_policy():
    agent = bandit()
    play_rounds(agent, 600)
    estimate = estimate_value(lambda seen: np.ones(len(seen), int), agent.log(), Identity(BOX))
    assert estimate.low < 1 / 3 < estimate.high


def test_it_starts_from_a_log_and_then_matches_columns_by_name():
    seen, best = contexts(900)
    frame = pd.DataFrame(seen, columns=["a", "b", "c"])
    frame["action"] = np.random.default_rng(0).integers(1, 4, 900)
    frame["reward"] = 1.0 * (frame.action == best)
    agent = bandit()
    agent.learn_from(LoggedData.from_frame(frame, episode=None, observations=["a", "b", "c"]))
    assert accuracy(agent.policy) > 0.85
    assert np.mean(agent.act(frame[["c", "a", "b"]], episodes=frame.index) == best) > 0.8
    with pytest.raises(InputError, match="no log"):
        agent.log()


def test_a_log_with_few_rows_for_its_width_gives_a_good_policy_at_once():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(500, 300)), random.integers(0, 2, 400)
    best = seen[:, 7] > 0
    agent = Agent(spaces.Box(-np.inf, np.inf, (300,)), spaces.Discrete(2), horizon=1)
    agent.learn_from(one_step_log(seen[:400], actions, 1.0 * (actions == best[:400])))
    assert np.mean(agent.policy.act(seen[400:], 0) == best[400:]) > 0.9


def test_a_column_that_a_log_held_whole_is_not_rounded():
    frame = pd.DataFrame({"age": [20, 30], "action": ["a", "b"], "reward": [0.0, 1.0]})
    space = LoggedData.from_frame(frame, episode=None, observations=["age"]).space
    agent = Agent(space, ["a", "b"], horizon=1)
    agent.act(pd.DataFrame({"age": [25.5]}), episodes=[0])
    agent.observe([1], episodes=[0])
    assert agent.log().observations.tolist() == [[25.5]]


def test_a_category_that_was_never_seen_is_served():
    frame = pd.DataFrame({"city": ["Oslo", "Rome"], "action": ["a", "b"], "reward": [0.0, 1.0]})
    space = LoggedData.from_frame(frame, episode=None, observations=["city"]).space
    agent = Agent(space, ["a", "b"], horizon=1)
    assert agent.act(pd.DataFrame({"city": ["Lima"]}), episodes=[0], mask=[0, 1]) == ["b"]


def test_an_empty_list_is_an_empty_batch():
    agent = bandit()
    assert agent.act([], episodes=[]).shape == (0,)
    agent.observe([], [], [], episodes=[])
    assert play_rounds(agent, 20) == play_rounds(bandit(), 20)


def test_only_an_accepted_call_adds_texts():
    agent = Agent(spaces.Dict(query=spaces.Text(9)), spaces.Discrete(2), horizon=1)
    agent.act({"query": ["boots"]}, episodes=[0])
    with pytest.raises(InputError, match="still waits"):
        agent.act({"query": ["hats"]}, episodes=[0])
    assert list(agent.spec.observation.vocabularies[0].codes_of) == ["boots"]


def test_the_mask_inside_a_last_observation_is_logged():
    space = spaces.Dict(place=spaces.Discrete(2), action_mask=spaces.MultiBinary(2))
    agent = Agent(space, spaces.Discrete(2))
    agent.act({"place": [0, 0], "action_mask": [[1, 1], [1, 1]]}, episodes=[0, 1])
    arrivals = {"place": [1, 1], "action_mask": [[0, 1], [0, 0]]}
    agent.observe([0, 1], arrivals, [False, True], [True, False], episodes=[0, 1])
    assert agent.log().next_masks[0].tolist() == [False, True]


def test_abandoned_episodes_with_masks_do_not_make_every_reward_an_update():
    agent = Agent(spaces.Discrete(2), spaces.Discrete(2), horizon=2)
    for name in range(100):
        agent.act([0], episodes=[name], mask=[1, 1])
        agent.observe([0], [1], False, episodes=[name])
    for name in range(100, 200):
        agent.act([0], episodes=[name], mask=[1, 1])
        agent.observe([1], [1], name == 100, episodes=[name])
    assert agent._learner._rounds <= 50


@pytest.mark.parametrize("horizon", [None, 10**6])
def test_it_learns_within_an_episode_that_never_ends(horizon):
    agent = Agent(spaces.Discrete(1), spaces.Discrete(2), horizon)
    for _ in range(1100):
        agent.observe(agent.act([0], episodes=["only"]), [0], False, episodes=["only"])
    assert agent.policy.act([0] * 20, 0).all()


def test_an_episode_without_a_time_limit_is_played_and_scored_in_stretches(monkeypatch):
    monkeypatch.setattr("torchlmdp.envs.spec.OPEN_HORIZON", 3)
    agent = Agent(spaces.Discrete(1), spaces.Discrete(2))
    learner, candidates = agent._learner, [UniformPolicy(agent.spec) for _ in range(8)]
    monkeypatch.setattr(learner, "update", lambda spent: None)
    for step, candidate in enumerate(candidates):
        learner.turn = learner.turn._replace(policy=candidate, judged=True)
        agent.act([0], episodes=["only"])
        agent.observe([step], [0], step == 7, episodes=["only"])
    assert learner.race.candidates == [(candidates[3], [3 + 4 + 5]), (candidates[0], [0 + 1 + 2])]


def test_a_bandit_among_many_inputs_does_not_wait_for_as_many_rounds():
    seen = np.random.default_rng(0).normal(size=(400, 500))
    agent, earned = Agent(spaces.Box(-np.inf, np.inf, (500,)), spaces.Discrete(2), horizon=1), []
    for rows in np.split(seen, 40):
        earned.append(agent.act(rows, episodes=range(10)) == (rows[:, 7] > 0))
        agent.observe(earned[-1], episodes=range(10))
    assert np.mean(earned[20:]) > 0.8


def test_a_new_category_gets_the_offer_that_pays_best_overall():
    frame = pd.DataFrame({"plan": ["free", "pro"] * 60, "offer": ["a", "b", "c"] * 40})
    frame["paid"] = (frame.offer == "b") + 0.5 * (frame.plan == "pro")
    log = LoggedData.from_frame(frame, None, "offer", "paid", observations=["plan"])
    agent, new = Agent(log.space, log.labels, horizon=1), pd.DataFrame({"plan": ["trial"] * 50})
    agent.learn_from(log)
    assert set(agent.policy.act(new, 0)) == {"b"}
    values = agent.policy.action_values(new, 0)[0]
    assert (values - values[0]).tolist() == pytest.approx([0, 1, 0], abs=1e-3)


def test_its_log_holds_actions_that_were_each_very_unlikely():
    agent = Agent(BOX, spaces.MultiDiscrete([5] * 30), horizon=1)
    agent.act(contexts(40)[0], episodes=range(40))
    agent.observe(np.zeros(40), episodes=range(40))
    assert agent.log().propensities.log().tolist() == pytest.approx([-30 * np.log(5)] * 40)


def test_what_a_log_lacks_and_a_learner_for_a_policy_are_refused_with_the_remedy():
    with pytest.raises(InputError, match="List the actions"):
        Agent(BOX, None)
    with pytest.raises(InputError, match="space is None"):
        Agent(None, ["a", "b"])
    agent = bandit()
    agent.act(contexts(4)[0], episodes=range(4))
    agent.observe(np.zeros(4), episodes=range(4))
    with pytest.raises(InputError, match=r"Pass its \.policy"):
        estimate_value(agent, agent.log())


def test_the_export_gives_a_new_category_the_values_that_the_policy_does():
    frame = pd.DataFrame({"plan": ["free"] * 180 + ["pro"] * 20, "action": ["a", "b"] * 100})
    frame["reward"] = (frame.action == "a") == (frame.plan == "free")
    log = LoggedData.from_frame(frame, None, observations=["plan"])
    agent = Agent(log.space, frame.action.unique(), horizon=1)
    agent.learn_from(log)
    exported = agent.policy.export()(torch.tensor([[-1], [1]]), torch.zeros(2))
    assert (exported[:, 0] - exported[:, 1]).tolist() == pytest.approx([0.8, -1], abs=0.01)


@pytest.mark.parametrize("others", [1, 2, 4])
@pytest.mark.parametrize("jointly", [False, True])
def test_it_learns_across_columns_that_are_all_categories(others, jointly):
    random = np.random.default_rng(others)

    def visitors(count):
        rows = pd.DataFrame(random.choice(list("pqrstu"), (count, others))).add_prefix("city")
        rows["device"] = random.choice(["ios", "web"], count)
        rows["plan"] = random.choice(["free", "pro"], count)
        first = (rows.device == "ios") ^ (jointly & (rows.plan == "pro"))
        return rows, np.where(first, "a", "b")

    (rows, best), actions = visitors(800), random.choice(["a", "b"], 800)
    frame = rows.assign(action=actions, reward=(actions == best) + random.normal(0, 0.5, 800))
    log = LoggedData.from_frame(frame, None, observations=list(rows))
    agent, (later, wanted) = Agent(log.space, log.labels, horizon=1), visitors(300)
    agent.learn_from(log)
    for asked in later, later.assign(city0="new"):
        assert (agent.policy.act(asked, 0) == wanted).mean() > 0.95


def test_its_policy_is_judged_only_on_decisions_that_it_has_not_learned_from(tmp_path):
    agent = bandit()
    play_rounds(agent, 200)
    policy, first = agent.policy, agent.log()
    successor = bandit()
    successor.learn_from(first)
    successor.save(tmp_path / "agent.pt")
    play_rounds(agent, 400, seed=1)
    heir = Agent.load(tmp_path / "agent.pt").policy
    for learned, log in (policy, first), (policy, agent.log()), (heir, first):
        with pytest.raises(InputError, match="these very episodes"):
            estimate_value(learned, log)
    later, (seen, best) = agent.log(skip=len(first)), contexts(2000, seed=2)
    assert later.observations.tolist() == agent.log().observations[200:].tolist()
    estimate = estimate_value(policy, later, Identity(BOX))
    assert estimate.low < (policy.act(seen, 0) == best).mean() < estimate.high
    with pytest.raises(InputError, match="Skip fewer"):
        agent.log(skip=600)
