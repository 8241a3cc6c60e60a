import random
from itertools import count

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.envs import GymEnvironment, check_copies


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
        self.goal = next(self.goals)


@pytest.mark.parametrize(
    ("env", "expected"),
    [(SharedPlace, "env.copies=1"), (SharedBuffer, "env.copies=1"), (OwnLayout, "fixed seed")],
)
def test_instances_that_cannot_run_side_by_side_are_refused(env, expected):
    with pytest.raises(InputError, match=expected):
        check_copies(GymEnvironment(env, horizon=9))
    assert check_copies(GymEnvironment(env, horizon=9, copies=1)) == []


@pytest.mark.parametrize(("env", "expected"), [(FarGoal, "in goal"), (UnseededNoise, "same seed")])
def test_what_is_only_suspect_is_a_warning(env, expected):
    (warning,) = check_copies(GymEnvironment(env, horizon=9))
    assert expected in warning


@pytest.mark.parametrize(
    "id", [Line, "Taxi-v4", "Acrobot-v1", "Blackjack-v1", "torchlmdp/PCIDLock-v0"]
)
def test_sound_environments_pass(id):
    assert check_copies(GymEnvironment(id, horizon=9, action_mask=True)) == []


def test_draws_from_global_generators_are_named_and_the_generators_left_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    (warning,) = check_copies(GymEnvironment(GlobalNoise, horizon=9))
    assert "global generator" in warning
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
