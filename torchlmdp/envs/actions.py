"""A Gymnasium action space, as a list of actions or as levels for each entry of an action."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.errors import require, whole
from torchlmdp.serialization import Rebuildable

MOST_COMBINATIONS = 1024  # So many are listed, which can express any interplay of the entries.
_HUGE = 1e30  # A bound beyond this, such as the largest float32, stands in for infinity.


@dataclass(frozen=True, eq=False)
class ActionTerms(Rebuildable, kind="action_terms"):
    """Actions of J entries, where entry j takes one of `sizes[j]` levels.

    Each level of each entry is a term, and `values` [A] lists all terms' levels, entry by entry.
    In the library an action is the numbers of its J terms, and Q is the mean of their values. So
    the best action takes each entry's best term, and costs grow with A, not with the combinations.
    """

    values: Tensor
    sizes: Sequence[int]
    shape: Sequence[int]
    if TYPE_CHECKING:
        entries: ClassVar[Tensor]  # [A]: the entry that each term belongs to.
        _grid: ClassVar[Tensor]  # [J, K]: each entry's terms.
        _padding: ClassVar[Tensor]  # [J, K]: the places that only pad an entry of fewer levels.

    def __post_init__(self) -> None:
        # Nothing is cached on first use, which may come while `torch.export` traces fake tensors.
        sizes, levels = torch.tensor(self.sizes)[:, None], torch.arange(max(self.sizes))
        grid = sizes.cumsum(0) - sizes + levels.minimum(sizes - 1)
        entries = torch.repeat_interleave(sizes[:, 0])
        vars(self).update(_grid=grid, _padding=levels >= sizes, entries=entries)

    def by_entry(self, scores: Tensor) -> Tensor:
        """[B, A, ...] → [B, J, K, ...], with −∞ beyond an entry's last level."""
        if min(self.sizes) == max(self.sizes):
            return scores.unflatten(1, (len(self.sizes), self.sizes[0]))
        terms, padding = self._grid.to(scores.device), self._padding.to(scores.device)
        padding = padding.view(*padding.shape, *[1] * (scores.ndim - 2))
        return scores[:, terms].masked_fill(padding, -torch.inf)

    @property
    def firsts(self) -> Tensor:
        """[J]: each entry's first term."""
        return self._grid[:, 0]

    def best(self, scores: Tensor) -> Tensor:
        """[B, A] → [B, J]: each entry's term of the highest score."""
        return self.by_entry(scores).argmax(2) + self.firsts.to(scores.device)

    def actions(self, terms: Tensor) -> Tensor:
        """[B, J] → the environment's own actions, [B, *shape]."""
        return self.values.to(terms.device)[terms].reshape(terms.shape[0], *self.shape)

    def nearest(self, actions: Tensor) -> Tensor:
        """The environment's own actions [B, *shape] → [B, J]: the terms of the nearest levels."""
        given = actions.reshape(len(actions), len(self.sizes)).double()
        return self.best(-(given[:, self.entries] - self.values.double()).abs())


def needs_terms(space: spaces.Space) -> bool:
    """Whether the space has too many actions to list."""
    require(
        isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary),
        f"The action space is {space}, and only Discrete, MultiDiscrete, MultiBinary and Box "
        "actions work. Convert it to one of those with an action wrapper.",
    )
    if isinstance(space, spaces.Box | spaces.Discrete):
        return isinstance(space, spaces.Box)
    return math.prod(map(len, _levels(space))) > MOST_COMBINATIONS


def action_terms(space: spaces.Space, levels: int | None = None) -> ActionTerms:
    """An entry of a Box gets `levels` evenly spaced values: by default 3, or 5 in up to two."""
    by_entry = _levels(space, levels)
    values = np.concatenate(by_entry).astype(storable_dtype(np.dtype(space.dtype)))
    return ActionTerms(torch.from_numpy(values), [*map(len, by_entry)], list(space.shape or ()))


def action_combinations(space: spaces.Space) -> Tensor:
    """[A, ...]: every action of a space that does not need terms, and is not Discrete."""
    dtype = storable_dtype(np.dtype(space.dtype))
    listed = np.array(list(itertools.product(*_levels(space))), dtype)
    return torch.from_numpy(listed).view(len(listed), *(space.shape or ()))


def _levels(space: spaces.Space, count: int | None = None) -> list[np.ndarray]:
    size = math.prod(space.shape or ())
    if isinstance(space, spaces.MultiDiscrete):
        pairs = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        return [np.arange(first, first + count) for first, count in pairs]
    if not isinstance(space, spaces.Box):
        return [np.arange(2)] * size
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    is_real = np.dtype(space.dtype).kind == "f"
    require(
        space.is_bounded() and (np.maximum(-low, high) < (_HUGE if is_real else 2**53)).all(),
        f"The action space {space} is unbounded, so its entries have no levels to choose from. "
        "Give the Box finite bounds, in the environment or with "
        "gymnasium.wrappers.TransformAction(env, lambda action: action, bounded_box).",
    )
    count = whole("levels", count, 2) if count is not None else 5 if size <= 2 else 3
    grid = np.linspace(low, high, count).T
    return [*map(np.unique, grid if is_real else grid.round())]


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """Wide unsigned types become int64, since torch has few operations on them."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def entry_levels(listed: Tensor) -> Tensor:
    """Actions [A, ...] → [A, J]: each entry's level, numbered on from one entry to the next."""
    entries = listed.reshape(len(listed), -1).unbind(1)
    levels = torch.stack([entry.unique(return_inverse=True)[1] for entry in entries], 1)
    sizes = levels.amax(0) + 1
    return levels + sizes.cumsum(0) - sizes
