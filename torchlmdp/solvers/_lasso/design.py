"""Products with a Lasso's design matrix, in float64 and in chunks of bounded size."""

import scipy
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# Entries in one temporary: 32 MB of float64.
CHUNK = 2**22
# Entries in what is kept for the whole solve, the Gram matrix or a float64 copy of X: 256 MB.
KEPT = 2**25


class Design:
    """The matrix X [n, d], and its Gram matrix if `target_count` targets repay computing it."""

    def __init__(self, matrix: Tensor, target_count: int) -> None:
        self.samples, self.dim = matrix.shape
        self.matrix = matrix.double() if matrix.numel() <= KEPT else matrix
        repaid = self.dim <= max(64, 8 * target_count) and self.dim <= 8 * self.samples
        self.gram = _gram(self.matrix) if repaid and self.dim**2 <= KEPT else None

    def correlate(self, values: Tensor) -> Tensor:
        """Return values·X/n, [t, d], for `values` [t, n]."""
        if self.matrix.dtype == torch.float64:
            return (values @ self.matrix).div_(self.samples)
        chunks = self.matrix.split(max(1, CHUNK // self.samples), dim=1)
        return torch.cat([values @ chunk.double() for chunk in chunks], dim=1).div_(self.samples)

    def gradient(self, columns: Tensor, weights: Tensor, correlations: Tensor) -> Tensor:
        """Return the loss's gradient [t, d] at `weights` [t, s], which sit on `columns` [t, s]."""
        rows, places = weights.nonzero(as_tuple=True)
        support, values = columns[rows, places], weights[rows, places]
        if self.gram is not None and 8 * len(values) < correlations.numel():
            starts = torch.searchsorted(rows, torch.arange(len(weights), device=rows.device))
            product = embedding_bag(
                support, self.gram, starts, mode="sum", per_sample_weights=values
            )
            return product.sub_(correlations)
        used, position = support.unique(return_inverse=True)
        dense = weights.new_zeros(len(weights), len(used)).index_put_((rows, position), values)
        if self.gram is not None:
            return (dense @ self.gram[used]).sub_(correlations)
        return self.correlate(self._predict(used, dense)).sub_(correlations)

    def _predict(self, used: Tensor, dense: Tensor) -> Tensor:
        """Return the predictions [t, n] of the weights `dense` [t, u] on the columns `used`."""
        predictions = dense.new_zeros(len(dense), self.samples)
        width = max(1, CHUNK // self.samples)
        for chunk, part in zip(used.split(width), dense.split(width, dim=1), strict=True):
            predictions.addmm_(part, self.matrix[:, chunk].double().T)
        return predictions

    def batch_size(self, width: int) -> int:
        """Return how many working sets of `width` columns `restrict` can take at once."""
        if width == self.dim:
            return max(1, CHUNK // width)
        rows = width if self.gram is not None else max(width, self.samples)
        return max(1, CHUNK // (rows * width))

    def restrict(self, columns: Tensor) -> Tensor:
        """Return the Gram matrices [t, s, s] of `columns` [t, s]; a shared [d, d] if s = d."""
        if columns.shape[1] == self.dim:
            if self.gram is None:
                self.gram = _gram(self.matrix)
            return self.gram
        if self.gram is not None:
            return self.gram.take(columns[:, :, None] * self.dim + columns[:, None, :])
        chosen = self.matrix.T[columns].double()
        return (chosen @ chosen.mT).div_(self.samples)


class SparseDesign(Design):
    """A sparse X, whose products are formed on the CPU and handed to `device`."""

    def __init__(self, matrix: "scipy.sparse.csc_array", device: torch.device) -> None:
        self.samples, self.dim = matrix.shape
        self._sparse, self._device, self.gram = matrix, device, None

    def correlate(self, values: Tensor) -> Tensor:
        products = torch.from_numpy(values.cpu().numpy() @ self._sparse).contiguous()
        return products.to(self._device).div_(self.samples)

    def _predict(self, used: Tensor, dense: Tensor) -> Tensor:
        columns = self._sparse[:, used.cpu().numpy()]
        return torch.from_numpy(dense.cpu().numpy() @ columns.T).to(self._device)

    def restrict(self, columns: Tensor) -> Tensor:
        shared = columns.shape[1] == self.dim
        matrix = self._sparse
        chosen = [matrix] if shared else [matrix[:, used] for used in columns.cpu().numpy()]
        grams = torch.stack([torch.from_numpy((part.T @ part).toarray()) for part in chosen])
        return (grams[0] if shared else grams).to(self._device).div_(self.samples)


def _gram(matrix: Tensor) -> Tensor:
    """Return XᵀX/n. Computing only the blocks of one triangle nearly halves the work."""
    samples, dim = matrix.shape
    gram = matrix.new_zeros(dim, dim, dtype=torch.float64)
    block = 256
    for chunk in matrix.split(max(1, CHUNK // dim)):
        chunk = chunk.double()
        for at in range(0, dim, block):
            gram[at : at + block, at:].addmm_(
                chunk[:, at : at + block].T, chunk[:, at:], alpha=1 / samples
            )
    for at in range(0, dim, block):
        gram[at + block :, at : at + block] = gram[at : at + block, at + block :].T
    return gram
