"""Keeping real-valued actions near those of a log, and moving out from there step by step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.data.dataset import Transitions
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import describe

_EDGE = 1 / 16  # Of an entry's range, at either end.
_FINEST = 1e-5  # Of the Box. Positions are float32.
_CROWD = 8  # Actions at an edge, beyond half of what uniform play would put there.


class Windowed:
    """A learner whose `terms` span a part of the `whole` Box, as a fit says nothing far from data.

    The window holds all the actions that it has learned from. Unless the learner shuns an edge, the
    window grows on that side by its own width. `crowds` [2, J] are CUSUM tests of that. They are −1
    until a new edge has been tried, as a first visit shows only curiosity.
    """

    def __init__(
        self, learner: Any, whole: ActionTerms, terms: ActionTerms, crowds: Tensor | None = None
    ) -> None:
        self._learner, self._whole, self._terms = learner, whole, terms
        self._crowds = torch.zeros_like(whole.bounds) if crowds is None else crowds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def act(self, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        positions, densities = self._learner.act(*arguments)
        return self._whole.taking(torch.from_numpy(positions), self._terms).numpy(), densities

    def learned(self, spec: EnvSpec, chunk: Transitions, *rest: Any) -> "Windowed":
        """`spec` and `chunk` have the whole Box's terms, as in every call."""
        terms, chunk = self._terms, retermed(chunk, self._whole, self._terms)
        fractions, ends = terms.fractions(chunk.positions), torch.stack([terms.low, terms.high])
        edges = torch.stack([fractions < _EDGE, fractions > 1 - _EDGE]).sum(1)
        crowds = (self._crowds + edges - len(chunk) * _EDGE / 2).clamp(min=0)
        crowds = crowds.where(self._crowds >= 0, edges.sign() - 1) * (ends != self._whole.bounds)
        if (crowded := crowds > _CROWD).any():
            terms = window(self._whole, ends.where(~crowded, 2 * ends - ends.flip(0)))
            chunk, crowds = retermed(chunk, self._terms, terms), 0 * crowds - 1
        learner = self._learner.learned(spec.with_terms(terms), chunk, *rest)
        return Windowed(learner, self._whole, terms, crowds)

    def studied(self, spec: EnvSpec, chunks: Sequence[Transitions], log: Any) -> "Windowed":
        played = [self._whole.actions(x.positions).reshape(len(x), -1).double() for x in chunks]
        terms = window(self._whole, torch.vstack([*played, self._terms.low, self._terms.high]))
        chunks = [retermed(chunk, self._whole, terms) for chunk in chunks]
        learner = self._learner.studied(spec.with_terms(terms), chunks, log)
        return Windowed(learner, self._whole, terms)

    def policy(self, spec: EnvSpec) -> ValuePolicy:
        return self._learner.policy(spec.with_terms(self._terms))

    def choices(self) -> list[str]:
        ends = zip(self._terms.low.tolist(), self._terms.high.tolist(), strict=True)
        ranges = ", ".join(f"{low:.4g} to {high:.4g}" for low, high in ends)
        return [*self._learner.choices(), f"So far, its actions range over {ranges}."]

    @property
    def state(self) -> dict[str, Any]:
        own = {"window": describe(self._terms), "crowds": self._crowds}
        return own | {"learner": self._learner.state}


def window(whole: ActionTerms, actions: Tensor) -> ActionTerms:
    """Terms that span the environment's own `actions`. An entry that hardly varied gets room.

    That follows its size, but spans many of the values that a position in the whole Box can take.
    """
    low, high = actions.reshape(len(actions), -1).double().aminmax(dim=0)
    size, widest = high.maximum(-low), whole.high - whole.low
    least = (_EDGE * size.where(size > 0, widest).minimum(widest)).maximum(_FINEST * widest)
    room = (least - (high - low)).clamp(min=0) / 2
    room = room if whole.values.is_floating_point() else room.ceil()
    return whole.spanning(torch.stack([low - room, high + room]))


def retermed(chunk: Transitions, former: ActionTerms, terms: ActionTerms) -> Transitions:
    """`chunk`, whose positions are among the `former` terms, with those among `terms`."""
    return replace(chunk, actions=terms.taking(chunk.positions, former), offsets=None)
