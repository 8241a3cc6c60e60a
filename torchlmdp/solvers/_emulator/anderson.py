"""Anderson acceleration of a fixed-point iteration."""

import torch
from torch import Tensor

MEMORY = 8


class Anderson:
    """Extrapolates an iteration x ↦ g(x) on flat vectors that begins at `start`."""

    def __init__(self, start: Tensor) -> None:
        self.point = self.image = start
        self.images = start.new_empty(MEMORY, len(start))
        self.residuals = torch.empty_like(self.images)
        self.products = start.new_zeros(MEMORY, MEMORY, dtype=torch.float64)
        self.count, self.size = 0, 0.0

    def extrapolate(self, image: Tensor) -> Tensor:
        """Given g of the last point returned, return the next point."""
        residual = image - self.point
        size = float(residual @ residual)
        if self.count > 1 and size > self.size:
            # The last extrapolation did harm, so return to the plain step that it replaced.
            self.point, self.count = self.image, 0
            return self.point
        self.point, self.image, self.size = image, image, size
        if size == 0:
            return image
        slot, kept = self.count % MEMORY, min(self.count + 1, MEMORY)
        self.count += 1
        self.images[slot], self.residuals[slot] = image, residual
        self.products[slot, :kept] = self.products[:kept, slot] = self.residuals[:kept] @ residual
        # The combination of residuals that is shortest, among those whose weights sum to one.
        system = self.products[:kept, :kept].clone()
        system.diagonal().add_(10 * torch.finfo(image.dtype).eps * system.trace())
        weights = torch.linalg.solve(system, torch.ones_like(system[0]))
        # Differences keep large weights of opposite signs from amplifying rounding.
        self.point = image + (weights / weights.sum()).to(image) @ (self.images[:kept] - image)
        return self.point
