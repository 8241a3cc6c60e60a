"""Forward-backward selection of the features that predict any of many targets.

Each pair of a column and a target has a z-score, which `significance` turns into evidence. A pair's
margin is its evidence less the threshold for so many tests, and is positive if it is significant.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.errors import number, require
from torchlmdp.matrices.checks import as_matrix, as_real
from torchlmdp.matrices.columns import TINY
from torchlmdp.matrices.scaling import without_sentinels
from torchlmdp.memory import CHUNK_ENTRIES
from torchlmdp.selection.significance import central_moments, evidence, multiplicity, tail_weight
from torchlmdp.selection.standardised import (
    EXPLAINED,
    StandardColumns,
    narrowed,
    orthonormal,
    residuals,
    standardised,
)

WORKING_SET = 128  # Candidate columns, and new targets, that one pass works on.
_PASSES = 24
_NEW = 10 * EXPLAINED  # The share of a candidate that the chosen columns must leave.
_RIDGE = 1e-9  # It lets a column be chosen that is constant in one of the blocks.

Blocks = list[StandardColumns]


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
    x, y = standardised(features, blocks), standardised(targets, blocks)
    kept, strictness = [] if keep is None else keep.tolist(), number("strictness", strictness)
    chosen, converged = choose_columns(x, y, strictness, kept) if x and y else (kept, True)
    columns = targets.new_tensor(chosen, dtype=torch.long)
    margins = predictability(narrowed(x, columns), y)
    return Selection(columns, ranked(margins.to(targets.device), strictness), converged)


def parts_of(targets: Tensor, rewards: Tensor) -> Tensor:
    """[n, 2]: the reward and the next value. Apart, a small one is not lost beside a noisy one."""
    values = targets - rewards
    # The subtraction leaves rounding errors, which would pass for a signal in a constant value.
    values *= bool(values.max() - values.min() > 1e-12 * targets.abs().max())
    return torch.stack([rewards, values], 1)


def choose_columns(
    x: Blocks, y: Blocks, strictness: float | Tensor = 1.0, kept: Sequence[int] = ()
) -> tuple[list[int], bool]:
    """The `columns` and `converged` of `select`. Each column may have a `strictness` of its own.

    Many targets wait in a pool, and become active a working set at a time.
    """
    blocks = [_Block(*pair, math.log(len(x)) + strictness) for pair in zip(x, y, strict=True)]
    chosen, seen = list(kept), [{*kept}]
    every = torch.arange(len(y[0].tails), device=y[0].tails.device)
    active, pool = (every, every[:0]) if len(every) <= WORKING_SET else (every[:0], every)
    for _ in range(_PASSES):
        if len(active) and (margins := _margins(blocks, chosen, active)[0]).max() > 0:
            candidates = ranked(margins, -torch.inf)[:WORKING_SET].tolist()
            chosen[len(kept) :] = _stepwise(blocks, kept, chosen[len(kept) :], candidates, active)
            if {*chosen} not in seen:
                seen.append({*chosen})
                continue
        # The active targets are spent. Others join them if something still predicts those.
        pool = pool[ranked(_margins(blocks, chosen, pool)[1], 0)] if len(pool) else pool
        if not len(pool):
            return chosen, True
        active, pool = torch.cat([active, pool[:WORKING_SET]]), pool[WORKING_SET:]
    return chosen, False


def predictability(x: Blocks, y: Blocks) -> Tensor:
    """[T]: the margin by which the few columns `x` predict each target, jointly or singly."""
    if not (x and y):
        return torch.tensor(-torch.inf)
    every = torch.arange(len(x[0].tails), device=x[0].tails.device)
    # A correlation is symmetric, and this way round it takes one pass over the targets.
    swapped = [_Block(*pair, math.log(len(x))) for pair in zip(y, x, strict=True)]
    singly, bases = _margins(swapped, [], every)[0], [orthonormal(each[every]) for each in x]
    rank = max(1, sum(basis.shape[1] for basis in bases))
    scores = [b.products(a).square().sum(0) * (b.rows - 1) for a, b in zip(bases, y, strict=True)]
    # Chernoff's bound for a χ² with `rank` degrees of freedom. A target that is a rare event
    # breaks that bound, so it has to pass the test of a single column.
    ratio = (torch.stack(scores).sum(0) / rank).clamp(min=1)
    jointly = rank * (ratio - 1 - ratio.log()) / 2 - math.log(len(ratio))
    light_tailed = torch.stack([each.tails**2 * 20 < each.rows for each in y]).any(0)
    return torch.where(light_tailed, torch.maximum(jointly, singly), singly)


def ranked(margins: Tensor, least: float) -> Tensor:
    """The indices of the `margins` above `least`, best first."""
    above = (margins.view(-1) > least).nonzero()[:, 0]
    return above[margins.view(-1)[above].argsort(descending=True, stable=True)]


class _Block:
    """One block's features `x` and targets `y`, and their parts of a pair's threshold."""

    def __init__(self, x: StandardColumns, y: StandardColumns, strictness: float | Tensor) -> None:
        self.x, self.y = x, y
        self.x_threshold, self.y_threshold = (
            multiplicity(x.tails) + strictness,
            multiplicity(y.tails),
        )


def _margins(blocks: list[_Block], chosen: list[int], targets: Tensor) -> tuple[Tensor, Tensor]:
    """The best margin of each column [d], and of each of `targets`, given the `chosen` columns.

    It is −∞ where no pair comes near its threshold. This is the d × T product.
    """
    by_column = torch.full_like(blocks[0].x.tails, -torch.inf)
    by_target = by_column.new_full(targets.shape, -torch.inf)
    for block in blocks:
        x, basis = block.x, orthonormal(block.x[chosen]).float()
        left = _inverse(1 - x.products(basis).square_().sum(0), _NEW) if chosen else 1
        width, freedom = (
            max(WORKING_SET // 2, CHUNK_ENTRIES // max(len(by_column), x.rows)),
            _freedom(basis),
        )
        for some, found in zip(targets.split(width), by_target.split(width), strict=True):
            errors = residuals(block.y[some], basis)
            moments, bars = central_moments(errors), block.y_threshold[some]
            errors *= (freedom * _inverse(x.rows * moments[0], EXPLAINED)).sqrt()
            scores = x.products(errors).square_().mul_(left)
            # Evidence is at most half of a score, so few pairs are worth working out.
            rows, columns = (scores > bars.min() + block.x_threshold.min()).nonzero().unbind(1)
            sizes = x.tails[columns] * tail_weight(moments)[rows] / math.sqrt(x.rows)
            margins = (
                evidence(scores[rows, columns], sizes) - block.x_threshold[columns] - bars[rows]
            )
            by_column.scatter_reduce_(0, columns, margins, "amax")
            found.scatter_reduce_(0, rows, margins, "amax")
    return by_column, by_target


def _stepwise(
    blocks: list[_Block], kept: Sequence[int], chosen: list[int], new: list[int], targets: Tensor
) -> list[int]:
    """Add the significant `new` columns to `chosen`, best first, and then drop needless ones.

    Both sweep each block's Gram matrix (Goodnight, 1979). Whether a column is in or out, its entry
    for a target, squared and over its diagonal, is the error that it explains of that target.
    """
    columns, data, freedom = [*chosen, *new], [], []
    inside: list[int] = []
    for block in blocks:
        basis = orthonormal(block.x[list(kept)]).float()
        data.append(residuals(torch.cat([block.x[columns], block.y[targets]], 1), basis).double())
        freedom.append(_freedom(basis))
    count, gram = len(columns), torch.stack([each[:, : len(columns)].T @ each for each in data])
    diagonal, cross = gram.diagonal(dim1=1, dim2=2).add_(_RIDGE), gram[..., count:]
    errors = torch.stack([each[:, count:].square().sum(0) for each in data])
    bars = torch.stack([x.x_threshold[columns, None] + x.y_threshold[targets] for x in blocks])

    def sweep(place: int) -> None:
        pivot, row = diagonal[:, place, None].clone(), gram[:, place].clone()
        errors.sub_(row[:, count:].square() / pivot)
        gram.baddbmm_(row[:, :count, None], (row / pivot)[:, None], alpha=-1)
        gram[:, place], gram[:, :, place] = row / pivot.abs(), row[:, :count] / pivot.abs()
        diagonal[:, place] = -1 / pivot[:, 0]
        inside.remove(place) if place in inside else inside.append(place)

    def term_sizes() -> Tensor:
        """[blocks, count, t], from the part of each column and target that the others leave."""
        sizes = []
        for values, swept in zip(data, gram, strict=True):
            parts = values.index_fill(1, targets.new_tensor(inside), 0)
            tails = tail_weight(central_moments(parts - values[:, inside] @ swept[inside]))
            sizes.append(torch.outer(tails[:count], tails[count:]) / math.sqrt(len(values)))
        return torch.stack(sizes)

    def left() -> Tensor:
        """[blocks, 1, 1]: the residual degrees of freedom."""
        rank = (1 + _RIDGE * diagonal[:, inside]).sum(1)
        return (rank.new_tensor(freedom) - rank).clamp(min=0)[:, None, None]

    for place in range(len(chosen)):
        sweep(place)
    sizes = term_sizes()
    while True:
        gains = cross.square() * _inverse(diagonal, _NEW)[..., None]
        scores = (gains * _inverse(errors, EXPLAINED)[:, None] * left()).float()
        totals = (scores * (evidence(scores, sizes) > bars)).sum((0, 2))
        if not totals.any():
            break
        sweep(int(totals.argmax()))
    sizes = term_sizes()
    while inside:
        gains = cross[:, inside].square() / -diagonal[:, inside, None]
        shares = gains * (gains > EXPLAINED) / (errors[:, None].clamp(min=TINY) + gains)
        found = evidence(shares * (left() + 1), sizes[:, inside] * (1 - shares).sqrt())
        margins = (found - bars[:, inside]).amax((0, 2))
        if margins.min() > 0:
            break
        sweep(inside[int(margins.argmin())])
    return [columns[place] for place in inside]


def _freedom(basis: Tensor) -> int:
    return max(len(basis) - 1 - basis.shape[1], 0)


def _inverse(values: Tensor, least: float) -> Tensor:
    return torch.where(values > least, 1 / values, 0)
