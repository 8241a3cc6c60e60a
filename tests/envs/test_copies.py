"""Instances run side by side only if that changes nothing."""

import random
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from torchlmdp import InputError
from torchlmdp.algorithms import auto, collect
from torchlmdp.envs import GymEnvironment, check_copies
from torchlmdp.evaluation import mean_return
from torchlmdp.policies import UniformPolicy


class Line(gymnasium.Env):
    """A noisy walk, written as it should be."""

    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Discrete(2)
    stride = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += self.stride * action + self.noise()
        return self.observe(), 0, False, False, {}

    def noise(self):
        return self.np_random.random()

    def observe(self):
        return np.float32([self.place])


class GlobalNoise(Line):
    def noise(self):
        return np.random.rand() + random.random()


class UnseededNoise(Line):
    def noise(self):
        return np.random.default_rng().random()


class SharedPlace(Line):
    place = property(lambda _: SharedPlace.at, lambda _, value: setattr(SharedPlace, "at", value))


class SharedBuffer(Line):
    buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.place
        return self.buffer


class OwnLayout(Line):
    def __init__(self):
        self.stride = np.random.rand()


class FarGoal(Line):
    goals = count(1000)

    def __init__(self):
        self.maze = SimpleNamespace(doors={"paying": next(self.goals)})


class Sticky(Line):
    """Now and then it repeats the last action, even that of the episode before."""

    last = 0

    def step(self, action):
        self.last = self.last if self.np_random.random() < 0.1 else action
        return super().step(self.last)


class Arms(gymnasium.Env):
    """Each instance has a paying arm of its own, and the first `alike` have the same."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(4)

    def __init__(self, made, alike):
        self.paying = 3 if next(made) < alike else 1

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action == self.paying), False, False, {}


def episodes(env, number=6):
    return collect(env, UniformPolicy(env.spec), number).next_observations


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("id", [SharedPlace, SharedBuffer, [Line()].pop])
def test_one_instance_plays_when_several_cannot(id):
    env = GymEnvironment(id, horizon=9)
    assert check_copies(env) == [] and env.max_batch == 1
    assert len(episodes(env)) == 6 * 9
    with pytest.raises(InputError, match="2 episodes cannot run at once"):
        env.reset(2, torch.Generator())


@pytest.mark.parametrize("id", [OwnLayout, FarGoal])
def test_a_layout_of_one_instance_is_named_as_such(id):
    env = GymEnvironment(id, horizon=9)
    with pytest.warns(UserWarning, match=rf"differ in {id.__name__}\..* fit that instance alone"):
        assert len(episodes(env)) == 6 * 9
    assert len(check_copies(env)) == 1 and env.max_batch == 1


class Centred(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += (observation[0] - self.mean) / 10
        return observation - np.float32(self.mean)


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward, Centred])
def test_a_wrapper_with_running_statistics_is_refused_by_name(wrapper):
    with pytest.raises(InputError, match=f"{wrapper.__name__} keeps running statistics"):
        episodes(GymEnvironment(lambda: wrapper(Line()), horizon=9))


def test_frozen_statistics_are_accepted():
    def make():
        env = NormalizeObservation(Line())
        env.update_running_mean = False
        return env

    assert check_copies(GymEnvironment(make, horizon=9)) == []


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:Instances of the environment differ")
@pytest.mark.parametrize(("alike", "workers"), [(1, 1), (20, 1), (20, 2)])
def test_learning_and_evaluation_share_the_layout_of_one_instance(alike, workers):
    with closing(
        GymEnvironment(Arms, {"made": count(), "alike": alike}, 5, workers=workers)
    ) as env:
        assert mean_return(env, auto(env, episodes=30).learn(), 64) == 5


@pytest.mark.filterwarnings("ignore:Instances of the environment differ")
def test_a_layout_that_cannot_be_made_again_is_refused_only_where_it_is_needed():
    with pytest.raises(InputError, match=r"differ in FarGoal\.maze.*fixed seed"):
        GymEnvironment(FarGoal, horizon=9).require_same_task()
    GymEnvironment(FarGoal, horizon=9, copies=1).require_same_task()
    GymEnvironment(SharedPlace, horizon=9).require_same_task()


@pytest.mark.parametrize("id", [UnseededNoise, Sticky])
def test_a_run_that_cannot_be_repeated_says_so(id):
    env = GymEnvironment(id, horizon=9)
    with pytest.warns(UserWarning, match="cannot be repeated"):
        episodes(env)
    assert len(check_copies(env)) == 1


@pytest.mark.parametrize(
    "id", [Line, "Taxi-v4", "Acrobot-v1", "Blackjack-v1", "torchlmdp/PCIDLock-v0"]
)
def test_sound_environments_run_side_by_side(id):
    env = GymEnvironment(id, horizon=9)
    assert check_copies(env) == [] and env.batch_size(7) == 7


def test_draws_from_global_generators_follow_the_seed():
    before = random.getstate(), np.random.get_state()[1].tolist()
    env = GymEnvironment(GlobalNoise, horizon=9)
    assert check_copies(env) == []
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert episodes(env).equal(episodes(env))


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_minatar_gives_one_result_for_one_seed():
    pytest.importorskip("minatar")
    env = GymEnvironment("MinAtar/Breakout-v1", {"sticky_action_prob": 0.5}, copies=8)
    assert episodes(env, 16).equal(episodes(env, 16))
    assert not env.warnings and env.max_batch == 8
