"""Features that respond to a neighbourhood: radial basis functions and tile coding."""

import math

import torch
from torch import Tensor

from torchlmdp.envs.observations import Space
from torchlmdp.errors import checked_seed, number, whole
from torchlmdp.features.observed import Identity
from torchlmdp.features.scaled import KernelEncoder


class RadialBasis(KernelEncoder, kind="radial_basis"):
    """Gaussian bumps at `width` evenly spread centres, normalised so that ‖ψ‖₂ = 1.

    A bump's length is `overlap` times the mean distance from a centre to its nearest neighbour.
    """

    centres: Tensor
    length: Tensor

    def __init__(self, space: Space, width: int = 256, overlap: float = 1.0, seed: int = 0) -> None:
        super().__init__(Identity(space), whole("width", width, 2))
        self.overlap = number("overlap", overlap, above=True)
        places = _spread_points(self.width, self.space.size, checked_seed("seed", seed))
        centres = 2 * places[:, self.inputs._entries] - 1
        # A Discrete entry's centre is the indicator of one of its values.
        counts = (self.space.high - self.space.low + 1).where(self.space.categorical, 0)
        values = (places * counts).floor() + self.space.low.where(self.space.categorical, 0)
        lit = 2.0 * (values[:, self.inputs._entries] == self.inputs._values)
        centres = torch.where(self.inputs._indicator, lit, centres)
        nearest = torch.cdist(centres, centres).topk(2, largest=False).values[:, 1].mean()
        self.register_buffer("centres", centres)
        self.register_buffer("length", self.overlap * nearest.clamp(min=1 / self.width))

    def _default_name(self, column: int) -> str:
        return f"rbf{column}"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        # −‖x − c‖² / 2, less a term in x alone that the normalisation removes.
        closeness = self._scaled(observations) @ self.centres.T - self.centres.square().sum(1) / 2
        exponents = (closeness - closeness.amax(-1, keepdim=True)) / self.length.square()
        # The floor keeps products of bumps clear of subnormal numbers, which are slow.
        return torch.nn.functional.normalize(exponents.clamp(min=-20).exp(), dim=-1)


class Tiles(KernelEncoder, kind="tiles"):
    """`tilings` shifted grids of `bins` × `bins` tiles, of which one each is lit.

    Each grid covers two of the observation's entries, and the grids take turns among the pairs.
    A Discrete entry's values get random bins. The features have no gradient.
    """

    pairs: Tensor
    shifts: Tensor
    spots: Tensor

    def __init__(self, space: Space, tilings: int = 8, bins: int = 7, seed: int = 0) -> None:
        inputs = Identity(space)
        self.tilings, self.bins = whole("tilings", tilings), whole("bins", bins, 2)
        sides = min(2, inputs.space.size)
        super().__init__(inputs, self.tilings * self.bins**sides)
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        # Whole permutations of the entries, so that all are used before any is used again.
        count = math.ceil(sides * self.tilings / self.space.size)
        turns = [torch.randperm(self.space.size, generator=generator) for _ in range(count)]
        self.register_buffer("pairs", torch.cat(turns)[: sides * self.tilings].view(-1, sides))
        self.register_buffer("shifts", _spread_points(self.tilings, sides, seed))
        spots = torch.randint(self.bins, (self.tilings, 1, inputs.width), generator=generator)
        self.register_buffer("spots", spots)

    def _default_name(self, column: int) -> str:
        tiling, tile = divmod(column, self.width // self.tilings)
        return f"tiling{tiling}[{tile}]"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        scaled, inputs = self._scaled(observations), self.inputs
        # Each entry's place on a grid: its own, or for a Discrete entry one for each value.
        columns = scaled[..., None, None, :]
        places = ((columns + 1) / 2 * (self.bins - 1) + self.shifts[..., None]).floor()
        places = places.clamp(0, self.bins - 1)
        places = torch.where(inputs._indicator, self.spots * (columns > 0), places)
        cells = (places * (inputs._entries == self.pairs[..., None])).sum(-1).long()
        index = cells[..., 0] if cells.shape[-1] == 1 else cells[..., 0] * self.bins + cells[..., 1]
        tiles = torch.arange(self.width // self.tilings, device=self.device)
        return (index[..., None] == tiles).flatten(-2).to(scaled.dtype) / self.tilings**0.5


def _spread_points(count: int, dim: int, seed: int) -> Tensor:
    """[count, dim] in [0, 1): Sobol's evenly spread points, in the dimensions that have them."""
    if dim > torch.quasirandom.SobolEngine.MAXDIM:
        return torch.rand(count, dim, generator=torch.Generator().manual_seed(seed))
    return torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed).draw(count)
