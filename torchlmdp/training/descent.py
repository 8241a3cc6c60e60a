"""Gradient descent on learned encoders, whatever they are trained to predict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import PENALTIES, Learned

_GATE_RATE = 0.05  # Gates have a long way to go, whatever the weights' learning rate.


class Descent:
    """AdamW on the networks in `slot` of `encoders`, and on any `heads` that read them.

    Each encoder learns at its own rate times `speed`. Its first layer, which is what could memorise
    the samples, decays at its own rate times `decay`. All layers and heads also have the weight
    decay `forgetting`. A group penalty takes a proximal step after each update.
    """

    def __init__(
        self,
        encoders: Sequence[Learned],
        slot: int = 0,
        heads: Iterable[nn.Parameter] = (),
        speed: float = 1.0,
        decay: float = 1.0,
        forgetting: float = 0.0,
    ) -> None:
        groups: list[Any] = []
        for encoder in encoders:
            network: Any = encoder.nets[slot]
            gated, rate = isinstance(network, Gate), speed * encoder.learning_rate
            gates = [side.weight for side in network.sides().values()] if gated else []
            layers = (network.module if gated else network).parameters()
            weights = [each for each in layers if each.requires_grad]
            first_decay = forgetting + decay * encoder.weight_decay
            groups += [
                {"params": weights[:1], "lr": rate, "weight_decay": first_decay},
                {"params": weights[1:], "lr": rate},
                {"params": gates, "lr": speed * _GATE_RATE, "weight_decay": 0.0},
            ]
        groups[1]["params"] += heads
        groups = [group for group in groups if group["params"]]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=forgetting, fused=True)
        self._rates = [group["lr"] for group in groups]
        self._shares: Iterator[float] = repeat(1.0)
        self.penalties = {}
        for encoder in encoders:
            if encoder.penalty is not None:
                self.penalties[encoder] = PENALTIES[encoder.penalty](encoder.strength)
                self.penalties[encoder].attach(self.optimizer, encoder.nets[slot])

    def anneal(self, updates: int) -> None:
        """Take only so many more steps, over which the rates fall from their full size to 0."""
        self._shares = (left / updates for left in range(updates, 0, -1))

    @torch.enable_grad()
    def run(self, loss: Callable[[], Tensor], updates: int) -> None:
        """Take so many steps, each on a fresh call of `loss`."""
        for share in islice(self._shares, updates):
            for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = share * rate
            loss().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
