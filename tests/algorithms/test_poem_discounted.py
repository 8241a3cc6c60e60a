"""Exploring a long task by covers, alone and on behalf of `auto`."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.algorithms import DiscountedPOEM, auto, collect, explorer
from torchlmdp.envs import Clutter, GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import MLP, Identity, OneHot
from torchlmdp.integrations import CoverStarts


@pytest.fixture(autouse=True)
def brief_rounds(monkeypatch):
    monkeypatch.setattr(explorer, "_UPDATES", 15)
    monkeypatch.setattr(explorer, "_ROUNDS", 10)


class Track(gymnasium.Env):
    """Effort costs a little, and the far end pays. With `slope`, each step pays its place too."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, slope=0.0):
        self.slope = slope

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0, 0.02, 1)
        return np.float32(self.place), {}

    def step(self, action):
        self.place = (self.place + 0.03 * action + self.np_random.normal(0, 0.002)).clip(0, 1)
        arrived = bool(self.place[0] > 0.9)
        reward = 10 * arrived - 0.01 * action[0] ** 2 + self.slope * self.place[0]
        return np.float32(self.place), float(reward), arrived, False, {}


def track(**options):
    return GymEnvironment(Track, options, 60)


@pytest.mark.parametrize("encoder", [Identity, MLP])
def test_it_finds_a_far_reward_and_plans_for_others(encoder, tmp_path):
    env = track()
    poem = DiscountedPOEM(env, encoder(env.spec.observation), steps=1200)
    policy = poem.learn()
    assert mean_return(env, policy, 5) > 9 and 5 < policy.value < 10
    middle = poem.plan(lambda x, a, step: 0.5 - (x[:, 0] - 0.5).abs())
    assert (collect(env, middle, 1).observations[-10:] - 0.5).abs().max() < 0.1
    with pytest.warns(UserWarning, match="nothing to head for"):
        assert not poem.plan(lambda x, a, step: x[:, 0] < -1).in_reach

    save_policy(middle, tmp_path / "plan.pt")
    stored, seen = load_policy(tmp_path / "plan.pt"), torch.tensor([[0.1], [0.3], [0.8]])
    graph = torch.export.export(stored.export(), (seen, torch.zeros(3).long())).module()
    assert stored.value == middle.value
    assert torch.equal(graph(seen, torch.zeros(3).long()), middle.act(seen, 0))

    started = CoverStarts(Track(), poem.cover())
    assert max(started.reset(seed=seed)[0] for seed in range(10)) > 0.6
    assert collect(env, poem.cover(), 10).observations.max() > 0.6


def test_it_reads_no_reward_while_it_explores():
    played = []
    for env in track(), track(slope=5.0):
        poem = DiscountedPOEM(env, Identity(env.spec.observation), 3)
        poem.explore()
        played.append(poem.dataset.column("actions"))
    assert torch.equal(*played)


@pytest.mark.parametrize("encoder", [Identity, MLP])
def test_it_leaves_clutter_out(encoder):
    env = GymEnvironment(lambda: Clutter(Track(), 40), horizon=60)
    poem = DiscountedPOEM(env, encoder(env.spec.observation), steps=1500)
    assert mean_return(env, poem.learn(), 5) > 9 and len(poem.kept_inputs()) == 1


def test_a_masked_grid_is_a_table():
    env = GymEnvironment("Taxi-v4", horizon=100)
    poem = DiscountedPOEM(env, OneHot(env.spec.observation), steps=1000)
    poem.explore()  # The sampler refuses any action that the mask forbids.
    assert poem.explorer.hold == 1 and mean_return(env, poem.policy, 3) >= -100


@pytest.mark.parametrize("learned", [False, True], ids=["auto", "learned"])
def test_it_resumes_exactly(learned):
    def build():
        env = track()
        return DiscountedPOEM(env, MLP(env.spec.observation), 6) if learned else auto(env, 10)

    whole, resumed = build(), build()
    states = [copy.deepcopy(whole.state_dict()) for _ in whole.run()]
    resumed.load_state_dict(states[-3])
    assert resumed.explorer.head is not None and list(resumed.run())
    seen = torch.linspace(0, 1, 9)[:, None]
    assert torch.equal(whole.dataset.column("actions"), resumed.dataset.column("actions"))
    assert torch.equal(*(each.policy.action_values(seen, 0) for each in (whole, resumed)))


def test_auto_covers_where_only_effort_is_charged_and_not_where_the_reward_leads():
    env = track()
    learner = auto(env, steps=1500)
    assert mean_return(env, learner.learn(), 5) > 9 and "by covers" in learner.choices()[-1]
    learner = auto(track(slope=0.1), steps=300)
    learner.learn()
    assert "by covers" not in learner.choices()[-1]


def test_too_many_entries_of_an_action_are_refused():
    def wide():
        return gymnasium.wrappers.TransformAction(Track(), lambda a: a[:1], Box(-1, 1, (5,)))

    env = GymEnvironment(wide, horizon=9)
    with pytest.raises(InputError, match="at most four entries"):
        DiscountedPOEM(env, Identity(env.spec.observation), 5)
