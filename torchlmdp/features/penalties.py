"""Penalties that set whole groups of weights to exactly zero."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.evidence import Evidence
from torchlmdp.features.gate import Gate, GateEntries
from torchlmdp.features.groups import LAYERS, Groups, Ids, Target, grouped
from torchlmdp.features.step_sizes import step_sizes

Over = str | int | None

_NEWTON_STEPS = 30
_TINY = 1e-30


class GroupPenalty:
    """What the penalties share. Every method names its groups in the same way.

    `target` is a Gate, a Linear or Conv layer, or a tensor. `over="inputs"` makes a group of each
    input column, and `"outputs"` of each output row with its bias; an int names a dimension of a
    tensor. The default is the inputs, a vector's entries, or every side of a Gate. `groups` gives
    an id to each column or row, to join several; a group of m counts √m times.

    Without a `strength`, `attach` finds one for each group from its gradients.
    """

    _l1_ratio = 0.0
    _knee = math.inf

    def __init__(self, strength: float | None = None) -> None:
        self.strength = None if strength is None else number("strength", strength)

    def __call__(self, target: Target, over: Over = None, groups: Ids = None) -> Tensor:
        """The value. Its gradient is zero at a group that is exactly zero."""
        return torch.stack([self._value(part) for part in grouped(target, over, groups)]).sum()

    def prox_(
        self, target: Target, step: float | Tensor, over: Over = None, groups: Ids = None
    ) -> None:
        """Replace the weights z by the minimiser of Σᵢ(xᵢ − zᵢ)² / 2stepᵢ + penalty(x).

        `step` is a number, or for a tensor `target` one step for each entry.
        """
        if isinstance(step, Tensor) and step.ndim:
            require(
                isinstance(target, Tensor) and step.shape == target.shape and (step >= 0).all(),
                "step must be a number, or a tensor of the target's shape, and not negative.",
            )
        else:
            step = number("step", float(step))
        for part in grouped(target, over, groups):
            with torch.no_grad():
                part.write(self._shrunk(part, [step] * len(part.tensors)))

    def attach(
        self,
        optimizer: Optimizer,
        target: Target,
        over: Over = None,
        groups: Ids = None,
        *,
        following: nn.Module | None = None,
        bound: float | None = None,
        window: int = 100,
    ) -> RemovableHandle:
        """Take a proximal step after each step of `optimizer`; leave the penalty out of the loss.

        The last open group never closes. Call `remove` on the result to stop.

        Without a strength, it only watches for `window` steps. It then closes the little-used
        groups whose gradients over such a window look like chance, and opens any whose gradients no
        longer do. Its state is in `optimizer.state_dict()`.

        With a strength, the step is scaled for the learning rate, momentum and preconditioner.
        Weights that could undo it by growing are bounded: those inside a Gate, and those of
        `following`, the layers that read the target's output. Each row of a Linear or Conv layer
        keeps a norm of at most `bound`, as does each entry of any other weight. That implies
        LassoNet's hierarchy constraint, |gate · weight| ≤ bound · |gate|. The default is 1, and no
        bound without a strength.
        """
        window = whole("window", window)
        parts = [part for part in grouped(target, over, groups) if part.tensors[0].numel()]
        evidence = [Evidence(part, window, self._evened_prox) for part in parts]
        penalised = {id(tensor) for part in parts for tensor in part.tensors}
        require(
            penalised <= _settings(optimizer).keys(),
            "optimizer does not train the target. Build it from the parameters of the whole model, "
            "gates included.",
        )
        free = [target.module if isinstance(target, Gate) else None, following]
        if bound is None and self.strength is None:
            free = []
        limit = 1.0 if bound is None else number("bound", bound, above=True)
        bounded = [pair for module in free if module is not None for pair in _weights(module)]

        @torch.no_grad()
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            # Read afresh, because loading a checkpoint replaces the optimiser's groups.
            settings = _settings(optimizer)
            for part, watcher in zip(parts, evidence, strict=True):
                if any(tensor.grad is None for tensor in part.tensors):
                    continue
                known = [(settings[id(tensor)], optimizer.state[tensor]) for tensor in part.tensors]
                if self.strength is None:
                    watcher.step(*known[0])
                elif self.strength:
                    shrunk = self._shrunk(part, [step_sizes(*pair) for pair in known])
                    part.write(shrunk if shrunk.any() else _largest_group(part))
            for weight, has_rows in bounded:
                if weight.grad is None or id(weight) in penalised or id(weight) not in settings:
                    continue
                if has_rows:
                    weight.renorm_(2, 0, limit)
                else:
                    weight.clamp_(-limit, limit)

        return optimizer.register_step_post_hook(after_step)

    def _value(self, part: Groups) -> Tensor:
        weights = part.matrix(part.tensors)
        squares, sizes = part.total(weights.square()), part.root_sizes(weights)
        # The root's slope is infinite at zero, so zero must not pass through it.
        norms = torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)
        if self._knee < math.inf:
            norms = torch.minimum(norms, self._knee * sizes)
            norms = norms - norms.square() / (2 * self._knee * sizes)
        of_groups = (1 - self._l1_ratio) * (sizes * norms).sum()
        return self._given_strength() * (of_groups + self._l1_ratio * weights.abs().sum())

    def _given_strength(self) -> float:
        if self.strength is None:
            raise InputError("strength must be given for a value or prox_. Only attach finds one.")
        return self.strength

    def _shrunk(self, part: Groups, steps: Sequence[float | Tensor]) -> Tensor:
        spread = [
            torch.as_tensor(step, dtype=torch.float64, device=tensor.device).expand_as(tensor)
            for step, tensor in zip(steps, part.tensors, strict=True)
        ]
        pulls = self._given_strength() * part.matrix(spread)
        return self._prox(part, part.matrix(part.tensors), pulls)

    def _evened_prox(self, part: Groups, weights: Tensor, pulls: Tensor) -> Tensor:
        """The step that pulls as hard on a group for any `l1_ratio`: ‖w‖₁ is up to √m ‖w‖₂."""
        excess = self._l1_ratio * (math.sqrt(weights.shape[1]) - 1)
        return self._prox(part, weights, pulls / (1 + excess))

    def _prox(self, part: Groups, weights: Tensor, pulls: Tensor) -> Tensor:
        weights, pulls = weights.double(), pulls.double()
        if self._l1_ratio:
            weights = weights.sign() * (weights.abs() - self._l1_ratio * pulls).clamp(min=0)
        return _shrunk_groups(part, weights, (1 - self._l1_ratio) * pulls, self._knee)


class GroupLasso(GroupPenalty):
    """strength · Σ‖w_g‖₂ over the groups g."""


class SparseGroupLasso(GroupPenalty):
    """strength · ((1 − l1_ratio) Σ‖w_g‖₂ + l1_ratio ‖w‖₁), which also thins the survivors."""

    def __init__(self, strength: float | None = None, l1_ratio: float = 0.5) -> None:
        super().__init__(strength)
        self._l1_ratio = number("l1_ratio", l1_ratio, 0, 1)


class GroupMCP(GroupPenalty):
    """The minimax concave penalty, whose slope falls from `strength` at 0 to nothing at `knee`.

    A group with a norm beyond `knee` is not shrunk, so set it above the norms at the start; gates
    start at 1. The usual γ is knee / strength.
    """

    def __init__(self, strength: float | None = None, knee: float = 2.0) -> None:
        super().__init__(strength)
        self._knee = number("knee", knee, above=True)


def _shrunk_groups(part: Groups, weights: Tensor, pulls: Tensor, knee: float) -> Tensor:
    """The proximal point for group norms, where `pulls` is each entry's step times the strength.

    Unequal steps leave no closed form. A survivor is xᵢ = zᵢ·r / (pullᵢ + slopeᵢ·r) at the r that
    equals ‖x‖. As r / ‖x‖ is concave in r, Newton's method climbs to it from 0 with no overshoot.
    """
    sizes = part.root_sizes(weights)
    pulls = (pulls * part.spread(sizes)).clamp(min=_TINY)
    knees = knee * sizes
    slopes = 1 - pulls / part.spread(knees)
    squares = weights.square()
    beyond = part.total(squares) >= knees.square()
    survives = part.total(squares / pulls.square()) > 1
    solving = survives & ~beyond
    norms = torch.zeros_like(sizes)
    for _ in range(_NEWTON_STEPS):
        divisors = torch.addcmul(pulls, slopes, part.spread(norms))
        terms = squares / divisors.square()
        total = part.total(terms)
        excess = total.sqrt() - 1
        if not (solving & (excess > 1e-10)).any():
            break
        norms += torch.where(solving, excess * total / part.total(terms * slopes / divisors), 0)
    shrunk = weights * part.spread(norms) / divisors
    if knee == math.inf:
        return shrunk
    # A long step makes the MCP's problem concave, and then zero may beat standing still.
    stays = beyond & (survives | (part.total(squares / pulls) > knees))
    return torch.where(part.spread(stays), weights, shrunk)


def _largest_group(part: Groups) -> Tensor:
    """The weights, with every group but the largest at zero."""
    weights = part.matrix(part.tensors)
    squares = part.total(weights.square())
    return weights * part.spread(torch.arange(len(squares)).to(squares.device) == squares.argmax())


def _settings(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    return {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}


def _weights(module: nn.Module) -> list[tuple[Tensor, bool]]:
    """The parameters that multiply a signal, and whether each is known to have a row per unit."""
    return [
        (parameter, isinstance(layer, LAYERS))
        for layer in module.modules()
        if not isinstance(layer, GateEntries)
        for name, parameter in layer.named_parameters(recurse=False)
        if "weight" in name or (parameter.ndim > 1 and "bias" not in name)
    ]
