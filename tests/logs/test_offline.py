import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchlmdp
from experiments.tasks.tabular import frozen_lake, mixed
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, collect, fit_offline, select_inputs
from torchlmdp.envs import GymEnvironment, SparseLock
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Encoder, Identity, OneHot, PerAction, Polynomial
from torchlmdp.logs.logged import episode_steps
from torchlmdp.policies.base import UniformPolicy

STATES = spaces.Discrete(3)


def chain(copies=200):
    """Action 1 moves on, and pays 1 in state 2. Action 0 pays 0.1 and ends the episode."""
    paths = [[0], [1, 0], [1, 1, 0], [1, 1, 1]]
    return [
        {
            "observations": np.minimum(np.arange(len(path) + 1), 2),
            "actions": path,
            "rewards": [0.0] * (len(path) - 1) + [1.0 if path[-1] else 0.1],
            "terminations": np.arange(len(path)) == len(path) - 1,
        }
        for path in paths * copies
    ]


def arrays(**changes):
    data = LoggedData.from_episodes(chain(3))
    names = "observations", "actions", "rewards", "next_observations", "terminated"
    return {name: getattr(data, name).numpy() for name in names} | changes


def test_selects_true_features_and_opens_a_lock(tmp_path):
    env = SparseLock(dim=256, horizon=3, actions=4)
    data = collect(env, UniformPolicy(env.spec), 3000)
    for pessimism in 0, 1:
        fit = fit_offline(data, PerAction(env.spec.observation), pessimism=pessimism)
        assert mean_return(env, fit.policy, 300) > 0.95 * env.optimal_return()
    assert set(fit.selected[2]) <= {f"x{column}" for column in env.true_support()[2].tolist()}
    torchlmdp.save_policy(fit.policy, tmp_path)
    seen = data.observations[:5]
    loaded = torchlmdp.load_policy(tmp_path)
    assert torch.equal(loaded.action_values(seen, 1), fit.policy.action_values(seen, 1))


@pytest.mark.parametrize("select", [True, False])
@pytest.mark.parametrize("discount", [None, 0.5])
def test_ragged_episodes_give_the_values_worked_by_hand(discount, select):
    data = LoggedData.from_episodes(chain())
    policy = fit_offline(data, OneHot(STATES), discount=discount, select=select).policy
    for state in range(3):
        values = policy.action_values(torch.tensor([[state]]), state)[0]
        assert values.tolist() == pytest.approx([0.1, (discount or 1) ** (2 - state)], abs=0.01)
    assert policy.act(np.arange(3), np.arange(3)).tolist() == [1, 1, 1]


def test_a_cut_episode_is_backed_up_and_a_terminated_one_is_not():
    zeros, actions = np.zeros(200), np.arange(200) % 2
    data = LoggedData(zeros, actions - 1, zeros + 1, zeros, actions == 0, actions == 1)
    fit = fit_offline(data, OneHot(STATES), spaces.Discrete(2, start=-1), pessimism=0, discount=0.9)
    values = fit.policy.action_values(torch.zeros(1, 1), 0)[0]
    assert values.tolist() == pytest.approx([1, 10], abs=0.02)
    assert fit.policy.act(np.zeros(1, int), 0).tolist() == [0]


@pytest.mark.parametrize("per_action", [False, True])
def test_pessimism_shuns_a_lucky_action_and_an_untried_one(per_action):
    rng = np.random.default_rng(0)
    actions = np.array([0] * 500 + [1])
    rewards = np.append(rng.random(500) < 0.6, 1.0)
    seen = np.tile(np.eye(3, dtype=np.float32), (501, 1, 1))
    space = spaces.Box(0, 1, (3, 3))
    data = LoggedData(seen, actions, rewards, seen, np.ones(501))
    features = PerAction(space) if per_action else Identity(space)
    bold = fit_offline(data, features, 3, pessimism=0, select=False).policy
    assert 0 not in set(bold.act(seen, 0))
    assert set(fit_offline(data, features, 3, select=False).policy.act(seen, 0)) == {0}
    policy = fit_offline(data, features, 3, pessimism=1).policy
    assert set(policy.act(seen, 0)) == {0}
    if not per_action:
        mean = rewards.mean()  # A table shrinks the mean of one visit a third of the way to it.
        expected = [rewards[:500].mean() - 501**-0.5, (2 + mean) / 3 - 2**-0.5, mean - 1]
        values = policy.action_values(torch.tensor(seen[:1]), 0)[0]
        assert values.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("error")
