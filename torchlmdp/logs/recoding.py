"""A log's observations, in the layout that a featurizer, a policy or a function reads."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from torchlmdp.envs.columns import UNKNOWN, codes
from torchlmdp.envs.matching import matched
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require


def recoded(batch: Tensor, source: ObservationSpec | None, target: ObservationSpec) -> Tensor:
    """A batch in the layout `source` → the layout `target`, by name where both have names.

    A category that `target` lacks gets the code `UNKNOWN`. A sparse batch stays so if it can.
    """
    if source is not None and (target.columns is not None or any(target.paths)):
        if source.columns is None:
            batch = matched(batch, source, target) if any(source.paths) else batch
        elif (source.names, source.labels) != (target.names, target.labels):
            batch = _by_column(batch, source, target)
    require(
        batch.shape[1:].numel() == target.size,
        f"data has observations of shape {list(batch.shape[1:])}, but they are read as "
        f"{list(target.shape)}.",
    )
    return batch if batch.is_sparse and batch.shape[1:] == (*target.shape,) else target.batch(batch)


def _by_column(batch: Tensor, source: ObservationSpec, target: ObservationSpec) -> Tensor:
    table = dict(zip(source.names, batch.to_dense().flatten(1).T.numpy(), strict=True))
    given = dict(zip(source.names, source.labels or (), strict=False))
    wanted = dict(zip(target.names, target.labels or (), strict=False))
    for name in table.keys() & target.names:
        old, new = given.get(name), wanted.get(name)
        if old is not None and new is not None:
            # The last place serves a code that is `UNKNOWN` already.
            lookup = np.append(codes(f"The column {name}", old, new), UNKNOWN)
            table[name] = lookup[table[name].astype(int)]
        elif new is not None:
            table[name] = codes(f"The column {name}", table[name], new)
        elif old is not None:
            require(table[name].min() >= 0, f"The column {name} must hold numbers, not labels.")
            table[name] = np.array(old, object)[table[name].astype(int)]
    return replace(target, columns=target.names, labels=None).batch(table)


def as_frame(batch: np.ndarray, space: ObservationSpec) -> Any:
    """A batch of a space with named columns, as a DataFrame whose columns are as they were read."""
    import pandas as pd

    unknown, frame = [None] * space.size, dict[str, Any]()
    described = zip(
        space.names, space.labels or unknown, space.column_types or unknown, strict=True
    )
    for (name, labels, kind), values in zip(
        described, batch.reshape(len(batch), -1).T, strict=True
    ):
        if labels is not None and kind == "ordered":
            frame[name] = pd.Categorical.from_codes(values.astype(int), labels, ordered=True)
        elif labels is not None:
            frame[name] = np.array([*labels, None], object)[values.astype(int)]
        else:
            require(
                not (kind == "int64" and values.dtype.kind == "f" and abs(values).max() >= 2**53),
                f"The column {name} has whole numbers of 2⁵³ or more, which the log's floats have "
                "rounded. Give the policy as a table, with a row for each of the log's.",
            )
            cast = values.astype(kind or values.dtype)  # An agent may have met fractions since.
            frame[name] = cast if (cast == values).all() else values
    return pd.DataFrame(frame)
