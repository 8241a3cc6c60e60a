"""The emulator's program in the eigenbasis of the Gram matrix, as both back ends solve it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The ridge of the metric, as a share of a typical column's mean square.
RIDGE = 1e-4
# An infeasible program is widened to this multiple of a widening known to be needed. At the least
# widening itself the feasible set is a point, however far that is from the start.
WIDENING_STEP = 2.0


class Solution(NamedTuple):
    """What a back end found: `point` [m, k] is in the eigenbasis."""

    point: Tensor
    converged: bool
    iterations: int
    widening: float


@dataclass(frozen=True)
class Problem:
    """Minimise Σ metric·(X − start)² over X [m, k], the vectors being X·basisᵀ, subject to

    - sign: X·rowsᵀ ≥ 0;
    - mass: ‖X·basisᵀ‖₁ ≤ widening·mass;
    - fit: each row of (targetsᵀ·X)·√spectrum lies within √widening·radii of `centres`.
    """

    rows: Tensor  # [u, k] the distinct feature rows
    shares: Tensor  # [u] the share of the samples equal to each row
    basis: Tensor  # [k, k] eigenvectors of the mean Gram matrix
    spectrum: Tensor  # [k] its eigenvalues
    metric: Tensor  # [k] the same with the ridge
    start: Tensor  # [m, k]
    targets: Tensor  # [m, T]
    centres: Tensor  # [T, k]
    radii: Tensor  # [T]
    accepted: Tensor  # [T] the errors that count as within `radii`: larger only at the floor
    mass: float

    def objective(self, point: Tensor) -> float:
        return float(((point - self.start).square() @ self.metric).sum())

    def predictions(self, point: Tensor) -> Tensor:
        """Return ⟨φ, μʲ⟩ for each anchor and distinct row, [m, u]."""
        return point @ self.rows.T

    def mass_of(self, point: Tensor) -> float:
        return float((point @ self.basis.T).abs().sum())

    def errors(self, point: Tensor) -> Tensor:
        """Return each coordinate's root mean squared error, [T]."""
        return ((self.targets.T @ point) * self.spectrum.sqrt() - self.centres).norm(dim=1)

    def widening_for(self, point: Tensor) -> float:
        """Return the least widening at which `point` meets the mass and fit constraints."""
        ratios = (self.errors(point) / self.accepted).square()
        return max([self.mass_of(point) / self.mass, *ratios.tolist()])

    def violation(self, point: Tensor, widening: float) -> float:
        """Return the largest violation of a constraint, relative to that constraint's scale."""
        excess, predictions = self.widening_for(point) / widening - 1, self.predictions(point)
        if (lowest := float(predictions.min())) >= 0:
            return excess
        scale = float(predictions.abs_().amax(dim=0) @ self.shares)
        # When the answer is zero, only the distance moved gives a scale.
        return max(excess, -lowest / max(scale, 1e-2 * self.objective(point) ** 0.5))


def build_problem(
    features: Tensor,
    targets: Tensor,
    weights: Tensor,
    start: Tensor,
    tolerances: Tensor,
    mass: float,
    tol: float,
) -> Problem:
    """Rotate float64 inputs, shaped as `emulator_program` takes them, into the eigenbasis."""
    rows, counts = _distinct_rows(features)
    shares = counts / len(features)
    gram = rows.T @ (rows * shares[:, None])
    spectrum, basis = torch.linalg.eigh(gram)
    spectrum = spectrum.clamp(min=0)
    squares = gram.diagonal()[gram.diagonal() > 0]
    ridge = RIDGE * (float(squares.median()) if len(squares) else 1.0)
    centres = (weights.T @ basis) * spectrum.sqrt()
    # No factor widens a tolerance of zero, so each has a floor at the solver's own accuracy.
    # Aiming below the floor spares meeting it to a relative `tol`, which is tol² of the size.
    sizes = torch.maximum(centres.norm(dim=1), targets.abs().amax(dim=0) * _size(start, gram))
    roots = tolerances.sqrt().masked_fill(sizes == 0, 1.0)
    return Problem(
        rows=rows @ basis,
        shares=shares,
        basis=basis,
        spectrum=spectrum,
        metric=spectrum + ridge,
        start=start @ basis,
        targets=targets,
        centres=centres,
        radii=torch.maximum(roots, tol / 2 * sizes),
        accepted=torch.maximum(roots, tol * sizes),
        mass=mass,
    )


def _size(vectors: Tensor, gram: Tensor) -> Tensor:
    """Return the root mean square over samples of the norm of the anchors' predictions."""
    return ((vectors @ gram) * vectors).sum().clamp(min=0).sqrt()


def _distinct_rows(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows [u, k] and their counts [u]."""
    # Sorting one key per row is many times faster than `unique(dim=0)`. Only neighbours that are
    # equal in full are merged, so a collision of keys costs time and never a constraint.
    probe = torch.arange(1, features.shape[1] + 1).to(features).sin()
    keys = features @ probe
    order = keys.argsort()
    ordered = features[order]
    first = torch.ones_like(keys, dtype=torch.bool)
    first[1:] = (ordered[1:] - ordered[:-1]).abs_().sum(dim=1) > 0
    return ordered[first], torch.bincount(first.cumsum(0) - 1).to(features)