def test_the_defaults_solve_the_slippery_lake_among_noise_and_say_how_well():
    lake = frozen_lake()
    data, random = lake.log(mixed(lake.best(), 0.3), 1000, 0), np.random.default_rng(0)
    columns = data.observations[:, 0], data.next_observations[:, 0]
    noise = random.normal(size=(len(data) + 1, 20))
    before, after = (
        np.c_[np.eye(16)[x], z] for x, z in zip(columns, (noise[:-1], noise[1:]), strict=True)
    )
    data = LoggedData(before, data.actions, data.rewards, after, data.terminated, data.truncated)
    data.horizon = 100
    fit = pickle.loads(pickle.dumps(fit_offline(data, Identity(spaces.Box(-9, 9, (36,))))))
    policy, selected = fit.policy, fit.selected
    worth = lake.worth(policy, np.eye(16, 36))
    assert worth > 0.95 * lake.value(None) and fit.estimate.low < worth < fit.estimate.high
    assert selected[0] == [f"x{state}" for state in np.flatnonzero(~lake.ends)]
    assert fit.estimate.logged == pytest.approx(float(data.rewards.sum()) / 1000)


@pytest.mark.parametrize("flips", [False, True])
def test_continuous_steps_share_their_data_only_if_alike(flips):
    """With `flips`, the effect changes its sign at every step, and so cancels in a pool."""
    random, steps = np.random.default_rng(0), np.arange(1200) % 4
    seen, actions = random.normal(size=(1201, 3)), random.integers(2, size=1200)
    signs = (-1) ** (steps * flips)
    rewards = 100 + signs * seen[:-1, 1] * actions + random.normal(0, 0.3, 1200)
    data = LoggedData(seen[:-1], actions, rewards, seen[1:], steps == 3)
    policy = fit_offline(data, Identity(spaces.Box(-9, 9, (3,)))).policy
    assert (policy.act(seen[:-1], steps) == (signs * seen[:-1, 1] > 0)).mean() > 0.95
    assert (policy.heads[0].whitener is policy.heads[1].whitener) != flips


def test_steps_whose_rewards_agree_are_kept_apart_by_their_moves():
    """An action moves the state up at even steps, and down at odd ones. The state is the reward."""
    random, steps = np.random.default_rng(0), np.arange(1600) % 4
    actions = random.integers(2, size=1600)
    after = (-1) ** steps * (2 * actions - 1) + random.normal(0, 0.3, 1600)
    seen = np.where(steps > 0, np.roll(after, 1), 0)
    data = LoggedData(seen, actions, seen, after, steps == 3)
    policy = fit_offline(data, Identity(spaces.Box(-9, 9, (1,)))).policy
    assert policy.act(np.zeros(3), np.arange(3)).tolist() == [1, 0, 1]


def test_an_action_that_was_never_logged_is_played_only_when_asked_for():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(600, 1)), random.choice([0, 2, 3], 600)
    data = LoggedData(seen, actions, seen[:, 0] - 0.1 * actions, seen, np.ones(600))
    features = Identity(spaces.Box(-9, 9, (1,)))
    for options in {}, {"pessimism": 0, "actions": 5}:
        assert set(fit_offline(data, features, **options).policy.act(seen, 0)) == {0}
    assert 1 in fit_offline(data, features, pessimism=0, unlogged=True).policy.act(seen, 0)


def test_discounted_values_stay_within_what_a_last_reward_can_pay():
    """A line through Q(1) and Q(2) rates state 3 above both, so each backup would add to it."""
    starts, arrivals, rewards = np.repeat([[1.0, 2, 2], [1, 3, 3], [0, 0, 1]], 100, 1)
    ends = (starts == 1) | (rewards == 1)
    data = LoggedData(starts[:, None], starts * 0, rewards, arrivals[:, None], ends)
    features = Identity(spaces.Box(0, 3, (1,)))
    policy = fit_offline(data, features, pessimism=0, discount=0.99, select=False).policy
    assert float(policy.action_values([[2.0]], 0)) == pytest.approx((1 + 0.99) / 2, abs=0.01)


