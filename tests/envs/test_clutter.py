import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from torchlmdp import InputError
from torchlmdp.envs import Clutter, GymEnvironment


def played(env, seed, actions):
    return np.stack([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)])


def car(**settings):
    return Clutter(gymnasium.make("MountainCar-v0"), **settings)


def test_the_task_is_unchanged_and_actions_move_nothing_else():
    env = car(inputs=101)
    left, right = played(env, 3, [0] * 20), played(car(inputs=101), 3, [2] * 20)
    assert left.shape == (21, 103)
    plain = played(gymnasium.make("MountainCar-v0"), 3, [0] * 20)
    assert (left[:, env.task_inputs] == plain).all()
    assert set(np.flatnonzero((left != right).any(0))) == set(env.task_inputs)
    assert (played(env, 4, [0] * 20) != left).any(0).mean() > 0.8


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("noise", -0.1, 0.1),
        ("white_bits", -0.1, 0.1),
        ("drift", 0.9, 0.995),
        ("slow_bits", 0.85, 0.97),
        ("waves", 0.95, 1),
    ],
)
def test_each_kind_has_its_memory(kind, low, high):
    env = car(inputs=100, kinds=[kind], spread=1)
    values = np.delete(played(env, 0, [1] * 150), env.task_inputs, 1)
    assert low < np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1] < high


@pytest.mark.filterwarnings("ignore")
def test_the_registered_id_keeps_the_time_limit_and_passes_gymnasiums_checks():
    settings = {"task": "FrozenLake-v1", "task_kwargs": {"map_name": "8x8"}, "inputs": 10}
    spec = GymEnvironment("torchlmdp/Cluttered-v0", settings).spec
    assert (spec.horizon, spec.observation.size) == (100, 74)
    assert GymEnvironment("torchlmdp/Cluttered-v0", settings, horizon=8).spec.horizon == 8
    check_env(car(inputs=10), skip_render_check=True)


@pytest.mark.parametrize("bad", [{"kinds": "drift"}, {"kinds": []}, {"inputs": -1}, {"spread": 0}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        car(**bad)
