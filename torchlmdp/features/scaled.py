"""Encoders of an observation whose entries have been brought to a common scale."""

import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder
from torchlmdp.features.observed import Identity
from torchlmdp.matrices.columns import quantiles

# Bounds beyond this, such as the largest float32, only stand in for infinity.
_HUGE = 1e6
# Bounds that are this many times wider than the data say nothing about its scale, and nor does
# a value that lies so many times the spread of the others away from them, as a sentinel does.
_LOOSE = 20
# A range is chosen again when the data calls for one that is this many times as wide, or that.
_OUTGROWN, _SHRUNK = 1.3, 0.5


class ScaledEncoder(Encoder):
    """Maps each entry's range to [−1, 1], and a Discrete entry to its indicators.

    The range is the space's where that is bounded. Elsewhere it is [−1, 1] until `calibrate` has
    seen data.
    """

    centre: Tensor
    radius: Tensor
    _seen: Tensor
    # Whether the scale follows where the data is dense, for features that work beyond [−1, 1].
    _by_density = False

    def __init__(self, inputs: Identity, width: int) -> None:
        super().__init__(width)
        self.inputs = inputs
        self.space: ObservationSpec = inputs.space
        low, high, bounded = self._bounds()
        self.register_buffer("centre", torch.where(bounded, (low + high) / 2, 0).float())
        self.register_buffer("radius", torch.where(bounded, (high - low) / 2, 1).float())
        self.register_buffer("_seen", bounded.all())

    def _bounds(self) -> tuple[Tensor, Tensor, Tensor]:
        entries, indicator = self.inputs._entries.cpu(), self.inputs._indicator.cpu()
        # Indicators keep their 0 and 1, so that those at 0 add nothing to a projection.
        origin = 0 if self.inputs.origin is None else self.inputs.origin.cpu()
        low = torch.where(indicator, -0.5, (self.space.low - origin)[entries])
        high = torch.where(indicator, 0.5, (self.space.high - origin)[entries])
        high = torch.where(high == low, low + 1, high)
        return low, high, torch.maximum(low.abs(), high.abs()) < _HUGE

    @property
    def calibrated(self) -> bool:
        return bool(self._seen) and self.inputs.calibrated

    def calibrate(self, observations: Tensor) -> None:
        if not self.calibrated:
            unbounded = ~self._bounds()[2]
            self.inputs.calibrate(observations)
            if self.inputs.origin is not None:
                unbounded |= (self.inputs.origin != 0)[self.inputs._entries].cpu()
            self._adopt(*self._ranges(observations), unbounded)

    def rescale(self, observations: Tensor) -> bool:
        """Fit the ranges to `observations` if they have drifted far from them, and say so.

        Unlike `calibrate`, this changes features that may be in use, and overrules loose bounds.
        """
        calibrated, shifted = self.calibrated, self.inputs.rescale(observations)
        centre, radius = self._ranges(observations)
        ratio = radius / self.radius.cpu()
        if calibrated and not shifted and ((ratio < _OUTGROWN) & (ratio > _SHRUNK)).all():
            return False
        self._adopt(centre, radius, ~self.inputs._indicator.cpu())
        return True

    def _adopt(self, centre: Tensor, radius: Tensor, entries: Tensor) -> None:
        entries = entries.to(self.device)
        self.centre = torch.where(entries, centre.to(self.centre), self.centre)
        self.radius = torch.where(entries, radius.to(self.radius), self.radius)
        self._seen = torch.ones_like(self._seen)

    @torch.no_grad()
    def _ranges(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the radius that `observations` suggest for each entry."""
        seen = self.inputs(observations).reshape(-1, self.inputs.width).double().cpu()
        require(len(seen) and seen.isfinite().all(), "observations must be finite, and not none.")
        low, high, _ = quantiles(seen, 0.01)
        margin = torch.where(high > low, _LOOSE * (high - low), torch.inf)
        seen = torch.where(
            (seen < low - margin) | (seen > high + margin), seen.clamp(low, high), seen
        )
        low, high, bounded = self._bounds()
        least, most = seen.amin(0), seen.amax(0)
        # An entry that has not moved shows no scale. Its size is the best guess at one.
        still = (most == least) | self.inputs._indicator.cpu()
        spread = torch.where(still, 2 * most.abs() + 2 * (most == 0), most - least)
        trusted = bounded & (still | (_LOOSE * spread >= high - low))
        radius = torch.where(trusted, high - low, spread) / 2
        if self._by_density:
            # The radius of a uniform distribution that is as spread out, allowing for rare values.
            typical = torch.maximum(3**0.5 * seen.std(0, correction=0), spread / 6)
            radius = torch.where(still, radius, torch.minimum(radius, typical))
        return torch.where(trusted, low + high, least + most) / 2, radius

    def _scaled(self, observations: Tensor) -> Tensor:
        """[..., *shape] → [..., inputs]."""
        return (self.inputs(observations) - self.centre) / self.radius


class KernelEncoder(ScaledEncoder):
    """A scaled encoder whose rows have a norm near 1, and whose columns need no further scaling."""
