import copy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from torchlmdp import InputError
from torchlmdp.features import Crossed, Encoder, Fourier, Identity
from torchlmdp.integrations import EllipticalBonusWrapper, VectorEllipticalBonus

RAW = {"weight": 1, "normalize": False}


def run(env, steps, first_action=0):
    """Each environment's bonuses, from the steps that were transitions."""
    env.reset(seed=0)
    paid, rng = [[] for _ in range(env.num_envs)], np.random.default_rng(0)
    for _ in range(steps):
        actions = rng.integers(2, size=env.num_envs) + first_action
        _, rewards, terminated, truncated, infos = env.step(actions)
        true, bonus = infos["extrinsic_reward"], infos["intrinsic_reward"]
        np.testing.assert_allclose(rewards, true + bonus)
        assert set(true) <= {0, -2} and not bonus[true == 0].any()
        for index in np.flatnonzero(true):
            paid[index].append(bonus[index])
        ended = terminated | truncated
        if env.unwrapped.autoreset_mode == AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})
    return paid


def pair(walk, mode, **settings):
    return SyncVectorEnv([lambda n=n: walk(n, **settings) for n in (2, 3)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodic_bonus_is_that_of_the_true_successors(walk, mode):
    base = pair(walk, mode)
    paid = run(VectorEllipticalBonus(base, Identity(walk.observation_space), **RAW), 11)
    for env, own in zip(base.envs, paid, strict=True):
        np.testing.assert_allclose(own, env.episodic_bonuses(), rtol=1e-6)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_global_bonus_counts_every_transition_and_nothing_across_a_reset(walk, mode):
    base = pair(walk, mode)
    env = VectorEllipticalBonus(base, Identity(walk.observation_space), episodic=False, **RAW)
    run(env, 3)
    rows = np.array([transition[3] for each in base.envs for transition in each.log], float)
    assert len(rows) == env.bonus.totals[0] == (5 if mode == AutoresetMode.NEXT_STEP else 6)
    np.testing.assert_allclose(env.bonus.head.gram[0], rows.T @ rows, rtol=1e-6)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_featurizer_scores_the_state_and_action_that_were_left(walk, mode):
    base = pair(walk, mode, first_action=-1)
    crossed = Crossed(Identity(walk.observation_space), 2)
    paid = run(VectorEllipticalBonus(base, crossed, **RAW), 11, first_action=-1)
    for env, own in zip(base.envs, paid, strict=True):
        expected = env.episodic_bonuses(lambda _, x, a, __: np.kron(np.eye(2)[a + 1], x))
        np.testing.assert_allclose(own, expected, rtol=1e-6)


def test_each_environment_is_read_at_its_own_step(walk):
    class Timed(Encoder):
        def forward(self, observations, step=0):
            return observations * (1 + step)

    base = pair(walk, AutoresetMode.SAME_STEP)
    paid = run(VectorEllipticalBonus(base, Timed(3), **RAW), 7)
    for env, own in zip(base.envs, paid, strict=True):
        last = env.length - 1
        expected = env.episodic_bonuses(lambda t, _, __, y, last=last: y * (1 + min(t + 1, last)))
        np.testing.assert_allclose(own, expected, rtol=1e-6)


@pytest.mark.parametrize("autoreset", [False, True])
def test_single_wrapper_scales_to_half_of_the_mean_reward(walk, autoreset):
    base = walk(3)
    inner = gymnasium.wrappers.Autoreset(base) if autoreset else base
    env, paid = EllipticalBonusWrapper(inner, Identity(walk.observation_space)), []
    env.reset(seed=0)
    for _ in range(9):
        _, reward, _, truncated, info = env.step(0)
        assert reward == info["extrinsic_reward"] + info["intrinsic_reward"]
        paid += [info["intrinsic_reward"]] if info["extrinsic_reward"] else []
        if truncated and not autoreset:
            env.reset()
    raw = base.episodic_bonuses()
    np.testing.assert_allclose(paid, raw / (raw.cumsum() / np.arange(1, len(raw) + 1)), rtol=1e-6)


def test_a_native_vector_env_that_ignores_the_mask_restarts_every_episode():
    env = VectorEllipticalBonus(gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point"))
    env.reset(seed=0)
    env.step(np.zeros(2, int))
    env.reset(options={"reset_mask": np.array([True, False])})
    assert env.bonus.steps.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["Blackjack-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_defaults_work_on_tuple_and_discrete_observations_and_continuous_actions(name):
    mode = {"autoreset_mode": AutoresetMode.SAME_STEP}
    env = VectorEllipticalBonus(gymnasium.make_vec(name, 2, "sync", mode))
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(20):
        assert (env.step(env.action_space.sample())[4]["intrinsic_reward"] > 0).all()


def test_unbounded_observations_get_their_scale_from_the_first_steps():
    env = VectorEllipticalBonus(gymnasium.make_vec("CartPole-v1", 2))
    env.reset(seed=0)
    for step in range(256):
        assert not env.bonus.featurizer.calibrated
        env.step(np.full(2, step // 3 % 2))
    assert env.bonus.featurizer.calibrated and not len(env.bonus.sample)


def test_a_frozen_global_bonus_counts_nothing(walk):
    env = VectorEllipticalBonus(pair(walk, AutoresetMode.SAME_STEP), episodic=False)
    run(env, 4)
    env.bonus.frozen = True
    before = copy.deepcopy(env.bonus)
    run(env, 4)
    assert torch.equal(env.bonus.head.gram, before.head.gram)
    assert torch.equal(env.bonus.totals, before.totals)


def test_bad_input_is_named(walk):
    space = walk.observation_space
    with pytest.raises(InputError, match="featurizer reads observations of shape"):
        EllipticalBonusWrapper(gymnasium.make("CartPole-v1"), Fourier(space))
    with pytest.raises(InputError, match="needs Discrete actions"):
        EllipticalBonusWrapper(gymnasium.make("Pendulum-v1"), Crossed(Identity(space), 2))
    with pytest.raises(InputError, match="featurizer is a Linear"):
        EllipticalBonusWrapper(walk(2), torch.nn.Linear(3, 3))
    with pytest.raises(InputError, match="weight must be"):
        EllipticalBonusWrapper(walk(2), weight=-1)
    with pytest.raises(InputError, match="env must be a Gymnasium VectorEnv"):
        VectorEllipticalBonus(walk(2))
    broken = gymnasium.wrappers.TransformObservation(walk(2), lambda x: x * np.nan, space)
    env = EllipticalBonusWrapper(broken)
    env.reset(seed=0)
    with pytest.raises(InputError, match="NaN"):
        env.step(0)


def test_optional_libraries_load_on_use_and_a_missing_one_names_its_extra():
    script = """
import sys, torchlmdp
assert not {"stable_baselines3", "torchrl", "tensordict"} & set(sys.modules)
sys.modules["stable_baselines3"] = sys.modules["torchrl"] = None
for name in "sb3", "torchrl":
    try:
        getattr(torchlmdp.integrations, name)
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ".[sb3]" in output.stdout and ".[torchrl]" in output.stdout, output


@pytest.mark.parametrize("episodic", [True, False])
def test_state_survives_inference_mode(walk, episodic):
    def bonuses(inference):
        with torch.inference_mode(inference):
            env = EllipticalBonusWrapper(walk(1000), episodic=episodic)
            env.reset(seed=0)
        paid = []
        for step in range(300):  # Past the calibration.
            with torch.inference_mode(inference and step % 2 == 1):
                paid.append(env.step(0)[4]["intrinsic_reward"])
        assert not any(buffer.is_inference() for buffer in env.bonus.buffers())
        return paid

    assert bonuses(True) == bonuses(False)
