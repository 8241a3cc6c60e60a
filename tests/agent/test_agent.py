"""The learner in a loop that its user owns."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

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
    assert np.array_equal(*played) and abs(played[0]).max() <= 2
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
    assert agent._learner._live[0].schedule.rounds <= 50


@pytest.mark.parametrize("horizon", [None, 10**6])
def test_it_learns_within_an_episode_that_never_ends(horizon):
    agent = Agent(spaces.Discrete(1), spaces.Discrete(2), horizon)
    for _ in range(1100):
        agent.observe(agent.act([0], episodes=["only"]), [0], False, episodes=["only"])
    assert agent.policy.act([0] * 20, 0).all()


def test_an_episode_without_a_time_limit_is_played_and_scored_in_stretches(monkeypatch):
    monkeypatch.setattr("torchlmdp.envs.spec.OPEN_HORIZON", 3)
    agent = Agent(spaces.Discrete(1), spaces.Discrete(2))
    learner, candidates = agent._learner._live[0], [UniformPolicy(agent.spec) for _ in range(8)]
    monkeypatch.setattr(learner, "update", lambda: None)
    for step, candidate in enumerate(candidates):
        learner.round = learner.round._replace(policy=candidate, judged=True)
        learner.schedule.rounds = step
        agent._learner._live[2][step] = candidate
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


def test_threads_share_an_agent_and_its_policies(tmp_path):
    agent, (seen, best) = bandit(), contexts(240)

    def serve(rows):
        for row in rows:
            agent.observe(agent.act(seen[[row]], episodes=row) == best[row], episodes=row)
            if row % 40 == 0:
                agent.save(tmp_path / "agent.pt")
                assert len(agent.log()) >= len(Agent.load(tmp_path / "agent.pt").log())
                assert len(agent.policy.act(seen, 0)) == 240 and len(agent.waiting) < 4

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, np.split(np.arange(240), 4)))
            policy = agent.policy
            shared = list(pool.map(lambda rows: policy.act(rows, 0), np.split(seen, 8)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(agent.log().observations.tolist()) == sorted(seen.astype("f4").tolist())
    assert np.array_equal(np.concatenate(shared), policy.act(seen, 0)) and accuracy(policy) > 0.7


def chat(words):
    return {"word": list(words), "size": np.linspace(0, 1, len(words))[:, None]}


@pytest.fixture(scope="module", params=[2, 1], ids=["episodes", "bandit"])
def busy(request):
    """An agent with episodes in every state, for which an update is due."""
    space = spaces.Dict(word=spaces.Text(1), size=spaces.Box(0, 1))
    agent = Agent(space, ["no", "yes"], request.param, most_waiting=70)
    for ids in range(64), range(64):
        paid = agent.act(chat("ab" * 32), episodes=ids) == ["no", "yes"] * 32
        agent.observe(paid, chat("ba" * 32), False, episodes=ids)
    agent.act(chat("ab" * 34), episodes=range(68))
    agent.observe([0, 1], chat("ab"), False, episodes=[1, 0])
    return agent


def future(agent):
    """What it holds, and what it does from here on."""
    seen = [agent.waiting, agent.dropped, agent.log().rewards.tolist()]
    ids = agent.waiting
    agent.observe(np.arange(len(ids)) % 2, chat("c" * len(ids)), True, episodes=ids)
    mask = [1] * agent.spec.num_actions if agent.spec.masked else None
    agent.act(chat("abz"), episodes=["x", "y", "z"], mask=mask)
    agent.observe([0, 0, 0], chat("abz"), True, episodes=["x", "y", "z"])
    log = agent.log()
    return [*seen, log.masks is None, log.propensities.tolist(), log.observations.tolist()]


def interrupted(call, line, interrupt):
    """Call `interrupt` before that line of the package, as a signal would. Return the lines run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            interrupt()
        return trace if frame.f_globals["__name__"].startswith("torchlmdp") else None

    tracer, gradients = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(tracer)
        torch.set_grad_enabled(gradients)
    return next(lines)


