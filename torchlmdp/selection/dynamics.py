"""Selecting the features of one step that take part in what actions bring about.

Being predictable is not enough to matter: a slow sensor predicts itself. So the search starts from
the action, and from the columns that earlier actions moved. It finds the next features that those
predict, then the columns that predict those next features, and so on. A process that no action
touches never enters, and each turn costs time linear in the number of features.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.matrices.columns import unit_columns
from torchlmdp.selection.stepwise import Standardised, choose_columns, predictability, ranked

# In nats. A drifting column that enters by chance predicts itself, and so would never leave.
CERTAIN = 5.0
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
    nudges: Iterable[Tensor] | None = None,
) -> Dynamics:
    """For n transitions from `features` [n, d], by `actions` [n], to `arrivals` [n, T].

    `blocks` is as in `select`. `seeds` are the columns that earlier actions moved. With None, every
    column counts as one, which searches all d × T pairs. If nothing else starts the search,
    `nudges` do: functions [n, ·] of the state and the action that have mean 0 in every state.
    """
    x, y = Standardised(features, blocks), Standardised(arrivals, blocks)
    # Within a block the action is constant, so what it alone predicts needs a look of its own.
    chosen = features[:, :0] if actions is None else torch.nn.functional.one_hot(actions)
    margins = predictability(Standardised(chosen), y if blocks is None else Standardised(arrivals))

    def explained_by(columns: Tensor) -> Dynamics:
        """Adds their evidence to `margins`."""
        torch.maximum(margins, predictability(x[columns], y), out=margins)
        return Dynamics(columns, ranked(margins, 1.0), ranked(margins, CERTAIN)[:_MOST_TARGETS])

    if state_labels(features) is not None:
        # Such a column bears only on its own state's rows, so it needs no test to be harmless.
        return explained_by((features != features[:1]).any(0).nonzero().squeeze(1))
    if seeds is None:
        return explained_by(choose_columns(x, y)[0])

    found = explained_by(seeds)._replace(columns=seeds[:0])
    if not len(found.moved) and not len(seeds) and nudges is not None:
        torch.maximum(margins, _nudged(nudges, features, arrivals), out=margins)
        found = explained_by(seeds)
    # Actions are known to bear on the seeds, so one of those that enters by chance does no harm.
    doubts = (CERTAIN - 1) * ~torch.isin(x.indices, seeds)
    for _ in range(_TURNS if len(found.moved) else 0):
        known = found.moved
        found = explained_by(choose_columns(x, y[known], doubts=doubts)[0])
        if torch.isin(found.moved, known).all():
            break
    return found


def state_labels(features: Tensor) -> Tensor | None:
    """[n, d] → [n]: each row's state, if the rows are a few recurring ones that act as indicators.

    They do if they are affinely independent, so that a regression can give each a value of its
    own, and if the columns are about as few as they are. Far more, as conjunctions are, need a
    selection. Scaled, constant and duplicated columns leave both as they are.
    """
    most = min(_MOST_STATES, len(features) // 2)
    if len(_fingerprints(features[: 2 * most + 1, :: 1 + features.shape[1] // 64]).unique()) > most:
        return None  # A few rows and columns are enough to tell, as a rule.
    hashes, labels = _fingerprints(features).unique(return_inverse=True)
    if len(hashes) > most:
        return None
    states = features.new_empty(len(hashes), features.shape[1]).index_copy_(0, labels, features)
    units = unit_columns(states)
    if len(_fingerprints(units.T).abs().round(decimals=4).unique()) > 2 * len(states):
        return None
    return labels if int((torch.linalg.svdvals(units) > 1e-3).sum()) == len(states) - 1 else None


def _fingerprints(rows: Tensor) -> Tensor:
    """[n, d] → [n]: numbers that are equal for equal rows, and all but surely for no others."""
    weights = torch.arange(1.0, rows.shape[1] + 1, device=rows.device).double().square().sin()
    return torch.cat([(part * weights).sum(1) for part in rows.split(1 + 2**20 // len(weights))])


def _nudged(nudges: Iterable[Tensor], features: Tensor, arrivals: Tensor) -> Tensor:
    """[T]: the evidence that an action moves each only together with a column, as a switch does.

    This searches all pairs. `nudges` are uncorrelated with whatever actions leave alone. A column
    that persists would still give the test heavy tails, so its own share of its next value
    is taken out.
    """
    surprises = unit_columns(arrivals)
    if features.shape == arrivals.shape:
        columns = unit_columns(features)
        surprises -= columns * (columns * surprises).sum(0)
    y, margins = Standardised(surprises), torch.zeros_like(surprises[0])
    for x in map(Standardised, nudges):
        margins = margins.maximum(predictability(x[choose_columns(x, y, CERTAIN)[0]], y))
    return margins
