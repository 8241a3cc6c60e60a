"""What all heads share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchlmdp.serialization import Rebuildable


class Head(Rebuildable, nn.Module):
    """A module over feature tensors, with its state in buffers.

    Buffers of an `_exact` dtype keep it when a parent module is cast, and those in `_resizable`
    take their shape and dtype from the `state_dict` being loaded. No buffer is ever an inference
    tensor, which could not be changed or differentiated through outside that mode.
    """

    _resizable: tuple[str, ...] = ()
    _exact: tuple[torch.dtype, ...] = (torch.float64,)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, None if tensor is None else _ordinary(tensor), persistent)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and name in self._buffers:
            self._buffers[name] = _ordinary(value)
        else:
            super().__setattr__(name, value)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {
            name: buffer
            for name, buffer in self._buffers.items()
            if buffer is not None and buffer.dtype in self._exact
        }
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            self._buffers[name] = buffer.to(getattr(self, name).device)
        return self

    @torch.inference_mode(False)
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self._resizable:
            if prefix + name in state:
                device = getattr(self, name).device
                self._buffers[name] = torch.empty_like(state[prefix + name], device=device)
        super()._load_from_state_dict(state, prefix, *rest)


def _ordinary(tensor: Tensor) -> Tensor:
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()
