"""The emulator: a few anchor states whose vectors stand in for one step's transitions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlmdp.errors import number, require, whole
from torchlmdp.heads.base import Head
from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.checks import Backend
from torchlmdp.matrices.columns import TINY, in_blocks, magnitudes, slabs, with_intercept
from torchlmdp.selection.anchors import group_anchors
from torchlmdp.selection.dynamics import Dynamics, find_dynamics
from torchlmdp.selection.stepwise import WORKING_SET, select
from torchlmdp.solvers import emulator_program, lasso

_SPARE_MASS = 1.25


@dataclass(frozen=True)
class EmulatorQuality:
    """The fit on its samples, with every feature scaled to a largest magnitude of 1.

    `mass` is Σ‖μ̂ʲ‖₁. `worst_negative` is the size of the most negative ⟨φᵢ, μ̂ʲ⟩, and `worst_total`
    is the largest Σⱼ⟨φᵢ, μ̂ʲ⟩. Both stay near 0 and 1 if the transitions are linear in the features.
    `worst_error` is the largest root mean square gap between `predict` and the regression of a
    next-step coordinate. `widening` above 1 says that the program's bounds had to be widened.
    """

    mass: float
    worst_negative: float
    worst_error: float
    widening: float
    converged: bool
    worst_total: float = math.nan


class Emulator(Head):
    """Vectors μ̂ʲ and anchors φ̄(x̃ʲ), such that Σⱼ⟨φ, μ̂ʲ⟩·φ̄(x̃ʲ) predicts the next step's features.

    Features are `dim` wide, and the next step's `next_dim`. With `blocks` above 1 they are state
    features, each action has a block of weights, and the methods need `actions`. The
    `vectors` act on `embed(features)`: the selected `columns` and a constant. With `radius`, the
    columns come from the ℓ₁-ball Lasso instead of forward-backward selection.
    """

    columns: Tensor
    vectors: Tensor
    anchors: Tensor
    _resizable = ("columns", "vectors", "anchors")

    def __init__(
        self,
        dim: int,
        next_dim: int | None = None,
        blocks: int = 1,
        *,
        radius: float | None = None,
        backend: Backend = "torch",
    ) -> None:
        super().__init__()
        self.dim, self.blocks = whole("dim", dim), whole("blocks", blocks)
        self.radius = None if radius is None else number("radius", radius, above=True)
        self.backend = backend
        next_dim = whole("next_dim", dim if next_dim is None else next_dim)
        self.register_buffer("columns", torch.zeros(0, dtype=torch.long))
        self.register_buffer("vectors", torch.zeros(0, blocks, dtype=torch.float64))
        self.register_buffer("anchors", torch.zeros(0, next_dim))

    def embed(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        """[..., dim] → [..., k], the space of `vectors`."""
        rows = with_intercept(features[..., self.columns].double())
        return in_blocks(rows, self._blocks_of(actions), self.blocks)

    def forward(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        """[..., dim] → [..., m]: the probability of arriving at each anchor.

        These are the ⟨φ, μ̂ʲ⟩, projected onto p ≥ 0 and Σp ≤ 1. The rest is the chance of an end.
        """
        return _onto_simplex(self.embed(features, actions) @ self.vectors.T).to(self.anchors.dtype)

    def predict(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        """[..., dim] → [..., next_dim]: the expected next-step features."""
        return self(features, actions) @ self.anchors

    @torch.no_grad()
    def fit(
        self,
        features: Tensor,
        next_features: Tensor,
        actions: Tensor | None = None,
        ended: Tensor | None = None,
    ) -> EmulatorQuality:
        """Fit to n transitions: `features` [n, dim], and `next_features` (φ̄) [n, next_dim].

        Transitions marked in `ended` [n] arrive at no anchor, and their next features are ignored.
        """
        shapes = [list(features.shape), list(next_features.shape)]
        expected = [[len(features), self.dim], [len(features), self.anchors.shape[1]]]
        require(shapes == expected, f"fit needs tensors of shapes {expected}, not {shapes}.")
        require(ended is None or not ended.all(), "fit needs a transition that has not ended.")
        features, next_features = features.to(self.anchors), next_features.to(self.anchors)
        require(
            (features.sum() + next_features.sum()).isfinite(),
            "fit was given NaN or infinite values.",
        )
        blocks = self._blocks_of(actions)
        going = slice(None) if ended is None or not ended.any() else ~ended
        taken = None if blocks is None else blocks[going]
        dynamics = find_dynamics(features[going], next_features[going], taken, taken)
        return self.emulate(dynamics, features, next_features[going], blocks, going)

    @torch.no_grad()
    def fit_indicators(
        self, states: Tensor, next_states: Tensor, actions: Tensor, counts: Tensor, anchors: Tensor
    ) -> EmulatorQuality:
        """`fit` for features that are indicators of states, given as the index that is 1.

        Row i stands for `counts[i]` transitions, and `next_states` is −1 after an end. `anchors`
        [m] are the next states to emulate. The least-squares vectors are then the transitions'
        frequencies, which are feasible as they are. An action that was never tried arrives nowhere.
        """
        next_dim, pairs = self.anchors.shape[1], actions * (self.dim + 1) + states
        totals = pairs.bincount(counts, self.blocks * (self.dim + 1)).clamp(min=TINY)
        # Every other next state, and an end, counts in one more vector, which is left out.
        places = anchors.new_full((next_dim + 1,), len(anchors))
        places[anchors] = torch.arange(len(anchors), device=anchors.device)
        vectors = self.vectors.new_zeros(len(anchors) + 1, len(totals))
        vectors.index_put_((places[next_states], pairs), counts / totals[pairs], accumulate=True)
        self.columns, self.vectors = torch.arange(self.dim, device=anchors.device), vectors[:-1]
        self.anchors = torch.nn.functional.one_hot(anchors, next_dim).to(self.anchors)

        # The regression predicts the frequency of a next state that is no anchor, and this gives 0.
        missed = (next_states >= 0) & (places[next_states] == len(anchors))
        cells, cell_of = (pairs * next_dim + next_states)[missed].unique(return_inverse=True)
        squares = cell_of.bincount(counts[missed]).square() / totals[cells // next_dim]
        errors = (cells % next_dim).bincount(squares, 1) / totals.sum()
        arriving = self.vectors.sum(0)
        return EmulatorQuality(
            mass=float(arriving.sum()),
            worst_negative=max(0.0, -float(vectors.min())),
            worst_error=math.sqrt(errors.max()),
            widening=1.0,
            converged=True,
            worst_total=float(arriving.max()),
        )

    @torch.no_grad()
    def emulate(
        self,
        dynamics: Dynamics,
        features: Tensor,
        arrivals: Tensor,
        blocks: Tensor | None,
        going: Tensor | slice,
    ) -> EmulatorQuality:
        """The rest of `fit`, after selection. `arrivals` are those of the rows `going`."""
        self.columns, coordinates = dynamics.columns, dynamics.predictable
        labels = group_anchors(self.embed(features, blocks)[going], arrivals, coordinates)
        members = self.anchors.new_zeros(len(features), int(labels.max()) + 1)
        members[going] = torch.nn.functional.one_hot(labels).to(members)
        shares = (members[going] / members.sum(0)).T
        self.anchors = torch.cat([shares @ part.to(shares) for part in slabs(arrivals)], 1)

        # Anchors are few and free of the next step's noise, so they expose weaker features.
        self.columns = select(features, members, blocks, keep=self.columns).columns
        coordinates = coordinates[:WORKING_SET]  # The program constrains the best predicted.
        targets = members.new_zeros(len(features), len(coordinates))
        targets[going] = arrivals[:, coordinates].to(targets)
        return self._solve(features, blocks, members, targets, self.anchors[:, coordinates])

    def _solve(
        self,
        features: Tensor,
        blocks: Tensor | None,
        members: Tensor,
        targets: Tensor,
        anchors: Tensor,
    ) -> EmulatorQuality:
        """Regress the targets, start from the least-squares vectors, and make them feasible."""
        target_scale = magnitudes(targets)
        outcomes = torch.cat([members.double(), targets / target_scale], 1)
        if self.radius is None:
            fitted = least_squares(
                features[:, self.columns].double(), outcomes, blocks, self.blocks
            )
        else:
            dense = in_blocks(features.double(), blocks, self.blocks)
            fitted = lasso(dense, outcomes, radius=self.radius, backend=self.backend).weights
            fitted = fitted.view(self.blocks, self.dim, -1)
            self.columns = fitted.any(2).any(0).nonzero().squeeze(1)
            fitted = torch.nn.functional.pad(fitted[:, self.columns], (0, 0, 0, 1))
        design = self.embed(features, blocks)
        scale = magnitudes(design)
        design /= scale
        fitted = fitted.flatten(0, 1) * scale[:, None]
        start, weights = fitted.split([members.shape[1], targets.shape[1]], 1)

        # A regression on k columns is itself off by about k/n of the noise variance.
        count, size = design.shape
        regression = design @ weights
        noise = (regression - targets / target_scale).square().mean(0)
        tolerances = (noise + 1 / count) * (size + 3 * math.sqrt(2 * size)) / count
        fit = emulator_program(
            design,
            anchors / target_scale,
            weights,
            start.T,
            tolerances=tolerances,
            mass=_SPARE_MASS * float(start.abs().sum()) + 1 / count,
            tol=1e-2,
            backend=self.backend,
        )
        self.vectors = fit.vectors / scale
        report, linear = fit.report, design @ fit.vectors.T
        gaps = _onto_simplex(linear) @ (anchors / target_scale).to(linear) - regression
        return EmulatorQuality(
            mass=report.mass,
            worst_negative=report.worst_negative,
            worst_error=math.sqrt(max(gaps.square().mean(0).tolist(), default=0.0)),
            widening=report.widening,
            converged=report.converged,
            worst_total=float(linear.sum(1).max()),
        )

    def _blocks_of(self, actions: Tensor | None) -> Tensor | None:
        if self.blocks == 1:
            return None
        require(actions is not None, "actions are needed when there is a block for each action.")
        return actions


def _onto_simplex(values: Tensor) -> Tensor:
    """The nearest point with p ≥ 0 and Σp ≤ 1, along the last axis.

    It is max(v − θ, 0), where θ is the largest of 0 and of (Σ of the k largest v − 1) / k.
    """
    excess = values.sort(descending=True).values.cumsum(-1) - 1
    shifts = excess / torch.arange(1, values.shape[-1] + 1, device=values.device)
    return (values - torch.nn.functional.pad(shifts, (1, 0)).amax(-1, keepdim=True)).clamp(min=0)
