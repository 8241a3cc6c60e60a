"""The small networks inside the built-in learned encoders."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.errors import checked_seed, require
from torchlmdp.serialization import Rebuildable

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_CHANNELS = 16, 32
_GRID = 3  # Cells along each side, in which the convolutional network keeps coarse positions.
_LONGEST_SIDE = 16  # Of the feature maps; larger images get more strided layers.


class Perceptron(Rebuildable, nn.Module, kind="perceptron"):
    """Linear layers of `sizes`, with a softmax or a tanh at the end to fix the features' scale."""

    def __init__(self, sizes: Sequence[int], softmax: bool, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        self.softmax = softmax
        self.layers: Any = nn.ModuleList(
            _seeded(nn.Linear, generator, 1.0 if index < len(sizes) - 2 else 0.1, *pair)
            for index, pair in enumerate(pairwise(sizes))
        )

    def _arguments(self) -> dict[str, Any]:
        sizes = [self.layers[0].in_features, *(layer.out_features for layer in self.layers)]
        return {"sizes": sizes, "softmax": self.softmax}

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            inputs = functional.relu(layer(inputs))
        logits = self.layers[-1](inputs)
        # Along the batch, torch's softmax is several times as quick as along a few codes.
        return logits.mT.softmax(-2).mT if self.softmax else logits.tanh()

    def keep_inputs(self, kept: Tensor) -> "Perceptron":
        smaller = copy.deepcopy(self)
        first = smaller.layers[0]
        first.weight, first.in_features = nn.Parameter(first.weight.detach()[:, kept]), len(kept)
        return smaller

    def keep_outputs(self, kept: Tensor) -> "Perceptron | None":
        if self.softmax:  # Every logit enters the normalisation.
            return None
        smaller = copy.deepcopy(self)
        last = smaller.layers[-1]
        last.weight, last.bias = (nn.Parameter(p.detach()[kept]) for p in (last.weight, last.bias))
        last.out_features = len(kept)
        return smaller


class NormalisedPerceptron(Rebuildable, nn.Module, kind="normalised_perceptron"):
    """Linear layers of `sizes`, each followed by a layer norm and a SiLU.

    The norm bounds the features, so that values do not run away where they bootstrap from states
    and actions of which there is no data.
    """

    def __init__(self, sizes: Sequence[int], seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        self.layers: Any = nn.ModuleList(
            _seeded(nn.Linear, generator, 0.6, *pair) for pair in pairwise(sizes)
        )
        # Without biases at the start, the norm would hide how far an input is from its centre.
        first: Any = self.layers[0]
        nn.init.normal_(first.bias, std=0.5, generator=generator)

    def _arguments(self) -> dict[str, Any]:
        return {"sizes": [self.layers[0].in_features, *(x.out_features for x in self.layers)]}

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self.layers:
            inputs = functional.silu(functional.layer_norm(layer(inputs), [layer.out_features]))
        return inputs


class Convolutions(Rebuildable, nn.Module, kind="convolutions"):
    """Images [B, *shape] → [B, width], from what is present anywhere and roughly where.

    A stack of images counts as one with more channels. With `others`, an input is flat: it holds
    the image from its entry `start` on, and so many other entries, which join the last layer.
    """

    def __init__(
        self, shape: Sequence[int], width: int, seed: int = 0, start: int = 0, others: int = 0
    ) -> None:
        super().__init__()
        require(
            len(shape) == 2 or (len(shape) in (3, 4) and min(shape[-3], shape[-1]) <= 16),
            f"cnn needs images, [height, width] or with up to 16 channels first or last, not "
            f"{list(shape)}. Use featurizer=mlp for a vector.",
        )
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        self.shape, self.start, self.others = list(shape), start, others
        self._channels_last = len(shape) > 2 and shape[-1] <= shape[-3]
        channels = 1 if len(shape) == 2 else min(shape[-3], shape[-1]) * math.prod(shape[:-3])
        halvings = max(0, math.ceil(math.log2(max(shape) / _LONGEST_SIDE)))
        first, second = _CHANNELS
        layers = [(5, 2, 2)] * halvings or [(3, 1, 1)]  # Kernel, stride and padding.
        self.convolutions: Any = nn.ModuleList(
            _seeded(nn.Conv2d, generator, 1.0, first if index else channels, first, *layer)
            for index, layer in enumerate(layers)
        )
        self.convolutions.append(_seeded(nn.Conv2d, generator, 1.0, first, second, 3, 1, 1))
        self.output = _seeded(nn.Linear, generator, 0.3, second * (1 + _GRID**2) + others, width)

    def _arguments(self) -> dict[str, Any]:
        width = self.output.out_features
        return {"shape": self.shape, "width": width, "start": self.start, "others": self.others}

    def forward(self, images: Tensor) -> Tensor:
        others, end = [], self.start + math.prod(self.shape)
        if self.others:
            others = [images[:, : self.start], images[:, end:]]
            images = images[:, self.start : end]
        images = images.reshape(-1, *self.shape)
        maps = images[:, None] if images.ndim == 3 else images
        maps = (maps.movedim(-1, -3) if self._channels_last else maps).flatten(1, -3)
        for convolution in self.convolutions:
            maps = convolution(maps).relu_()
        anywhere = functional.max_pool2d(maps, maps.shape[2:]).flatten(1)
        where = functional.adaptive_avg_pool2d(maps, _GRID).flatten(1)
        # Uncentred, these would move all outputs together, and drive the tanh into saturation.
        anywhere = functional.layer_norm(anywhere, anywhere.shape[1:])
        where = (where - where.mean(1, keepdim=True)) / _GRID
        return self.output(torch.cat([anywhere, where, *others], 1)).tanh()


def _seeded(kind: type[Layer], generator: torch.Generator, gain: float, *sizes: int) -> Layer:
    with torch.random.fork_rng([]):  # Its own initialisation would move the global generator.
        layer: Any = kind(*sizes)  # type: ignore[arg-type]
    spread = gain / math.sqrt(max(1, layer.weight[0].numel()))
    nn.init.normal_(layer.weight, std=spread, generator=generator)
    nn.init.zeros_(layer.bias)
    return layer
