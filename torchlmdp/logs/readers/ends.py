"""Which of a DataFrame's episodes ended, and which were only cut short."""

from typing import Any

import numpy as np

from torchlmdp.errors import require
from torchlmdp.logs.readers import cells
from torchlmdp.logs.readers.order import Order, last_rows, true_steps

_HOW = (
    "Name the column that marks real ends in terminated=, and any that marks episodes cut short "
    "in truncated=. If every episode really ended say terminated=True, and if none did, "
    "terminated=False."
)


def read_ends(
    frame: Any, order: Order, acted: np.ndarray, terminated: Any, truncated: Any, unread: list[Any]
) -> np.ndarray:
    """Which rows terminate their episode. `frame` is in `order`, and `acted` rows have an action.

    `terminated` and `truncated` are each a column's name, a bool for every episode, or None.
    """
    last = np.zeros(len(frame), bool)
    last[acted] = last_rows(order.episodes[acted])
    ended = last if terminated is None else _marked(frame, terminated, order, acted, last)
    if truncated is None:
        cut = np.zeros_like(last)
    else:
        cut = _marked(frame, truncated, order, acted, last)

    # A column that marks every last row may say only that the episode is over, for either cause.
    is_vague = not isinstance(terminated, bool) and terminated != "terminated"
    unsaid = terminated is None or (truncated is None and is_vague and (ended == last).all())
    if unsaid and not isinstance(truncated, bool) and (acted & ~last).any():
        suspects = [name for name in unread if _marks_ends(frame[name], acted, last)]
        require(not suspects, f"The columns {suspects} may say how episodes end. {_HOW}")
        if terminated is None and truncated is None:
            lengths = true_steps(order, np.zeros_like(last))[last]
            require(
                len(lengths) > 1 and lengths.min() == lengths.max(),
                f"The frame does not show whether its episodes ended or were cut short. {_HOW} "
                f"The other columns are {unread}.",
            )
    if terminated is None or terminated is True or terminated == "done":
        return ended & ~cut
    require(
        not (is_vague and cut.any() and ended[cut].all()),
        f"Every row that is marked {truncated} is marked {terminated} too. If those episodes were "
        f"only cut short, clear {terminated} there. If they really ended, say truncated=False.",
    )
    return ended


def _marked(frame: Any, flag: Any, order: Order, acted: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The last decision of each episode that `flag` marks, there or in a row without an action."""
    if isinstance(flag, bool):
        return last & flag
    marked = cells.flags(frame[flag], acted)
    problem = f"is marked {flag}, but its episode goes on. Check episode= and step="
    cells.refuse_rows(frame, marked & acted & ~last, problem)
    return last & np.isin(order.episodes, order.episodes[marked])


def _marks_ends(column: Any, acted: np.ndarray, last: np.ndarray) -> bool:
    """Whether the column has one value while episodes go on, and another where some stop."""
    going_on = acted & ~last
    if column[going_on][:100].astype(str).nunique(dropna=False) > 1:
        return False
    values = column.astype(str).factorize()[0]
    return bool(np.ptp(values[going_on]) == 0 and np.ptp(values) > 0)
