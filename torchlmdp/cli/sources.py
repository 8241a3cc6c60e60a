"""Reading users' YAML files, however their editor saved them."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchlmdp.cli import CONF
from torchlmdp.cli.arguments import key_of
from torchlmdp.errors import InputError, require


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's reader ignores `# @package` after a byte-order mark, a comment or `---`.

    The name stays Hydra's, since its registry refuses a second name for the same scheme.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.exists():
            return super().load_config(config_path)
        try:
            text = yaml.reader.Reader(file.read_bytes()).buffer.strip("\ufeff\0")
            config = OmegaConf.create(text)
        except yaml.reader.ReaderError as error:
            raise InputError(
                f"{file} has a character that cannot be read, at position {error.position}. "
                "Save it as plain text in UTF-8."
            ) from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else "?"
            hint = " Replace its tabs and no-break spaces." if re.search("[\t\xa0]", text) else ""
            raise InputError(
                f"{file} is not valid YAML at line {line}: {error.problem}.{hint}"
            ) from error
        except (OmegaConfBaseException, AssertionError) as error:
            raise InputError(
                f"{file} must hold settings, as 'key: value' lines. {error}"
            ) from error
        require(OmegaConf.is_dict(config), f"{file} must hold settings, as 'key: value' lines.")
        require(
            OmegaConf.is_list(config.get("defaults", OmegaConf.create([]))),
            f"{file} must list its defaults, each after a dash, as in '- override /algo: poem'.",
        )
        experiment = config_path.startswith("exp/")
        require(len(config) or not experiment, f"{file} is empty. Give it at least one setting.")
        header = re.search(r"(?:^|\r)\s*#\s*@package\s+(\S+)", text, re.MULTILINE)
        # An experiment has no other sensible package.
        package = header[1] if header else "_global_" if experiment else None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


def use_tolerant_reader() -> None:
    """A sweep's workers inherit this through Hydra's pickled state."""
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource


def episodes_were_given(config_name: str, overrides: list[str]) -> bool:
    """Whether the user set `episodes`, rather than an algorithm's file or a built-in preset."""
    loader: Any = GlobalHydra.instance().config_loader()
    for entry in loader.compute_defaults_list(config_name, overrides, RunMode.RUN).defaults:
        path = entry.config_path.removesuffix(".yaml")
        if not path.startswith(("algo/", "hydra/")):
            file = OmegaConf.to_container(loader.repository.load_config(path).config)
            assert isinstance(file, dict)
            # A preset that sets both budgets means both.
            chosen = not (CONF / f"{path}.yaml").exists() or file.get("steps")
            if chosen and file.get("episodes", MISSING) != MISSING:
                return True
    return "episodes" in map(key_of, overrides)
