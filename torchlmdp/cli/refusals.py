"""Turning what Hydra and the library refuse into a line or two, and a non-zero exit."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from torchlmdp.errors import InputError
from torchlmdp.runs.summary import printable

_EXTRAS = {
    "joblib": ("joblib", "hydra-joblib-launcher"),
    "submitit_local": ("slurm", "hydra-submitit-launcher"),
    "submitit_slurm": ("slurm", "hydra-submitit-launcher"),
}


_FULL_ERROR = "HYDRA_FULL_ERROR"
_WANTS_TRACEBACKS = os.environ.get(_FULL_ERROR) == "1"


@contextmanager
def plain_refusals() -> Iterator[None]:
    """HYDRA_FULL_ERROR=1 brings the tracebacks back."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    given = os.environ.get(_FULL_ERROR, "0")
    os.environ[_FULL_ERROR] = "1"  # Or Hydra prints the error in its own words.
    try:
        yield
    except (InputError, HydraException, OmegaConfBaseException, OSError) as error:
        if _WANTS_TRACEBACKS:
            raise
        print(f"Error: {_explain(error)}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        os.environ[_FULL_ERROR] = given


def unknown_setting(key: str, known: Iterable[str]) -> str:
    """`key` is dotted, and `known` holds the names that its last part could be."""
    parent, dot, name = key.rpartition(".")
    key = printable(key)  # A no-break space in front of a key is otherwise invisible.
    known = [other for other in known if other not in ("_target_", "hydra")]
    if close := get_close_matches(name, known, n=1):
        return f"{key} is not a setting. Did you mean {parent}{dot}{close[0]}?"
    return f"{key} is not a setting. {parent or 'The top level'} has: {', '.join(known) or 'none'}."


def unknown_choice(group: str, name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, n=1))
    return f"{group}={name} is not found.{hint} The choices are: {', '.join(known)}."


def _explain(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MissingConfigException):
        return _missing_config(error)
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override} cannot be read. Write key=value, and put a value that has special "
            "characters in two pairs of quotes, as in \"key='a (b)'\"."
        )
    if isinstance(error, OSError):
        return f"{error}. Check that path, or choose another folder."
    added = re.search(r"To append to your config use (\+.*)", str(error))
    if added and isinstance(cause, OmegaConfBaseException):
        key = str(cause.full_key)
        if ".kwargs." in key or not cause.parent_node:
            return f"{key} is a new key, which needs a plus sign: {added[1]}"
        return unknown_setting(key, cause.parent_node or ())
    if "Ambiguous value for argument" in str(error):
        return f"{str(error).splitlines()[0]}. Add -m to sweep, or put a list in [brackets]."
    reason = f": {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return " ".join(str(error).split()) + reason


def _missing_config(error: MissingConfigException) -> str:
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    if group == "hydra/launcher" and name in _EXTRAS:
        extra, package = _EXTRAS[name]
        return f"hydra/launcher needs the '{extra}' extra. Run: pip install {package}"
    if group.startswith("exp/"):
        return f"In the defaults of an experiment, write '- override /{group[4:]}: {name}'."
    if not error.options:
        file = str(error.missing_cfg_file).removesuffix(".yaml")
        return f"{file}.yaml is not found. Check the name, and --config-dir."
    if group == "env" and re.search(r"-v\d+$", name):
        return f"env={name} is not found. For Gymnasium's, use env=gym env.id={name}."
    where = f"\nA file of your own goes in DIR/{group}/{name}.yaml, with --config-dir DIR."
    return unknown_choice(group, name, error.options) + where
