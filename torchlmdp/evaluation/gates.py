"""The inputs that a learned featurizer's penalty has left open."""

import torch
from torch import nn

from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import learned_parts


def input_gates(featurizer: nn.Module) -> dict[str, float]:
    """The size of each gated input's gate, by name: its largest in any trained network."""
    sizes: dict[str, float] = {}
    for part in learned_parts(featurizer):
        for net, strength in zip(part.nets, part.strengths, strict=True):
            if not isinstance(net, Gate) or net.inputs is None or strength.isnan():
                continue
            gates, flatten = net.inputs.weight.detach().abs().flatten(), part.flatten
            names = [*map(flatten.name, range(flatten.width))] if flatten else part.space.names
            if net.inputs.places is None and len(gates) != len(names):  # They cover whole channels.
                names = [f"channel {index}" for index in range(len(gates))]
            places = net.inputs.source(torch.arange(len(gates), device=gates.device))
            for place, size in zip(places.tolist(), gates.tolist(), strict=True):
                sizes[names[place]] = max(size, sizes.get(names[place], 0))
    return sizes
