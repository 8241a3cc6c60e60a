"""A Gymnasium action space as a list of actions."""

import itertools
import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.errors import require

_MOST_COMBINATIONS = 1024


def action_combinations(space: spaces.Space) -> Tensor:
    """[A, ...]: every action of a space whose actions are several numbers."""
    require(
        isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary),
        f"The action space is {space}, and only Discrete actions work, or MultiDiscrete and "
        "MultiBinary ones. Wrap it: gymnasium.wrappers.DiscretizeAction turns a Box into one.",
    )
    shape = space.shape or ()
    if isinstance(space, spaces.MultiDiscrete):
        bounds = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        choices = [range(start, start + count) for start, count in bounds]
    else:
        choices = [range(2)] * math.prod(shape)
    count = math.prod(map(len, choices))
    require(
        count <= _MOST_COMBINATIONS,
        f"The action space has {count:,} combinations of actions, and the most is "
        f"{_MOST_COMBINATIONS:,}. Offer fewer with an action wrapper.",
    )
    listed = np.array(list(itertools.product(*choices)), storable_dtype(np.dtype(space.dtype)))
    return torch.from_numpy(listed).view(count, *shape)


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """Wide unsigned types become int64, since torch has few operations on them."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype
