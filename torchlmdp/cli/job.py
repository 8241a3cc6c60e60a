"""One Hydra job: a new run, or the rest of an earlier one."""

import sys
import traceback
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchlmdp.cli.build import build_algorithm, build_env, checked_config, with_choice
from torchlmdp.cli.refusals import plain_refusals
from torchlmdp.cli.resume import repeats, resumed_config
from torchlmdp.cli.sources import episodes_were_given
from torchlmdp.cli.sweep import swept_values
from torchlmdp.errors import InputError, whole
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.run import Run
from torchlmdp.runs.storage import BUDGETS, FREE_ON_RESUME, finished
from torchlmdp.runs.summary import closing_summary, resume_command, return_text


def run_job(composed: DictConfig) -> float:
    """Returns the final policy's return."""
    hydra = HydraConfig.get()
    runtime: Any = OmegaConf.to_container(hydra.runtime)  # Unresolved, since a path may hold `${`.
    made, sweeping = Path(runtime["output_dir"]), hydra.mode == RunMode.MULTIRUN
    resumed = composed.get("resume")
    folder = made if resumed is None else Path(str(resumed)).expanduser().resolve()
    name = f"#{hydra.job.num} {' '.join(hydra.overrides.task)}" if sweeping else ""
    try:
        result = _run(composed, folder, sweeping)
    except Exception as error:
        failure = _failure(error, folder)
        if sweeping:  # Hydra reports only the first failure, once the whole sweep has run.
            print(f"{name} failed: {failure}", file=sys.stderr, flush=True)
        with nullcontext() if sweeping else plain_refusals():
            raise InputError(failure) from error
    finally:
        with suppress(OSError):
            made.rmdir()  # Hydra made it in advance; a refused or resumed run leaves it empty.
    if sweeping:
        outcome = return_text(result["return"], result["optimal_return"])
        print(f"{name}: return {outcome}", *result["warnings"], sep="\n  Warning: ", flush=True)
    else:
        print(closing_summary(result, folder))
    return result["return"]


def _run(composed: DictConfig, folder: Path, sweeping: bool) -> dict[str, Any]:
    hydra, checkpoint = HydraConfig.get(), Checkpoint(folder)
    resume = composed.get("resume") is not None
    if resume:
        config = resumed_config(folder, composed, hydra.overrides.task)
    else:
        typed = hydra.job.config_name, OmegaConf.to_container(hydra.overrides.task)
        if composed.get("steps") is not None and not episodes_were_given(*typed):  # type: ignore
            composed.episodes = None
        config = checked_config(composed)
        # A sweep that is launched again, or a job that Slurm requeues, finds its own run here.
        if sweeping and (checkpoint.exists() or finished(folder)):
            stored = checkpoint.config()
            if resume := _is_same_job(config, stored):
                threads = config["threads"] or stored["threads"]
                if "workers" in config["env"]:
                    stored["env"]["workers"] = config["env"]["workers"]
                config = stored | {"device": config["device"], "threads": threads}
    launcher = hydra.launcher._target_ if sweeping else "BasicLauncher"
    # Parallel workers share the cores. The count is stored, since it can change the rounding.
    share = None if "Basic" in launcher else hydra.launcher.get("cpus_per_task") or 1
    threads = config["threads"] if config["threads"] is not None else share
    config["threads"] = torch.get_num_threads() if threads is None else whole("threads", threads)
    torch.set_num_threads(config["threads"])
    swept = swept_values(folder, config)
    with closing(build_env(config)) as env:
        if config.get("auto") is True:
            config = with_choice(config, env)
            print(config["auto"], file=sys.stderr, flush=True)
        monitor = Monitor(env)
        run = Run(folder, config, env, monitor, build_algorithm(config, monitor))
        # Joblib's workers share one terminal, where their bars would overwrite each other.
        return run.execute(
            resume, swept, show_bar="Joblib" not in launcher, show_address=not sweeping
        )


def _is_same_job(config: dict[str, Any], stored: dict[str, Any]) -> bool:
    """The stored run may since have been given another budget."""
    others = stored.keys() - {*FREE_ON_RESUME, *BUDGETS}
    if config.get("auto") is True and "auto" in stored:  # What it chose then stands.
        others -= {"auto", "featurizer", "algo"}
    return all(repeats(config.get(key), stored[key]) for key in others)


def _failure(error: Exception, folder: Path) -> str:
    if isinstance(error, InputError):
        return str(error)
    # Printed here, since an exception loses its traceback on the way back from a worker.
    traceback.print_exception(error)
    stands = Checkpoint(folder).exists()
    advice = f"\nThe last checkpoint stands. To go on: {resume_command(folder)}" if stands else ""
    return f"The run failed with {type(error).__name__}: {error}{advice}"
