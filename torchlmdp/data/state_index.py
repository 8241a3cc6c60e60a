"""The one table of seen states, which turns transitions into rows between distinct states."""

import torch
from torch import Tensor

from torchlmdp.data.dataset import Transitions
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.regression import NextActions
from torchlmdp.matrices.rows import Rows, pairs_of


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

    One state may come with several action masks. So a row arrives at a state together with its
    mask, and `next_actions` lists those once there has been one.
    """

    def __init__(self, num_actions: int, terms: ActionTerms | None = None) -> None:
        super().__init__()
        self.num_actions, self.next_actions = num_actions, NextActions(terms=terms)
        self._arrivals = Numbering()
        self._legal = torch.ones(0, num_actions, dtype=torch.bool)
        self._states = torch.zeros(0, dtype=torch.long)

    def rows(self, transitions: Transitions, states: Tensor) -> Rows:
        """A row for each transition, given the number that `add` gave each of their frames.

        Only a termination leaves a row without a next state.
        """
        frames = transitions.frames
        # Where every action is legal the fingerprint is 0, as if there were no mask.
        arrivals, fresh = self._arrivals.add(
            states if frames.legal is None else states + fingerprints(~frames.legal)
        )
        self._legal = torch.cat([self._legal, frames.legal_at(fresh, self.num_actions)])
        self._states = torch.cat([self._states, states[fresh]])
        if frames.legal is not None or self.next_actions.legal is not None:
            self.next_actions = self.next_actions._replace(legal=self._legal, states=self._states)
        pairs = pairs_of(states[transitions.before], transitions.actions, self.num_actions)
        after = arrivals[transitions.after].masked_fill(transitions.terminated, -1)
        return Rows.single(pairs, after, transitions.rewards.double(), transitions.offsets)
