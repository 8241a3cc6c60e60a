"""bsuite's own DeepSea, through Gymnasium. bsuite is an optional dependency."""

from typing import Any

import gymnasium
import numpy as np

from torchlmdp.envs.base import vouches_for
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.errors import InputError, whole

_MOVE_COST = 0.01


class DeepSea(GymEnvironment):
    """A `size` × `size` grid in which only `size` costly moves to the right reach a reward of 1.

    `seed` draws which action means right in each cell.
    """

    def __init__(self, size: int = 10, seed: int = 0) -> None:
        options = {"size": whole("size", size), "seed": whole("seed", seed, 0)}
        super().__init__(_Adapter, options, horizon=options["size"])

    def optimal_return(self) -> float | None:
        return 1 - _MOVE_COST if vouches_for(self, "bad_episodes") else None

    def bad_episodes(self) -> int:
        """bsuite's count of the episodes that left the path to the reward."""
        instances: list[Any] = list(self._local.made.values())
        return sum(env.sea.bsuite_info()["total_bad_episodes"] for env in instances)


class _Adapter(gymnasium.Env):
    def __init__(self, size: int, seed: int) -> None:
        try:
            from bsuite.environments import deep_sea
        except ImportError as error:
            raise InputError(
                "env=deep_sea needs bsuite. In a clone, run: pip install '.[bsuite]'"
            ) from error
        self.sea = deep_sea.DeepSea(
            size, unscaled_move_cost=_MOVE_COST, seed=seed, mapping_seed=seed
        )
        self.observation_space = gymnasium.spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.sea.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcome = self.sea.step(action)
        return outcome.observation, outcome.reward, outcome.last(), False, {}
