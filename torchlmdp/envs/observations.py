"""An observation space as tensors: its layout, its names and the reading of batches."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.actions import storable_dtype
from torchlmdp.envs.columns import (
    CONSTANT,
    UNKNOWN,
    Labels,
    as_array,
    as_table,
    by_name,
    column_names,
)
from torchlmdp.envs.labels import Label
from torchlmdp.envs.texts import BUCKETS, Vocabulary
from torchlmdp.errors import InputError, require
from torchlmdp.serialization import Rebuildable

Path = Sequence[str | int]

MASK = "action_mask"


@dataclass(frozen=True, eq=False)
class ObservationSpec(Rebuildable, kind="observation_spec"):
    """A Gymnasium observation space, as the layout of one tensor.

    A single array keeps its shape. The arrays of a Tuple or Dict, found at `paths` and of
    `sizes` entries each, are flattened and joined. The text at each of `texts` becomes two
    categories, by its entry of `vocabularies`, or by its hash alone if there are none. `low`,
    `high` and `categorical` have one value for each entry; `categorical` marks those of texts, and
    of Discrete and MultiDiscrete spaces. Entries that come from a table have the names `columns`,
    by which a DataFrame is matched. `labels` say what categories stand for. `column_types` has
    each column's dtype as it was read, or "ordered" for categories that have an order. The array at
    a path keeps the names of the first table that stands for it, in `part_columns`.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    low: Tensor
    high: Tensor
    categorical: Tensor
    paths: Sequence[Path]
    sizes: Sequence[int]
    shapes: Sequence[Sequence[int]] = ()  # Of the arrays. Format 1 did not store them.
    columns: Sequence[str] | None = None
    labels: Sequence[Sequence[Label] | None] | None = None
    texts: Sequence[Path] = ()
    vocabularies: Sequence[Vocabulary] = ()
    column_types: Sequence[str] | None = None
    part_columns: Mapping[Path, Sequence[str]] = field(default_factory=dict)

    @staticmethod
    def of(space: "Space") -> "ObservationSpec":
        """The layout of a Gymnasium space. A layout is returned as it is."""
        require(
            space is not None,
            "space is None. A log of plain arrays has one only if it is given space=. For d "
            "numbers, use gymnasium.spaces.Box(-numpy.inf, numpy.inf, (d,)).",
        )
        return space if isinstance(space, ObservationSpec) else layout(space)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_unit_range(self) -> bool:
        """Whether the bounds of every entry are 0 and 1."""
        return bool((self.low == 0).all() and (self.high == 1).all())

    @property
    def stored_bytes(self) -> float:
        """The most that one observation takes in stored experience, where bits are packed."""
        return self.size * (1 / 8 if self.dtype == torch.bool else self.dtype.itemsize)

    @property
    def names(self) -> list[str]:
        """A name for each entry: `x3` in a plain array, `position[1]` under a Dict key."""
        if self.columns is not None:
            return list(self.columns)
        names = []
        for path, size in zip(self.paths, self.sizes, strict=True):
            stem = ".".join(key if isinstance(key, str) else f"x{key}" for key in path)
            if not path:
                names += [f"x{index}" for index in range(size)]
            else:
                names += [stem] if size == 1 else [f"{stem}[{index}]" for index in range(size)]
        return names

    @property
    def naming(self) -> dict[str, Any]:
        """The fields that a table gave it."""
        return {"columns": self.columns, "labels": self.labels, "column_types": self.column_types}

    def label(self, entry: int, value: int) -> Label:
        """What a value of an entry stands for."""
        for path, vocabulary in zip(self.texts, self.vocabularies, strict=False):
            if (position := entry - self.first_entry(path)) in (0, 1):
                return vocabulary.label(position, value) or value
        labels = self.labels[entry] if self.labels else None
        return labels[value] if labels and 0 <= value < len(labels) else value

    def require_inside(self, batch: Tensor, categories_only: bool = True) -> None:
        """Refuse a value outside the space, which would silently pass for another state."""
        if torch.compiler.is_compiling() or (categories_only and not self._has_categories):
            return
        flat = batch.reshape(-1, self.size)
        low, high, counted = (x.to(flat.device) for x in (self.low, self.high, self.categorical))
        outside = ((flat < low) | (flat > high)) & (counted | (not categories_only))
        if flat.is_floating_point():
            outside |= counted & (flat.frac().abs() > 0)
        if outside.any() and self.labels:
            labelled = torch.tensor([labels is not None for labels in self.labels])
            outside &= ~(labelled.to(flat.device) & (flat == UNKNOWN))
        if outside.any():
            row, entry = outside.nonzero()[0].tolist()
            raise InputError(
                f"The observation has {self.names[entry]}={flat[row, entry]:g}, but its space "
                f"allows {low[entry]:g} to {high[entry]:g}"
                f"{', in whole numbers' if counted[entry] else ''}. Correct the observation space."
            )

    @cached_property
    def _has_categories(self) -> bool:
        return bool(self.categorical.any())

    def named_by(self, observations: Any) -> "ObservationSpec":
        """This layout, or for a plain array without names, a copy with those of `observations`."""
        if self.columns is not None or any(self.paths):
            return self
        names = [name for name in column_names(observations) or () if name != MASK]
        if len(names) != self.size:
            return self
        return replace(self, columns=self.names if {*names} == {*self.names} else names)

    def adopt_names(self, source: "ObservationSpec | None") -> None:
        """Give a plain array the columns of `source`, so that tables are then matched by name."""
        if source is not None and self.columns is None and not any(self.paths):
            require(
                not (
                    source.columns
                    and source.labels
                    and (source.categorical > self.categorical).any()
                ),
                "The log has columns of categories, whose codes would be read as numbers. Use "
                "the log's space as the observation space.",
            )
            vars(self).update(columns=source.columns, labels=source.labels)

    def meeting(self, observations: Any) -> "ObservationSpec":
        """A copy with the names and categories of `observations`. Its `batch` adds their texts."""
        twin = copy.copy(self.named_by(observations))
        vars(twin)["vocabularies"] = [each.copy() for each in self.vocabularies]
        table = as_table(observations) if self.labels else None
        return twin.with_categories({str(key): table[key] for key in table}) if table else twin

    def with_categories(self, columns: Mapping[str, Any]) -> "ObservationSpec":
        """This layout, where each column of labels has those of its name in `columns` too."""
        if not (self.columns and self.labels):
            return self
        labels = [known and Labels.of(known) for known in self.labels]
        for entry, name in enumerate(self.columns):
            if (known := labels[entry]) and (given := columns.get(name)) is not None:
                given = given if np.ndim(given) else [given]
                if np.ndim(given) == 1:  # Reading it refuses any other.
                    labels[entry] = known.joined(f"The column {name}", given)  # type: ignore[attr-defined]
        highest = torch.tensor([len(each) - 1 if each else -math.inf for each in labels])
        return replace(self, labels=labels, high=self.high.maximum(highest))

    def plain_array(self, observations: Any) -> np.ndarray | None:
        """A copy of an array that is a valid batch as it is, with no cost of torch. Else None."""
        if type(observations) is not np.ndarray or observations.shape[1:] != tuple(self.shape):
            return None
        dtype, low, high = self._array_bounds
        given = observations.dtype
        if dtype is None or not (given == dtype or np.can_cast(given, dtype, "same_kind")):
            return None
        if given == dtype and dtype.kind == "f":
            inside = np.isfinite(observations)
        else:
            inside = (low <= observations) & (observations <= high)
        return observations.astype(dtype) if np.count_nonzero(inside) == inside.size else None

    @cached_property
    def _array_bounds(self) -> tuple[Any, Any, Any]:
        """The dtype of a `plain_array`, if there can be one, and the limits of its entries."""
        dtype = torch.empty(0, dtype=self.dtype).numpy().dtype
        if any(self.paths) or (self._has_categories and dtype.kind == "f"):
            return None, None, None
        if dtype.kind != "f":
            low, high = (each.numpy().reshape(self.shape) for each in (self.low, self.high))
            return dtype, low, high
        return dtype, np.array(np.finfo(dtype).min), np.array(np.finfo(dtype).max)

    def first_entry(self, path: Path) -> int:
        return sum(self.sizes[: self.paths.index(path)])

    def vocabulary(self, path: Path) -> Vocabulary:
        return self.vocabularies[self.texts.index(path)] if self.vocabularies else Vocabulary()

    def batch(self, observations: Any, add_texts: bool = True) -> Tensor:
        """A batch as a Gymnasium vector environment gives it, or as a tensor → [B, *shape].

        New texts join their vocabulary, unless `add_texts` is false.
        """
        if self.columns == [CONSTANT] and getattr(observations, "shape", ())[1:] == (0,):
            return torch.ones(len(observations), 1, dtype=self.dtype)
        if isinstance(observations, Tensor):
            batch = self._shaped(observations)
            if not self.dtype.is_floating_point:
                self._cast(batch)  # A tensor keeps its dtype, but must fit this one.
            return batch
        listed = isinstance(observations, list | tuple) and len(observations) > 0
        require(
            not (listed and len(observations) == 2 and self._is_reset(*observations)),
            "observations is the pair that reset returns. Pass its first item, without the info.",
        )
        try:
            if (names := self._names_in(observations)) is not None:
                return self._joined([by_name(observations, names, self.labels)])
            if listed and self._lists_singles(observations):
                return self.stack(observations, add_texts)
            leaves = [reduce(getitem, path, observations) for path in self.paths]
            return self._joined(leaves, add_texts)
        except (LookupError, TypeError) as error:
            raise InputError(
                f"Expected a batch of numbers, with the entries {self.names[:10]}, not this "
                f"{type(observations).__name__} ({type(error).__name__}: {error})."
            ) from error

    def _names_in(self, observations: Any) -> Sequence[str] | None:
        """The names by which the columns of `observations` are read, if it is such a table."""
        if any(self.paths) or (table := as_table(observations)) is None:
            return None
        named = self.columns is not None and column_names(table) is not None
        return self.names if named or {*self.names} <= {*map(str, table)} else None

    def _is_reset(self, first: Any, second: Any) -> bool:
        if not isinstance(second, Mapping) or any(len(p) > 1 and p[0] == 1 for p in self.paths):
            return False
        return not isinstance(first, Mapping) or not first.keys() <= second.keys()

    def _lists_singles(self, items: Sequence[Any]) -> bool:
        """Whether these are whole observations, and not the batched parts of a Tuple."""
        heads = {path[0] for path in self.paths if path}
        if not any(isinstance(head, int) for head in heads):
            return isinstance(items[0], Mapping)
        parts = max(map(int, heads)) + 1
        whole = all(isinstance(item, tuple | list) and len(item) >= parts for item in items)
        tuples = isinstance(items, list) and isinstance(items[0], tuple) and len(items[0]) == parts
        return whole and (tuples or (len(items) != parts and len(items[0]) == parts))

    def stack(self, observations: Sequence[Any], add_texts: bool = True) -> Tensor:
        """One observation from each of B environments → [B, *shape]."""
        if (names := self._names_in(observations)) is not None:
            return self._joined([by_name(observations, names, self.labels)])
        leaves = [[reduce(getitem, path, single) for single in observations] for path in self.paths]
        return self._joined(leaves, add_texts)

    def _joined(self, leaves: list[Any], add_texts: bool = False) -> Tensor:
        for path in self.texts:
            index, vocabulary = self.paths.index(path), self.vocabulary(path)
            encode = vocabulary.add if add_texts and self.vocabularies else vocabulary.codes
            leaves[index] = [encode(text) for text in leaves[index]]
        parts = [*map(_as_tensor, map(self._in_order, leaves, self.paths, self.sizes))]
        if len(parts) == 1:
            return self._cast(self._shaped(parts[0]))
        count, device = len(parts[0]), max((part.device for part in parts), key=_is_off_cpu)
        if any(part.numel() != count * n for part, n in zip(parts, self.sizes, strict=True)):
            raise InputError(
                f"Expected a batch of observations, with parts of {list(self.sizes)} entries as "
                f"the observation space says, not the shapes {[tuple(x.shape) for x in parts]}."
            )
        flat = [
            self._cast(part.reshape(count, size), path).to(device)
            for part, size, path in zip(parts, self.sizes, self.paths, strict=True)
        ]
        return self._shaped(torch.cat(flat, 1))

    def _in_order(self, part: Any, path: Path, size: int) -> Any:
        """The batch of one array of a Dict or Tuple. If it is a table, it is read by name."""
        if not path or size == 1 or (names := column_names(part)) is None:
            return part
        if len(names) == size:
            vars(self)["part_columns"] = {tuple(path): names, **self.part_columns}
        return by_name(part, self.part_columns.get(tuple(path), names))

    def _cast(self, given: Tensor, path: Path | None = None) -> Tensor:
        """A batch, or its array at `path`, in `dtype`. Whole numbers are never cut or wrapped."""
        batch = given.to(self.dtype)
        if batch.is_floating_point() or given.dtype == self.dtype or torch.compiler.is_compiling():
            return batch
        if not (changed := batch != given).any():
            return batch
        # Callers refuse a NaN. A log's 2 and 3, whose dtype nobody declared, do not rule out 2.5.
        if given.isnan().any() or self.column_types:
            return given
        row, place = changed.flatten(1).nonzero()[0].tolist()
        name = self.names[place + (0 if path is None else self.first_entry(path))]
        raise InputError(
            f"The observation has {name}={given.flatten(1)[row, place]:g}, which its space's dtype "
            f"{str(self.dtype).removeprefix('torch.')} cannot hold. Declare a Box of floats, or "
            "convert the observations."
        )

    def _shaped(self, batch: Tensor) -> Tensor:
        if batch.shape[1:] == tuple(self.shape) and batch.layout == torch.strided:
            return batch
        if batch.ndim == 0 or math.prod(batch.shape[1:]) != self.size:
            raise InputError(
                f"Expected a batch of observations, each of shape {tuple(self.shape)} as the "
                f"observation space says, but the batch has shape {tuple(batch.shape)}."
            )
        return batch.to_dense().reshape(len(batch), *self.shape)


