"""Gymnasium environments as users write them."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import auto
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.integrations import EllipticalBonusWrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
GRID = spaces.Box(0, 9, (2, 2))


class Walk(gymnasium.Env):
    """Two steps, with `changes` to what each returns. Only the action `time` is legal."""

    action_space = spaces.Discrete(2)

    def __init__(self, mask_in=None, form=np.int8, text=None, **changes):
        self.mask_in, self.form, self.text, self.changes = mask_in, form, text, changes
        others = {"action_mask": spaces.MultiBinary(2)} if mask_in == "dict" else {}
        others |= {"mission": spaces.Text(9)} if text else {}
        self.observation_space = spaces.Dict(grid=GRID, **others) if others else GRID

    def observe(self):
        grid, mask = np.full((2, 2), self.time, np.float32), self.form(np.arange(2) == self.time)
        others = {"action_mask": mask} if self.mask_in == "dict" else {}
        others |= {"mission": self.text(self.time)} if self.text else {}
        in_info = self.mask_in == "info" or (self.mask_in == "steps" and self.time)
        return {"grid": grid, **others} if others else grid, {
            "action_mask": mask
        } if in_info else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.changes.get("start", self.observe())

    def step(self, action):
        self.time += 1
        observation, info = self.observe()
        observation = self.changes.get("last", observation) if self.time == 2 else observation
        outcome = observation, self.changes.get("reward", 1), self.time == 2, False, info
        return (*outcome[:3], info) if self.changes.get("old") else outcome


gymnasium.register("UsersWalk-v0", Walk, max_episode_steps=5)


def play(env):
    """Each step's mask, and the last outcome, of two episodes."""
    env.reset(2, torch.Generator())
    masks = [env.action_mask()]
    for action in range(2):
        outcome = env.step(torch.tensor([action, action]))
        masks.append(env.action_mask())
    return masks, outcome


@pytest.mark.parametrize("mask_in", ["dict", "info"])
@pytest.mark.parametrize("form", [np.int8, np.bool_, np.float32, np.ndarray.tolist])
def test_a_mask_is_read_in_any_form_and_is_no_part_of_the_observation(mask_in, form):
    env = GymEnvironment(Walk, {"mask_in": mask_in, "form": form})
    masks, outcome = play(env)
    assert env.spec.masked and masks[0].dtype == torch.bool
    assert [mask.tolist() for mask in masks] == [[[1, 0]] * 2, [[0, 1]] * 2, [[1, 1]] * 2]
    assert outcome.observations.tolist() == [[[2, 2], [2, 2]]] * 2


@pytest.mark.parametrize(("mask_in", "size"), [("dict", 6), ("info", 4)])
def test_a_mask_can_be_ignored(mask_in, size):
    env = GymEnvironment(Walk, {"mask_in": mask_in}, action_mask=False)
    assert play(env)[0] == [None] * 3
    assert not env.spec.masked and env.spec.observation.size == size


