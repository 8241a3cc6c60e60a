"""The files of a run folder, apart from its checkpoint and its events."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from torchlmdp.errors import InputError, require
from torchlmdp.files import DAMAGED, load, require_file, require_known_format, save, storable, write
from torchlmdp.policies.base import Policy
from torchlmdp.runs.summary import resume_command
from torchlmdp.serialization import describe, rebuild

POLICY = "policy.pt"
COVERS = "covers.pt"
CHECKPOINT = "checkpoint"
CONFIG = "config.yaml"
RESULT = "result.json"
STATE = "state.pt"  # In the checkpoint.
EVENTS = "events.out.tfevents.{}.torchlmdp"
EARLIER = "earlier"  # The outcome of each budget that the run finished before it was given more.
UNFINISHED = "unfinished"  # Present while a run that has a result goes on to a larger budget.

GROUPS = ("env", "featurizer", "algo")  # The keys of a config that each name a class.
BUDGETS = ("episodes", "steps")
# These say where a run goes on, not what it is.
FREE_ON_RESUME = ("resume", "device", "threads", "env.workers")


def finished(folder: Path) -> bool:
    return (folder / RESULT).exists() and not (folder / UNFINISHED).exists()


def read_config(folder: Path) -> dict[str, Any]:
    return current_config(read_text_file(folder / CONFIG, yaml.safe_load, "featurizer"))


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    config = storable(config, folder / CONFIG)
    write(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())


def current_config(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config with today's keys. Format 1 had no budget of steps, and obeyed no mask."""
    if "steps" in stored:
        return stored
    gym = flat(stored).get("env._target_") == "torchlmdp.envs.GymEnvironment"
    env = {"env": {"action_mask": False} | stored["env"]} if gym else {}
    return stored | {"steps": None} | env


def flat(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted keys."""
    values: dict[str, Any] = {}
    for key, value in node.items():
        nested = isinstance(value, dict)
        values |= flat(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return values


def read_finished(folder: Path) -> dict[str, Any]:
    """A finished run's result, once its policy and covers have been found whole."""
    result = read_result(folder)
    load(folder / POLICY, "policy")
    if result.get("covers") or (folder / COVERS).exists():
        load(folder / COVERS, "covers")
    return result


def read_result(folder: Path) -> dict[str, Any]:
    result = read_text_file(folder / RESULT, json.loads, "format_version")
    require_known_format(folder / RESULT, result["format_version"])
    return result


def read_text_file(path: Path, parse: Callable[[bytes], Any], key: str) -> dict[str, Any]:
    require_file(path)
    try:
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(DAMAGED.format(path)) from error
    require(isinstance(content, dict) and key in content, DAMAGED.format(path))
    return content


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Store a policy in a file, or as the policy of an existing folder, for `load_policy`."""
    save(_policy_file(path), {"policy": describe(policy)})


def load_policy(path: str | os.PathLike[str], featurizer: nn.Module | None = None) -> Policy:
    """The policy of a run folder, or one stored by `save_policy`, on the CPU.

    If it was learned with a module of your own, pass an instance of that as `featurizer`. The
    instance is copied, and the copy gets the stored weights.
    """
    return rebuild(_results_file(_policy_file(path), "policy"), featurizer).eval()


def save_covers(covers: Mapping[int, Policy], folder: Path) -> None:
    save(folder / COVERS, {"covers": describe(dict(covers))})


def load_cover(
    run_dir: str | os.PathLike[str], step: int | None = None, featurizer: nn.Module | None = None
) -> Policy:
    """A finished run's cover of `step`, or its last: a mixture that reaches all it can there.

    Draw its members with `state = cover.start(episodes)`, and pass `state` to `act`.
    `featurizer` is as in `load_policy`.
    """
    folder = Path(run_dir)
    require(
        (folder / COVERS).exists() or not (folder / POLICY).exists(),
        f"{folder} holds no covers, because its algorithm builds none. Use algo=poem.",
    )
    covers = _results_file(folder / COVERS, "covers")
    step = max(covers) if step is None else step
    require(
        step in covers,
        f"step {step!r} has no cover. This run has them for steps {min(covers)} to {max(covers)}.",
    )
    return rebuild(covers[step], featurizer).eval()


def _results_file(path: Path, key: str) -> Any:
    require(
        path.exists() or not (path.parent / CHECKPOINT).is_dir(),
        f"{path} does not exist. If the run is not finished: {resume_command(path.parent)}",
    )
    return load(path, key)[key]


def _policy_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / POLICY if Path(path).is_dir() else Path(path)
