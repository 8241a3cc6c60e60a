"""A frozen encoder, such as a pretrained network, that runs once for each observation."""

import copy
import hashlib
import itertools
from typing import Any

import torch
from torch import Tensor

from torchlmdp.features.base import Crossed, Encoder, Featurizer
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.joined import _JoinedEncoders

_MOST_ENTRIES = 2**26  # Of the features that are remembered. The oldest make room.


class Frozen(Encoder, kind="frozen"):
    """Remembers the features of `encoder`, whose weights must not change. Copies share it."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.width)
        self.encoder, self._by_step = encoder, reads_the_step(encoder)
        self._known: dict[tuple[int, bytes], Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Frozen":
        return self

    def _default_name(self, column: int) -> str:
        return self.encoder.name(column)

    def _apply(self, *arguments: Any, **keywords: Any) -> "Frozen":
        before = self.device, self._like.dtype
        super()._apply(*arguments, **keywords)
        if before != (self.device, self._like.dtype):
            self._known.clear()
        return self

    def calibrate(self, observations: Tensor) -> None:
        if not self.calibrated:
            self._known.clear()
        super().calibrate(observations)

    def rescale(self, observations: Tensor) -> bool:
        return False

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if traced or observations.requires_grad or not len(observations):
            return self.encoder(observations, step)
        known, rows = self._known, observations.cpu().contiguous().numpy()
        digests = (hashlib.sha1(row.tobytes(), usedforsecurity=False).digest() for row in rows)
        keys = [(step if self._by_step else 0, digest) for digest in digests]
        found: dict[Any, Any] = {key: known.get(key) for key in keys}  # Threads share `known`.
        if new := {key: row for row, key in enumerate(keys) if found[key] is None}:
            features = self.encoder(observations[[*new.values()]], step)
            found.update(zip(new, map(torch.clone, features), strict=True))
            known.update(found)
        features = torch.stack([found[key] for key in keys])
        for key in [*itertools.islice(known, max(0, len(known) - _MOST_ENTRIES // self.width))]:
            known.pop(key, None)
        return features


def unshared_copy(module: Any) -> Any:
    """A deep copy in which each `Frozen` is a plain copy of its encoder."""
    frozen = [part for part in module.modules() if isinstance(part, Frozen)]
    return copy.deepcopy(module, {id(part): copy.deepcopy(part.encoder) for part in frozen})


def remembering(featurizer: Featurizer) -> Featurizer:
    """`featurizer`, with each encoder in a `Frozen` if that has weights and none can be trained."""
    if not isinstance(featurizer, Crossed):
        return featurizer
    if (encoder := _remembering(featurizer.encoder)) is featurizer.encoder:
        return featurizer
    return Crossed(encoder, featurizer.num_actions).to(featurizer.device)


def _remembering(encoder: Encoder) -> Encoder:
    frozen = [not weights.requires_grad for weights in encoder.parameters()]
    if frozen and all(frozen):
        return Frozen(encoder.eval())
    if any(frozen) and isinstance(encoder, _JoinedEncoders):
        return _JoinedEncoders([*map(_remembering, encoder.parts)])
    return encoder
