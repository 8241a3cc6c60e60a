"""The elliptical bonus √(φᵀΛ⁻¹φ), over all data or within each episode."""

import math
from typing import Any

import torch
from torch import Tensor

from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.heads.base import Head
from torchlmdp.memory import require_memory

_ROUNDING = 1e-5  # Relative. It allows for float32 features that were computed again.


class EllipticalBonus(Head, kind="elliptical_bonus"):
    """√(φᵀΛ⁻¹φ), where Λ = ridge·I + Σφφᵀ over the rows given to `update`.

    With `blocks`, there is one Λ of size `dim` for each action. With `diagonal`, only Λ's diagonal
    is kept, which is exact for one-hot features. `gram` is Σφφᵀ and `whitener` is a W with
    WᵀW = Λ⁻¹: the bonus is ‖Wφ‖, which no rounding can make negative. Both are float64.
    """

    gram: Tensor
    whitener: Tensor
    _log_determinants: Tensor
    _unfactored: Tensor

    def __init__(
        self, dim: int, ridge: float = 1.0, *, blocks: int = 1, diagonal: bool = False
    ) -> None:
        super().__init__()
        self.dim, self.blocks = whole("dim", dim), whole("blocks", blocks)
        self.ridge, self.diagonal = number("ridge", ridge, above=True), bool(diagonal)
        shape = (self.blocks, self.dim) if diagonal else (self.blocks, self.dim, self.dim)
        require_memory(
            32 * math.prod(shape), f"dim={self.dim:,}", "Use fewer features, or diagonal=True."
        )
        self.register_buffer("gram", torch.empty(shape, dtype=torch.float64))
        self.register_buffer("whitener", torch.empty(shape, dtype=torch.float64))
        self.register_buffer("_log_determinants", torch.zeros(self.blocks, dtype=torch.float64))
        self.register_buffer("_unfactored", torch.zeros(self.blocks, dtype=torch.long))
        self.reset()

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("dim", "ridge", "blocks", "diagonal")}

    def reset(self) -> None:
        """Forget every row."""
        self.whitener = torch.zeros_like(self.gram.zero_())
        diagonal = self.whitener if self.diagonal else self.whitener.diagonal(dim1=1, dim2=2)
        diagonal.fill_(self.ridge**-0.5)
        self._log_determinants.zero_()
        self._unfactored.zero_()

    def forward(self, features: Tensor) -> Tensor:
        """[..., dim] → [...]. With blocks: [..., blocks or 1, dim] → [..., blocks]."""
        rows = checked_rows(features, self.dim)
        whitened = rows * self.whitener.squeeze(0) if self.diagonal else whiten(rows, self.whitener)
        return as_input_dtype(torch.linalg.vector_norm(whitened, dim=-1), features)

    def update(self, features: Tensor, actions: Tensor | None = None) -> None:
        """Add the rows [n, dim] to Λ. With blocks, `actions` [n] says which Λ each joins."""
        self._update(features, actions)

    @torch.no_grad()
    def _update(self, features: Tensor, actions: Tensor | None) -> list[Tensor | None]:
        """For each block, an R [n, dim] such that Λ⁻¹ fell by RᵀR; None if it was factored anew."""
        rows = _finite(checked_rows(features, self.dim)).reshape(-1, self.dim)
        parts = [rows[chosen] for chosen in self.split(actions, rows.shape[0])]
        whiteners, falls = zip(*map(self._added, range(self.blocks), parts), strict=True)
        # A new tensor, so that a bonus computed before this call can still be differentiated.
        self.whitener = torch.stack(whiteners) if self.blocks > 1 else whiteners[0][None]
        return list(falls)

    def _added(self, block: int, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        gram, count = self.gram[block], rows.shape[0]
        if not count:
            return self.whitener[block], rows
        if self.diagonal:
            gram.add_(rows.square().sum(0))
            self._log_determinants[block] = (gram / self.ridge).log1p().sum()
            return (gram + self.ridge).rsqrt(), None
        gram.addmm_(rows.mT, rows)
        unfactored = int(self._unfactored[block]) + count
        # Low-rank steps cost d² a row. Factoring afresh now and then stops their errors adding up.
        if 4 * count <= self.dim and unfactored <= 4 * self.dim:
            self._unfactored[block] = unfactored
            whitener, fall, rise = _absorbed(self.whitener[block], rows)
            self._log_determinants[block].add_(rise)
            return whitener, fall
        self._unfactored[block] = 0
        factor, eye = _factor(gram, self.ridge), torch.eye(self.dim).to(gram)
        self._log_determinants[block] = (factor.diagonal().square() / self.ridge).log().sum()
        return torch.linalg.solve_triangular(factor, eye, upper=False), None

    def split(self, actions: Tensor | None, rows: int) -> list[Tensor | slice]:
        """For each block, an index of the rows that belong to it."""
        if self.blocks == 1:
            return [slice(None)]
        if actions is None or actions.numel() != rows:
            raise InputError(f"actions must give the block of each of the {rows} rows.")
        require(
            ((actions >= 0) & (actions < self.blocks)).all(),
            f"actions must lie between 0 and {self.blocks - 1}.",
        )
        return [actions.flatten() == block for block in range(self.blocks)]

    def holds(self, rows: Tensor, block: int) -> bool:
        """Whether `rows` [n, dim] are those of a block's Λ, by its diagonal and one vᵀΛv."""
        gram, squares = self.gram[block], rows.square().sum(0)
        diagonal = gram if self.diagonal else gram.diagonal()
        if not torch.allclose(squares, diagonal, _ROUNDING, _ROUNDING * self.ridge):
            return False
        if self.diagonal:
            return True
        probe = torch.arange(self.dim).to(gram).square().cos() * (diagonal + self.ridge).rsqrt()
        gap = (rows @ probe).square().sum() - probe @ gram @ probe
        return bool(gap.abs() <= _ROUNDING * self.dim)

    def solve(self, vectors: Tensor) -> Tensor:
        """Λ⁻¹v for each block's vectors, [blocks, dim] or [blocks, dim, T], in float64."""
        whitener, vectors = self.whitener, vectors.double()
        if self.diagonal:
            return (vectors.movedim((0, 1), (-2, -1)) * whitener.square()).movedim((-2, -1), (0, 1))
        if vectors.ndim == 3:
            return whitener.mT @ (whitener @ vectors)
        # For one vector, a product for each block is much quicker than a batched one.
        return torch.stack(
            [block.mT @ (block @ each) for block, each in zip(whitener, vectors, strict=True)]
        )

    def log_determinant(self) -> Tensor:
        """log det(Λ / ridge), summed over blocks: 0 at first, and growing with what is learned."""
        return self._log_determinants.sum()


class EpisodicBonus(Head, kind="episodic_bonus"):
    """√(φᵀΛ⁻¹φ) with one Λ for each of `num_envs` environments, to be reset as episodes end."""

    whitener: Tensor

    def __init__(self, num_envs: int, dim: int, ridge: float = 0.1) -> None:
        super().__init__()
        self.num_envs, self.dim = whole("num_envs", num_envs), whole("dim", dim)
        self.ridge = number("ridge", ridge, above=True)
        require_memory(24 * self.num_envs * self.dim**2, f"dim={self.dim:,}", "Use fewer features.")
        shape = self.num_envs, self.dim, self.dim
        self.register_buffer("whitener", torch.zeros(shape, dtype=torch.float64))
        self.reset()

    def _arguments(self) -> dict[str, Any]:
        return {"num_envs": self.num_envs, "dim": self.dim, "ridge": self.ridge}

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget the rows of the environments where `mask` [num_envs] is true, or of all."""
        fresh = torch.eye(self.dim).to(self.whitener) * self.ridge**-0.5
        self.whitener = torch.where(self._mask(mask)[:, None, None], fresh, self.whitener)

    def forward(self, features: Tensor) -> Tensor:
        """[..., num_envs, dim] → [..., num_envs]."""
        whitened = whiten(self._rows(features), self.whitener)
        return as_input_dtype(torch.linalg.vector_norm(whitened, dim=-1), features)

    @torch.no_grad()
    def update(self, features: Tensor, mask: Tensor | None = None) -> None:
        """Add each environment's row of [num_envs, dim], where `mask` [num_envs] is true."""
        rows = self._rows(features).reshape(self.num_envs, 1, self.dim)
        if mask is not None:
            rows = torch.where(self._mask(mask)[:, None, None], rows, 0)
        self.whitener = _absorbed_one(self.whitener, _finite(rows))[0]

    def visit(self, rows: Tensor) -> Tensor:
        """`forward` and `update` in one pass and in place, for loops that need no gradient."""
        return _absorbed_one(self.whitener, rows[:, None], out=self.whitener)[2].view(-1).sqrt()

    def _rows(self, features: Tensor) -> Tensor:
        if features.shape[-2:] != (self.num_envs, self.dim):
            raise InputError(
                f"features must end in the shape [{self.num_envs}, {self.dim}], one row for each "
                f"environment, not {list(features.shape)}."
            )
        return features.double()

    def _mask(self, mask: Tensor | None) -> Tensor:
        flags = torch.ones(self.num_envs) if mask is None else torch.as_tensor(mask)
        require(flags.numel() == self.num_envs, f"mask must have {self.num_envs} entries.")
        return flags.flatten().to(self.whitener.device, torch.bool)


def whiten(rows: Tensor, whitener: Tensor) -> Tensor:
    """Wφ, for `whitener` [blocks, k, w]: [..., w] → [..., k], or [..., blocks or 1, w] likewise."""
    if len(whitener) == 1:
        return rows @ whitener[0].mT
    if rows.ndim > 1 and rows.shape[-2] == 1:  # One product serves every block.
        return (rows[..., 0, :] @ whitener.flatten(0, 1).mT).unflatten(-1, whitener.shape[:2])
    return torch.einsum("...bj,bij->...bi", rows, whitener)


def checked_rows(features: Tensor, dim: int) -> Tensor:
    """`features` in float64, once their last dimension is known to be `dim`."""
    if features.shape[-1:] != (dim,):
        raise InputError(f"features must have the shape [..., {dim}], not {list(features.shape)}.")
    return features.double()


def as_input_dtype(values: Tensor, features: Tensor) -> Tensor:
    return values.to(features.dtype if features.is_floating_point() else torch.float32)


def _factor(gram: Tensor, ridge: float) -> Tensor:
    matrix = gram.clone()
    diagonal = matrix.diagonal(dim1=-2, dim2=-1).add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not failed.any():
        return factor
    # The ridge was lost in the rounding of a huge, singular Gram matrix: raise it above that.
    diagonal.mul_(1 + 1e-14 * gram.shape[-1])
    return torch.linalg.cholesky(matrix)


def _absorbed(whitener: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add `rows` [..., n, d] to Λ, by the square-root form of the Woodbury identity.

    Returns the new whitener [..., d, d], an R such that Λ⁻¹ fell by RᵀR, and the rise in log det Λ.
    """
    if rows.shape[-2] == 1:
        whitener, fall, inner = _absorbed_one(whitener, rows)
        return whitener, fall, inner.log1p().sum()
    whitened = rows @ whitener.mT
    factor = _factor(whitened @ whitened.mT, 1.0)
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    rise = 2 * diagonal.log().sum()
    fall = torch.linalg.solve_triangular(factor, whitened @ whitener, upper=False)
    diagonal.add_(1)
    left = torch.linalg.solve_triangular(factor, whitened, upper=False)
    return (-left.mT @ fall).add_(whitener), fall, rise


def _absorbed_one(
    whitener: Tensor, row: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`_absorbed` for one `row` [..., 1, d]. The last result is its φᵀΛ⁻¹φ beforehand."""
    whitened = row @ whitener.mT
    inner = whitened.square().sum(-1, keepdim=True)
    root = (1 + inner).sqrt()
    fall = whitened @ whitener / root
    return torch.addcmul(whitener, whitened.mT, fall / (1 + root), value=-1, out=out), fall, inner


def _finite(rows: Tensor) -> Tensor:
    require(math.isfinite(rows.square().sum()), "features must be finite, and some are not.")
    return rows
