"""What `auto` makes of observations that could mislead it."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sklearn import datasets

from experiments.tasks.stock import Stock
from torchlmdp import InputError
from torchlmdp.algorithms import Agent, GrownLSVI, auto
from torchlmdp.algorithms.auto import choose
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import Clutter, GymEnvironment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Crossed, Identity
from torchlmdp.policies import UniformPolicy
from torchlmdp.representation.model_choice import best_model

pytestmark = pytest.mark.filterwarnings("ignore:The kept inputs last changed")


def reals(*shape, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, shape, dtype)


class Quiz(gymnasium.Env):
    """Shows `draw(random)` at each step, and pays 1 for the action `answer(observation)`."""

    def __init__(self, space, draw, answer, actions=2):
        self.observation_space, self.action_space = space, spaces.Discrete(actions)
        self.draw, self.answer = draw, answer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.asarray(self.draw(self.np_random), self.observation_space.dtype)
        return self.shown, {}

    def step(self, action):
        reward = float(action == self.answer(self.shown))
        return self.reset()[0], reward, False, False, {}


def quiz(*arguments, horizon=1):
    return GymEnvironment(lambda: Quiz(*arguments), horizon=horizon)


@pytest.mark.parametrize(("name", "rounds"), [("digits", 3000), ("wine", 500)])
def test_rows_of_a_data_set_are_not_memorised(name, rounds):
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    inputs, unseen = inputs.astype(np.float32), np.arange(len(labels)) % 4 == 0
    label_of, shown = dict(zip(map(bytes, inputs), labels, strict=True)), inputs[~unseen]
    space, actions = reals(inputs.shape[1]), labels.max() + 1
    env = quiz(space, lambda random: random.choice(shown), lambda x: label_of[bytes(x)], actions)
    assert np.mean(auto(env, rounds).learn().act(inputs[unseen], 0) == labels[unseen]) > 0.9


def test_as_many_rows_as_actions_need_not_belong_to_the_actions():
    env = quiz(reals(2, 3), lambda random: random.normal(size=(2, 3)), lambda x: x[:, 0].sum() > 0)
    assert mean_return(env, auto(env, 600).learn(), 300) > 0.9


def test_a_timestamp_keeps_its_seconds():
    space, start = reals(1, dtype=np.float64), 1.7e9
    env = quiz(space, lambda random: start + 60 * random.random(1), lambda x: x[0] > start + 30)
    assert mean_return(env, auto(env, 400).learn(), 300) > 0.9


@pytest.mark.parametrize("episodes", [200, 1000])
def test_an_exclusive_or_of_two_bits_is_found_at_any_budget(episodes):
    bits = spaces.MultiBinary(12)
    env = quiz(bits, lambda random: random.integers(2, size=12), lambda x: x[0] ^ x[1], horizon=10)
    learner = auto(env, episodes)
    assert mean_return(env, learner.learn(), 100) == 10
    assert learner.selected() == {0: ["x0", "x1"]}
    assert not any("missed" in warning for warning in learner.warnings())


class Stay(gymnasium.Env):
    """Staying pays 1, and leaving pays 3 and ends it. An undeclared clock cuts the sixth step."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 3.0 if action else 1.0, bool(action), self.steps == 6, {}


def test_an_undeclared_clock_is_planned_for():
    env = GymEnvironment(Stay)
    assert mean_return(env, auto(env, 100).learn(), 10) == 8


class Tanks(gymnasium.Env):
    """Each step drains one of three tanks that fill at random. Levels cost to the `power`."""

    observation_space, action_space = reals(3), spaces.Discrete(3)

    def __init__(self, power):
        self.power = power

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = self.np_random.random(3)
        return np.float32(self.levels), {}

    def step(self, action):
        self.levels[action] = 0
        cost = float((self.levels**self.power).sum())
        self.levels += self.np_random.random(3)
        return np.float32(self.levels), -cost, False, False, {}


@pytest.mark.parametrize(("power", "basis"), [(1, "are linear"), (0.3, "a network")])
def test_only_a_curved_task_gets_a_network(power, basis):
    learner = auto(GymEnvironment(Tanks, {"power": power}, horizon=10), steps=100_000)
    next(progress for progress in learner.run() if learner.kept_inputs())
    assert basis in learner.choices()[1]


