"""A finished run of either POEM, rebuilt to plan for new rewards."""

import os
from pathlib import Path
from typing import Any, NoReturn

import torch

from torchlmdp import files
from torchlmdp.envs.base import Environment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.runs import storage
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.serialization import rebuild


class _Absent(Environment):
    """The spaces of an environment that is not there."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    def reset(self, *_: Any) -> NoReturn:  # type: ignore[override]
        raise InputError("A loaded planner has no environment. Resume the run to explore more.")

    step = reset  # type: ignore[assignment]


def load_planner(run_dir: str | os.PathLike[str]) -> Any:
    """The `POEM` or `DiscountedPOEM` of a finished run, on the CPU, for its `plan` and `cover`.

    It needs the run's checkpoint, and no environment. As a resume does, it imports the classes that
    the run's settings name.
    """
    from torchlmdp.cli.build import build_algorithm  # Hydra is slow to import.

    folder = Path(run_dir)
    checkpoint = Checkpoint(folder)
    config = checkpoint.config() | {"device": "cpu"}
    require(storage.finished(folder), f"{folder} is not finished. Resume it first.")
    require(checkpoint.exists(), f"{folder} no longer has its checkpoint, which holds the data.")
    refusal = f"{folder} cannot plan for a new reward. Use algo=poem or algo=poem_discounted."
    stored = files.load(folder / storage.POLICY, "policy")["policy"]["arguments"]
    require("spec" in stored, refusal)
    with torch.random.fork_rng([]):
        algorithm = build_algorithm(config, _Absent(rebuild(stored["spec"])))
    require(hasattr(algorithm, "plan"), refusal)
    algorithm.load_state_dict(checkpoint.load()[1])
    return algorithm
