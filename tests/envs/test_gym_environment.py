"""Gymnasium environments as users write them."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import auto
from torchlmdp.envs import GymEnvironment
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
    env = GymEnvironment(Walk, {"mask_in": mask_in, "form": form}, action_mask=True)
    masks, outcome = play(env)
    assert env.spec.masked and masks[0].dtype == torch.bool
    assert [mask.tolist() for mask in masks] == [[[1, 0]] * 2, [[0, 1]] * 2, [[1, 1]] * 2]
    assert outcome.observations.tolist() == [[[2, 2], [2, 2]]] * 2


@pytest.mark.parametrize(("mask_in", "size"), [("dict", 6), ("info", 4)])
def test_a_mask_that_is_not_obeyed_is_noticed_once(mask_in, size):
    env = GymEnvironment(Walk, {"mask_in": mask_in})
    with pytest.warns(UserWarning, match="env.action_mask=true") as notices:
        assert play(env)[0] == [None] * 3
    assert len(notices) == 1 and not env.spec.masked and env.spec.observation.size == size


def test_obeying_masks_is_harmless_without_one():
    env = GymEnvironment(Walk, action_mask=True)
    assert not env.spec.masked and play(env)[0] == [None] * 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mask_in": "steps"}, "none at its first reset"),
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
        play(GymEnvironment(id, settings, action_mask=True))


@pytest.mark.parametrize("reward", [np.array([3.0]), [3], torch.tensor([[3]]), np.float32(3)])
def test_a_reward_may_be_an_array_of_one_number(reward):
    assert play(GymEnvironment(Walk, {"reward": reward}))[1].rewards.tolist() == [3, 3]
    wrapper = EllipticalBonusWrapper(Walk(reward=reward))
    wrapper.reset()
    assert wrapper.step(0)[4]["extrinsic_reward"] == 3


def test_a_second_instance_that_cannot_be_made_names_the_copies():
    licences = [Walk()]
    with pytest.raises(InputError, match=r"pop from empty list.*env\.copies=1"):
        play(GymEnvironment(licences.pop))


def test_without_a_limit_the_horizon_is_open():
    specs = [GymEnvironment(*given).spec for given in ([Walk], [Walk, {}, 7], ["UsersWalk-v0"])]
    assert [(s.horizon, s.open_ended) for s in specs] == [(1000, True), (7, False), (5, False)]


def test_a_policy_follows_a_text_field():
    class Orders(Walk):
        def reset(self, *, seed=None, options=None):
            self.order = int(np.random.default_rng(seed).integers(2))
            self.text = lambda _: ["go left", "go right"][self.order]
            return super().reset()

        def step(self, action):
            return self.observe()[0], float(action == self.order), True, False, {}

    env = GymEnvironment(Orders, {"text": str}, horizon=1)
    policy = auto(env, episodes=100).learn()
    seen = {"grid": np.zeros((2, 2, 2)), "mission": ("go right", "go left")}
    assert policy.act(seen, 0).tolist() == [1, 0] and not env.warnings


def test_text_with_too_many_values_gets_a_warning():
    texts = map(str, itertools.count())
    env = GymEnvironment(Walk, {"text": lambda _: next(texts)})
    with pytest.warns(UserWarning, match="cannot tell apart"):
        env.reset(40, torch.Generator())
    assert len(env.warnings) == 1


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
    with pytest.raises(InputError, match="2,048 combinations"):
        GymEnvironment(Dials)
