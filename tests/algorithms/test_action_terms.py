"""Box actions, and MultiDiscrete ones with too many combinations to list."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError, algorithms
from torchlmdp.envs import GymEnvironment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Identity, OneHot, Polynomial
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import NextActions
from torchlmdp.matrices.rows import Rows, pairs_of
from torchlmdp.serialization import describe, rebuild

SPACES = {
    "box": spaces.Box(np.float32([[-1, 0], [2, -4]]), np.float32([[1, 3], [4, 0]])),
    "ragged": spaces.MultiDiscrete([2, 5, 3, 4, 3, 3], start=[0, -2, 1, 0, 0, 7]),
}


class Dials(gymnasium.Env):
    """Each dial that is at the end which the coin names pays an equal share of 1."""

    observation_space = spaces.Discrete(2)

    def __init__(self, space):
        self.action_space = space
        box = isinstance(space, spaces.Box)
        self.ends = (space.low, space.high) if box else (space.start, space.start + space.nvec - 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin = int(self.np_random.integers(2))
        return self.coin, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.mean(action == self.ends[self.coin]))
        return self.reset()[0], reward, False, False, {}


@pytest.mark.parametrize(
    ("space", "algorithm", "features"),
    [
        ("ragged", algorithms.LSVIUCB, OneHot),
        ("box", algorithms.LSVIUCB, Polynomial),
        ("ragged", algorithms.LSVIUCBPlusPlus, OneHot),
        ("box", algorithms.SparseLSVI, Identity),
        ("ragged", algorithms.DiscountedLSVI, OneHot),
        ("box", algorithms.DiscountedLSVI, Polynomial),
        ("ragged", algorithms.SparseDiscountedLSVI, Identity),
        ("box", algorithms.GrownLSVI, Identity),
    ],
)
def test_every_lsvi_head_sets_each_entry(space, algorithm, features):
    env = GymEnvironment(Dials, {"space": SPACES[space]}, horizon=2)
    quick = {"discount": 0.5} if issubclass(algorithm, algorithms.DiscountedLSVI) else {}
    policy = algorithm(env, features(env.spec.observation), 600, **quick).learn()
    assert mean_return(env, policy, 50) == 2
    ends, coins = np.stack(Dials(SPACES[space]).ends), torch.arange(2)
    for each in policy, rebuild(describe(policy)):
        assert np.array_equal(each.act(np.arange(2), 0), ends)
    exported = torch.export.export(policy.export(), (coins, 0 * coins)).module()
    assert np.array_equal(exported(coins, 0 * coins), ends)


def test_the_number_of_combinations_has_no_limit():
    env = GymEnvironment(Dials, {"space": spaces.MultiDiscrete([3] * 45)}, horizon=1)
    assert mean_return(env, algorithms.auto(env, 1000).learn(), 20) == 1


def test_terms_are_fitted_jointly():
    """The second entry mostly copies the first, so fits of one entry at a time would be wrong."""
    generator = torch.Generator().manual_seed(0)
    terms = EnvSpec.of(spaces.Discrete(1), spaces.Box(0, 1, (2,)), levels=3).terms
    states = torch.randn(200, 1, 4, generator=generator, dtype=torch.float64)
    first, other = torch.randint(3, (2, 200), generator=generator)
    actions = torch.stack([first, 3 + torch.where(torch.arange(200) % 4 > 0, first, other)], 1)
    targets = states[:, 0, 0] * first
    pairs = pairs_of(torch.arange(200), actions, 6)
    rows = Rows.single(pairs, torch.full((200,), -1), targets)
    regressor = Ridge(states, rows, 6, 0.5, NextActions(terms=terms))
    design = (torch.zeros(200, 6).scatter(1, actions, 0.5)[..., None] * states).flatten(1)
    exact = torch.linalg.solve(
        design.T @ design + 0.25 * torch.eye(24), design.T @ (targets - targets.mean())
    )
    assert torch.allclose(regressor.fit(targets).weights.flatten(), exact, atol=0.03)


def test_levels_span_each_entry_and_nearest_finds_them():
    terms = EnvSpec.of(spaces.Discrete(1), spaces.Box(-2, 2, (1,))).terms
    assert terms.values.tolist() == [-2, -1, 0, 1, 2]
    assert terms.actions(terms.nearest(torch.tensor([[0.6], [-9.0]]))).tolist() == [[1], [-2]]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_unbounded_box_is_refused_with_the_remedy(dtype):
    with pytest.raises(InputError, match=r"unbounded.*finite bounds"):
        GymEnvironment(Dials, {"space": spaces.Box(-1, np.inf, (2,), dtype)}, horizon=2)


def test_a_learner_that_lists_actions_says_so():
    env = GymEnvironment(Dials, {"space": SPACES["box"]}, horizon=2)
    with pytest.raises(InputError, match="POEM needs few actions"):
        algorithms.POEM(env, OneHot(env.spec.observation), 1000)


class Paid(gymnasium.Env):
    """One step, which pays a function of the action."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, reward, entries):
        self.reward, self.action_space = reward, spaces.Box(0, 1, (entries,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.np_random.uniform(-1, 1, 2)), {}

    def step(self, action):
        return np.zeros(2, np.float32), float(self.reward(*action)), True, False, {}


def played(reward, entries, **options):
    env = GymEnvironment(Paid, {"reward": reward, "entries": entries}, horizon=1, **options)
    policy, seen = algorithms.auto(env, 1000).learn(), torch.linspace(-0.9, 0.9, 40).view(20, 2)
    return policy, seen, policy.act(seen, 0)


def test_a_best_action_between_the_levels_is_found_and_exported():
    policy, seen, actions = played(lambda a: -((a - 0.37) ** 2), 1)
    assert (actions - 0.37).abs().max() < 0.02
    exported = torch.export.export(policy.export(), (seen, torch.zeros(20))).module()
    assert torch.allclose(exported(seen, torch.zeros(20)), actions, atol=1e-5)


def test_each_of_several_entries_is_found_between_its_levels():
    actions = played(lambda *entries: -sum((a - 0.27) ** 2 for a in entries), 4)[2]
    assert (actions.mean(0) - 0.27).abs().max() < 0.04


def test_levels_that_are_asked_for_are_the_only_actions():
    assert played(lambda a: -((a - 0.3) ** 2), 1, levels=5)[2].unique().tolist() == [0.25]


def test_entries_that_matter_only_together_are_chosen_together():
    first, second = played(lambda a, b: (a + b - 1) ** 2, 2)[2].T
    assert ((first + second - 1).square() > 0.99).all()
