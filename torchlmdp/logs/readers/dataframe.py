"""A log as a pandas DataFrame, with a row for each decision."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchlmdp.envs.columns import column_names, is_frame
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.logs.actions import ActionSet
from torchlmdp.logs.readers import cells
from torchlmdp.logs.readers.choices import read_choices, read_masks
from torchlmdp.logs.readers.ends import read_ends
from torchlmdp.logs.readers.order import last_rows, read_order, true_steps
from torchlmdp.logs.readers.roles import listed, settled, successors, without_next


def read_frame(
    frame: Any, named: dict[str, Any], action_space: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `LoggedData`, and its other attributes."""
    require(is_frame(frame), f"frame is a {type(frame).__name__}, not a pandas DataFrame.")
    require(len(frame), "frame is empty. Give at least one row.")
    require(frame.columns.is_unique, "frame has two columns of the same name. Rename one.")
    wanted = {"step", *(name for names in named.values() for name in listed(names))}
    levels = [name for name in frame.index.names if name in wanted and name not in frame]
    frame = frame.reset_index(levels) if levels else frame  # They serve as columns.
    frame, roles = frame.rename_axis([None] * frame.index.nlevels), settled(named, [*frame])
    order = read_order(frame, listed(roles.episode), roles.step)
    frame, episodes = frame.iloc[order.rows], order.episodes
    action_set = None if action_space is None else ActionSet.of(action_space)

    # A last row without an action only shows where its episode arrived.
    chosen = [frame[name] for name in listed(roles.action)]
    idle = np.all([*map(cells.missing, chosen)], 0) & last_rows(episodes)
    idle &= roles.episode is not None and None not in (getattr(action_set, "labels", None) or ())
    acted = ~idle
    require(acted.any(), f"The column {roles.action} holds no action.")
    rewards = cells.numbers(frame[roles.reward], acted)
    cells.refuse_rows(
        frame,
        idle & (np.nan_to_num(rewards) != 0),
        "has a reward but no action. Put each reward in the row of the action that earned it",
    )
    actions: Any
    if len(chosen) == 1 and action_set is None:
        actions, action_set = read_choices(chosen[0][acted], roles.mask)
    elif action_set is not None and action_set.labels is not None:
        actions = np.stack([column.to_numpy(object)[acted] for column in chosen], 1)
    else:
        actions = np.stack([cells.numbers(column, acted)[acted] for column in chosen], 1)
    terminated = read_ends(frame, order, acted, roles.terminated, roles.truncated, roles.unread)
    steps = true_steps(order, terminated)
    continues = ~last_rows(episodes) & (np.roll(steps, -1) == steps + 1)
    space, before, after, arrives = _observations(frame, roles, acted, continues, terminated)

    # Without a successor, a row can be used only where the clock ends its episode.
    blind = acted & ~arrives & ~terminated
    kept = acted & (~blind | (steps == steps[acted].max()))
    actions = actions[kept[acted]]
    if len(chosen) > 1 and actions.dtype != object:
        actions = {str(column.name): x for column, x in zip(chosen, actions.T, strict=True)}
    arguments = {
        "observations": torch.from_numpy(before[kept]),
        "actions": actions,
        "rewards": rewards[kept],
        "next_observations": torch.from_numpy(after[kept]),
        "terminated": terminated[kept],
        "truncated": ~(continues & np.roll(kept, -1))[kept],
        "steps": steps[kept],
        "space": space,
        "action_space": action_set,
    }
    attributes: dict[str, Any] = {
        "blind": torch.from_numpy(blind[kept]),
        "frame_rows": torch.from_numpy(order.rows[kept]),
        "frame_length": len(frame),
    }
    if roles.propensity is not None:
        arguments["propensities"] = cells.numbers(frame[roles.propensity], acted)[kept]
    if roles.mask is not None:
        masks, attributes["mask_columns"] = read_masks(frame, roles.mask, action_set, acted)
        arguments["masks"] = masks[kept]
        arguments["next_masks"] = np.where(continues[:, None], np.roll(masks, -1, 0), 1)[kept]
    return arguments, attributes


def paired_frames(
    observations: Any, following: Any, space: ObservationSpec | None
) -> tuple[Any, ObservationSpec]:
    """For DataFrames given as arrays: `following` under the same names, and the layout of both."""
    import pandas as pd

    names, given = column_names(observations) or [], column_names(following) or []
    if is_frame(following) and len(given) == len(names):
        ordered = successors(names, given) or given
        pairs = zip(map(without_next, ordered), names, strict=True)
        require(
            ordered is not given or all(bare == name or bare not in names for bare, name in pairs),
            f"next_observations has the columns {given}, which do not match {names}.",
        )
        following = following.set_axis(given, axis=1)[ordered].set_axis(names, axis=1)
    if space is not None:
        return following, space
    if is_frame(following) and {*following.columns} == {*observations.columns}:
        return following, cells.column_layout(pd.concat([observations, following]))
    # The next observations may be beyond the bounds and the dtype of these.
    return following, replace(cells.column_layout(observations), dtype=torch.float64)


def _observations(
    frame: Any, roles: Any, acted: np.ndarray, continues: np.ndarray, terminated: np.ndarray
) -> tuple[ObservationSpec, np.ndarray, np.ndarray, np.ndarray]:
    """The layout, each row's observation and successor, and whether the successor is known.

    `continues` marks the rows whose next row is the next step of their episode.
    """
    import pandas as pd

    names, next_names = roles.observations, roles.next_observations
    shown = acted | frame[names].notna().all(axis=1).to_numpy()
    table, stated = frame.loc[shown, names], np.zeros_like(acted)
    if next_names:
        stated = acted & (~terminated | frame[next_names].notna().all(axis=1).to_numpy())
        later = frame.loc[stated, next_names].set_axis(names, axis=1)
        categories = [name for name in names if table[name].dtype == "category"]
        table = pd.concat([table, later]).astype(dict.fromkeys(categories, "category"))
    space = cells.column_layout(table)
    seen = space.batch(table).numpy()
    places, followed = shown.cumsum() - 1, continues & np.roll(shown, -1)
    stated_places = shown.sum() + stated.cumsum() - 1
    both = stated & followed
    cells.refuse_rows(
        frame.loc[both, []],
        ~np.isclose(seen[stated_places[both]], seen[places[both] + 1], rtol=1e-5).all(1),
        f"has a successor in {next_names[:3]} that is not its episode's next row. Check step=",
    )
    arrivals = np.where(stated & ~followed, stated_places, places + followed)
    return space, seen[places], seen[arrivals], followed | stated
