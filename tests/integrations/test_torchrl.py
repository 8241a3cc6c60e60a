import copy

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    GymEnv,
    GymWrapper,
    SerialEnv,
    TargetReturn,
    TransformedEnv,
    check_env_specs,
)

from torchlmdp import InputError
from torchlmdp.features import Crossed, Identity, OneHot
from torchlmdp.heads import RidgeQ
from torchlmdp.integrations.torchrl import EllipticalBonusTransform, q_value_actor

RAW = {"weight": 1, "normalize": False}


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
@pytest.mark.parametrize("batched", [False, True])
def test_passes_check_env_specs(name, batched):
    base = SerialEnv(2, lambda: GymEnv(name)) if batched else GymEnv(name)
    env = TransformedEnv(base, EllipticalBonusTransform(base, add_to_reward=batched))
    check_env_specs(env)
    assert (env.rollout(3)["next", "intrinsic_reward"] > 0).all()


@pytest.mark.parametrize("categorical", [False, True])
def test_a_partial_reset_clears_only_its_own_episode(walk, categorical):
    base = SerialEnv(
        2,
        [lambda n=n: GymWrapper(walk(n), categorical_action_encoding=categorical) for n in (2, 3)],
    )
    crossed = Crossed(Identity(walk.observation_space), 2)
    env = TransformedEnv(base, EllipticalBonusTransform(base, crossed, add_to_reward=True, **RAW))
    env.set_seed(0)
    data = env.rollout(7, break_when_any_done=False)["next"]
    torch.testing.assert_close(data["reward"], data["intrinsic_reward"] - 2)
    for own, paid in zip(base._envs, data["intrinsic_reward"], strict=True):
        expected = own._env.episodic_bonuses(lambda _, x, a, __: np.kron(np.eye(2)[a], x))
        np.testing.assert_allclose(paid[:, 0], expected[-7:], rtol=1e-5)


def test_replay_refreshes_a_global_bonus_and_counts_nothing():
    base, states = GymEnv("FrozenLake-v1"), OneHot(gymnasium.spaces.Discrete(16))
    added = EllipticalBonusTransform(base, states, episodic=False, add_to_reward=True, **RAW)
    env = TransformedEnv(base, added)
    env.set_seed(0)
    data = env.rollout(30, break_when_any_done=False)
    before = copy.deepcopy(added.state_dict())
    buffer = ReplayBuffer(storage=LazyTensorStorage(30), transform=added.clone())
    buffer.extend(data)
    sample = buffer.sample(10)["next"]
    torch.testing.assert_close(added.state_dict(), before)
    visits = data["next", "observation"].sum(0)[sample["observation"].argmax(-1)]
    torch.testing.assert_close(sample["intrinsic_reward"][:, 0], (1 + visits) ** -0.5)
    assert set((sample["reward"] - sample["intrinsic_reward"]).round().flatten().tolist()) <= {0, 1}


@pytest.mark.parametrize("categorical", [False, True])
def test_actor_is_greedy_on_the_head_and_breaks_ties_evenly(categorical):
    env = GymEnv("FrozenLake-v1", categorical_action_encoding=categorical)
    head, states = RidgeQ(16, blocks=4), OneHot(gymnasium.spaces.Discrete(16))

    def shares(actor):
        actions = actor(env.reset().expand(40, 50).clone())["action"]
        codes = torch.nn.functional.one_hot(actions, 4) if categorical else actions
        assert (codes.sum(-1) == 1).all()
        return codes.float().mean((0, 1))

    actor = q_value_actor(env, states, head)
    assert (shares(actor) - 0.25).abs().max() < 0.04
    rows, taken = torch.eye(16)[[0, 0, 0]], torch.tensor([0, 1, 2])
    head.update(rows, taken)
    head.fit(rows, torch.tensor([0.0, 1.0, 0.0]), taken)
    assert shares(actor).tolist() == [0, 1, 0, 0]
    assert shares(q_value_actor(env, states, head, optimism=10)).tolist() == [0, 0, 0, 1]
    assert env.rollout(3, actor)["chosen_action_value"][0] == 0.5


def test_several_entries_are_joined_in_the_order_of_the_keys():
    base = GymWrapper(
        gymnasium.wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"), flatten=False)
    )
    added = EllipticalBonusTransform(base, in_keys=["obs", "time"])
    last = TransformedEnv(base, added).rollout(3)[-1]["next"]
    assert added.bonus.observations[0].tolist() == [*last["obs"].tolist(), 3]


def test_bad_input_is_named():
    env, encoder = GymEnv("CartPole-v1"), Identity(gymnasium.spaces.Box(-1, 1, (4,)))
    with pytest.raises(InputError, match="in_keys must be among"):
        EllipticalBonusTransform(env, in_keys=["pixels"])
    with pytest.raises(InputError, match=r"head must be a RidgeQ\(4, blocks=2\)"):
        q_value_actor(env, encoder, RidgeQ(4))


@pytest.mark.parametrize("batched", [False, True])
def test_outside_the_reward_spec_the_bonus_leaves_one_reward(batched):
    paid = []
    for in_reward_spec in (True, False):
        base = SerialEnv(2, lambda: GymEnv("CartPole-v1")) if batched else GymEnv("CartPole-v1")
        env = TransformedEnv(base, EllipticalBonusTransform(base, in_reward_spec=in_reward_spec))
        env.set_seed(0)
        torch.manual_seed(0)
        paid.append(env.rollout(40, break_when_any_done=False)["next", "intrinsic_reward"])
    torch.testing.assert_close(*paid)
    assert env.reward_key == "reward"
    env.append_transform(TargetReturn(10, mode="reduce"))
    check_env_specs(env)
    assert env.rollout(3)["next", "target_return"][..., -1, 0].unique() == 7


@pytest.mark.parametrize("categorical", [False, True])
def test_the_actor_obeys_a_mask(categorical):
    taxi = gymnasium.make("Taxi-v4")
    space = {"observation": taxi.observation_space, "action_mask": gymnasium.spaces.MultiBinary(6)}
    masked = gymnasium.wrappers.TransformObservation(
        taxi,
        lambda state: {"observation": state, "action_mask": taxi.unwrapped.action_mask(state)},
        gymnasium.spaces.Dict(space),
    )
    env = GymWrapper(masked, categorical_action_encoding=categorical)
    head = RidgeQ(500, blocks=6, diagonal=True)
    head.weights[5] = 1  # Dropping the passenger off, which is rarely legal.
    data = env.rollout(60, q_value_actor(env, OneHot(taxi.observation_space), head))
    actions = data["action"] if categorical else data["action"].argmax(-1)
    assert data["action_mask"][torch.arange(len(actions)), actions].all()
    assert len(actions.unique()) > 1 and (data["chosen_action_value"] >= 0).all()
