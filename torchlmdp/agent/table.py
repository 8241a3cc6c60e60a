"""A table of a bandit's errors, for categories that are too many or too tangled for its basis."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.base import Head
from torchlmdp.heads.values import FittedQ
from torchlmdp.memory import CHUNK_ENTRIES

_MOST_KEYS = 16  # Entries of whole numbers. More of them seldom recur together.
_SIGNIFICANT = 4.0  # Standard errors.


class Table(NamedTuple):
    """The `sums` and `counts` [S + 1, A] of errors, for each action and each state seen.

    A state is the fingerprint of the entries `keys`. `states` [S] are sorted, and the last row
    serves all others. A cell's mean is shrunk as if it also held `ridge` errors of 0. `squares`
    adds up the squared errors, and `noise` is the variance that the table leaves of them.
    """

    keys: np.ndarray
    states: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    squares: float = 0.0
    ridge: float = 1.0
    noise: float = 1.0

    @staticmethod
    def empty(keys: np.ndarray, actions: int, ridge: float = 1.0) -> "Table":
        zeros = np.zeros((1, actions))
        return Table(keys, np.zeros(0, np.int64), zeros, zeros, ridge=ridge)

    def read(self, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Observations [B, size] → corrections and their leverages, both [B, A]."""
        cells = _places(self.states, _states(seen, self.keys))
        leverages = 1 / (self.counts[cells] + self.ridge)
        return self.sums[cells] * leverages, leverages

    def adding(
        self, seen: np.ndarray, actions: np.ndarray, errors: np.ndarray
    ) -> tuple["Table", np.ndarray]:
        """With these rows too, and the correction that each gets from the others in its cell.

        Once it is full, no new state joins.
        """
        given = _states(seen, self.keys)
        new = np.unique(given[_places(self.states, given) == len(self.states)])
        new = new[: max(0, CHUNK_ENTRIES // self.sums.shape[1] - len(self.states))]
        gaps = np.searchsorted(self.states, new)
        states = np.insert(self.states, gaps, new)
        sums, counts = (np.insert(each, gaps, 0, 0) for each in (self.sums, self.counts))
        places = _places(states, given)
        held = places < len(states)
        np.add.at(sums, (places, actions), errors * held)
        np.add.at(counts, (places, actions), held)
        table = Table(self.keys, states, sums, counts, self.squares + errors**2 @ held, self.ridge)
        others = counts[places, actions] - held + self.ridge
        return table, (sums[places, actions] - errors * held) / others

    def fitted(self, variance: float) -> "Table":
        """After a step of MacKay's rule, as in `Posterior`, for rewards of that `variance`."""
        visited = np.flatnonzero(self.counts)
        sums, counts = self.sums.take(visited), self.counts.take(visited)
        means, freedom = sums / (counts + self.ridge), np.sum(counts / (counts + self.ridge))
        residual = max(self.squares - means @ (2 * sums - counts * means), 0)
        noise = (residual + variance) / (counts.sum() - freedom + 1)
        ridge = (freedom + 1) / (means @ means / noise + 1 / self.ridge)
        return self._replace(ridge=float(ridge), noise=float(noise))

    def head(self) -> FittedQ:
        table = torch.from_numpy(self.sums / (self.counts + self.ridge))
        return FittedQ(states=torch.from_numpy(self.states), table=table)


class TableBeside(Head, kind="table_beside"):
    """The sum of `linear` values, and of a `table` whose state is the last `keys` features."""

    def __init__(self, linear: FittedQ, table: FittedQ, keys: int) -> None:
        super().__init__()
        self.linear, self.table, self.keys = linear, table, keys

    def forward(self, rows: Tensor) -> Tensor:
        corrections = self.table(rows[..., -self.keys :].flatten(0, 1)[:, None])
        return self.linear(rows) + corrections.unflatten(0, rows.shape[:2]).flatten(1)


def table_keys(
    space: ObservationSpec, rows: tuple[np.ndarray, np.ndarray, np.ndarray], room: int
) -> list[int]:
    """The entries whose cells best predict the errors in `rows`, each from the others in its cell.

    Entries of whole numbers are tried alone and all together. A category needs a table only if it
    has more values than there is `room` for, and then no test, as that may take more rows.
    """
    seen, actions, errors = rows
    categories = np.flatnonzero(space.categorical.numpy())
    whole = np.flatnonzero((seen[:_MOST_KEYS] % 1 == 0).all(0))
    whole = whole if len(whole) > _MOST_KEYS else whole[(seen[:, whole] % 1 == 0).all(0)]
    entries = whole if len(whole) <= _MOST_KEYS else categories[:_MOST_KEYS]
    tried = [*entries[:, None], categories, entries]
    best, most = [], -np.inf
    for keys in {tuple(each): each for each in tried if len(each)}.values():
        states = _states(seen, keys)
        cells, counts = np.unique(states + actions, return_inverse=True, return_counts=True)[1:]
        predicted = (np.bincount(cells, errors)[cells] - errors) / counts[cells]
        gains = errors**2 - (errors - predicted) ** 2
        helps = gains.sum() > _SIGNIFICANT * np.linalg.norm(gains)
        if len(keys) == 1 and keys[0] in categories:
            helps = bool(space.high[keys[0]] - space.low[keys[0]] >= room)
        if helps and gains.sum() > most:
            best, most = keys.tolist(), gains.sum()
    return best


def _states(seen: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return fingerprints(torch.from_numpy(seen[:, keys])).numpy()


def _places(known: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Each state's place among the sorted `known` [S], or S if it is not there."""
    places = np.searchsorted(known, states)
    return np.where(np.searchsorted(known, states, "right") > places, places, len(known))
