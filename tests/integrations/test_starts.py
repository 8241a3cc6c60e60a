import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import POEM
from torchlmdp.envs import DiabolicalLock, GymEnvironment
from torchlmdp.features import Identity
from torchlmdp.integrations import CoverStarts
from torchlmdp.policies.base import RollIn, UniformPolicy


def test_episodes_start_alive_deep_in_the_lock_and_roll_ins_are_counted():
    lock = {"horizon": 5, "actions": 4}
    source = DiabolicalLock(**lock)
    poem = POEM(source, Identity(source.spec.observation), 1000)
    poem.explore()
    env = CoverStarts(gymnasium.make("torchlmdp/DiabolicalLock-v0", **lock), poem.cover(4))
    alive = []
    for seed in range(40):
        assert env.reset(seed=seed)[1]["start_step"] == 4
        alive.append(int(env.unwrapped.batched.latent_states()) < 2)
    assert np.mean(alive) > 0.25  # Uniform actions give 1/256.
    assert env.step(0)[2] and (env.episodes, env.steps) == (40, 161)
    np.testing.assert_array_equal(env.reset(seed=7)[0], env.reset(seed=7)[0])


def test_covers_that_cannot_be_used_are_named(walk):
    uniform = UniformPolicy(GymEnvironment(lambda: walk(1), horizon=5).spec)
    with pytest.raises(InputError, match="did not reach their step"):
        CoverStarts(walk(1), RollIn(uniform, 3)).reset(seed=0)
    with pytest.raises(InputError, match="covers must be"):
        CoverStarts(walk(1), uniform)
    with pytest.raises(InputError, match="the policy was learned for"):
        CoverStarts(gymnasium.make("CartPole-v1"), RollIn(uniform, 3))


def test_a_roll_in_obeys_the_mask_that_its_cover_was_learned_with():
    spec = GymEnvironment("Taxi-v4", action_mask=True).spec
    taxi, legal = gymnasium.make("Taxi-v4").unwrapped, []

    def watch(action):
        legal.append(taxi.action_mask(taxi.s)[action])
        return action

    watched = gymnasium.wrappers.TransformAction(taxi, watch, taxi.action_space)
    CoverStarts(watched, RollIn(UniformPolicy(spec), 50)).reset(seed=0)
    assert len(legal) == 50 and all(legal)


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([2, 3], np.uint16), spaces.MultiBinary(2), spaces.Discrete(3)]
)
def test_a_roll_in_plays_in_any_action_space_and_obeys_a_mask_method(walk, space):
    played = []

    class Recorded(walk):
        def __init__(self):
            super().__init__(99)
            self.action_space = space
            if isinstance(space, spaces.Discrete):
                self.action_masks = lambda: [True, False, True]

        def step(self, action):
            played.append(action)
            return super().step(0)

    cover = RollIn(UniformPolicy(GymEnvironment(Recorded, horizon=99).spec), 60)
    CoverStarts(Recorded(), cover).reset(seed=0)
    assert len(played) == 60 and all(map(space.contains, played))
    distinct = {spaces.MultiDiscrete: 6, spaces.MultiBinary: 4, spaces.Discrete: 2}
    assert len(np.unique(played, axis=0)) == distinct[type(space)]
