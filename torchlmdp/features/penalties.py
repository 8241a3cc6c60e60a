"""Penalties that set whole groups of weights to exactly zero."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchlmdp.errors import InputError, number, require
from torchlmdp.features.gate import Gate, GateEntries, group_ids
from torchlmdp.features.step_sizes import step_sizes

Target = Tensor | nn.Module
Over = str | int | None
Ids = Sequence[int] | Tensor | None

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_NEWTON_STEPS = 30
_TINY = 1e-30


class GroupPenalty:
    """What the penalties share. Every method names its groups in the same way.

    `target` is a Gate, a Linear or Conv layer, or a tensor. `over="inputs"` makes a group of each
    input column, and `"outputs"` of each output row with its bias; an int names a dimension of a
    tensor. The default is the inputs, a vector's entries, or every side of a Gate. `groups` gives
    an id to each column or row, to join several; a group of m counts √m times.
    """

    _l1_ratio = 0.0
    _knee = math.inf

    def __init__(self, strength: float) -> None:
        self.strength = number("strength", strength)

    def __call__(self, target: Target, over: Over = None, groups: Ids = None) -> Tensor:
        """The value. Its gradient is zero at a group that is exactly zero."""
        return torch.stack([self._value(part) for part in _parts(target, over, groups)]).sum()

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
        for part in _parts(target, over, groups):
            self._shrink(part, [step] * len(part.tensors))

    def attach(
        self,
        optimizer: Optimizer,
        target: Target,
        over: Over = None,
        groups: Ids = None,
        *,
        following: nn.Module | None = None,
        bound: float = 1.0,
    ) -> RemovableHandle:
        """Take a proximal step after each step of `optimizer`; leave the penalty out of the loss.

        The step is scaled for the learning rate, momentum and preconditioner. Weights that could
        undo it by growing are bounded: those inside a Gate, and those of `following`, the layers
        that read the target's output. Each row of a Linear or Conv layer keeps a norm of at most
        `bound`, as does each entry of any other weight. That implies LassoNet's hierarchy
        constraint, |gate · weight| ≤ bound · |gate|. Call `remove` on the result to stop.
        """
        parts, bound = _parts(target, over, groups), number("bound", bound, above=True)
        penalised = {id(tensor) for part in parts for tensor in part.tensors}
        require(
            penalised <= _settings(optimizer).keys(),
            "optimizer does not train the target. Build it from the parameters of the whole model, "
            "gates included.",
        )
        free = [target.module if isinstance(target, Gate) else None, following]
        bounded = [pair for module in free if module is not None for pair in _weights(module)]

        @torch.no_grad()
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            # Read afresh, because loading a checkpoint replaces the optimiser's groups.
            settings = _settings(optimizer)
            for part in parts:
                if all(tensor.grad is not None for tensor in part.tensors):
                    steps = [step_sizes(settings[id(t)], optimizer.state[t]) for t in part.tensors]
                    self._shrink(part, steps)
            for weight, has_rows in bounded:
                if weight.grad is None or id(weight) in penalised or id(weight) not in settings:
                    continue
                if has_rows:
                    weight.renorm_(2, 0, bound)
                else:
                    weight.clamp_(-bound, bound)

        return optimizer.register_step_post_hook(after_step)

    def _value(self, part: "_Groups") -> Tensor:
        weights = part.matrix(part.tensors)
        squares, sizes = part.total(weights.square()), part.root_sizes(weights)
        # The root's slope is infinite at zero, so zero must not pass through it.
        norms = torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)
        if self._knee < math.inf:
            norms = torch.minimum(norms, self._knee * sizes)
            norms = norms - norms.square() / (2 * self._knee * sizes)
        grouped = (1 - self._l1_ratio) * (sizes * norms).sum()
        return self.strength * (grouped + self._l1_ratio * weights.abs().sum())

    @torch.no_grad()
    def _shrink(self, part: "_Groups", steps: Sequence[float | Tensor]) -> None:
        if self.strength == 0:
            return
        weights = part.matrix(part.tensors).double()
        spread = [
            torch.as_tensor(step, dtype=torch.float64, device=tensor.device).expand_as(tensor)
            for step, tensor in zip(steps, part.tensors, strict=True)
        ]
        pulls = self.strength * part.matrix(spread)
        if self._l1_ratio:
            weights = weights.sign() * (weights.abs() - self._l1_ratio * pulls).clamp(min=0)
        part.write(_shrunk_groups(part, weights, (1 - self._l1_ratio) * pulls, self._knee))


class GroupLasso(GroupPenalty):
    """strength · Σ‖w_g‖₂ over the groups g."""


class SparseGroupLasso(GroupPenalty):
    """strength · ((1 − l1_ratio) Σ‖w_g‖₂ + l1_ratio ‖w‖₁), which also thins the survivors."""

    def __init__(self, strength: float, l1_ratio: float = 0.5) -> None:
        super().__init__(strength)
        self._l1_ratio = number("l1_ratio", l1_ratio, 0, 1)


class GroupMCP(GroupPenalty):
    """The minimax concave penalty, whose slope falls from `strength` at 0 to nothing at `knee`.

    A group with a norm beyond `knee` is not shrunk, so set it above the norms at the start; gates
    start at 1. The usual γ is knee / strength.
    """

    def __init__(self, strength: float, knee: float = 2.0) -> None:
        super().__init__(strength)
        self._knee = number("knee", knee, above=True)


def _shrunk_groups(part: "_Groups", weights: Tensor, pulls: Tensor, knee: float) -> Tensor:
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


class _Groups:
    """`tensors` seen as one matrix, with a row for each slice along `dim`, and `ids` for the rows.

    With `dim=None` every entry is a row.
    """

    def __init__(self, tensors: list[Tensor], dim: int | None, ids: Ids) -> None:
        self.tensors, self._dim = tensors, dim
        self._members, self._sizes = None, torch.ones(len(self.matrix(tensors)))
        if ids is not None and len(self._sizes):
            ids = group_ids("groups", ids).flatten()
            require(
                len(ids) == len(self._sizes),
                f"groups has {len(ids)} ids for {len(self._sizes)} columns or rows.",
            )
            _, self._members, self._sizes = ids.unique(return_inverse=True, return_counts=True)

    def _rows_first(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1) if self._dim is None else tensor.movedim(self._dim, 0)

    def matrix(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._rows_first(tensor)[..., None].flatten(1) for tensor in tensors], 1)

    def write(self, matrix: Tensor) -> None:
        by_row = [self._rows_first(tensor) for tensor in self.tensors]
        pieces = matrix.split([view.shape[1:].numel() for view in by_row], 1)
        for tensor_rows, piece in zip(by_row, pieces, strict=True):
            tensor_rows.copy_(piece.reshape(tensor_rows.shape))

    def root_sizes(self, like: Tensor) -> Tensor:
        """[G]: the square root of each group's number of rows."""
        return self._sizes.to(like).sqrt()

    def total(self, matrix: Tensor) -> Tensor:
        """[rows, m] → [G]."""
        sums = matrix.sum(1)
        if self._members is None:
            return sums
        return sums.new_zeros(len(self._sizes)).index_add(0, self._members.to(sums.device), sums)

    def spread(self, values: Tensor) -> Tensor:
        """[G] → [rows, 1]."""
        return (values if self._members is None else values[self._members])[:, None]


