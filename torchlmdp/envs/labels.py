"""The user's own objects as actions, and how a stored file holds them without any code."""

from collections.abc import Iterator, Sequence
from enum import Enum, Flag
from typing import Any

import numpy as np

from torchlmdp.errors import require

Label = str | int | float | bool | Enum | tuple[Any, ...] | None


def plain(label: Any) -> Label:
    """The label of an action, without NumPy's types. One that no file can hold is refused."""
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, tuple) and not isinstance(label, Enum):
        parts = tuple(map(plain, label))
        return label if hasattr(label, "_fields") else parts
    require(
        label is None or isinstance(label, Enum) or type(label) in (str, int, float, bool),
        f"The action {label!r} is a {type(label).__name__}, which a stored file cannot hold. Use "
        "texts, numbers, enum members or tuples of those, as with str(action) or .astype(str).",
    )
    return label


def label_array(labels: Sequence[Label]) -> np.ndarray:
    """[A]: the labels, as objects unless they are all texts or all numbers of one type."""
    if {*map(type, labels)} in ({str}, {int}, {float}, {bool}):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def stored(label: Label) -> Any:
    """The label as plain data. An enum member is stored by its name and that of its class."""
    if isinstance(label, Enum):
        # A combination of flags has no name of its own.
        kind, member = type(label), label.value if isinstance(label, Flag) else label.name
        return {"module": kind.__module__, "enum": kind.__qualname__, "member": member}
    return [*map(stored, label)] if isinstance(label, tuple) else label


def restored(label: Any) -> Label:
    """The inverse of `stored`. Nothing is imported: an enum must be defined in this process."""
    if isinstance(label, list):
        return tuple(map(restored, label))
    if not isinstance(label, dict):
        return label
    name = label["member"]
    found = [
        kind
        for kind in _subclasses(Enum)
        if kind.__qualname__ == label["enum"]
        and (isinstance(name, int) or name in kind.__members__)
    ]
    require(
        found,
        f"The stored actions include {label['enum']}.{name}, of the module "
        f"{label['module']}, and files hold no code. Import or define that enum before loading.",
    )
    # A script may have become a module since, and a notebook may have defined the class again.
    kind = max(reversed(found), key=lambda each: each.__module__ == label["module"])
    return kind(name) if isinstance(name, int) else kind[name]


def _subclasses(kind: type[Enum]) -> Iterator[type[Enum]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
