"""Command-line words as users type them, put in the form that Hydra's grammar wants."""

import re
from os.path import exists, expanduser

from hydra.core.override_parser.types import Quote, QuotedString

_PATH_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir")
_ACCENTED_WORD = re.compile(r"[^\[\]{},]*[^\0-\x7f][^\[\]{},]*")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def escaped(text: str) -> str:
    """`text` with no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The overrides, and the options, which Hydra does not accept among them.

    Paths and accented words are quoted, so that their commas, brackets and accents are just text.
    """
    overrides: list[str] = []
    options: list[str] = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        key, equals, value = word.partition("=")
        if previous in ("--config-dir", "-cd") or word.startswith("-") or not equals:
            (overrides if word.startswith("~") else options).append(word)
        elif key in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"":
            named = escaped(value) if exists(expanduser(value)) else value
            overrides.append(f"{key}={quoted(named)}")
        elif re.search("['\"]", value) or value.startswith("{"):
            overrides.append(word)
        else:
            overrides.append(f"{key}={_ACCENTED_WORD.sub(lambda m: quoted(m[0].strip()), value)}")
    return overrides, options
