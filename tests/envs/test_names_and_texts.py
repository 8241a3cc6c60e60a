"""Dict entries are matched by name, and distinct texts stay distinct."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import auto, collect
from torchlmdp.envs import GymEnvironment, ObservationSpec
from torchlmdp.envs.matching import matched
from torchlmdp.evaluation import mean_return
from torchlmdp.serialization import describe, rebuild

TEXT = spaces.Dict(order=spaces.Text(20))
COLLIDING = ["item 73", "item 121"]  # Their hashes are the same.


class Signal(gymnasium.Env):
    """The action that equals the entry `cue` pays."""

    action_space = spaces.Discrete(2)

    def __init__(self, keys):
        self.observation_space = spaces.Dict([(key, spaces.Discrete(2)) for key in keys])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {key: int(self.np_random.integers(2)) for key in self.observation_space}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.seen["cue"]), True, False, {}


def test_a_dict_in_another_order_is_matched_by_name_and_other_keys_are_refused():
    policy = auto(GymEnvironment(Signal, {"keys": ["cue", "noise"]}, 1), episodes=60).learn()
    swapped = GymEnvironment(Signal, {"keys": ["noise", "cue"]}, 1)
    assert mean_return(swapped, policy, 30) == 1 and collect(swapped, policy, 30).rewards.all()
    with pytest.raises(InputError, match=r"entries other, cue, but .* for noise, cue"):
        mean_return(GymEnvironment(Signal, {"keys": ["cue", "other"]}, 1), policy, 1)


class Orders(gymnasium.Env):
    """Each text asks for the action that is the parity of its place."""

    observation_space, action_space = TEXT, spaces.Discrete(2)

    def __init__(self, texts):
        self.texts = texts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(len(self.texts)))
        return {"order": self.texts[self.place]}, {}

    def step(self, action):
        reward = float(action == self.place % 2)
        return self.reset()[0], reward, False, False, {}


def test_hundreds_of_texts_are_told_apart_wherever_the_policy_goes():
    texts = [f"item {number}" for number in range(300)]
    texts[120], texts[121] = texts[121], texts[120]  # The colliding two want different actions.
    policy = auto(GymEnvironment(Orders, {"texts": texts}, 60), episodes=120).learn()
    stored, wanted = rebuild(describe(policy)), [place % 2 for place in range(300)]
    assert stored.act({"order": texts}, 0).tolist() == wanted
    batch = stored.spec.observation.batch({"order": texts})
    assert stored.export()(batch, torch.zeros(300)).argmax(1).tolist() == wanted
    fresh = GymEnvironment(Orders, {"texts": texts}, 60)
    appeared = list(policy.spec.observation.vocabularies[0].codes_of)
    fresh.spec.observation.batch({"order": appeared[::-1]})
    assert mean_return(fresh, stored, 20) == 60


def test_a_resumed_learner_keeps_the_codes_of_its_texts():
    first, second = (auto(GymEnvironment(Orders, {"texts": COLLIDING}, 5), 20) for _ in "ab")
    first.spec.observation.batch({"order": COLLIDING})
    second.spec.observation.batch({"order": COLLIDING[::-1]})
    first.learn()
    second.load_state_dict(first.state_dict())
    assert second.policy.act({"order": COLLIDING}, 0).tolist() == [0, 1]


def test_a_layout_that_was_stored_without_a_vocabulary_goes_by_the_hash():
    today = ObservationSpec.of(TEXT)
    stored = replace(today, vocabularies=())
    hashed = stored.batch({"order": COLLIDING})
    assert hashed.tolist() == [[50, 15]] * 2
    assert matched(today.batch({"order": COLLIDING}), today, stored).equal(hashed)


def test_too_many_texts_are_refused_in_learning_but_not_in_acting():
    layout, texts = ObservationSpec.of(TEXT), np.arange(4200).astype(str)
    known = layout.batch({"order": texts[:4095]}).tolist()
    assert len(set(map(tuple, known))) == 4095
    assert layout.batch({"order": texts[-1:]}, add_texts=False)[0].tolist() not in known
    with pytest.raises(InputError, match="over 4,095 values"):
        layout.batch({"order": texts})
