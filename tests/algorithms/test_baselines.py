import io

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.wrappers import TransformAction
from sklearn.linear_model import Lasso

from experiments.claims.low_rank import LowRank
from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.algorithms import OLIVE, PCID, POEM, EpochLasso, LassoFQI, PublishedPOEM
from torchlmdp.data.steps import StepData
from torchlmdp.envs import GymEnvironment, PCIDLock, SparseLock
from torchlmdp.evaluation import mean_return
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features import MLP, Identity, OneHot, PerAction

# Where each baseline's assumption holds: the environment, its features, and a budget.
HOME = {
    LassoFQI: (lambda: LowRank(100, 0, noise=40), PerAction, 2000),
    EpochLasso: (lambda: LowRank(100, 0, noise=40), PerAction, 2000),
    OLIVE: (lambda: SparseLock(16, horizon=4, actions=4, live=1), PerAction, 20_000),
    PCID: (lambda: PCIDLock(horizon=10), Identity, 8000),
}


def at_home(algorithm, **options):
    make, features, episodes = HOME[algorithm]
    env = make()
    return env, algorithm(Monitor(env), features(env.spec.observation), episodes, **options)


@pytest.mark.parametrize("algorithm", HOME)
def test_it_succeeds_where_its_assumption_holds(algorithm, tmp_path):
    env, learner = at_home(algorithm)
    save_policy(learner.learn(), tmp_path)
    assert mean_return(env, load_policy(tmp_path)) > 0.93 * env.optimal_return()
    assert learner.sampler.episodes <= learner.sampler.budget and not learner.warnings()


@pytest.mark.parametrize("algorithm", HOME)
def test_a_resumed_run_ends_with_the_same_policy(algorithm):
    whole, first, second = (at_home(algorithm)[1] for _ in range(3))
    run = first.run()
    next(run), next(run), first.policy
    torch.save(first.state_dict(), stored := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    states = (each.learn().state_dict() for each in (whole, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", [LassoFQI, EpochLasso])
def test_the_lasso_baselines_fail_the_lock(algorithm):
    env = SparseLock(32, horizon=12)
    policy = algorithm(env, PerAction(env.spec.observation), 2000).learn()
    assert mean_return(env, policy) < 0.2 * env.optimal_return()


def test_the_last_steps_values_are_scikit_learns_lasso():
    _, learner = at_home(LassoFQI)
    head, data = learner.learn().heads[-1], StepData(learner.dataset, learner.featurizer, 4)
    features, rewards = data.features().double(), data.rows.rewards
    standard = (features - features.mean(0)) / features.std(0)
    alpha = 0.5 * float(rewards.std() * (2 * torch.tensor(100).log() / 2000).sqrt())
    expected = Lasso(alpha, tol=1e-10).fit(standard, rewards).predict(standard)
    actual = head(features[:, None, learner.policy.columns[-1]])[:, 0]
    torch.testing.assert_close(actual, torch.tensor(expected), atol=5e-3, rtol=0)


def test_lasso_fqi_commits_after_its_one_fit():
    env, learner = at_home(LassoFQI, explore=0.5)
    returns = [float(progress.whole_episodes.returns.mean()) for progress in learner.run()]
    assert learner.dataset.count(0) == 1000 and learner.sampler.episodes == 2000
    assert max(returns[:4]) < 0.85 * env.optimal_return() < min(returns[4:])


@pytest.mark.parametrize(("value", "reward"), [(5, 1), (1, 100)])
def test_olive_says_when_its_class_misses(value, reward):
    env, learner = at_home(OLIVE, values=[value], sparsity=1)
    env.model.rewards.mul_(reward)
    learner.learn()
    assert "misses Q*" in learner.warnings()[0]


def test_olive_refuses_a_class_that_it_cannot_enumerate():
    env = SparseLock(4096)
    with pytest.raises(InputError, match="sparsity=2 with 4,096 features"):
        OLIVE(env, PerAction(env.spec.observation), 1000)


@pytest.mark.parametrize("algorithm", HOME)
def test_episodes_that_end_early_and_a_block_for_each_action(algorithm):
    env = GymEnvironment("FrozenLake-v1", {"desc": ["SH", "FG"], "is_slippery": False}, horizon=3)
    policy = algorithm(env, OneHot(env.spec.observation), 2000).learn()
    assert mean_return(env, policy, 50) == 1


@pytest.mark.parametrize("algorithm", [*HOME, PublishedPOEM])
def test_an_untrained_featurizer_is_refused(algorithm):
    env = PCIDLock(horizon=3)
    with pytest.raises(InputError, match="featurizer is untrained"):
        algorithm(env, MLP(env.spec.observation), 10_000)


@pytest.mark.parametrize("algorithm", [*HOME, POEM, PublishedPOEM])
@pytest.mark.parametrize("actions", [Box(-2, 2, (1,)), MultiDiscrete([4] * 6)], ids=str)
def test_too_many_actions_are_refused_with_the_remedy(algorithm, actions):
    def pendulum():
        return TransformAction(gymnasium.make("Pendulum-v1"), lambda action: action[:1], actions)

    env = GymEnvironment(pendulum, horizon=3)
    with pytest.raises(InputError, match=rf"{algorithm.__name__} needs few actions.*\+exp=auto"):
        algorithm(env, Identity(env.spec.observation), 10_000)
