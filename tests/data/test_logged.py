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
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Conjunctions, Identity, OneHot
from torchlmdp.policies import Mixture, UniformPolicy

pytestmark = pytest.mark.filterwarnings("ignore:The log cannot vouch")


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
    data = LoggedData.from_frame(visits())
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
        (new.assign(plan="gold"), "'gold'"),
        (new.assign(spend=np.nan), "NaN or infinite spend"),
        (new.assign(age=pd.NA), "age"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.policy.act(wrong, 0)


def test_a_second_log_is_matched_by_name_and_label(fit):
    other = visits(seed=1)
    turned = other.iloc[:, ::-1].assign(
        plan=other.plan.cat.reorder_categories(["pro", "free", "007"]),
        action=pd.Categorical(other.action, ["wait", "mail", "call"]),
    )
    logs = LoggedData.from_frame(other), LoggedData.from_frame(turned)
    one, two = (estimate_value(fit.policy, log, Identity(logs[0].space)) for log in logs)
    assert one == two and one.low < 3 * 0.7 * 2 / 3 < one.high


def test_unsorted_rows_and_a_last_row_without_an_action():
    frame = pd.DataFrame(
        {
            "id": ["b", "a", "a", "b", "a"],
            "when": pd.to_datetime(
                ["2020-02-02", "2020-01-03", "2020-01-01", "2020-02-01", "2020-01-02"]
            ),
            "x": [21, 12, 10, 20, 11],
            "dose": [0, None, 2, 3, 0],
            "gain": [4, None, 1, 3, 2],
        }
    )
    data = LoggedData.from_frame(frame, "id", "dose", "gain", step="when")
    assert data.observations.flatten().tolist() == [10, 11, 20, 21]
    assert data.next_observations.flatten().tolist()[:3] == [11, 12, 21]
    assert data.actions.tolist() == [2, 0, 3, 0] and data.rewards.tolist() == [1, 2, 3, 4]
    assert data.terminated.tolist() == [False, True, False, True]


@pytest.mark.filterwarnings("ignore:The column x")
def test_a_cut_row_without_a_successor_is_no_end_and_no_loop():
    """State 0 leads to 1, which pays 1 and leads back. Every episode is cut after three rows."""
    frame = pd.DataFrame({"episode": np.arange(600) // 3, "x": [0, 1, 0, 1, 0, 1] * 100})
    data = LoggedData.from_frame(frame.assign(action=0, reward=frame.x, done=False))
    values = fit_offline(data, OneHot(data.space), discount=0.5).policy.action_values([0, 1], 0)
    assert values.flatten().tolist() == pytest.approx([2 / 3, 4 / 3], abs=0.002)
    assert fit_offline(data, OneHot(data.space)).estimate.value == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.rename(columns={"reward": "gain"}), "no column 'reward'. Set reward="),
        (lambda f: f.assign(age=f.age.mask(f.index == 4)), "row 4 has no age"),
        (lambda f: f.assign(action=f.action.mask(f.index == 4)), "row 4 has no action"),
        (lambda f: f.assign(action=f.action.mask(f.step == 2)), "has a reward but no action"),
        (lambda f: f.assign(reward=f.reward.mask(f.index == 7)), "row 7 has no finite reward"),
        (lambda f: f.assign(step=0), "same step"),
        (lambda f: f.assign(done=f.step == 1), "marked done, but its episode goes on"),
        (lambda f: f.assign(spend=f.spend.astype(str)), "spend is text with 900 different"),
        (lambda f: f.assign(born=pd.Timestamp(0)), "born holds times"),
        (lambda f: f.drop(columns="step").rename(columns={"spend": "t"}), "say step='t'"),
        (
            lambda f: f[["episode", "age", "action", "reward"]].assign(age_next=0),
            "not its episode's next",
        ),
        (lambda f: f.assign(propensity=33), r"propensities\[0\] is 33"),
    ],
)
def test_a_flawed_frame_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        LoggedData.from_frame(change(visits()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.sample(frac=1, random_state=0).drop(columns="step"), "the index suggests"),
        (
            lambda f: f.rename(columns={"step": "visit"}).sample(
                frac=1, random_state=0, ignore_index=True
            ),
            "visit suggests",
        ),
        (lambda f: f.drop(index=4), "step skips after the row 3"),
        (lambda f: f.assign(code=f.action.str[0]), "code .* gives away the action"),
        (lambda f: f.assign(sum=f.groupby("episode").reward.transform("sum")), "episode's return"),
        (lambda f: f.assign(paid=f.reward), "paid .* gives away the reward"),
    ],
)
def test_a_doubtful_frame_is_warned_of(change, message):
    with pytest.warns(UserWarning, match=message):
        LoggedData.from_frame(change(visits()))


def test_mask_columns_are_obeyed_in_the_fit_and_read_at_act():
    frame = visits().assign(may_call=lambda f: (f.age > 45) | (f.action == "call"), yes=True)
    data = LoggedData.from_frame(frame, mask={"wait": "yes", "call": "may_call", "mail": "yes"})
    policy = fit_offline(data, Identity(data.space)).policy
    calls = policy.act(frame, frame.step) == "call"
    assert calls.any() and frame.may_call[calls].all()


@pytest.mark.parametrize("name", ["legal", "action_mask"])
def test_a_column_of_lists_is_read_as_the_mask_at_act(name):
    frame = visits(40).assign(action=lambda f: f.action.factorize()[0], **{name: [[1, 1, 1]] * 120})
    data = LoggedData.from_frame(frame, mask=name)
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
    frame = visits()[["episode", "active", "action", "reward"]].assign(side=["l", "r"] * 450)
    features = Conjunctions(LoggedData.from_frame(frame).space, 2)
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
    assert (
        policy.act(seen, 0)[:2].tolist() == policy.act(data.observations[:2], 0).tolist() == [1, 0]
    )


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
