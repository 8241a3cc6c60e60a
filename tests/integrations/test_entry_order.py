"""Each integration matches a Dict's entries by name, whatever their order."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from torchrl.envs import GymWrapper, TransformedEnv

from torchlmdp import InputError
from torchlmdp.algorithms import LSVIUCB, collect
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import Identity
from torchlmdp.integrations import EllipticalBonusWrapper
from torchlmdp.integrations.sb3 import EncoderExtractor, fill_replay_buffer
from torchlmdp.integrations.torchrl import EllipticalBonusTransform
from torchlmdp.policies import UniformPolicy


class Pair(gymnasium.Env):
    """The entry `a` is always 1, and `b` is 2."""

    action_space = spaces.Discrete(2)

    def __init__(self, keys):
        self.observation_space = spaces.Dict([(key, spaces.Box(0, 9, (1,))) for key in keys])

    def reset(self, *, seed=None, options=None):
        return {"a": np.float32([1]), "b": np.float32([2])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


ENCODER = Identity(Pair("ba").observation_space)


def test_a_bonus_reads_the_entries_in_its_featurizers_order():
    wrapper, base = EllipticalBonusWrapper(Pair("ab"), ENCODER), GymWrapper(Pair("ab"))
    transform = EllipticalBonusTransform(base, ENCODER, in_keys=["a", "b"])
    wrapper.reset()
    TransformedEnv(base, transform).reset()
    assert wrapper.bonus.observations.tolist() == transform.bonus.observations.tolist() == [[2, 1]]


def test_an_extractor_and_a_replay_buffer_match_by_name():
    extractor = EncoderExtractor(Pair("ab").observation_space, ENCODER)
    assert extractor({"a": torch.ones(1, 1), "b": 2 * torch.ones(1, 1)}).tolist() == [[2, 1]]
    env = GymEnvironment(Pair, {"keys": "ba"}, 1, copies=1)
    model = DQN("MultiInputPolicy", Pair("ab"), buffer_size=1)
    fill_replay_buffer(model, collect(env, UniformPolicy(env.spec), 1))
    assert {key: x.item() for key, x in model.replay_buffer.observations.items()} == {
        "a": 1,
        "b": 2,
    }


def test_a_learner_refuses_a_featurizer_for_another_order():
    with pytest.raises(InputError, match=r"reads the entries \['b', 'a'\], in that order"):
        LSVIUCB(GymEnvironment(Pair, {"keys": "ab"}, 1), ENCODER, 1)
