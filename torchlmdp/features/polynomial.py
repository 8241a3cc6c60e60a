"""Polynomial features."""

import math
from collections import Counter
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from torchlmdp.envs.observations import Space
from torchlmdp.errors import require, whole
from torchlmdp.features.observed import Identity
from torchlmdp.features.scaled import ScaledEncoder

_MOST_FEATURES = 1_000_000
_LARGEST = 1e15  # No product exceeds this, so that a sentinel's stays finite when it is squared.


class Polynomial(ScaledEncoder, kind="polynomial"):
    """Every product of at most `degree` entries of the scaled observation, starting with 1."""

    _factors: Tensor

    def __init__(self, space: Space, degree: int = 3) -> None:
        inputs, self.degree = Identity(space), whole("degree", degree)
        width = math.comb(inputs.width + self.degree, self.degree)
        require(
            width <= _MOST_FEATURES,
            f"degree={self.degree} on {inputs.width:,} inputs gives {width:,} features, and the "
            f"limit is {_MOST_FEATURES:,}. Lower it, or use featurizer=fourier.",
        )
        super().__init__(inputs, width)
        # Input 0 is the constant, which pads the products of a lower degree.
        factors = list(combinations_with_replacement(range(inputs.width + 1), self.degree))
        self.register_buffer("_factors", torch.tensor(factors), persistent=False)

    def _default_name(self, column: int) -> str:
        powers = Counter(factor - 1 for factor in self._factors[column].tolist() if factor)
        names = [self.inputs.name(i) + (f"^{n}" if n > 1 else "") for i, n in powers.items()]
        return " * ".join(names) or "1"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self._products(observations, self._factors)

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        return self._products(observations, self._factors[columns])

    def _products(self, observations: Tensor, factors: Tensor) -> Tensor:
        limit = _LARGEST ** (1 / self.degree)
        inputs = self._scaled(observations).clamp(-limit, limit)
        inputs = torch.nn.functional.pad(inputs, (1, 0), value=1.0)
        products = inputs[..., factors[:, 0]]
        for position in range(1, self.degree):
            products = products * inputs[..., factors[:, position]]
        return products
