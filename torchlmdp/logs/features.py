"""The features of a fit to a log: the user's, or those that held-out episodes favour."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.columns import is_frame
from torchlmdp.envs.labels import plain
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer, require_features
from torchlmdp.features.declared import name_entries
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.items import ItemFeatures
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import real_space
from torchlmdp.logs.actions import ActionSet, Numbered, numbered, numbered_against
from torchlmdp.logs.choice import item_features, state_features
from torchlmdp.logs.columns import FEWEST_ROWS, Selecting
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, layout_of
from torchlmdp.logs.readers.cells import column_layout
from torchlmdp.logs.regressions import calibrated
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.planning.growth import grow_by_step, grow_pooled
from torchlmdp.selection.sequential import SHORT_HORIZON


def log_layout(data: LoggedData, featurizer: Encoder | Featurizer | None) -> ObservationSpec:
    """The space that `featurizer` reads, or that of the log. Plain arrays hold any numbers."""
    if featurizer is not None:
        require_features(featurizer)
        return layout_of(data, featurizer)
    if data.space is not None:
        return data.space
    shape, dtype = data.observations.shape[1:], data.observations.dtype
    return replace(real_space(*shape), dtype=torch.promote_types(dtype, torch.float32))


def numbered_for(
    data: LoggedData, featurizer: Encoder | Featurizer | None, actions: Any = None
) -> Numbered:
    """The log in the actions that `featurizer` knows, if it knows any, or else in `actions`."""
    layout = log_layout(data, featurizer)
    if not isinstance(featurizer, ItemFeatures):
        return numbered(data, layout, getattr(featurizer, "num_actions", None) or actions)
    spec = numbered(data, layout).spec
    return numbered_against(data, replace(spec, **vars(ActionSet.labelled(featurizer.labels))))


def with_items(data: LoggedData, coded: Numbered, items: Any) -> Numbered:
    """The log, with the index of `items` as its actions."""
    require(
        is_frame(items) and len(items.columns) and items.index.is_unique,
        "items must be a DataFrame of features, with one row for each action as its index.",
    )
    require(
        coded.spec.combinations is None and coded.spec.terms is None,
        "items needs actions that are single labels.",
    )
    labels, spec = [plain(label) for label in items.index], coded.spec
    known = ActionSet.of(spec).values()
    missing = {known[number] for number in coded.actions.unique().tolist()} - set(labels)
    require(
        not missing,
        f"items has no row for the logged actions {sorted(missing, key=str)[:10]}. Its index "
        "must hold the actions, as after items.set_index(...).",
    )
    spec = replace(spec, num_actions=len(labels), first_action=0, labels=labels)
    return numbered(data, spec.observation, spec)


def suited_features(
    log: EpisodeLog, given: Encoder | Featurizer | None, selecting: Selecting, items: Any = None
) -> tuple[Featurizer, Selecting]:
    """A featurizer that is ready to read `log`, and whether to select among its columns."""
    space = log.spec.observation
    if given is None and items is None:
        return state_features(log, selecting)
    if given is None:
        # A label of one item alone, such as its title, would take credit that new items must share.
        shared, every = (_by_item(Identity(space), items, log, holders) for holders in (2, 1))
        options = [shared] if torch.equal(shared.items, every.items) else [shared, every]
        return item_features(log, options, selecting)
    given = copy.deepcopy(given)
    if isinstance(given, ItemFeatures):
        given = given.of_actions(ActionSet.of(log.spec).values())
    if items is not None:
        require(isinstance(given, Encoder), "With items, featurizer must encode the state alone.")
        given = _by_item(given, items, log)  # type: ignore[arg-type]
    featurizer = calibrated(given, log)
    name_entries(featurizer, space)
    grow = grow_by_step if log.discount is None and log.longest <= SHORT_HORIZON else grow_pooled
    for part in grown_parts(featurizer):
        if not part.trained:
            grow(part, log.dataset, log.spec.num_actions, terms=log.spec.terms)
    return featurizer, selecting


def _by_item(encoder: Encoder, items: Any, log: EpisodeLog, holders: int = 1) -> ItemFeatures:
    layout = column_layout(items)
    described = Identity(layout)
    table: Tensor = described(layout.batch(items.set_axis(layout.columns, axis=1)))
    # Centred numbers keep their products with the state's features apart from those features.
    centre, spread = centre_and_spread(table)
    table = table.where(((table == 0) | (table == 1)).all(0), (table - centre) / spread)
    table = _without_rare_labels(table, layout, log, holders)
    names = [described.name(column) for column in range(described.width)]
    # An indicator of a rare item could only say that it is untried, and pessimism would bury it.
    frequent = (log.actions.bincount() >= FEWEST_ROWS).nonzero()[:, 0]
    return ItemFeatures(encoder, table, names, frequent, log.spec.labels or ()).to(encoder.device)


def _without_rare_labels(
    table: Tensor, layout: ObservationSpec, log: EpisodeLog, holders: int
) -> Tensor:
    """A label that was seldom played, or that under `holders` items have, blends the others."""
    plays = log.actions.bincount(minlength=len(table)).to(table)
    widths = [len(labels or [0]) for labels in layout.labels or ()]
    for indicators, is_labelled in zip(table.split(widths, 1), layout.categorical, strict=True):
        if is_labelled:
            known = plays @ indicators
            known *= (known >= FEWEST_ROWS) & (indicators.sum(0) >= holders)
            indicators[indicators @ known == 0] = known / known.sum().clamp(min=1)
    return table
