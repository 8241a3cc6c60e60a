"""Over Gymnasium's spaces and dtypes: actions lie in their space, and names beat positions."""

import enum
import io
from collections import namedtuple
from datetime import date

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.algorithms import Agent, LoggedData, collect, fit_offline
from torchlmdp.envs import GymEnvironment, ObservationSpec
from torchlmdp.evaluation import estimate_value, mean_return
from torchlmdp.features import Identity
from torchlmdp.policies import Mixture, UniformPolicy

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CONTEXT = spaces.Box(0, 1, (1,))


def action_spaces():
    random = np.random.default_rng(0)
    for dtype in INTEGERS:
        start = int(random.integers(0 if dtype[0] == "u" else -5, 5))
        yield spaces.Discrete(3, start=start, dtype=dtype)
        yield spaces.MultiDiscrete(random.integers(2, 4, (2, 1)), dtype, start=[[start], [1]])
        yield spaces.MultiDiscrete([127, 20], dtype, start=[0, 3])
        yield spaces.Box(start, start + 100, (2,), dtype)
    for dtype in "float16", "float32", "float64":
        for shape in (), (1,), (2, 2):
            low = (100 * random.normal(size=shape)).astype(dtype)
            yield spaces.Box(
                np.array(low), np.array(low + random.random(shape), dtype), None, dtype
            )
    yield from map(spaces.MultiBinary, [2, [2, 2], 11])
    yield spaces.Box(0, 1, (2,), bool)


class Strict(gymnasium.Env):
    """It pays the sum of the action's entries, and takes no action from outside its space."""

    observation_space = CONTEXT

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.float32([0]), float(np.sum(action, dtype=float)), True, False, {}


def strict(actions, **options):
    return GymEnvironment(Strict, {"actions": actions}, 1, copies=1, **options)


@pytest.mark.filterwarnings("ignore:.*Casting input")
@pytest.mark.parametrize("space", [*action_spaces()], ids=lambda x: f"{type(x).__name__}-{x.dtype}")
def test_every_action_lies_in_its_space(space, tmp_path):
    env, agent, seen = strict(space), Agent(CONTEXT, space, 1), np.zeros((8, 1))
    log = collect(env, UniformPolicy(env.spec), 8)
    explored = agent.act(seen, episodes=range(8))
    save_policy(agent.policy, tmp_path)
    stored = load_policy(tmp_path).act(torch.from_numpy(seen), 0).numpy()
    assert len(log) == 8 and all(map(space.contains, [*explored, *stored]))


@pytest.mark.parametrize(
    "space", [spaces.Discrete(2, dtype="uint16"), spaces.Box(0, 9, (1,), "uint32")]
)
def test_a_fit_to_an_agents_log_keeps_the_dtype(space):
    agent, seen = Agent(CONTEXT, space, 1), np.zeros((30, 1))
    agent.observe(agent.act(seen, episodes=range(30)), episodes=range(30))
    assert space.contains(fit_offline(agent.log()).policy.act(seen, 0)[0])


class Trade(enum.Enum):
    HOLD, BUY = "hold", "buy"


Size = enum.IntEnum("Size", "small large")
Colour = enum.StrEnum("Colour", "red blue")
Right = enum.Flag("Right", "read write")


@pytest.mark.parametrize(
    "labels",
    [
        Trade,
        [*Size],
        [*Colour],
        [Right.read, Right.read | Right.write],
        [("mail", 5), ("call", 10)],
        [(1,), (Trade.BUY, (2, 3))],
        [None, "call"],
    ],
    ids=str,
)
def test_an_action_is_one_of_the_users_own_objects(labels, tmp_path):
    agent, seen, best = Agent(CONTEXT, labels, 1), np.zeros((30, 1)), [*labels][1]
    actions = agent.act(seen, episodes=range(30))
    agent.observe([action == best for action in actions], episodes=range(30))
    agent.save(tmp_path / "agent.pt")
    log = Agent.load(tmp_path / "agent.pt").log()
    frame = pd.DataFrame({"action": pd.Series(actions, dtype=object), "reward": log.rewards})
    episodes = [
        {"observations": seen[:2], "actions": [action], "rewards": [paid], "terminations": [True]}
        for action, paid in zip(actions, log.rewards, strict=True)
    ]
    from_frame = LoggedData.from_frame(frame, None, observations=[], action_space=labels)
    from_episodes = LoggedData.from_episodes(episodes, action_space=labels)
    assert from_frame.actions.equal(log.actions) and from_episodes.actions.equal(log.actions)
    save_policy(fit_offline(log).policy, tmp_path)
    for policy in agent.policy, load_policy(tmp_path):
        assert repr(policy.act(seen[:1], 0).tolist()) == repr([best])


