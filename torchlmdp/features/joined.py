"""Several sets of candidate features, side by side."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.errors import require
from torchlmdp.features.base import Crossed, Encoder, Featurizer, as_featurizer
from torchlmdp.matrices.columns import in_blocks


def concat(*parts: Encoder | Featurizer) -> Encoder | Featurizer:
    """Join encoders and featurizers. State features alone keep their one block per action."""
    require(parts, "parts is empty. Give at least one featurizer to concatenate.")
    actions = [part.num_actions for part in parts if isinstance(part, Featurizer)]
    encoders = [part.encoder if isinstance(part, Crossed) else part for part in parts]
    if not all(isinstance(part, Encoder) for part in encoders):
        return _JoinedFeaturizers([as_featurizer(part, actions[0]) for part in parts])
    joined = _JoinedEncoders(encoders)  # type: ignore[arg-type]
    return Crossed(joined, actions[0]) if actions else joined


class _JoinedEncoders(Encoder, kind="joined_encoders"):
    def __init__(self, parts: Sequence[Encoder]) -> None:
        self._starts = [0, *accumulate(part.width for part in parts)]
        super().__init__(self._starts[-1])
        self.parts: Any = nn.ModuleList(parts)

    def _default_name(self, column: int) -> str:
        index = bisect_right(self._starts, column) - 1
        return self.parts[index].name(column - self._starts[index])

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return torch.cat([part(observations, step) for part in self.parts], -1)

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        return _gathered(
            columns,
            self._starts,
            lambda i, part_columns: self.parts[i].columns(observations, step, part_columns),
        )


class _JoinedFeaturizers(Featurizer, kind="joined_featurizers"):
    def __init__(self, parts: Sequence[Featurizer]) -> None:
        self._starts = [0, *accumulate(part.dim for part in parts)]
        super().__init__(parts[0].num_actions, self._starts[-1])
        self.parts: Any = nn.ModuleList(parts)

    def _default_name(self, column: int) -> str:
        index = bisect_right(self._starts, column) - 1
        part = self.parts[index]
        block, part_column = divmod(column - self._starts[index], part.width)
        return part.name(part_column) + (f" & action={block}" if part.blocks > 1 else "")

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return torch.cat([part(observations, step) for part in self.parts], -1)

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            return self(observations, step)

        def read(index: int, part_columns: Tensor) -> Tensor:
            part = self.parts[index]
            rows = part.rows(observations, step, part_columns % part.width)
            actions = torch.arange(self.num_actions, device=part_columns.device)[:, None]
            return rows * (part_columns // part.width == actions % part.blocks)

        return _gathered(columns, self._starts, read)

    def taken(self, observations: Tensor, actions: Tensor, step: int) -> Tensor:
        blocks = [
            in_blocks(part.taken(observations, actions, step), actions % part.blocks, part.blocks)
            for part in self.parts
        ]
        return torch.cat(blocks, -1)

    def averaged(self, observations: Tensor, step: int) -> Tensor:
        blocks = [
            part.averaged(observations, step).tile(part.blocks) / part.blocks for part in self.parts
        ]
        return torch.cat(blocks, -1)


def _gathered(columns: Tensor, starts: list[int], read: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Ask each part for its share of `columns`, and put the answers back in that order."""
    if torch.compiler.is_compiling():  # A graph cannot follow the columns' values.
        ranges = [torch.arange(high - low, device=columns.device) for low, high in pairwise(starts)]
        return torch.cat([read(*each) for each in enumerate(ranges)], -1)[..., columns]
    ordered, order = columns.sort()
    edges = torch.searchsorted(ordered, torch.tensor(starts, device=columns.device)).tolist()
    blocks = [
        read(index, ordered[edges[index] : edges[index + 1]] - start)
        for index, start in enumerate(starts[:-1])
    ]
    return torch.cat(blocks, -1)[..., order.argsort()]
