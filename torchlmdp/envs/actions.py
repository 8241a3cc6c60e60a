"""A Gymnasium action space, as a list of actions or as terms for each entry of an action."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.splines import Splines
from torchlmdp.errors import require, whole
from torchlmdp.serialization import Rebuildable

MOST_COMBINATIONS = 1024  # So many are listed, which can express any interplay of the entries.
_CELLS = 64  # Of a smooth entry's range, among which an exploring action is drawn.
_HUGE = 1e30  # A bound beyond this, such as the largest float32, stands in for infinity.


@dataclass(frozen=True, eq=False)
class ActionTerms(Rebuildable, kind="action_terms"):
    """Actions of J entries, whose value is a weighted mean of the values of A terms.

    Entry j has `sizes[j]` levels, and `values` lists them, entry by entry. Each is a term. In the
    library an action is a position [J] on the scale of those terms' numbers, so costs grow with A,
    not with the combinations.

    Unless it is `smooth`, a position is a whole number, and Q is the mean of its J terms. Otherwise
    it may lie between levels: the terms are then `Splines`, with two more for each pair of entries.
    """

    values: Tensor
    sizes: Sequence[int]
    shape: Sequence[int]
    smooth: bool = False
    box: Tensor | None = None  # [2, J]: the space's bounds, if the levels span less.
    if TYPE_CHECKING:
        count: ClassVar[int]  # A.
        entries: ClassVar[Tensor]  # [levels]: the entry that each level belongs to.
        firsts: ClassVar[Tensor]  # [J]: each entry's first term.
        spans: ClassVar[Tensor]  # [J]: from there to its last.
        low: ClassVar[Tensor]  # [J]: each entry's ends, in the environment's units.
        high: ClassVar[Tensor]
        _grid: ClassVar[Tensor]  # [J, K]: each entry's terms.
        _padding: ClassVar[Tensor]  # [J, K]: the places that only pad an entry of fewer levels.
        _splines: ClassVar[Splines]

    def __post_init__(self) -> None:
        # Nothing is cached on first use, which may come while `torch.export` traces fake tensors.
        sizes, levels = torch.tensor(self.sizes)[:, None], torch.arange(max(self.sizes))
        grid = sizes.cumsum(0) - sizes + levels.minimum(sizes - 1)
        splines = Splines(list(self.sizes)) if self.smooth else None
        vars(self).update(
            count=len(self.values) + (splines.pairs.numel() if splines else 0),
            entries=torch.repeat_interleave(sizes[:, 0]),
            firsts=grid[:, 0],
            spans=sizes[:, 0] - 1,
            low=self.values[grid[:, 0]].double(),
            high=self.values[grid[:, -1]].double(),
            _grid=grid,
            _padding=levels >= sizes,
            _splines=splines,
        )

    def by_entry(self, scores: Tensor) -> Tensor:
        """[B, A, ...] → the levels' scores [B, J, K, ...], with −∞ beyond an entry's last."""
        if min(self.sizes) == max(self.sizes):
            return scores[:, : len(self.values)].unflatten(1, (len(self.sizes), self.sizes[0]))
        terms, padding = self._grid.to(scores.device), self._padding.to(scores.device)
        padding = padding.view(*padding.shape, *[1] * (scores.ndim - 2))
        return scores[:, terms].masked_fill(padding, -torch.inf)

    def best_levels(self, scores: Tensor) -> Tensor:
        """[B, A] → [B, J]: each entry's level of the highest score."""
        return self.by_entry(scores).argmax(2) + self.firsts.to(scores.device)

    def best(self, scores: Tensor) -> Tensor:
        """The terms' values [B, A] → the positions [B, J] of the highest Q."""
        if not self.smooth:
            return self.best_levels(scores)
        return self.at((self._splines.best(scores) + 1) / 2)

    def shares(self, positions: Tensor) -> Tensor:
        """[B, J] → [B, A]: each term's weight in Q. None is negative, and they sum to 1."""
        if self.smooth:
            return self._splines(2 * self.fractions(positions) - 1)
        shares = torch.zeros(len(positions), self.count, device=positions.device).double()
        return shares.scatter_(1, positions.long(), 1 / len(self.sizes))

    def at(self, fractions: Tensor) -> Tensor:
        """[B, J]: the positions that lie so far, from 0 to 1, along each entry's range."""
        return self.firsts.to(fractions) + fractions * self.spans.to(fractions)

    def fractions(self, positions: Tensor) -> Tensor:
        """The inverse of `at`, in float64."""
        positions = positions.double()
        return (positions - self.firsts.to(positions)) / self.spans.to(positions).clamp(min=1)

    def actions(self, positions: Tensor) -> Tensor:
        """[B, J] → the environment's own actions, [B, *shape]."""
        if self.smooth and positions.is_floating_point():
            fractions = self.fractions(positions)
            own = self.low.to(fractions) * (1 - fractions) + self.high.to(fractions) * fractions
            own = own.clamp(self.low.to(own), self.high.to(own))
            own = (own if self.values.is_floating_point() else own.round()).to(self.values.dtype)
        else:
            own = self.values.to(positions.device)[positions]
        return own.reshape(positions.shape[0], *self.shape)

    def positions(self, actions: Tensor) -> Tensor:
        """The inverse of `actions`, which gives the nearest position that there is."""
        if not self.smooth:
            return self.nearest(actions)
        above = actions.reshape(len(actions), len(self.sizes)).double() - self.low
        return self.at((above / (self.high - self.low)).nan_to_num().clamp(0, 1).float())

    def taking(self, positions: Tensor, others: "ActionTerms") -> Tensor:
        """Positions among the `others` → the nearest among these terms."""
        return self.positions(others.actions(positions))

    def nearest(self, actions: Tensor) -> Tensor:
        """The environment's own actions [B, *shape] → [B, J]: the terms of the nearest levels."""
        given = actions.reshape(len(actions), len(self.sizes)).double()
        return self.best_levels(-(given[:, self.entries] - self.values.double()).abs())

    def spanning(self, actions: Tensor) -> "ActionTerms":
        """Smooth terms over the range of the environment's own `actions`. Levels stay as set."""
        if not self.smooth:
            return self
        given = actions.reshape(len(actions), len(self.sizes)).double()
        low, high = (end.clamp(self.low, self.high).numpy() for end in given.aminmax(dim=0))
        levels = _spaced(low, high, max(self.sizes), self.values.numpy().dtype)
        values = torch.from_numpy(np.concatenate(levels))
        return replace(self, values=values, sizes=[*map(len, levels)], box=self.bounds)

    @property
    def bounds(self) -> Tensor:
        """[2, J]: those of the action space."""
        return torch.stack([self.low, self.high]) if self.box is None else self.box

    @property
    def volume(self) -> float:
        """One over the density of a uniform action. For levels, the number of combinations."""
        if not self.smooth:
            return math.prod(map(float, self.sizes))
        return float(self._cells()[1].sum(1).prod())

    def uniform(self, count: int, generator: torch.Generator) -> Tensor:
        """[count, J]: the positions of actions that are uniform in a smooth Box."""
        draws = torch.rand(count, len(self.sizes), generator=generator)
        if self.values.is_floating_point():
            return self.at(draws)
        return self.positions(self.low + (draws * (self.high - self.low + 1)).floor())

    def profiles(self, scores: Tensor) -> Tensor:
        """[B, A] → [B, J, G]: J·Q in each level or cell of an entry, the others being at best.

        Each entry's scores may be shifted together, and −∞ pads those of fewer cells.
        """
        if not self.smooth:
            return self.by_entry(scores)
        middles, padding = self.middles()
        points = 2 * self.fractions(middles.T).T - 1
        found = len(self.sizes) * self._splines.along(scores - scores[:, :1], points)
        return found.masked_fill(padding, -torch.inf)

    def middles(self) -> tuple[Tensor, Tensor]:
        """[J, G]: the position of each level or cell of an entry, and whether it only pads."""
        if not self.smooth:
            return self._grid, self._padding
        starts, widths = self._cells()
        middles = starts + (widths - int(not self.values.is_floating_point())) / 2
        return self.positions(middles.T).T, widths == 0

    def within(self, cells: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Positions [B, J] that are uniform in those cells of `profiles`, and their volume [B]."""
        if not self.smooth:
            return cells + self.firsts, torch.ones(len(cells), dtype=torch.float64)
        starts, widths = (each.T.gather(0, cells) for each in self._cells())
        own = starts + widths * torch.rand(cells.shape, generator=generator, dtype=torch.float64)
        return self.positions(own if self.values.is_floating_point() else own.floor()), widths.prod(
            1
        )

    def _cells(self) -> tuple[Tensor, Tensor]:
        """[J, G]: each cell's start and width. Whole numbers and a fixed entry count as 1 wide."""
        counted = (self.spans == 0) | (not self.values.is_floating_point())
        steps = (self.high - self.low + counted)[:, None] * torch.arange(_CELLS + 1) / _CELLS
        edges = self.low[:, None] + steps.where(~counted[:, None], steps.floor())
        return edges[:, :-1], edges.diff(dim=1)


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
    """An entry of a Box takes `levels` evenly spaced values, or without that any in its range."""
    by_entry = _levels(space, levels)
    values = np.concatenate(by_entry).astype(storable_dtype(np.dtype(space.dtype)))
    terms = ActionTerms(torch.from_numpy(values), [*map(len, by_entry)], list(space.shape or ()))
    gaps = values.dtype.kind == "f" or bool((terms.high - terms.low > terms.spans).any())
    return replace(terms, smooth=True) if levels is None and gaps else terms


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
        f"The action space {space} is unbounded, so its entries have no range to choose from. "
        "Give the Box finite bounds, in the environment or with "
        "gymnasium.wrappers.TransformAction(env, lambda action: action, bounded_box).",
    )
    count = whole("levels", count, 2) if count is not None else 5 if size <= 2 else 3
    return _spaced(low, high, count, storable_dtype(np.dtype(space.dtype)))


def _spaced(low: np.ndarray, high: np.ndarray, count: int, dtype: np.dtype) -> list[np.ndarray]:
    grid = np.linspace(low, high, count).T
    return [np.unique(each).astype(dtype) for each in (grid if dtype.kind == "f" else grid.round())]


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """Wide unsigned types become int64, since torch has few operations on them."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def entry_levels(listed: Tensor) -> Tensor:
    """Actions [A, ...] → [A, J]: each entry's level, numbered on from one entry to the next."""
    entries = listed.reshape(len(listed), -1).unbind(1)
    levels = torch.stack([entry.unique(return_inverse=True)[1] for entry in entries], 1)
    sizes = levels.amax(0) + 1
    return levels + sizes.cumsum(0) - sizes
