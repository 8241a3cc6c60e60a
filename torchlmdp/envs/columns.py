"""Reading named columns, such as a pandas DataFrame's, without importing pandas."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchlmdp.errors import InputError, require

Label = str | int | float | bool

UNKNOWN = -1  # The code of a category that is not among a column's labels.
CONSTANT = "(constant)"  # The only column of a log that has no context. It is always 1.


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def column_names(values: Any) -> list[str] | None:
    """A DataFrame's column names, unless they are only positions."""
    if not is_frame(values):
        return None
    positions = len(values.columns) and not any(isinstance(name, str) for name in values.columns)
    return None if positions else [str(name) for name in values.columns]


def as_array(values: Any) -> np.ndarray:
    """A copy of an array, a sparse matrix, or a DataFrame or Series whose types may be mixed."""
    array = np.array(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype == object and hasattr(values, "iloc"):
        return np.where(values.isna(), np.nan, array).astype(np.float64)
    return array


def plain(label: Any) -> Label:
    """A label as a stored file can hold it. An interval or a date becomes its text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if type(label) in (str, int, float, bool) else str(label)


def is_missing(value: Any) -> bool:
    """Whether a cell is None, NaN, pandas' NA or NaT, or blank text."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or str(value).lower() in ("nan", "<na>", "nat")


def spelling(label: Any) -> str:
    """What is left of a label without case, spaces, a final full stop and idle zeros."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    text = re.sub(r"[\s\u200b\ufeff]", "", text).removesuffix(".")
    number = re.fullmatch(r"0*(\d+)(\.0*)?", text)
    return number[1] if number else text


def require_one_spelling(name: str, labels: Iterable[Any], remedy: str) -> None:
    """Refuse distinct `labels` that are probably one, such as "Call" and "call "."""
    groups: dict[str, list[Any]] = {}
    for label in labels:
        groups.setdefault(spelling(label), []).append(label)
    for group in groups.values():
        if len(group) > 1:
            raise InputError(f"{name} has the spellings {group}. {remedy}")


def codes(name: str, values: Any, labels: Sequence[Label]) -> np.ndarray:
    """Each value's index among `labels`, or `UNKNOWN` for a new category."""
    indices = {label: index for index, label in enumerate(labels)}
    values = values.tolist() if hasattr(values, "tolist") else values
    found = {value: indices.get(plain(value), UNKNOWN) for value in dict.fromkeys(values)}
    if new := [value for value, index in found.items() if index == UNKNOWN]:
        _require_new_categories(name, new, labels)
    return np.array([found[value] for value in values], dtype=np.int64)


def _require_new_categories(name: str, values: list[Any], labels: Sequence[Label]) -> None:
    """Refuse values that are missing, respell one of `labels`, or are of another type than all."""
    spellings = {spelling(label): label for label in labels}
    are_text = {isinstance(label, str) for label in labels}
    for value in values:
        require(not is_missing(value), f"{name} has a missing value. Fill it.")
        known = spellings.get(spelling(value))
        require(known is None, f"{name} has {value!r}, where the log had {known!r}. Spell it so.")
        if isinstance(plain(value), str) not in are_text:
            raise InputError(
                f"{name} has the {type(value).__name__} {value!r}, where the log had labels such "
                f"as {list(labels[:5])}. Convert it to their type."
            )


def by_name(
    table: Any, names: Sequence[str], labels: Sequence[Sequence[Label] | None] | None = None
) -> np.ndarray:
    """[B, len(names)]: those columns of a DataFrame or a mapping, with labels as their codes."""
    keys = {str(key): key for key in table.keys()}  # noqa: SIM118  A Series yields its values.
    if list(names) == [CONSTANT]:
        lengths = [len(table[key]) for key in keys.values() if np.ndim(table[key])]
        return np.ones((len(table) if is_frame(table) else min(lengths, default=1), 1), bool)
    missing = [name for name in names if name not in keys]
    require(not missing, f"The columns {missing[:10]} are missing. Columns are matched by name.")
    arrays = []
    for name, categories in zip(names, labels or [None] * len(names), strict=True):
        column = table[keys[name]]
        column = column if np.ndim(column) else [column]
        require(np.ndim(column) == 1, f"The column {name} must be there once, with a value a row.")
        if categories is not None:
            arrays.append(codes(f"The column {name}", column, categories))
            continue
        try:
            array = as_array(column)
            require(array.dtype.kind not in "mM", "it holds times")
            arrays.append(array if array.dtype.kind in "biuf" else array.astype(np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The column {name} must hold numbers: {error}") from error
    return np.stack(arrays, 1)
