"""The settings with which a stored run goes on."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from torchlmdp.cli.arguments import key_of
from torchlmdp.cli.build import as_text, checked_budget, resolved
from torchlmdp.errors import require
from torchlmdp.runs import storage
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.storage import BUDGETS, FREE_ON_RESUME, GROUPS, flat


def resumed_config(folder: Path, composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """The stored config. Overrides and edits may change its budget, or choose where it runs."""
    config = Checkpoint(folder).config()
    stored = flat(config)
    if (folder / storage.CONFIG).exists():
        edited = flat(storage.read_config(folder))
        for key in [key for key in edited if not repeats(edited[key], stored.get(key))]:
            _change(config, key, edited[key], f"Undo its edit in {folder / storage.CONFIG}")
    typed = list(map(key_of, overrides))
    for key in typed:
        kept = OmegaConf.create(as_text(config))
        affected = [group for group in GROUPS if composed[group]] if key == "exp" else [key]
        if not all(repeats(_at(composed, each), _at(kept, each)) for each in affected):
            _change(config, key, _at(composed, key), "Leave it out")
    # A budget in the other unit replaces the stored one, which would otherwise cut it short.
    for key, other in (BUDGETS, BUDGETS[::-1]):
        newly_set = stored[key] is None and config[key] is not None
        if newly_set and other not in typed and config[other] == stored[other]:
            config[other] = None
    return config | checked_budget(config)


def repeats(typed: Any, stored: Any) -> bool:
    """Whether two settings agree, but for `workers` and keys that the stored run lacks."""
    if isinstance(typed, dict) and isinstance(stored, dict):
        keys = stored.keys() - {"workers"} if "_target_" in stored else stored.keys() | typed.keys()
        return all(repeats(typed.get(key), stored.get(key)) for key in keys)
    return typed == stored or repr(typed) == repr(stored)  # A NaN equals nothing.


def _at(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key)
    return resolved(value) if OmegaConf.is_config(value) else value


def _change(config: dict[str, Any], key: str, value: Any, remedy: str) -> None:
    require(
        key in (*BUDGETS, *FREE_ON_RESUME),
        f"{key} cannot change when a run is resumed. {remedy}, or start a new run.",
    )
    if key == "env.workers":
        config["env"]["workers"] = value
    elif key != "resume":
        config[key] = value
