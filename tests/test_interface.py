"""What was released stays: each public signature and config key in interface.json.

Running this file adds what is new to that list, and so freezes it. It changes no entry's meaning,
as it first checks the entries that are there.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import yaml

from torchlmdp.cli import CONF

LIST = Path(__file__).with_name("interface.json")
RELEASED = json.loads(LIST.read_text())
PACKAGES = ["", ".solvers", ".envs", ".features", ".heads", ".policies", ".algorithms"]
PACKAGES += [".evaluation", ".integrations", ".integrations.sb3", ".integrations.torchrl"]
# A method is public if the manual names it, or if it is how a module is called.
CODE = re.compile(r"```.*?```|`[^`]+`", re.S)


def parameters(function):
    """Names in order. `name=` has a default, and `*` comes before those that are keywords only."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=" * (each.default is not each.empty))
    return [word for word in words if word != "self"]


def signatures():
    manual = " ".join(page.read_text() for page in LIST.parents[1].glob("docs/*.md"))
    named = {"forward", *re.findall(r"\w+", " ".join(CODE.findall(manual)))}
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"torchlmdp{package}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = signature(value)
            for base in getattr(value, "__mro__", ()):
                for member in vars(base) if base.__module__.startswith("torchlmdp") else ():
                    if member in named and member[0] != "_":
                        found[f"{path}.{member}"] = signature(getattr(value, member))
    return found


def signature(value):
    """None for what is read rather than called."""
    is_error = isinstance(value, type) and issubclass(value, Exception)
    return " ".join(parameters(value)) if callable(value) and not is_error else None


def accepts(now, then):
    """Whether each call that suited the parameters `then` means the same to `now`."""

    def split(words):
        words = words.split()
        star = next((i for i, word in enumerate(words) if word[0] == "*"), len(words))
        return words[:star], [word for word in words[star:] if word != "*"]

    (old, old_keywords), (new, new_keywords) = split(then), split(now)
    return (
        [word.rstrip("=") for word in new[: len(old)]] == [word.rstrip("=") for word in old]
        and all({word, f"{word}="} & {*new, *new_keywords} for word in old + old_keywords)
        and all(
            word in old + old_keywords or word[-1] == "=" or word[0] == "*"
            for word in new + new_keywords
        )
    )


def config_keys():
    def keys(node, prefix=""):
        for key, value in node.items():
            if key not in ("defaults", "hydra"):
                yield prefix + key
                yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    files = {file.relative_to(CONF).as_posix(): file for file in CONF.rglob("*.yaml")}
    return {
        name: "" if name.startswith("exp/") else " ".join(keys(yaml.safe_load(file.read_bytes())))
        for name, file in files.items()
    }


def test_released_calls_still_work():
    broken = {}
    for path, then in RELEASED["signatures"].items():
        module, _, names = path.partition(":")
        value = importlib.import_module(module)
        for name in names.split("."):
            value = getattr(value, name)
        if then is not None and not accepts(signature(value), then):
            broken[path] = then, signature(value)
    assert not broken


def test_released_config_keys_are_still_there():
    now = config_keys()
    for name, keys in RELEASED["configs"].items():
        assert set(keys.split()) <= set(now[name].split()), name


@pytest.mark.parametrize(
    ("now", "works"),
    [
        ("a b= * c=", True),
        ("a= b= d= * e= c=", True),
        ("a b= c=", True),
        ("b= a= * c=", False),
        ("a b * c=", False),
        ("a * b= c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
    ],
)
def test_only_additions_with_defaults_are_accepted(now, works):
    assert accepts(now, "a b= * c=") == works


if __name__ == "__main__":
    test_released_calls_still_work()
    test_released_config_keys_are_still_there()
    current = {"signatures": RELEASED["signatures"] | signatures(), "configs": config_keys()}
    LIST.write_text(json.dumps(current, indent=1, sort_keys=True) + "\n")
