"""Covers as start states for another library's agent."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import torch

from torchlmdp.envs.instances import action_space, require_no_running_statistics
from torchlmdp.envs.observations import MASK
from torchlmdp.envs.outcomes import legal_actions, stacked
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.policies.adapted import adapted
from torchlmdp.policies.base import Policy, RollIn, choose

_MOST_ROLL_INS = 1000


class CoverStarts(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Each reset follows one of `covers`, drawn uniformly, up to its step, and starts there.

    A roll-in whose episode ends is drawn again. The reset's `info` has `start_step`. `episodes` and
    `steps` count all that the environment has run, roll-ins included.
    """

    def __init__(self, env: gymnasium.Env, covers: Policy | Sequence[Policy]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, covers=covers)
        gymnasium.Wrapper.__init__(self, env)
        given: list[Any] = list(covers) if isinstance(covers, Sequence) else [covers]
        require(
            given and all(isinstance(cover, RollIn) for cover in given),
            "covers must be one or more results of POEM.cover or torchlmdp.load_cover.",
        )
        require_no_running_statistics(env, gymnasium.wrappers.NormalizeObservation)
        self._covers = []
        for cover in given:
            spec = EnvSpec.of(
                env.observation_space, action_space(env), action_mask=cover.spec.masked
            )
            self._covers.append((adapted(cover, spec), cover.steps, cover.spec.masked))
        self._generator = torch.Generator()
        self.episodes = self.steps = 0

    @torch.no_grad()
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        for _ in range(_MOST_ROLL_INS):
            observation, info = self.env.reset(seed=seed, options=options)
            self.episodes, seed = self.episodes + 1, None
            self._generator.manual_seed(int(self.np_random.integers(2**63)))
            cover, steps, masked = self._covers[self.np_random.integers(len(self._covers))]
            spec, state = cover.spec, cover.start(1, self._generator)
            for step in range(steps):
                seen = stacked(spec.observation, [observation], step)
                mask = self._mask(observation, info) if masked else None
                legal = (
                    None if mask is None else legal_actions([mask], [False], spec.num_actions, step)
                )
                actions = choose(cover, seen, step, self._generator, state, legal)
                observation, _, terminated, truncated, info = self.step(
                    *spec.listed_actions(actions)
                )
                if terminated or truncated:
                    break
            else:
                return observation, info | {"start_step": steps}
        raise InputError(
            f"covers did not reach their step in {_MOST_ROLL_INS} episodes, which all ended first. "
            "Use covers of this environment, for earlier steps."
        )

    def _mask(self, observation: Any, info: dict[str, Any]) -> Any:
        """As in `GymEnvironment`, a step without a mask allows every action."""
        mask = (info | observation if isinstance(observation, dict) else info).get(MASK)
        if mask is None and self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        return mask

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.steps += 1
        return self.env.step(action)
