"""A DataFrame's actions, and the masks that say which ones were legal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchlmdp.envs.labels import plain
from torchlmdp.errors import require
from torchlmdp.logs.actions import ActionSet, are_sparse
from torchlmdp.logs.readers import cells


def read_choices(column: Any, mask: Any) -> tuple[np.ndarray, ActionSet | None]:
    """The actions that were taken, and the set of them unless they are plain whole numbers."""
    problem = f"has no {column.name}, but is not the last row of a longer episode"
    cells.refuse_rows(column, cells.missing(column), problem)
    column = cells.typed(column)
    is_whole = column.dtype.kind in "iuf" and (column % 1 == 0).all()
    if is_whole:
        column = column.astype("int64")  # A missing value turns a column of integers into floats.
    if not isinstance(mask, Mapping):
        if is_whole and (mask is not None or not are_sparse(column.unique())):
            return column.to_numpy(), None
        require(
            mask is None,
            f"mask must be a dict from each action to its column, since the actions are labels, "
            f"such as {column.iloc[0]!r}.",
        )
    labels: list[Any] = cells.labels(column, plain)
    require(
        len(labels) <= cells.MOST_LABELS or column.dtype == "category",
        f"The column {column.name} has {len(labels):,} different actions. If they are amounts, "
        "give their bounds as action_space=gymnasium.spaces.Box(low, high, (1,)). If each is an "
        "action to learn about, give the column the dtype 'category'.",
    )
    if mask is not None:
        offered = [plain(action) for action in mask]
        lacking = [label for label in labels if label not in offered]
        require(not lacking, f"mask has no column for the actions {lacking[:10]}, only {offered}.")
        if is_whole and set(offered) == set(range(len(offered))):
            return column.to_numpy(), ActionSet(len(offered))
        labels += [action for action in offered if action not in labels]
        labels = sorted(labels) if all(isinstance(each, int) for each in labels) else labels
    return column.to_numpy(object), ActionSet.of(labels)


def read_masks(
    frame: Any, mask: Any, actions: ActionSet | None, acted: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """[rows, A], and the column of each action or the one column of lists."""
    if isinstance(mask, Mapping) and actions is not None:
        columns = {plain(action): name for action, name in mask.items()}
        mask = [columns[action] for action in actions.values()]
    if isinstance(mask, list | tuple):
        flags = [cells.flags(frame[name], acted) for name in mask]
        return np.stack(flags, 1), list(map(str, mask))
    given = frame[mask].notna().to_numpy() | acted
    lists = frame[mask][given].tolist()
    shapes = set(map(np.shape, lists))
    require(
        len(shapes) == 1 and len(min(shapes)) == 1,
        f"The column {mask} must hold a list in each row, with a 0 or a 1 for each action, and "
        f"starts with {lists[0]!r}. Lists that were saved as text need .map(ast.literal_eval).",
    )
    masks = np.ones((len(frame), *min(shapes)))
    masks[given] = np.stack(lists)
    return masks, [str(mask)]
