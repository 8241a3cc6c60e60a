"""Conjunctions that grow: the search, the regression, and the learners that they feed."""

import itertools

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from scipy import sparse

from torchlmdp import InputError, algorithms, load_policy, save_policy
from torchlmdp.envs import GymEnvironment, SparseLock, TreeLock
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Conjunctions, GrownConjunctions, Identity, PerAction
from torchlmdp.features.centred import centred
from torchlmdp.heads.regression import NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.planning import grown
from torchlmdp.planning.grown import GrownRidge, SparseStates
from torchlmdp.policies import UniformPolicy
from torchlmdp.selection.conjunction_search import Literal, best_products


def test_the_best_product_is_the_one_that_listing_them_all_finds():
    random = np.random.default_rng(0)
    left, right = (np.float32(random.random((200, 9)) < 0.4) for _ in range(2))
    residuals, groups = np.float32(random.normal(size=200)), random.integers(2, size=200)

    def score(parent, test, group):
        holds = left[:, parent] * right[:, test] * ((groups == group) | (group < 0))
        return (holds @ residuals) ** 2 / (holds.sum() + 2)

    listed = sorted(itertools.product(range(9), range(9), [-1, 0, 1]), key=lambda x: -score(*x))
    matrices = sparse.csr_array(left), sparse.csr_array(right)
    assert best_products(*matrices, residuals, np.ones(200, np.float32), groups, 5) == listed[:5]


def test_the_fit_is_ridge_on_the_rules_and_an_indicator_of_each_pair():
    random = np.random.default_rng(0)
    inputs = np.float32(list(itertools.product([0, 1], repeat=3)))
    pairs, targets = torch.tensor(random.integers(14, size=60)), torch.tensor(random.random(60))
    ends, ones = torch.full((60,), -1), torch.ones(60).double()
    rows = Rows(pairs, ends, ones, targets, 0 * ones)
    seen = SparseStates(sparse.csr_array(inputs), torch.arange(8), 3)
    rules = [
        grown.Rule((Literal(0, 1, 1),), -1),
        grown.Rule((Literal(1, 0, 0), Literal(2, 1, 1)), 1),
    ]
    fit = GrownRidge(seen, rows, 2, rules, NextActions()).fit(targets)

    states, actions = inputs.repeat(2, 0), np.arange(16) % 2
    design = np.c_[states[:, 0], (1 - states[:, 1]) * states[:, 2] * actions, np.eye(16)]
    penalty, own = np.diag([1 / 2] * 2 + [1 / 3] * 16), design[pairs]
    weights = np.linalg.solve(own.T @ own + penalty, own.T @ (targets - targets.mean()).numpy())
    assert fit.values.flatten().numpy() == pytest.approx(design @ weights, abs=1e-5)


class Rule(gymnasium.Env):
    """One step, among 40 inputs. Action 1 is right if x3 and x7 are 1 and x20 is above 0."""

    observation_space, action_space = Box(-9, 9, (40,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.float32([*self.np_random.integers(2, size=20), *self.np_random.normal(size=20)])
        return self.x.clip(-9, 9), {}

    def step(self, action):
        right = self.x[3] == self.x[7] == 1 and self.x[20] > 0
        return self.x.clip(-9, 9), float(action * (7 if right else -1)), True, False, {}


@pytest.mark.parametrize("learner", ["LSVIUCB", "DiscountedLSVI", "POEM", "GrownLSVI", None])
def test_a_rule_on_bits_and_a_threshold_is_found_and_named(learner, tmp_path):
    env = GymEnvironment(Rule, horizon=1)
    features = GrownConjunctions(env.spec.observation, 128)
    if learner is None:
        data = algorithms.collect(env, UniformPolicy(env.spec), 1500)
        fit = algorithms.fit_offline(data, features)
        policy, selected = fit.policy, fit.selected
        assert not features.trained
    else:
        features = features.inputs if learner == "GrownLSVI" else features
        algorithm = getattr(algorithms, learner)(env, features, 1500)
        policy = algorithm.learn()
        selected = algorithm.selected() or {0: map(features.name, range(128))}
    save_policy(policy, tmp_path)
    assert mean_return(env, load_policy(tmp_path), 2000) > 0.7  # The best is 7/8, and blind play 0.
    assert any(name.startswith("x3=1 & x7=1 & x20>") for name in selected[0])


def test_poem_grows_the_conjunctions_that_are_too_many_to_list():
    env = TreeLock(bits=80, depth=3, horizon=3, actions=3, live=2)
    poem = algorithms.POEM(env, Conjunctions(env.spec.observation), 3000)
    assert mean_return(env, poem.learn(), 1000) > 0.95 * env.optimal_return()
    assert "too many to list" in poem.choices()[0]


def test_a_full_featurizer_is_warned_about_and_per_action_rows_are_refused():
    env = GymEnvironment(Rule, horizon=1)
    learner = algorithms.LSVIUCB(env, GrownConjunctions(env.spec.observation, 2), 600)
    learner.learn()
    assert "Raise featurizer.width" in learner.warnings()[0]
    lock = SparseLock(dim=64)
    with pytest.raises(InputError, match="featurizer=identity"):
        algorithms.GrownLSVI(lock, PerAction(lock.spec.observation), 10)


def test_a_view_from_the_marker_is_the_same_wherever_that_is():
    images = torch.zeros(3, 4, 4, 2, dtype=torch.bool)
    for image, (row, column) in zip(images, [(1, 0), (2, 3), (3, 1)], strict=True):
        image[row, column, 0] = image[row - 1, column, 1] = image[0, 2, 1] = True
    view = centred(Identity(Box(0, 1, (4, 4, 2), bool)), images)
    always = view(images).all(0).nonzero()[:, 0].tolist()
    names = "x[0,2,1]", "channel1[-1,+0 from channel0]", "channel0[+0,+0 from channel0]"
    assert tuple(map(view.name, always)) == names


def test_auto_solves_a_minigrid_room_from_its_view_and_exports_the_policy(tmp_path):
    env = GymEnvironment("minigrid:MiniGrid-Empty-5x5-v0")
    learner = algorithms.auto(env, steps=3000)
    policy = learner.learn()
    assert isinstance(learner, algorithms.GrownLSVI) and mean_return(env, policy, 5) > 0.9
    inputs = algorithms.collect(env, policy, 1).observations, torch.zeros(1).long()
    inputs = inputs[0], inputs[1].expand(len(inputs[0]))
    program = torch.export.export(policy.export(), inputs)
    torch.onnx.export(program, (), tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    named = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=False)}
    assert session.run(None, named)[0] == pytest.approx(policy.action_values(*inputs), abs=1e-5)


def test_curiosity_ends_with_the_exploring_share():
    env = TreeLock(bits=4, depth=2, horizon=2)
    learner = algorithms.GrownLSVI(env, Identity(env.spec.observation), 100, explore=0.3)
    bonuses = [(learner.sampler.spent, x.scalars.get("lsvi/bonus", 0)) for x in learner.run()]
    assert any(bonus for spent, bonus in bonuses if spent < 0.3)
    assert not any(bonus for spent, bonus in bonuses if spent > 0.5)
