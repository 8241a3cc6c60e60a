"""Forward-backward selection of the features that predict any of many targets.

Each pair of a column and a target has a z-score, which `significance` turns into evidence. A pair's
margin is its evidence less the threshold for so many tests, and is positive if it is significant.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.errors import number, require
from torchlmdp.matrices.checks import as_matrix, as_real
from torchlmdp.matrices.columns import TINY
from torchlmdp.matrices.scaling import without_sentinels
from torchlmdp.memory import CHUNK_ENTRIES
from torchlmdp.selection.significance import evidence, multiplicity, tail_weight
from torchlmdp.selection.standardised import StandardColumns, Standardised

_WORKING_SET = 128  # Targets, and candidate columns, that one pass works on.
_PASSES = 24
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

    Rows with the same value of `blocks` [n] form a separate regression, with an intercept;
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
    if isinstance(features, Tensor) and features.is_floating_point():
        features = without_sentinels(features)[0]
    x, y = Standardised(features, blocks), Standardised(targets, blocks)
    columns, converged = choose_columns(x, y, number("strictness", strictness), keep)
    margins = predictability(x[columns], y)
    return Selection(columns, ranked(margins, strictness), converged)


def choose_columns(
    features: Standardised,
    targets: Standardised,
    strictness: float = 1.0,
    keep: Tensor | None = None,
    extra_evidence: Tensor | float = 0.0,
) -> tuple[Tensor, bool]:
    """The `columns` and `converged` of `select`.

    `extra_evidence` [d] is added to each column's threshold. Targets are taken a working set at a
    time: `active` ones are being fitted, `found` ones have been, and the `pool` holds the rest.
    """
    nothing, kept = features.indices[:0], [] if keep is None else keep.tolist()
    if not (blocks := _blocks(features, targets, strictness, extra_evidence)):
        return nothing.new_tensor(kept), True
    chosen, converged = list(kept), False
    pool = targets.indices
    active = pool if len(pool) <= _WORKING_SET else nothing
    seen = {tuple(chosen)}
    found = nothing
    for _ in range(_PASSES):
        if len(active):
            candidates = _shortlist(blocks, chosen, active)
            chosen = _forward(blocks, chosen, candidates, active) if len(candidates) else chosen
            found = torch.cat([found, active]).unique()
            chosen = _backward(blocks, chosen, len(kept), found)
            if tuple(sorted(chosen)) not in seen:
                seen.add(tuple(sorted(chosen)))
                continue
        # The working set is spent. Other targets join it if something still predicts them.
        pool = pool[~torch.isin(pool, found)]
        margins = torch.stack([block.screen(chosen, pool) for block in blocks]).amax(0)
        pool = pool[ranked(margins, 0)]
        active = pool[:_WORKING_SET]
        if not len(active):
            converged = True
            break
    return nothing.new_tensor(chosen), converged


def predictability(features: Standardised, targets: Standardised) -> Tensor:
    """[T]: the margin by which these few columns predict each target, jointly or singly."""
    if not (blocks := _blocks(features, targets, 0.0)):
        return torch.full_like(targets.indices, -torch.inf, dtype=torch.float32)
    every = features.indices.tolist()
    rank = max(1, sum(block.basis(every).shape[1] for block in blocks))
    scores = sum(
        block.y.products(block.basis(every)).square().sum(1) * (block.rows - 1) for block in blocks
    )
    # Chernoff's bound for a χ² with `rank` degrees of freedom. A target that is a rare event
    # breaks that bound, so it has to pass the test of a single column.
    ratio = (torch.as_tensor(scores) / rank).clamp(min=1)
    jointly = rank * (ratio - 1 - ratio.log()) / 2 - math.log(len(ratio))
    light_tailed = torch.stack([block.y.tails**2 * 20 < block.rows for block in blocks]).any(0)
    singly = torch.stack([block.single_margins(every) for block in blocks]).amax(0)
    return torch.where(light_tailed, torch.maximum(jointly, singly), singly)


def ranked(margins: Tensor, strictness: float) -> Tensor:
    """The indices of the `margins` above `strictness`, best first."""
    order = margins.argsort(descending=True)
    return order[margins[order] > strictness]


def orthonormal(columns: Tensor) -> Tensor:
    """Float64 [n, rank]: an orthonormal basis of `columns` [n, c], whose norms are 1 or 0."""
    columns = columns.double()
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    nonzero = values > _EXPLAINED
    return columns @ (vectors[:, nonzero] / values[nonzero].sqrt())


def _blocks(
    features: Standardised,
    targets: Standardised,
    strictness: float,
    extra_evidence: Tensor | float = 0.0,
) -> list["_Block"]:
    pairs = list(zip(features.blocks, targets.blocks, strict=False))
    # Each block is one more test that noise could pass.
    return [_Block(x, y, math.log(len(pairs)) + strictness, extra_evidence) for x, y in pairs]


class _Block:
    """One block's standardised features `x` and targets `y`.

    The threshold of a pair is the sum of its `x_threshold` [d] and its `y_threshold` [T].
    """

    def __init__(
        self,
        x: StandardColumns,
        y: StandardColumns,
        strictness: float,
        extra_evidence: Tensor | float,
    ) -> None:
        self.rows, self.x, self.y = x.rows, x, y
        self.x_threshold = multiplicity(x.tails) + extra_evidence
        self.y_threshold = multiplicity(y.tails) + strictness
        self._basis: tuple[list[int], Tensor] = ([], x[[]])

    def basis(self, chosen: list[int]) -> Tensor:
        """An orthonormal basis [n, rank] of the chosen columns."""
        if self._basis[0] != chosen:
            self._basis = list(chosen), orthonormal(self.x[chosen]).float()
        return self._basis[1]

    def freedom(self, chosen: list[int]) -> int:
        """The residual degrees of freedom."""
        return max(self.rows - 1 - self.basis(chosen).shape[1], 0)

    def residual(self, values: Tensor, chosen: list[int]) -> Tensor:
        basis = self.basis(chosen)
        return torch.addmm(values, basis, basis.T @ values, alpha=-1)

    def scaled_residual(self, chosen: list[int], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Residuals whose products with unit columns are z-scores.

        Also returns the target's factor of the term size that `evidence` takes.
        """
        values = self.y[targets]
        if not chosen:
            return values * math.sqrt(self.rows - 1), self.y.tails[targets] / math.sqrt(self.rows)
        residual = self.residual(values, chosen)
        unexplained = residual.square().sum(0)
        scale = (self.freedom(chosen) / unexplained.clamp(min=TINY)).sqrt()
        scale *= unexplained > _EXPLAINED
        return residual * scale, tail_weight(residual) / math.sqrt(self.rows)

    def unexplained(self, chosen: list[int]) -> Tensor:
        """[d]: each column's squared norm off the chosen ones; infinite when that is nothing."""
        if not chosen:
            return torch.ones_like(self.x.tails)
        unexplained = 1 - self.x.products(self.basis(chosen)).square_().sum(1)
        return torch.where(unexplained > 10 * _EXPLAINED, unexplained, torch.inf)

    def screen(self, chosen: list[int], targets: Tensor) -> Tensor:
        """[targets]: the margin of the best column for each. This is the d × T product."""
        margins, norms = [self.y_threshold[:0]], self.unexplained(chosen).sqrt()[:, None]
        width = max(64, CHUNK_ENTRIES // max(len(norms), self.rows))
        for some in targets.split(width) if len(targets) else ():
            residual, term_sizes = self.scaled_residual(chosen, some)
            margins.append(self._best_margins(self.x.products(residual).div_(norms), term_sizes))
        return torch.cat(margins) - self.y_threshold[targets]

    def single_margins(self, columns: list[int]) -> Tensor:
        """[T]: `screen` with nothing chosen, in one pass over the targets. `columns` are all."""
        scores = self.y.products(self.x[columns] * math.sqrt(self.rows - 1)).T
        return self._best_margins(scores, self.y.tails / math.sqrt(self.rows)) - self.y_threshold

    def _best_margins(self, scores: Tensor, term_sizes: Tensor) -> Tensor:
        """z-scores [d, t] → [t]: the most evidence of any column, less that column's threshold."""
        # Columns of like tail weight share a threshold, so only their largest score matters.
        bins, margins = (4 * self.x.tails.clamp(min=0.5).log2()).floor(), []
        for members in (bins == value for value in bins.unique()):
            best = scores[members].abs_().amax(0).square_()
            margins.append(
                evidence(best, self.x.tails[members].mean() * term_sizes)
                - self.x_threshold[members].min()
            )
        return torch.stack(margins).amax(0)


def _shortlist(blocks: list[_Block], chosen: list[int], active: Tensor) -> Tensor:
    """The columns with the most evidence, or none if no column is significant."""
    margins = []
    for block in blocks:
        residual, term_sizes = block.scaled_residual(chosen, active)
        scores = block.x.products(residual).square_() / block.unexplained(chosen)[:, None]
        found = evidence(scores, block.x.tails[:, None] * term_sizes) - block.y_threshold[active]
        margins.append(found.amax(1) - block.x_threshold)
    best = torch.stack(margins).amax(0).topk(min(_WORKING_SET, len(blocks[0].x.tails)))
    return best.indices if best.values[0] > 0 else best.indices[:0]


def _forward(
    blocks: list[_Block], chosen: list[int], candidates: Tensor, active: Tensor
) -> list[int]:
    """Add significant columns from `candidates`, best first, by sweeping their Gram matrices."""
    residuals = [
        block.residual(torch.cat([block.x[candidates], block.y[active]], 1), chosen)
        for block in blocks
    ]
    count = len(candidates)
    gram = torch.stack([each[:, :count].double().T @ each.double() for each in residuals])
    unexplained = torch.stack([each[:, count:].double().square().sum(0) for each in residuals])
    term_sizes = torch.stack(
        [
            torch.outer(*tail_weight(each).split([count, len(active)])) / math.sqrt(len(each))
            for each in residuals
        ]
    )
    thresholds = torch.stack(
        [block.x_threshold[candidates, None] + block.y_threshold[active] for block in blocks]
    )
    freedom = unexplained.new_tensor([block.freedom(chosen) for block in blocks])
    chosen = list(chosen)
    for _ in range(count):
        norms = gram.diagonal(dim1=1, dim2=2)
        norms = torch.where(norms > 10 * _EXPLAINED, norms, torch.inf)
        weights = freedom[:, None] * (unexplained > _EXPLAINED) / unexplained.clamp(min=TINY)
        scores = (gram[..., count:].square() / norms[..., None] * weights[:, None]).float()
        gains = (scores * (evidence(scores, term_sizes) > thresholds)).sum((0, 2))
        best = int(gains.argmax())
        if gains[best] <= 0:
            break
        chosen.append(int(candidates[best]))
        pivot = gram[:, best] / norms[:, best, None].sqrt()
        freedom = (freedom - norms[:, best].isfinite().double()).clamp(min=0)
        unexplained = unexplained - pivot[:, count:].square()
        gram = gram - pivot[:, :count, None] * pivot[:, None]
    return chosen


def _backward(blocks: list[_Block], chosen: list[int], kept: int, targets: Tensor) -> list[int]:
    """Drop, weakest first, the columns that later ones have made needless for every target."""
    if len(chosen) == kept:
        return chosen
    summaries = []
    for block in blocks:
        x, y = block.x[chosen].double(), block.y[targets]
        gram = x.T @ x
        gram.diagonal().add_(1e-9)
        inverse = torch.linalg.inv(gram)
        residual = block.residual(y, chosen)
        unique_parts = x @ (inverse / inverse.diagonal().sqrt())
        summaries.append(
            (
                inverse,
                inverse @ (x.T @ y.double()),
                residual.double().square().sum(0),
                torch.outer(tail_weight(unique_parts), tail_weight(residual))
                / math.sqrt(block.rows),
                block.x_threshold[chosen, None] + block.y_threshold[targets],
            )
        )
    inverse, weights, unexplained, term_sizes, thresholds = map(
        torch.stack, zip(*summaries, strict=True)
    )
    freedom = unexplained.new_tensor([block.freedom(chosen) + 1 for block in blocks])[:, None, None]
    dropped: list[int] = []
    while True:
        gains = weights.square() / inverse.diagonal(dim1=1, dim2=2).clamp(min=TINY)[..., None]
        shares = gains * (gains > _EXPLAINED) / (unexplained[:, None] + gains).clamp(min=TINY)
        found = evidence(shares * freedom, term_sizes * (1 - shares).sqrt())
        margins = (found - thresholds).amax((0, 2))
        margins[[*range(kept), *dropped]] = torch.inf
        weakest = int(margins.argmin())
        if margins[weakest] > 0:
            return [column for index, column in enumerate(chosen) if index not in dropped]
        dropped.append(weakest)
        pivot = inverse[:, :, weakest, None] / inverse[:, weakest, weakest, None, None]
        unexplained = unexplained + gains[:, weakest]
        weights = weights - pivot * weights[:, weakest, None]
        inverse = inverse - pivot * inverse[:, weakest, None]