class Forbidden(gymnasium.Env):
    """Action 2 would pay most, but the mask forbids it from step `start` on."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def __init__(self, start, method=False):
        self.start = start
        if method:
            self.action_masks = lambda: [True, True, False]

    def info(self):
        shown = self.time >= self.start and not hasattr(self, "action_masks")
        return {"action_mask": np.int8([1, 1, 0])} if shown else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, self.info()

    def step(self, action):
        assert action != 2 or self.time < self.start
        self.time += 1
        return self.time, [0, 1, 5][action], False, False, self.info()


@pytest.mark.parametrize(
    ("settings", "best"),
    [({"start": 0}, 3), ({"start": 0, "method": True}, 3), ({"start": 2}, 11)],
)
def test_masks_are_obeyed_by_default(settings, best):
    env = GymEnvironment(Forbidden, settings, 3)
    policy = auto(env, episodes=60).learn()
    assert mean_return(env, policy, 5) == best
    assert policy.act(np.array([2]), 2, [[1, 1, 0]]).tolist() == [1]
    with pytest.raises(InputError, match="learned with an action mask"):
        policy.act(np.array([2]), 2)
    with pytest.raises(InputError, match="no action in row 1"):
        policy.act(np.array([2, 2]), 2, [[1, 1, 0], [0, 0, 0]])


def test_obeying_masks_is_harmless_without_one():
    env = GymEnvironment(Walk)
    assert not env.spec.masked and play(env)[0] == [None] * 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mask_in": "info", "form": np.zeros_like}, "at least one 1"),
        ({"mask_in": "info", "form": np.flatnonzero}, "for each of the 2 actions"),
        ({"mask_in": "info", "form": lambda legal: np.where(legal, 0, -np.inf)}, "must be 0 or 1"),
        ({"reward": None}, "the reward None"),
        ({"reward": np.ones(2)}, "not one number"),
        ({"last": None}, "observation None at step 2"),
        ({"last": np.zeros(3)}, "at step 2 does not fit"),
        ({"old": True}, "four items"),
        ({"start": np.zeros((2, 2), np.float32)}, "observation, info"),
    ],
)
@pytest.mark.parametrize("id", [Walk, "UsersWalk-v0"])
def test_a_broken_environment_is_told_why(id, settings, expected):
    with pytest.raises(InputError, match=expected):
        play(GymEnvironment(id, settings))


@pytest.mark.parametrize("reward", [np.array([3.0]), [3], torch.tensor([[3]]), np.float32(3)])
def test_a_reward_may_be_an_array_of_one_number(reward):
    assert play(GymEnvironment(Walk, {"reward": reward}))[1].rewards.tolist() == [3, 3]
    wrapper = EllipticalBonusWrapper(Walk(reward=reward))
    wrapper.reset()
    assert wrapper.step(0)[4]["extrinsic_reward"] == 3


def test_without_a_limit_the_horizon_is_open():
    specs = [GymEnvironment(*given).spec for given in ([Walk], [Walk, {}, 7], ["UsersWalk-v0"])]
    assert [(s.horizon, s.open_ended) for s in specs] == [(1000, True), (7, False), (5, False)]


@pytest.mark.parametrize(
    ("id", "settings", "horizon", "limit"),
    [
        (lambda: gymnasium.wrappers.TimeLimit(gymnasium.make("MountainCar-v0"), 5), {}, None, 5),
        (lambda: gymnasium.wrappers.TimeLimit(Forbidden(9), 2), {}, None, 2),
        (lambda: gymnasium.wrappers.TimeLimit(Forbidden(9), 2), {}, 3, 2),
        ("torchlmdp/Cluttered-v0", {"task": "MountainCar-v0", "inputs": 4}, 500, 200),
        ("MountainCar-v0", {}, 210, 210),
    ],
)
def test_the_horizon_is_the_limit_that_holds(id, settings, horizon, limit):
    env = GymEnvironment(id, settings, horizon, copies=1)
    env.reset(1, torch.Generator())
    ends = [bool(env.step(torch.tensor([0])).truncated) for _ in range(limit)]
    assert (env.spec.horizon, env.spec.open_ended, ends.index(True)) == (limit, False, limit - 1)


def test_an_action_of_several_numbers_is_one_of_their_combinations():
    class Dials(Walk):
        action_space = spaces.MultiDiscrete([2, 3], start=[1, -1])

        def step(self, action):
            assert action in self.action_space
            return self.observe()[0], 10 * action[0] + action[1], True, False, {}

    env = GymEnvironment(Dials)
    env.reset(env.spec.num_actions, torch.Generator())
    assert env.step(torch.arange(6)).rewards.tolist() == [9, 10, 11, 19, 20, 21]
    Dials.action_space = spaces.MultiBinary(11)
    assert GymEnvironment(Dials).spec.num_actions == 22  # Too many to list, so two terms an entry.


def test_rows_belong_to_actions_only_where_the_environment_says_so():
    def lock():
        return gymnasium.make("torchlmdp/SparseLock-v0", dim=32)

    makers = lock, lambda: gymnasium.wrappers.FlattenObservation(lock()), Walk
    assert [GymEnvironment(make).spec.action_rows for make in makers] == [True, False, False]
