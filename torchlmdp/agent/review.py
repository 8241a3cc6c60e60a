"""Revising a bandit's basis: whatever predicts its errors joins, and the weakest make room."""

from typing import Any

import numpy as np

from torchlmdp.agent.basis import Basis, Inputs
from torchlmdp.envs.observations import ObservationSpec

_CANDIDATES = 128  # Fourier features that a review draws, and the actions that it tests.
_JOINING = 16  # The most products, and the most Fourier features, that join at once.
_FASTEST = 8.0  # The highest rate of a Fourier feature, in radians for each deviation of an input.
_EVIDENCE = 3.0  # In nats, beyond what the luckiest of the candidates would show.
_COMPANY = 0.25  # Once one candidate has passed, others need this share of the evidence.


def revised(
    basis: Basis,
    strengths: np.ndarray,
    space: ObservationSpec,
    entries: np.ndarray,
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    room: int,
    curves: bool,
    random: np.random.Generator,
) -> tuple[Basis, np.ndarray]:
    """A basis for `rows` of observations, actions and errors, and each column's place in `basis`.

    A new column has the place −1. There is `room` for so many inputs, and half as many other
    columns. Inputs that all fit are all kept, and otherwise those of `entries` are tested.
    Products and Fourier features join only with `curves`. `strengths` rank the present columns.
    """
    (seen, actions, errors), count = rows, len(basis.rates)
    entries = np.union1d(entries, basis.inputs.entries)
    found, former = _with_former(Inputs.of(space, seen, room, entries), basis.inputs)
    values, test = found(seen), _Test(actions, errors)
    joining = np.setdiff1d(np.arange(values.shape[1]), former, assume_unique=True)
    if max(values.shape[1], space.size) > room:
        joining = joining[_best(test.columns(values)[joining], room // 2)]
    staying = _strongest(np.append(np.inf, strengths[1:count]), room - len(joining))
    inputs, moved = found.at(kept := np.append(former[staying], joining)), np.full(count, -1)
    moved[staying] = np.arange(len(staying))
    pairs, rates = moved[basis.pairs], np.zeros((len(kept), basis.rates.shape[1]), np.float32)
    rates[: len(staying)] = basis.rates[staying]

    # [k, w]: the inputs that each column reads.
    reads = np.hstack([np.eye(count), np.eye(count)[basis.pairs].sum(1).T, basis.rates]) != 0
    new_pairs, new_rates = pairs[:0], rates[:, :0]
    if curves and not len(joining):  # Otherwise the new inputs may well explain the errors.
        promise = reads[staying] @ evidence(strengths, len(test.groups))
        most, values = min(_JOINING, room // 4), values.take(kept, 1)
        new_pairs, new_rates = _curves(inputs, values, test, pairs, promise, most, random)
    others = count + np.flatnonzero(~reads[moved < 0, count:].any(0))
    others = others[_strongest(strengths[others], room // 2 - len(new_pairs) - len(new_rates.T))]
    products, cosines = np.split(others, [np.searchsorted(others, count + len(pairs))])
    parts = (staying, joining), (products, new_pairs), (cosines, new_rates.T)
    places = np.hstack([np.append(old, np.full(len(new), -1)) for old, new in parts])
    rates = np.hstack([rates[:, cosines - count - len(pairs)], new_rates])
    return Basis(inputs, np.vstack([pairs[products - count], new_pairs]), rates), places


def _with_former(found: Inputs, former: Inputs) -> tuple[Inputs, np.ndarray]:
    """`found` with any of the `former` inputs that it lacks, and the places of all those in it."""
    places, keys = {key: place for place, key in enumerate(found.keys())}, former.keys()
    absent = [place for place, key in enumerate(keys) if key not in places]
    places |= {keys[place]: len(places) + rank for rank, place in enumerate(absent)}
    whole = Inputs(*map(np.concatenate, zip(found, former.at(absent), strict=True)))
    return whole, np.array([places[key] for key in keys])


def _curves(
    inputs: Inputs,
    values: np.ndarray,
    test: "_Test",
    pairs: np.ndarray,
    promise: np.ndarray,
    most: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """At `most` so many new pairs, and Fourier features, of `inputs` that have these `values`.

    Every product is tested. A Fourier feature reads a number and up to two more inputs, which are
    drawn by their `promise` and that of their products.
    """
    joint = np.triu(test.products(values))
    joint[0] = joint[*pairs.T] = 0
    joint[(inputs.entries[:, None] == inputs.entries) & inputs.indicator] = 0
    pairs = np.column_stack(np.unravel_index(_best(joint.ravel(), most), joint.shape))
    chances, columns = (1 + promise + joint.max(0) + joint.max(1)) ** 2, np.arange(_CANDIDATES)
    chances[0], rates = 0, np.zeros((len(chances), _CANDIDATES), np.float32)
    if not (numbers := chances * ~inputs.indicator).any():
        return pairs, rates[:, :0]
    for order, odds in enumerate([numbers, chances, chances]):
        owners = columns[columns % 3 >= order]
        drawn = random.choice(len(odds), len(owners), p=odds / odds.sum())
        rates[drawn, owners] = random.normal(size=len(owners))
    rates *= _FASTEST ** random.random(_CANDIDATES) / np.linalg.norm(rates, axis=0)
    rates[0] = random.uniform(0, 2 * np.pi, _CANDIDATES)
    angles = values @ rates
    return pairs, rates[:, _best(test.columns(np.cos(angles, out=angles)), most)]


class _Test:
    """Score tests of whether a column predicts the `errors` of some of the `actions`.

    For a column c, each action adds (Σce)² / Σc²e² to a χ² statistic. Each e² is averaged with
    their mean, as the few rows of an action may lack the rare large ones.
    """

    def __init__(self, actions: np.ndarray, errors: np.ndarray) -> None:
        means = np.bincount(actions, errors)[actions] / np.bincount(actions)[actions]
        errors = errors - means
        self._errors = errors.astype(np.float32) / (float(abs(errors).max()) or 1)
        self._variances = (self._errors**2 + np.mean(self._errors**2)) / 2
        self.groups = sorted(by_action(actions).values(), key=len)[-_CANDIDATES:]

    def columns(self, values: np.ndarray) -> np.ndarray:
        """[n, c] → the evidence for each column."""
        return self._evidence(values, lambda weights, own: weights @ own)

    def products(self, values: np.ndarray) -> np.ndarray:
        """[n, k] → [k, k]: the evidence for the product of each pair."""
        return self._evidence(values, lambda weights, own: (own.T * weights) @ own)

    def _evidence(self, values: np.ndarray, total: Any) -> np.ndarray:
        statistic, tiny = 0.0, np.finfo(np.float32).eps
        for rows in self.groups:
            own = values[rows]
            sums = total(self._errors[rows], own)
            statistic += sums**2 / (total(self._variances[rows], np.square(own, out=own)) + tiny)
        return evidence(statistic, len(self.groups))


def evidence(statistic: Any, freedom: int) -> np.ndarray:
    """How unlikely a χ² `statistic` is by chance, in nats, by Chernoff's bound."""
    ratio = np.maximum(statistic / freedom, 1)
    return freedom * (ratio - 1 - np.log(ratio)) / 2


def by_action(actions: np.ndarray) -> dict[int, np.ndarray]:
    """The rows of each action that has any."""
    order, counts = actions.argsort(kind="stable"), np.bincount(actions)
    ends, taken = counts.cumsum(), np.flatnonzero(counts)
    spans = zip(taken.tolist(), (ends - counts)[taken].tolist(), ends[taken].tolist(), strict=True)
    return {action: order[start:end] for action, start, end in spans}


def _best(found: np.ndarray, most: int) -> np.ndarray:
    """The places of at `most` so many candidates, whose evidence is `found` to be beyond chance."""
    bar = np.log1p(len(found)) + _EVIDENCE
    passing = np.flatnonzero((found > _COMPANY * bar) & (found.max(initial=0) > bar))
    return passing[_strongest(found[passing], most)]


def _strongest(strengths: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argsort(-strengths, kind="stable")[:count])
