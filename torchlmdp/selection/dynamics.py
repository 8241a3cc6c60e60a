"""Selecting the features of one step that are relevant to the controllable part of the next.

Being predictable is not enough to matter: a slow sensor predicts itself. So the search starts from
the action, and from the columns that earlier actions moved. It finds the next features that those
predict, then the columns that predict those next features, and so on. A process that no action
touches never enters, and each pass costs time linear in the number of features.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.matrices.columns import unit_columns
from torchlmdp.memory import chunked
from torchlmdp.selection.significance import CERTAIN
from torchlmdp.selection.standardised import EXPLAINED, narrowed, standardised
from torchlmdp.selection.stepwise import choose_columns, predictability, ranked

_MOST_TARGETS = 256  # The best predicted ones. Noisy copies of them would only cost time.
_PASSES = 3
_MOST_STATES = 256


class Dynamics(NamedTuple):
    """The `columns` that predict the next step, and the next features that are `predictable`.

    The latter come best first. `moved` are those that actions affect with `CERTAIN` evidence.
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
    contrasts: Iterable[Tensor] | None = None,
) -> Dynamics:
    """For n transitions from `features` [n, d], by `actions` [n], to `arrivals` [n, T].

    `blocks` is as in `select`. `seeds` are the columns that earlier actions moved. With None, every
    column counts as one, which searches all d × T pairs. If neither the action nor a seed
    predicts anything, the search starts from the `contrasts`: functions [n, ·] of the state and the
    action whose mean over the actions is 0 in every state.
    """
    x, y = standardised(features, blocks), standardised(arrivals, blocks)
    nothing = torch.zeros(0, dtype=torch.long, device=features.device)
    margins = torch.zeros(arrivals.shape[1], device=features.device)
    if actions is not None:  # Within a block the action is constant, so all rows test its effect.
        indicators = standardised(torch.nn.functional.one_hot(actions))
        margins += predictability(indicators, y if blocks is None else standardised(arrivals))

    def explained_by(chosen: Any) -> Dynamics:
        """Raise `margins` by what the columns predict, and rank the next features by them."""
        columns = torch.as_tensor(chosen).to(nothing)
        margins.clamp_(min=predictability(narrowed(x, columns), y).to(margins))
        return Dynamics(columns, ranked(margins, 1.0), ranked(margins, CERTAIN)[:_MOST_TARGETS])

    if state_labels(features) is not None:
        # A needless indicator changes only the fit at its state, so all are kept untested.
        return explained_by((features != features[:1]).any(0).nonzero().squeeze(1))
    if not (x and y):
        return explained_by(nothing)
    if seeds is None:
        return explained_by(choose_columns(x, y)[0])

    found = explained_by(seeds)._replace(columns=nothing)
    if not len(found.moved) and not len(seeds) and contrasts is not None:
        margins.clamp_(min=_interaction_margins(contrasts, features, arrivals))
        found = explained_by(seeds)
    # Actions are known to bear on the seeds, so one of those that enters by chance does no harm.
    strictness = torch.full_like(x[0].tails, CERTAIN).index_fill(0, seeds, 1)
    for _ in range(_PASSES if len(found.moved) else 0):
        known = found.moved
        found = explained_by(choose_columns(x, narrowed(y, known), strictness)[0])
        if torch.isin(found.moved, known).all():
            break
    return found


def state_labels(features: Tensor) -> Tensor | None:
    """[n, d] → [n]: each row's state, if the rows are a few recurring ones that act as indicators.

    They do if they are affinely independent, so that a regression can fit any value at each,
    and if there are at most twice as many distinct columns as states. With more, as with
    conjunctions, a selection pays. Scaled, constant and duplicated columns do not count.
    """
    most = min(_MOST_STATES, len(features) // 2)
    if len(_projections(features[: 2 * most + 1, :: 1 + features.shape[1] // 64]).unique()) > most:
        return None  # A few rows and columns are enough to tell, as a rule.
    hashes, labels = _projections(features).unique(return_inverse=True)
    if len(hashes) > most:
        return None
    states = features.new_empty(len(hashes), features.shape[1]).index_copy_(0, labels, features)
    units = unit_columns(states)
    if len(_projections(units.T).abs().round(decimals=4).unique()) > 2 * len(states):
        return None
    rank = int((torch.linalg.svdvals(units) ** 2 > EXPLAINED).sum())
    return labels if rank == len(states) - 1 else None


def _projections(rows: Tensor) -> Tensor:
    """[n, d] → [n]: a fixed projection, which almost surely differs between distinct rows."""
    weights = torch.arange(1.0, rows.shape[1] + 1, device=rows.device).double().square().sin()
    return torch.cat([(part * weights).sum(1) for part in chunked(rows)])


def _interaction_margins(contrasts: Iterable[Tensor], features: Tensor, arrivals: Tensor) -> Tensor:
    """[T]: the margin by which an action's interaction with a column predicts each next feature.

    This searches all pairs. `contrasts` are uncorrelated with any feature that actions do not
    affect. A persistent feature would still give the test heavy tails, so each next feature is
    first regressed on its present value.
    """
    innovations = unit_columns(arrivals)
    if features.shape == arrivals.shape:
        columns = unit_columns(features)
        innovations -= columns * (columns * innovations).sum(0)
    y, margins = standardised(innovations), torch.zeros_like(innovations[0])
    for x in map(standardised, contrasts):
        columns = torch.tensor(choose_columns(x, y, CERTAIN)[0]).to(margins.device, torch.long)
        margins = margins.maximum(predictability(narrowed(x, columns), y))
    return margins
