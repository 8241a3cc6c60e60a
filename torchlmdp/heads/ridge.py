"""Action values by ridge regression."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchlmdp.errors import require
from torchlmdp.heads.base import Head
from torchlmdp.heads.elliptical import EllipticalBonus, as_input_dtype, checked_rows
from torchlmdp.matrices.scaling import Standardizer


class RidgeQ(Head, kind="ridge_q"):
    """⟨φ, w⟩, where w = Λ⁻¹Σφy. `bonus` holds Λ, and takes the same arguments and shapes.

    Value iteration changes the targets but not the rows. So `update` takes each row once, and
    `fit` may then be called any number of times.
    """

    weights: Tensor

    def __init__(
        self, dim: int, ridge: float = 1.0, *, blocks: int = 1, diagonal: bool = False
    ) -> None:
        super().__init__()
        self.bonus = EllipticalBonus(dim, ridge, blocks=blocks, diagonal=diagonal)
        shape = self.bonus.blocks, self.bonus.dim
        self.register_buffer("weights", torch.zeros(shape, dtype=torch.float64))

    def _arguments(self) -> dict[str, Any]:
        return self.bonus._arguments()

    def forward(self, features: Tensor) -> Tensor:
        """[..., dim] → [...]. With blocks: [B, dim] or [B, blocks, dim] → [B, blocks]."""
        weights = self.weights if self.bonus.blocks > 1 else self.weights[0]
        return as_input_dtype((self.bonus.by_block(features) * weights).sum(-1), features)

    def update(
        self, features: Tensor, actions: Tensor | None = None, counts: Tensor | None = None
    ) -> None:
        """Add the rows [n, dim] to Λ, as `EllipticalBonus.update` does."""
        self.bonus.update(features, actions, counts)

    @torch.no_grad()
    def fit(self, features: Tensor, targets: Tensor, actions: Tensor | None = None) -> None:
        """Regress `targets` [n] on `features` [n, dim], which must be all the rows in Λ."""
        rows = checked_rows(features, self.bonus.dim)
        require(
            targets.shape == rows.shape[:-1] and targets.isfinite().all(),
            f"targets must be finite, one for each row: the shape {list(rows.shape[:-1])}.",
        )
        rows, targets = rows.reshape(-1, self.bonus.dim), targets.double().flatten()
        groups = self.bonus.split(actions, len(rows))
        blocks = [groups.get(block, slice(0)) for block in range(self.bonus.blocks)]
        require(
            all(self.bonus.holds(rows[chosen], block) for block, chosen in enumerate(blocks)),
            "features are not the rows that update was given. Pass every row since the last reset, "
            "with its action, or use regress to fit other rows alone.",
        )
        moments = [targets[chosen] @ rows[chosen] for chosen in blocks]
        self.weights = self.bonus.solve(torch.stack(moments))

    def regress(self, features: Tensor, targets: Tensor, actions: Tensor | None = None) -> Tensor:
        """Weights [blocks, dim, T] for `targets` [n, T] on `features` [n, dim], in closed form.

        Gradients pass to both, so an encoder can be trained through the fit. It uses these rows
        alone, and neither reads nor changes the head's state.
        """
        bonus = self.bonus
        require(
            features.ndim == targets.ndim == 2 and features.shape == (len(targets), bonus.dim),
            f"features must be [n, {bonus.dim}] and targets [n, T], not {list(features.shape)} "
            f"and {list(targets.shape)}.",
        )
        bonus.split(actions, len(features))  # Checks them.
        rows = torch.cat([features, targets.to(features)], 1).double()
        if actions is None or bonus.blocks == 1:
            rows = rows[None]
        else:  # Each block's rows, padded with zeros.
            sizes = actions.bincount(minlength=bonus.blocks).tolist()
            rows = pad_sequence(rows[actions.argsort(stable=True)].split(sizes), batch_first=True)
        gram, moments = (rows[..., : bonus.dim].mT @ rows).split([bonus.dim, targets.shape[1]], -1)
        eye = torch.eye(bonus.dim, dtype=gram.dtype, device=gram.device)
        factor, failed = torch.linalg.cholesky_ex(
            (gram * eye if bonus.diagonal else gram) + bonus.ridge * eye
        )
        require(
            not failed.any(),
            "features are huge or NaN. If an encoder is being trained, lower its learning_rate, "
            "or bound its outputs, as a tanh does.",
        )
        return torch.cholesky_solve(moments, factor).to(features.dtype)


def least_squares(
    features: Tensor, targets: Tensor, blocks: Tensor | None = None, count: int = 1
) -> Tensor:
    """Weights [count, c + 1, T] for `targets` [n, T] on `features` [n, c], the intercept last.

    A ridge worth one sample of each column's variance settles collinear columns, whatever their
    scale. A block without rows predicts the mean of all rows.
    """
    standardizer, mean = Standardizer.by_spread(features.double()), targets.double().mean(0)
    head = RidgeQ(features.shape[1] + 1, blocks=count)
    scaled = head.regress(standardizer(features.double()), targets - mean, blocks)
    weights = standardizer.unscaled(scaled.mT).mT
    weights[:, -1] += mean
    return weights
