"""State encoders whose networks are trained on transitions."""

import copy
import math
from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.envs.observations import ObservationSpec, Space
from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.base import Encoder
from torchlmdp.features.gate import Gate, Grouping
from torchlmdp.features.networks import Convolutions, NormalisedPerceptron, Perceptron
from torchlmdp.features.observed import Identity
from torchlmdp.features.penalties import GroupLasso, GroupMCP, SparseGroupLasso
from torchlmdp.features.twins import TwinPerceptrons
from torchlmdp.matrices.columns import robust_centre_and_spread

PENALTIES = {"group_lasso": GroupLasso, "sparse_group_lasso": SparseGroupLasso, "mcp": GroupMCP}
_SETTINGS = "space", "inputs", "penalty", "strength", "updates", "learning_rate", "weight_decay"
_PER_NETWORK = "centre", "spread", "strengths", "sufficed"
_WIDTH, _HIDDEN = 12, (64,)  # Enough for the few states of a block MDP.
_VALUE_WIDTH, _VALUE_HIDDEN = 64, (128, 128)
_TWIN_SIZES = 96, 96, 48  # Together they cost a fifth more than the single network.


class Learned(Encoder, kind="learned"):
    """Any `module` from observations [B, *shape], as floats, to features [B, width].

    It serves every step if `shared`; otherwise each of `horizon` steps trains a copy. POEM and the
    LSVI algorithms train it inside the run, and `fit_encoder` trains it on stored transitions, for
    up to `updates` Adam steps a trial. Give it bounded outputs, such as a tanh's.

    `inputs` is "raw", "image" (standardised as a whole) or "vector" (flattened, Discrete entries as
    indicators, each entry standardised). With a `penalty`, the module is put in a `Gate` over
    `gate_inputs` and `gate_outputs`. Its `strength` is chosen on held-out transitions unless given.
    """

    centre: Tensor
    spread: Tensor
    strengths: Tensor
    sufficed: Tensor

    def __init__(
        self,
        module: nn.Module | Sequence[nn.Module],
        space: Space,
        horizon: int | None = None,
        shared: bool = True,
        *,
        inputs: str = "raw",
        penalty: str | None = None,
        strength: float | None = None,
        gate_inputs: Grouping = True,
        gate_outputs: Grouping = False,
        updates: int = 400,
        learning_rate: float = 0.01,
        weight_decay: float = 0.3,
    ) -> None:
        space = ObservationSpec.of(space)
        require(inputs in ("raw", "image", "vector"), "inputs must be raw, image or vector.")
        require(
            penalty is None or penalty in PENALTIES,
            f"penalty must be null or one of {', '.join(PENALTIES)}, not {penalty!r}.",
        )
        require(penalty or strength is None, "strength has no effect until a penalty is chosen.")
        flatten = Identity(space) if inputs == "vector" else None
        shape = list(space.shape) if flatten is None else [flatten.width]
        if isinstance(module, nn.Module):
            if penalty is not None and not isinstance(module, Gate):
                module = _gated(module, shape, gate_inputs, gate_outputs, flatten is not None)
            copies = 0 if shared else whole("horizon", horizon) - 1
            module = [module, *(copy.deepcopy(module) for _ in range(copies))]
        super().__init__(_width_of(module[0], shape))
        self.space, self.inputs, self.penalty = space, inputs, penalty
        self.strength = None if strength is None else number("strength", strength)
        self.updates = whole("updates", updates)
        self.learning_rate = number("learning_rate", learning_rate, above=True)
        self.weight_decay = number("weight_decay", weight_decay)
        self.flatten, self._shape, self._gates = flatten, shape, (gate_inputs, gate_outputs)
        self.nets = nn.ModuleList(module).eval()
        statistics = len(module), shape[0] if inputs == "vector" else 1
        self.register_buffer("centre", torch.zeros(statistics))
        self.register_buffer("spread", torch.ones(statistics))
        # The strength of each network's last fit; NaN marks one that has not been fitted.
        self.register_buffer("strengths", torch.full((len(module),), torch.nan))
        # Nothing reads this, but every stored encoder and Stable-Baselines3 model holds it.
        self.register_buffer("sufficed", torch.full((len(module),), torch.nan))
        self.to(next(self.nets.parameters(), self._like))  # A module may come as float64.

    def _arguments(self) -> dict[str, Any]:
        return {"module": list(self.nets)} | {name: getattr(self, name) for name in _SETTINGS}

    def _default_name(self, column: int) -> str:
        return f"code{column}"

    @property
    def shared(self) -> bool:
        return len(self.nets) == 1

    @property
    def trained(self) -> bool:
        return self.fixed or not self.strengths.isnan().all()

    @property
    def fixed(self) -> bool:
        """Whether there is nothing to train, as in a frozen pretrained module."""
        return not any(each.requires_grad for each in self.nets.parameters())

    def slot(self, step: int) -> int:
        """Which of `nets` serves a step."""
        return min(step, len(self.nets) - 1)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        leading = observations.shape[: observations.ndim - len(self.space.shape)]
        slot = self.slot(step)
        batch = observations.reshape(-1, *self.space.shape)
        return self.nets[slot](self.prepared(batch, slot)).reshape(*leading, self.width)

    def prepared(self, observations: Tensor, slot: int) -> Tensor:
        """A batch as the network in `slot` reads it."""
        values = observations.to(self._like) if self.flatten is None else self.flatten(observations)
        return values if self.inputs == "raw" else (values - self.centre[slot]) / self.spread[slot]

    @torch.no_grad()
    def standardise(self, observations: Tensor, slot: int) -> None:
        """Take the inputs' centre and spread from a batch."""
        if self.inputs == "raw":
            return
        values = self.flatten(observations) if self.flatten else observations.reshape(-1, 1)
        self.centre[slot], self.spread[slot] = robust_centre_and_spread(values.to(self._like))

    def share(self) -> None:
        """Let the first step's network serve every step."""
        self.nets = nn.ModuleList([self.nets[0]])
        for name in _PER_NETWORK:
            setattr(self, name, getattr(self, name)[:1].clone())

    def suit_values(self, twins: bool = False) -> None:
        """Get ready to learn the values of one head: a single network, large enough for them.

        With `twins`, a perceptron of the default size becomes two smaller ones.
        """
        self.share()
        if not self.trained and (network := self._value_network(twins)) is not None:
            if self.penalty is not None:
                network = _gated(network, self._shape, *self._gates, self.flatten is not None)
            self.nets[0] = network.to(self._like).eval()
            self.width = _width_of(network, self._shape)

    def _value_network(self, twins: bool) -> nn.Module | None:
        """The network to use for values, where the library chooses it."""
        return None

    def unshare(self, horizon: int) -> None:
        """Give each step its own copy of a shared network."""
        if self.shared:
            self.nets.extend([copy.deepcopy(self.nets[0]) for _ in range(horizon - 1)])
            for name in _PER_NETWORK:
                setattr(self, name, getattr(self, name).repeat_interleave(horizon, 0))

    def adopt(self, source: "Learned", step: int) -> None:
        """Take over the network that serves `step` in `source`."""
        slot, source_slot = self.slot(step), source.slot(step)
        self.nets[slot].load_state_dict(source.nets[source_slot].state_dict())
        for name in _PER_NETWORK:
            getattr(self, name)[slot] = getattr(source, name)[source_slot]

    def prune(self) -> "Learned":
        """A smaller encoder with the same outputs, less those that the penalty closed.

        Closed outputs are dropped only from a shared network, since all steps have one width.
        """
        nets: list[Any] = list(self.nets)
        require(isinstance(nets[0], Gate), "prune needs an encoder that has a penalty.")
        if not self.shared and nets[0].outputs is not None:
            require(nets[0].inputs, "prune needs gate_inputs, or a shared network.")
            nets = [Gate(Gate(net.module, net.inputs).prune(), None, net.outputs) for net in nets]
        else:
            nets = [net.prune() for net in nets]
        arguments: dict[str, Any] = {**self._arguments(), "module": nets}
        pruned = Learned(**arguments).to(self._like)
        for name in _PER_NETWORK:
            getattr(pruned, name).copy_(getattr(self, name))
        return pruned