def test_enum_members_in_a_frame_are_its_actions():
    frame = pd.DataFrame({"action": [*Trade] * 15, "reward": [0, 1] * 15})
    policy = fit_offline(LoggedData.from_frame(frame, None, observations=[])).policy
    assert policy.act(frame[:1], 0)[0] is Trade.BUY


def test_a_single_decision_without_an_action_is_not_dropped_in_silence():
    frame = pd.read_csv(io.StringIO("action,reward\ncall,1\nNone,0\n"))
    with pytest.raises(InputError, match="row 1 has no action"):
        LoggedData.from_frame(frame, None, observations=[])


def test_members_of_an_int_enum_may_stand_for_numbers():
    log = LoggedData(
        [0, 0], [*Size], [0, 0], [0, 0], [1, 1], action_space=spaces.Discrete(2, start=1)
    )
    assert log.actions.tolist() == [1, 2]


def test_labels_that_cannot_come_back_are_refused(tmp_path):
    with pytest.raises(InputError, match="is a date, which a stored file cannot hold"):
        Agent(CONTEXT, [date(2020, 1, 1), date(2020, 1, 2)], 1)
    gone = enum.Enum("Gone", "a b")
    save_policy(Agent(CONTEXT, gone, 1).policy, tmp_path)
    gone.__qualname__ = "Renamed"
    with pytest.raises(InputError, match=r"Gone\.a.* Import or define that enum"):
        load_policy(tmp_path)


FORMS = {
    "frame": lambda frame: frame,
    "dict": lambda frame: frame.to_dict("list"),
    "tensors": lambda frame: {name: torch.tensor(frame[name].to_numpy()) for name in frame},
    "structured": lambda frame: frame.to_records(index=False),
    "records": lambda frame: list(frame.to_records(index=False)),
    "dicts": lambda frame: frame.to_dict("records"),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
}
ROWS = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 3)), columns=[*"abc"])
ORDERS = [*"cab"], [*"bac"], [*"bca"]
BITS = spaces.Box(0, 1, (3,))


def log_of(rows, space=None, **options):
    """The action that equals the column `a` pays."""
    actions = np.arange(len(ROWS)) % 2
    return LoggedData(
        rows, actions, actions == ROWS.a, rows, [1] * len(ROWS), space=space, **options
    )


@pytest.fixture(scope="module")
def policy():
    return fit_offline(log_of(ROWS, BITS)).policy


@pytest.mark.parametrize("form", FORMS)
def test_the_order_of_named_columns_changes_no_action_and_no_log(form, policy):
    expected = policy.action_values(ROWS.to_numpy(), 0)
    for order in ORDERS:
        table = FORMS[form](ROWS[order])
        assert policy.act(table, 0).tolist() == ROWS.a.tolist()
        assert policy.action_values(table, 0).equal(expected)
        exported = policy.export()(policy.spec.observation.batch(table), torch.tensor(0))
        torch.testing.assert_close(exported, expected)
    log = log_of(table, BITS)
    assert log.space.names == order and log.observations.tolist() == ROWS[order].values.tolist()
    with pytest.raises(InputError, match=r"columns \['a'\] are missing"):
        policy.act(FORMS[form](ROWS.rename(columns={"a": "d"})), 0)


def test_one_row_and_a_later_log_are_matched_by_name(policy):
    assert policy.act(pd.Series({"b": 0, "c": 0, "a": 1}), 0).tolist() == [1]
    rows = ROWS.assign(b=ROWS.b[::-1].to_numpy(), c=1 - ROWS.c)
    log = log_of(rows[ORDERS[0]], propensities=[0.5] * len(rows))
    log.rewards *= 2
    assert estimate_value(policy, log).value == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("space", [None, BITS])
