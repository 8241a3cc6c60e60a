import io

import gymnasium
import pytest
import torch

from experiments.tasks.bit_lock import BitLock
from experiments.tasks.room import Room
from torchlmdp import InputError
from torchlmdp.algorithms import POEM, PublishedPOEM, SparseLSVI
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import Clutter, FiniteLinearMDP, GymEnvironment, SignedLock, SparseLock
from torchlmdp.evaluation import mean_return
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features import Identity, OneHot, PerAction
from torchlmdp.policies import UniformPolicy


def learner(env, episodes, algorithm=POEM, **options):
    return algorithm(Monitor(env), PerAction(env.spec.observation), episodes, **options)


def share_of_optimal(env, policy):
    return mean_return(env, policy, 500, seed=99) / env.optimal_return()


@pytest.fixture(scope="module")
def explored():
    env = SparseLock(dim=256, horizon=12, seed=5)
    poem = learner(env, 5000)
    poem.explore()
    return env, poem


def test_it_solves_the_lock_on_true_features(explored):
    env, poem = explored
    assert share_of_optimal(env, poem.policy) > 0.95
    assert poem.sampler.episodes == 5000 and not poem.warnings()
    true = [{f"x{column}" for column in columns.tolist()} for columns in env.true_support()]
    assert sum(len(set(names) - true[step]) for step, names in poem.selected().items()) <= 6


def test_uniform_exploration_with_the_same_planner_fails(explored):
    env, _ = explored
    ablated = learner(env, 5000)
    ablated.dataset.add(ablated.sampler.rollout(UniformPolicy(env.spec), 5000).chunks)
    assert share_of_optimal(env, ablated.plan()) < 0.2


def test_the_last_cover_reaches_every_state(explored):
    env, poem = explored
    monitor = Monitor(env)
    Sampler(monitor, 2000, torch.Generator().manual_seed(1)).rollout(poem.cover(11), 2000)
    assert monitor.coverage(11) > 0.04


@pytest.mark.parametrize("state", range(3))
def test_one_exploration_serves_other_rewards(explored, state):
    env, poem = explored

    def reward(observations, actions, step):
        return observations[:, 0, env.true_support()[9, 6 * state]] * (step == 9)

    policy = poem.plan(reward)
    monitor = Monitor(env)
    (chunk,) = Sampler(monitor, 1000, torch.Generator()).rollout(policy, 1000, keep_from=9).chunks
    assert reward(chunk[chunk.steps == 9].observations, None, 9).float().mean() > 0.78
    assert poem.sampler.episodes == 5000


def test_exploration_does_not_read_the_reward():
    actions = []
    for scale in (1, 0):
        env = SparseLock(dim=64, horizon=4)
        env.model.rewards.mul_(scale)
        poem = learner(env, 800)
        poem.explore()
        actions.append(torch.cat([chunk.actions for chunk in poem.dataset.chunks]))
    assert actions[0].equal(actions[1])


def test_it_solves_signed_features_and_random_starts():
    for env in SignedLock(dim=96, horizon=5, seed=2), FiniteLinearMDP.random(20, 3, 4, 5):
        assert share_of_optimal(env, learner(env, 5000).learn()) > 0.95


class FatalLock(BitLock):
    """Starts anywhere, and ends on entering the dead state."""

    def reset(self, **options):
        super().reset(**options)
        self.state = int(self.np_random.integers(4))
        return self.observe(), {}

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or self.state == 4, truncated, info


def test_episodes_that_end_long_before_the_horizon():
    env = GymEnvironment(FatalLock, {"bits": 60, "horizon": 7}, horizon=50)
    poem = POEM(env, Identity(env.spec.observation), 4000)
    assert mean_return(env, poem.learn(), 2000) > 0.93 * 0.82  # V*, by dynamic programming.
    assert poem.sampler.episodes == 4000


def test_a_table_with_unreachable_states_and_negative_rewards():
    env = GymEnvironment("CliffWalking-v1", horizon=15)
    assert mean_return(env, POEM(env, OneHot(env.spec.observation), 1500).learn(), 10) == -13


def test_the_published_method_solves_a_small_lock():
    env = SparseLock(dim=32, horizon=6, actions=4, live=2, seed=11)
    poem = learner(env, 100_000, PublishedPOEM)
    assert share_of_optimal(env, poem.learn()) > 0.95 and poem.sampler.episodes <= 100_000


@pytest.mark.parametrize("algorithm", [POEM, PublishedPOEM])
def test_a_hopeless_budget_is_refused_before_any_episode(algorithm):
    with pytest.raises(InputError, match=r"episodes=50 is too small.*at least"):
        learner(SparseLock(dim=32), 50, algorithm)


def test_a_thin_budget_is_kept_and_warned_about():
    poem = learner(SparseLock(dim=512), 200)
    poem.explore()
    assert poem.sampler.episodes == 200 and "episodes=200 is too small" in poem.warnings()[0]


@pytest.mark.parametrize(("algorithm", "episodes"), [(POEM, 1500), (PublishedPOEM, 9000)])
def test_a_resumed_run_ends_with_the_same_policy(algorithm, episodes):
    env = SparseLock(dim=32, horizon=5, actions=4)
    whole, first, second = (learner(env, episodes, algorithm) for _ in range(3))
    run = first.run()
    next(run), next(run), first.policy, first.draft_policy
    torch.save(first.state_dict(), stored := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    torch.testing.assert_close(
        second.learn().state_dict(), whole.learn().state_dict(), rtol=0, atol=0
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_it_solves_the_lock_on_cuda():
    env = SparseLock(dim=256, seed=5)
    poem = POEM(env, PerAction(env.spec.observation).cuda(), 5000)
    assert share_of_optimal(env, poem.learn()) > 0.95


def test_a_full_cover_keeps_the_frontier_of_a_grid():
    env = Room(side=4, horizon=9, actions=3)
    poem = POEM(env, Identity(env.spec.observation), 600, max_policies=6)
    assert mean_return(env, poem.learn(), 5) == 1 and not poem.warnings()


@pytest.mark.parametrize(("algorithm", "episodes"), [(POEM, 1500), (SparseLSVI, 150)])
def test_slow_bits_are_ignored(algorithm, episodes):
    def lake():
        plain = gymnasium.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], is_slippery=False)
        return Clutter(plain, 300, ["slow_bits"])

    env, true = GymEnvironment(lake, horizon=5), {f"x{place}" for place in lake().task_inputs}
    learner = algorithm(env, Identity(env.spec.observation), episodes)
    assert mean_return(env, learner.learn(), 20) == 1
    assert sum(len(set(names) - true) for names in learner.selected().values()) <= 8


def test_a_plan_that_only_picks_lucky_actions_is_warned_about():
    class Lottery(Room):
        def step(self, actions):
            paid = torch.rand(len(self.places), generator=generator).double()
            return super().step(actions)._replace(rewards=paid)

    generator, env = torch.Generator().manual_seed(0), Lottery(horizon=4, actions=3)
    poem = POEM(env, Identity(env.spec.observation), 600)
    poem.explore()
    assert "no better than uniform" in poem.warnings()[0]
