"""Logs as people hold them give the data of clean arrays, or a message that names the cause."""

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import torchlmdp
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, collect, fit_offline
from torchlmdp.envs import GymEnvironment
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Conjunctions, Identity, OneHot
from torchlmdp.logs.recoding import recoded
from torchlmdp.policies import Mixture, UniformPolicy

pytestmark = pytest.mark.filterwarnings("ignore:The log cannot vouch")
KNOWN = ["plan", "active", "age", "spend"]


def visits(episodes=300, seed=0):
    """Three visits each. A call pays 1 if the plan is `pro`, and a mail if the user is `active`."""
    random, size = np.random.default_rng(seed), 3 * episodes
    frame = pd.DataFrame(
        {
            "episode": np.repeat([f"user {number:04}" for number in range(episodes)], 3),
            "step": np.tile([0, 1, 2], episodes),
            "plan": pd.Categorical(random.choice(["free", "pro", "007"], size)),
            "active": pd.array(random.random(size) < 0.5, "boolean"),
            "age": pd.array(random.integers(20, 70, size), "Int64"),
            "spend": random.normal(size=size),
            "action": random.choice(["call", "mail", "wait"], size),
        }
    )
    called, mailed = (frame.action == name for name in ("call", "mail"))
    paid = (called & (frame.plan == "pro")) | (mailed & frame.active)
    return frame.assign(reward=paid.astype(float) - 0.3 * (called | mailed))


@pytest.fixture(scope="module")
def fit():
    data = LoggedData.from_frame(visits(), observations=KNOWN)
    return fit_offline(data, Identity(data.space))


