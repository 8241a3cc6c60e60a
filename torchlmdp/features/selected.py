"""Encoders of a few chosen inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.declared import declared_space

_MIXER = 0x1E3779B97F4A7C15  # Odd, with irregular bits: products with it wrap around 2⁶⁴.


class Selected(Encoder, kind="selected"):
    """The `kept` columns of `inputs`, and with `clock` the step, as the observation of `then`."""

    _kept: Tensor

    def __init__(
        self, inputs: Encoder, kept: Sequence[int], then: Encoder | None = None, clock: bool = False
    ) -> None:
        size = len(kept) + clock
        require(
            then is None or isinstance(then, Encoder),
            f"then must be a torchlmdp.features.Encoder, not a {type(then).__name__}.",
        )
        declared = None if then is None else declared_space(then)
        if declared is not None and list(declared.shape) != [size]:
            raise InputError(
                f"then reads observations of shape {list(declared.shape)}, "
                f"but {size} inputs are kept. Build it from the selection's space."
            )
        super().__init__(size if then is None else then.width)
        self.inputs, self.then, self.clock = inputs, then, clock
        self.register_buffer("_kept", torch.tensor(kept, dtype=torch.long), persistent=False)

    def _arguments(self) -> dict[str, Any]:
        kept = self._kept.tolist()
        return {"inputs": self.inputs, "kept": kept, "then": self.then, "clock": self.clock}

    def _default_name(self, column: int) -> str:
        if self.then is not None:
            return self.then.name(column)
        return self.inputs.name(int(self._kept[column])) if column < len(self._kept) else "step"

    def calibrate(self, observations: Tensor) -> None:
        self.inputs.calibrate(observations)
        if self.then is not None:
            self.then.calibrate(self.narrowed(observations, 0))

    def rescale(self, observations: Tensor) -> bool:
        changed = self.inputs.rescale(observations)
        return (
            self.then is not None and self.then.rescale(self.narrowed(observations, 0))
        ) or changed

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        values = self.narrowed(observations, step)
        return values if self.then is None else self.then(values, step)

    def index(self, observations: Tensor, step: int = 0) -> Tensor:
        """The column that is 1, where `then` gives indicators."""
        then: Any = self.then
        return then.index(self.narrowed(observations, step))

    def narrowed(self, observations: Tensor, step: int) -> Tensor:
        """What `then` reads."""
        values = self.inputs.columns(observations, 0 if self.clock else step, self._kept)
        return torch.nn.functional.pad(values, (0, 1), value=step) if self.clock else values


class SelectedRows(Featurizer, kind="selected_rows"):
    """The `kept` columns of `inputs`, which has a row of features for each action."""

    _kept: Tensor

    def __init__(self, inputs: Featurizer, kept: Sequence[int]) -> None:
        super().__init__(inputs.num_actions, len(kept), [*map(inputs.name, kept)])
        self.inputs = inputs
        self.register_buffer("_kept", torch.tensor(kept, device=inputs.device), persistent=False)

    def _arguments(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "kept": self._kept.tolist()}

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self.inputs.rows(observations, step, self._kept)


class Distinct(Encoder, kind="distinct"):
    """An indicator for each vector that has been seen, and a last one for all others.

    `seen` holds those vectors' `fingerprints`, in increasing order.
    """

    seen: Tensor

    def __init__(self, seen: Tensor) -> None:
        super().__init__(len(seen) + 1)
        self.register_buffer("seen", seen, persistent=False)

    def index(self, observations: Tensor, step: int = 0) -> Tensor:
        """[..., k] → [...]: the column that is 1."""
        return self.place(fingerprints(observations))

    def place(self, hashes: Tensor) -> Tensor:
        return place_among(self.seen, hashes)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return torch.nn.functional.one_hot(self.index(observations), self.width).to(self._like)


def place_among(known: Tensor, keys: Tensor) -> Tensor:
    """Each key's place among the sorted `known` [m], or m if it is not there."""
    if torch.compiler.is_compiling():  # ONNX has no sorted search.
        places = (known == keys[..., None]).float().argmax(-1)
    else:
        places = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
    return torch.where(known[places] == keys, places, len(known))


def fingerprints(vectors: Tensor) -> Tensor:
    """[..., k] → [...]: 64-bit hashes of the float32 values, and 0 for a vector of zeros."""
    bits = _bits(vectors.float() + 0.0)  # Adding 0 turns −0 to 0.
    mixed = bits * (2 * torch.arange(bits.shape[-1], device=bits.device) + 1) * _MIXER
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 31)) * _MIXER
    # ONNX Runtime rounds a sum of such large integers, but not their running sum.
    return mixed.cumsum(-1)[..., -1] if torch.compiler.is_compiling() else mixed.sum(-1)


def _bits(values: Tensor) -> Tensor:
    """Each float32's bits as an integer. ONNX cannot view them, so a graph works them out."""
    if not torch.compiler.is_compiling():
        return values.contiguous().view(torch.int32).long()
    powers = torch.tensor([2.0**each for each in range(-126, 128)], device=values.device)
    exponents = (values.abs()[..., None] >= powers[1:]).sum(-1)
    fractions = (values.abs() / powers[exponents] * 2**23).long()
    return exponents * 2**23 + fractions - (values < 0).long() * 2**31


def real_space(*shape: int) -> ObservationSpec:
    """The space of the kept inputs, whose ranges are left to the data."""
    return ObservationSpec.of(spaces.Box(-np.inf, np.inf, shape))
