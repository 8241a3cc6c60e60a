"""The strength of a penalty that was given none, from the evidence in each group's gradients.

Two statistics decide, and neither depends on the scale of the loss or on the optimiser.

A group's *sensitivity* is its weights times their root-mean-square gradient, which measures how
much the model uses it. Only groups far below the most sensitive one are penalised, so nothing
closes before the model has learned something, and that group never closes.

Its *evidence* is its mean gradient over its root-mean-square gradient, from 0 for pure noise to 1.
A penalised group shrinks until it is zero, or its gradient resists more steadily than chance can.
One with such evidence, closed or not, follows its gradient instead. Groups that are in use earn a
grace, during which they are not penalised.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlmdp.features.groups import Groups

_PERIOD = 8  # Steps between proximal steps. The others cost three tensor operations.
_WEAK = 0.25  # Penalised groups have less than this share of the greatest sensitivity.
_LOOKS = 1000  # Chance is what noise reaches in this many looks at every group.
_BULK = 5  # So few closed groups may all be useful, and say nothing about chance.
_CONCLUSIVE = 0.85  # Evidence that counts even if most closed groups have as much.
_CLOSING, _OPENING = 1.5, 3.0  # The top speeds, in largest norms per window.
_GRACE = 20.0  # Windows of grace that the groups in use share each window, and the most to hold.

Prox = Callable[[Groups, Tensor, Tensor], Tensor]


class Evidence:
    """Closes and opens the groups of `part`, from running means over `window` optimiser steps.

    `prox` takes the groups, their weights and each row's step times its strength.
    """

    def __init__(self, part: Groups, window: int, prox: Prox) -> None:
        self._part, self._window, self._prox = part, window, prox
        self._key = f"group_evidence_{part.dim}"
        used = part.total(part.matrix(part.tensors).detach().abs()) > 0
        self._sigmas = math.sqrt(2 * math.log(_LOOKS * max(1, len(used))))
        self._open_at_start = used | ~used.any()

    def step(self, settings: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
        """Follow an optimiser's step. All that changes is kept in its state, and stored with it."""
        if self._key not in optimizer_state:
            optimizer_state[self._key] = self._first_state()
        state = optimizer_state[self._key]
        for tensor, total, squares, mask in zip(
            self._part.tensors, state["totals"], state["squares"], state["masks"], strict=True
        ):
            total.add_(tensor.grad)
            squares.addcmul_(tensor.grad, tensor.grad)
            tensor.mul_(mask)
        state["steps"] += 1
        if state["steps"] % _PERIOD:
            return
        mean = self._part.matrix(state["totals"]) / _PERIOD
        square = self._part.matrix(state["squares"]) / _PERIOD
        for accumulated in state["totals"] + state["squares"]:
            accumulated.zero_()
        rate = float(settings["lr"])
        state["peak_rate"] = max(state["peak_rate"], rate)
        if rate and math.isfinite(square.sum()):  # Mixed precision skips steps that overflow.
            descent = mean if settings.get("maximize") else -mean
            self._update(state, descent, square, math.sqrt(rate / state["peak_rate"]))

    def _first_state(self) -> dict[str, Any]:
        part = self._part
        dtype = torch.promote_types(part.tensors[0].dtype, torch.float32)
        state: dict[str, Any] = {"steps": 0, "peak_rate": 0.0}
        for name in "totals", "squares", "masks":
            state[name] = [torch.zeros_like(tensor, dtype=dtype) for tensor in part.tensors]
        zeros = part.matrix(state["totals"])
        state |= {"power": zeros, "signal": zeros.clone(), "grace": part.total(zeros)}
        part.write(part.spread(self._open_at_start.to(zeros)).expand_as(zeros), state["masks"])
        return state

    def _update(self, state: dict[str, Any], descent: Tensor, square: Tensor, pace: float) -> None:
        part, share = self._part, min(1, _PERIOD / self._window)
        power = state["power"].lerp_(square, max(share, _PERIOD / state["steps"]))
        noise = part.total(power).sqrt().clamp(min=torch.finfo(power.dtype).tiny)
        descent = descent / part.spread(noise)
        signal = state["signal"].lerp_(descent, share)
        if state["steps"] < self._window:
            return
        weights = part.matrix(part.tensors).to(power.dtype)
        norms, sizes = part.total(weights.square()).sqrt(), part.root_sizes(weights)
        sensitivity = part.total(weights.square() * power).sqrt()
        greatest, leader = sensitivity.max(0)
        weak = sensitivity < _WEAK * greatest
        evidence = part.total(signal.square()).sqrt()
        evidence /= self._chance(evidence[norms == 0])
        proven, resistance = evidence > 1, evidence * (part.total(signal * weights) >= 0)
        useful = ~weak | (resistance > 1)
        earned = torch.where(useful, _GRACE / useful.sum(), -1)
        grace = state["grace"].add_(earned, alpha=share).clamp_(0, _GRACE)

        # A group that the next layer amplifies moves less, so that no step jolts the output.
        reach = share * pace * (norms / sizes).max() * (noise[leader] / noise).clamp(max=1)
        weights += part.spread(_OPENING * reach * sizes * (proven & weak)) * descent
        # Where few groups are weak there is little to gain, and they may only be slow to learn.
        pulls = _CLOSING * reach * weak.float().mean() * (1 - resistance) * (grace == 0)
        weights = self._prox(part, weights, part.spread(pulls))
        part.write(weights)
        part.write(part.spread(part.total(weights.abs()) > 0).expand_as(weights), state["masks"])

    def _chance(self, closed: Tensor) -> float:
        """The evidence that a useless group can reach, given that of the `closed` groups.

        On fresh batches its variance is 1 / 2window. Replayed rows leave lasting correlations:
        the closed groups' mean shows them.
        """
        usual = float(closed.mean()) if len(closed) > _BULK else 0.0
        ratio = self._sigmas * usual * math.sqrt(math.pi / 2)  # A normal's E|z| is σ·√(2 / π).
        replayed = ratio / math.sqrt(max(0, 1 - usual**2) + ratio**2)  # As a share of the RMS.
        return min(_CONCLUSIVE, max(self._sigmas / math.sqrt(2 * self._window), replayed))
