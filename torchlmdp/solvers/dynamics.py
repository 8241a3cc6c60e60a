"""Selecting the features of one step that take part in what actions bring about.

Being predictable is not enough to matter: a slow sensor predicts itself. So the search starts from
the action, and from the columns that earlier actions moved. It finds the next features that those
predict, then the columns that predict those next features, and so on. A process that no action
touches never enters, and each turn costs time linear in the number of features.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.solvers.columns import unit_columns
from torchlmdp.solvers.selection import select

# In nats. A drifting column that enters by chance predicts itself, and so would never leave.
_CERTAIN = 5.0
_MOST_TARGETS = 256  # The best predicted ones. Noisy copies of them would only cost time.
_TURNS = 3
_MOST_STATES = 256


class Dynamics(NamedTuple):
    """The `columns` that predict the next step, and the next features that are `predictable`.

    The latter come best first. `moved` are those of them that actions bear on beyond doubt.
    """

    columns: Tensor
    predictable: Tensor
    moved: Tensor


def find_dynamics(
    features: Tensor,
    arrivals: Tensor,
    actions: Tensor | None,
    blocks: Tensor | None,
    seeds: Tensor | None = None,
    contrasts: Callable[[], Tensor] | None = None,
) -> Dynamics:
    """For n transitions from `features` [n, d], by `actions` [n], to `arrivals` [n, T].

    `blocks` is as in `select`. `seeds` are the columns that earlier actions moved. With None, every
    column counts as one, which searches all d × T pairs. Where features depend on the action,
    `contrasts()` gives them less their mean over the actions.
    """
    nothing = torch.zeros(0, dtype=torch.long, device=features.device)
    chosen = features[:, :0] if actions is None else torch.nn.functional.one_hot(actions).float()

    def predicted(columns: Tensor, strictness: float = 1.0) -> Tensor:
        found = select(features[:, columns], arrivals, blocks, strictness=strictness).predictable
        # Within a block the action is constant, so what it alone predicts needs a look of its own.
        return _interleaved(found, select(chosen, arrivals, strictness=strictness).predictable)

    if state_labels(features) is not None:
        # Such a column bears only on its own state's rows, so it needs no test to be harmless.
        columns = (features != features[:1]).any(0).nonzero().squeeze(1)
        return Dynamics(columns, predicted(columns), predicted(columns, _CERTAIN))
    if seeds is None:
        columns, found, _ = select(features, arrivals, blocks)
        return Dynamics(columns, _interleaved(found, predicted(nothing)), nothing)

    columns, moved = nothing, predicted(seeds, _CERTAIN)[:_MOST_TARGETS]
    if not len(moved) and not len(seeds):
        nudges = [contrasts()] if contrasts else _interactions(features, chosen)
        moved = _moved_by(nudges, features, arrivals)
    for _ in range(_TURNS if len(moved) else 0):
        columns = select(features, arrivals[:, moved], blocks, strictness=_CERTAIN).columns
        known, moved = moved, _interleaved(predicted(columns, _CERTAIN), moved)[:_MOST_TARGETS]
        if torch.isin(moved, known).all():
            break
    return Dynamics(columns, predicted(columns), moved)


def state_labels(features: Tensor) -> Tensor | None:
    """[n, d] → [n]: each row's state, if the rows are a few recurring ones that act as indicators.

    They do if they are affinely independent, so that a regression can give each a value of its
    own. Scaled, constant and duplicated columns leave that as it is.
    """
    most = min(_MOST_STATES, len(features) // 2)
    if len(features[:, :: 1 + features.shape[1] // 64].unique(dim=0)) > most:  # A quick screen.
        return None
    states, labels = features.unique(dim=0, return_inverse=True)
    if len(states) > most:
        return None
    spectrum = torch.linalg.svdvals(unit_columns(states))
    return labels if int((spectrum > 1e-3).sum()) == len(states) - 1 else None


def _interactions(features: Tensor, chosen: Tensor) -> Iterator[Tensor]:
    """The columns times each binary digit of the action, centred. Any two actions differ in one."""
    columns, actions = unit_columns(features), chosen.argmax(1)
    for digit in range(int(actions.max()).bit_length()):
        coins = (actions >> digit & 1).float()
        yield columns * (coins - coins.mean())[:, None]


def _moved_by(nudges: Iterable[Tensor], features: Tensor, arrivals: Tensor) -> Tensor:
    """The next features that an action moves only together with a column, as a switch does.

    This searches all pairs. `nudges` have mean 0 in every state, so they are uncorrelated with
    whatever actions leave alone. A column that persists would still give the test heavy tails, so
    its own share of its next value is taken out.
    """
    surprises = unit_columns(arrivals)
    if features.shape == arrivals.shape:
        columns = unit_columns(features)
        surprises -= columns * (columns * surprises).sum(0)
    moved = torch.zeros(0, dtype=torch.long, device=features.device)
    for nudge in nudges:
        moved = _interleaved(moved, select(nudge, surprises, strictness=_CERTAIN).predictable)
    return moved[:_MOST_TARGETS]


def _interleaved(first: Tensor, second: Tensor) -> Tensor:
    """The union of two rankings, in which each keeps its order."""
    second = second[~torch.isin(second, first)]
    ranks = torch.cat([torch.arange(len(each), device=first.device) for each in (first, second)])
    return torch.cat([first, second])[ranks.argsort(stable=True)]
