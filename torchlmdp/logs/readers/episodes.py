"""A log as a list of episodes, each a mapping or an object such as Minari's."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from torchlmdp.envs.columns import column_names, is_frame
from torchlmdp.envs.observations import MASK, ObservationSpec, Space
from torchlmdp.envs.outcomes import observed_mask
from torchlmdp.errors import InputError, require
from torchlmdp.logs.actions import ActionSet, are_labels, in_order
from torchlmdp.logs.readers import arrays
from torchlmdp.logs.readers.cells import column_layout
from torchlmdp.policies.masks import in_action_order

_FIELDS = "observations", "actions", "rewards", "terminations"


def read_episodes(
    episodes: Iterable[Any], space: Space | None, action_space: Any
) -> dict[str, Any]:
    """The arguments of `LoggedData`."""
    known = None if action_space is None else ActionSet.of(action_space)
    episodes = list(episodes)
    require(episodes, "episodes is empty. Give at least one.")
    layout = _layout([_field(episode, "observations") for episode in episodes], space)
    mask_columns, entries = (column_names(_field(episodes[0], x)) for x in ("masks", "actions"))
    parts: list[dict[str, Any]] = []
    for index, episode in enumerate(episodes):
        try:
            parts.append(_transitions(episode, layout, known, mask_columns, entries))
            _require_alike(parts[-1], parts[0])
        except InputError as error:
            raise InputError(f"episodes[{index}]: {error}") from error
    actions: Any = np.concatenate([part.pop("actions") for part in parts])  # They may be labels.
    if entries and len(entries) > 1 and actions.dtype != object:
        actions = dict(zip(entries, actions.T, strict=True))
    joined: dict[str, Any] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    for name in ("masks", "next_masks") if mask_columns else ():
        joined[name] = dict(zip(mask_columns or (), joined[name].T, strict=True))
    return {**joined, "actions": actions, "space": layout, "action_space": known}


def _field(episode: Any, name: str) -> Any:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _layout(observations: list[Any], space: Space | None) -> ObservationSpec | None:
    """The layout of every episode's observations, with the names of the first one's columns."""
    if space is not None:
        return ObservationSpec.of(space).named_by(observations[0])
    if not all(is_frame(each) and column_names(each) for each in observations):
        return None
    import pandas as pd

    return column_layout(pd.concat(observations))


def _transitions(
    episode: Any,
    layout: ObservationSpec | None,
    known: ActionSet | None,
    mask_columns: list[str] | None,
    entries: list[str] | None,
) -> dict[str, Any]:
    read = partial(_field, episode)
    for name in _FIELDS:
        require(read(name) is not None, f"{name} is missing. Give {', '.join(_FIELDS)}.")
    seen = arrays.as_observations("observations", read("observations"), layout).to_dense()
    actions = read("actions")
    if entries and is_frame(actions):
        actions = actions.rename(columns=str)[[*in_order(column_names(actions) or (), entries)]]
    if isinstance(actions, list | tuple) and are_labels(actions, known):
        actions = np.fromiter(actions, object)
    actions = np.atleast_1d(actions.cpu() if isinstance(actions, torch.Tensor) else actions)
    length = len(actions)
    require(length, "actions is empty. Give at least one.")
    require(
        len(seen) == length + 1,
        f"observations has {len(seen)} rows for {length} actions. It needs one more than them.",
    )
    rows = {
        "observations": seen[:-1],
        "actions": actions,
        "rewards": arrays.as_column("rewards", read("rewards"), length).double(),
        "next_observations": seen[1:],
        "terminated": arrays.as_flags("terminations", read("terminations"), length),
        "truncated": torch.arange(length) == length - 1,
        "steps": torch.arange(length),
    }
    if read("propensities") is not None:
        rows["propensities"] = arrays.as_column("propensities", read("propensities"), length)
    noted = read("infos").get(MASK) if isinstance(read("infos"), Mapping) else None
    for masks in read("masks"), observed_mask(layout, read("observations"), seen), noted:
        if masks is not None:
            masks = arrays.as_masks("masks", in_action_order(masks, (), mask_columns), length + 1)
            return rows | {"masks": masks[:-1], "next_masks": masks[1:]}
    return rows


def _require_alike(episode: dict[str, Any], first: dict[str, Any]) -> None:
    for name in sorted(episode.keys() | first.keys()):
        require(name in episode and name in first, f"Only some of the episodes have {name}.")
        shape, usual = list(episode[name].shape[1:]), list(first[name].shape[1:])
        require(shape == usual, f"each row of {name} has the shape {shape}, not {usual}.")
