import itertools

import pytest
import torch

from torchlmdp.algorithms import collect
from torchlmdp.envs import FiniteLinearMDP, SignedLock, SparseLock
from torchlmdp.evaluation import mean_return, optimal_return
from torchlmdp.policies import UniformPolicy


def test_exact_values_match_the_best_of_all_deterministic_policies():
    model = FiniteLinearMDP.random(states=2, actions=2, horizon=3, dim=3).model
    tables = torch.eye(2).double()[torch.tensor([*itertools.product(range(2), repeat=6)])]
    policies = tables.view(-1, 3, 2, 2)
    assert model.optimal_return() == pytest.approx(max(map(model.value, policies)))
    reach = torch.stack([model.occupancy(policy).sum(-1) for policy in policies])
    torch.testing.assert_close(model.best_reach(), reach.amax(0))


def test_sampled_returns_and_their_estimate_match_the_exact_value():
    mdp = FiniteLinearMDP.random(states=5, actions=3, horizon=4, dim=4)
    exact, policy = mdp.model.value(torch.full((4, 5, 3), 1 / 3).double()), UniformPolicy(mdp.spec)
    assert float(collect(mdp, policy, 5000).rewards.sum()) / 5000 == pytest.approx(exact, abs=0.02)
    assert mean_return(mdp, policy, 5000) == pytest.approx(exact, abs=0.02)


def test_the_sparse_lock_follows_its_definition():
    env = SparseLock(dim=1024, seed=4)
    live = env.model.transitions[:, :3, :, :3]
    assert ((live.sum(-1) > 0).sum(-1) == 2).all() and set(live.unique().tolist()) == {0, 0.1, 0.9}
    assert env.optimal_return() == pytest.approx(0.9, abs=1e-3)
    observations = env.reset(500, torch.Generator().manual_seed(0))
    assert (observations[..., env.true_support()[0]] == torch.eye(24)[:6]).all()
    rates = observations.float().mean((0, 1))
    assert ((rates - 0.25).abs() < 0.04).sum() >= 1024 - 24 - 96
    assert ((rates - 0.15).abs() < 0.03).sum() >= 72


@pytest.mark.parametrize("lock", [SparseLock, SignedLock])
def test_acting_on_the_optimal_values_earns_the_optimal_return(lock):
    env = lock(dim=48, horizon=5, seed=1)
    observations, total = env.reset(4000, torch.Generator().manual_seed(0)), 0
    for _ in range(5):
        assert observations.float().abs().max() <= 1
        observations, rewards, terminated, _ = env.step(env.optimal_action_values().argmax(1))
        total += float(rewards.mean())
    assert terminated.all() and total == pytest.approx(env.optimal_return(), abs=0.02)


class Taxed(SparseLock):
    def step(self, actions):
        outcome = super().step(actions)
        return outcome._replace(rewards=outcome.rewards - 5)


class TaxedWithin(SparseLock):
    def _outcomes(self, actions):
        successors, rewards = super()._outcomes(actions)
        return successors, rewards - 5


class Renamed(SparseLock):
    pass


@pytest.mark.parametrize(("lock", "tax"), [(Taxed, 15), (TaxedWithin, 15), (Renamed, 0)])
def test_a_subclass_that_changes_the_rewards_does_not_inherit_the_optimum(lock, tax):
    env, plain = lock(dim=32, horizon=3), SparseLock(dim=32, horizon=3)
    policy = UniformPolicy(env.spec)
    assert mean_return(env, policy) == pytest.approx(mean_return(plain, policy) - tax, abs=0.03)
    assert optimal_return(env) == (None if tax else plain.optimal_return())