def test_the_penalty_keeps_clutter_closed_that_no_test_has_ruled_out():
    env = GymEnvironment(lambda: Clutter(gymnasium.make("CartPole-v1"), inputs=24))
    learner = auto(env, steps=1500)
    policy = learner.learn()
    needed = {f"x{place}" for place in env.instance(0).get_wrapper_attr("task_inputs")}
    assert len(set(learner.kept_inputs()) - needed) <= 2
    assert mean_return(env, policy, 20) > 100


@pytest.mark.parametrize(
    ("space", "featurizer"),
    [
        (spaces.Box(0, 255, (56, 56, 3), np.uint8), "cnn"),
        (spaces.Box(0, 255, (28, 28, 3), np.uint8), "cnn"),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "cnn"),
        (spaces.Box(0, 255, (2, 40, 40, 3), np.uint8), "cnn"),
        (spaces.Box(0, 255, (64, 64), np.uint8), "cnn"),
        (spaces.Dict(image=spaces.Box(0, 255, (56, 56, 3), np.uint8), speed=reals(2)), "cnn"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "identity"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "identity"),
        (reals(40, 40), "identity"),
        (spaces.Box(0, 1, (84, 84)), "cnn"),
        (spaces.Box(0, 1, (30, 1000)), "identity"),
    ],
)
def test_pixels_get_a_convolutional_network(space, featurizer):
    assert choose(EnvSpec.of(space, spaces.Discrete(2), 100)).featurizer == featurizer


@pytest.mark.parametrize(("actions", "steps"), [(2, 10**10), (10**6, 10**4)])
def test_a_job_that_cannot_fit_is_refused_at_once(actions, steps):
    env = quiz(spaces.MultiBinary(4), lambda random: np.zeros(4), sum, actions, horizon=10)
    with pytest.raises(InputError, match="GB"):
        GrownLSVI(env, Identity(env.spec.observation), steps=steps)


def test_one_wild_input_and_one_windfall_do_not_spoil_a_bandit():
    seen = np.random.default_rng(0).normal(size=(1000, 3))
    best, agent = seen.argmax(1), Agent(reals(3), spaces.Discrete(3), horizon=1)
    seen[105, 0], right = 9999, []
    for rows in np.arange(1000).reshape(-1, 10):
        right.append(agent.act(seen[rows], episodes=rows) == best[rows])
        agent.observe(right[-1] + 10.0 * (rows == 205), episodes=rows)
    assert np.mean(right[-30:]) > 0.85


