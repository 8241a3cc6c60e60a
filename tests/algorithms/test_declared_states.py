"""States that are declared and never visited change nothing, and cost nothing."""

import gymnasium
import pytest
import torch
from gymnasium.spaces import Discrete

from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.algorithms import (
    LSVIUCB,
    POEM,
    DiscountedLSVI,
    EpochLasso,
    LassoFQI,
    LSVIUCBPlusPlus,
    PublishedPOEM,
    SparseLSVI,
)
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import OneHot


class Ladder(gymnasium.Env):
    """Four rungs, which are `gap` apart among the declared states. The top one pays."""

    action_space = Discrete(2)

    def __init__(self, gap):
        self.observation_space, self.gap = Discrete(4 * gap), gap

    def reset(self, seed=None, options=None):
        self.rung = 0
        return 0, {}

    def step(self, action):
        self.rung = min(3, self.rung + 1) if action == self.rung % 2 else 0
        return self.rung * self.gap, float(self.rung == 3), False, False, {}


@pytest.mark.parametrize("algorithm", [LSVIUCB, LSVIUCBPlusPlus, DiscountedLSVI, SparseLSVI, POEM])
def test_ten_million_declared_states_give_the_policy_of_the_four_visited(algorithm, tmp_path):
    """A dense row of so many indicators takes 40 MB, so a search of them would never end."""
    gap = 2_500_000
    env = GymEnvironment(Ladder, {"gap": gap}, 5)
    policy = algorithm(env, OneHot(env.spec.observation), 300 if algorithm is POEM else 60).learn()
    save_policy(policy, tmp_path / "policy.pt")
    assert (tmp_path / "policy.pt").stat().st_size < 100_000
    loaded = load_policy(tmp_path / "policy.pt")
    actions = [int(loaded.act(torch.tensor([min(step, 3) * gap]), step)[0]) for step in range(5)]
    assert actions == [0, 1, 0, 1, 1]
    module, states = loaded.export(), torch.tensor([[0], [1], [gap]])
    assert sum(each.nbytes for each in module.buffers()) < 9 * 4 * gap  # One index of the states.
    assert torch.allclose(
        module(states, torch.ones(3).long()).float(), loaded.action_values(states, 1).float()
    )


@pytest.mark.parametrize("algorithm", [LassoFQI, EpochLasso, PublishedPOEM])
def test_learners_that_read_every_indicator_refuse_too_many(algorithm):
    env = GymEnvironment(Ladder, {"gap": 2_500_000}, 5)
    with pytest.raises(InputError, match="20,000,000 features needs about"):
        algorithm(env, OneHot(env.spec.observation), 1_000_000)
