"""A DataFrame's columns as numbers, flags or labels. Each refusal names a row or a cell."""

import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from torchlmdp.envs.columns import CONSTANT, as_array, category, require_one_spelling
from torchlmdp.envs.labels import Label
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require

MOST_LABELS = 1000
_FEW_LABELS = 20  # More values than this with a unit, as in "12 kg", are measurements.
_SIGNS = r"[-+−–(<>~'$€£¥₹\s]*"
_NUMBER = rf"{_SIGNS}[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?[-)%$€£¥₹\s]*"
_QUANTITY = rf"([a-z]{{3}}\s)?{_NUMBER}[a-z°µ/²³]{{0,5}}\s*"
_TIME = r"\s*(\d{4}-\d\d-\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?:\d\d:\d\d).*"
_FLAGS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}
_AS_LABELS = "If they are labels as they stand, give the column the dtype 'category'."


def refuse_rows(table: Any, rows: np.ndarray, problem: str) -> None:
    """Name the first of `rows`, a mask over a DataFrame or a Series, if there is one."""
    if rows.any():
        raise InputError(f"The row {table.index[rows][0]} {problem}.")


def missing(column: Any) -> np.ndarray:
    """Which cells are NaN, None or blank text."""
    absent = column.isna().to_numpy()
    if column.dtype.kind != "O" or column.dtype == "category":
        return absent
    return absent | np.array([isinstance(cell, str) and not cell.strip() for cell in column], bool)


def typed(column: Any) -> Any:
    """A column of objects that are all numbers, such as `Decimal`s, as a column of numbers."""
    column = column.infer_objects()
    if column.dtype == object and all(map(_is_number, column)):
        return column.astype("float64")
    return column


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Real | Decimal) and not isinstance(cell, Enum)


def numbers(column: Any, needed: np.ndarray) -> np.ndarray:
    """Float64, and finite in the rows that are `needed`."""
    import pandas as pd

    require(column.dtype.kind not in "mM", f"The column {column.name} holds times, not numbers.")
    parsed = pd.to_numeric(column, errors="coerce")
    unread = parsed.isna().to_numpy() & ~missing(column)
    if unread.any():
        cell = column[unread].iloc[0]
        refuse_rows(column, unread, f"has the {column.name} {cell!r}, which is not a number")
    values = as_array(parsed).astype(np.float64)
    problem = f"has no finite {column.name}. Fill or mend it"
    refuse_rows(column, needed & ~np.isfinite(values), problem)
    return values


def flags(column: Any, needed: np.ndarray) -> np.ndarray:
    """Booleans, from those or from 1 and 0, true and false, or yes and no."""
    absent = missing(column)
    refuse_rows(column, needed & absent, f"has no {column.name}. Fill it with true or false")
    if column.dtype.kind not in "biuf":
        column = column.astype(str).str.strip().str.lower().map(_FLAGS)
    values = np.where(absent, 0, as_array(column))
    problem = f"has a {column.name} that is neither true nor false"
    refuse_rows(column, ~np.isin(values, (0, 1)), problem)
    return values == 1


def labels(column: Any, as_label: Callable[[Any], Label] = category) -> list[Label]:
    """The values that occur, in the order of their categories or else sorted."""
    import pandas as pd

    require(
        column.dtype != object or column.map(pd.api.types.is_hashable).all(),
        f"The column {column.name} holds lists or other objects, not one number or label a row.",
    )
    categories = column.astype("category").cat.remove_unused_categories().cat.categories
    found = [as_label(label) for label in categories]
    require_spelled_alike(column, found)
    return found


def require_spelled_alike(column: Any, values: Any) -> None:
    """Refuse a column of text whose distinct `values` are spellings of one another."""
    if column.dtype.kind == "O" and column.dtype != "category":
        remedy = (
            f"Make them one, as with .str.normalize('NFKC').str.strip().str.lower(). {_AS_LABELS}"
        )
        require_one_spelling(f"The column {column.name}", values, remedy)


def column_layout(frame: Any) -> ObservationSpec:
    """Booleans are bits, text and categories are Discrete, and other columns are numbers."""
    if not len(frame.columns):
        frame = frame.assign(**{CONSTANT: True})
    bounds, dtypes, categories = zip(*(_entry(frame[name]) for name in frame.columns), strict=True)
    low, high = torch.tensor(np.array(bounds, dtype=np.float64)).T
    return replace(
        ObservationSpec.of(spaces.MultiBinary(len(bounds))),
        dtype=torch.from_numpy(np.empty(0, np.result_type(*dtypes))).dtype,
        low=low.clone(),
        high=high.clone(),
        categorical=torch.tensor([each is not None for each in categories]),
        columns=[str(name) for name in frame.columns],
        labels=list(categories),
        column_types=[
            "ordered" if getattr(frame[name].dtype, "ordered", False) else np.dtype(dtype).name
            for name, dtype in zip(frame.columns, dtypes, strict=True)
        ],
    )


def _entry(column: Any) -> tuple[tuple[float, float], Any, list[Label] | None]:
    """The bounds, the dtype and any labels of one observation column."""
    name = column.name
    refuse_rows(column, missing(column), f"has no {name}. Fill it, or leave that column out")
    column = typed(column)
    kind = column.dtype.kind
    require(kind not in "mM", _holds_times(name))
    if kind == "b":
        return (0, 1), bool, None
    if kind in "iu":
        return (column.min(), column.max()), np.int64, None
    if kind == "f":
        values = as_array(column)
        refuse_rows(column, np.isinf(values), f"has an infinite {name}. Mend it")
        bits = np.isin(values, (0, 1)).all()
        return (0, 1) if bits else (-np.inf, np.inf), values.dtype, None
    if column.dtype != "category":
        _require_categorical(column)
    found = labels(column)
    return (0, len(found) - 1), np.int64, found


def _require_categorical(column: Any) -> None:
    """Refuse text that stands for numbers or times, or that only identifies its row."""
    texts = column.astype(str).unique().tolist()

    def matching(pattern: str) -> list[str]:
        return list(filter(re.compile(pattern, re.IGNORECASE).fullmatch, texts))

    require(2 * len(matching(_TIME)) < len(texts), _holds_times(column.name))
    numeric = matching(_QUANTITY if len(texts) > _FEW_LABELS else _NUMBER)
    if 2 * len(numeric) >= len(texts):
        clean = set(matching(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*"))
        cell = next((text for text in texts if text not in clean), texts[0])
        row = column.index[(column.astype(str) == cell).to_numpy()][0]
        raise InputError(
            f"The column {column.name} holds numbers as text, with {cell!r} in row {row}. Convert "
            f"them, as with read_csv's thousands=, decimal= or na_values=. {_AS_LABELS}"
        )
    require(
        len(texts) <= min(MOST_LABELS, max(len(column) // 2, 64)),
        f"The column {column.name} is text with {len(texts):,} different values. If they only "
        f"identify a row, leave the column out. {_AS_LABELS}",
    )


def _holds_times(name: Any) -> str:
    return f"The column {name} holds times. Convert it to numbers, or leave it out."