def test_takes_selected_inputs_in_front_of_an_encoder():
    random = np.random.default_rng(0)
    seen, actions = random.uniform(-1, 1, (2001, 30)), random.integers(2, size=2000)
    gain = seen[:-1, 7] + seen[:-1, 7] ** 2 - 0.5
    data = LoggedData(seen[:-1], actions, gain * actions, seen[1:], np.arange(2000) % 5 == 4)
    inputs = select_inputs(data)
    policy = fit_offline(data, inputs.encoder(Polynomial(inputs.space, 2))).policy
    assert (policy.act(seen[:-1], 0) == (gain > 0)).mean() > 0.98


def test_steps_follow_from_the_order_of_the_rows():
    assert episode_steps(LoggedData(**arrays())).tolist() == [0, 0, 1, 0, 1, 2, 0, 1, 2] * 3


def test_collect_lists_whole_episodes_of_tuple_observations_in_order():
    env = GymEnvironment("Blackjack-v1", horizon=8, copies=7)
    data = collect(env, UniformPolicy(env.spec), 40)
    steps, data.steps = data.steps, None
    assert data.terminated.sum() == 40 and torch.equal(episode_steps(data), steps)
    policy = fit_offline(data, Identity(env.spec.observation)).policy
    assert policy.act((np.array([20]), np.array([5]), np.array([0])), 0).shape == (1,)


def test_works_with_an_encoder_that_has_no_space():
    class Own(Encoder):
        def forward(self, observations, step=0):
            return (observations == torch.arange(3)).float()

    policy = fit_offline(LoggedData.from_episodes(chain()), Own(3)).policy
    assert policy.act(np.arange(3), np.arange(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.where(np.arange(27) == 4, np.nan, 0)}, r"rewards\[4\] is NaN"),
        ({"observations": np.full((27, 1), np.inf)}, r"observations\[0, 0\] is NaN or infinite"),
        ({"actions": np.zeros(26)}, r"actions has the shape \[26\], but must be \[27\]"),
        ({"actions": np.full(27, 0.5)}, "actions must be whole"),
        ({"next_observations": np.zeros((27, 2))}, "next_observations has the shape"),
        ({"observations": [[1], [1, 2]]}, "observations must be one array"),
        ({"terminated": np.full(27, 2)}, "terminated must be true or false"),
        ({"terminated": np.zeros(27)}, r"observations\[1\] does not follow"),
        ({"steps": np.arange(27) % 2 * 2}, "steps has no row for step 1"),
        ({"steps": np.arange(27)}, "a single episode"),
        ({"space": spaces.Box(0, 1, (4,))}, "observations does not match space"),
        (
            dict.fromkeys(["observations", "next_observations"], np.zeros((27, 2))),
            "featurizer reads",
        ),
    ],
)
def test_bad_arrays_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        fit_offline(LoggedData(**arrays(**changes)), OneHot(STATES))


def test_a_bad_episode_is_named():
    episodes = chain(1)
    episodes[2]["observations"] = [0, 1, 2]
    with pytest.raises(InputError, match=r"episodes\[2\]: observations has 3 rows for 3 actions"):
        LoggedData.from_episodes(episodes)


def test_a_number_for_pessimism_leaves_alike_steps_pooled():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(1201, 1)), random.integers(2, size=1200)
    data = LoggedData(
        seen[:-1], actions, seen[:-1, 0] * actions, seen[1:], np.arange(1200) % 4 == 3
    )
    heads = fit_offline(data, Identity(spaces.Box(-9, 9, (1,))), pessimism=0.1).policy.heads
    assert heads[0].whitener is heads[1].whitener


def test_a_count_that_the_log_showed_only_as_a_bit_keeps_its_slope():
    debts, actions = np.random.default_rng(0).integers(2, size=(2, 400))
    data = LoggedData(debts * 1.0, actions, actions * (1 - 0.6 * debts), debts * 1.0, np.ones(400))
    assert fit_offline(data).policy.act(np.array([0.0, 1, 5]), 0).tolist() == [1, 1, 0]
