"""Random Fourier features."""

import math

import torch
from torch import Tensor

from torchlmdp.envs.observations import Space
from torchlmdp.errors import checked_seed, number
from torchlmdp.features.observed import Identity
from torchlmdp.features.scaled import KernelEncoder
from torchlmdp.memory import require_memory


class Fourier(KernelEncoder, kind="fourier"):
    """√(2 / width)·cos(⟨ω, x⟩ + b) for random ω and b, so that ‖ψ‖₂ is about 1.

    Each ω involves two or three of the scaled observation's entries, so that inner products
    approximate a sum of Gaussian kernels on such subsets. `bandwidth` sets their length, which
    grows with the number of entries, up to six, because the same width has more to cover.
    """

    frequencies: Tensor
    phases: Tensor
    _by_density = True

    def __init__(
        self, space: Space, width: int = 256, bandwidth: float = 0.18, seed: int = 0
    ) -> None:
        super().__init__(Identity(space), width)
        self.bandwidth = number("bandwidth", bandwidth, above=True)
        require_memory(
            8 * self.inputs.width * self.width, f"width={self.width:,}", "Use fewer features."
        )
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        entries = self.space.size
        orders = (2 + torch.arange(self.width) % 2).clamp(max=entries)
        ranks = torch.rand(entries, self.width, generator=generator).argsort(0)
        directions = torch.randn(self.inputs.width, self.width, generator=generator)
        directions *= (ranks < orders)[self.inputs._entries]
        self.register_buffer(
            "frequencies", directions * 2**0.5 / (self.bandwidth * orders * min(entries, 6) / 2)
        )
        self.register_buffer("phases", 2 * math.pi * torch.rand(self.width, generator=generator))

    def _default_name(self, column: int) -> str:
        return f"fourier{column}"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        angles = self._scaled(observations) @ self.frequencies + self.phases
        return angles.cos() * (2 / self.width) ** 0.5
