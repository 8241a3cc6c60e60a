"""Searching among all conjunctions of tests on some inputs, without listing them.

A candidate is a conjunction in use and one more test. One sparse product scores them all.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import scipy

_MOST_VALUES = 16  # An input with more is cut at its quantiles, into half as many parts.
_QUANTILES = np.arange(2, _MOST_VALUES, 2) / _MOST_VALUES
# A test that passes more often says what its rarer opposite does, at a far higher cost.
_COMMONEST = 2 / 3


class Literal(NamedTuple):
    """The test `low` ≤ the input `column` ≤ `high`."""

    column: int
    low: float
    high: float


Conjunction = tuple[Literal, ...]


class Truths:
    """Where conjunctions hold, among the n rows of `inputs` [n, d]."""

    def __init__(self, inputs: "scipy.sparse.sparray") -> None:
        self._inputs, self.rows = scipy.sparse.csc_array(inputs, dtype=np.float32), inputs.shape[0]
        self._bits: dict[Literal, np.ndarray] = {}

    def of(self, conjunctions: Sequence[Conjunction]) -> "scipy.sparse.csr_array":
        """[n, len(conjunctions)], of 0 and 1."""
        always = np.packbits(np.ones(self.rows, bool))
        packed = (
            reduce(np.bitwise_and, map(self._passes, tests), always) for tests in conjunctions
        )
        rows = [np.unpackbits(bits, count=self.rows).view(bool).nonzero()[0] for bits in packed]
        edges = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        indices = np.concatenate([edges[:0], *rows], dtype=np.int32)
        entries = np.ones(len(indices), np.float32), indices, edges
        return scipy.sparse.csc_array(entries, (self.rows, len(rows))).tocsr()

    @cached_property
    def literals(self) -> list[Conjunction]:
        """The empty conjunction, and each single test that is worth trying."""
        varied = np.flatnonzero(np.diff(self._inputs.indptr)).tolist()
        return [(), *((test,) for column in varied for test in self._tests(column))]

    def _tests(self, column: int) -> Iterator[Literal]:
        nonzeros = self._nonzeros(column)[1]
        values, counts = np.unique(nonzeros, return_counts=True)
        if len(values) <= _MOST_VALUES:
            for value, count in zip(
                [0, *values], [self.rows - len(nonzeros), *counts], strict=True
            ):
                if 0 < count <= _COMMONEST * self.rows:
                    yield Literal(column, float(value), float(value))
            return
        dense = self._inputs[:, [column]].toarray()[:, 0]
        for cut in np.unique(np.quantile(dense, _QUANTILES, method="lower")):
            yield Literal(column, -math.inf, float(cut))
            yield Literal(column, float(np.nextafter(cut, np.float32("inf"))), math.inf)

    def _passes(self, test: Literal) -> np.ndarray:
        if test not in self._bits:
            rows, values = self._nonzeros(test.column)
            passes = np.full(self.rows, test.low <= 0 <= test.high)
            passes[rows] = (values >= test.low) & (values <= test.high)
            self._bits[test] = np.packbits(passes)
        return self._bits[test]

    def _nonzeros(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Their rows and their values."""
        span = slice(*self._inputs.indptr[column : column + 2])
        return self._inputs.indices[span], self._inputs.data[span]


def best_products(
    parents: "scipy.sparse.csr_array",
    tests: "scipy.sparse.csr_array",
    residuals: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    count: int,
) -> list[tuple[int, int, int]]:
    """The `count` products of a column of `parents` and one of `tests` most like `residuals`.

    Each is (parent, test, group): it counts only the rows of that group, or all for −1. Of products
    that hold on the same rows, only the first is given. The arrays are [n].
    """
    # The real part sums the residuals, and the imaginary part the weights.
    weighted = tests.astype(np.complex64)
    weighted.data *= np.repeat(weights * (residuals + 1j), np.diff(tests.indptr))
    names = np.unique(groups).tolist()
    sums = [parents[groups == name].T.tocsr() @ weighted[groups == name] for name in names]
    found = []
    for name, products in zip([-1, *names], [sum(sums[1:], sums[0]), *sums], strict=True):
        scores = products.data.real**2 / (products.data.imag + 2)
        best = np.argpartition(-scores, min(2 * count, len(scores)) - 1)[: 2 * count]
        owners = np.searchsorted(products.indptr, best, "right") - 1
        found.append(np.c_[-scores[best], owners, products.indices[best], np.full(len(best), name)])
    ranked = np.concatenate(found)
    ranked = ranked[np.lexsort(ranked.T[::-1])]
    distinct = ranked[np.diff(ranked[:, 0], prepend=-np.inf) > 0][:count]
    return [(parent, test, group) for parent, test, group in distinct[:, 1:].astype(int).tolist()]


def joined(parent: Conjunction, test: Conjunction) -> Conjunction:
    return tuple(sorted({*parent, *test}))
