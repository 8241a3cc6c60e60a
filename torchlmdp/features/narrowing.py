"""Smaller copies of a network, without some columns of its first layer or rows of its last.

Linear layers and `nn.Sequential` stacks are understood. Any other module can take part by defining
`keep_inputs(kept)`, which returns a module that reads only those flat entries, [..., len(kept)], as
if the others were zero; or `keep_outputs(kept)`, which returns one that gives only those columns.
Either may return None to decline. The results may share layers with the original.
"""

from typing import Any

from torch import Tensor, nn

from torchlmdp.serialization import Rebuildable

_ENTRYWISE = (
    nn.Identity, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid,
    nn.Softplus,
)  # fmt: skip


class _Linear(Rebuildable, nn.Linear, kind="linear"):
    """Stored with its weights, since the user has no layer of this shape to load them into."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(1, 1, bias is not None, device="meta")
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight.detach().clone())
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().clone())

    def _arguments(self) -> dict[str, Any]:
        bias = None if self.bias is None else self.bias.detach()
        return {"weight": self.weight.detach(), "bias": bias}


class _Layers(Rebuildable, nn.Sequential, kind="layers"):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__(*layers)

    def _arguments(self) -> dict[str, Any]:
        return {"layers": list(self)}


def first_linear(module: nn.Module) -> nn.Linear | None:
    """The layer that reads the module's input, if it is a known linear one."""
    layers = _layers(module)
    return _as_linear(layers[0]) if layers else None


def last_linear(module: nn.Module) -> nn.Linear | None:
    """The linear layer whose rows give the module's outputs, one for one, if there is one."""
    mixing = [layer for layer in _layers(module) if type(layer) not in _ENTRYWISE]
    return _as_linear(mixing[-1]) if mixing else None


def keep_inputs(module: Any, kept: Tensor, size: int) -> nn.Module | None:
    """`module` reading only the entries `kept` of its `size` inputs; None if it cannot."""
    if hasattr(module, "keep_inputs"):
        # Gates that broadcast, one for each channel say, do not index the flat entries.
        whole = not hasattr(module, "space") or module.space.size == size
        return module.keep_inputs(kept) if whole else None
    layers = _layers(module)
    layers = layers[1:] if layers and type(layers[0]) is nn.Flatten else layers
    first = _as_linear(layers[0]) if layers else None
    if first is None or first.in_features != size:
        return None
    return _Layers([_Linear(first.weight[:, kept], first.bias), *layers[1:]])


def keep_outputs(module: Any, kept: Tensor) -> nn.Module | None:
    """`module` giving only the columns `kept`; None if it cannot."""
    if hasattr(module, "keep_outputs"):
        return module.keep_outputs(kept)
    last, layers = last_linear(module), _layers(module)
    if last is None:
        return None
    place = max(index for index, layer in enumerate(layers) if layer is last)
    layers[place] = _Linear(last.weight[kept], None if last.bias is None else last.bias[kept])
    return _Layers(layers)


def _layers(module: Any) -> list[nn.Module]:
    # Exact types only, here and below: a subclass may have a `forward` of its own.
    if type(module) in (nn.Sequential, _Layers):
        return [layer for child in module for layer in _layers(child)]
    return [module]


def _as_linear(layer: Any) -> nn.Linear | None:
    return layer if type(layer) in (nn.Linear, _Linear) else None
