"""Frozen action values: what one round of least-squares value iteration leaves behind."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from torchlmdp.features.selected import fingerprints, place_among
from torchlmdp.heads.base import Head
from torchlmdp.heads.elliptical import whiten
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.memory import chunked
from torchlmdp.serialization import Rebuildable


@dataclass(frozen=True)
class Confidence(Rebuildable, kind="confidence"):
    """Q = min(offset + ⟨φ, w⟩ + noise·u + novelty·u², top), for the elliptical bonus u.

    Negative coefficients give pessimistic values. u² counts as at most `widest`.
    """

    offset: float = 0.0
    noise: float = 0.0
    novelty: float = 0.0
    widest: float = math.inf
    top: float = math.inf

    @property
    def uses_leverages(self) -> bool:
        return bool(self.noise or self.novelty)

    def bonus(self, leverages: Tensor) -> Tensor:
        """u² → the bonus."""
        squares = leverages.clamp(max=self.widest)
        return torch.add(squares * self.novelty, squares.sqrt(), alpha=self.noise)

    def values(self, fitted: Tensor, leverages: Callable[[], Tensor]) -> Tensor:
        """⟨φ, w⟩ → Q. The leverages cost more than the fit, so they are read only if needed."""
        values = fitted + self.offset
        if self.uses_leverages:
            values = values + self.bonus(leverages())
        return values.clamp(max=self.top) if self.top < math.inf else values


class FittedQ(Head, kind="fitted_q"):
    """One step's Q, from a linear function, a table or their sum, as `confidence` adjusts it.

    The function has `weights` [1 or A, c + 1] and a `whitener` [1 or A, k, c + 1], with the
    intercept last. It reads the first c features, within any `limits` [2, c]. The `table`
    [S + 1, A] has a row for each of the sorted `states`, and a last one for all others. Alone, it
    reads state numbers. Beside a function, a state is the fingerprint of all its features.
    """

    _resizable = "weights", "whitener", "limits", "states", "table", "table_leverages"
    _exact = torch.float64, torch.float32
    weights: Tensor
    whitener: Tensor
    limits: Tensor
    states: Tensor
    table: Tensor
    table_leverages: Tensor
    _confidence: Tensor

    def __init__(
        self,
        confidence: Confidence = Confidence(),
        weights: Tensor | None = None,
        whitener: Tensor | None = None,
        limits: Tensor | None = None,
        states: Tensor | None = None,
        table: Tensor | None = None,
        table_leverages: Tensor | None = None,
    ) -> None:
        super().__init__()
        parts = weights, whitener, limits, states, table, table_leverages
        self.confidence, held = confidence, weights if table is None else table
        absent = torch.zeros(0, dtype=torch.float64, device=None if held is None else held.device)
        for name, part in zip(self._resizable, parts, strict=True):
            self.register_buffer(name, absent if part is None else part)
        self.register_buffer("_confidence", absent.new_tensor(astuple(confidence)))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        self.confidence = Confidence(*self._confidence.tolist())

    def forward(self, inputs: Tensor) -> Tensor:
        """Rows [B, A or 1, ·] or state numbers [B] → Q [B, A], in float64."""
        return self.confidence.values(self.fitted(inputs), lambda: self.leverages(inputs))

    def fitted(self, inputs: Tensor, keys: Tensor | None = None) -> Tensor:
        """[B, A]: the regression's own values. `keys` spare it the fingerprints."""
        if not self.weights.numel():
            return self.table[self._places(inputs)]
        values = fitted(self._rows(inputs).double(), self.weights)
        if not self.table.numel():
            return values
        return values + self.table[self._places(inputs if keys is None else keys)]

    def leverages(self, inputs: Tensor) -> Tensor:
        """[B, A]: φᵀΛ⁻¹φ, which for a table is 1/(n + λ) after n visits."""
        if self.table.numel():
            return self.table_leverages[self._places(inputs)]
        return leverages(self._rows(inputs), self.whitener)

    def _rows(self, inputs: Tensor) -> Tensor:
        rows = inputs[..., : self.weights.shape[1] - 1]
        return with_intercept(rows.clamp(*self.limits.to(rows)) if self.limits.numel() else rows)

    def _places(self, inputs: Tensor) -> Tensor:
        return place_among(self.states, inputs if inputs.ndim == 1 else fingerprints(inputs[:, 0]))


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

    def forward(self, states: Tensor) -> Tensor:
        return self.table[states]


def fitted(rows: Tensor, weights: Tensor) -> Tensor:
    """⟨φ, w⟩ in float64: rows [B, A or 1, w] and weights [1 or A, w, ...] → [B, A, ...]."""
    weights = weights.to(rows.dtype)
    if len(weights) == 1:
        return (rows @ weights[0]).double()
    values = rows[:, 0] @ weights.transpose(0, 1).flatten(1)
    return values.view(rows.shape[0], len(weights), *weights.shape[2:]).double()


def leverages(rows: Tensor, whitener: Tensor) -> Tensor:
    """φᵀΛ⁻¹φ in float64: rows [B, A or 1, w] and the whitener [1 or A, k, w] → [B, A]."""
    whitener, entries = whitener.to(rows.dtype), rows.shape[1] * math.prod(whitener.shape[:2])
    chunks = [rows] if torch.compiler.is_compiling() else chunked(rows, entries)
    norms = [torch.linalg.vector_norm(whiten(chunk, whitener), dim=-1) for chunk in chunks]
    return torch.cat(norms).double().square()