def test_names_and_labels_carry_through_to_selected_and_act(fit, tmp_path):
    assert {"plan=pro", "active"} <= set(fit.selected[0]) and "spend" not in fit.selected[0]
    new = pd.DataFrame(
        {"spend": 0.0, "active": [False, True, False], "plan": ["pro", "007", "free"], "age": 90}
    )
    torchlmdp.save_policy(fit.policy, tmp_path)
    for policy in fit.policy, torchlmdp.load_policy(tmp_path):
        for given in new, new.iloc[:, ::-1].assign(note="x"), new.to_dict("records"):
            assert policy.act(given, 0).tolist() == ["call", "mail", "wait"]
    assert fit.policy.act(new.iloc[1], 0).tolist() == ["mail"]
    for wrong, message in [
        (new.drop(columns="age"), "age"),
        (new.assign(plan="Pro "), "'Pro ', where the log had 'pro'"),
        (new.assign(plan="pro."), "'pro.', where the log had 'pro'"),
        (new.assign(plan=7), "7, where the log had '007'"),
        (new.assign(plan=None), "plan has a missing value"),
        (new.assign(plan=" "), "plan has a missing value"),
        (new.assign(spend=np.nan), "NaN or infinite spend"),
        (new.assign(age=pd.NA), "age"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.policy.act(wrong, 0)


def test_a_new_category_is_read_as_unknown(fit):
    space, later = fit.policy.spec.observation, visits(2).assign(plan=["gold", "pro", "free"] * 2)
    assert space.batch(later)[:3, 0].tolist() == [-1, 2, 1]
    data = LoggedData.from_frame(later, observations=KNOWN[::-1])
    once = recoded(data.observations, data.space, space)
    assert torch.equal(once, space.batch(later))
    assert recoded(once, space, data.space)[:3, -1].tolist() == [-1, 2, 0]


def test_a_log_of_dicts_is_matched_by_key():
    parts = [("a", spaces.Box(0, 9, (2,))), ("b", spaces.Box(0, 9, (1,)))]
    source, target = (ObservationSpec.of(spaces.Dict(each)) for each in (parts, parts[::-1]))
    assert recoded(torch.tensor([[1.0, 2, 3]]), source, target).tolist() == [[3, 1, 2]]


def test_a_second_log_is_matched_by_name_and_label(fit):
    other = visits(seed=1)
    turned = other.iloc[:, ::-1].assign(
        plan=other.plan.cat.reorder_categories(["pro", "free", "007"]),
        action=pd.Categorical(other.action, ["wait", "mail", "call"]),
    )
    logs = [
        LoggedData.from_frame(each, observations=each.columns.intersection(KNOWN))
        for each in (other, turned)
    ]
    one, two = (estimate_value(fit.policy, log, Identity(logs[0].space)) for log in logs)
    assert one == two and one.low < 3 * 0.7 * 2 / 3 < one.high


def test_a_cut_row_without_a_successor_is_no_end_and_no_loop():
    """State 0 leads to 1, which pays 1 and leads back. Every episode is cut after three rows."""
    frame = pd.DataFrame({"episode": np.arange(600) // 3, "x": [0, 1, 0, 1, 0, 1] * 100})
    data = LoggedData.from_frame(
        frame.assign(step=frame.index, action=0, reward=frame.x),
        observations=["x"],
        terminated=False,
    )
    policy = fit_offline(data, OneHot(data.space), pessimism=0, discount=0.5).policy
    values = policy.action_values([0, 1], 0)
    assert values.flatten().tolist() == pytest.approx([2 / 3, 4 / 3], abs=0.002)
    assert fit_offline(data, OneHot(data.space)).estimate.value == pytest.approx(1.5, abs=0.01)


def test_mask_columns_are_obeyed_in_the_fit_and_read_at_act():
    frame = visits().assign(may_call=lambda f: (f.age > 45) | (f.action == "call"), yes=True)
    data = LoggedData.from_frame(
        frame, observations=KNOWN, mask={"wait": "yes", "call": "may_call", "mail": "yes"}
    )
    policy = fit_offline(data, Identity(data.space)).policy
    calls = policy.act(frame, frame.step) == "call"
    assert calls.any() and frame.may_call[calls].all()


@pytest.mark.parametrize("name", ["legal", "action_mask", 7])
def test_a_column_of_lists_is_read_as_the_mask_at_act(name):
    frame = visits(40).assign(action=lambda f: f.action.factorize()[0])
    frame[name] = [[1, 1, 1]] * 120
    data = LoggedData.from_frame(frame, observations=KNOWN, mask=name)
    policy = fit_offline(data, Identity(data.space)).policy
    only = np.arange(120) % 3
    frame[name] = np.eye(3, dtype=int)[only].tolist()
    assert policy.act(frame, frame.step).tolist() == only.tolist()


def test_frames_and_sparse_matrices_serve_as_arrays():
    frame = visits()[["spend", "active", "age"]]
    actions = np.arange(900) % 2
    rest = actions, actions == frame.active.to_numpy(bool)
    box = spaces.Box(-np.inf, np.inf, (3,))
    plain = frame.to_numpy(np.float32)
    named = LoggedData(frame, *rest, frame.add_prefix("next_").iloc[:, ::-1], np.ones(900))
    assert torch.equal(named.observations, named.next_observations)
    sparse = scipy.sparse.csr_matrix(plain)
    fits = [
        fit_offline(d, Identity(box))
        for d in (named, LoggedData(sparse, *rest, sparse, np.ones(900)))
    ]
    assert [fit.selected[0] for fit in fits] == [["active"], ["x1"]]
    for actions in fits[0].policy.act(frame.iloc[:, ::-1], 0), fits[1].policy.act(sparse, 0):
        assert actions.tolist() == frame.active.astype(int).tolist()


def test_conjunctions_of_columns_are_named():
    frame = visits().assign(side=["l", "r"] * 450)
    features = Conjunctions(LoggedData.from_frame(frame, observations=["active", "side"]).space, 2)
    assert "!active & side=r" in map(features.name, range(features.width))


def test_act_takes_observations_as_users_hold_them():
    env = GymEnvironment("Blackjack-v1", horizon=8)
    policy = fit_offline(
        collect(env, UniformPolicy(env.spec), 500), OneHot(env.spec.observation)
    ).policy
    hands = [(20, 5, 0), (6, 9, 0), (21, 2, 1), (19, 10, 0), (11, 10, 0)]
    batch = np.array(hands)
    expected = policy.action_values(tuple(batch.T), 0)
    assert torch.equal(policy.action_values(hands, 0), expected) and len(expected) == 5
    assert torch.equal(policy.action_values(hands[:3], 0), expected[:3])
    assert policy(torch.tensor(batch), 0)[[0, 4]].tolist() == [0, 1]
    with pytest.raises(InputError, match="pair that reset returns"):
        policy.act(gymnasium.make("Blackjack-v1").reset(seed=0), 0)
    with pytest.raises(InputError, match="NaN"):
        policy.act(([np.nan], [5], [0]), 0)


def test_a_mask_inside_dict_observations_limits_backups_and_actions():
    """Action 1 pays 5, but is legal only in state 0. Everything leads to state 1, and then ends."""
    space = spaces.Dict(state=spaces.Discrete(2), action_mask=spaces.MultiBinary(2))
    seen = {"state": np.array([0, 1, 1]), "action_mask": np.array([[1, 1], [1, 0], [0, 0]])}
    episodes = [
        {"observations": seen, "actions": [a, 0], "rewards": [5 * a, 0], "terminations": [0, 1]}
        for a in [0, 1] * 200
    ]
    data = LoggedData.from_episodes(episodes, space)
    policy = fit_offline(data, Identity(space), pessimism=0, discount=0.9).policy
    assert policy.action_values(seen, 0)[0].tolist() == pytest.approx([0, 5], abs=0.05)
    assert policy.action_values(seen, 0)[1].argmax() == 1
    acting = {key: values[:2] for key, values in seen.items()}
    assert policy.act(acting, 0).tolist() == policy.act(data.observations[:2], 0).tolist() == [1, 0]


def test_collect_records_masks_and_the_propensities_that_it_knows():
    env = GymEnvironment("Taxi-v4", horizon=5, action_mask=True, copies=4)
    data = collect(env, UniformPolicy(env.spec), 8)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for seen, masks in (data.observations, data.masks), (data.next_observations, data.next_masks):
        assert masks.tolist() == [taxi.action_mask(int(state)).tolist() for state in seen]
    assert torch.allclose(data.propensities, 1 / data.masks.sum(1).double())

    class Idle(UniformPolicy):
        def forward(self, observations, step, generator, state, legal=None):
            return legal.long().argmax(1)

    for policy in Idle(env.spec), Mixture([Idle(env.spec)]):
        assert collect(env, policy, 2).propensities is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Blackjack-v1", "Taxi-v4"])
def test_reads_what_minari_wrote(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, episodes, rows = gymnasium.make(name, max_episode_steps=6), [], []
    env.action_space.seed(0)
    for seed in range(5):
        (seen, info), steps, ended = env.reset(seed=seed), [], False
        observations, masks = [seen], [info.get("action_mask")]
        while not ended:
            action = env.action_space.sample(masks[-1])
            seen, reward, terminated, truncated, info = env.step(action)
            row = [*np.ravel(observations[-1]), action, reward, *np.ravel(seen), terminated]
            rows.append((row, masks[-1]))
            steps.append((action, reward, terminated, truncated))
            observations, masks = [*observations, seen], [*masks, info.get("action_mask")]
            ended = terminated or truncated
        if name == "Blackjack-v1":
            observations = tuple(map(list, zip(*observations, strict=True)))
        infos = {"action_mask": np.array(masks)} if info else {}
        columns = map(list, zip(*steps, strict=True))
        episodes.append(EpisodeBuffer(seed, seed, None, observations, *columns, infos))
    minari.create_dataset_from_buffers("test/log-v0", episodes, env)
    data = LoggedData.from_minari(minari.load_dataset("test/log-v0"))
    columns = data.observations, data.actions, data.rewards, data.next_observations, data.terminated
    assert np.column_stack(columns).tolist() == [row for row, _ in rows] and data.horizon == 6
    assert name != "Taxi-v4" or data.masks.tolist() == [mask.tolist() for _, mask in rows]


@pytest.mark.filterwarnings("ignore")
def test_reads_minaris_real_valued_actions_as_the_environment_took_them(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen, torques = np.random.default_rng(0).uniform(-1, 1, (4, 3)), [[0.3], [2.4], [-1.7]]
    columns = list(np.float32(seen)), list(np.float32(torques)), [0.0] * 3, [False] * 3, [0, 0, 1]
    episode = EpisodeBuffer(0, 0, None, *columns, {})
    minari.create_dataset_from_buffers("test/log-v0", [episode], gymnasium.make("Pendulum-v1"))
    dataset = minari.load_dataset("test/log-v0")
    data = LoggedData.from_minari(dataset)
    assert np.allclose(data.actions, [[0.3], [2], [-1.7]]) and data.horizon == 200
    assert np.allclose(LoggedData.from_minari(dataset, spaces.Box(-3, 3, (1,))).actions, torques)
