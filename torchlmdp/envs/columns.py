"""Reading named columns, such as a pandas DataFrame's, without importing pandas."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from torchlmdp.envs.actions import storable_dtype
from torchlmdp.envs.labels import Label
from torchlmdp.errors import InputError, require

UNKNOWN = -1  # The code of a category that is not among a column's labels.
CONSTANT = "(constant)"  # The only column of a log that has no context. It is always 1.


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


class _Columns(Mapping[Any, Any]):
    """The columns of a DataFrame, or of Arrow's table. Only those that are asked for are read."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._keys = frame, list(getattr(frame, "column_names", frame.columns))

    def __getitem__(self, key: Any) -> Any:
        return self._frame[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def as_table(values: Any) -> Mapping[Any, Any] | None:
    """The columns of anything that has keys for them, each under its key. Otherwise None.

    That is a DataFrame, a mapping, a structured array, one row such as a Series or a named tuple,
    or a list of rows. In a list, a DataFrame is one observation, with an entry for each cell.
    """
    if isinstance(values, Mapping):
        return values
    if isinstance(values, np.ndarray | np.void):
        return {name: values[name] for name in values.dtype.names} if values.dtype.names else None
    if hasattr(values, "columns"):
        return _Columns(values)
    if hasattr(values, "iloc"):  # A Series is a row if texts index it, and else the one column.
        return dict(values.items()) if any(isinstance(x, str) for x in values.index[:1]) else None
    if hasattr(values, "_asdict"):
        return values._asdict()
    if not isinstance(values, list | tuple) or not values or isinstance(values[0], list):
        return None
    if (first := _as_row(values[0])) is None:
        return None
    rows = [first, *(_as_row(row) or {} for row in values[1:])]
    return {key: [row[key] for row in rows] for key in first if all(key in row for row in rows)}


def _as_row(row: Any) -> Mapping[Any, Any] | None:
    if not is_frame(row):
        return as_table(row)
    names = [f"{name}[{place}]" for place in range(len(row)) for name in column_names(row) or ()]
    return dict(zip(names, row.to_numpy().flat, strict=False)) or None


def column_names(values: Any) -> list[str] | None:
    """The names of a table's columns, unless they are only positions."""
    table = as_table(values)
    if table is None or (table and not any(isinstance(key, str) for key in table)):
        return None
    return [str(key) for key in table]


def as_array(values: Any) -> np.ndarray:
    """A copy of an array, a tensor on any device, a sparse matrix, or a table of mixed types."""
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    array = np.array(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype == object and hasattr(values, "iloc"):
        return np.where(values.isna(), np.nan, array).astype(np.float64)
    return array.astype(storable_dtype(array.dtype), copy=False)


def category(label: Any) -> Label:
    """An observed label as a stored file holds it. An interval or a date becomes its text."""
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


class Labels(list[Label]):
    """A column's labels, which must not change. They are indexed once, as they may be very many."""

    @staticmethod
    def of(labels: Sequence[Label]) -> "Labels":
        return labels if isinstance(labels, Labels) else Labels(labels)

    @cached_property
    def indices(self) -> dict[Label, int]:
        return {category(label): index for index, label in enumerate(self)}

    @cached_property
    def spellings(self) -> dict[str, Label]:
        return {spelling(label): label for label in self.indices}

    def new(self, name: str, values: Iterable[Any]) -> list[Label]:
        """The categories among `values` that these lack.

        It refuses a value that is missing, respells a label, or is of another type than all.
        """
        found = [value for value in dict.fromkeys(values) if category(value) not in self.indices]
        for value in found:
            require(not is_missing(value), f"{name} has a missing value. Fill it.")
            known, is_text = self.spellings.get(spelling(value)), isinstance(category(value), str)
            require(
                known is None, f"{name} has {value!r}, where the log had {known!r}. Spell it so."
            )
            if not any(isinstance(label, str) == is_text for label in self.indices):
                raise InputError(
                    f"{name} has the {type(value).__name__} {value!r}, where the log had labels "
                    f"such as {[*self.indices][:5]}. Convert it to their type."
                )
        return [*dict.fromkeys(map(category, found))]

    def joined(self, name: str, values: Any) -> "Labels":
        """These, and then the `new` ones."""
        if not (new := self.new(name, _listed(values))):
            return self
        require_one_spelling(name, new, "Give each category one spelling.")
        labels = Labels(self + new)
        labels.indices = self.indices | {x: len(self) + place for place, x in enumerate(new)}
        labels.spellings = self.spellings | Labels(new).spellings
        return labels


def _listed(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else values


def codes(name: str, values: Any, labels: Sequence[Label]) -> np.ndarray:
    """Each value's index among `labels`, or `UNKNOWN` for a new category."""
    known, values = Labels.of(labels), _listed(values)
    found = {value: known.indices.get(category(value), UNKNOWN) for value in dict.fromkeys(values)}
    known.new(name, found)
    return np.array([found[value] for value in values], dtype=np.int64)


def by_name(
    table: Any, names: Sequence[str], labels: Sequence[Sequence[Label] | None] | None = None
) -> np.ndarray:
    """[B, len(names)]: those columns of a table, with labels as their codes."""
    given, table = table, as_table(table) or {}
    keys = {str(key): key for key in table}
    if list(names) == [CONSTANT]:
        lengths = [len(column) for column in table.values() if np.ndim(column)]
        return np.ones(
            (
                len(given)
                if is_frame(given) or isinstance(given, list)
                else min(lengths, default=1),
                1,
            ),
            bool,
        )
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
