"""How surprising a correlation is, among very many, when the variables may be rare events.

Evidence is in nats: about minus the logarithm of the probability of such a correlation between
independent variables.
"""

import torch
from torch import Tensor

from torchlmdp.matrices.columns import TINY, slabs

# The evidence that counts as certain. It is high because a slowly drifting column that enters by
# chance predicts itself, and so would never leave.
CERTAIN = 5.0


def central_moments(centred: Tensor) -> Tensor:
    """[n, c] → [3, c]: the second, third and fourth."""
    means = []
    for part in slabs(centred):
        squares = part.square()
        means.append(torch.stack([x.mean(0) for x in (squares, squares * part, squares.square())]))
    return torch.cat(means, 1)


def tail_weight(moments: Tensor) -> Tensor:
    """[c]: the larger of |skewness| and √(excess kurtosis), from the `central_moments`.

    It is near 0 for a Gaussian column, and about 1/√p for an event of probability p.
    """
    second, third, fourth = moments.double()
    second = second.clamp(min=TINY)
    excess = (fourth / second.square() - 3).clamp(min=0)
    return torch.maximum(third.abs() / second.pow(3).sqrt(), excess.sqrt()).float()


def evidence(score: Tensor, term_size: Tensor) -> Tensor:
    """Bennett's exponent for a squared z-score, a sum whose terms are at most about `term_size`.

    It is score / 2 for small terms. For rare events it is the Poisson likelihood ratio, so one
    coincidence of two rare bits counts for little, however high their correlation.
    """
    term_size = term_size.clamp(min=1e-2)
    excess = term_size * score.sqrt()
    return ((1 + excess) * excess.log1p() - excess) / term_size.square()


def multiplicity(tails: Tensor) -> Tensor:
    """[c]: the correction for multiple tests, as the evidence that each column needs.

    It is a weighted Bonferroni correction: columns are classed by their `tails`, and each class
    gets the same share of false alarms. Thousands of candidates in one class then leave the other
    classes' thresholds as they were. The classes do not depend on the targets, so it stays valid.
    """
    classes = tails.clamp(min=1).log2().long()
    counts = classes.bincount()
    return (counts[classes] * (counts > 0).sum()).to(tails.dtype).log()