def test_episodes_may_list_their_columns_in_different_orders(space):
    episodes = [
        {"observations": ROWS[order][:4], "actions": [0] * 3, "rewards": [0] * 3}
        | {"terminations": [0] * 3}
        for order in ORDERS
    ]
    log = LoggedData.from_episodes(episodes, space)
    assert log.observations.tolist() == ROWS[ORDERS[0]][:3].values.tolist() * 3


def test_successors_are_matched_to_their_columns():
    frame = pd.DataFrame({"a": [1], "b": [2], "next_a": [3], "next_b": [4], "episode": [0]})
    names = {"observations": ["a", "b"], "next_observations": ["next_b", "next_a"]}
    log = LoggedData.from_frame(frame.assign(action=0, reward=0), terminated=False, **names)
    assert log.next_observations.tolist() == [[3, 4]]


@pytest.mark.parametrize("actions", [["x", "y", "z"], [1, 2, 3]])
def test_a_masks_keys_are_matched_to_the_actions(actions):
    space = actions if actions[0] == "x" else spaces.Discrete(3, start=1)
    policy, (x, y, z) = Agent(CONTEXT, space, 1).policy, actions
    row = {z: 1, x: 0, y: 0}
    for mask in row, pd.Series(row), pd.DataFrame([row] * 9), [row] * 9:
        assert policy.act(np.zeros((9, 1)), 0, mask).tolist() == [z] * 9
    with pytest.raises(InputError, match="needs one for each of the actions"):
        policy.act(np.zeros((1, 1)), 0, {z: 1, x: 0, "other": 0})
    masks = {"masks": pd.DataFrame([row]), "next_masks": pd.DataFrame([row])[[y, z, x]]}
    log = LoggedData([0], [z], [0], [0], [0], action_space=space, **masks)
    assert log.masks.tolist() == log.next_masks.tolist() == [[False, False, True]]


class Table(gymnasium.Env):
    """Its observations have names, and the action that equals the entry `a` pays."""

    observation_space, action_space = BITS, spaces.Discrete(2)

    def __init__(self, order):
        self.order = order

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = {name: float(self.np_random.integers(2)) for name in "abc"}
        return namedtuple("Row", self.order)(**self.row), {}

    def step(self, action):
        return pd.Series(self.row), float(action == self.row["a"]), True, False, {}


def test_an_environment_with_named_observations_is_matched_by_name(policy):
    env, other = (GymEnvironment(Table, {"order": order}, 1, copies=1) for order in ORDERS[:2])
    assert mean_return(env, policy, 20) == 1
    log = collect(other, policy, 20)
    assert log.rewards.all() and log.propensities.all()
    assert log.observations.equal(log.next_observations)


def test_a_table_under_a_key_is_matched_by_name(tmp_path):
    space, ids = spaces.Dict(day=CONTEXT, user=BITS), range(len(ROWS))
    first, other = ({"day": 0 * ROWS.a, "user": rows} for rows in (ROWS, ROWS[ORDERS[0]]))
    agent = Agent(space, spaces.Discrete(2), 1)
    agent.observe(agent.act(first, episodes=ids) == ROWS.a, episodes=ids)
    agent.learn_from(log_of(other, space))
    fitted = fit_offline(log_of(other, space), Identity(space)).policy
    for policy in agent.policy, fitted:
        save_policy(policy, tmp_path)
        for seen in other, first:
            assert load_policy(tmp_path).act(seen, 0).tolist() == ROWS.a.tolist()
    with pytest.raises(InputError, match="in the same order"):
        Mixture([agent.policy, fitted])


def test_a_policy_without_names_refuses_a_second_order():
    policy = Agent(BITS, spaces.Discrete(2), 1).policy
    assert policy.action_values(ROWS, 0).equal(policy.action_values(ROWS.add_prefix("next_"), 0))
    with pytest.raises(InputError, match="came in another order before"):
        policy.act(ROWS[ORDERS[0]], 0)


