import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

import torchlmdp
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, collect
from torchlmdp.envs import GymEnvironment, ObservationSpec
from torchlmdp.features import Encoder, Fourier, Gate, GroupLasso, Identity
from torchlmdp.policies.base import UniformPolicy

sb3 = torchlmdp.integrations.sb3
IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
SPACES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Discrete(5),
    spaces.MultiDiscrete([3, 4]),
    spaces.MultiBinary(4),
    IMAGE,
    spaces.Box(0, 255, (3, 6, 5), np.uint8),
    spaces.Dict({"view": IMAGE, "room": spaces.Discrete(3), "place": spaces.Box(0, 1, (2,))}),
]
BRIEF = {PPO: {"n_steps": 32, "batch_size": 16}, DQN: {"learning_starts": 8, "buffer_size": 500}}


class Sampled(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


class Layer(Encoder):
    def __init__(self):
        super().__init__(3)
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, observations, step=0):
        return self.layer(observations)


def agent(kind, env, encoder=None, **settings):
    extractor = {
        "features_extractor_class": sb3.EncoderExtractor,
        "features_extractor_kwargs": {"encoder": encoder},
    }
    several = isinstance(getattr(env, "observation_space", None), spaces.Dict)
    policy = "MultiInputPolicy" if several else "MlpPolicy"
    arguments = {"net_arch": [8]} | (extractor if encoder else {})
    return kind(policy, env, seed=0, policy_kwargs=arguments, **BRIEF[kind] | settings)


def test_bonus_is_that_of_the_terminal_observation(walk):
    base = DummyVecEnv([lambda n=n: walk(n) for n in (2, 3)])
    env = sb3.VecEllipticalBonus(base, Identity(walk.observation_space), weight=1, normalize=False)
    env.seed(0)
    env.reset()
    outcomes = [env.step(np.zeros(2, int)) for _ in range(7)]
    for index, own in enumerate(base.envs):
        expected = own.episodic_bonuses()
        np.testing.assert_allclose([o[1][index] for o in outcomes], expected - 2, atol=1e-5)
        assert [o[3][index]["extrinsic_reward"] for o in outcomes] == [-2] * 7


@pytest.mark.parametrize("episodic", [True, False])
@pytest.mark.parametrize("build", [lambda space: None, lambda s: Fourier(s, 9), lambda _: Layer()])
def test_a_restored_wrapper_goes_on_as_the_saved_one(tmp_path, episodic, build):
    base = make_vec_env("CartPole-v1", 2, seed=0)
    env = sb3.VecEllipticalBonus(base, build(base.observation_space), episodic=episodic, seed=3)
    env.reset()
    for _ in range(5):
        env.step(np.ones(2, int))
    env.bonus.frozen = episodic
    env.save(tmp_path / "bonus.pt")
    twin = DummyVecEnv([lambda own=own: copy.deepcopy(own) for own in base.envs])
    restored = sb3.VecEllipticalBonus.load(tmp_path / "bonus.pt", twin, Layer())
    for _ in range(12):
        np.testing.assert_array_equal(
            env.step(np.ones(2, int))[1], restored.step(np.ones(2, int))[1]
        )

    wider = sb3.VecEllipticalBonus.load(
        tmp_path / "bonus.pt", make_vec_env("CartPole-v1", 3), Layer()
    )
    assert wider.bonus.totals[0] == 10


def test_loading_onto_other_observations_is_refused(tmp_path):
    sb3.VecEllipticalBonus(make_vec_env("CartPole-v1")).save(tmp_path / "bonus.pt")
    with pytest.raises(InputError, match="other observations"):
        sb3.VecEllipticalBonus.load(tmp_path / "bonus.pt", make_vec_env("MountainCar-v0"))


@pytest.mark.parametrize("space", SPACES, ids=lambda space: f"{type(space).__name__}{space.shape}")
def test_extractor_gives_the_encoder_the_environments_own_observation(space):
    encoder, seen = Identity(space), Sampled(space).reset()[0]
    venv = sb3.VecEllipticalBonus(make_vec_env(lambda: Sampled(space), 2))
    policy = agent(PPO, venv, encoder, n_steps=8, n_epochs=1).learn(16).policy
    extracted = policy.extract_features(policy.obs_to_tensor(seen)[0])
    assert torch.equal(extracted, encoder(ObservationSpec.of(space).stack([seen])))


