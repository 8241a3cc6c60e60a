"""Replay a run's policy, on its own environment or a changed one."""

import argparse
import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from torchlmdp.cli.arguments import split_arguments
from torchlmdp.cli.build import (
    as_text,
    build_algorithm,
    build_env,
    build_featurizer,
    built_in,
    resolved,
)
from torchlmdp.cli.refusals import plain_refusals, unknown_setting
from torchlmdp.cli.sweep import RECORD
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.errors import InputError, checked_seed, require, whole
from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.evaluation.film import record
from torchlmdp.evaluation.returns import cut_warnings, play
from torchlmdp.policies.base import Policy
from torchlmdp.runs import storage
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.comparison import interval
from torchlmdp.runs.curves import default_eval_episodes

_UNFINISHED = "The run is not finished. This is its last checkpoint's policy."
_EPILOG = """examples:
  python -m torchlmdp.evaluate DIR episodes=5000 seed=1
  python -m torchlmdp.evaluate DIR env.sigma=0.5
  python -m torchlmdp.evaluate DIR env.id=my_module:Harder-v0 +env.kwargs.size=9
  python -m torchlmdp.evaluate DIR --gif episode.gif"""


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m torchlmdp.evaluate",
        description=__doc__,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of a run")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="episodes, seed, env=NAME or env.KEY"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--gif", type=Path, metavar="FILE", help="also record one episode")
    given = parser.parse_intermixed_args(arguments)
    with plain_refusals():
        overrides, others = split_arguments(given.overrides)
        require(not others, f"{' '.join(others)} is not KEY=VALUE. Give one run, then settings.")
        result = _replay(given.folder.expanduser(), overrides, given.gif)
        print(json.dumps(result, indent=2) if given.json else _summary(result))


def _replay(folder: Path, overrides: list[str], gif: Path | None) -> dict[str, Any]:
    require(
        not (folder / RECORD).exists(),
        f"{folder} holds a sweep. Give one of its runs, such as {folder / '0'}.",
    )
    config = storage.read_config(folder) | {"device": "cpu"}
    changed = _changed(config, overrides)
    seed = checked_seed("seed", changed["seed"])
    finished = storage.finished(folder)
    policy = _policy(folder, config)
    with closing(build_env(changed)) as env:
        if isinstance(env, GymEnvironment) and changed["env"] == config["env"]:
            env.require_same_task()
        asked = changed["episodes"]
        episodes = default_eval_episodes(env) if asked is None else whole("episodes", asked)
        # The learner drew from `seed` itself, and must not be scored on those very episodes.
        generator = torch.Generator().manual_seed((seed + 2_000_000_011) % 2**63)
        if gif is not None:
            record(env, policy, generator.clone_state(), gif.expanduser())
        rollout = play(env, policy, episodes, generator)
        episodes, cut = len(rollout.returns), int(rollout.cut.sum())
        mean, half = interval(rollout.returns.numpy())
        return {
            "return": mean,
            "interval": half if episodes > 1 else None,
            "optimal_return": optimal_return(env),
            "episodes": episodes,
            "steps": int(rollout.lengths.sum()),
            "finished": finished,
            "warnings": cut_warnings(env, cut) + ([] if finished else [_UNFINISHED]),
        }


def _changed(config: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The run's environment, and how to replay it. A new `seed` keeps the environment's layout."""
    changed = OmegaConf.create(
        {"env": as_text(config["env"]), "episodes": None, "seed": config["seed"]}
    )
    parsed = OverridesParser.create().parse_overrides(overrides)
    for override in sorted(parsed, key=lambda each: each.key_or_group != "env"):
        key, value = override.key_or_group, override.value()
        key = "episodes" if key == "eval_episodes" else key
        require(not override.is_sweep_override(), f"{key} takes one value here.")
        if key == "env":
            changed.env = built_in("env", str(value))
            if "seed" in changed.env:
                changed.env.seed = config["env"].get("seed", config["seed"])
        elif override.is_delete():
            parent, _, name = key.rpartition(".")
            node: Any = OmegaConf.select(changed, parent) if parent else None
            require(OmegaConf.is_dict(node) and name in node, f"{key} is not a setting to remove.")
            del node[name]
        else:
            require(key.split(".")[0] in changed, unknown_setting(key.split(".")[0], changed))
            OmegaConf.update(changed, key, value, force_add=True)
    return resolved(changed)


def _policy(folder: Path, config: dict[str, Any]) -> Policy:
    """The run's final policy, or else that of its checkpoint."""
    if storage.finished(folder):
        with suppress(InputError):  # It may need an instance of the user's own featurizer.
            return storage.load_policy(folder)
    with closing(build_env(config)) as env:
        if storage.finished(folder):
            return storage.load_policy(folder, build_featurizer(config, env))
        algorithm = build_algorithm(config, env)
        algorithm.load_state_dict(Checkpoint(folder).load()[1])
        return algorithm.policy


def _summary(result: dict[str, Any]) -> str:
    half, optimal, episodes = result["interval"], result["optimal_return"], result["episodes"]
    lines = [
        f"Return      {result['return']:.4g}"
        + ("" if half is None else f" ± {half:.2g} (95% interval over episodes)"),
        *([] if optimal is None else [f"Optimal     {optimal:.4g}"]),
        f"Episodes    {episodes:,}, of {result['steps'] / episodes:.4g} steps on average",
    ]
    return "\n".join([*lines, *(f"Warning     {warning}" for warning in result["warnings"])])


if __name__ == "__main__":
    main()
