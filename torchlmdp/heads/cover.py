"""Greedy Cover: a few policies that together reach whatever can be reached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torchlmdp.errors import number, require, whole
from torchlmdp.heads.base import Head
from torchlmdp.matrices.columns import TINY

P = TypeVar("P")


@dataclass(frozen=True)
class Cover(Generic[P]):
    """`policies` (Ψ) with mixture `weights`, and the `reach` [policies, m] of each to each anchor.

    `uncovered` [m] marks the anchors (U) that are left. If `complete`, no policy reaches those with
    total probability `tolerance`; otherwise the cover stopped at `max_policies`.
    """

    policies: list[P]
    weights: Tensor
    reach: Tensor
    uncovered: Tensor
    complete: bool


class GreedyCover(Head):
    """Covers the anchors of an emulator, or the states of a model whose true vectors are known.

    `tolerance` (ξ) is the probability below which what is left is not worth another policy.
    """

    expectations: Tensor
    weights: Tensor
    _resizable = ("expectations", "weights")

    def __init__(self, dim: int, tolerance: float = 0.01, max_policies: int | None = None) -> None:
        super().__init__()
        self.tolerance = number("tolerance", tolerance, above=True)
        self.max_policies = None if max_policies is None else whole("max_policies", max_policies)
        self.register_buffer("expectations", torch.zeros(0, whole("dim", dim), dtype=torch.float64))
        self.register_buffer("weights", torch.zeros(0, dtype=torch.float64))

    def forward(self, vectors: Tensor) -> Tensor:
        """[..., dim] → [...]: the probability that the fitted mixture gives each vector's state."""
        return vectors @ (self.weights @ self.expectations).to(vectors.dtype)

    @torch.no_grad()
    def fit(
        self,
        vectors: Tensor,
        planner: Callable[[Tensor], tuple[P, Tensor]],
        thresholds: Tensor | None = None,
        already: Tensor | None = None,
    ) -> Cover[P]:
        """Cover the anchors whose `vectors` (μ) are [m, dim].

        `planner(direction)` returns a policy that maximises ⟨E[φ], direction⟩, and its E[φ]. A
        policy covers an anchor that it reaches with probability `thresholds` [m]; by default that
        is (ξ/2C)·‖μ‖₁, where C is the vectors' total ℓ₁ mass. `already` [m] is the probability
        that other samples give each anchor; the weights then lean towards the anchors that lack it.
        """
        dim = self.expectations.shape[1]
        require(
            vectors.ndim == 2 and vectors.shape[1] == dim,
            f"vectors must have shape [anchors, {dim}], not {list(vectors.shape)}.",
        )
        vectors = vectors.to(self.expectations)
        if thresholds is None:
            masses = vectors.abs().sum(1)
            thresholds = self.tolerance * masses / (2 * masses.sum())
        uncovered = torch.ones(len(vectors), dtype=torch.bool, device=vectors.device)
        policies: list[Any] = []
        expectations = self.expectations[:0]
        complete = True
        while uncovered.any():
            if len(policies) == self.max_policies:
                complete = False
                break
            direction = vectors[uncovered].sum(0)
            policy, expected = planner(direction)
            expected = expected.to(vectors)
            if expected @ direction < self.tolerance:
                break
            policies.append(policy)
            expectations = torch.cat([expectations, expected[None]])
            # The default thresholds always let some anchor go. With higher ones the nearest goes.
            shares = torch.where(uncovered, vectors @ expected / thresholds.clamp(min=TINY), 0)
            uncovered &= shares < min(1.0, float(shares.max()))
        reach = expectations @ vectors.T
        weights = _mixture_weights(reach[:, ~uncovered], 0)
        if already is not None:
            weights = weights.lerp(
                _mixture_weights(reach[:, ~uncovered], already[~uncovered]), 0.75
            )
        self.expectations, self.weights = expectations, weights
        return Cover(policies, weights, reach, uncovered, complete)


def _mixture_weights(reach: Tensor, already: Tensor | float) -> Tensor:
    """The weights that maximise the anchors' mean log-probability, by EM.

    At that optimum every anchor gets at least 1/m of the best that any member gives it, and
    members that duplicate others share one member's weight.
    """
    reach = reach.clamp(min=1e-12) + already
    weights = reach.new_ones(len(reach)) / max(1, len(reach))
    for _ in range(100):
        weights = weights * (reach / (weights @ reach)).mean(1)
    return weights
