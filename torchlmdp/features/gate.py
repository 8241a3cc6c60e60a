"""Learnable gates on a module's inputs and outputs, for a group penalty to close."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchlmdp.errors import InputError, require, whole
from torchlmdp.features.base import Crossed, Encoder, FeatureMap, Featurizer
from torchlmdp.features.narrowing import first_linear, keep_inputs, keep_outputs, last_linear
from torchlmdp.serialization import Rebuildable

Side = Literal["inputs", "outputs"]


class GateEntries(Rebuildable, nn.Module, kind="gate_entries"):
    """One multiplier in `weight` for each id in `groups`, matched to a tensor's last dimensions.

    After pruning they apply to the `places` of its last `rank` dimensions, flattened.
    """

    groups: Tensor
    places: Tensor | None

    def __init__(self, groups: Tensor, places: Tensor | None = None, rank: int = 1) -> None:
        super().__init__()
        self.rank = groups.ndim if places is None else rank
        self.weight = nn.Parameter(torch.ones(groups.shape, device=groups.device))
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("places", places, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if self.places is not None:
            values = values.flatten(-self.rank)[..., self.places]
        return values.to(self.weight.dtype) * self.weight

    def source(self, entries: Tensor) -> Tensor:
        """The flat places that these multipliers apply to."""
        return entries if self.places is None else self.places[entries]

    def open(self) -> Tensor:
        return self.weight.flatten().nonzero().squeeze(1)

    def only(self, kept: Tensor, selecting: bool) -> "GateEntries":
        """The multipliers `kept`, for a tensor that is whole if `selecting`, else already cut."""
        places = self.source(kept) if selecting else None
        smaller = GateEntries(self.groups.flatten()[kept], places, self.rank)
        smaller.weight = nn.Parameter(self.weight.detach().flatten()[kept])
        return smaller


Grouping = bool | int | Sequence[int] | Tensor | GateEntries | None


class Gate(Rebuildable, nn.Module, kind="gate"):
    """Multiplies the inputs of `module`, its outputs or both by learnable gates that start at 1.

    `inputs` and `outputs` are each True (one group per entry), a number of entries where the module
    does not show it, or integer group ids. Input ids broadcast against the input's last dimensions,
    so [3] gates the channels of [24, 24, 3] images. With neither given, the inputs are gated.

    The gate of an Encoder is an Encoder, and that of a Featurizer is a Featurizer. Around any other
    module it is a plain layer. A penalty's `attach` closes the gates, and bounds the module's
    weights so that they cannot make up for a shrinking gate.
    """

    module: Any

    def __new__(cls, module: nn.Module | None = None, *_: Any, **__: Any) -> "Gate":
        if cls is Gate and isinstance(module, Encoder | Featurizer):
            cls = _GatedEncoder if isinstance(module, Encoder) else _GatedFeaturizer
        return super().__new__(cls)

    def __init__(
        self, module: nn.Module, inputs: Grouping = None, outputs: Grouping = None
    ) -> None:
        require(
            isinstance(module, nn.Module),
            f"module must be an nn.Module, not a {type(module).__name__}.",
        )
        before = _input_entries(module, True if inputs is None and outputs is None else inputs)
        after = _output_entries(module, outputs)
        require(before or after, "inputs and outputs are both off. Gate at least one of them.")
        if isinstance(module, FeatureMap):
            width = len(after.weight) if after else module.width
            sizes = (module.num_actions, width) if isinstance(module, Featurizer) else (width,)
            super().__init__(*sizes)
            self.blocks = getattr(module, "blocks", 1)
        else:
            super().__init__()
        self.module, self.inputs, self.outputs = module, before, after
        for like in [*module.parameters(), *module.buffers()]:
            if like.is_floating_point():
                for entries in self.sides().values():
                    entries.to(like)
                if isinstance(module, FeatureMap):
                    self._like = module._like
                break

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Further arguments go to the module."""
        return self._after(self.module(self._before(inputs), *args, **kwargs))

    def sides(self, side: Side | None = None) -> dict[str, GateEntries]:
        """The gates in use, or only those of `side`. Each has a `weight` and its `groups`."""
        both = {"inputs": self.inputs, "outputs": self.outputs}
        used = {name: entries for name, entries in both.items() if entries is not None}
        require(side is None or side in used, f"side must be among {list(used)}, not {side!r}.")
        return used if side is None else {side: used[side]}

    def group_norms(self, side: Side | None = None) -> Tensor:
        """[G]: each group's norm, in order of id. `side` defaults to the inputs, if gated."""
        entries = self._side(side)
        ids, members = entries.groups.flatten().unique(return_inverse=True)
        squares = entries.weight.detach().flatten().square()
        return squares.new_zeros(len(ids)).index_add(0, members, squares).sqrt()

    def surviving_groups(self, side: Side | None = None) -> Tensor:
        """The ids of the groups that are not exactly zero, in order."""
        entries = self._side(side)
        return entries.groups.flatten()[entries.open()].unique()

    def surviving_entries(self, side: Side | None = None) -> Tensor:
        """The flat places of the gates that are not exactly zero, in order."""
        return self._side(side).open()

    def prune(self) -> "Gate":
        """A smaller copy that takes the same inputs, and gives the surviving outputs unchanged.

        Linear first and last layers lose their closed columns and rows; see `narrowing`. Any other
        module keeps its input mask, and has its output columns selected.
        """
        source = copy.deepcopy(self)
        module, before, after = source.module, source.inputs, source.outputs
        if before is not None:
            smaller = keep_inputs(module, before.open(), before.weight.numel())
            if smaller is not None:
                module, before = smaller, before.only(before.open(), selecting=True)
        if after is not None:
            require(len(after.open()), "Every output is closed. Lower the penalty's strength.")
            smaller = keep_outputs(module, after.source(after.open()))
            module = module if smaller is None else smaller
            after = after.only(after.open(), selecting=smaller is None)
        pruned = Gate(module, before, after)
        pruned.training = self.training
        return pruned

    def _side(self, side: Side | None) -> GateEntries:
        return next(iter(self.sides(side).values()))

    def _before(self, inputs: Tensor) -> Tensor:
        return inputs if self.inputs is None else self.inputs(inputs)

    def _after(self, outputs: Tensor) -> Tensor:
        return outputs if self.outputs is None else self.outputs(outputs)

    def _source(self, columns: Tensor) -> Tensor:
        """The module's columns behind these columns of the gate."""
        return columns if self.outputs is None else self.outputs.source(columns)

    def _scaled(self, values: Tensor, columns: Tensor) -> Tensor:
        return values if self.outputs is None else values * self.outputs.weight[columns]

    def _default_name(self, column: int) -> str:
        return self.module.name(int(self._source(torch.tensor(column))))


