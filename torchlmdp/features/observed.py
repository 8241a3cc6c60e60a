"""Features read straight from the observation."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.columns import UNKNOWN
from torchlmdp.envs.observations import ObservationSpec, Space
from torchlmdp.errors import InputError, require
from torchlmdp.features.base import Crossed, Encoder, FeatureMap, Featurizer, row_of
from torchlmdp.matrices.columns import quantiles

_MOST_STATES = 10_000_000
_FAR = 1024  # An entry that is this many times its range from 0 would lose ten bits as a float.


def may_lose_digits(space: ObservationSpec) -> bool:
    """Whether an entry may need an origin, to keep its variation as a float32."""
    large = (torch.maximum(space.low.abs(), space.high.abs()) > _FAR) & ~space.categorical
    return space.dtype in (torch.float64, torch.int32, torch.int64) and bool(large.any())


def origins(values: Tensor, present: Tensor | None = None) -> Tensor:
    """[n, c] → [c]: the `present` origins, or 0, but for columns that vary far from theirs.

    A column of one value shows nothing, since it may as well be a sentinel as a timestamp.
    """
    low, high, middle = quantiles(values.double().cpu(), 0.25)
    present = torch.zeros(len(low)) if present is None else present.cpu()
    far = (high > low) & ((middle - present).abs() > _FAR * (high - low).clamp(min=1))
    return torch.where(far, middle, present).float()


class _ReadsEntries(FeatureMap):
    """Casts an observation's entries to floats, less an `origin` where those would lose digits.

    Only an entry of a wide dtype whose variation is tiny beside its size, as a timestamp's is, has
    an origin other than 0. `calibrate` sets it, and `rescale` moves it if later data is far off.
    """

    space: ObservationSpec

    @property
    def origin(self) -> Tensor | None:
        """[size], exact in float32 so that no cast of the module changes it."""
        return self._buffers.get("_origin")

    @cached_property
    def _may_lose_digits(self) -> bool:
        return may_lose_digits(self.space)

    @property
    def calibrated(self) -> bool:
        return self.origin is not None or not self._may_lose_digits

    def calibrate(self, observations: Tensor) -> None:
        if not self.calibrated:
            self.rescale(observations)

    def rescale(self, observations: Tensor) -> bool:
        """Move any origin that `observations` lie far from, and say whether features changed."""
        if not self._may_lose_digits:
            return False
        before = self.origin
        origin = origins(self._by_entry(observations), before)
        origin = origin.masked_fill(self.space.categorical[: len(origin)], 0).to(self._like.device)
        self.register_buffer("_origin", origin)
        return bool((origin != (0 if before is None else before)).any())

    def _by_entry(self, observations: Tensor) -> Tensor:
        return observations.reshape(-1, self.space.size)

    def _floats(self, values: Tensor, entries: Tensor | slice = slice(None)) -> Tensor:
        """[..., c] → floats. `entries` says which entries the c columns are."""
        if (origin := self.origin) is not None:
            values = values.double() - origin[entries].double()
        # Bytes convert several times faster than booleans.
        if values.dtype == torch.bool and not torch.compiler.is_compiling():
            values = values.view(torch.uint8)
        return values.to(self._like.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._buffers.pop("_origin", None)
        if (origin := state.get(f"{prefix}_origin")) is not None:
            self.register_buffer("_origin", torch.empty_like(origin, device=self._like.device))
        super()._load_from_state_dict(state, prefix, *rest)


class PerAction(_ReadsEntries, Featurizer, kind="per_action"):
    """For an observation that is already the [A, d] array of features."""

    def __init__(self, space: Space, names: list[str] | None = None) -> None:
        spec = ObservationSpec.of(space)
        require(
            len(spec.shape) == 2,
            f"per_action needs observations of shape [actions, features], not {list(spec.shape)}. "
            "Use featurizer=identity for a plain observation.",
        )
        super().__init__(spec.shape[0], spec.shape[1], names)
        self.space = spec

    def _default_name(self, column: int) -> str:
        return f"x{column}"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self._floats(observations)

    def _by_entry(self, observations: Tensor) -> Tensor:
        return observations.reshape(-1, self.width)  # A feature has one origin for all actions.

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            return self(observations)
        return self._floats(observations[..., columns], columns)

    def taken(self, observations: Tensor, actions: Tensor, step: int) -> Tensor:
        return self(row_of(observations, actions))


class SpaceEncoder(Encoder):
    """An encoder built for one observation space."""

    def __init__(self, space: ObservationSpec, width: int, names: list[str] | None = None) -> None:
        super().__init__(width, names)
        self.space = space

    def _flat(self, observations: Tensor) -> Tensor:
        """[..., *shape] → [..., size]."""
        return observations.flatten(-len(self.space.shape))

    def _having(self, entry: int, value: int) -> str:
        return f"{self._entry_names[entry]}={self.space.label(entry, value)}"

    @cached_property
    def _entry_names(self) -> list[str]:
        return self.space.names


class Identity(_ReadsEntries, SpaceEncoder, kind="identity"):
    """The flattened observation. As in Gymnasium, a Discrete entry becomes its indicators."""

    _entries: Tensor
    _values: Tensor
    _indicator: Tensor

    def __init__(self, space: Space, names: list[str] | None = None) -> None:
        spec = ObservationSpec.of(space)
        counts = torch.where(spec.categorical, spec.high - spec.low + 1, 1).long()
        _require_few(int(counts.sum()), "identity")
        super().__init__(spec, int(counts.sum()), names)
        entries = torch.repeat_interleave(counts)
        first = torch.where(spec.categorical, spec.low, 0).long() - (counts.cumsum(0) - counts)
        self._plain = not spec.categorical.any()
        self.register_buffer("_entries", entries, persistent=False)
        self.register_buffer("_values", first[entries] + torch.arange(self.width), persistent=False)
        self.register_buffer("_indicator", spec.categorical[entries], persistent=False)

    def _default_name(self, column: int) -> str:
        entry, value = int(self._entries[column]), int(self._values[column])
        return self._having(entry, value) if self._indicator[column] else self._entry_names[entry]

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        if self._plain:
            return self._floats(self._flat(observations))
        return self.columns(observations, step, torch.arange(self.width, device=self.device))

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        flat = self._flat(observations)
        if self._plain:
            return self._floats(flat[..., columns], columns)
        self.space.require_inside(flat)
        entries = flat[..., self._entries[columns]]
        indicators = (entries == self._values[columns]).to(self._like.dtype)
        numbers = self._floats(entries, self._entries[columns])
        return torch.where(self._indicator[columns], indicators, numbers)


class OneHot(SpaceEncoder, kind="one_hot"):
    """The indicator of the state, for observations that take finitely many values.

    Integer entries are counted jointly. A Box in [0, 1] is taken to be an indicator already, such
    as a grid with one cell lit; a last column then stands for the observation with none lit.
    """

    _low: Tensor
    _counts: Tensor
    _strides: Tensor

    def __init__(self, space: Space, names: list[str] | None = None) -> None:
        spec = ObservationSpec.of(space)
        unit = spec.in_unit_range and not spec.categorical.any()
        lit = unit and (spec.dtype.is_floating_point or spec.size > math.log2(_MOST_STATES))
        require(
            lit or (not spec.dtype.is_floating_point and (spec.high - spec.low).isfinite().all()),
            "one_hot needs observations that take finitely many values, and these are "
            "continuous. Use featurizer=fourier or featurizer=identity.",
        )
        counts = [spec.size + 1] if lit else [int(n) for n in (spec.high - spec.low + 1).tolist()]
        _require_few(math.prod(counts), "one_hot")
        super().__init__(spec, math.prod(counts), names)
        self._lit = lit
        strides = [math.prod(counts[entry + 1 :]) for entry in range(len(counts))]
        self.register_buffer("_low", spec.low.long(), persistent=False)
        self.register_buffer("_counts", torch.tensor(counts), persistent=False)
        self.register_buffer("_strides", torch.tensor(strides), persistent=False)

    def _default_name(self, column: int) -> str:
        if self._lit:
            return [*self._entry_names, "none"][column]
        values = (column // self._strides % self._counts + self._low).tolist()
        return " & ".join(self._having(entry, value) for entry, value in enumerate(values))

    def index(self, observations: Tensor, step: int = 0) -> Tensor:
        """[..., *shape] → [...]: the column that is 1."""
        flat = self._flat(observations)
        if not self._lit:
            self.space.require_inside(flat, categories_only=False)
            codes = flat.long() - self._low
            index = (codes * self._strides).sum(-1)
            return torch.where((codes < 0).any(-1), UNKNOWN, index) if self.space.labels else index
        peak, place = flat.max(-1)
        if not torch.compiler.is_compiling() and not (flat.sum(-1) == (peak == 1)).all():
            raise InputError(
                "one_hot needs an observation with at most one entry set to 1 and the rest 0. "
                "Use featurizer=identity for this one."
            )
        return torch.where(peak == 1, place, self.space.size)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self.columns(observations, step, torch.arange(self.width, device=self.device))

    def columns(self, observations: Tensor, step: int, columns: Tensor) -> Tensor:
        return (self.index(observations)[..., None] == columns).to(self._like.dtype)


def indicators_of(featurizer: Featurizer) -> OneHot | None:
    """An encoder of the same features, if they are the indicators of a state and an action."""
    encoder: Any = featurizer.encoder if computes_as(featurizer, Crossed) else None
    if computes_as(encoder, Identity) and encoder.space.categorical.tolist() == [True]:
        return OneHot(encoder.space).to(featurizer.device)
    return encoder if computes_as(encoder, OneHot) else None


def rows_reading(featurizer: Featurizer) -> PerAction | None:
    """A reader of the rows, if `featurizer` flattens an array with as many rows as actions."""
    encoder: Any = featurizer.encoder if computes_as(featurizer, Crossed) else None
    if not computes_as(encoder, Identity) or list(encoder.space.shape)[:-1] != [
        featurizer.num_actions
    ]:
        return None
    return PerAction(encoder.space).to(featurizer.device)


def computes_as(module: object, known: type) -> bool:
    """Whether `module` is of the class `known`, or of a subclass that gives the same features."""
    return isinstance(module, known) and all(
        getattr(type(module), name, None) is getattr(known, name, None)
        for name in ("forward", "columns", "rows")
    )


def _require_few(width: int, featurizer: str) -> None:
    require(
        width <= _MOST_STATES,
        f"{featurizer} would need about 10^{math.log10(width):.0f} features for this observation "
        f"space, and the limit is {_MOST_STATES:,}. Choose another featurizer.",
    )
