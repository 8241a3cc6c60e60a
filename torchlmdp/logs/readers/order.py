"""The order of a DataFrame's rows within their episodes, and each row's step."""

from typing import Any, NamedTuple

import numpy as np

from torchlmdp.errors import InputError, require
from torchlmdp.logs.readers import cells

_JITTER = 0.15  # How far a regular interval may be from a whole number of the usual one.


class Order(NamedTuple):
    """A frame's rows by episode and then by time. The other fields follow that order."""

    rows: np.ndarray  # Their positions in the frame.
    episodes: np.ndarray  # Counted from 0.
    steps: np.ndarray  # From each episode's first row. They skip where rows are missing.
    delays: np.ndarray  # The steps from the log's earliest start to that of the row's episode.


def last_rows(episodes: np.ndarray) -> np.ndarray:
    return np.diff(episodes, append=-1) != 0


def read_order(frame: Any, episode: list[Any], step: Any) -> Order:
    """`episode` and `step` name columns. Without an `episode`, each row is one."""
    for name in [*episode, *([] if step is None else [step])]:
        cells.refuse_rows(frame, cells.missing(frame[name]), f"has no {name}. Drop or mend it")
    rows = episodes = np.arange(len(frame))
    if episode:
        episodes = frame.groupby(episode, observed=True).ngroup().to_numpy()
    for name in episode:
        cells.require_spelled_alike(frame[name], frame[name].unique())
    if episodes.max() == len(frame) - 1:
        return Order(episodes.argsort(), rows, rows * 0, rows * 0)
    require(
        step is not None,
        f"Name the column that orders each episode's rows in step=, from {list(frame.columns)}. "
        "If they are oldest first already, number them with "
        f"frame.assign(step=frame.groupby({episode}).cumcount()).",
    )
    times, are_dates = _times(frame[step])
    rows = np.lexsort((times, episodes))
    episodes, times = episodes[rows], times[rows]
    repeated = ~last_rows(episodes) & (np.roll(times, -1) == times)
    problem = f"has the same {step} as another in its episode. Check episode=, or drop one"
    cells.refuse_rows(frame[step].iloc[rows], repeated, problem)
    return Order(rows, episodes, *_steps(times, episodes, step, are_dates))


def true_steps(order: Order, terminated: np.ndarray) -> np.ndarray:
    """Each row's step, counted from a start that the episodes share, if they do.

    They do if one of them spans the whole log, and most start together or end at one deadline.
    An episode that starts later then lacks its first rows.
    """
    shared, last = order.steps + order.delays, last_rows(order.episodes)
    if shared.max() > order.steps.max():
        return order.steps
    start_together = (order.delays[last] == 0).mean() > 0.5
    end_together = (terminated & (shared == shared.max()))[last].mean() > 0.5
    return shared if start_together or end_together else order.steps


def _times(column: Any) -> tuple[np.ndarray, bool]:
    """The column as numbers from 0, and whether it held dates or durations."""
    import pandas as pd

    column = cells.typed(column)
    if column.dtype == "category":
        column = column.cat.codes if column.cat.ordered else cells.typed(column.astype(object))
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.astype("int64")
    if column.dtype.kind == "O":
        text = column.astype(str).str.strip()  # A `datetime.date` is written as an ISO date.
        if text.str.match(r"\d{4}-\d\d").any():
            parsed = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        elif text.str.fullmatch(r"\d\d:\d\d:\d\d(\.\d+)?").all():
            parsed = pd.to_timedelta(text)
        else:
            parsed = pd.to_numeric(text, errors="coerce")
        if (unread := parsed.isna().to_numpy()).any():
            raise InputError(
                f"The column {column.name} has {column[unread].iloc[0]!r}, which is neither a "
                "number nor an ISO date. Convert it with pandas.to_datetime and its format=."
            )
        column = parsed
    if column.dtype.kind in "mM":
        return (column - column.min()).to_numpy().astype(np.int64), True
    cells.numbers(column, np.ones(len(column), bool))
    values = column.to_numpy(np.int64 if column.dtype.kind in "biu" else np.float64)
    return values - values.min(), False


def _steps(
    times: np.ndarray, episodes: np.ndarray, name: Any, are_dates: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`Order.steps` and `Order.delays`. Times that keep no regular pace only order the rows."""
    firsts = np.flatnonzero(np.diff(episodes, prepend=-1))[episodes]
    inner = ~last_rows(episodes)[:-1]
    ranks = np.arange(len(times)) - firsts
    intervals = np.diff(times)[inner]
    unit = np.median(intervals[intervals < 1.5 * intervals.min()])
    if (np.abs(intervals / unit - np.rint(intervals / unit)) > _JITTER).mean() > 0.5:
        return ranks, ranks * 0
    strides, delays = np.rint(np.diff(times) / unit), np.rint(times[firsts] / unit)
    if are_dates:  # A date that no episode has, such as a Sunday, is not a step.
        calendar = np.unique(np.rint(times / unit), return_inverse=True)[1]
        strides = np.minimum(strides, np.maximum(np.diff(calendar), 1))
        delays = calendar[firsts]
    elapsed = np.append(0, np.where(inner, strides, 0).cumsum()).astype(np.int64)
    steps, unbroken = elapsed - elapsed[firsts], (strides[inner] == 1).mean()
    is_counter = name == "step" and not are_dates
    if unbroken > (0.1 if is_counter else 0.5) or steps.max() == ranks.max():
        return steps, delays.astype(np.int64)
    require(
        unbroken <= 0.25 and not is_counter,
        f"The column {name} skips between {1 - unbroken:.0%} of consecutive rows. If rows are "
        "missing, give each its number in a column named step. If none are, number them with "
        f"frame.assign(step=frame.groupby(episode)[{name!r}].rank()), and use that as step=.",
    )
    return ranks, ranks * 0
