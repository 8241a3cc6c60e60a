"""The score that encoders are trained on: how well ψ(x), crossed with the action, predicts."""

import math

import torch
from torch import Tensor

from torchlmdp.errors import require
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.matrices.columns import in_blocks, unit_columns, with_intercept


def predicted(
    head: RidgeQ, codes: Tensor, actions: Tensor, targets: Tensor, fitted: int | None = None
) -> Tensor:
    """[n, T]: `targets` as a ridge fit for each action to the first `fitted` rows predicts them."""
    rows = with_intercept(codes)
    weights = head.regress(rows[:fitted], targets[:fitted], actions[:fitted])
    return in_blocks(rows, actions, len(weights)) @ weights.flatten(0, 1)


def explained(head: RidgeQ, codes: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
    """A score with the gradient of the targets' mean square that `predicted` explains.

    The ridge weights maximise that score, so by the envelope theorem no gradient has to pass
    through their solution. That halves the cost of an update.
    """
    rows = with_intercept(codes)
    weights = head.regress(rows.detach(), targets.detach(), actions)
    fitted = (rows[:, :, None] * weights.index_select(0, actions)).sum(1)
    return ((2 * targets - fitted) * fitted).sum() / len(rows)


def directions(head: RidgeQ, codes: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
    """[T, ≤ c]: the combinations of `targets` that the codes explain most of."""
    rows = with_intercept(codes)
    head.bonus.reset()
    head.update(rows, actions)
    moments = in_blocks(rows, actions, head.bonus.blocks).T @ targets
    whitened_moments = head.bonus.whitener @ moments.view(*head.weights.shape, -1).double()
    right = torch.linalg.svd(whitened_moments.flatten(0, 1), full_matrices=False).Vh
    return right[: codes.shape[1]].T.to(targets)


def significant(gains: Tensor) -> Tensor:
    """[T]: whether each column of held-out gains has a mean clearly above zero."""
    return gains.mean(0) > gains.std(0, correction=0) / math.sqrt(max(1, len(gains)))


def standardised(values: Tensor, rows: Tensor | None = None) -> Tensor:
    """[n, c] with mean 0 and variance 1. Rows outside the mask `rows`, and constants, become 0."""
    result, chosen = torch.zeros_like(values), slice(None) if rows is None else rows
    if len(values[chosen]):
        result[chosen] = unit_columns(values[chosen]).to(values) * math.sqrt(len(values))
    return result


def whitened(values: Tensor, rows: Tensor) -> Tensor:
    """Uncorrelated combinations of bounded features, so that copies of one gain nothing."""
    weights = rows[:, None].to(values)
    centred = (values - (values * weights).sum(0) / weights.sum().clamp(min=1)) * weights
    covariance = centred.T.double() @ centred.double() / len(values)
    eye = torch.eye(len(covariance), dtype=torch.float64, device=values.device)
    factor, failed = torch.linalg.cholesky_ex(covariance + 1e-3 * eye)
    require(
        not failed,
        "featurizer gave huge or NaN features while it was trained. Lower its learning_rate, or "
        "bound its outputs, as a tanh does.",
    )
    return torch.linalg.solve_triangular(factor.to(values), centred.T, upper=False).T
