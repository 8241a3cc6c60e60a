import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.bits import pack, unpack
from torchlmdp.data.dataset import Dataset, Frames
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import Environment, EnvSpec, GymEnvironment, ObservationSpec, SparseLock, Step
from torchlmdp.policies import Mixture, Policy, UniformPolicy


class Counter(gymnasium.Env):
    observation_space = spaces.Box(0, 99, (2,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, broken=None):
        self.length, self.broken = 1, broken

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.length, 0]), {}

    def step(self, action):
        self.time += 1
        time = np.nan if self.time == self.broken else self.time
        return np.float32([self.length, time]), action, self.time == self.length, False, {}


class Always(Policy):
    def __init__(self, spec, action):
        super().__init__(spec)
        self.action = action

    def forward(self, observations, step, generator, state, legal=None):
        return torch.full((len(observations),), self.action)


def counters(lengths, horizon=9, budget=100, **options):
    env = GymEnvironment(Counter, options, horizon, copies=len(lengths))
    for index in range(env.batch_size(len(lengths))):  # Set after the check that they are alike.
        env.instance(index).length = lengths[index]
    return Sampler(env, budget, torch.Generator().manual_seed(0))


def test_no_transition_crosses_a_reset():
    sampler = counters([2, 3])
    rollout = sampler.rollout(Always(sampler.spec, 0), 2)
    (chunk,) = rollout.chunks
    assert chunk.observations.tolist() == [[2, 0], [3, 0], [2, 1], [3, 1], [3, 2]]
    assert (chunk.next_observations - chunk.observations).tolist() == [[0, 1]] * 5
    assert chunk.terminated.tolist() == [False, False, True, False, True]
    assert rollout.returns.tolist() == [-2, -3] and (sampler.episodes, sampler.steps) == (2, 5)


def test_the_horizon_truncates_and_only_kept_steps_are_stored():
    sampler = counters([2, 8], horizon=4)
    dataset = Dataset()
    dataset.add(sampler.rollout(UniformPolicy(sampler.spec), 2, keep_from=2).chunks)
    assert [dataset.count(step) for step in range(5)] == [0, 0, 1, 1, 0]
    (last,) = dataset.batches(3)
    assert last.truncated.all() and not last.terminated.any()
    assert last.next_observations.tolist() == [[8, 4]]


def test_the_budget_is_never_overrun():
    sampler = counters([2] * 9, budget=3)
    with pytest.raises(InputError, match="episodes=3 is too small"):
        sampler.rollout(UniformPolicy(sampler.spec), 4)
    assert sampler.episodes == 0


def test_a_nan_names_its_step():
    sampler = counters([5], broken=3)
    with pytest.raises(InputError, match="observation at step 3"):
        sampler.rollout(UniformPolicy(sampler.spec), 1)


def test_a_mixture_keeps_its_member_for_the_episode():
    sampler = counters([4] * 64, budget=2000)
    mixture = Mixture([Always(sampler.spec, 0), Always(sampler.spec, 2)], torch.tensor([3.0, 1]))
    returns = sampler.rollout(mixture, 2000).returns
    assert returns.unique().tolist() == [-4, 4]
    assert float((returns == 4).float().mean()) == pytest.approx(0.25, abs=0.03)
    with pytest.raises(InputError, match=r"policy\.start"):
        mixture.act(np.zeros((2, 2)), 0)
    assert mixture.act(np.zeros((2, 2)), [0, 3], state=torch.tensor([1, 0])).tolist() == [1, -1]


@pytest.mark.parametrize("width", [1, 8, 13, 200])
def test_bits_are_packed_as_numpy_packs_them(width):
    bits = torch.rand(7, width, generator=torch.Generator().manual_seed(width)) < 0.5
    assert (pack(bits).numpy() == np.packbits(bits.numpy(), axis=1, bitorder="little")).all()
    assert unpack(pack(bits), width).equal(bits)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float64])
def test_binary_frames_take_a_bit_an_entry_and_keep_their_dtype(dtype):
    observations = SparseLock(dim=64).reset(5, torch.Generator().manual_seed(0)).to(dtype)
    frames = Frames.of([observations[:2], observations[2:]])
    assert frames.data.numel() == 5 * 6 * 8
    torch.testing.assert_close(frames.take(torch.arange(5)), observations)


class Reusing(Environment):
    """Writes every step into the same tensors."""

    spec = EnvSpec(ObservationSpec.of(spaces.Box(0, 9, (1,))), 2, 3)

    def reset(self, episodes, generator):
        flags = torch.zeros(2, episodes, dtype=torch.bool)
        self.outcome = Step(torch.zeros(episodes, 1), torch.zeros(episodes), *flags)
        return self.outcome.observations

    def step(self, actions):
        self.outcome.observations.add_(1)
        self.outcome.rewards.add_(10)
        self.outcome.terminated.copy_(self.outcome.rewards == 30)
        return self.outcome


def test_an_environment_may_reuse_its_tensors():
    rollout = Sampler(Reusing(), 1, torch.Generator()).rollout(UniformPolicy(Reusing.spec), 1)
    (chunk,) = rollout.chunks
    assert chunk.observations.flatten().tolist() == [0, 1, 2]
    assert chunk.next_observations.flatten().tolist() == [1, 2, 3]
    assert chunk.terminated.tolist() == [False, False, True]
    assert chunk.rewards.tolist() == [10, 20, 30] and rollout.returns == 60


def test_a_mixture_of_mixtures_keeps_each_draw():
    spec = EnvSpec(Reusing.spec.observation, 3, 3)
    inner = Mixture([Always(spec, 1), Always(spec, 2)], [1, 2])
    outer = Mixture([Always(spec, 0), inner], [0.4, 0.6])
    state, seen = outer.start(4000), torch.zeros(4000, 1)
    actions = outer.act(seen, 0, state=state)
    assert torch.equal(actions, outer.act(seen, 1, state=state))
    assert (actions.bincount() / 4000).tolist() == pytest.approx([0.4, 0.2, 0.4], abs=0.03)


def test_an_illegal_action_is_refused_before_it_is_played():
    env = GymEnvironment("Taxi-v4", copies=1)
    with pytest.raises(InputError, match="Always chose an action that the mask forbids"):
        Sampler(env, 1, torch.Generator()).rollout(Always(env.spec, 5), 1)
