"""A code of the state in which distance means time, and a model of where actions take it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.features.networks import _seeded
from torchlmdp.heads.base import Head

_CODE, _HIDDEN, _BATCH, _RATE = 6, 128, 256, 3e-3
_NEXT = 10  # The likelihood of the next code is so many times as sharp as that of a later one.
# The weight of the distance itself. A softmax cannot see an offset that all predictions share.
_PULL = 4
_WARM_UP = 10  # Updates. Adam's first steps are as large as its rate, and would kill units.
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

    def predict(self, codes: Tensor, actions: Tensor | None = None) -> Tensor:
        """Codes [B, c] → those after `actions` [B], or after every action, [B, A, c]."""
        if actions is None:
            codes = codes[:, None].expand(-1, self.num_actions, -1)
            actions = torch.arange(self.num_actions, device=codes.device).expand(codes.shape[:2])
        taken = functional.one_hot(actions, self.num_actions).to(codes)
        return codes + self.change(torch.cat([codes, taken], -1))

    def standardise(self, features: Tensor) -> None:
        """Read each column by its spread among `features`, and a constant one not at all."""
        spread, centre = torch.std_mean(features, 0, correction=0)
        self.centre.copy_(centre)
        self.spread.copy_(spread.where(spread > 1e-6 * centre.abs(), torch.inf))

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

        `read` gives the features of states. Any `others` are its parameters, which cost more and
        can memorise noise, so batches are smaller and they decay. The first layer learns faster
        the more data it has for each input, so that it can grow steep enough for a thin wall.
        """
        weight, bias, *rest = self.requires_grad_().parameters()
        steepness = min(len(moves) / _HIDDEN, _HIDDEN) / self.dim
        rates = _RATE * max(1, steepness), _RATE, _RATE
        groups: Any = [{"params": [weight, bias]}, {"params": rest}]
        groups += [{"params": others, "weight_decay": 1}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        size = min(_BATCH // 3 if others else _BATCH, len(moves))
        onward = torch.arange(int(moves.max()) + 1).to(moves)
        onward[moves[:, 0]] = moves[:, 2]
        later = [moves[:, 2]]
        for _ in range(_AHEAD - 1):
            later.append(onward[later[-1]])
        futures = torch.stack(later, 1)
        for left in range(updates, 0, -1):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(left / updates, (1 + updates - left) / _WARM_UP)
            rows = torch.randint(len(moves), (size,), generator=generator)
            before, taken, after = moves[rows].T
            ahead = futures[rows, torch.randint(len(later), (size,), generator=generator)]
            untaken = torch.randint(self.num_actions, (size,), generator=generator).to(taken)
            codes, reached, future = self(read(torch.cat([before, after, ahead]))).chunk(3)
            guess, rival = self.predict(codes.repeat(2, 1), torch.cat([taken, untaken])).chunk(2)
            gaps = torch.cat([torch.cdist(reached, guess), (reached - rival).norm(2, 1, True)], 1)
            loss = _surprise(_NEXT * gaps) + _surprise(torch.cdist(future, codes))
            (loss + _PULL * gaps.diagonal().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)


def _surprise(gaps: Tensor) -> Tensor:
    """The mean negative log-likelihood of the diagonal, under each row's softmax of −`gaps`."""
    logits = gaps.detach().amin(1, True) - gaps
    # Probabilities too small for a float would slow the arithmetic tenfold.
    return (logits.clamp(min=-30).logsumexp(1) - logits.diagonal()).mean()


def _perceptron(sizes: Sequence[int], generator: torch.Generator) -> nn.Sequential:
    layers: list[Any] = []
    for pair in pairwise(sizes):
        layers += [_seeded(nn.Linear, generator, 0.5, *pair), nn.ReLU()]
        nn.init.normal_(layers[-2].bias, std=0.5 / pair[0] ** 0.5, generator=generator)
    return nn.Sequential(*layers[:-1])
