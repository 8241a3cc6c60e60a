"""Features that are trained on values, and encoders that are frozen."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from torchlmdp import load_policy, save_policy
from torchlmdp.algorithms import LSVIUCB, DiscountedLSVI, SparseDiscountedLSVI, auto
from torchlmdp.envs import GymEnvironment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.evaluation import mean_return
from torchlmdp.features import CNN, MLP, Identity, Learned, concat
from torchlmdp.heads.regression import NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.representation import learned
from torchlmdp.representation.models import gated_network
from torchlmdp.training import values
from torchlmdp.training.layers import ValueLayer, picked


class Steer(gymnasium.Env):
    """A point in the plane, which is paid for being near the origin."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.place, {}

    def step(self, action):
        self.place = self.place + np.float32(0.3) * action
        return self.place, -float(np.abs(self.place).sum()), False, False, {}


def own_module(space):
    torch.manual_seed(0)
    layers = nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh()
    return Learned(nn.Sequential(*layers), space)


@pytest.mark.parametrize("build", [MLP, own_module])
def test_a_network_learns_to_steer_and_its_policy_is_stored_and_exported(build, tmp_path):
    env = GymEnvironment(Steer, horizon=10)
    encoder = build(env.spec.observation)
    learner = DiscountedLSVI(env, encoder, steps=600)
    logged = {name for progress in learner.run() for name in progress.scalars}
    policy = learner.policy
    assert mean_return(env, policy, 50) > -4  # Standing still gives −10.
    assert "representation/value_loss" in logged
    save_policy(policy, tmp_path)
    seen = torch.rand(20, 2)
    assert torch.equal(load_policy(tmp_path, featurizer=encoder).act(seen, 0), policy.act(seen, 0))
    assert torch.equal(policy.export()(seen, torch.zeros(20)), policy.act(seen, 0))


class Lamp(gymnasium.Env):
    """The right action is the side that a noisy picture is lit on, or the other if `flip` is 1."""

    observation_space = spaces.Dict(
        flip=spaces.Discrete(2), image=spaces.Box(0, 255, (8, 8, 3), np.uint8)
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.flip = self.np_random.integers(2, size=2)
        image = self.np_random.integers(20, size=(8, 8, 3), dtype=np.uint8)
        image[:, 4 * self.side : 4 * self.side + 4] += 200
        return {"flip": self.flip, "image": image}, {}

    def step(self, action):
        reward = float(action == self.side ^ self.flip)
        return self.reset()[0], reward, True, False, {}


def test_a_convolutional_network_reads_the_other_entries_of_a_dict_too():
    env = GymEnvironment(Lamp, horizon=1)
    policy = DiscountedLSVI(env, CNN(env.spec.observation), steps=200).learn()
    assert mean_return(env, policy, 100) > 0.9  # The image alone gives 0.5.


@pytest.mark.parametrize("algorithm", [DiscountedLSVI, SparseDiscountedLSVI, LSVIUCB])
def test_a_frozen_encoder_runs_once_for_each_observation_and_is_not_copied(algorithm):
    env, seen = GymEnvironment(Steer, horizon=3), []
    module = nn.Sequential(nn.Linear(2, 4), nn.Tanh()).requires_grad_(False)
    encoder = Learned(module, env.spec.observation)
    module.register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0].tolist()))
    quick = {} if algorithm is LSVIUCB else {"discount": 0.5}
    policy = algorithm(env, encoder, 30, **quick).learn()
    assert 60 <= len(seen) == len({*map(tuple, seen)}) <= 120
    assert any(part is module for part in policy.modules())
    assert not any(part is module for part in policy.export().modules())


def test_a_frozen_encoder_beside_a_trained_one_is_remembered_and_stored(tmp_path):
    env, seen = GymEnvironment(Steer, horizon=3), []
    module = nn.Sequential(nn.Linear(2, 4), nn.Tanh()).requires_grad_(False)
    featurizer = concat(Learned(module, env.spec.observation), MLP(env.spec.observation))
    module.register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0].tolist()))
    policy = DiscountedLSVI(env, featurizer, 10).learn()
    assert 30 <= len(seen) == len({*map(tuple, seen)})
    save_policy(policy, tmp_path / "policy.pt")
    loaded, points = load_policy(tmp_path / "policy.pt", featurizer), torch.rand(5, 2)
    assert torch.allclose(loaded.action_values(points, 0), policy.action_values(points, 0))


