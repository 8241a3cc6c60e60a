"""A sweep as a whole: stopping it, going on with it, and what to do when it ends."""

import signal
import sys
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchlmdp import files
from torchlmdp.cli.arguments import escaped, key_of, quoted
from torchlmdp.errors import require
from torchlmdp.runs.signals import STOP_SIGNALS
from torchlmdp.runs.storage import FREE_ON_RESUME, GROUPS, flat, read_text_file
from torchlmdp.runs.summary import dashboard_lines, resume_command, shell_word

RECORD = "multirun.yaml"  # Hydra's.
_SETTINGS = ".conf"  # The config files as they were when the sweep started.


class SweepNotices(Callback):
    """Runs in the process that launches a sweep."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir).resolve()
        command = resume_command(folder)
        settings = _config_files(config)
        # A sweep whose jobs were all refused leaves nothing but its record and its settings.
        if (folder / RECORD).exists() and set(folder.glob("*/")) - {folder / _SETTINGS}:
            stored = _binding(_record(folder)["overrides"]["task"])
            kept = _files_in(folder / _SETTINGS)
            edited = any(settings.get(name, text) != text for name, text in kept.items())
            if edited or stored != _binding(OmegaConf.to_container(config.hydra.overrides.task)):
                # Hydra would turn any other exception from a callback into a warning.
                sys.exit(
                    f"Error: hydra.sweep.dir {folder} already holds another sweep. Choose another "
                    f"folder, or go on with: {command}"
                )
        for name, text in settings.items():
            (folder / _SETTINGS / name).parent.mkdir(parents=True, exist_ok=True)
            files.write(folder / _SETTINGS / name, text)

        def stop(number: int, _frame: object) -> None:
            if config.hydra.launcher._target_.endswith("SlurmLauncher"):
                print(f"\n{_how_to_cancel(config)}", end="", file=sys.stderr)
            print(f"\nStopped. To go on: {command}", file=sys.stderr)
            raise SystemExit(128 + number)

        for number in STOP_SIGNALS:
            signal.signal(number, stop)
        print(dashboard_lines(folder))
        print(f"If this sweep is cut short, go on with: {command}", flush=True)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir).resolve()
        print(f"Report      python -m torchlmdp.report {shell_word(str(folder))}")
        print(dashboard_lines(folder))


def resumed_sweep(overrides: list[str], options: list[str]) -> tuple[list[str], list[str]]:
    """If `resume` names a sweep's folder, the words that launch that sweep again, into it."""
    given = [override for override in overrides if key_of(override) == "resume"]
    if not given:
        return overrides, options
    typed = OverridesParser.create().parse_override(given[-1]).value()
    folder = Path(str(OmegaConf.create({"resume": typed}).resume)).expanduser()
    if not (folder / RECORD).is_file():
        # Hydra composes the default environment, not the run's own, and that has no such key.
        return [f"++{o}" if o.startswith("env.workers=") else o for o in overrides], options
    added = [override for override in overrides if override not in given]
    for key in map(key_of, _binding(added)):
        require(
            key.startswith("hydra"),
            f"{key} cannot change when a sweep is resumed. Leave it out, or start a new sweep.",
        )
    record, keys = _record(folder), set(map(key_of, added))
    replaced = {*keys, "hydra.sweep.dir"}
    if "hydra/launcher" in keys:  # The old launcher's settings would not suit the new one.
        replaced.add("hydra.launcher")
    stored = [
        override
        for override in record["overrides"]["task"] + record["overrides"]["hydra"]
        if not any(f"{key_of(override)}.".startswith(f"{key}.") for key in replaced)
    ]
    config_dirs = [
        f"--config-dir={source['path']}"
        for source in record["runtime"]["config_sources"]
        if source["provider"] == "command-line" and Path(source["path"]).is_dir()
    ]
    if (folder / _SETTINGS).is_dir():
        config_dirs.append(f"--config-path={(folder / _SETTINGS).resolve()}")
    return (
        [*stored, *added, f"hydra.sweep.dir={quoted(escaped(str(folder)))}"],
        ["--multirun", f"--config-name={record['job']['config_name']}", *config_dirs, *options],
    )


def swept_values(run: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The run's values of the keys that its sweep varies. A group's value is its class."""
    values = flat(config)
    values |= {key: values.get(f"{key}._target_", "").rpartition(".")[2] for key in GROUPS}
    varied = {key: values.get(key) for key in _varied_keys(run)}
    return {key: value for key, value in varied.items() if isinstance(value, str | int | float)}


def _varied_keys(run: Path) -> list[str]:
    """The keys that take several values in the sweep that holds `run`."""
    for folder in run.parents:
        if (folder / RECORD).is_file():
            record = _record(folder)
            listed = [
                f"{key}={value}" for key, value in (record["sweeper"].get("params") or {}).items()
            ]
            typed = OverridesParser.create().parse_overrides(listed + record["overrides"]["task"])
            return [each.key_or_group for each in typed if each.is_sweep_override()]
    return []


def _config_files(config: DictConfig) -> dict[Path, bytes]:
    """Each config file that a job might read. The first source that has a name wins."""
    sources: Any = OmegaConf.to_container(config.hydra.runtime.config_sources)
    folders = [Path(source["path"]) for source in sources if source["schema"] == "file"]
    return {name: text for each in reversed(folders) for name, text in _files_in(each).items()}


def _files_in(folder: Path) -> dict[Path, bytes]:
    # A --config-dir may be a whole project, so only the folders of groups are searched.
    patterns = ["*.yaml", *(f"{group}/**/*.yaml" for group in (*GROUPS, "exp", "hydra"))]
    found = [file for pattern in patterns for file in folder.glob(pattern) if file.name != RECORD]
    return {file.relative_to(folder): file.read_bytes() for file in found}


def _how_to_cancel(config: DictConfig) -> str:
    logs = Path(config.hydra.launcher.submitit_folder).parent
    jobs = " ".join(sorted({each.name.split("_")[0] for each in logs.glob("[0-9]*")}))
    return f"Slurm's jobs run on. Cancel them before you go on: scancel {jobs or 'JOB_ID'}"


def _record(folder: Path) -> dict[str, Any]:
    return read_text_file(folder / RECORD, yaml.safe_load, "hydra")["hydra"]


def _binding(overrides: Any) -> list[str]:
    return [each for each in overrides if key_of(each) not in FREE_ON_RESUME]
