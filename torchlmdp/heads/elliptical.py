"""The elliptical bonus √(φᵀΛ⁻¹φ), over all data or within each episode."""

import math

import torch
from torch import Tensor

from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.heads.base import Head
from torchlmdp.memory import chunked, require_memory

_ROUNDING = 1e-5  # Relative. It allows for float32 features that were computed again.
_FEW = 4  # Up to `dim` over this, new rows are quicker to absorb than Λ is to factor.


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

    def reset(self) -> None:
        """Forget every row."""
        self.whitener = torch.zeros_like(self.gram.zero_())
        diagonal = self.whitener if self.diagonal else self.whitener.diagonal(dim1=1, dim2=2)
        diagonal.fill_(self.ridge**-0.5)
        self._log_determinants.zero_()
        self._unfactored.zero_()

    def forward(self, features: Tensor) -> Tensor:
        """[..., dim] → [...]. With blocks, → [..., blocks]; see `by_block` for the shapes."""
        rows = self.by_block(features)
        whitened = rows * self.whitener.squeeze(0) if self.diagonal else whiten(rows, self.whitener)
        return as_input_dtype(torch.linalg.vector_norm(whitened, dim=-1), features)

    def by_block(self, features: Tensor) -> Tensor:
        """Checked float64 rows, with an axis for the blocks if there are several.

        A state [dim] or a batch [B, dim] serves every block. With more dimensions, the shape is
        [..., blocks or 1, dim].
        """
        rows = checked_rows(features, self.dim)
        if self.blocks == 1:
            return rows
        if rows.ndim > 2 and rows.shape[-2] not in (1, self.blocks):
            raise InputError(
                f"features must have the shape [batch, {self.dim}], or [..., {self.blocks} or 1, "
                f"{self.dim}] with a row for each block, not {list(features.shape)}."
            )
        return rows if rows.ndim > 2 else rows[..., None, :]

    @torch.no_grad()
    def update(
        self, features: Tensor, actions: Tensor | None = None, counts: Tensor | None = None
    ) -> None:
        """Add the rows [n, dim] to Λ, each `counts` [n] times if that is given.

        With blocks, `actions` [n] says which Λ each joins.
        """
        rows = checked_rows(features, self.dim, features.dtype).reshape(-1, self.dim)
        _require_finite(rows)
        # A new tensor, so that a bonus computed before this call can still be differentiated.
        whitener, stale = self.whitener.clone(), []
        for block, chosen in self.split(actions, len(rows)).items():
            gram = self.gram[block]
            for index in chunked(chosen, self.dim):
                added = rows.index_select(0, index).double()
                added = added if counts is None else added * counts[index, None].sqrt()
                gram.add_(added.square().sum(0)) if self.diagonal else gram.addmm_(added.mT, added)
            # Low-rank steps cost d² a row. Factoring now and then stops their errors adding up.
            few = len(added) == len(chosen) and len(rows) <= self.dim // _FEW and not self.diagonal
            if few and int(self._unfactored[block].add_(len(added))) <= _FEW * self.dim:
                whitener[block], rise = _absorbed(whitener[block], added)
                self._log_determinants[block].add_(rise)
            else:
                stale.append(block)
        if stale:
            whitener[stale], self._log_determinants[stale] = self._factored(self.gram[stale])
            self._unfactored[stale] = 0
        self.whitener = whitener

    def assign(self, gram: Tensor) -> None:
        """Take `gram` for Σφφᵀ, from a caller that keeps or discounts the sums itself."""
        require(gram.shape == self.gram.shape, f"gram must be {list(self.gram.shape)}.")
        self.gram = gram.to(self.gram)
        self.whitener, self._log_determinants = self._factored(self.gram)
        self._unfactored.zero_()

    def _factored(self, grams: Tensor) -> tuple[Tensor, Tensor]:
        """The whiteners of some blocks' Gram matrices, and each one's log det(Λ / ridge)."""
        if self.diagonal:
            return (grams + self.ridge).rsqrt(), (grams / self.ridge).log1p().sum(1)
        factors, eye = _factor(grams, self.ridge), torch.eye(self.dim).to(grams)
        sizes = (factors.diagonal(dim1=1, dim2=2).square() / self.ridge).log().sum(1)
        return torch.linalg.solve_triangular(factors, eye, upper=False), sizes

    def split(self, actions: Tensor | None, rows: int) -> dict[int, Tensor]:
        """The indices of the rows of each block that has any."""
        if self.blocks == 1:
            return {0: torch.arange(rows, device=self.gram.device)} if rows else {}
        if actions is None or actions.numel() != rows:
            raise InputError(f"actions must give the block of each of the {rows} rows.")
        actions = actions.flatten().long()
        require(
            ((actions >= 0) & (actions < self.blocks)).all(),
            f"actions must lie between 0 and {self.blocks - 1}.",
        )
        groups = actions.argsort(stable=True).split(actions.bincount().tolist())
        return {block: group for block, group in enumerate(groups) if len(group)}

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
        return (vectors[:, None] @ whitener.mT @ whitener)[:, 0]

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
        _require_finite(rows)
        self.whitener = _absorbed_one(self.whitener, rows)[0]

    def visit(self, rows: Tensor) -> Tensor:
        """`forward` and `update` in one pass and in place, for loops that need no gradient."""
        return _absorbed_one(self.whitener, rows[:, None], out=self.whitener)[1].view(-1).sqrt()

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


def checked_rows(features: Tensor, dim: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """`features` as `dtype`, once their last dimension is known to be `dim`."""
    if features.shape[-1:] != (dim,):
        raise InputError(f"features must have the shape [..., {dim}], not {list(features.shape)}.")
    return features.to(dtype)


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


def _absorbed(whitener: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Add `rows` [n, d] to Λ, by the square-root form of the Woodbury identity.

    Returns the new whitener [d, d], and the rise in log det Λ.
    """
    if len(rows) == 1:
        whitener, inner = _absorbed_one(whitener, rows)
        return whitener, inner.log1p().sum()
    whitened = rows @ whitener.mT
    factor = _factor(whitened @ whitened.mT, 1.0)
    rise = 2 * factor.diagonal().log().sum()
    fall = torch.linalg.solve_triangular(factor, whitened @ whitener, upper=False)
    factor.diagonal().add_(1)
    left = torch.linalg.solve_triangular(factor, whitened, upper=False)
    return (-left.mT @ fall).add_(whitener), rise


def _absorbed_one(
    whitener: Tensor, row: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The whiteners [..., d, d] after one `row` [..., 1, d] each, and its φᵀΛ⁻¹φ beforehand."""
    whitened = row @ whitener.mT
    inner = whitened.square().sum(-1, keepdim=True)
    fall = whitened @ whitener / (1 + inner + (1 + inner).sqrt())
    return torch.addcmul(whitener, whitened.mT, fall, value=-1, out=out), inner


def _require_finite(rows: Tensor) -> None:
    largest = max(map(abs, map(float, rows.aminmax()))) if rows.numel() else 0.0
    require(math.isfinite(largest * largest), "features must be finite, and some are not.")
