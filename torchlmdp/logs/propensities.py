"""Refusing propensities that cannot be the probabilities of the logged actions.

Each test takes a quantity that is never negative, and whose mean is at most 1 under true
propensities. It bets on a larger mean, row by row. The wealth is then a supermartingale, so by
Ville's inequality a valid log rarely makes it large. That holds however skewed the logging policy
is, and also if it changed as it went.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.matching import row_fingerprints
from torchlmdp.errors import InputError
from torchlmdp.logs.actions import ActionSet, gridded_entries
from torchlmdp.logs.readers.arrays import as_column

_FALSE_REFUSALS = 1e-6  # The most that each test's probability of refusing a valid log can be.
_TOLERATED_MEAN = 1.25  # Propensities are often rounded, clipped or estimated.
_STAKES = [2.0**-power for power in range(1, 16)]
_REMEDY = (
    "Each must be the probability of the action that was taken in its row, not of one fixed "
    "action and not a score. Mend them, or leave them out (propensity=False in from_frame)."
)


def checked_propensities(given: Any, actions: Tensor, known: ActionSet | None) -> Tensor:
    """[n]: probabilities that are possible, or of real-valued `actions` any positive densities."""
    propensities = as_column("propensities", given, len(actions)).double()
    entries = actions.reshape(len(actions), -1)
    is_real = known is not None and known.terms is not None and entries.is_floating_point()
    are_densities = is_real and not gridded_entries(entries).all()
    most = math.inf if are_densities else 1 + 1e-6
    for row in ((propensities <= 0) | (propensities > most)).nonzero()[:1, 0].tolist():
        raise InputError(
            f"propensities[{row}] is {propensities[row]:g}. Each is the probability of the action "
            "that was taken: above 0, and at most 1. Only a real-valued action has a density."
        )
    if not are_densities:
        _require_possible(propensities, row_fingerprints(entries).unique(return_inverse=True)[1])
    return propensities


def _require_possible(propensities: Tensor, groups: Tensor) -> None:
    """`propensities` [n] are in (0, 1], and `groups` [n] number the actions from 0."""
    # For an action a, the mean of 1{A = a} / p is the share of rows in which a was possible.
    weights = propensities.reciprocal()
    if (group := _exceeding(weights, groups)) is not None:
        rows = groups == group
        raise InputError(
            f"The propensities are too small for how often their actions were taken: weighted by "
            f"1 / propensity, the {int(rows.sum()):,} rows of one action stand for "
            f"{float(weights[rows].sum()):,.0f}, in a log of {len(groups):,}. {_REMEDY}"
        )
    # Where an action has a probability p above ½, the others share 1 − p, and each is below ½.
    balance = torch.where(propensities > 0.5, weights, (propensities == 0.5).double())
    if _exceeding(balance, torch.zeros_like(groups)) is not None:
        raise InputError(
            "The propensities are too large: those above 0.5 leave some probability to other "
            f"actions, but too few rows have one below 0.5. {_REMEDY}"
        )


def _exceeding(amounts: Tensor, groups: Tensor) -> int | None:
    """A group whose `amounts`, with 0 in every other row, have a mean surely above 1."""
    others = (len(groups) - groups.bincount()).double()
    excess, rows = amounts / _TOLERATED_MEAN - 1, torch.arange(len(groups))
    # A group is tested because its first row came up, however unlikely, so that is no evidence.
    excess[rows[: len(others)].scatter_reduce(0, groups, rows, "amin", include_self=False)] = 0
    log_wealth = torch.stack(
        [(others * math.log1p(-s)).index_add(0, groups, (s * excess).log1p()) for s in _STAKES]
    )
    beyond = log_wealth.max() > math.log(log_wealth.numel() / _FALSE_REFUSALS)
    return int(log_wealth.amax(0).argmax()) if beyond else None
