"""Summaries of the columns of a log's features [n, c], dense or sparse, and their one-hot codes."""

import torch
from torch import Tensor

from torchlmdp.data.matching import distinct, keys


def extent(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value."""
    if not features.is_sparse:
        return features.amin(0), features.amax(0)
    entries = features.coalesce()
    columns, values = entries.indices()[1], entries.values()
    zeros = values.new_zeros(features.shape[1])
    full = columns.bincount(minlength=len(zeros)) == len(features)
    low = zeros.masked_fill(full, torch.inf).scatter_reduce(0, columns, values, "amin")
    return low, zeros.masked_fill(full, -torch.inf).scatter_reduce(0, columns, values, "amax")


def variance_and_mean(features: Tensor) -> tuple[Tensor, Tensor]:
    if not features.is_sparse:
        return torch.var_mean(features, 0, correction=0)
    mean, squares = (
        x.sum(0).to_dense() / len(x) for x in (features.double(), features.double() ** 2)
    )
    return (squares - mean**2).clamp(min=0).to(features.dtype), mean.to(features.dtype)


def binary(features: Tensor) -> Tensor:
    """[c]: whether each column holds only 0 and 1."""
    if not features.is_sparse:
        return ((features == 0) | (features == 1)).all(0)
    return (features * features - features).abs().sum(0).to_dense() == 0


def exclusive(features: Tensor) -> bool:
    """Whether the columns are indicators, of which no row lights two."""
    return bool(binary(features).all() and (_lit(features) <= 1).all())


def relatives(features: Tensor, chosen: Tensor) -> Tensor:
    """The other columns that, with the `chosen` indicators, are never lit two at a time."""
    bits, (low, high) = chosen[binary(features.index_select(1, chosen))], extent(features)
    together = features.t() @ _lit(features.index_select(1, bits))
    others = ((together == 0) & (low == 0) & (high == 1)).nonzero()[:, 0]
    others = others[distinct(keys(features.index_select(1, others).t()))[0]]  # A copy adds nothing.
    family = features.index_select(1, torch.cat([bits, others]))
    return others if (len(bits) or not len(chosen)) and exclusive(family) else others[:0]


def _lit(indicators: Tensor) -> Tensor:
    return indicators @ indicators.new_ones(indicators.shape[1], layout=torch.strided)