class Weeks(gymnasium.Env):
    """Replays 12 recorded weeks, which no action changes. Opening pays a linear margin."""

    observation_space, action_space = reals(3), spaces.Discrete(2)
    recorded = np.float32(np.random.default_rng(0).normal(size=(12, 7, 3)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week, self.day = self.np_random.choice(self.recorded), 0
        return self.week[0], {}

    def step(self, action):
        reward, self.day = float(action * self.week[self.day, 1]), self.day + 1
        return self.week[self.day % 7], reward, self.day == 7, False, {}


def test_what_is_linear_on_replayed_weeks_holds_on_other_weeks():
    policy = auto(GymEnvironment(Weeks, horizon=7), 120).learn()
    days = np.float32(np.random.default_rng(1).normal(size=(500, 3)))
    assert policy.act(days, 3) @ days[:, 1] > 0.95 * days[:, 1].clip(min=0).sum()


class Dial(gymnasium.Env):
    """Action 3 costs nothing, and the observation is idle. The fifth step may be a termination."""

    observation_space, action_space = reals(2), spaces.Discrete(5)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32(self.np_random.random(2)), {}

    def step(self, action):
        self.steps += 1
        ends = self.terminates and self.steps == 5
        return np.float32(self.np_random.random(2)), -abs(action - 3.0), ends, False, {}


@pytest.mark.parametrize("terminates", [False, True])
def test_a_termination_at_the_time_limit_does_as_well_as_a_cut(terminates):
    env = GymEnvironment(Dial, {"terminates": terminates}, horizon=5)
    policy = auto(env, 150).learn()
    assert mean_return(env, policy, 20) == 0
    assert abs(policy.action_values([[0.5, 0.5]], 0).max()) < 2


def uniform_choice(env, steps):
    """What the rule makes of so many uniform steps, with every input taken as tested."""
    sampler = Sampler(env, None, torch.Generator().manual_seed(0), steps)
    chunks = sampler.rollout(UniformPolicy(env.spec), steps // env.spec.horizon).chunks
    episodes = stored_episodes(chunks, Crossed(Identity(env.spec.observation), 1))
    return best_model(episodes, range(episodes.inputs.shape[1]), None).kind


def test_whole_numbers_that_recur_are_not_enough_for_a_table():
    assert uniform_choice(GymEnvironment(Stock, {"largest": 6}, horizon=100), 4000) == "network"


def test_a_thousand_listed_actions_learn_from_each_other():
    class Dials(Quiz):
        def step(self, action):
            return self.reset()[0], -float(np.abs(action - [2, 7, 4]).sum()), False, False, {}

    def dials():
        env = Dials(reals(5), lambda random: random.normal(size=5), None)
        env.action_space = spaces.MultiDiscrete([10] * 3)
        return env

    env = GymEnvironment(dials, horizon=4)
    # Most of the actions are never tried, and uniform play earns −36.
    assert mean_return(env, auto(env, steps=200).learn(), 10) > -12


class Lookup(gymnasium.Env):
    """Five states that follow each other at random, with any reward for each action."""

    observation_space, action_space = reals(1), spaces.Discrete(4)
    rewards = np.random.default_rng(1).normal(size=(5, 4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(5)
        return np.float32([self.state]), {}

    def step(self, action):
        reward = self.rewards[self.state, action]
        return self.reset()[0], reward, False, False, {}


def test_a_few_states_with_noisy_moves_get_a_table():
    assert uniform_choice(GymEnvironment(Lookup, horizon=5), 1000) == "table"


def serve(agent, rounds, length, reward, show, mask=None):
    """Ten episodes of that `length` at a time."""
    for _ in range(rounds):
        seen = show()
        for step in range(length):
            paid = reward(seen[:, 0], agent.act(seen, episodes=range(10), mask=mask))
            seen = show()
            agent.observe(paid, seen, step == length - 1, episodes=range(10))


def test_an_episode_may_outlast_the_limit_that_was_inferred():
    agent, random = Agent(reals(1), spaces.Discrete(2)), np.random.default_rng(0)
    task = lambda x, a: (a == (abs(x) > 0.7)) * 1.0, lambda: np.float32(random.normal(size=(10, 1)))
    serve(agent, 15, 1, *task)
    serve(agent, 8, 3, *task)
    assert not any("one step" in choice for choice in agent.choices())


def test_a_table_obeys_a_mask_that_comes_late():
    agent, random = Agent(reals(1), spaces.Discrete(3), horizon=3), np.random.default_rng(0)
    task = (
        lambda x, a: 10.0 * (a == 2) + (x == 1),
        lambda: np.float32(random.integers(3, size=(10, 1))),
    )
    serve(agent, 6, 3, *task)
    serve(agent, 18, 3, *task, mask=np.tile([True, True, False], (10, 1)))
    live, copied = (x.policy.action_values([[0.0]], 0) for x in (agent, copy.deepcopy(agent)))
    assert "table" in agent.choices()[0] and live[0, 0] < 10
    torch.testing.assert_close(live, copied)


def test_a_network_that_sees_the_step_values_the_last_one_by_its_reward():
    class Bowl(Dial):
        def step(self, action):
            seen, self.seen = getattr(self, "seen", 0), np.float32(self.np_random.random(2))
            ends = super().step(action)[2]
            return self.seen, -10 + np.sin(6 * np.sum(seen)) * (action - 2) / 2, ends, False, {}

    learner = auto(GymEnvironment(Bowl, {"terminates": True}, horizon=5), 130)
    values = learner.learn().action_values([[0.5, 0.5]], 4)
    assert "network" in learner.choices()[1] and (values + 10).abs().max() < 4


@pytest.mark.parametrize("seed", range(2))
def test_a_bandit_is_not_narrowed_to_the_first_of_many_inputs_that_matter(seed):
    images, labels = datasets.load_digits(return_X_y=True)
    agent = Agent(spaces.Box(0, 16, (64,)), spaces.Discrete(10), horizon=1, seed=seed)
    for rows in np.random.default_rng(seed).integers(len(labels), size=(70, 10)):
        right = agent.act(images[rows], episodes=range(10)) == labels[rows]
        agent.observe(right, episodes=range(10))
        assert agent.choices()[0].startswith("It kept 64 of")
