"""How surprising a correlation is, among very many, when the variables may be rare events.

Evidence is in nats: about minus the logarithm of the chance of seeing such a correlation between
independent variables.
"""

import torch
from torch import Tensor

from torchlmdp.matrices.columns import TINY, slabs


def spikiness(centred: Tensor) -> Tensor:
    """[n, c] → [c]: near 0 for a Gaussian column, and 1/√p for an event of probability p."""
    moments = torch.cat([central_moments(part) for part in slabs(centred)], 1)
    return spikiness_of(moments).to(centred.dtype)


def central_moments(centred: Tensor) -> Tensor:
    """[n, c] → [3, c]: the second, third and fourth."""
    squares = centred.square()
    return torch.stack([each.mean(0) for each in (squares, squares * centred, squares.square())])


def spikiness_of(moments: Tensor) -> Tensor:
    second, third, fourth = moments.double()
    second = second.clamp(min=TINY)
    excess = (fourth / second.square() - 3).clamp(min=0)
    return torch.maximum(third.abs() / second**1.5, excess.sqrt())


def evidence(score: Tensor, jump: Tensor) -> Tensor:
    """Bennett's exponent for a squared z-score whose terms move in steps of `jump` deviations.

    It is score / 2 for small steps. For rare events it is the Poisson likelihood ratio, so one
    coincidence of two rare bits counts for little, however high their correlation.
    """
    jump = jump.clamp(min=1e-2)
    steps = jump * score.sqrt()
    return ((1 + steps) * steps.log1p() - steps) / jump.square()


def multiplicity(spikes: Tensor) -> Tensor:
    """The evidence, [c], that each column needs for being one among many.

    Columns are classed by spikiness, and each class gets the same share of false alarms, as in a
    weighted Bonferroni test. Thousands of candidates of one kind then leave the bar for the other
    kinds where it was. The classes depend on no column's relation to another, so the test is fair.
    """
    classes = spikes.clamp(min=1).log2().long()
    counts = classes.bincount()
    return (counts[classes] * (counts > 0).sum()).to(spikes.dtype).log()
