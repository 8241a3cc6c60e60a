"""The contracts of state encoders and featurizers, and the crossing that joins them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchlmdp.errors import InputError, require, whole
from torchlmdp.serialization import Rebuildable


class FeatureMap(Rebuildable, nn.Module):
    """What encoders and featurizers share: `width` named columns, a dtype and a device."""

    _like: Tensor

    def __init__(self, width: int, names: list[str] | None = None) -> None:
        super().__init__()
        self.width = whole("width", width)
        require(
            names is None or isinstance(names, list | tuple),
            f"names must be a list, not {names!r}.",
        )
        self._names = None if names is None else [str(name) for name in names]
        if self._names is not None and len(self._names) != self.width:
            raise InputError(f"names has {len(self._names)} entries for {width} features.")
        # Follows `.to()`, so that a map without parameters knows its dtype and device.
        self.register_buffer("_like", torch.zeros(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """That of its parts, which may have been moved before they were joined."""
        for parameter in self.parameters():
            return parameter.device
        moved = [buffer.device for buffer in self.buffers() if buffer.device.type != "cpu"]
        return moved[0] if moved else self._like.device

    def name(self, column: int) -> str:
        """What a reader should call this column."""
        return self._names[column] if self._names else self._default_name(column)

    def _default_name(self, column: int) -> str:
        return f"f{column}"

    def _checked(self, features: Tensor, width: int) -> Tensor:
        if features.shape[-1] != width:
            raise InputError(
                f"featurizer {type(self).__name__} gave {features.shape[-1]} features, but was "
                f"made with a width of {width}. check_featurizer tests a module of your own."
            )
        return features

    @property
    def calibrated(self) -> bool:
        """False until a map that takes its scale from data has seen some."""
        return all(part.calibrated for part in _nearest_maps(self))

    def calibrate(self, observations: Tensor) -> None:
        """Take any scale that is still unknown from a batch of observations."""
        for part in _nearest_maps(self):
            part.calibrate(observations)

    def rescale(self, observations: Tensor) -> bool:
        """Follow observations that have outgrown a scale, and say whether the features changed."""
        return any([part.rescale(observations) for part in _nearest_maps(self)])


class Encoder(FeatureMap):
    """Features of the state alone, ψ(x). Subclasses define `forward`."""

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        """[..., *shape] → [..., width]."""
        raise NotImplementedError

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        """[..., len(columns)]. Override this where it can skip the other columns."""
        return self._checked(self(observations, step), self.width)[..., columns]


class Featurizer(FeatureMap):
    """Features of a state and an action, φ(x, a). Subclasses define `forward`.

    φ has `blocks` blocks of `width` columns. With one block per action, action a's features are
    zero outside block a, and the methods below leave those zeros out.
    """

    blocks = 1

    def __init__(self, num_actions: int, width: int, names: list[str] | None = None) -> None:
        super().__init__(width, names)
        self.num_actions = whole("num_actions", num_actions)

    @property
    def dim(self) -> int:
        """The number of features, d."""
        return self.blocks * self.width

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        """[..., *shape] → [..., A, dim]."""
        raise NotImplementedError

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        """All or chosen columns: [..., A, c], or [..., 1, c] where the actions share a row."""
        features = self._checked(self(observations, step), self.dim)
        return features if columns is None else features[..., columns]

    def taken(self, observations: Tensor, actions: Tensor, step: int) -> Tensor:
        """[B, width]: the row of each observation's action."""
        return row_of(self.rows(observations, step), actions)

    def averaged(self, observations: Tensor, step: int) -> Tensor:
        """[B, width]: the mean row over actions, φ̄(x)."""
        return self.rows(observations, step).mean(-2)


class Crossed(Featurizer, kind="crossed"):
    """A state encoder crossed with the action: block a of φ(x, a) is ψ(x)."""

    def __init__(self, encoder: Encoder, num_actions: int) -> None:
        super().__init__(num_actions, encoder.width)
        self.encoder = encoder
        self.blocks = self.num_actions

    def _default_name(self, column: int) -> str:
        return self.encoder.name(column)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        rows = self.rows(observations, step)
        eye = torch.eye(self.blocks, dtype=rows.dtype, device=rows.device)
        return (eye[:, :, None] * rows[..., None, :]).flatten(-2)

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            return self.encoder._checked(self.encoder(observations, step), self.width)[..., None, :]
        return self.encoder.columns(observations, step, columns)[..., None, :]


def require_features(features: object) -> None:
    require(
        isinstance(features, Encoder | Featurizer),
        f"featurizer is a {type(features).__name__}. Subclass torchlmdp.features.Encoder for "
        "features of the state, or Featurizer for features of the state and the action.",
    )


def as_featurizer(features: Encoder | Featurizer, num_actions: int) -> Featurizer:
    """A featurizer as it is, or an encoder crossed with the action."""
    require_features(features)
    if isinstance(features, Encoder):
        return Crossed(features, num_actions)
    require(
        features.num_actions == num_actions,
        f"featurizer gives features for {features.num_actions} actions, but the environment has "
        f"{num_actions}. per_action needs observations of shape [actions, features].",
    )
    return features


def finite(features: Tensor, step: int | None = None) -> Tensor:
    """A featurizer's output, which is refused if it holds a NaN or an infinity."""
    # The sum is the quicker test, but finite features can overflow it.
    if not features.sum().isfinite() and not features.isfinite().all():
        where = "" if step is None else f" at step {step}"
        raise InputError(f"The featurizer gave a NaN or infinite feature{where}.")
    return features


def row_of(rows: Tensor, actions: Tensor) -> Tensor:
    """Pick each action's row: [B, A or 1, c] and [B] → [B, c]."""
    if rows.shape[1] == 1:
        return rows[:, 0]
    return rows[torch.arange(len(rows), device=rows.device), actions]


def _nearest_maps(module: nn.Module) -> Iterator[FeatureMap]:
    for child in module.children():
        if isinstance(child, FeatureMap):
            yield child
        else:
            yield from _nearest_maps(child)
