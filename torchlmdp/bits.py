"""Booleans packed eight to a byte."""

import numpy as np
import torch
from torch import Tensor


def pack(bits: Tensor) -> Tensor:
    """[n, width] bool → [n, ⌈width / 8⌉] uint8."""
    return torch.from_numpy(np.packbits(bits.numpy(), 1, "little"))


def unpack(packed: Tensor, width: int) -> Tensor:
    """[n, bytes] uint8 → [n, width] bool."""
    return torch.from_numpy(np.unpackbits(packed.numpy(), 1, width, "little")).view(torch.bool)
