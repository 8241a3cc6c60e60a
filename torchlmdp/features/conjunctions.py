"""Every short conjunction of the observed bits."""

import math
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec, Space
from torchlmdp.errors import InputError, require, whole
from torchlmdp.features.observed import SpaceEncoder
from torchlmdp.memory import require_memory

_SMALLEST_FIT = 256  # Rows of features that any regression holds at once.
_BEYOND_ANY_MACHINE = 10**24


class Conjunctions(SpaceEncoder, kind="conjunctions"):
    """All conjunctions of at most `depth` literals, such as `x3 & !x7`, shortest first.

    Column 0 is the empty conjunction, `true`. A decision tree of that depth is a sparse linear
    function of these columns. A Box of floats in [0, 1] is accepted while it shows only 0 and 1.
    """

    _literals: Tensor

    def __init__(self, space: Space, depth: int = 3) -> None:
        spec = ObservationSpec.of(space)
        require(
            spec.in_unit_range,
            "conjunctions needs observations whose entries are all 0 or 1, and these range from "
            f"{spec.low.min():g} to {spec.high.max():g}. Use featurizer=identity or softmax.",
        )
        self.depth = min(whole("depth", depth), spec.size)
        super().__init__(spec, _checked_width(spec.size, self.depth))
        self.register_buffer("_literals", _literal_table(spec.size, self.depth), persistent=False)

    def _arguments(self) -> dict[str, Any]:
        return {"space": self.space, "depth": self.depth}

    def _default_name(self, column: int) -> str:
        literals = [divmod(index - 1, 2) for index in self._literals[:, column].tolist() if index]
        names = [
            self._having(bit, 1 - negated)
            if self.space.labels and self.space.labels[bit]
            else "!" * negated + self._entry_names[bit]
            for bit, negated in literals
        ]
        return " & ".join(names) or "true"

    def _shortest(self, observations: Tensor) -> Tensor:
        """[..., 1 + 2·bits]: the first columns, which are true, x0, !x0, x1, !x1 and so on."""
        bits = self._flat(observations).to(self._like.dtype)
        unchecked = self.space.dtype.is_floating_point and not torch.compiler.is_compiling()
        if unchecked and not ((bits == 0) | (bits == 1)).all():
            raise InputError(
                "conjunctions needs observations whose entries are all 0 or 1, and this one has "
                "others. Use featurizer=identity or softmax."
            )
        literals = torch.stack([bits, 1 - bits], -1).flatten(-2)
        return torch.cat([torch.ones_like(bits[..., :1]), literals], -1)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        shortest = self._shortest(observations)
        literals = shortest[..., 1:].unflatten(-1, (-1, 2, 1)).unbind(-3)
        columns, level = [shortest], [shortest[..., 1:]]
        # Each length is ordered by its last bit, so the conjunctions that a bit extends are a
        # prefix of the length before: slices and products do the work, with no gather.
        for length in range(1, self.depth):
            shorter = torch.cat(level, -1)[..., None, :]
            level = [
                (literals[bit] * shorter[..., : _count(bit, length)]).flatten(-2)
                for bit in range(length, self.space.size)
            ]
            columns += level
        return torch.cat(columns, -1)

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        shortest = self._shortest(observations)
        first, *others = self._literals[:, columns]
        product = shortest.index_select(-1, first)
        for literals in others:
            product = product * shortest.index_select(-1, literals)
        return product


def _count(bits: int, length: int) -> int:
    """The number of conjunctions of exactly `length` literals."""
    return 2**length * math.comb(bits, length)


def _checked_width(bits: int, depth: int) -> int:
    width = 0
    for length in range(depth + 1):
        width += _count(bits, length)
        if width > _BEYOND_ANY_MACHINE:
            break
    count = f"over {width:.2g}" if length < depth else f"{width:.2g}"
    require_memory(
        4 * width * (depth + _SMALLEST_FIT),
        f"depth={depth} on {bits} bits makes {count} conjunctions, and a fit on them",
        "Lower featurizer.depth.",
    )
    return width


def _literal_table(bits: int, depth: int) -> Tensor:
    """[depth, width]: the columns of `_shortest` whose product is each column, padded with 0."""
    levels = [torch.zeros(depth, 1, dtype=torch.int32)]
    for length in range(depth):
        extended = []
        for literal in range(2 * length, 2 * bits):
            extended.append(levels[-1][:, : _count(literal // 2, length)].clone())
            extended[-1][length] = literal + 1
        levels.append(torch.cat(extended, 1))
    return torch.cat(levels, 1)
