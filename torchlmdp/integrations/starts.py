"""Covers as start states for another library's agent."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import torch

from torchlmdp.envs.spec import MASK, layout
from torchlmdp.errors import InputError, require
from torchlmdp.policies.base import Policy, RollIn, require_same_spaces

_MOST_ROLL_INS = 1000


class CoverStarts(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Each reset follows one of `covers`, drawn uniformly, up to its step, and starts there.

    A roll-in whose episode ends is drawn again. The reset's `info` has `start_step`. `episodes` and
    `steps` count all that the environment has run, roll-ins included.
    """

    def __init__(self, env: gymnasium.Env, covers: Policy | Sequence[Policy]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, covers=covers)
        gymnasium.Wrapper.__init__(self, env)
        given = list(covers) if isinstance(covers, Sequence) else [covers]
        self._covers = [cover for cover in given if isinstance(cover, RollIn)]
        require(
            len(self._covers) == len(given) > 0,
            "covers must be one or more results of POEM.cover or torchlmdp.load_cover.",
        )
        for cover in self._covers:
            space = layout(env.observation_space, [(MASK,)] if cover.spec.masked else [])
            require_same_spaces(cover, space, getattr(env.action_space, "n", 0))
        self._generator = torch.Generator()
        self.episodes = self.steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        for _ in range(_MOST_ROLL_INS):
            observation, info = self.env.reset(seed=seed, options=options)
            self.episodes, seed = self.episodes + 1, None
            self._generator.manual_seed(int(self.np_random.integers(2**63)))
            cover = self._covers[self.np_random.integers(len(self._covers))]
            state = cover.start(1, self._generator)
            for step in range(cover.steps):
                seen, mask = cover.spec.observation.stack([observation]), None
                if cover.spec.masked:
                    mask = (info | observation if isinstance(observation, dict) else info).get(MASK)
                action = cover.act(seen, step, mask, generator=self._generator, state=state)
                observation, _, terminated, truncated, info = self.step(int(action))
                if terminated or truncated:
                    break
            else:
                return observation, info | {"start_step": cover.steps}
        raise InputError(
            f"covers did not reach their step in {_MOST_ROLL_INS} episodes, which all ended first. "
            "Use covers of this environment, for earlier steps."
        )

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.steps += 1
        return self.env.step(action)
