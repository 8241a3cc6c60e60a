"""Anchors, which are the states of an emulator, and the plans that hold values at them."""

import numpy as np
import torch
from torch import Tensor

from torchlmdp.heads.base import Head
from torchlmdp.heads.latent import LatentModel
from torchlmdp.memory import chunked

NEIGHBOURS = 8  # Anchors that share a prediction.


class Anchors(Head, kind="anchors"):
    """The emulator's kernel: where each action leads, as probabilities of the nearest `codes`.

    A prediction keeps the mass exp(−`distrust` · its distance from the nearest anchor). Without a
    `model`, features are their own codes, and each stands for its nearest anchor.
    """

    codes: Tensor

    def __init__(self, model: LatentModel | None, codes: Tensor, distrust: float = 0.0) -> None:
        super().__init__()
        self.model, self.distrust = model, distrust
        self.register_buffer("codes", codes)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, dim] → the places of anchors and their weights, both [B, A + 1, k].

        The last row is for the state itself. A table has only that one, and k is 1.
        """
        known = self.codes.double()
        if self.model is None:
            codes, count = features.reshape(-1, 1, known.shape[1]).double(), 1
        else:
            codes = self.model(features)
            codes = torch.cat([self.model.predict(codes), codes[:, None]], 1).double()
            count = min(NEIGHBOURS, known.shape[0])
        entries = codes.shape[1] * known.shape[0]
        chunks = [codes] if torch.compiler.is_compiling() else chunked(codes, entries)
        halves = (known * known).sum(1) / 2
        places = torch.cat([(chunk @ known.T - halves).topk(count)[1] for chunk in chunks])
        if self.model is None:
            return places, torch.ones_like(places, dtype=known.dtype)
        return places, self.weights((codes[:, :, None] - known[places]).norm(dim=-1))

    def weights(self, gaps: Tensor) -> Tensor:
        """Distances [..., k], the least first → probabilities, whose sum falls off the data."""
        shares = 1 / (gaps * gaps + torch.finfo().eps ** 2)
        return shares / shares.sum(-1, True) * (-self.distrust * gaps[..., :1]).exp()


class Plan(Head, kind="anchor_plan"):
    """Action values, [B, dim] → [B, A]: `floor`, plus what `table` [m, A] has at the `anchors`.

    `value` is the discounted return that the emulator predicts from the starts. `in_reach` is false
    if the data shows nothing to seek or to avoid: no place that pays differently, nor any end.
    `goals` [m] marks the anchors that it heads for.
    """

    table: Tensor
    goals: Tensor

    def __init__(
        self,
        anchors: Anchors,
        table: Tensor,
        goals: Tensor,
        value: float,
        floor: float = 0.0,
        in_reach: bool = True,
    ) -> None:
        super().__init__()
        self.anchors, self.value, self.floor, self.in_reach = anchors, value, floor, in_reach
        self.register_buffer("table", table)
        self.register_buffer("goals", goals)

    def forward(self, features: Tensor) -> Tensor:
        dtype = features.dtype if features.is_floating_point() else torch.float32
        return (self.floor + self.advice(features)[0]).to(dtype)

    def advice(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The values above `floor` [B, A], and whether it is at a goal [B]."""
        places, weights = self.anchors(features)
        actions = torch.arange(self.table.shape[1], device=places.device)[:, None]
        count = len(actions)
        values = (weights[:, :count] * self.table[places[:, :count], actions]).sum(2)
        at_goals = (weights * self.goals[places])[:, -1].sum(1) > weights[:, -1].sum(1) / 2
        return values, at_goals

    def arrived(self, features: Tensor) -> Tensor:
        """[B]: whether it is at its goals."""
        return self.advice(features)[1]


def farthest_first(points: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` points, each of which is the farthest from those before it."""
    if count >= len(points):
        return np.arange(len(points))
    columns = np.ascontiguousarray((points - points.mean(0)).T)
    squares, gaps, chosen = (columns**2).sum(0), np.full(len(points), np.inf, points.dtype), [0]
    for _ in range(count - 1):
        last = chosen[-1]
        np.minimum(gaps, squares - 2 * columns[:, last] @ columns + squares[last], out=gaps)
        gaps[last] = -np.inf
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)
