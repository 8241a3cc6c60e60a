"""Noticing a time limit that an environment keeps to itself."""

from collections.abc import Sequence

import torch

from torchlmdp.data.dataset import Transitions
from torchlmdp.data.matching import keys
from torchlmdp.selection.sequential import SHORT_HORIZON

_FEWEST_EPISODES = 5


def limit_warnings(pieces: Sequence[Transitions]) -> list[str]:
    """A warning if a short clock ends episodes, after moves that at other steps end none."""
    length = max((int(piece.steps.max()) + 1 for piece in pieces), default=0)
    if not 1 < length <= SHORT_HORIZON:
        return []
    moves = torch.cat([keys(x.frames.data)[x.before] + x.actions for x in pieces])
    last = torch.cat([piece.steps for piece in pieces]) == length - 1
    ended = torch.cat([piece.ended for piece in pieces])  # Not those that the budget cut.
    unexplained = int(torch.isin(moves[last & ended], moves[~ended]).sum())
    if unexplained < max(_FEWEST_EPISODES, int(last.sum()) / 2):
        return []
    return [
        f"Episodes seem to end after {length} steps by a time limit that the environment does not "
        f"declare, so the policy cannot plan for it. Set env.horizon={length}."
    ]