def test_ppo_keeps_the_encoders_weights_and_dqn_copies_them(tmp_path):
    encoder = Layer()
    ppo = agent(PPO, "CartPole-v1", encoder)
    assert torch.equal(ppo.policy.features_extractor.encoder.layer.weight, encoder.layer.weight)

    dqn = agent(DQN, "CartPole-v1", encoder).learn(32)
    dqn.save(tmp_path / "dqn")
    loaded = DQN.load(tmp_path / "dqn")
    online, target = (
        net.features_extractor.encoder.layer.weight for net in (loaded.q_net, loaded.q_net_target)
    )
    assert torch.equal(target, encoder.layer.weight) and not torch.equal(online, target)


@pytest.mark.parametrize("kind", [PPO, DQN])
@pytest.mark.parametrize("gated", [False, True])
def test_penalty_closes_the_inputs_that_carry_nothing(kind, gated):
    space = spaces.Box(-np.inf, np.inf, (6,))
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: np.pad(10 * x, (0, 2)), space
    )
    model = agent(kind, env, Gate(Identity(space)) if gated else None)
    callback = sb3.GroupPenaltyCallback(GroupLasso(1e-3))
    model.learn(96, callback)
    assert callback.surviving().tolist() == [0, 1, 2, 3]
    assert not model.policy.optimizer._optimizer_step_post_hooks


def test_penalty_needs_no_strength():
    space = spaces.Box(-np.inf, np.inf, (12,))
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: np.pad(x, (0, 8)), space
    )
    callback = sb3.GroupPenaltyCallback(GroupLasso(), window=16)
    agent(PPO, env, Gate(Identity(space)), n_epochs=20).learn(96, callback)
    assert callback.surviving().max() < 4


@pytest.mark.parametrize("space", SPACES, ids=lambda space: f"{type(space).__name__}{space.shape}")
def test_replay_buffer_holds_what_the_agent_would_have_stored(space):
    source = GymEnvironment(lambda: Sampled(space), horizon=3)
    data = collect(source, UniformPolicy(source.spec), 3)
    model = agent(DQN, make_vec_env(lambda: Sampled(space), 2), Identity(space))
    sb3.fill_replay_buffer(model, data)
    assert model.replay_buffer.size() == 5

    batch = model.replay_buffer.sample(50)
    extract = model.q_net.extract_features
    stored = extract(batch.next_observations, model.q_net.features_extractor)
    given = Identity(space)(data.next_observations)
    assert (stored[:, None] == given).all(-1).any(1).all()
    assert not batch.dones.any()  # Every episode was cut, so each is still backed up.
    model.learn(16)


def test_replay_buffer_keeps_terminations_and_refuses_what_does_not_fit():
    source = GymEnvironment("CartPole-v1")
    data = collect(source, UniformPolicy(source.spec), 4)
    model = agent(DQN, "CartPole-v1")
    sb3.fill_replay_buffer(model, data)
    np.testing.assert_array_equal(model.replay_buffer.dones[: len(data), 0], data.terminated)
    np.testing.assert_array_equal(model.replay_buffer.actions[: len(data), 0, 0], data.actions)
    with pytest.raises(InputError, match="Raise buffer_size"):
        sb3.fill_replay_buffer(agent(DQN, "CartPole-v1", buffer_size=10), data)
    with pytest.raises(InputError, match="observations of shape"):
        sb3.fill_replay_buffer(agent(DQN, "MountainCar-v0"), data)
    with pytest.raises(InputError, match="replay buffer"):
        sb3.fill_replay_buffer(agent(PPO, "CartPole-v1"), data)


def test_replay_buffer_holds_real_valued_actions_unrounded_in_the_models_scale():
    model, seen = SAC("MlpPolicy", "Pendulum-v1", buffer_size=9), np.zeros((3, 3), np.float32)
    torques, zeros = np.float32([[-2], [0.3], [1.1]]), np.zeros(3)
    data = LoggedData(seen, torques, zeros, seen, zeros, action_space=model.action_space)
    sb3.fill_replay_buffer(model, data)
    np.testing.assert_allclose(model.replay_buffer.actions[:3, 0], torques / 2, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_an_image_in_a_dict_is_read_wherever_its_channels_are(shape):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), speed=spaces.Box(0, 1, (2,)))
    encoder, observation = Identity(space), space.sample()
    network = {
        "features_extractor_class": sb3.EncoderExtractor,
        "features_extractor_kwargs": {"encoder": encoder},
    }
    policy = PPO("MultiInputPolicy", Sampled(space), policy_kwargs=network).policy
    features = policy.extract_features(policy.obs_to_tensor(observation)[0])
    torch.testing.assert_close(features, encoder(encoder.space.stack([observation])))
