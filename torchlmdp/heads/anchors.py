"""The parts of a `CoverHead`: a model of where actions lead, anchors, and values held at them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.features.networks import _seeded
from torchlmdp.heads.base import Head

NEIGHBOURS = 16  # Anchors that share a prediction, or that give a state its values.
_CODE, _HIDDEN, _BATCH, _RATE = 6, 128, 256, 3e-3
# The likelihoods' sharpness for each unit of distance: of the next code, and of a later one.
_NEXT, _LATER = 10, 0.5
_ARRIVED = 0.15  # The weight that goals must have among the nearest anchors.
_AHEAD = 16  # The most transitions to that later one.


class LatentModel(Head, kind="latent_model"):
    """A code ψ(x), and the code f(ψ(x), a) that follows an action.

    Both maximise the likelihood of a transition's successor among those of its batch, and of its
    action against another, under a softmax of −‖ψ(x′) − f(ψ(x), a)‖. A second, looser
    softmax picks out a later state by ψ(x) alone, which pulls the two sides of a wall apart.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, dim: int, num_actions: int, seed: int = 0) -> None:
        super().__init__()
        self.dim, self.num_actions, self.seed = dim, num_actions, seed
        generator = torch.Generator().manual_seed(seed)
        self.code: Any = _perceptron([dim, _HIDDEN, _HIDDEN, _CODE], generator)
        self.change = _perceptron([_CODE + num_actions, _HIDDEN, _HIDDEN, _CODE], generator)
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(dim))
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        return self.code(((features - self.centre) / self.spread).to(self.code[0].weight.dtype))

    def predict(self, codes: Tensor, actions: Tensor) -> Tensor:
        taken = functional.one_hot(actions, self.num_actions).to(codes)
        return codes + self.change(torch.cat([codes, taken], -1))

    @torch.enable_grad()
    def fit(
        self,
        read: Callable[[Tensor], Tensor],
        moves: Tensor,
        updates: int,
        generator: torch.Generator,
        others: Sequence[nn.Parameter] = (),
    ) -> None:
        """Train on `moves` [n, 3]: a state, an action and the next state.

        `read` gives the features of states, and any `others` are its parameters.
        """
        parameters = [*self.requires_grad_().parameters(), *others]
        optimizer = torch.optim.AdamW(parameters, _RATE, fused=True)
        size = min(_BATCH, len(moves))
        onward = (
            torch.arange(int(moves.max()) + 1).to(moves).index_put_((moves[:, 0],), moves[:, 2])
        )
        later = [moves[:, 2]]
        for _ in range(_AHEAD - 1):
            later.append(onward[later[-1]])
        futures = torch.stack(later, 1)
        for left in range(updates, 0, -1):
            optimizer.param_groups[0]["lr"] = _RATE * left / updates
            rows = torch.randint(len(moves), (size,), generator=generator)
            before, taken, after = moves[rows].T
            ahead = futures[rows, torch.randint(len(later), (size,), generator=generator)]
            untaken = torch.randint(self.num_actions, (size,), generator=generator).to(taken)
            codes, reached, future = self(read(torch.cat([before, after, ahead]))).chunk(3)
            guess, rival = self.predict(codes.repeat(2, 1), torch.cat([taken, untaken])).chunk(2)
            gaps = torch.cat([torch.cdist(reached, guess), (reached - rival).norm(2, 1, True)], 1)
            (_surprise(_NEXT * gaps) + _surprise(_LATER * torch.cdist(future, codes))).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)


class Anchors(Head, kind="anchors"):
    """Finds the nearest of `codes` [m, c]. Without a `model`, features are their own codes."""

    codes: Tensor

    def __init__(self, model: LatentModel | None, codes: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("codes", codes)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, dim] → the places [B, k] of the nearest anchors, and weights that sum to 1."""
        if self.model is None:
            codes, count = features.reshape(-1, self.codes.shape[1]).to(self.codes.dtype), 1
        else:
            codes, count = self.model(features), min(NEIGHBOURS, self.codes.shape[0])
        codes, known = codes.double(), self.codes.double()
        squares = torch.addmm((known * known).sum(1), codes, known.T, alpha=-2)
        squares, places = squares.topk(count, largest=False)
        weights = 1 / ((squares + (codes * codes).sum(1, True)).clamp(min=0) + 1e-9)
        return places, weights / weights.sum(1, True)


class Plan(Head, kind="anchor_plan"):
    """Action values, [B, dim] → [B, A]: those that `table` [m, A] has for the nearest `anchors`.

    `value` is the discounted return that the emulator predicts from the starts. `in_reach` is false
    if the reward is the same wherever the data leads, so that the plan has nothing to head for.
    A member of a cover heads for the anchors that `goals` [m] marks.
    """

    table: Tensor
    goals: Tensor | None

    def __init__(
        self,
        anchors: Anchors,
        table: Tensor,
        value: float,
        in_reach: bool = True,
        goals: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.anchors, self.value, self.in_reach = anchors, value, in_reach
        self.register_buffer("table", table)
        self.register_buffer("goals", goals)

    def forward(self, features: Tensor) -> Tensor:
        places, weights = self.anchors(features)
        return (weights[..., None].to(self.table.dtype) * self.table[places]).sum(1)

    def arrived(self, features: Tensor) -> Tensor:
        """[B]: whether a member of a cover is at its goals."""
        assert self.goals is not None
        places, weights = self.anchors(features)
        return (weights * self.goals[places]).sum(1) > _ARRIVED


def farthest_first(points: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` points, each of which is the farthest from those before it."""
    columns = np.ascontiguousarray((points - points.mean(0)).T)
    squares, gaps, chosen = (columns**2).sum(0), np.full(len(points), np.inf, points.dtype), [0]
    for _ in range(count - 1):
        last = chosen[-1]
        np.minimum(gaps, squares - 2 * columns[:, last] @ columns + squares[last], out=gaps)
        gaps[last] = -np.inf
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


def _surprise(gaps: Tensor) -> Tensor:
    """The mean negative log-likelihood of the diagonal, under each row's softmax of −`gaps`."""
    logits = gaps.detach().amin(1, True) - gaps
    # Probabilities too small for a float would slow the arithmetic tenfold.
    return (logits.clamp(min=-30).logsumexp(1) - logits.diagonal()).mean()


def _perceptron(sizes: Sequence[int], generator: torch.Generator) -> nn.Sequential:
    layers: list[Any] = []
    for pair in pairwise(sizes):
        layers += [_seeded(nn.Linear, generator, 0.6, *pair), nn.SiLU()]
        nn.init.normal_(layers[-2].bias, std=0.5 / pair[0] ** 0.5, generator=generator)
    layers[-2].weight.data *= 0.3
    return nn.Sequential(*layers[:-1])
