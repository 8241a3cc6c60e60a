"""Learned features with the inputs themselves beside them."""

import torch
from torch import Tensor

from torchlmdp.features.base import Encoder
from torchlmdp.matrices.columns import MOST_SPREADS, robust_centre_and_spread, with_intercept


class BesideInputs(Encoder, kind="beside_inputs"):
    """The features of `encoder`, then any standardised `inputs`, and last a constant.

    With the inputs there, a value that is linear in them needs nothing to be learned by a network.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, encoder: Encoder, inputs: Encoder | None) -> None:
        count = 0 if inputs is None else inputs.width
        super().__init__(encoder.width + count + 1)
        self.encoder, self.inputs = encoder, inputs
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("spread", torch.ones(count))

    def _default_name(self, column: int) -> str:
        if column < self.encoder.width:
            return self.encoder.name(column)
        if self.inputs is None or column == self.width - 1:
            return "1"
        return self.inputs.name(column - self.encoder.width)

    def standardise(self, observations: Tensor) -> None:
        """Take the inputs' centre and spread from a batch."""
        if self.inputs is not None:
            self.centre, self.spread = robust_centre_and_spread(self.inputs(observations))

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        features = self.encoder(observations, step)
        return torch.cat([features, self.beside(observations, features)], -1)

    def beside(self, observations: Tensor, like: Tensor) -> Tensor:
        """The columns that follow the encoder's, in the leading shape and the dtype of `like`."""
        if self.inputs is None:
            return torch.ones_like(like[..., :1])
        scaled = (self.inputs(observations) - self.centre) / self.spread
        return with_intercept(scaled.clamp(-MOST_SPREADS, MOST_SPREADS))
