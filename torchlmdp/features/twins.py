"""Two networks in one, whose disagreement shows where neither can be trusted."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.serialization import Rebuildable


class TwinPerceptrons(Rebuildable, nn.Module, kind="twin_perceptrons"):
    """Two `NormalisedPerceptron`s of `sizes` in one batched product, with outputs joined."""

    def __init__(self, sizes: Sequence[int], seed: int = 0) -> None:
        super().__init__()
        self.sizes, self.seed = list(sizes), seed
        generator = torch.Generator().manual_seed(seed)
        self.weights: Any = nn.ParameterList(
            0.6 * torch.randn(2, outputs, inputs, generator=generator) / max(1, inputs) ** 0.5
            for inputs, outputs in pairwise(sizes)
        )
        self.biases: Any = nn.ParameterList(torch.zeros(2, 1, size) for size in sizes[1:])
        nn.init.normal_(self.biases[0], std=0.5, generator=generator)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.expand(2, -1, -1)
        for weight, bias in zip(self.weights.parameters(), self.biases.parameters(), strict=True):
            hidden = torch.baddbmm(bias, hidden, weight.mT)
            hidden = functional.silu(functional.layer_norm(hidden, bias.shape[-1:]))
        return hidden.transpose(0, 1).flatten(1)
