"""Tests of dependence between series from the same episodes.

Series are columns, and rows are in episode order. Evidence is on the scale of z²: for independent
series it exceeds e with a probability of about exp(−e/2).
"""

import math

import torch
from torch import Tensor

FALSE_POSITIVE_RATE = 0.02  # The probability that a pass over the inputs keeps an irrelevant one.

_NEIGHBOURS = 8  # Consecutive episodes that share a mean, which costs one episode's information.
_BLOCKS = 256  # More episodes than this are merged into blocks, which only saves time.
_FOLDS = 4
_ROUNDING = 1e-6  # Of float32, in a column of unit variance.


class Timeline:
    """The episode and the step of each of n rows. `steps` [n] counts from 0 in each episode.

    Rows that are not `shown` [n] are placeholders, whose innovations are 0.
    """

    def __init__(self, steps: Tensor, shown: Tensor | bool = True) -> None:
        self.steps = steps
        self.episodes = (steps == 0).cumsum(0) - 1
        count = int(self.episodes[-1]) + 1
        self.blocks = self.episodes * min(count, _BLOCKS) // count
        history = steps.clamp(max=2)
        self._by_history = [((history == lags) & shown).nonzero()[:, 0] for lags in range(3)]
        first = self.episodes // _NEIGHBOURS * (int(steps.max()) + 2)
        _, peers, sizes = (first + steps + 1).unique(return_inverse=True, return_counts=True)
        # A row that is alone at its step joins the other such rows of neighbouring episodes.
        groups = torch.where(sizes[peers] > 1, first + steps + 1, first)
        self._peers = groups.unique(return_inverse=True)[1]

    def innovations(self, series: Tensor) -> Tensor:
        """[n, c]: each column's standardised residuals in a regression on its last two values."""
        innovations = torch.zeros_like(series)
        for lags, rows in enumerate(self._by_history):
            # Gram–Schmidt on differences, which have the same span and lose less to rounding.
            now, *past = (series.index_select(0, rows - lag) for lag in range(lags + 1))
            terms = [now]
            if past:
                terms = [past[0], *(past[0] - old for old in past[1:]), now - past[0]]
            for index, term in enumerate(terms):
                for earlier in terms[:index]:
                    term.addcmul_(earlier, (term * earlier).mean(0), value=-1)
                terms[index] = _unit(term.sub_(term.mean(0)))
            innovations.index_copy_(0, rows, terms[-1])
        return innovations

    def contrasts(self, series: Tensor) -> Tensor:
        """[n, c]: each value less the mean at the same step of neighbouring episodes.

        What is left is uncorrelated with any clock, and with any trend over the episodes.
        """
        sizes = self._peers.bincount()
        sums = series.new_zeros(len(sizes), series.shape[1]).index_add_(0, self._peers, series)
        return series - (sums / sizes[:, None])[self._peers]

    def held_out_errors(self, features: Tensor, targets: Tensor, ridge: float) -> Tensor:
        """[n, t]: the residuals of fits to other episodes, or a target that they miss.

        The `ridge` is multiplied by the number of features.
        """
        folds = [(self.episodes % _FOLDS == fold).nonzero()[:, 0] for fold in range(_FOLDS)]
        parts = [features[rows] for rows in folds]
        grams = torch.stack([part.mT @ part for part in parts]).double()
        moments = torch.stack([x.mT @ targets[rows] for x, rows in zip(parts, folds, strict=True)])
        others = grams.sum(0) - grams + ridge * features.shape[1] * torch.eye(features.shape[1])
        weights = torch.linalg.solve(others, (moments.sum(0) - moments).double())
        errors = targets.clone()
        for part, rows, fold_weights in zip(parts, folds, weights.float(), strict=True):
            errors[rows] -= part @ fold_weights
        return torch.where(errors.square().sum(0) < targets.square().sum(0), errors, targets)

    def gain_evidence(self, before: Tensor, after: Tensor, floor: float) -> Tensor:
        """[t]: evidence that the errors `after` [n, t] are smaller than those `before`.

        The mean squared error must fall by `floor`. It is a paired t-test over the episodes.
        """
        squares = torch.cat([before, after], 1).square() + floor
        sums = squares.new_zeros(int(self.blocks[-1]) + 1, squares.shape[1])
        old, new = sums.index_add_(0, self.blocks, squares).chunk(2, 1)
        gains = (old - new) / (old + new)
        agreed = gains.mean(0).clamp(min=0).square() / (gains.square().mean(0) + _ROUNDING)
        return -(len(old) - 1) * torch.log1p(-agreed) * ((old - new).sum(0) > floor * len(before))


def standardized(series: Tensor) -> Tensor:
    """[n, c] with mean 0 and variance 1, or all 0 where a column is constant."""
    shifted = series - series[0]  # Exact for a constant, and for a huge offset.
    shifted /= shifted.abs().amax(0).clamp(min=torch.finfo(series.dtype).tiny)
    return _unit(shifted.sub_(shifted.mean(0)))


def _unit(series: Tensor) -> Tensor:
    size = series.square().mean(0).sqrt()
    return series.mul_(torch.where(size > _ROUNDING, 1 / size, 0))


def evidence_threshold(tests: int) -> float:
    """The evidence that each of so many tests must exceed, by Bonferroni's correction."""
    return 2 * math.log(tests / FALSE_POSITIVE_RATE)


def step_evidence(probes: Tensor, innovations: Tensor) -> Tensor:
    """The evidence [m, c] that `probes` [n, m] correlate with `innovations` [n, c].

    Their products must be uncorrelated from row to row. The variance is a third of the observed one
    and two thirds of the expected one, which bounds a martingale's tail however rare, skewed or
    heavy-tailed its terms are (Delyon's inequality).
    """
    left, right = probes.square(), innovations.square()
    variance = (left.mT @ right + 2 * left.sum(0)[:, None] * right.mean(0)) / 3
    return (probes.mT @ innovations).square() / variance.clamp(min=_ROUNDING)


def episode_evidence(probes: Tensor, values: Tensor, blocks: Tensor) -> Tensor:
    """The evidence [m, c] that `probes` [n, m] correlate with `values` [n, c].

    The variance is cluster-robust: only whole `blocks` [n] need be independent of each other.
    """
    total, observed = probes.new_zeros(2, probes.shape[1], values.shape[1])
    sizes, sums, means = blocks.bincount().tolist(), [], []
    for left, right in zip(probes.split(sizes), values.split(sizes), strict=True):
        products = left.mT @ right
        total += products
        observed.addcmul_(products, products)
        sums.append(left.sum(0))
        means.append(right.mean(0))
    # The observed variance is too small for two rare events that never coincide.
    expected = sum(
        left.square().sum(0)[:, None] * right.square().mean(0)
        for left, right in ((probes, values), (torch.stack(sums), torch.stack(means)))
    )
    return total.square() / observed.clamp(min=expected / 2).clamp(min=_ROUNDING)
