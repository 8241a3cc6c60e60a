"""Conjunctions that are chosen from the data, out of more than could be listed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.observations import Space
from torchlmdp.errors import whole
from torchlmdp.features.base import Encoder
from torchlmdp.features.declared import declared_space
from torchlmdp.features.observed import Identity
from torchlmdp.selection.conjunction_search import Conjunction, Literal

_ALWAYS, _NEVER = Literal(0, -math.inf, math.inf), Literal(0, math.inf, math.inf)


class GrownConjunctions(Encoder, kind="grown_conjunctions"):
    """Room for `width` conjunctions of at most `depth` tests, such as `x3=1 & x5=2 & x7>0.4`.

    A learner fills it as its data calls for them. The first column is 1, and the unfilled ones are
    0. The tests read the entries of `space`, or the columns of an encoder given in its place.
    """

    tests: Tensor

    def __init__(self, space: Space | Encoder, width: int = 256, depth: int = 4) -> None:
        super().__init__(width)
        self.inputs = space if isinstance(space, Encoder) else Identity(space)
        self.space, self.depth = declared_space(self.inputs), whole("depth", depth)
        self.register_buffer("tests", listed([(), *[(_NEVER,)] * (self.width - 1)], self.depth))

    def _arguments(self) -> dict[str, Any]:
        return {"space": self.inputs, "width": self.width, "depth": self.depth}

    @property
    def trained(self) -> bool:
        """Whether any conjunction has grown."""
        return len(self._held()) > 1

    def _held(self) -> list[Conjunction]:
        return [conjunction for conjunction in held(self.tests) if conjunction != (_NEVER,)]

    def _add(self, conjunctions: Sequence[Conjunction]) -> None:
        """Fill the next columns with those that are new, while there is room."""
        wanted = list(dict.fromkeys([*self._held(), *conjunctions]))[: self.width]
        self.tests[: len(wanted)] = listed(wanted, self.depth).to(self.tests)

    def _default_name(self, column: int) -> str:
        return conjunction_name(held(self.tests[column, None])[0], self.inputs)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return truths(self.inputs(observations, 0), self.tests)

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        return truths(self.inputs(observations, 0), self.tests[columns])


def grown_parts(featurizer: torch.nn.Module) -> list[GrownConjunctions]:
    return [part for part in featurizer.modules() if isinstance(part, GrownConjunctions)]


def listed(conjunctions: Sequence[Conjunction], depth: int) -> Tensor:
    """Float32 [k, depth, 3]: each test's column and bounds. Spare tests pass anything."""
    rows = [[*conjunction, *[_ALWAYS] * (depth - len(conjunction))] for conjunction in conjunctions]
    return torch.tensor(rows, dtype=torch.float32).view(len(rows), depth, 3)


def held(tests: Tensor) -> list[Conjunction]:
    """The inverse of `listed`."""
    rows = (
        [Literal(int(column), *bounds) for column, *bounds in conjunction]
        for conjunction in tests.tolist()
    )
    return [tuple(test for test in conjunction if test != _ALWAYS) for conjunction in rows]


def truths(inputs: Tensor, tests: Tensor) -> Tensor:
    """[..., d] → [..., k]: 1 where a conjunction in `tests` holds, and otherwise 0."""
    # With the batch last, a test reads one contiguous row.
    values = inputs.reshape(-1, inputs.shape[-1]).mT.float().contiguous()
    failed = values.new_zeros(tests.shape[0], values.shape[1])
    for literals in tests.float().unbind(1):
        read = values.index_select(0, literals[:, 0].long())
        failed = failed + (read.clamp(literals[:, 1:2], literals[:, 2:]) - read).abs()
    return (failed == 0).to(inputs.dtype).mT.reshape(*inputs.shape[:-1], tests.shape[0])


def conjunction_name(conjunction: Conjunction, inputs: Encoder) -> str:
    return " & ".join(_test_name(test, inputs.name(test.column)) for test in conjunction) or "true"


def _test_name(test: Literal, name: str) -> str:
    if test == _NEVER:
        return "false"
    if test.low != test.high:
        return f"{name}>{test.low:.3g}" if test.high == math.inf else f"{name}≤{test.high:.3g}"
    if "=" in name:  # The indicator of a category.
        return name if test.low else name.replace("=", "≠", 1)
    return f"{name}={test.low:g}"
