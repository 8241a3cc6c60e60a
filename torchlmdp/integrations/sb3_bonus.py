"""The elliptical bonus as a Stable-Baselines3 vector-environment wrapper."""

import os
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from torchlmdp.errors import InputError, require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.files import load, save
from torchlmdp.integrations.bonus import BonusOptions, RewardBonus
from torchlmdp.serialization import describe, rebuild


class VecEllipticalBonus(VecEnvWrapper):
    """Adds the bonus to each reward. Each `info` has `extrinsic_reward` and `intrinsic_reward`.

    `bonus` is the module that holds all the state; the options are in docs/integrations.md.
    A model's file does not hold that state, so `save` it beside the model.
    """

    def __init__(
        self,
        venv: VecEnv,
        featurizer: Encoder | Featurizer | None = None,
        **options: Unpack[BonusOptions],
    ) -> None:
        require(
            isinstance(venv, VecEnv),
            f"venv must be a Stable-Baselines3 VecEnv, not a {type(venv).__name__}. "
            "Build one with make_vec_env.",
        )
        super().__init__(venv)
        spaces = venv.observation_space, venv.action_space
        self.bonus = RewardBonus(*spaces, venv.num_envs, featurizer, **options)
        self._actions: np.ndarray | None = None

    def reset(self) -> Any:
        observations = self.venv.reset()
        self.bonus.start(self.bonus.space.batch(observations))
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        observations, rewards, ended, infos = self.venv.step_wait()
        seen = successors = self.bonus.space.batch(observations)
        restarted = np.flatnonzero(ended).tolist()
        if restarted:
            successors = seen.clone()
            finals = [infos[index]["terminal_observation"] for index in restarted]
            successors[restarted] = self.bonus.space.stack(finals)
        paid = self.bonus.step(self._actions, successors, rewards, ended).tolist()
        if restarted:
            self.bonus.start(seen, torch.as_tensor(ended))
        for info, reward, extra in zip(infos, rewards.tolist(), paid, strict=True):
            info["extrinsic_reward"], info["intrinsic_reward"] = reward, extra
        return observations, rewards + np.array(paid, dtype=np.float32), ended, infos

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store the options, the featurizer and the counts, with no pickled code."""
        bonus = self.bonus
        featurizer = None if bonus.default_features else describe(bonus.featurizer)
        options = {name: getattr(bonus, name) for name in ("episodic", "weight", "normalize")}
        content = {"bonus": bonus.state_dict(), "options": options | {"ridge": bonus.head.ridge}}
        save(Path(path), content | {"featurizer": featurizer, "frozen": bonus.frozen})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        venv: VecEnv,
        featurizer: Encoder | Featurizer | None = None,
    ) -> Self:
        """Wrap `venv` in what `save` stored. Pass `featurizer` if it was a module of your own.

        With another number of environments, the episodes that were under way are dropped.
        """
        stored = load(Path(path), "bonus")
        wrapper = cls(venv, rebuild(stored["featurizer"], featurizer), **stored["options"])
        wrapper.bonus.frozen = stored["frozen"]
        state, fresh = stored["bonus"], wrapper.bonus.state_dict()
        if len(state["steps"]) != venv.num_envs:
            dropped = ["steps", "observations"]
            if wrapper.bonus.episodic:
                dropped.append("head.whitener")
            state |= {key: fresh[key] for key in dropped}
        try:
            wrapper.bonus.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"venv has other observations than {path} was saved for.") from error
        return wrapper