def _parts(target: Target, over: Any, groups: Ids) -> list[_Groups]:
    if isinstance(target, Gate):
        require(groups is None, "groups of a Gate are given to its constructor.")
        return [_Groups([side.weight], None, side.groups) for side in target.sides(over).values()]
    if isinstance(target, _LAYERS):
        weight, bias = target.weight, target.bias
    elif isinstance(target, Tensor) and target.ndim:
        weight, bias = target, None
    else:
        raise InputError(
            "target must be a Gate, a Linear or Conv layer, or a tensor of weights, "
            f"not a {type(target).__name__}."
        )
    dim = {None: min(1, weight.ndim - 1), "inputs": 1, "outputs": 0}.get(over, over)
    require(
        isinstance(dim, int) and -weight.ndim <= dim < weight.ndim,
        f"over must be inputs, outputs or one of the {weight.ndim} dimensions, not {over!r}.",
    )
    rows = dim % weight.ndim == 0
    require(
        rows or getattr(target, "groups", 1) == 1,
        "target is a grouped convolution, whose columns mix channels. Put a Gate before it.",
    )
    return [_Groups([weight, bias] if rows and bias is not None else [weight], dim, groups)]


def _settings(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    return {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}


def _weights(module: nn.Module) -> list[tuple[Tensor, bool]]:
    """The parameters that multiply a signal, and whether each is known to have a row per unit."""
    return [
        (parameter, isinstance(layer, _LAYERS))
        for layer in module.modules()
        if not isinstance(layer, GateEntries)
        for name, parameter in layer.named_parameters(recurse=False)
        if "weight" in name or (parameter.ndim > 1 and "bias" not in name)
    ]
