"""Gymnasium wrappers that add an elliptical bonus to the reward."""

from typing import Any, SupportsFloat, Unpack

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from torchlmdp.envs.outcomes import as_reward, stacked
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.integrations.bonus import BonusOptions, RewardBonus


class EllipticalBonusWrapper(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Adds the bonus to each reward. `info` has `extrinsic_reward` and `intrinsic_reward`.

    `bonus` is the module that holds all the state; the options are in docs/integrations.md.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        featurizer: Encoder | Featurizer | None = None,
        **options: Unpack[BonusOptions],
    ) -> None:
        require(
            isinstance(env, gymnasium.Env),
            f"env must be a gymnasium.Env, not a {type(env).__name__}. For several environments, "
            "use VectorEllipticalBonus or sb3.VecEllipticalBonus.",
        )
        gymnasium.utils.RecordConstructorArgs.__init__(self, featurizer=featurizer, **options)
        gymnasium.Wrapper.__init__(self, env)
        self.bonus = RewardBonus(env.observation_space, env.action_space, 1, featurizer, **options)
        self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.bonus.start(stacked(self.bonus.space, [observation], 0))
        self._ended = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        seen, reward, paid = self.bonus.space.stack([observation]), as_reward(reward), 0.0
        ended = bool(terminated or truncated)
        if self._ended:  # Only an Autoreset wrapper inside can get here, and it has just reset.
            self.bonus.start(seen)
        else:
            paid = float(self.bonus.step(action, seen, np.array(reward), ended))
        self._ended = ended
        info = info | {"extrinsic_reward": reward, "intrinsic_reward": paid}
        return observation, reward + paid, terminated, truncated, info


class VectorEllipticalBonus(VectorWrapper):
    """`EllipticalBonusWrapper` for a vector environment, in any autoreset mode.

    A step that only resets an environment is neither paid nor counted.
    """

    def __init__(
        self,
        env: VectorEnv,
        featurizer: Encoder | Featurizer | None = None,
        **options: Unpack[BonusOptions],
    ) -> None:
        require(
            isinstance(env, VectorEnv),
            f"env must be a Gymnasium VectorEnv, not a {type(env).__name__}. "
            "Use EllipticalBonusWrapper for one environment, or sb3.VecEllipticalBonus.",
        )
        super().__init__(env)
        spaces = env.single_observation_space, env.single_action_space
        self.bonus = RewardBonus(*spaces, env.num_envs, featurizer, **options)
        # Vector environments of one class can share their metadata, so the attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._ended = np.zeros(env.num_envs, dtype=bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        # Read before the call, which pops it.
        mask = np.array((options or {}).get("reset_mask", np.ones_like(self._ended)))
        observations, infos = self.env.reset(seed=seed, options=options)
        seen = self.bonus.space.batch(observations)
        if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            # A native vector environment may ignore the mask, and reset the others as well.
            mask |= (seen != self.bonus.observations.to(seen)).flatten(1).any(1).cpu().numpy()
        self.bonus.start(seen, torch.from_numpy(mask))
        self._ended &= ~mask
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        seen = successors = self.bonus.space.batch(observations)
        ended = np.logical_or(terminated, truncated)
        restarted, live = np.zeros_like(ended), None
        if self._mode == AutoresetMode.NEXT_STEP and self._ended.any():
            restarted, live = self._ended, torch.from_numpy(~self._ended)
        elif self._mode == AutoresetMode.SAME_STEP and ended.any():
            restarted, successors = ended, seen.clone()
            successors[ended] = self.bonus.space.stack(infos["final_obs"][ended])
        paid = self.bonus.step(actions, successors, rewards, ended, live).cpu().numpy()
        if restarted.any():
            self.bonus.start(seen, torch.from_numpy(restarted))
        self._ended = ended
        infos = dict(infos)
        for key, values in ("extrinsic_reward", np.array(rewards)), ("intrinsic_reward", paid):
            infos[key], infos[f"_{key}"] = values, np.ones_like(ended)
        return observations, rewards + paid, terminated, truncated, infos
