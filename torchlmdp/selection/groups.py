"""Tests of whether a label, such as the step, bears on what follows a state and an action."""

import torch
from torch import Tensor

from torchlmdp.matrices.columns import TINY
from torchlmdp.selection.significance import CERTAIN


def means_differ(outcomes: Tensor, labels: Tensor, groups: Tensor | int = 0) -> bool:
    """Whether the mean outcome depends on the label, within `groups`. The tensors are [n].

    It is an analysis of variance, in which each group has a variance of its own.
    """
    if not len(outcomes):
        return False
    groups = _numbered(groups + 0 * labels)
    cells, sizes = _numbered(groups * (labels.max() + 1) + labels), groups.bincount()[groups]
    errors = outcomes - outcomes.new_zeros(len(groups)).index_put_((groups,), outcomes)[groups]
    errors = errors - groups.bincount(errors)[groups] / sizes  # Exactly 0 for a constant.
    variances = groups.bincount(errors.square())[groups] / (sizes - 1).clamp(min=1)
    explained = (cells.bincount(errors) / cells.bincount())[cells].square() / (variances + TINY)
    freedom = len(cells[variances > 0].unique()) - len(groups[variances > 0].unique())
    return float(explained.sum()) > freedom + CERTAIN * (2 * freedom) ** 0.5 + 0.5


def pooling_predicts(pairs: Tensor, after: Tensor, steps: Tensor) -> bool:
    """Whether states recur across steps, and all steps predict a left-out row as well as its own.

    They must also beat its step alone, since steps with few rows for each state predict too badly
    to be a bar. The tensors are [n]. The score is Brier's, for the next state.
    """

    def score(groups: Tensor) -> float:
        groups = _numbered(groups)
        outcomes = _numbered(groups * (after.max() + 1) + after)
        others = (groups.bincount()[groups] - 1).clamp(min=1)
        same = outcomes.bincount()[outcomes] - 1
        squares = groups.bincount((same + 1).double())[groups] - 2 * same - 1
        return float((2 * same / others - squares / others**2).sum())

    cells = pairs * (steps.max() + 1) + steps
    recur = len(cells.unique()) > len(pairs.unique())
    return recur and score(pairs) >= max(score(cells), score(steps))


def _numbered(keys: Tensor) -> Tensor:
    return torch.unique(keys, return_inverse=True)[1]
