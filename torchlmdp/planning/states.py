"""Stored transitions between distinct observations, whose inputs are held as a sparse matrix."""

from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import Rows
from torchlmdp.features.base import Encoder, finite
from torchlmdp.features.centred import Centred
from torchlmdp.features.selected import fingerprints
from torchlmdp.planning.regressors import NextActions

_CHUNK = 256  # Observations. A view of each may be many times its size.


class Seen(NamedTuple):
    """m states, as their `inputs` [m, d] and the `hashes` [m] of the first `known_by` of those.

    The n `rows` look past time limits. `follows` [n] is each one's next in its episode, or −1.
    """

    inputs: sparse.csr_array
    hashes: Tensor
    known_by: int
    actions: int
    rows: Rows
    options: NextActions
    follows: Tensor


class SeenStates:
    """Numbers the distinct outputs of `view` as they first appear, and keeps each once."""

    def __init__(self, dataset: Dataset, view: Encoder, actions: int) -> None:
        self._dataset, self._view, self._actions = dataset, view, actions
        self._encoder = view.inputs if isinstance(view, Centred) else view
        self._numbers: dict[int, int] = {}
        self._inputs: list[sparse.csr_array] = []
        self._frames: list[Tensor] = []  # For each piece, the state of each of its frames.

    def read(self) -> Seen:
        pieces, actions = self._dataset.pieces, self._actions
        for piece in pieces[len(self._frames) :]:
            parts = (part for seen in piece.frames.chunks() for part in seen.split(_CHUNK))
            self._frames.append(torch.cat([self._numbered(part) for part in parts]))
        self._inputs = [sparse.vstack(self._inputs, "csr")]
        states, first, columns = torch.cat(self._frames), 0, []
        for piece in pieces:
            own = piece.before + first, piece.after + first, piece.actions, piece.terminated
            columns.append((*own, piece.rewards.double()))
            first += len(piece.frames.data)
        before, after, taken, terminated, rewards = map(torch.cat, zip(*columns, strict=True))
        follows = torch.full_like(states, -1).index_put((before,), torch.arange(len(before)))[after]
        masks = [piece.frames.legal for piece in pieces if piece.frames.legal is not None]
        # One state may come with several masks, so a row then arrives at a frame.
        options = NextActions(torch.cat(masks), states) if masks else NextActions()
        after = torch.where(terminated, -1, after if masks else states[after])
        rows = Rows.single(states[before] * actions + taken, after, rewards)
        hashes = torch.tensor(list(self._numbers))
        return Seen(self._inputs[0], hashes, self._encoder.width, actions, rows, options, follows)

    @torch.no_grad()
    def _numbered(self, observations: Tensor) -> Tensor:
        vectors = finite(self._encoder(observations.to(self._encoder.device), 0).float())
        known, numbers = len(self._numbers), self._numbers
        hashes = fingerprints(vectors).tolist()
        states = [numbers.setdefault(own, len(numbers)) for own in hashes]
        fresh = {state: row for row, state in enumerate(states) if state >= known}
        if fresh:
            inputs = vectors[list(fresh.values())]
            inputs = self._view.expand(inputs) if isinstance(self._view, Centred) else inputs
            self._inputs.append(as_sparse(inputs.cpu()))
        return torch.tensor(states)


def as_sparse(values: Tensor) -> sparse.csr_array:
    """[n, d], on the CPU. It is several times as quick as SciPy's own conversion."""
    flat = values.contiguous().numpy().ravel()
    places, (rows, width) = (flat != 0).nonzero()[0], values.shape
    edges = places.searchsorted(torch.arange(rows + 1).numpy() * width).astype("int32")
    return sparse.csr_array((flat[places], (places % width).astype("int32"), edges), (rows, width))
