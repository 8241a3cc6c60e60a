"""A smooth basis of a real-valued action, and the maximum of a function in its span."""

import numpy as np
import torch
from torch import Tensor

_PAIR_SHARE = 1 / 3  # Of the basis: the pairs' terms together, beside the entries' own.
_MOST_PAIRED = 24  # Entries. With more, the pairs' terms would outnumber the rest eight to one.
_ASCENT_STEPS = 8  # Of coordinate ascent, in whole sweeps.
_FLAT = 1e-6  # The least curvature, which puts a line's vertex far beyond one of its ends.


class Splines:
    """Functions on [−1, 1]^J that are never negative and sum to 1.

    Entry j has `sizes[j]` quadratic B-splines. After those, each of the `pairs` of entries has
    (1 + uᵢuⱼ)/2 and (1 − uᵢuⱼ)/2. Along one entry, any combination of them is a quadratic on each
    of a few intervals, so its maximum there has a closed form.
    """

    def __init__(self, sizes: list[int]) -> None:
        self.entries, intervals = len(sizes), max(1, max(sizes) - 2)
        moving = torch.tensor([j for j, size in enumerate(sizes) if size > 1], dtype=torch.long)
        self.pairs = torch.combinations(moving[: len(moving) * (len(moving) <= _MOST_PAIRED)]).T
        paired = _PAIR_SHARE * bool(self.pairs.numel())
        self._pair_weight = paired / max(1, self.pairs.shape[1]) / 2
        self._knots = torch.linspace(-1, 1, intervals + 1)
        self._ends = torch.stack([self._knots[:-1], self._knots[1:]])[..., None]
        blocks = [_coefficients(size, self._knots.double().numpy()) for size in sizes]
        # [J·S·3, levels]: from the entries' terms to the coefficients of 1, u and u² in Q.
        self._polynomials = torch.block_diag(*blocks) * (1 - paired) / self.entries
        places = torch.full((self.entries, self.entries), self.pairs.shape[1])
        places[*self.pairs] = places[*self.pairs.flip(0)] = torch.arange(self.pairs.shape[1])
        self._pair_places = places.flatten()

    def __call__(self, points: Tensor) -> Tensor:
        """[B, J] → [B, A]: each function's value."""
        own = self._powers(points).flatten(1) @ self._polynomials.to(points)
        products = points[:, self.pairs[0]] * points[:, self.pairs[1]]
        paired = torch.cat([1 + products, 1 - products], 1) * self._pair_weight
        return torch.cat([own.clamp(min=0), paired], 1)

    def best(self, weights: Tensor) -> Tensor:
        """[B, A] → [B, J]: where that combination is highest, by coordinate ascent."""
        weights = weights - weights[:, :1]
        weights = (weights / weights.abs().amax(1, keepdim=True).clamp(min=1e-30)).float()
        (constant, slope, curve), coupling = self._parts(weights)
        low, high = self._ends.to(weights)
        # A convex interval is highest at an end, so its chord can stand in for it.
        concave = curve.clamp(max=-_FLAT)
        if len(low) > 1:  # The chord of all of [−1, 1] has the same slope.
            excess = curve - concave
            constant, slope = constant - excess * low * high, slope + excess * (low + high)

        def peak(slope: Tensor, reach: Tensor, entry: int | slice) -> Tensor:
            """The intervals [..., S, B] of an `entry` → its highest point [..., 1, B]."""
            vertex = (slope * reach).clamp(low, high)
            if len(low) == 1:
                return vertex
            heights = constant[entry].addcmul(vertex, slope.addcmul(vertex, concave[entry]))
            return vertex.gather(-2, heights.max(-2, keepdim=True).indices)

        reaches = -0.5 / concave
        points = peak(slope, reaches, slice(None))[:, 0]
        sweeps = max(2, _ASCENT_STEPS // self.entries) if self.pairs.numel() else 0
        by_entry = list(enumerate(zip(coupling, slope, reaches, strict=True)))
        for j, (others, own, reach) in by_entry * sweeps:
            points[j : j + 1] = peak(own + (others * points).sum(0), reach, j)
        return points.T

    def along(self, weights: Tensor, points: Tensor) -> Tensor:
        """[B, J, G]: the combination at each entry's `points` [J, G], the others being at best."""
        polynomials, coupling = self._parts(weights)
        own = torch.einsum("gjsp,pjsb->bjg", self._powers(points.T.to(weights)), polynomials)
        slopes = (coupling * self.best(weights).T).sum(1).T
        return own + slopes[..., None] * points.to(weights)

    def _powers(self, points: Tensor) -> Tensor:
        """[B, J] → [B, J, S, 3]: 1, u and u² in each point's interval, and 0 in the others."""
        knots = self._knots.to(points)
        interval = (points[..., None] >= knots[1:-1]).sum(2, keepdim=True)
        inside = interval == torch.arange(len(knots) - 1, device=points.device)
        powers = torch.stack([torch.ones_like(points), points, points.square()], 2)
        return inside[..., None] * powers[:, :, None]

    def _parts(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """[B, A] → each interval's coefficients [3, J, S, B], and those of uᵢuⱼ [J, J, B]."""
        levels, pairs, entries = self._polynomials.shape[1], self.pairs.shape[1], self.entries
        own, agreeing, opposed = weights.T.split([levels, pairs, pairs])
        polynomials = (self._polynomials.to(weights) @ own).unflatten(0, (entries, -1, 3))
        products = torch.cat([(agreeing - opposed) * self._pair_weight, 0 * own[:1]])
        coupling = products[self._pair_places.to(weights.device)].unflatten(0, (entries, entries))
        return polynomials.permute(2, 0, 1, 3), coupling


def _coefficients(size: int, knots: np.ndarray) -> Tensor:
    """[S·3, size]: so many B-splines, as the coefficients of 1, u and u² between the `knots`."""
    from scipy.interpolate import BSpline

    degree = min(2, size - 1)
    own_knots = np.pad([*knots[: size - degree], 1], degree, "edge")
    points = np.linspace(knots[:-1], knots[1:], 3, axis=1)
    values = BSpline(own_knots, np.eye(size), degree)(points)
    return torch.from_numpy(np.linalg.solve(points[..., None] ** [0, 1, 2], values)).flatten(0, 1)