Space = ObservationSpec | spaces.Space


def layout(space: spaces.Space, left_out: Sequence[Path] = ()) -> ObservationSpec:
    """The layout of `space`, without the arrays at the paths `left_out`."""
    every = dict(_leaves(space, ()))
    # A `Text` space holds strings, and so may one of the environment's own.
    texts = [path for path, leaf in every.items() if getattr(leaf.dtype, "kind", "") == "U"]
    every |= dict.fromkeys(texts, spaces.MultiDiscrete([BUCKETS, BUCKETS], np.uint8))
    found = {path: leaf for path, leaf in every.items() if path not in left_out}
    require(found, "The observation holds no array. Encode it with an observation wrapper.")
    for path, leaf in found.items():
        require(
            isinstance(
                leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
            ),
            f"The observation{f' at {list(path)}' if path else ''} is a {type(leaf).__name__}, "
            "which is not an array of fixed size. Drop or encode it with an observation wrapper.",
        )
    leaves = list(found.values())
    low, high, categorical = zip(*map(_bounds, leaves), strict=True)
    sizes = [len(part) for part in low]
    dtype = storable_dtype(np.result_type(*(leaf.dtype for leaf in leaves)))
    alone = len(leaves) == 1 and len(every) > 1  # The one array that is left keeps its shape.
    shape = leaves[0].shape if alone else space.shape
    owners = [path for path, size in zip(found, sizes, strict=True) for _ in range(size)]
    labels = [[*range(BUCKETS)] if path in texts else None for path in owners]
    return ObservationSpec(
        shape=[int(size) for size in shape or (sum(sizes),)],
        dtype=torch.from_numpy(np.empty(0, dtype)).dtype,
        low=torch.tensor(np.concatenate(low), dtype=torch.float64),
        high=torch.tensor(np.concatenate(high), dtype=torch.float64),
        categorical=torch.tensor(np.repeat(categorical, sizes)),
        paths=tuple(found),
        sizes=sizes,
        shapes=[[int(size) for size in leaf.shape] for leaf in leaves],
        labels=labels if texts else None,
        texts=texts,
        vocabularies=[Vocabulary() for _ in texts],
    )


def _as_tensor(values: Any) -> Tensor:
    """At least [B]. Tensors stay on their device."""
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        values = torch.stack([*map(torch.as_tensor, values)])
    given = values if isinstance(values, Tensor) else torch.from_numpy(as_array(values))
    return given if given.ndim else given[None]


def _is_off_cpu(device: torch.device) -> bool:
    return device.type != "cpu"


def _leaves(space: spaces.Space, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index))
    else:
        yield path, space


def _bounds(space: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel(), False
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape).ravel(), np.ones(space.shape).ravel(), False
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    first = np.ravel(space.start).astype(np.int64)  # The space's own dtype may overflow.
    return first, first + np.ravel(counts).astype(np.int64) - 1, True
