"""Merging sampled next states that are reached in the same way.

A next state's vector μ(x′) is proportional to G⁻¹·E[φ | x′], where G is the Gram matrix of the
features φ that led to it. So states whose origins look alike can share one anchor, and the summed
vector of a group of states is estimated far better than that of any one sample.
"""

import math

import torch
from torch import Tensor

from torchlmdp.matrices.columns import unit_columns
from torchlmdp.selection.dynamics import state_labels
from torchlmdp.selection.standardised import orthonormal
from torchlmdp.selection.stepwise import WORKING_SET, select

_ALIKE = 0.9  # The cosine between two origins above which they count as the same.
_MOST_GROUPS = 128


def group_anchors(design: Tensor, next_features: Tensor, predictable: Tensor) -> Tensor:
    """Group labels [n], from 0, for the transitions from `design` [n, k] to `next_features` [n, T].

    `predictable` lists the columns of `next_features` that are known to depend on `design`.
    """
    if (states := state_labels(next_features)) is not None:
        return states
    origins = _whitened(design)
    # A first look through the predictable columns finds which directions of the origin show in the
    # next state. Selection then finds the few columns that show them most cleanly.
    first = next_features[:, predictable[: max(1, min(len(design) // 8, WORKING_SET))]]
    directions, _ = _canonical(origins, _whitened(first))
    telling = select(next_features, directions).columns
    _, places = _canonical(origins, _whitened(next_features[:, telling]))
    labels = _cluster(torch.nn.functional.pad(places, (1, 0), value=1.0))
    return _merge(origins, labels)


def _whitened(values: Tensor) -> Tensor:
    """[n, rank]: uncorrelated combinations of the columns, with mean 0 and variance 1."""
    return orthonormal(unit_columns(values)) * math.sqrt(len(values))


def _canonical(origins: Tensor, arrivals: Tensor) -> tuple[Tensor, Tensor]:
    """The significant canonical variates of the origins, and their predictions from arrivals."""
    count = len(origins)
    left, correlations, right = torch.linalg.svd(origins.T @ arrivals / count, full_matrices=False)
    # The largest correlation that independent samples of these sizes show (Wachter's law).
    a, b = origins.shape[1] / count, arrivals.shape[1] / count
    chance = math.sqrt(a * (1 - b)) + math.sqrt(b * (1 - a))
    real = correlations > min(chance + 0.5 / math.sqrt(count), 0.99)
    return origins @ left[:, real], arrivals @ right[real].T * correlations[real]


def _cluster(places: Tensor) -> Tensor:
    """Spherical k-means, seeded by farthest points until each point has a centre alike to it."""
    points = torch.nn.functional.normalize(places, dim=1)
    centres = [points[0]]
    nearest = points @ points[0]
    while len(centres) < min(_MOST_GROUPS, len(points) // 4) and nearest.min() < _ALIKE:
        centres.append(points[nearest.argmin()])
        nearest = torch.maximum(nearest, points @ centres[-1])
    means = torch.stack(centres)
    for _ in range(5):
        labels = (points @ means.T).argmax(1)
        means = torch.nn.functional.normalize(torch.zeros_like(means).index_add(0, labels, points))
    return labels.unique(return_inverse=True)[1]


def _merge(origins: Tensor, labels: Tensor) -> Tensor:
    """Join groups whose mean origins are alike, or differ by no more than sampling noise."""
    rank = origins.shape[1]
    noise = rank + 3 * math.sqrt(2 * rank)
    counts = labels.bincount().double()
    sums = origins.new_zeros(len(counts), rank).index_add(0, labels, origins)
    while len(counts) > 1:
        means = sums / counts[:, None]
        sizes = 1 + means.square().sum(1)
        allowed = 2 * (1 - _ALIKE) * torch.minimum(sizes, sizes[:, None])
        allowed += noise * (1 / counts + 1 / counts[:, None])
        distances = torch.cdist(means, means).square().fill_diagonal_(torch.inf)
        distances[distances > allowed] = torch.inf
        low, high = sorted(divmod(int(distances.argmin()), len(counts)))
        if distances[low, high].isinf():
            break
        sums[low] += sums[high]
        counts[low] += counts[high]
        others = torch.arange(len(counts), device=counts.device) != high
        sums, counts = sums[others], counts[others]
        labels = torch.where(labels == high, low, labels - (labels > high).long())
    return labels
