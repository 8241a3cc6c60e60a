"""A log as a pandas DataFrame, with a row for each decision."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from torchlmdp.envs.columns import Label, as_array, by_name, codes, is_frame, plain
from torchlmdp.envs.outcomes import MASK
from torchlmdp.envs.spec import ObservationSpec
from torchlmdp.errors import InputError, require

# The columns that play a role without being named. As observations they would give it away.
_USUAL = {
    "step": ("step", "timestep", "t", "time", "timestamp"),
    "terminated": ("terminated", "terminal", "done"),
    "truncated": ("truncated",),
    "propensity": ("propensity",),
    "mask": (MASK,),
}
_MOST_LABELS = 1000
_MOST_NUMBERED = 64  # Actions that are larger numbers, such as doses, count as labels.


def read_frame(
    frame: Any, observations: Sequence[Any] | None, roles: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `LoggedData`, and its other attributes."""
    require(is_frame(frame), f"frame is a {type(frame).__name__}, not a pandas DataFrame.")
    require(len(frame), "frame is empty. Give at least one row.")
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        wanted = {*map(str, _listed(roles["episode"])), str(roles["step"]), *_USUAL["step"]}
        frame = frame.reset_index([name for name in levels if str(name) in wanted])
    require(
        _listed(roles["episode"]),
        "episode must name a column. If each row is an episode, add one that numbers the rows.",
    )
    require(frame.columns.is_unique, "frame has two columns of the same name. Rename one.")
    guessed = roles["step"] is None
    names, following = _settle_roles(frame, observations, roles)
    guessed = guessed and str(roles["step"]).lower() in ("t", "time")
    frame, episodes = _in_order(frame, _listed(roles["episode"]), roles["step"], guessed)

    # A last row without an action only shows where its episode arrived.
    idle = frame[roles["action"]].isna().to_numpy() & _lasts(episodes)
    rewards = _numbers(frame, roles["reward"], ~idle)
    _refuse(
        frame,
        idle & (np.nan_to_num(rewards) != 0),
        "has a reward but no action. Put each reward in the row of the action that earned it",
    )
    flags = {
        role: _flags(frame, roles[role], ~idle)
        for role in ("terminated", "truncated")
        if roles[role] is not None
    }
    acted = ~idle
    last = np.zeros(len(frame), bool)
    last[acted] = _lasts(episodes[acted])
    require(last.any(), f"The column {roles['action']} holds no action.")
    for role, flag in flags.items():
        problem = f"is marked {roles[role]}, but its episode goes on. Check episode= and step="
        _refuse(frame, flag & ~last & acted, problem)
        flags[role] = last & np.isin(episodes, episodes[flag])
    terminated = flags.get("terminated", last) & ~flags.get("truncated", np.zeros_like(last))
    if "terminated" in flags and str(roles["terminated"]).lower() != "done":
        terminated = flags["terminated"]

    if roles["step"] is not None and roles["step"] not in names:
        _warn_of_deadline(frame[roles["step"]], episodes, terminated)

    shown = acted | frame[names].notna().all(axis=1).to_numpy()
    later = None
    if following:
        arrived = acted & (~terminated | frame[following].notna().all(axis=1).to_numpy())
        later = frame.loc[arrived, following].set_axis(names, axis=1)
    space, seen = _observations(frame.loc[shown, names], later)
    places = shown.cumsum() - 1
    followed = ~_lasts(episodes) & np.roll(shown, -1)
    arrivals = places + followed
    if later is not None:
        stated = shown.sum() + arrived.cumsum() - 1
        both = arrived & followed
        _refuse(
            frame.iloc[both],
            ~np.isclose(seen[stated[both]], seen[arrivals[both]], rtol=1e-5).all(1),
            f"has a successor in {following[:3]} that is not its episode's next row. If rows are "
            "unsorted, give step=. If some are missing, give each unbroken run its own episode",
        )
        alone = arrived & ~followed
        arrivals[alone], followed = stated[alone], followed | arrived
    if observations is None:
        choices = frame[roles["action"]][acted].factorize()[0]
        _warn_of_hindsight(space, seen[places[acted]], choices, rewards[acted], episodes[acted])

    # Without a successor, a row can be used only where the clock ends its episode.
    steps = _steps(episodes)
    blind = acted & ~followed & ~terminated
    kept = acted & (~blind | (steps == steps[acted].max()))
    ends = np.zeros_like(last)
    ends[kept] = _lasts(episodes[kept])
    actions, labels = _actions(frame, roles["action"], kept, roles["mask"])
    arguments = {
        "observations": torch.from_numpy(seen[places[kept]]),
        "actions": actions,
        "rewards": rewards[kept],
        "next_observations": torch.from_numpy(seen[arrivals[kept]]),
        "terminated": terminated[kept],
        "truncated": ends[kept],
        "steps": steps[kept],
        "space": space,
    }
    if roles["propensity"] is not None:
        arguments["propensities"] = _numbers(frame, roles["propensity"], acted)[kept]
    attributes: dict[str, Any] = {"labels": labels, "blind": torch.from_numpy(blind[kept])}
    if roles["mask"] is not None:
        masks, attributes["mask_columns"] = _masks(frame, roles["mask"], labels, acted)
        arguments["masks"] = masks[kept]
        arguments["next_masks"] = (np.roll(masks, -1, 0) | _lasts(episodes)[:, None])[kept]
    return arguments, attributes


