"""The one table of seen states, which turns transitions into rows between distinct states."""

import torch
from torch import Tensor

from torchlmdp.data.dataset import Transitions
from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.features.selected import fingerprints


class Numbering:
    """Numbers distinct 64-bit `keys` from 0, in the order in which they first appear."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def keys(self) -> Tensor:
        return torch.tensor(list(self._numbers), dtype=torch.long)

    def add(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's number, and for each new number a place among `keys` that has it."""
        known, table = len(self), self._numbers
        numbers = [table.setdefault(key, len(table)) for key in keys.tolist()]
        fresh = {number: place for place, number in enumerate(numbers) if number >= known}
        return torch.tensor(numbers).long(), torch.tensor(list(fresh.values())).long()


class StateIndex(Numbering):
    """A `Numbering` of states, on the CPU.

    One state may come with several action masks. So where there are masks, a row arrives at a state
    together with its mask, and `next_actions` lists those.
    """

    def __init__(self, num_actions: int) -> None:
        super().__init__()
        self.num_actions, self.next_actions = num_actions, NextActions()
        self._arrivals = Numbering()

    def rows(self, transitions: Transitions, states: Tensor) -> Rows:
        """A row for each transition, given the number that `add` gave each of their frames.

        Only a termination leaves a row without a next state.
        """
        legal, arrivals = transitions.frames.legal, states
        if legal is not None:
            arrivals, fresh = self._arrivals.add(fingerprints(legal) + states)
            known_legal, known_states, _ = self.next_actions
            if known_legal is None or known_states is None:
                known_legal, known_states = legal[:0], states[:0]
            self.next_actions = NextActions(
                torch.cat([known_legal, legal[fresh]]), torch.cat([known_states, states[fresh]])
            )
        pairs = states[transitions.before] * self.num_actions + transitions.actions
        after = arrivals[transitions.after].masked_fill(transitions.terminated, -1)
        return Rows.single(pairs, after, transitions.rewards.double())