def test_rows_that_are_indexed_by_their_episodes_are_matched_to_them():
    agent = Agent(CONTEXT, spaces.Discrete(2), 1)
    agent.act(pd.DataFrame({"x": {"v": 1, "u": 0}}), episodes=["u", "v"])
    agent.observe(pd.Series({"v": 1, "u": 0}), episodes=["u", "v"])
    assert agent.log().rewards.tolist() == agent.log().observations[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("keys", [[("a", 1), None], [*enum.Enum("Key", "a b", type=str)]])
def test_a_stored_policy_reads_the_keys_that_it_was_learned_with(keys, tmp_path):
    space = spaces.Dict([(key, CONTEXT) for key in keys])
    seen = {key: np.zeros((30, 1)) for key in keys}
    log = LoggedData(
        seen, [0, 1] * 15, [0, 1] * 15, seen, [1] * 30, space=space, propensities=[0.5] * 30
    )
    save_policy(fit_offline(log).policy, tmp_path)
    log.rewards *= 2
    assert estimate_value(load_policy(tmp_path), log).value == pytest.approx(2, abs=0.02)


def test_a_frame_of_candidates_is_matched_by_name():
    frame, layout = ROWS[:2], ObservationSpec.of(spaces.Box(0, 1, (2, 3)))
    layout = layout.named_by([frame])
    assert layout.batch([frame[ORDERS[0]]]).tolist() == [frame.values.tolist()]


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_a_value_that_the_dtype_cannot_hold_is_refused_by_name(dtype):
    box = spaces.Box(0, 1, (2,), dtype)
    for value in [0.9, 300] if np.dtype(dtype).itemsize == 1 else [0.9]:
        rows, named = np.array([[1, value]]), f"x1={value}, which its space's dtype"
        for given in rows, torch.from_numpy(rows), rows.tolist():
            with pytest.raises(InputError, match=named):
                Agent(box, spaces.Discrete(2), 1).act(given, episodes=[0])
        with pytest.raises(InputError, match=named):
            LoggedData(rows, [0], [0], rows, [1], space=box)
        with pytest.raises(InputError, match=named):
            Agent(box, spaces.Discrete(2), 1).learn_from(LoggedData(rows, [0], [0], rows, [1]))
        with pytest.raises(InputError, match=rf"b\[1\]={value}"):
            ObservationSpec.of(spaces.Dict(a=box, b=box)).batch({"a": [[0, 1]], "b": rows})
    assert ObservationSpec.of(box).batch([[1.0, 0.0]]).tolist() == [[1, 0]]


def test_a_fraction_is_no_category():
    agent = Agent(spaces.Dict(a=CONTEXT, b=spaces.Discrete(3)), spaces.Discrete(2), 1)
    with pytest.raises(InputError, match=r"b=0\.5.*whole numbers"):
        agent.act({"a": [[0.5]], "b": [0.5]}, episodes=[0])


def fitted_to(actions, best):
    seen, paid = np.zeros((40, 1)), [action == best for action in actions * 20]
    log = LoggedData(seen, actions * 20, paid, seen, [1] * 40, action_space=actions)
    return fit_offline(log).policy


def test_a_policy_is_judged_by_the_actions_that_act_gives():
    policy, env = fitted_to([6, 5], best=6), strict(spaces.Discrete(2, start=5))
    log = collect(env, policy, 3)
    assert mean_return(env, policy, 3) == 6
    assert log.actions.tolist() == [6] * 3 and log.propensities.tolist() == [1] * 3


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (spaces.Box(-1, 1, (1,)), spaces.Box(-2, 2, (1,))),
        (spaces.Discrete(2, start=1), spaces.Discrete(2)),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2])),
        (spaces.Box(0, 4, (1,)), spaces.Discrete(5)),
        (["call", "mail"], spaces.Discrete(2)),
    ],
)
def test_an_environment_that_lacks_the_policys_actions_is_refused(own, other):
    for judge in mean_return, collect:
        with pytest.raises(InputError, match="not among the environment's"):
            judge(strict(other), Agent(CONTEXT, own, 1).policy, 1)


def test_a_mixture_of_policies_for_other_spaces_is_refused(policy):
    reordered = fit_offline(log_of(ROWS[ORDERS[0]], BITS)).policy
    for members in [policy, reordered], [Agent(CONTEXT, [*x], 1).policy for x in ("ab", "ba")]:
        with pytest.raises(InputError, match="in the same order"):
            Mixture(members)


def test_clip_action_keeps_the_bounds_inside():
    env = GymEnvironment(lambda: gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")))
    assert env.spec.terms.values.tolist() == [-2, -1, 0, 1, 2]
