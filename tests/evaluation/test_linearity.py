import pytest
import torch

from torchlmdp.algorithms import collect
from torchlmdp.envs import (
    DiabolicalLock,
    FiniteLinearMDP,
    GymEnvironment,
    SignedLock,
    SparseLock,
    TreeLock,
)
from torchlmdp.errors import InputError
from torchlmdp.evaluation import check_linearity
from torchlmdp.evaluation.noise_floor import noise_floor
from torchlmdp.features import Conjunctions, Featurizer, Fourier, Identity, OneHot, PerAction
from torchlmdp.policies.base import Policy, UniformPolicy


class Columns(Featurizer):
    """The columns `places[step]` of an [A, d] observation."""

    def __init__(self, env, places):
        super().__init__(env.spec.num_actions, places.shape[1])
        self.places = places

    def forward(self, observations, step=0):
        return observations[..., self.places[step]].float()


class Optimal(Policy):
    def __init__(self, env):
        super().__init__(env.spec)
        self.values = env.optimal_action_values

    def forward(self, observations, step, generator, state, legal=None):
        return self.values().argmax(1)


def without_a_live_pair(env):
    """The true support without, at each step, the indicator of one surviving action in state 0."""
    places = env.true_support()
    survivors = (env.model.transitions[:, 0, :, -1] == 0).float().argmax(1)
    removed = places.gather(1, survivors[:, None])
    return places[places != removed].view(len(places), -1)


def stored(env, episodes):
    return collect(env, UniformPolicy(env.spec), episodes)


@pytest.mark.parametrize("lock", [SparseLock, SignedLock])
def test_the_true_features_are_accepted(lock):
    env = lock(dim=32, horizon=3)
    report = check_linearity(env, Columns(env, env.true_support()))
    assert report.verdict == report.steps[0].verdict == report.steps[1].verdict == "linear"
    assert "Verdict: linear" in str(report)


def test_one_missing_indicator_is_noticed_unless_an_intercept_stands_in():
    env = SparseLock(dim=32, horizon=3)
    features = Columns(env, without_a_live_pair(env))
    report = check_linearity(env, features)
    assert report.verdict == report.steps[0].next_state.verdict == "not linear"
    assert check_linearity(env, features, intercept=True).verdict == "linear"


def test_thousands_of_candidates_are_accepted_only_with_the_true_ones_among_them():
    env = SparseLock(dim=2048, horizon=2)
    assert check_linearity(env, PerAction(env.spec.observation), steps=[0]).verdict == "linear"
    # The noisy copies remain. They can nearly stand in for one indicator, but not for all.
    others = torch.ones(2048, dtype=torch.bool).index_fill(0, env.true_support()[0], False)
    assert check_linearity(env, Columns(env, others.nonzero().T), steps=[0]).verdict == "not linear"


def test_a_tree_needs_conjunctions_and_a_roll_in_reaches_its_late_steps():
    env = TreeLock(bits=10)
    deep, shallow = (Conjunctions(env.spec.observation, depth) for depth in (3, 1))
    assert check_linearity(env, deep, Optimal(env), steps=[10, 11]).verdict == "linear"
    assert check_linearity(env, shallow, Optimal(env), steps=[10]).verdict == "not linear"
    assert check_linearity(env, shallow, steps=[10], episodes=200).verdict == "undecided"


def test_stored_experience_takes_its_floor_from_repeated_observations():
    env = FiniteLinearMDP.random(states=6, actions=3, horizon=2, dim=3)
    dataset = stored(env, 3000)
    report = check_linearity(dataset, PerAction(env.spec.observation))
    backup = report.steps[0].next_state
    assert report.verdict == "linear"
    assert backup.error == pytest.approx(backup.floor, abs=0.02)
    fewer = Columns(env, torch.tensor([[0, 1], [0, 1]]))
    assert check_linearity(dataset, fewer).verdict == "not linear"


def test_without_a_floor_noise_is_never_blamed_on_the_features():
    env = DiabolicalLock(horizon=2)
    report = check_linearity(stored(env, 900), Identity(env.spec.observation))
    assert report.verdict == "undecided"
    assert report.steps[0].next_state.floor is None
    assert "?" in str(report)


def test_gymnasium_environments_are_judged_without_ground_truth():
    lake = GymEnvironment("FrozenLake-v1", {"is_slippery": False}, horizon=3)
    assert check_linearity(lake, OneHot(lake.spec.observation), episodes=600).verdict == "linear"
    pole = GymEnvironment("CartPole-v1", horizon=2)
    raw = check_linearity(pole, Identity(pole.spec.observation), episodes=900, intercept=True)
    assert raw.verdict == "not linear"
    fourier = Fourier(pole.spec.observation)
    assert check_linearity(pole, fourier, episodes=900).verdict == "linear"
    assert not fourier.calibrated


def test_the_floor_is_the_variance_of_the_noise():
    generator = torch.Generator().manual_seed(0)
    points, actions = torch.rand(6000, 1, generator=generator), torch.arange(6000) % 2
    noise = 0.5 * torch.randn(6000, 1, generator=generator)
    for seen, exact in ((points * 1000).round() / 1000, True), (points, False):
        floors, known = noise_floor(5 * seen + actions[:, None] + noise, seen, actions, None)
        assert known == exact
        assert floors.nanmean() == pytest.approx(0.25, rel=0.07)


def test_bad_input_is_refused_by_name():
    env = SparseLock(dim=32, horizon=3)
    features = PerAction(env.spec.observation)
    for name, call in [
        ("source", lambda: check_linearity("CartPole-v1", features)),
        ("featurizer", lambda: check_linearity(SparseLock(dim=40), features)),
        ("steps", lambda: check_linearity(env, features, steps=[3])),
        ("steps", lambda: check_linearity(stored(env, 5), features)),
        ("episodes", lambda: check_linearity(env, features, episodes=5)),
        ("policy", lambda: check_linearity(stored(env, 5), features, UniformPolicy(env.spec))),
    ]:
        with pytest.raises(InputError, match=f"^{name}"):
            call()
