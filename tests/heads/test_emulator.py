import gymnasium
import pytest
import torch

from torchlmdp import InputError
from torchlmdp.algorithms import collect
from torchlmdp.envs import FiniteLinearMDP, SignedLock, SparseLock
from torchlmdp.features import RadialBasis
from torchlmdp.heads import Emulator
from torchlmdp.policies import UniformPolicy

STEP = 1


def uniform_transitions(env, episodes):
    data = collect(env, UniformPolicy(env.spec), episodes)
    rows = data.steps == STEP
    taken = data.observations[rows, data.actions[rows]].float()
    return taken, data.next_observations[rows].float().mean(1)


@pytest.mark.parametrize("options", [{}, {"radius": 5.0}, {"backend": "cvxpy"}])
@pytest.mark.parametrize("seed", range(3))
def test_the_three_properties_hold_for_policies_it_never_saw(seed, options):
    mdp = FiniteLinearMDP.random(states=12, actions=3, horizon=3, dim=5, seed=seed)
    emulator = Emulator(5, **options)
    quality = emulator.fit(*uniform_transitions(mdp, 8000))
    assert quality.converged and quality.mass <= 2 * mdp.vectors[STEP].abs().sum()

    generator = torch.Generator().manual_seed(seed)
    for _ in range(20):
        policy = torch.nn.functional.one_hot(torch.randint(3, (3, 12), generator=generator), 3)
        visits = mdp.model.occupancy(policy.double())
        expected = torch.einsum("sa,sad->d", visits[STEP], mdp.features[STEP])
        truth = visits[STEP + 1].sum(-1) @ mdp.features[STEP + 1].mean(1)
        assert emulator(expected).min() > -0.005
        assert (emulator.predict(expected) - truth).abs().max() < 0.025


def test_anchors_are_the_latent_states_among_many_features():
    env = SparseLock(dim=512, horizon=3, seed=1)
    emulator = Emulator(512)
    emulator.fit(*uniform_transitions(env, 4000))
    assert len(emulator.anchors) == 4
    assert torch.isin(emulator.columns, env.true_support()[STEP]).float().mean() > 0.8


def test_the_report_describes_the_fitted_vectors():
    features, arrivals = uniform_transitions(SignedLock(dim=64, horizon=3), 3000)
    emulator = Emulator(64)
    quality = emulator.fit(features, arrivals)
    scale = emulator.embed(features).abs().amax(0)
    assert quality.mass == pytest.approx(float((emulator.vectors * scale).abs().sum()), rel=1e-4)
    linear = emulator.embed(features) @ emulator.vectors.T
    assert quality.worst_negative == pytest.approx(max(0, -float(linear.min())), abs=1e-5)
    assert quality.worst_total == pytest.approx(float(linear.sum(1).max()))
    assert quality.worst_negative < 0.02 and 0 < quality.worst_error < 0.1


def test_continuous_states_get_probabilities_though_they_are_not_linear():
    states = torch.rand(1000, 1, generator=torch.Generator().manual_seed(0))
    actions, encoder = torch.arange(1000) % 2, RadialBasis(gymnasium.spaces.Box(0, 1, (1,)), 8)
    features, after = encoder(states), encoder((states + 0.2 * actions[:, None] - 0.1).clamp(0, 1))
    emulator = Emulator(8, blocks=2)
    assert emulator.fit(features[:500], after[:500], actions[:500]).worst_total > 1.1
    held_out = emulator(features[500:], actions[500:])
    far_off = emulator(9 * features - 3, actions)
    for probabilities in held_out, far_off:
        assert probabilities.min() >= 0 and probabilities.sum(1).max() <= 1 + 1e-6
    assert held_out.sum(1).min() > 0.95
    errors = emulator.predict(features[500:], actions[500:]) - after[500:]
    assert errors.square().mean() < 0.1 * after.var(0).mean()


def test_ended_transitions_arrive_nowhere():
    generator = torch.Generator().manual_seed(0)
    features = (torch.rand(600, 20, generator=generator) < 0.5).float()
    emulator = Emulator(20, 3)
    emulator.fit(features, torch.randn(600, 3, generator=generator), ended=features[:, 7] == 1)
    torch.testing.assert_close(emulator(features).sum(1), 1 - features[:, 7], atol=0.02, rtol=0)


def test_wrong_shapes_and_nans_are_named():
    with pytest.raises(InputError, match="shapes"):
        Emulator(4).fit(torch.zeros(9, 5), torch.zeros(9, 4))
    with pytest.raises(InputError, match="NaN"):
        Emulator(4).fit(torch.full((9, 4), torch.nan), torch.zeros(9, 4))


def test_indicators_given_by_index_are_emulated_by_their_frequencies():
    # State 0 under action 1 goes to state 2 three times, to state 1 once, and ends once.
    states, actions = torch.tensor([0, 0, 0, 1]), torch.tensor([1, 1, 1, 0])
    next_states, counts = torch.tensor([2, 1, -1, 0]), torch.tensor([3.0, 1, 1, 2]).double()
    emulator = Emulator(3, blocks=2)
    quality = emulator.fit_indicators(states, next_states, actions, counts, torch.tensor([2, 0]))
    predicted = emulator.predict(torch.eye(3)[[0, 1, 0]], torch.tensor([1, 0, 0]))
    torch.testing.assert_close(predicted, torch.tensor([[0, 0, 0.6], [1, 0, 0], [0, 0, 0]]))
    assert quality.mass == pytest.approx(1.6) and quality.worst_total == pytest.approx(1)
    # State 1 is no anchor, so five of the seven transitions are off by its frequency of 0.2.
    assert quality.worst_error == pytest.approx(0.2 * (5 / 7) ** 0.5)
    every = emulator.fit_indicators(states, next_states, actions, counts, torch.arange(3))
    assert every.worst_error == 0
