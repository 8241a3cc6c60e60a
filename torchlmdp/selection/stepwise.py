"""Forward-backward selection of the features that predict any of many targets."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.errors import number, require
from torchlmdp.matrices.checks import Matrix, as_matrix, as_real
from torchlmdp.matrices.columns import TINY
from torchlmdp.selection.significance import evidence, multiplicity, spikiness
from torchlmdp.selection.units import Floats, Units, units_of

_WORKING_SET = 128  # Targets, and candidate columns, that one pass works on.
_PASSES = 24
_SCORES = 2**21  # That are held at once.
_EXPLAINED = 1e-5  # A column or target with less than this share left counts as explained.


class Selection(NamedTuple):
    """The chosen `columns`, and the targets that they predict, best predicted first.

    `converged` is False if columns were still being added at the last pass.
    """

    columns: Tensor
    predictable: Tensor
    converged: bool


def select(
    features: Any,
    targets: Any,
    blocks: Tensor | None = None,
    keep: Tensor | None = None,
    *,
    strictness: float = 1.0,
) -> Selection:
    """Choose the columns of `features` [n, d] that help to predict some column of `targets` [n, T].

    Rows with the same value of `blocks` [n] form a regression of their own, with an intercept;
    all share the chosen columns, which start with `keep`. Each pair of a column and a target is
    tested alone, so noise among d columns and T targets costs only log(d·T) in evidence. The
    result does not depend on the scale of any column. Rows must be independent. The chance of
    choosing any noise is at most about exp(−`strictness`). `targets` may be [n], and any of the
    tensors an array. Bits and bytes among `features`, and sparse ones, are read as they are.
    """
    features, targets = as_matrix("features", features), as_real("targets", targets)
    targets = targets if isinstance(features, Tensor) else targets.cpu()
    targets = targets[:, None] if targets.ndim == 1 else targets
    blocks = None if blocks is None else torch.as_tensor(blocks)
    keep = None if keep is None else torch.as_tensor(keep, dtype=torch.long)
    require(
        features.ndim == targets.ndim == 2
        and features.shape[0] == len(targets)
        and (blocks is None or blocks.shape == features.shape[:1]),
        f"features must be [n, d], targets [n] or [n, T] and blocks [n], but the first two are "
        f"{list(features.shape)} and {list(targets.shape)}.",
    )
    require(
        keep is None or ((keep >= 0) & (keep < features.shape[1])).all(),
        f"keep must list columns from 0 to {features.shape[1] - 1}.",
    )
    sides = Standardised(features, blocks), Standardised(targets, blocks)
    columns, converged = choose_columns(*sides, number("strictness", strictness), keep)
    margins = predictability(sides[0][columns], sides[1])
    return Selection(columns, ranked(margins, strictness), converged)


class Standardised:
    """A matrix [n, c] as the tests read it: for each block, its `Units`.

    Making one costs more than a test does, so several tests can share it. Indexing takes columns.
    """

    def __init__(self, values: Matrix, blocks: Tensor | None = None) -> None:
        dense, width = isinstance(values, Tensor), values.shape[1]
        self.indices = torch.arange(width, device=values.device if dense else "cpu")
        masks = [] if blocks is None else [blocks == each for each in blocks.unique()]
        groups = (
            (values[own if dense else own.cpu().numpy()] for own in masks) if masks else [values]
        )
        self.units = [units_of(own) for own in groups if own.shape[0] > 2 and width]
        require(
            all(each.spikes.isfinite().all() for each in self.units),
            "features and targets must be finite, and some are not.",
        )

    def __getitem__(self, columns: Tensor) -> "Standardised":
        part = copy.copy(self)
        part.indices = self.indices[: len(columns)]
        part.units = [Floats(x[columns], x.spikes[columns]) for x in self.units if len(columns)]
        return part


def choose_columns(
    features: Standardised,
    targets: Standardised,
    strictness: float = 1.0,
    keep: Tensor | None = None,
    doubts: Tensor | float = 0.0,
) -> tuple[Tensor, bool]:
    """The `columns` and `converged` of `select`. Each column needs its `doubts` [d] more nats."""
    nothing, kept = features.indices[:0], [] if keep is None else keep.tolist()
    if not (parts := _blocks(features, targets, strictness, doubts)):
        return nothing.new_tensor(kept), True
    chosen, converged = list(kept), False
    pool = targets.indices
    active = pool if len(pool) <= _WORKING_SET else nothing
    seen = {tuple(chosen)}
    found = nothing
    for _ in range(_PASSES):
        if len(active):
            fresh = _shortlist(parts, chosen, active)
            chosen = _forward(parts, chosen, fresh, active) if len(fresh) else chosen
            found = torch.cat([found, active]).unique()
            chosen = _backward(parts, chosen, len(kept), found)
            if tuple(sorted(chosen)) not in seen:
                seen.add(tuple(sorted(chosen)))
                continue
        # The working set is spent. Other targets join it if something still predicts them.
        pool = pool[~torch.isin(pool, found)]
        margins = torch.stack([part.screen(chosen, pool) for part in parts]).amax(0)
        order = margins.argsort(descending=True)
        pool = pool[order[margins[order] > 0]]
        active = pool[:_WORKING_SET]
        if not len(active):
            converged = True
            break
    return nothing.new_tensor(chosen), converged


def predictability(features: Standardised, targets: Standardised) -> Tensor:
    """[T]: the evidence that these few columns predict each target, beyond its being one of T."""
    if not (parts := _blocks(features, targets, 0.0)):
        return torch.full_like(targets.indices, -torch.inf, dtype=torch.float32)
    every = features.indices.tolist()
    rank = max(1, sum(part.basis(every).shape[1] for part in parts))
    scores = sum(
        part.y.against(part.basis(every)).square().sum(1) * (part.rows - 1) for part in parts
    )
    # Chernoff's bound for a χ² with `rank` degrees of freedom. A target that is a rare event
    # breaks that bound, so it has to pass the test of a single column.
    ratio = (torch.as_tensor(scores) / rank).clamp(min=1)
    jointly = rank * (ratio - 1 - ratio.log()) / 2 - math.log(len(ratio))
    smooth = torch.stack([part.y_spikes**2 * 20 < part.rows for part in parts]).any(0)
    singly = torch.stack([part.singly(every) for part in parts]).amax(0)
    return torch.where(smooth, torch.maximum(jointly, singly), singly)


def ranked(margins: Tensor, strictness: float) -> Tensor:
    """The indices of the `margins` above `strictness`, best first."""
    order = margins.argsort(descending=True)
    return order[margins[order] > strictness]


def _blocks(
    features: Standardised, targets: Standardised, strictness: float, doubts: Tensor | float = 0.0
) -> list["_Block"]:
    sides = list(zip(features.units, targets.units, strict=False))
    # Each block is one more chance for noise to pass.
    return [_Block(*each, math.log(len(sides)) + strictness, doubts) for each in sides]


class _Block:
    """One regression's standardised features `x` and targets `y`, with each column's bar."""

    def __init__(self, x: Units, y: Units, bar: float, doubts: Tensor | float) -> None:
        self.rows, self.x, self.spikes, self.y, self.y_spikes = x.rows, x, x.spikes, y, y.spikes
        self.x_bar, self.y_bar = multiplicity(x.spikes) + doubts, multiplicity(y.spikes) + bar
        self._basis: tuple[list[int], Tensor] = ([], x[[]])

    def basis(self, chosen: list[int]) -> Tensor:
        """An orthonormal basis [n, rank] of the chosen columns."""
        if self._basis[0] != chosen:
            x = self.x[chosen].double()
            values, vectors = torch.linalg.eigh(x.T @ x)
            real = values > _EXPLAINED
            self._basis = list(chosen), (x @ (vectors[:, real] / values[real].sqrt())).float()
        return self._basis[1]

    def freedom(self, chosen: list[int]) -> int:
        return max(self.rows - 1 - self.basis(chosen).shape[1], 0)

    def residual(self, values: Tensor, chosen: list[int]) -> Tensor:
        basis = self.basis(chosen)
        return torch.addmm(values, basis, basis.T @ values, alpha=-1)

    def scaled_residual(self, chosen: list[int], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Residuals whose products with unit columns are z-scores, and their jumps."""
        own = self.y[targets]
        if not chosen:
            return own * math.sqrt(self.rows - 1), self.y_spikes[targets] / math.sqrt(self.rows)
        residual = self.residual(own, chosen)
        left = residual.square().sum(0)
        scale = (self.freedom(chosen) / left.clamp(min=TINY)).sqrt() * (left > _EXPLAINED)
        return residual * scale, spikiness(residual) / math.sqrt(self.rows)

    def unexplained(self, chosen: list[int]) -> Tensor:
        """[d]: each column's squared norm off the chosen ones; infinite when that is nothing."""
        if not chosen:
            return torch.ones_like(self.spikes)
        left = 1 - self.x.against(self.basis(chosen)).square_().sum(1)
        return torch.where(left > 10 * _EXPLAINED, left, torch.inf)

    def screen(self, chosen: list[int], targets: Tensor) -> Tensor:
        """[targets]: the margin of the best column for each. This is the d × T product."""
        margins, norms = [self.y_bar[:0]], self.unexplained(chosen).sqrt()[:, None]
        for some in (
            targets.split(max(64, _SCORES // max(len(norms), self.rows))) if len(targets) else ()
        ):
            residual, jumps = self.scaled_residual(chosen, some)
            margins.append(self._best(self.x.against(residual).div_(norms), jumps))
        return torch.cat(margins) - self.y_bar[targets]

    def singly(self, columns: list[int]) -> Tensor:
        """[T]: `screen` with nothing chosen, in one pass over the targets. `columns` are all."""
        scores = self.y.against(self.x[columns] * math.sqrt(self.rows - 1)).T
        return self._best(scores, self.y_spikes / math.sqrt(self.rows)) - self.y_bar

    def _best(self, scores: Tensor, jumps: Tensor) -> Tensor:
        """z-scores [d, t] → [t]: the most evidence of any column, beyond that column's bar."""
        # Columns of like spikiness share a threshold, so only their largest score matters.
        bins, margins = (4 * self.spikes.clamp(min=0.5).log2()).floor(), []
        for members in (bins == value for value in bins.unique()):
            best = scores[members].abs_().amax(0).square_()
            margins.append(
                evidence(best, self.spikes[members].mean() * jumps) - self.x_bar[members].min()
            )
        return torch.stack(margins).amax(0)


def _shortlist(parts: list[_Block], chosen: list[int], active: Tensor) -> Tensor:
    """The columns with the most evidence, or none if no column is significant."""
    margins = []
    for part in parts:
        residual, jumps = part.scaled_residual(chosen, active)
        scores = part.x.against(residual).square_() / part.unexplained(chosen)[:, None]
        found = evidence(scores, part.spikes[:, None] * jumps) - part.y_bar[active]
        margins.append(found.amax(1) - part.x_bar)
    best = torch.stack(margins).amax(0).topk(min(_WORKING_SET, len(parts[0].spikes)))
    return best.indices if best.values[0] > 0 else best.indices[:0]


def _forward(parts: list[_Block], chosen: list[int], fresh: Tensor, active: Tensor) -> list[int]:
    """Add significant columns from `fresh`, best first, by sweeping their Gram matrices."""
    residuals = [
        part.residual(torch.cat([part.x[fresh], part.y[active]], 1), chosen) for part in parts
    ]
    count = len(fresh)
    gram = torch.stack([each[:, :count].double().T @ each.double() for each in residuals])
    left = torch.stack([each[:, count:].double().square().sum(0) for each in residuals])
    jumps = torch.stack(
        [
            torch.outer(*spikiness(each).split([count, len(active)])) / math.sqrt(len(each))
            for each in residuals
        ]
    )
    bars = torch.stack([p.x_bar[fresh, None] + p.y_bar[active] for p in parts])
    freedom = left.new_tensor([part.freedom(chosen) for part in parts])
    chosen = list(chosen)
    for _ in range(count):
        norms = gram.diagonal(dim1=1, dim2=2)
        norms = torch.where(norms > 10 * _EXPLAINED, norms, torch.inf)
        weights = freedom[:, None] * (left > _EXPLAINED) / left.clamp(min=TINY)
        scores = (gram[..., count:].square() / norms[..., None] * weights[:, None]).float()
        gains = (scores * (evidence(scores, jumps) > bars)).sum((0, 2))
        best = int(gains.argmax())
        if gains[best] <= 0:
            break
        chosen.append(int(fresh[best]))
        pivot = gram[:, best] / norms[:, best, None].sqrt()
        freedom = (freedom - norms[:, best].isfinite().double()).clamp(min=0)
        left = left - pivot[:, count:].square()
        gram = gram - pivot[:, :count, None] * pivot[:, None]
    return chosen


def _backward(parts: list[_Block], chosen: list[int], kept: int, targets: Tensor) -> list[int]:
    """Drop, weakest first, the columns that later ones have made needless for every target."""
    if len(chosen) == kept:
        return chosen
    summaries = []
    for part in parts:
        x, y = part.x[chosen].double(), part.y[targets]
        gram = x.T @ x
        gram.diagonal().add_(1e-9)
        inverse = torch.linalg.inv(gram)
        residual = part.residual(y, chosen)
        own_parts = x @ (inverse / inverse.diagonal().sqrt())
        summaries.append(
            (
                inverse,
                inverse @ (x.T @ y.double()),
                residual.double().square().sum(0),
                torch.outer(spikiness(own_parts), spikiness(residual)) / math.sqrt(part.rows),
                part.x_bar[chosen, None] + part.y_bar[targets],
            )
        )
    inverse, weights, left, jumps, bars = map(torch.stack, zip(*summaries, strict=True))
    freedom = left.new_tensor([part.freedom(chosen) + 1 for part in parts])[:, None, None]
    dropped: list[int] = []
    while True:
        gains = weights.square() / inverse.diagonal(dim1=1, dim2=2).clamp(min=TINY)[..., None]
        shares = gains * (gains > _EXPLAINED) / (left[:, None] + gains).clamp(min=TINY)
        margins = (evidence(shares * freedom, jumps * (1 - shares).sqrt()) - bars).amax((0, 2))
        margins[[*range(kept), *dropped]] = torch.inf
        weakest = int(margins.argmin())
        if margins[weakest] > 0:
            return [column for index, column in enumerate(chosen) if index not in dropped]
        dropped.append(weakest)
        pivot = inverse[:, :, weakest, None] / inverse[:, weakest, weakest, None, None]
        left = left + gains[:, weakest]
        weights = weights - pivot * weights[:, weakest, None]
        inverse = inverse - pivot * inverse[:, weakest, None]
