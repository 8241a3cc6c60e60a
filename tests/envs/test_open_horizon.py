"""Environments without a time limit: their episodes count whole, and endless ones still finish."""

import gymnasium
import pytest
import torch
from gymnasium import spaces

from torchlmdp.algorithms import auto
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.policies import UniformPolicy


class Corridor(gymnasium.Env):
    """It always moves on. Step `length` pays action 1, or any if `sure`, and may end it."""

    action_space = spaces.Discrete(2)

    def __init__(self, length, sure=False, ends="terminated"):
        self.length, self.sure, self.ends = length, sure, ends
        self.observation_space = spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        last = self.time == self.length
        flags = last and self.ends == "terminated", last and self.ends == "truncated"
        return min(self.time, self.length), float(last and (self.sure or action)), *flags, {}


def test_a_budget_in_steps_does_not_hide_a_late_reward():
    env = GymEnvironment(Corridor, {"length": 120})
    assert mean_return(env, auto(env, steps=2000).learn(), 5) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_score_is_that_of_whole_episodes():
    env = GymEnvironment(Corridor, {"length": 2500, "sure": True, "ends": "truncated"})
    assert mean_return(env, UniformPolicy(env.spec), 3) == 1


def played(steps, **settings):
    env = GymEnvironment(Corridor, settings | {"sure": True})
    sampler, rollouts = Sampler(env, None, torch.Generator(), steps, cuts=True), []
    while sampler.remaining:
        rollouts.append(sampler.rollout(UniformPolicy(env.spec), sampler.remaining))
        resumed = Sampler(env, None, torch.Generator(), steps, cuts=True)
        resumed.restore(sampler.state())
        sampler = resumed
    chunks = [chunk for rollout in rollouts for chunk in rollout.chunks]
    lengths = torch.cat([rollout.lengths for rollout in rollouts]).tolist()
    return lengths, sum(int(chunk.truncated.sum()) for chunk in chunks)


def test_the_cut_moves_past_the_end_and_only_the_environments_clock_truncates():
    assert played(200, length=30, ends="truncated") == ([10, 20, 10, 10, *[30] * 5], 5)


def test_the_cut_moves_past_a_late_reward_in_an_endless_task():
    lengths, truncated = played(400, length=25, ends=None)
    assert lengths[0] == 20 and min(lengths[1:-1]) >= 25 and not truncated


def test_an_endless_task_is_scored_in_bounded_time_and_says_over_what():
    env = GymEnvironment(Corridor, {"length": 9000, "sure": True, "ends": None})
    with pytest.warns(UserWarning, match="5 evaluation episodes were cut at 10,000 steps"):
        assert mean_return(env, UniformPolicy(env.spec), 50) == 1
