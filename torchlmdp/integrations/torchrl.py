"""TorchRL: a bonus transform, and a Q-value actor over a linear head."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchlmdp.envs.matching import named_parts
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, checked_seed, number, require
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.features.declared import declared_space, require_reads
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.integrations.bonus import BonusOptions, RewardBonus
from torchlmdp.integrations.extras import needs_extra
from torchlmdp.policies.base import best_actions

with needs_extra("torchrl"):
    from tensordict import NestedKey, TensorDictBase
    from torchrl import data as specs
    from torchrl.envs import EnvBase, Transform
    from torchrl.modules import QValueActor

__all__ = ["EllipticalBonusTransform", "q_value_actor"]


class _Reader:
    """Joins the entries `keys` of `env`, and turns one-hot codes into indices.

    They keep their order, unless `featurizer` was built for entries of those names in another.
    """

    def __init__(
        self, env: EnvBase, keys: Sequence[NestedKey], featurizer: nn.Module | None
    ) -> None:
        require(isinstance(env, EnvBase), f"env must be a TorchRL env, not a {type(env).__name__}.")
        observed = env.observation_spec_unbatched
        known = list(observed.keys(True, True))
        require(
            keys and all(key in known for key in keys),
            f"in_keys must be among the observations {known}, not {keys!r}.",
        )
        declared = None if featurizer is None else declared_space(featurizer)
        wanted = [] if declared is None else list(named_parts(declared))
        by_name = {key if isinstance(key, str) else "/".join(map(str, key)): key for key in keys}
        keys = [by_name[name] for name in wanted] if by_name.keys() == {*wanted} else keys
        self.keys = list(keys)
        parts = [_space(observed[key]) for key in keys]
        self.space = ObservationSpec.of(parts[0] if len(parts) == 1 else spaces.Tuple(parts))
        self.action_space = _space(env.action_spec_unbatched)
        self._codes = [_code_sizes(observed[key]) for key in keys]
        self._action_code = _code_sizes(env.action_spec_unbatched)
        self._first_rank = len(observed[keys[0]].shape)

    def batch_shape(self, entries: Sequence[Tensor]) -> torch.Size:
        return entries[0].shape[: entries[0].ndim - self._first_rank]

    def observations(self, entries: Sequence[Tensor]) -> Tensor:
        """The entries, with any leading dimensions of n places in all → [n, *shape]."""
        count = self.batch_shape(entries).numel()
        parts = map(_indices, entries, self._codes)
        joined = torch.cat([part.reshape(count, -1).to(self.space.dtype) for part in parts], 1)
        return joined.view(count, *self.space.shape)

    def actions(self, entry: Tensor) -> Tensor:
        return _indices(entry, self._action_code)


def _code_sizes(spec: specs.TensorSpec) -> list[int] | None:
    if isinstance(spec, specs.MultiOneHot):
        return [int(size) for size in spec.nvec]
    return [spec.n] if isinstance(spec, specs.OneHot) else None


def _indices(values: Tensor, sizes: list[int] | None) -> Tensor:
    if sizes is None:
        return values
    return torch.stack([code.long().argmax(-1) for code in values.split(sizes, -1)], -1)


def _space(spec: specs.TensorSpec) -> spaces.Space:
    if isinstance(spec, specs.Binary):
        return spaces.MultiBinary(list(spec.shape))
    if isinstance(spec, specs.MultiOneHot | specs.MultiCategorical):
        return spaces.MultiDiscrete(np.array(torch.as_tensor(spec.nvec).tolist()))
    if isinstance(spec, specs.OneHot | specs.Categorical):
        shape = spec.shape[:-1] if isinstance(spec, specs.OneHot) else spec.shape
        single = shape.numel() == 1
        return spaces.Discrete(spec.n) if single else spaces.MultiDiscrete(np.full(shape, spec.n))
    low = spec.space.low.expand(spec.shape).cpu().numpy()
    high = spec.space.high.expand(spec.shape).cpu().numpy()
    return spaces.Box(low, high, dtype=low.dtype.type)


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
        reader = _Reader(env, in_keys, featurizer)
        super().__init__(in_keys=reader.keys, out_keys=[out_key])
        self._reader, self.add_to_reward = reader, add_to_reward
        self._in_reward_spec = in_reward_spec
        self._action_key, self._reward_key = env.action_key, env.reward_keys[0]
        reward = env.full_reward_spec[self._reward_key]
        self._paid_spec = specs.Unbounded(reward.shape, device=reward.device, dtype=reward.dtype)
        sizes = reader.space, reader.action_space, env.batch_size.numel()
        self.bonus = RewardBonus(*sizes, featurizer, **options)

    def transform_reward_spec(self, reward_spec: specs.Composite) -> specs.Composite:
        if self._in_reward_spec:
            reward_spec[self.out_keys[0]] = self._paid_spec.clone()
        if self.add_to_reward:
            reward_spec[self._reward_key] = self._paid_spec.clone()
        return reward_spec

    def transform_observation_spec(self, observation_spec: specs.Composite) -> specs.Composite:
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


def q_value_actor(
    env: EnvBase,
    featurizer: Encoder | Featurizer,
    head: RidgeQ,
    *,
    optimism: float = 0.0,
    in_keys: Sequence[NestedKey] = ("observation",),
    seed: int = 0,
    mask_key: NestedKey = "action_mask",
) -> QValueActor:
    """Acts greedily on ⟨φ, w⟩ + optimism·√(φᵀΛ⁻¹φ), for the features of step 0.

    It shares `featurizer` and `head`, so refitting the head changes the actor. Ties are broken at
    random, from `seed`. If the environment has the entry `mask_key`, only its actions are played.
    """
    reader = _Reader(env, in_keys, featurizer)
    if not isinstance(reader.action_space, spaces.Discrete):
        raise InputError(f"env must have one discrete action, not {reader.action_space}.")
    require_reads(featurizer, reader.space)
    crossed = as_featurizer(featurizer, int(reader.action_space.n)).to(featurizer.device)
    require(
        isinstance(head, RidgeQ)
        and (head.bonus.dim, head.bonus.blocks) == (crossed.width, crossed.blocks),
        f"head must be a RidgeQ({crossed.width}, blocks={crossed.blocks}), to fit the featurizer.",
    )
    values = _ActionValues(reader, crossed, head, number("optimism", optimism, -torch.inf), seed)
    # A Composite spec has the batch size that lets the actor check an action's shape.
    spec = env.full_action_spec_unbatched
    entries = [*env.observation_spec.keys(True, True), *env.state_spec.keys(True, True)]
    keys = [*reader.keys, mask_key] if mask_key in entries else reader.keys
    return QValueActor(
        values, in_keys=keys, spec=spec, action_key=env.action_key, strict_shape="auto"
    )


class _ActionValues(nn.Module):
    def __init__(
        self, reader: _Reader, featurizer: Featurizer, head: RidgeQ, optimism: float, seed: int
    ) -> None:
        super().__init__()
        self.featurizer, self.head = featurizer, head
        self._reader, self._optimism = reader, optimism
        self._generator = torch.Generator().manual_seed(checked_seed("seed", seed))

    def forward(self, *entries: Tensor) -> Tensor:
        """Observation entries [..., *], and then any mask [..., A] → [..., A]."""
        entries, masks = entries[: len(self._reader.keys)], entries[len(self._reader.keys) :]
        observations = self._reader.observations(entries)
        rows = self.featurizer.rows(observations.to(self.featurizer.device), 0)
        values = self.head(rows)
        if self._optimism:
            values = values + self._optimism * self.head.bonus(rows)
        values = values.to(observations.device)
        for mask in masks:
            # A finite value, since TorchRL multiplies the values by the action's one-hot code.
            lowest = torch.finfo(values.dtype).min
            values = values.masked_fill(~mask.bool().reshape(values.shape), lowest)
        # TorchRL takes the first of tied actions, or lights them all in a one-hot code. So one of
        # them is raised by a rounding error.
        chosen = best_actions(values.detach(), self._generator).to(values.device)[:, None]
        best = values.detach().gather(1, chosen)
        tied = (values == best).sum(1, keepdim=True) > 1
        nudge = tied * torch.finfo(best.dtype).eps * (1 + best.abs())
        values = values.scatter_add(1, chosen, nudge)
        return values.view(*self._reader.batch_shape(entries), -1)
