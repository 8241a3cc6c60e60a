"""Reading named columns, such as a pandas DataFrame's, without importing pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchlmdp.errors import InputError, require

Label = str | int | float | bool


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def column_names(values: Any) -> list[str] | None:
    """A DataFrame's column names, unless they are only positions."""
    if not is_frame(values) or not any(isinstance(name, str) for name in values.columns):
        return None
    return [str(name) for name in values.columns]


def as_array(values: Any) -> np.ndarray:
    """A copy of an array, a sparse matrix, or a DataFrame or Series whose types may be mixed."""
    array = np.array(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype == object and hasattr(values, "iloc"):
        return values.astype("Float64").to_numpy(np.float64, na_value=np.nan, copy=True)
    return array


def plain(label: Any) -> Label:
    """A label as a stored file can hold it. An interval or a date becomes its text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if type(label) in (str, int, float, bool) else str(label)


def codes(name: str, values: Any, labels: Sequence[Label]) -> np.ndarray:
    """Each value's place among `labels`."""
    places = {label: place for place, label in enumerate(labels)}
    values = values.tolist() if hasattr(values, "tolist") else values
    found = {value: places.get(plain(value)) for value in dict.fromkeys(values)}
    for value, place in found.items():
        require(place is not None, f"{name} has the value {value!r}, not one of {list(labels)}.")
    return np.array([found[value] for value in values], dtype=np.int64)


def by_name(
    table: Any, names: Sequence[str], labels: Sequence[Sequence[Label] | None] | None = None
) -> np.ndarray:
    """[B, len(names)]: those columns of a DataFrame or a mapping, with labels as their places."""
    keys = {str(key): key for key in table.keys()}  # noqa: SIM118  A Series yields its values.
    missing = [name for name in names if name not in keys]
    require(not missing, f"The columns {missing[:10]} are missing. Columns are matched by name.")
    arrays = []
    for name, own in zip(names, labels or [None] * len(names), strict=True):
        column = table[keys[name]]
        column = column if np.ndim(column) else [column]
        require(np.ndim(column) == 1, f"The column {name} must be there once, with a value a row.")
        if own is not None:
            arrays.append(codes(f"The column {name}", column, own))
            continue
        try:
            array = as_array(column)
            arrays.append(array if array.dtype.kind in "biuf" else array.astype(np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The column {name} must hold numbers: {error}") from error
    return np.stack(arrays, 1)
