"""Making one instance of a user's Gymnasium environment, and reading its wrappers."""

import re
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, TimeLimit

from torchlmdp.envs.observations import MASK
from torchlmdp.errors import InputError, require

RUNNING_STATISTICS = (
    "The wrapper {} keeps running statistics, so what it gives drifts, and a policy would hold for "
    "one instance alone. Remove it: the learners standardise inputs and rewards themselves."
)


def make_instance(
    id: str | Callable[..., gymnasium.Env],
    options: dict[str, Any],
    horizon: int | None,
    action_mask: bool,
    **more: Any,
) -> gymnasium.Env:
    """The environment of a registered id or a function, with any mask that it offers in `info`."""
    env = id(**options, **more) if callable(id) else _registered(id, horizon, options | more)
    require(
        isinstance(env, gymnasium.Env),
        f"id made a {type(env).__name__}, not a Gymnasium environment. Subclass gymnasium.Env.",
    )
    require_no_running_statistics(env, NormalizeObservation, NormalizeReward)
    if type(env.unwrapped).__module__ == "minatar.gym":
        env = _ForgetLastAction(env)
    if action_mask and any(callable(getattr(x, "action_masks", None)) for x in layers(env)):
        env = _MaskInInfo(env)
    return env


def layers(env: gymnasium.Env) -> list[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def require_no_running_statistics(env: gymnasium.Env, *kinds: type) -> None:
    """Refuse a wrapper of these `kinds`, unless its statistics are frozen."""
    for layer in layers(env):
        if isinstance(layer, kinds) and layer.update_running_mean:  # type: ignore[attr-defined]
            raise InputError(RUNNING_STATISTICS.format(type(layer).__name__))


def action_space(env: gymnasium.Env) -> gymnasium.Space:
    """The action space, with the bounds that a `ClipAction` enforces but does not declare."""
    space = env.action_space
    for layer in layers(env):
        if isinstance(layer, ClipAction) and layer.action_space == space:
            space = layer.env.action_space
    return space


def time_limit(env: gymnasium.Env, horizon: int | None) -> int | None:
    """The limit that holds: the shortest of `horizon` and those of the environment's wrappers."""
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    declared = horizon or getattr(env.spec, "max_episode_steps", None)
    return min(filter(None, [declared, *limits]), default=None)


def _registered(name: str, horizon: int | None, options: dict[str, Any]) -> gymnasium.Env:
    module = name.rpartition(":")[0]
    require(
        "/" not in module and not module.endswith(".py"),
        f"id {name} names a file. Name its module, as in my_module:MyEnv-v0, and run from that "
        "file's folder or add the folder to PYTHONPATH.",
    )
    family, slash, _ = name.partition("/")
    if slash and not any(each.namespace == family for each in gymnasium.registry.values()):
        for plugin in entry_points(group="gymnasium.envs", name=family):
            plugin.load()()  # Such as MinAtar's, which Gymnasium no longer loads by itself.
    # The horizon replaces the registered time limit, which might otherwise cut episodes first.
    limit: dict[str, Any] = {} if horizon is None else {"max_episode_steps": horizon}
    try:
        return gymnasium.make(name, **(options | limit))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(f"id {name} cannot be made: {error}") from error
    except TypeError as error:
        if not re.search("unexpected keyword argument|missing .* required", str(error)):
            raise  # A fault inside the user's constructor, which needs its traceback.
        raise InputError(f"kwargs {options} do not suit {name}: {error}") from error


class _MaskInInfo(gymnasium.Wrapper):
    """Puts what an `action_masks()` method returns into `info`."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated else self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any] | None) -> dict[str, Any]:
        return {MASK: self.env.get_wrapper_attr("action_masks")(), **(info or {})}


class _ForgetLastAction(gymnasium.Wrapper):
    """MinAtar's sticky action survives its reset, so an episode would depend on the one before."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**arguments)
