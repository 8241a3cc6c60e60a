"""Noticing observations whose variation is lost in float32 features."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchlmdp.envs.spec import ObservationSpec

_FEWEST_LEVELS = 32  # That float32 must be able to tell apart within an entry's range.


def rounding_warnings(batches: Iterable[Tensor], space: ObservationSpec | None) -> list[str]:
    """A warning for the first entry that varies too little beside its size, if there is one."""
    ends: list[Tensor] = []
    for batch in batches:
        if batch.dtype not in (torch.float64, torch.int64, torch.int32):
            return []
        ends += batch.reshape(len(batch), -1).aminmax(dim=0)
    if not ends:
        return []
    low, high = torch.stack(ends).double().aminmax(dim=0)
    span, spacing = high - low, high.abs() * torch.finfo(torch.float32).eps
    # Below the first bound the entry is a constant, with float64's own rounding.
    lost = ((span > spacing * 1e-6) & (span < spacing * _FEWEST_LEVELS)).nonzero()[:1, 0].tolist()
    return [
        f"{space.names[entry] if space else f'x{entry}'} is near {high[entry]:.3g} and varies by "
        f"only {span[entry]:.3g}, which float32 features lose. Subtract its offset."
        for entry in lost
    ]
