"""A bandit's features, as arrays that serve in NumPy and in a policy's torch alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.observed import SpaceEncoder

_REACH = 4.0  # No scaled input lies farther from its median, so that a few rows bend no fit.
_SAMPLE = 256  # Rows, whose distinct values tell a sentinel from the rest.
_FENCE = 16  # Median deviations, beyond which a value is a sentinel.


class Inputs(NamedTuple):
    """k inputs, of which each reads one of an observation's `entries`. The first is the constant 1.

    A number is held between `low` and `high`, and standardised. An `indicator` shows whether the
    entry is `high`, less its mean. A category that has no code is below `low`, and gives 0.
    """

    entries: Any
    indicator: Any
    low: Any
    high: Any
    centre: Any
    scale: Any

    @staticmethod
    def of(space: ObservationSpec, seen: np.ndarray, room: int, entries: Any) -> "Inputs":
        """Those of some `entries` of the observations `seen` [n, size].

        Of a category with more values than there is `room` for, only frequent ones get indicators.
        """
        entries = np.asarray(entries, int)
        categorical, dtype = space.categorical.numpy(), np.result_type(seen.dtype, np.float32)
        numbers = entries[~categorical[entries]]
        parts = [(0, False, 1, 1, 0, 1), (numbers, False, *_standard(seen.take(numbers, 1), dtype))]
        for entry in entries[categorical[entries]]:
            low = float(space.low[entry])
            codes, counts = np.unique(seen[seen[:, entry] >= low, entry], return_counts=True)
            common = (counts > len(seen) / room + 3) | bool(space.high[entry] - low < room)
            parts += [(entry, True, low, codes[common], counts[common] / len(seen), 2)]
        fields = zip(*(np.broadcast_arrays(*np.atleast_1d(*part)) for part in parts), strict=True)
        entries, indicator, *rest = map(np.concatenate, fields)
        return Inputs(entries, indicator, *(each.astype(dtype) for each in rest))

    def at(self, places: Any) -> "Inputs":
        return Inputs(*(field[places] for field in self))

    def keys(self) -> list[tuple[int, float]]:
        """What tells each input from the others, whatever its scale."""
        codes = self.indicator * self.high
        return [(-1, 0.0), *zip(self.entries[1:].tolist(), codes[1:].tolist(), strict=True)]

    def is_off(self, present: "Inputs") -> bool:
        """Whether an input has since moved by its deviation, or that has halved or doubled."""
        moves = abs(present.centre - self.centre) * self.scale
        return bool((np.maximum(moves, abs(np.log2(present.scale / self.scale))) > 1).any())

    def __call__(self, flat: Any, xp: Any = np) -> Any:
        """[B, size] → float32 [B, k], with the array library `xp`."""
        given = flat.take(self.entries, 1) if xp is np else flat[:, self.entries]
        values = xp.minimum(xp.maximum(given, self.low), self.high)
        if xp is torch or np.count_nonzero(self.indicator):
            shown = xp.where(given < self.low, self.centre, given == self.high)
            values = xp.where(self.indicator, shown, values)
        values -= self.centre
        values *= self.scale
        return values.astype(np.float32, copy=False) if xp is np else values.float()


class Basis(NamedTuple):
    """φ(x): the `inputs` z, products of the `pairs` [p, 2] of them, and cos(z·`rates` [k, f]).

    The cosines are Fourier features, whose phases are the rates of the constant.
    """

    inputs: Inputs
    pairs: Any
    rates: Any

    @property
    def width(self) -> int:
        return len(self.rates) + len(self.pairs) + self.rates.shape[1]

    @property
    def kinds(self) -> np.ndarray:
        """[width]: 0 for the constant, 1 for another input, and 2 for a curve."""
        return np.digitize(np.arange(self.width), [1, len(self.rates)])

    def __call__(self, flat: Any, xp: Any = np) -> Any:
        """[B, size] → float32 [B, width], with the array library `xp`."""
        inputs = self.inputs(flat, xp)
        parts = [inputs]
        if len(self.pairs):
            parts += [inputs[:, self.pairs[:, 0]] * inputs[:, self.pairs[:, 1]]]
        if self.rates.shape[1]:
            parts += [xp.cos(inputs @ self.rates)]
        return xp.concatenate(parts, 1) if len(parts) > 1 else inputs


class BasisEncoder(SpaceEncoder, kind="bandit_basis"):
    """The `Basis` of these `arrays` and then the entries `keys` as they are."""

    def __init__(self, space: ObservationSpec, arrays: Sequence[Any], keys: Tensor) -> None:
        super().__init__(space, Basis(*arrays).width + len(keys))
        self.arrays, self.keys = arrays, keys  # No buffers, since a cast would lose their digits.

    def _arguments(self) -> dict[str, Any]:
        return {"space": self.space, "arrays": self.arrays, "keys": self.keys}

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        flat, (inputs, *rest) = observations.reshape(-1, self.space.size), self.arrays
        self.space.require_inside(flat)
        inputs, rest = ([each.to(flat.device) for each in part] for part in (inputs, rest))
        features = Basis(Inputs(*inputs), *rest)(flat, torch)
        features = torch.cat([features, flat[:, self.keys.to(flat.device)].float()], 1)
        return features.reshape(*self._flat(observations).shape[:-1], self.width).to(
            self._like.dtype
        )


class EncodedRows(Featurizer, kind="encoded_rows"):
    """The `encoder`'s features of each row, where an observation has one for each action."""

    def __init__(self, encoder: Encoder, num_actions: int) -> None:
        super().__init__(num_actions, encoder.width)
        self.encoder = encoder

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self.encoder(observations, step)


def _standard(numbers: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """[n, c] → each column's limits, centre and scale, which no sentinel or rare value sets.

    A sentinel lies far from the median of the distinct values, among which it counts once.
    """
    ordered = np.sort(numbers[:: 1 + len(numbers) // _SAMPLE].T.astype(dtype, order="C"))
    ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = np.inf
    columns, count = np.arange(len(ordered)), np.isfinite(ordered).sum(1)
    median = np.sort(ordered)[columns, (count - 1) // 2]
    deviation = np.sort(abs(ordered - median[:, None]))[columns, count // 2]
    fence = np.where(deviation > 0, _FENCE * deviation, np.inf)
    held = numbers - median
    held.clip(-fence, fence, out=held)
    largest = np.maximum(held.max(0), -held.min(0))
    held /= np.where(largest > 0, largest, 1)
    mean = held.mean(0)
    variance = np.einsum("ij,ij->j", held, held) / len(held) - mean**2
    spread = np.where(largest > 0, largest * np.sqrt(np.maximum(variance, _REACH**-2)), 1)
    reach = np.minimum(fence, _REACH * spread)
    return median - reach, median + reach, median + mean * largest, 1 / spread