class _GatedEncoder(Gate, Encoder, kind="gated_encoder"):
    def forward(self, observations: Tensor, step: int = 0) -> Tensor:  # type: ignore[override]
        if self.outputs is None or self.outputs.places is None:
            return super().forward(observations, step)
        return self.columns(observations, step, torch.arange(self.width, device=self.device))

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        values = self.module.columns(self._before(observations), step, self._source(columns))
        return self._scaled(values, columns)


class _GatedFeaturizer(Gate, Featurizer, kind="gated_featurizer"):
    """Blocks share their output gates, as they share their columns."""

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:  # type: ignore[override]
        features = self.module(self._before(observations), step)
        return self._after(features.unflatten(-1, (self.blocks, -1))).flatten(-2)

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            return self._after(self.module.rows(self._before(observations), step))
        values = self.module.rows(self._before(observations), step, self._source(columns))
        return self._scaled(values, columns)

    def taken(self, observations: Tensor, actions: Tensor, step: int) -> Tensor:
        return self._after(self.module.taken(self._before(observations), actions, step))


def _input_entries(module: nn.Module, grouping: Grouping) -> GateEntries | None:
    if grouping is None or grouping is False or isinstance(grouping, GateEntries):
        return grouping or None
    space = getattr(module.encoder if isinstance(module, Crossed) else module, "space", None)
    space = space if isinstance(module, FeatureMap) else None
    require(
        space is None or not space.categorical.any(),
        "inputs cannot be gated, because a Discrete entry has no scale. Gate the outputs instead.",
    )
    first = first_linear(module)
    shape = tuple(space.shape) if space else (first.in_features,) if first else None
    groups = _group_ids("inputs", grouping, shape)
    if shape is not None:
        pairs = zip(groups.shape[::-1], shape[::-1], strict=False)
        require(
            groups.ndim <= len(shape) and all(length in (1, size) for length, size in pairs),
            f"inputs has the shape {list(groups.shape)}, but the module reads {list(shape)}.",
        )
    return GateEntries(groups)


def _output_entries(module: nn.Module, grouping: Grouping) -> GateEntries | None:
    if grouping is None or grouping is False or isinstance(grouping, GateEntries):
        return grouping or None
    last = last_linear(module)
    width = module.width if isinstance(module, FeatureMap) else last.out_features if last else None
    groups = _group_ids("outputs", grouping, None if width is None else (width,))
    require(
        groups.ndim == 1 and width in (None, len(groups)),
        f"outputs must have one id for each of the module's {width or 'last'} columns, "
        f"not the shape {list(groups.shape)}.",
    )
    return GateEntries(groups)


def _group_ids(side: str, grouping: Any, shape: Sequence[int] | None) -> Tensor:
    if grouping is True:
        if shape is None:
            raise InputError(f"{side} must be a number or group ids: the module hides its size.")
        return torch.arange(torch.Size(shape).numel()).view(*shape)
    if isinstance(grouping, int):
        return torch.arange(whole(side, grouping))
    return group_ids(side, grouping)


def group_ids(name: str, ids: Any) -> Tensor:
    """`ids` as a tensor of integers; anything else is refused by `name`."""
    message = f"{name} must be integer group ids, one for each entry."
    try:
        groups = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(message) from error
    integers = not groups.is_floating_point() and groups.dtype != torch.bool
    require(integers and groups.ndim and groups.numel(), message)
    return groups.long().clone()
