"""Frozen action values: what one round of least-squares value iteration leaves behind."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.features.selected import place_among
from torchlmdp.heads.base import Head
from torchlmdp.heads.elliptical import whiten
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.serialization import Rebuildable

_CHUNK_ENTRIES = 2**20
_FINEST = 1e-8  # No column's scale is a smaller share than this of the largest.


@dataclass(frozen=True)
class Confidence(Rebuildable, kind="confidence"):
    """Q = min(offset + ⟨φ, w⟩ + noise·u + novelty·u², top), for the elliptical bonus u.

    Negative coefficients give pessimistic values. u² counts as at most `widest`.
    """

    offset: float
    noise: float
    novelty: float
    widest: float
    top: float

    def bonus(self, leverages: Tensor) -> Tensor:
        """u² → the bonus."""
        squares = leverages.clamp(max=self.widest)
        return torch.add(squares * self.novelty, squares.sqrt(), alpha=self.noise)

    def values(self, fitted: Tensor, leverages: Tensor) -> Tensor:
        """⟨φ, w⟩ and u² → Q."""
        # For a large table each pass counts, so those that would change nothing are left out.
        squares = leverages.clamp(max=self.widest) if self.widest < math.inf else leverages
        values = torch.add(fitted, squares, alpha=self.novelty).add_(self.offset)
        if self.noise:
            values = values.add(squares.sqrt(), alpha=self.noise)
        return values.clamp(max=self.top) if self.top < math.inf else values


class Standardizer(Head, kind="standardizer"):
    """(features − shift) / scale, within any ±`limit`, and a last column of `constant`."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self, shift: Tensor, scale: Tensor, constant: float, limit: float | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)
        self.constant, self.limit = constant, limit

    @classmethod
    def by_range(cls, rows: Tensor) -> "Standardizer":
        """Brings each column of `rows` [..., c] to the same range, and rows to a norm near 1."""
        rows = rows.flatten(0, -2)
        low, high = rows.amin(0), rows.amax(0)
        # Sparse columns stay sparse: only one that keeps clear of zero is moved.
        shift = torch.zeros_like(low).clamp(low, high)
        reach = torch.maximum(high - shift, shift - low)
        moved = reach[reach > 0]
        if len(moved):
            # A column that has never moved gets the finest scale, so that any move is noticed.
            reach = reach.clamp(min=max(moved.min(), moved.max() * _FINEST))
        reach = torch.where(high > low, reach, torch.maximum(reach, shift.abs()))
        reach = torch.where(reach > 0, reach, 1)
        norm = (1 + float(((rows - shift) / reach).square().sum(1).mean())) ** 0.5
        return cls(shift, reach * norm, 1 / norm)

    @classmethod
    def by_spread(cls, rows: Tensor) -> "Standardizer":
        """Brings each column to mean 0 and variance 1. The constant is too large to be shrunk."""
        return cls(*centre_and_spread(rows.flatten(0, -2)), 1e4)

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of `forward`."""
        return rows[..., :-1] * self.scale + self.shift

    def unscaled(self, weights: Tensor) -> Tensor:
        """Weights [..., c + 1] on scaled rows → the same function on [features, 1]."""
        slopes = weights[..., :-1] / self.scale
        intercepts = weights[..., -1] * self.constant - slopes @ self.shift.to(slopes)
        return torch.cat([slopes, intercepts[..., None]], -1)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("shift", "scale", "constant", "limit")}

    def forward(self, rows: Tensor) -> Tensor:
        # Products of negligible entries would be subnormal, which is many times slower.
        scaled = nn.functional.hardshrink((rows - self.shift) / self.scale, 1e-10)
        if self.limit is not None:
            scaled = scaled.clamp(-self.limit, self.limit)
        return nn.functional.pad(scaled, (0, 1), value=self.constant)


class LinearQ(Head, kind="linear_q"):
    """Rows [B, A or 1, c] → Q [B, A], from `weights` [blocks, w] and `whitener` [blocks, w, w]."""

    weights: Tensor
    whitener: Tensor

    def __init__(
        self,
        weights: Tensor,
        whitener: Tensor,
        confidence: Confidence,
        standardizer: Standardizer | None,
    ) -> None:
        super().__init__()
        self.register_buffer("weights", weights)
        self.register_buffer("whitener", whitener)
        self.confidence, self.standardizer = confidence, standardizer

    def _arguments(self) -> dict[str, Any]:
        names = "weights", "whitener", "confidence", "standardizer"
        return {name: getattr(self, name) for name in names}

    def forward(self, rows: Tensor) -> Tensor:
        if self.standardizer is not None:
            rows = self.standardizer(rows)
        confidence, values = self.confidence, fitted(rows, self.weights)
        if confidence.noise or confidence.novelty:
            return confidence.values(values, leverages(rows, self.whitener))
        return (values + confidence.offset).clamp(max=confidence.top)


class StepwiseQ(Head, kind="stepwise_q"):
    """A linear head for each step, as `weights` [steps, blocks, c] and `offsets` [steps, blocks].

    It stands in for a list of heads where there are very many, as in the covers of a long horizon.
    """

    weights: Tensor
    offsets: Tensor

    def __init__(self, weights: Tensor, offsets: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)
        self.register_buffer("offsets", offsets)

    def _arguments(self) -> dict[str, Any]:
        return {"weights": self.weights, "offsets": self.offsets}

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, step: int) -> Callable[[Tensor], Tensor]:
        return lambda rows: (rows * self.weights[step]).sum(-1) + self.offsets[step]


class TableQ(Head, kind="table_q"):
    """States [B] → their rows of `table` [S, A]."""

    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table)

    def _arguments(self) -> dict[str, Any]:
        return {"table": self.table}

    def forward(self, states: Tensor) -> Tensor:
        return self.table[states]


class ListedQ(Head, kind="listed_q"):
    """States [B] → their rows of `table`, whose last is for any not among the sorted `states`."""

    states: Tensor
    table: Tensor

    def __init__(self, states: Tensor, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("states", states)
        self.register_buffer("table", table)

    def _arguments(self) -> dict[str, Any]:
        return {"states": self.states, "table": self.table}

    def forward(self, states: Tensor) -> Tensor:
        return self.table[place_among(self.states, states)]


class IndicatorQ(TableQ, kind="indicator_q"):
    """Rows [B, 1, c] → the row of `table` [c + 1, A] for the column that is 1, or else the last.

    It is linear in the columns, so a count that a log showed only as 0 or 1 keeps its slope.
    """

    def forward(self, rows: Tensor) -> Tensor:
        lit = rows[:, 0].to(self.table.dtype)
        return lit @ self.table[:-1] + (1 - lit.sum(1, keepdim=True)) * self.table[-1]


class DecodedQ(Head, kind="decoded_q"):
    """Rows [B, A or 1, w] → the row of `table` [S, A] for the state that `decoder` gives them."""

    decoder: Tensor
    table: Tensor

    def __init__(self, decoder: Tensor, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("decoder", decoder)
        self.register_buffer("table", table)

    def _arguments(self) -> dict[str, Any]:
        return {"decoder": self.decoder, "table": self.table}

    @staticmethod
    def decode(rows: Tensor, decoder: Tensor) -> Tensor:
        """[B]: the state with the highest score. `decoder` is [w + 1, S], the intercept last."""
        return torch.addmm(decoder[-1], rows.mean(1).double(), decoder[:-1]).argmax(1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.table[self.decode(rows, self.decoder)]


class Envelope(Head, kind="envelope"):
    """The lowest of several heads' values."""

    def __init__(self, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    def _arguments(self) -> dict[str, Any]:
        return {"heads": list(self.heads)}

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([head(inputs) for head in self.heads]).amin(0)


def fitted(rows: Tensor, weights: Tensor) -> Tensor:
    """⟨φ, w⟩ in float64: rows [B, A or 1, w] and weights [1 or A, w, ...] → [B, A, ...]."""
    weights = weights.to(rows.dtype)
    if len(weights) == 1:
        return (rows @ weights[0]).double()
    values = rows[:, 0] @ weights.transpose(0, 1).flatten(1)
    return values.view(rows.shape[0], len(weights), *weights.shape[2:]).double()


def leverages(rows: Tensor, whitener: Tensor) -> Tensor:
    """φᵀΛ⁻¹φ in float64: rows [B, A or 1, w] and the whitener [1 or A, k, w] → [B, A]."""
    blocks, rank, _ = whitener.shape
    chunk = max(1, _CHUNK_ENTRIES // (rows.shape[1] * blocks * rank))
    if not torch.compiler.is_compiling() and rows.shape[0] > chunk:
        whole = rows.new_empty(len(rows), max(blocks, rows.shape[1]), dtype=torch.float64)
        for part, room in zip(rows.split(chunk), whole.split(chunk), strict=True):
            room.copy_(leverages(part, whitener))
        return whole
    return whiten(rows, whitener.to(rows.dtype)).square().sum(-1).double()