def _settle_roles(
    frame: Any, observations: Sequence[Any] | None, roles: dict[str, Any]
) -> tuple[list[Any], list[Any]]:
    """Fill in the usual `roles`. Returns the observation's columns, and any of its successor's."""
    lowered = {str(column).lower(): column for column in frame.columns}
    for role, usual in _USUAL.items():
        if roles[role] is None:
            roles[role] = next((lowered[name] for name in usual if name in lowered), None)
    successors = {
        column: lowered[name]
        for column in frame.columns
        for name in (f"next_{column}".lower(), f"{column}_next".lower())
        if name in lowered
    }
    names = _listed(observations)
    if observations is None:
        used = {*successors.values(), *(c for given in roles.values() for c in _listed(given))}
        names = [column for column in frame.columns if column not in used]
    for role, given in (*roles.items(), ("observations", names)):
        for column in _listed(given):
            if column not in frame.columns:
                raise InputError(
                    f"frame has no column {column!r}. Set {role}= from {list(frame.columns)[:30]}."
                )
    require(names, "frame has no column left for the observation. Name some in observations=.")
    return names, [successors[name] for name in names] if {*names} <= {*successors} else []


def column_layout(frame: Any) -> ObservationSpec:
    """Booleans are bits, text and categories are Discrete, and other columns are numbers."""
    import pandas as pd

    bounds: list[tuple[float, float]] = []
    labels, dtypes = [], []
    for name in frame.columns:
        column = frame[name].infer_objects()
        kind, own = column.dtype.kind, None
        require(
            kind not in "mM",
            f"The column {name} holds times. Give it as step=, turn it into numbers, or drop it.",
        )
        _refuse(frame, column.isna().to_numpy(), f"has no {name}. Fill it, or drop that column")
        if kind not in "biuf":
            require(
                column.map(pd.api.types.is_scalar).all() or column.dtype == "category",
                f"The column {name} holds lists or other objects. Give each number a column.",
            )
            own = _labels(column)
            require(
                len(own) <= min(_MOST_LABELS, max(len(frame) // 2, _MOST_NUMBERED)),
                f"The column {name} is text with {len(own):,} different values. If they are "
                "numbers, convert them. If they only identify a row, drop the column.",
            )
            bounds.append((0, len(own) - 1))
        elif kind == "f":
            _refuse(frame, np.isinf(as_array(column)), f"has an infinite {name}. Mend it")
            bits = column.isin((0, 1)).all()
            bounds.append((0, 1) if bits else (-np.inf, np.inf))
        else:
            bounds.append((0, 1) if kind == "b" else (column.min(), column.max()))
        labels.append(own)
        dtypes.append(as_array(column[:1]).dtype if kind in "bf" else np.dtype(np.int64))
    low, high = torch.tensor(np.array(bounds, dtype=np.float64)).T
    like = ObservationSpec.of(spaces.MultiBinary(len(labels)))
    return replace(
        like,
        dtype=torch.from_numpy(np.empty(0, np.result_type(*dtypes))).dtype,
        low=low.clone(),
        high=high.clone(),
        categorical=torch.tensor([own is not None for own in labels]),
        columns=[str(name) for name in frame.columns],
        labels=labels,
    )


def _observations(seen: Any, later: Any) -> tuple[ObservationSpec, np.ndarray]:
    import pandas as pd

    both = seen if later is None else pd.concat([seen, later])
    space = column_layout(both)
    return space, space.batch(both).numpy()


def _in_order(frame: Any, episode: list[Any], step: Any, guessed: bool) -> tuple[Any, np.ndarray]:
    """The rows by episode and then by time, and each one's episode, from 0.

    A `guessed` step column may be something else, such as a temperature or a duration.
    """
    import pandas as pd

    for column in *episode, *_listed(step):
        _refuse(frame, frame[column].isna().to_numpy(), f"has no {column}. Drop or mend it")
    episodes = frame.groupby(episode, observed=True).ngroup().to_numpy()
    times = np.arange(len(frame))
    if step is not None:
        column = frame[step].infer_objects()
        if pd.api.types.is_string_dtype(column) and column.str.match(r"\d{4}-\d\d-\d\d").all():
            column = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
            _refuse(frame, column.isna().to_numpy(), f"has a {step} that is no date")
        if column.dtype.kind in "mM":
            column, guessed = column - column.min(), False
        elif getattr(column.dtype, "ordered", False):
            column = column.cat.codes
        try:
            times = pd.to_numeric(column).to_numpy()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The column {step} is text, whose order is unknown. Convert it with "
                "pandas.to_datetime or pandas.to_numeric."
            ) from error
    order = np.lexsort((times, episodes))
    frame, episodes, times = frame.iloc[order], episodes[order], times[order]
    inner = ~_lasts(episodes)
    gaps = np.roll(times, -1) - times
    if step is not None:
        require(
            not guessed or (gaps[inner] == 1).all() or (np.diff(order)[inner[:-1]] > 0).all(),
            f"If the column {step} orders each episode's rows, say step={step!r}. If it is "
            "something to observe, rename it.",
        )
        problem = f"has the same {step} as another in its episode. Check episode=, or drop one"
        _refuse(frame, inner & (gaps == 0), problem)
        usual = np.isclose(gaps, gaps[inner].min() if inner.any() else 0)
        # In a log whose steps are mostly regular, a longer one is where a row was lost.
        if (inner & ~usual).any() and usual[inner].mean() > 0.5:
            warnings.warn(
                f"The {step} skips after the row {frame.index[inner & ~usual][0]}. If rows are "
                "missing, then rewards are too, and actions are credited with the wrong outcome.",
                stacklevel=4,
            )
    elif inner.any():
        numbered = frame.select_dtypes(["integer", "datetime", "datetimetz"]).dropna(axis=1)
        for name, column in [("the index", frame.index), *numbered.items()]:
            may_fall = column is not frame.index
            if column.dtype.kind in "iuM" and _orders(column.to_numpy(), episodes, may_fall):
                warnings.warn(
                    f"The rows of an episode are taken in the order given, but {name} suggests "
                    "another. If they are unsorted, name the column of their order in step=.",
                    stacklevel=4,
                )
                break
    return frame, episodes


def _orders(values: np.ndarray, episodes: np.ndarray, may_fall: bool) -> bool:
    """Whether `values` count each episode's rows, in another order than the one they are in."""
    order, inner = np.lexsort((values, episodes)), ~_lasts(episodes)[:-1]
    gaps = np.diff(values[order])[inner]
    distinct = (values[order[1:]] != values[order[:-1]])[inner].all()
    counts = distinct and (values.dtype.kind in "MO" or (gaps == 1).mean() > 0.9)
    moves = np.diff(_steps(episodes)[order])[inner]
    return bool(counts and ((np.abs(moves) if may_fall else moves) != 1).any())


def _actions(frame: Any, name: Any, rows: np.ndarray, mask: Any) -> tuple[Any, list[Label] | None]:
    _refuse(frame, rows & frame[name].isna().to_numpy(), f"has no {name}, but is not a last row")
    column = frame.loc[rows, name].infer_objects()
    offered = [plain(action) for action in mask] if isinstance(mask, Mapping) else []
    if column.dtype.kind in "iuf" and (column % 1 == 0).all():
        column = column.astype("int64")  # A missing value turns a column of integers into floats.
        if column.min() >= 0 and column.max() < max(_MOST_NUMBERED, 2 * column.nunique()):
            return column.to_numpy(), None
    labels = _labels(column)
    labels += [action for action in offered if action not in labels]
    require(
        len(labels) <= _MOST_LABELS,
        f"The column {name} has {len(labels):,} different actions. Group them with pandas.cut.",
    )
    return codes(name, column, labels), labels


def _masks(
    frame: Any, mask: Any, labels: list[Label] | None, acted: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Bool [rows, A], and the column of each action or the one column of lists."""
    require(
        labels is None or isinstance(mask, Mapping),
        f"mask must map each action to its column, since the actions are the labels {labels}.",
    )
    if isinstance(mask, Mapping):
        mask = {plain(action): column for action, column in mask.items()}
        actions = labels or range(len(mask))
        require(set(actions) == set(mask), f"mask must have a column for each of {list(actions)}.")
        mask = [mask[action] for action in actions]
    if isinstance(mask, list | tuple):
        return np.stack([_flags(frame, name, acted) for name in mask], 1), list(map(str, mask))
    cells, given = frame[mask].tolist(), frame[mask].notna().to_numpy()
    shapes = {np.shape(cell) for cell, own in zip(cells, given | acted, strict=True) if own}
    require(
        len(shapes) == 1 and len(min(shapes)) == 1,
        f"The column {mask} must hold a list in each row, with a 0 or a 1 for each action.",
    )
    masks = np.ones((len(frame), *min(shapes)), bool)
    masks[given] = np.stack(frame[mask][given].tolist())
    return masks, [str(mask)]


def _warn_of_deadline(times: Any, episodes: np.ndarray, terminated: np.ndarray) -> None:
    """Steps count from each episode's first row, which hides an end that all of them share."""
    together = times[terminated].value_counts().max()
    if together > max(1, episodes[-1] / 2) and times.groupby(episodes).first().nunique() > 1:
        warnings.warn(
            f"Most episodes end at the same {times.name} but start at different ones, so the "
            "policy cannot tell when the end is near. If that is a deadline, add a column with "
            "the time left. If the log only stops there, mark those rows in truncated=.",
            stacklevel=4,
        )


def _warn_of_hindsight(
    space: ObservationSpec,
    seen: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    episodes: np.ndarray,
) -> None:
    """Columns that were filled in after the action would pass for things to act on."""
    by_action = seen[np.unique(actions, return_index=True)[1]][actions]
    outcomes = {
        "the action": by_action,
        "the reward": rewards[:, None],
        "the episode's return": np.bincount(episodes, rewards)[episodes, None],
        "the end of the episode": _lasts(episodes)[:, None],
    }
    for outcome, values in outcomes.items():
        suspects = np.isclose(seen[:100], values[:100]).all(0) & (seen.min(0) < seen.max(0))
        for entry in np.flatnonzero(suspects):
            if np.allclose(seen[:, entry], values[:, entry % values.shape[1]], rtol=1e-12):
                warnings.warn(
                    f"The column {space.names[entry]} counts as an observation, but gives away "
                    f"{outcome}. Unless it was known before the action, leave it out of "
                    "observations=.",
                    stacklevel=4,
                )


def _labels(column: Any) -> list[Label]:
    """The values that occur, in the order of their categories or else sorted."""
    categories = column.astype("category").cat.remove_unused_categories().cat.categories
    return [plain(label) for label in categories]


def _numbers(frame: Any, name: Any, needed: np.ndarray) -> np.ndarray:
    values = by_name(frame[[name]], [str(name)])[:, 0].astype(np.float64)
    _refuse(frame, needed & ~np.isfinite(values), f"has no finite {name}. Fill or mend it")
    return values


def _flags(frame: Any, name: Any, needed: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(_numbers(frame, name, needed))
    _refuse(frame, ~np.isin(values, (0, 1)), f"has a {name} that is neither true nor false")
    return values == 1


def _steps(episodes: np.ndarray) -> np.ndarray:
    """Each row's place in its episode."""
    starts = np.flatnonzero(np.diff(episodes, prepend=-1))
    return np.arange(len(episodes)) - starts[episodes]


def _lasts(episodes: np.ndarray) -> np.ndarray:
    return np.diff(episodes, append=-1) != 0


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return [] if given is None else list(given) if np.ndim(given) else [given]


def _refuse(frame: Any, rows: np.ndarray, problem: str) -> None:
    if rows.any():
        raise InputError(f"The row {frame.index[rows][0]} {problem}.")