@pytest.mark.parametrize(
    "actions", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,))]
)
def test_the_trained_layer_has_one_q_in_any_units(actions):
    spec, features = EnvSpec.of(spaces.Discrete(1), actions), torch.tensor([[-2.0, 1]])
    layer = ValueLayer(2, spec)
    for weights in layer.parameters():
        nn.init.normal_(weights, generator=torch.Generator().manual_seed(0))
    before = layer(features)
    best = spec.best_actions(before)
    best = best if spec.terms is None else spec.terms.shares(0.7 * best + 1.2).float()
    value = picked(before.T.float(), best).sum()
    target = layer.standardised(torch.tensor([value, 70, 100]), torch.tensor([5.0, 1, 2]))[:1]
    assert torch.allclose(layer(features), before, atol=1e-4)
    assert layer.loss(features, best, picked(layer.codes, best), target, torch.ones(1)) < 1e-10


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize(
    ("before", "after"), [((2, 0), (3, 0)), ((1, 1), (3, 0)), ((2, 0), (2, 1))]
)
def test_a_network_on_more_inputs_goes_on_from_the_one_before(before, after, twins):
    spec, generator = EnvSpec.of(spaces.Discrete(1), spaces.Discrete(2)), torch.Generator()
    former, later = (
        learned.LearnedFeatures(
            spec, {}, gated_network(*sizes, False, seed, twins), generator
        ).trainer
        for seed, sizes in enumerate([before, after])
    )
    seen = torch.randn(50, 3, generator=generator) * 7 + 3
    former.network.standardise(seen[:, [1, 0]])
    former.network.encoder.standardise(seen[:, [1, 0]], 0)
    for weights in former.layer.parameters():
        nn.init.normal_(weights, generator=generator)
    former.steps += 1
    later.inherit(former, [1, 0, None])
    expected = former.layer(former.network(seen[:, [1, 0]]))
    assert torch.allclose(later.layer(later.network(seen)), expected, atol=1e-4)


class AmongNoise(Steer):
    observation_space = spaces.Box(-9, 9, (20,))

    def _padded(self, place, *rest):
        return np.float32([*place, *self.np_random.normal(size=18)]), *rest

    def reset(self, **options):
        return self._padded(*super().reset(**options))

    def step(self, action):
        return self._padded(*super().step(action))


def test_no_value_of_a_closed_input_changes_the_policy():
    env = GymEnvironment(AmongNoise, horizon=10)
    learner = SparseDiscountedLSVI(env, Identity(env.spec.observation), steps=600)
    policy, seen = learner.learn(), torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    closed = torch.tensor([f"x{column}" not in learner.selected()[0] for column in range(20)])
    assert closed.sum() > 10
    broken = seen.masked_fill(closed, 100.0)
    assert torch.equal(policy.action_values(broken, 0), policy.action_values(seen, 0))


def test_a_float64_module_trains_beside_other_features():
    env = GymEnvironment(Steer, horizon=10)
    wide = Learned(nn.Linear(2, 4).double(), env.spec.observation)
    policy = DiscountedLSVI(env, concat(Identity(wide.space), wide), steps=20).learn()
    assert policy.action_values(torch.zeros(1, 2), 0).isfinite().all()


def test_an_image_alone_in_a_dict_has_the_features_of_that_image():
    image, pixels = spaces.Box(0, 255, (28, 28, 3), np.uint8), torch.randint(255, (2, 28, 28, 3))
    assert torch.equal(CNN(spaces.Dict(pixels=image))(pixels.flatten(1)), CNN(image)(pixels))


def test_exploring_episodes_that_never_end_are_cut_beyond_the_values_reach(monkeypatch):
    monkeypatch.setattr(values, "_MOST_UPDATES", 0.02)
    env = GymEnvironment("Pendulum-v1")
    learner = DiscountedLSVI(env, MLP(env.spec.observation), steps=2000, discount=1 - 1 / 80.5)
    for _ in learner.run():
        pass
    lengths = [int(chunk.steps.max()) + 1 for chunk in learner.learner.dataset.chunks]
    assert lengths[:3] == [200, 120, 120] and 200 in lengths[3:]  # Greedy episodes are whole.
    assert learner.sampler.steps == 2000


