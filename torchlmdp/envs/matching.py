"""A batch of observations in one layout, as another layout reads it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchlmdp.envs.columns import by_name
from torchlmdp.envs.observations import MASK, ObservationSpec
from torchlmdp.errors import require
from torchlmdp.serialization import plain_scalar


def matched(
    batch: Tensor, source: ObservationSpec, target: ObservationSpec, legal: Tensor | None = None
) -> Tensor:
    """A batch [B, ...] that is laid out as `source` → [B, *shape] in the layout `target`.

    Dict entries and columns are matched by name, and other names are refused. Entries without
    names are matched by position. `legal` [B, A] stands in for a Dict's `action_mask` that only
    `target` holds.
    """
    if source is target:
        return batch
    wanted, given = named_parts(target), named_parts(source)
    if (target.columns is None) != (source.columns is None) and wanted and given:
        # Columns beside a Dict may name its entries, or else only list them in order.
        wanted, given = dict.fromkeys(target.names, 1), dict.fromkeys(source.names, 1)
        wanted = wanted if wanted.keys() & given.keys() else {}
    if not wanted or not given:
        require(
            list(target.shape) == list(source.shape),
            f"The observations have the shape {list(source.shape)}, but the policy was learned "
            f"for the shape {list(target.shape)}.",
        )
    elif list(wanted.items()) != list(given.items()):
        batch = _reordered(batch, given, wanted, legal).reshape(len(batch), *target.shape)
    for path, names in target.part_columns.items():
        if (theirs := source.part_columns.get(path, names)) != names:
            batch, first = batch.clone(), target.first_entry(path)
            part = batch.view(len(batch), target.size)[:, first : first + len(names)]
            part[:] = torch.from_numpy(by_name(dict(zip(theirs, part.T, strict=True)), names))
    if target.texts:
        return _texts_recoded(batch, source, target)
    return (
        _coded(batch, target) if wanted and given and target.labels and not source.labels else batch
    )


def named_parts(layout: ObservationSpec) -> dict[str, int]:
    """The size of each column, or of each array under a Dict key. Empty if none has a name."""
    if layout.columns is not None:
        return dict.fromkeys(layout.columns, 1)
    if not any(isinstance(key, str) for path in layout.paths for key in path):
        return {}
    names = ("/".join(str(plain_scalar(key)) for key in path) for path in layout.paths)
    return dict(zip(names, layout.sizes, strict=True))


def _reordered(
    batch: Tensor, given: Mapping[str, int], wanted: Mapping[str, int], legal: Tensor | None
) -> Tensor:
    parts = dict(zip(given, batch.to_dense().flatten(1).split([*given.values()], 1), strict=True))
    if MASK not in wanted:
        parts.pop(MASK, None)
    elif MASK not in parts and legal is not None:
        parts[MASK] = legal.to(batch.device)
    sizes = {name: part.shape[1] for name, part in parts.items()}
    require(
        sizes == wanted,
        f"The observations have the entries {_listed(sizes, wanted)}, but the policy was "
        f"learned for {_listed(wanted, sizes)}. Entries are matched by name.",
    )
    return torch.cat([parts[name] for name in wanted], 1)


def _texts_recoded(batch: Tensor, source: ObservationSpec, target: ObservationSpec) -> Tensor:
    """The batch, with the codes that `target` has for each text."""
    flat = batch.reshape(len(batch), target.size).clone()
    known = dict(zip(map(tuple, source.texts), source.vocabularies, strict=False))
    for path in target.texts:
        if theirs := known.get(tuple(path)):
            first, ours = target.first_entry(path), target.vocabulary(path)
            pairs = [(one, two) for one, two in flat[:, first : first + 2].long().tolist()]
            found = [ours.codes(theirs.text_of[p]) if p in theirs.text_of else p for p in pairs]
            flat[:, first : first + 2] = torch.tensor(found).view(-1, 2)
    return flat.view(batch.shape)


def _coded(batch: Tensor, target: ObservationSpec) -> Tensor:
    """The batch, with a code in place of each number that a log held as a category."""
    table = dict(zip(target.names, batch.flatten(1).T, strict=True))
    return target.batch(table)


def _listed(sizes: Mapping[str, int], others: Mapping[str, int]) -> str:
    """Some of the names with their sizes, those that `others` lacks first."""
    names = sorted(sizes, key=lambda name: others.get(name) == sizes[name])[:10]
    return ", ".join(name if sizes[name] == 1 else f"{name} ({sizes[name]})" for name in names)
