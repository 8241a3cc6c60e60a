"""The elliptical bonus as a TorchRL transform."""

from collections.abc import Sequence
from typing import Unpack

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.integrations.bonus import BonusOptions, RewardBonus
from torchlmdp.integrations.torchrl_specs import Reader


class EllipticalBonusTransform(Transform):
    """Writes the bonus to `("next", out_key)`, and with `add_to_reward` also adds it to the reward.

    `env` is the environment as the transform will see it; only its specs are read. `bonus` is the
    module that holds all the state; the options are in docs/integrations.md.

    Code that needs the environment to have one reward, as `env.reward_key` does, works with
    `in_reward_spec=False`. The bonus is then declared as an observation, which is 0 at a reset.

    `forward`, which a replay buffer calls, counts nothing. It brings a global bonus up to date, at
    the steps in `step_count` if that is present, and leaves an episodic one as it was stored.
    """

    def __init__(
        self,
        env: EnvBase,
        featurizer: Encoder | Featurizer | None = None,
        *,
        in_keys: Sequence[NestedKey] = ("observation",),
        out_key: NestedKey = "intrinsic_reward",
        add_to_reward: bool = False,
        in_reward_spec: bool = True,
        **options: Unpack[BonusOptions],
    ) -> None:
        reader = Reader(env, in_keys, featurizer)
        super().__init__(in_keys=reader.keys, out_keys=[out_key])
        self._reader, self.add_to_reward = reader, add_to_reward
        self._in_reward_spec = in_reward_spec
        self._action_key, self._reward_key = env.action_key, env.reward_keys[0]
        reward = env.full_reward_spec[self._reward_key]
        self._paid_spec = Unbounded(reward.shape, device=reward.device, dtype=reward.dtype)
        sizes = reader.space, reader.action_space, env.batch_size.numel()
        self.bonus = RewardBonus(*sizes, featurizer, **options)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        if self._in_reward_spec:
            reward_spec[self.out_keys[0]] = self._paid_spec.clone()
        if self.add_to_reward:
            reward_spec[self._reward_key] = self._paid_spec.clone()
        return reward_spec

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        if not self._in_reward_spec:
            observation_spec[self.out_keys[0]] = self._paid_spec.clone()
        return observation_spec

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        self.bonus.start(self._observations(tensordict_reset), self._mask(tensordict, "_reset"))
        if not self._in_reward_spec:
            tensordict_reset.set(self.out_keys[0], self._paid_spec.zero())
        return tensordict_reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        paid = self.bonus.step(
            self._reader.actions(tensordict[self._action_key]),
            self._observations(next_tensordict),
            next_tensordict[self._reward_key],
            next_tensordict["done"],
            self._mask(tensordict, "_step"),
        )
        return self._write(next_tensordict, paid, 0)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.bonus.episodic:
            return tensordict
        following, observations = tensordict["next"], self._observations(tensordict)
        paid = self.bonus(
            observations,
            self._reader.actions(tensordict[self._action_key]),
            self._observations(following),
            tensordict.get("step_count", torch.zeros(len(observations))).flatten(),
            following["done"],
        )
        self._write(following, paid, following.get(self.out_keys[0], 0))
        return tensordict

    def _write(self, following: TensorDictBase, paid: Tensor, old: Tensor | int) -> TensorDictBase:
        reward = following[self._reward_key]
        paid = paid.to(reward).view(reward.shape)
        if self.add_to_reward:
            following[self._reward_key] = reward - old + paid
        return following.set(self.out_keys[0], paid)

    def _observations(self, tensordict: TensorDictBase) -> Tensor:
        return self._reader.observations([tensordict[key] for key in self.in_keys])

    def _mask(self, tensordict: TensorDictBase | None, key: str) -> Tensor | None:
        mask = None if tensordict is None else tensordict.get(key, None)
        return None if mask is None else mask.reshape(self.bonus.num_envs, -1).any(1)