def test_exploration_reaches_what_is_new_while_every_reward_is_the_same():
    env = GymEnvironment("MountainCar-v0")
    learner = auto(env, steps=5000)
    dataset = learner.learner.dataset
    for _ in learner.run():
        if dataset.column("terminated").any() or dataset.episodes > 12:
            break
    assert dataset.column("terminated").any()  # Uniform play takes thousands of episodes.


def test_a_target_takes_the_lower_twins_value_of_the_action_that_they_prefer_together():
    layer = ValueLayer(3, EnvSpec.of(spaces.Discrete(1), spaces.Discrete(2)), twin=1)
    layer.own.data = torch.tensor([[3.0, 1, 10], [0, 2, 10]])
    features, first = torch.ones(1, 3), torch.tensor([[1.0, 0]])
    assert layer(features).tolist() == [[14, 12]]  # The twins say 16 and 12, and 10 and 14.
    assert layer.lower(features, first).tolist() == [12]


def test_a_step_counts_less_only_after_a_cost_that_recent_play_no_longer_meets():
    rewards, successors = torch.tensor([-100.0, -1, -20, 0, -10, -5]), torch.arange(1, 7)
    successors[-1] = -1
    weights = learned._precisions(rewards, successors)
    assert (weights / weights[0]).tolist() == pytest.approx([1, 1 / 100, 1, 1 / 4, 1, 1])
    assert torch.allclose(learned._precisions(7 * rewards + 3, successors), weights)
    assert learned._precisions(rewards, torch.full((6,), -1)).tolist() == pytest.approx([1] * 6)


def test_later_dither_counts_in_a_steps_return_by_its_mean_cost_alone():
    """An action u costs 1.5u² and moves nothing."""
    spec = EnvSpec.of(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
    network, terms = gated_network(1, 0, False, 0), spec.terms
    trainer = learned.LearnedFeatures(spec, {}, network, torch.Generator()).trainer
    trainer.layer.shared.data[1:, -1] = torch.tensor([-1, -0.5])  # Of (3u² − 1)/2, and of 1.
    actions, steps = torch.tensor([[0.1], [-1.0], [0.6]]), torch.arange(3)
    rewards = -1.5 * actions[:, 0].double().square()
    rows = Rows.single(steps[:, None] * spec.num_actions, steps + 1, rewards)
    successors = torch.tensor([1, 2, -1])
    replay = values.Replay(rows, torch.zeros(4, 1), rewards, NextActions(terms=terms), successors)
    trainer.steps += 1
    dither = trainer._dither(replay, terms.shares(terms.positions(actions)))
    usual = 0.9 * 0.7 * rewards.mean() * torch.tensor([1 + 0.9 * 0.7, 1, 0])  # For each later step.
    returns = trainer._returns(replay, dither, 0.9, 0.0, 0.7)
    assert torch.allclose(returns, rewards + usual, atol=1e-4)


def test_entries_that_are_far_off_together_are_no_dither():
    spec = EnvSpec.of(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (3,)))
    network, terms = gated_network(1, 0, False, 0), spec.terms
    trainer, steps = learned.LearnedFeatures(spec, {}, network, torch.Generator()).trainer, 2
    played = terms.positions(torch.tensor([[0.1, 0.9, 0], [0.1, 0.9, -0.8]]))
    dataset_rows = torch.arange(steps)[:, None] * spec.num_actions + played.round().long()
    rows = Rows.single(dataset_rows, torch.arange(steps) + 1, torch.zeros(steps).double())
    rows = rows._replace(offsets=played - played.round())
    replay = values.Replay(rows, torch.zeros(3, 1), None, NextActions(terms=terms), None)
    trainer.steps, trainer.intended = trainer.steps + 1, terms.positions(torch.zeros(2, 3))
    without = terms.shares(played) - trainer._dither(replay, terms.shares(played))
    expected = terms.positions(torch.tensor([[0, 0, 0], [0, 0.9, -0.8]]))
    torch.testing.assert_close(without, terms.shares(expected), atol=1e-6, rtol=0)