CALLS = {
    "act": lambda a: a.act(chat("defg"), episodes=[0, 80, 81, 82], mask=[1, 1]) is None,
    "observe": lambda a: a.observe([1] * 60, chat("de" * 30), True, episodes=range(2, 62)),
    "learn_from": lambda a: a.learn_from(a.log()),
    "add_actions": lambda a: a.add_actions(["maybe"]),
    "policy": lambda a: a.policy,
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_takes_effect_whole_or_not_at_all(busy, name, tmp_path):
    done, call, errors = copy.deepcopy(busy), CALLS[name], [KeyboardInterrupt, MemoryError]
    lines = interrupted(lambda: call(done), -1, None)
    outcomes = future(copy.deepcopy(busy)), future(done)
    for turn, line in enumerate(np.linspace(0, lines, 7)[1:].astype(int) - 12):
        agent = copy.deepcopy(busy)

        def save_and_stop(agent=agent, error=errors[turn % 2]):
            agent.save(tmp_path / "agent.pt")
            raise error

        with pytest.raises(errors[turn % 2]):
            interrupted(lambda agent=agent: call(agent), line, save_and_stop)
        assert future(agent) in outcomes
        assert future(Agent.load(tmp_path / "agent.pt")) in outcomes


def test_a_signal_handler_may_read_but_not_change_an_agent_inside_a_call(busy):
    agent, spared = pickle.loads(pickle.dumps(busy)), copy.deepcopy(busy)

    def handler():
        assert agent.waiting == busy.waiting
        with pytest.raises(InputError, match="signal handler"):
            agent.act(chat("a"), episodes=["new"])

    lines = interrupted(lambda: CALLS["observe"](spared), -1, None)
    interrupted(lambda: CALLS["observe"](agent), lines // 2, handler)
    assert future(agent) == future(spared)


class Counted(gymnasium.Wrapper):
    """Counts its real steps. With `sparse`, only an episode's last step pays."""

    def __init__(self, task, sparse=False, **options):
        super().__init__(gymnasium.make(task, **options))
        self.sparse, self.steps = sparse, 0

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        return seen, float(terminated) if self.sparse else reward, terminated, truncated, info


def vector_loop(task, mode, lanes=3, rounds=60, new_ids=False, told=False, seed=0):
    """The lengths of an agent's log and of the real experience, after the plain loop."""
    envs = SyncVectorEnv([lambda: Counted(**task)] * lanes, autoreset_mode=mode)
    spaces_ = envs.single_observation_space, envs.single_action_space
    agent = Agent(*spaces_, task.get("max_episode_steps"), autoreset_mode=mode if told else None)
    seen, ids = envs.reset(seed=seed)[0], np.arange(lanes)
    for _ in range(rounds):
        seen, rewards, terminated, truncated, _ = envs.step(agent.act(seen, episodes=ids))
        agent.observe(rewards, seen, terminated, truncated, episodes=ids)
        ended = terminated | truncated
        ids = ids + lanes * ended * new_ids
        if mode is AutoresetMode.DISABLED and ended.any():
            seen = envs.reset(options={"reset_mask": ended})[0]
    return len(agent.log()), sum(env.steps for env in envs.envs)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("task", "loop"),
    [
        ({"task": "CartPole-v1"}, {}),
        ({"task": "CartPole-v1", "sparse": True}, {"new_ids": True}),
        ({"task": "Pendulum-v1", "max_episode_steps": 12}, {"lanes": 1}),
        ({"task": "FrozenLake-v1"}, {}),
        ({"task": "FrozenLake-v1", "max_episode_steps": 1}, {"told": True, "rounds": 10}),
    ],
)
def test_a_vector_loop_logs_every_real_step_and_no_reset(task, loop, mode):
    logged, real = vector_loop(task, mode, **loop)
    assert logged == real


def test_a_step_that_was_taken_for_a_reset_comes_back_when_the_loop_proves_to_have_none():
    agent = Agent(spaces.Discrete(9), spaces.Discrete(2))
    steps = [(0, 1, False), (1, 1, True), (2, 0, False), (3, 1, True), (4, 1, False)]
    for seen, reward, cut in steps:
        agent.act([seen], episodes=[0])
        agent.observe([reward], [seen + 1], False, cut, episodes=[0])
    assert sorted(agent.log().observations.flatten().tolist()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("start", "first", "count"),
    [(0, 999_999_999, 1), (0, 2**31 - 1, 40), (1.7e9, 0, 1), (1.7e9, 1.7e9, 40)],
    ids=["a sentinel", "a batch of them", "0 before timestamps", "a batch at one time"],
)
def test_the_first_rows_do_not_blind_it_to_an_input(start, first, count):
    agent = Agent(spaces.Box(0, np.inf, (1,), np.float64), spaces.Discrete(2), horizon=1)
    later = start + np.random.default_rng(0).uniform(0, 30, (20, 100, 1))
    for seen in np.full((count, 1), float(first)), *later:
        actions = agent.act(seen, episodes=range(len(seen)))
        agent.observe(actions == (seen[:, 0] > start + 15), episodes=range(len(seen)))
    assert np.mean(agent.policy.act(seen, 0) == (seen[:, 0] > start + 15)) > 0.9


def test_columns_keep_the_names_that_they_had_at_first_sight(tmp_path):
    agent, (seen, best) = bandit(), contexts(400)
    rows = pd.DataFrame(seen, columns=["a", "b", "c"])
    with pytest.raises(InputError, match="400 rows"):
        agent.act(rows.add_prefix("refused "), episodes=[0])
    for ids, order in zip(np.split(np.arange(400), 4), ["abc", "cab", "bca", "cba"], strict=True):
        served = rows.loc[ids, [*order]]
        paid = agent.act(served, episodes=ids) == best[ids]
        agent.observe(paid, served.iloc[:, ::-1], episodes=ids)
        agent.save(tmp_path / "agent.pt")
        agent = Agent.load(tmp_path / "agent.pt")
    log = agent.log()
    assert log.observations.tolist() == log.next_observations.tolist() == seen.astype("f4").tolist()
    successor = bandit()
    successor.act(rows[[*"cba"]], episodes=rows.index)
    successor.learn_from(log)
    for policy in agent.policy, successor.policy:
        assert np.mean(policy.act(rows[[*"bac"]], 0) == best) > 0.8
    with pytest.raises(InputError, match="missing"):
        agent.act(rows.rename(columns={"a": "z"}), episodes=rows.index)


def test_a_masks_columns_keep_their_names_too():
    agent, mask = bandit(), pd.DataFrame({"x": [1], "y": [0], "z": [0]})
    for name, order in enumerate(["xyz", "zyx"]):
        assert agent.act(np.ones((1, 3)), episodes=name, mask=mask[[*order]]) == [1]
