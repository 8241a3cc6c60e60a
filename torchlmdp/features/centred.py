"""A small image as it looks from the things that move in it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.features.base import Encoder
from torchlmdp.features.observed import Identity

_MOST_ENTRIES = 4096  # Of an image whose entries are codes. A larger one is a picture.
_MOST_MARKERS = 2


class Centred(Encoder, kind="centred"):
    """The columns of `inputs`, and then the image among them as seen from each of `markers`.

    A marker is a channel and the value that marks one cell in it, such as the player's. One test
    then says "a bullet is just above the player", wherever the player is.
    """

    _cells: Tensor

    def __init__(self, inputs: Identity, markers: Sequence[Sequence[float]]) -> None:
        entry, self._shape = coded_image(inputs.space)  # type: ignore[misc]
        rows, columns, channels = _channels_last(torch.empty(1, *self._shape)).shape[1:]
        self._view = 2 * rows - 1, 2 * columns - 1, channels
        super().__init__(inputs.width + len(markers) * math.prod(self._view))
        self.inputs, self.markers, self.space = inputs, markers, inputs.space
        self._first = int((inputs._entries < entry).sum())
        cells = (torch.arange(rows)[:, None] * self._view[1] + torch.arange(columns)) * channels
        self.register_buffer("_cells", cells.flatten(), persistent=False)

    def _default_name(self, column: int) -> str:
        if column >= self.inputs.width:
            sizes = len(self.markers), *self._view
            place = np.unravel_index(column - self.inputs.width, sizes)
            marker, row, across, channel = map(int, place)
            offset = f"{row - self._view[0] // 2:+},{across - self._view[1] // 2:+}"
            return f"channel{channel}[{offset} from channel{self.markers[marker][0]}]"
        if self.inputs._names or not 0 <= column - self._first < math.prod(self._shape):
            return self.inputs.name(column)
        cell = ",".join(map(str, np.unravel_index(column - self._first, self._shape)))
        image = self.inputs.name(self._first).removesuffix("[0]").removesuffix("0")
        return f"{image}[{cell}]"

    def image(self, vectors: Tensor) -> Tensor:
        """The columns of `inputs`, [B, width] → [B, rows, columns, channels]."""
        image = vectors[:, self._first : self._first + math.prod(self._shape)]
        return _channels_last(image.unflatten(1, tuple(self._shape)))

    def expand(self, vectors: Tensor) -> Tensor:
        """The columns of `inputs` → all columns."""
        image, parts = self.image(vectors), [vectors]
        entries = (self._cells[:, None] + torch.arange(self._view[2]).to(self._cells)).flatten()
        for channel, value in self.markers:
            marked = (image[..., int(channel)] == value).flatten(1).to(image.dtype).argmax(1)
            places = entries + (self._cells[-1] - self._cells[marked])[:, None]
            view = image.new_zeros(image.shape[0], math.prod(self._view))
            parts.append(view.scatter(1, places, image.flatten(1)))
        return torch.cat(parts, 1)

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        vectors = self.inputs(observations, step)
        expanded = self.expand(vectors.reshape(-1, self.inputs.width))
        return expanded.reshape(*vectors.shape[:-1], self.width)


def centred(encoder: Encoder, observations: Tensor) -> Encoder:
    """`encoder`, or for a small image also copies centred on what moves in `observations`."""
    if not isinstance(encoder, Identity) or coded_image(encoder.space) is None:
        return encoder
    images = Centred(encoder, []).image(encoder(observations.to(encoder.device)))
    return Centred(encoder, _markers(images)).to(encoder.device)


def coded_image(space: ObservationSpec) -> tuple[int, Sequence[int]] | None:
    """The first entry and the shape of a small image of bits or whole numbers, if there is one."""
    first = 0
    for shape in space.shapes:
        span = slice(first, first + math.prod(shape))
        whole = not space.dtype.is_floating_point or len(space.shapes) > 1
        bits = bool((space.low[span] == 0).all() and (space.high[span] == 1).all())
        if len(shape) == 3 and math.prod(shape) <= _MOST_ENTRIES and (whole or bits):
            return first, shape
        first = span.stop
    return None


def _markers(images: Tensor) -> list[list[float]]:
    """The channels and values that mark exactly one cell in nearly all `images`, and move."""
    found = []
    for channel, cells in enumerate(images.flatten(1, 2).unbind(2)):
        values, counts = cells[0].unique(return_counts=True)
        for value in values[counts == 1].tolist():
            marks = cells == value
            if (marks.sum(1) == 1).float().mean() > 0.9 and marks.float().mean(0).max() < 0.9:
                found.append([channel, value])
    return found[:_MOST_MARKERS]


def _channels_last(images: Tensor) -> Tensor:
    """Channels come first if the other two sides are equal, and that one is not."""
    first, middle, last = images.shape[1:]
    return images.movedim(1, -1) if middle == last and first != last else images