class Softmax(Learned):
    """A soft assignment of each observation to one of `codes` states, for block MDPs.

    `hidden` gives the sizes of any hidden layers. Other keywords are those of `Learned`.
    """

    def __init__(
        self,
        space: Space,
        horizon: int | None = None,
        shared: bool = False,
        *,
        codes: int = 10,
        hidden: Sequence[int] = (32,),
        seed: int = 0,
        learning_rate: float = 0.03,
        weight_decay: float = 10.0,
        **options: Any,
    ) -> None:
        network = _perceptron(space, hidden, whole("codes", codes, 2), True, seed)
        options.update(inputs="vector", learning_rate=learning_rate, weight_decay=weight_decay)
        super().__init__(network, space, horizon, shared, **options)


class MLP(Learned):
    """`width` features from a perceptron. Other keywords are those of `Learned`.

    For a block MDP, 12 features in [−1, 1] from one hidden layer of 64 are the default. Under one
    discounted head the layers are normalised, and the default is 64 features from two of 128.
    """

    def __init__(
        self,
        space: Space,
        horizon: int | None = None,
        shared: bool = True,
        *,
        width: int | None = None,
        hidden: Sequence[int] | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        layers = _HIDDEN if hidden is None else hidden
        network = _perceptron(space, layers, _WIDTH if width is None else width, False, seed)
        super().__init__(network, space, horizon, shared, inputs="vector", **options)
        self._sizes = [*(_VALUE_HIDDEN if hidden is None else hidden), width or _VALUE_WIDTH]
        self._seed = seed

    def _value_network(self, twins: bool) -> nn.Module:
        if twins and self._sizes == [*_VALUE_HIDDEN, _VALUE_WIDTH]:
            return TwinPerceptrons([*self._shape, *_TWIN_SIZES], self._seed)
        return NormalisedPerceptron([*self._shape, *self._sizes], self._seed)


class CNN(Learned):
    """`width` features in [−1, 1] of an image. Other keywords are those of `Learned`.

    The default is 12, or 64 under one discounted head. In a Dict or a Tuple, the image is the
    largest array, and the other entries join the last layer.
    """

    def __init__(
        self,
        space: Space,
        horizon: int | None = None,
        shared: bool = True,
        *,
        width: int | None = None,
        seed: int = 0,
        learning_rate: float = 0.005,
        **options: Any,
    ) -> None:
        layout, start, others = ObservationSpec.of(space), 0, 0
        shape = layout.shape
        if any(layout.paths) and layout.shapes:
            flatten, largest = Identity(layout), layout.sizes.index(max(layout.sizes))
            start = int((flatten._entries < sum(layout.sizes[:largest])).sum())
            shape, others = layout.shapes[largest], flatten.width - layout.sizes[largest]
        network = Convolutions(
            shape, whole("width", _WIDTH if width is None else width), seed, start, others
        )
        options.update(inputs="vector" if others else "image", learning_rate=learning_rate)
        super().__init__(network, space, horizon, shared, **options)
        self._for_values = shape, width or _VALUE_WIDTH, seed, start, others
        self._pixels = slice(start, start + math.prod(shape)) if others else None

    def standardise(self, observations: Tensor, slot: int) -> None:
        super().standardise(observations, slot)
        if self.flatten is not None:  # On its own scale, a still pixel's noise would look large.
            pixels = self.flatten(observations)[:, self._pixels].reshape(-1, 1)
            scales = robust_centre_and_spread(pixels)
            self.centre[slot, self._pixels], self.spread[slot, self._pixels] = scales

    def _value_network(self, twins: bool) -> nn.Module:
        return Convolutions(*self._for_values)


# These differ only in the network that they build, so each is stored as a Learned.
Softmax._kind = MLP._kind = CNN._kind = Learned._kind


def learned_parts(featurizer: nn.Module) -> list[Learned]:
    return [module for module in featurizer.modules() if isinstance(module, Learned)]


def _gated(
    module: nn.Module, shape: Sequence[int], inputs: Grouping, outputs: Grouping, flattened: bool
) -> Gate:
    count = _width_of(module, shape) if outputs is True else outputs
    require(inputs is not False or count is not False, "gate_inputs or gate_outputs must be on.")
    require(
        not (flattened and isinstance(inputs, Sized)) or len(inputs) == shape[0],  # type: ignore[arg-type]
        f"gate_inputs needs {shape[0]} group ids: one for each entry, and for a Discrete entry one "
        "for each of its values.",
    )
    return Gate(
        module, torch.arange(math.prod(shape)).view(*shape) if inputs is True else inputs, count
    )


def _perceptron(
    space: Space, hidden: Sequence[int], width: int, softmax: bool, seed: int
) -> Perceptron:
    require(isinstance(hidden, Sequence), f"hidden must be a list of layer sizes, not {hidden!r}.")
    layers = [whole("hidden", size) for size in hidden]
    return Perceptron([Identity(space).width, *layers, whole("width", width)], softmax, seed)


@torch.no_grad()
def _width_of(module: nn.Module, shape: Sequence[int]) -> int:
    example = next(module.parameters(), torch.zeros(0)).new_zeros(2, *shape)
    try:
        features = module.eval()(example)
    except RuntimeError as error:
        raise InputError(
            f"module cannot read a batch of shape {list(example.shape)}: {error}"
        ) from error
    require(features.ndim == 2, f"module must give [batch, features], not {list(features.shape)}.")
    return features.shape[1]
