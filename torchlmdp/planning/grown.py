"""Ridge regression on conjunctions, which are added greedily to explain its residuals."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.data.state_index import StateIndex
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.features.base import Encoder, finite
from torchlmdp.features.centred import Centred
from torchlmdp.features.grown import listed
from torchlmdp.features.selected import Distinct, fingerprints
from torchlmdp.heads.grown import GrownQ
from torchlmdp.heads.values import Confidence
from torchlmdp.planning.regressors import Fit, Linear
from torchlmdp.selection.conjunction_search import Conjunction, Truths, best_products, joined

# Candidates are found on a sample of at most so many state-action pairs, and nonzero inputs.
# They are then chosen on all the data.
_SCORED_PAIRS, _SCORED_ENTRIES = 2**13, 2**20
_CANDIDATES = 512
_CHUNK = 256  # Observations that are featurized together. Centring multiplies their size.
_VISIT_WEIGHT = 3.0  # The inverse of the ridge on the state-action indicators.
_TERM_RIDGE = 2.0  # The ridge on the terms' weights.


class Term(NamedTuple):
    """A conjunction that counts for one `action`, or for all if that is −1."""

    conjunction: Conjunction
    action: int


class SparseStates(NamedTuple):
    """m distinct states: their `inputs` [m, d], and `hashes` [m] of the first `known_by` inputs."""

    inputs: "scipy.sparse.csr_array"
    hashes: Tensor
    known_by: int


class GrownRidge(Linear):
    """Ridge regression on `terms`, and on an indicator of each state and action that was seen.

    The terms generalise, and the indicators correct them at the pairs that were visited. A fit's
    weights are the terms' [k], followed by each pair's total target [m·A], from which `corrections`
    gives the indicators' weights. It works on the CPU, in sparse matrices.
    """

    ridge = 1.0  # An untried pair has a leverage of 1.

    def __init__(
        self,
        seen: SparseStates,
        rows: Rows,
        actions: int,
        terms: list[Term],
        next_actions: NextActions = NextActions(),  # noqa: B008  It is immutable.
    ) -> None:
        self.rows, self.next_actions, self._seen = rows, next_actions, seen
        self.shape = len(seen.hashes), actions
        self._truths = Truths(seen.inputs)
        self._visits = self.visits().flatten()
        self._pairs = self._visits.nonzero()[:, 0].numpy()
        self._states, self._actions = np.divmod(self._pairs, actions)
        # Eliminating the indicators leaves a weighted regression on the pairs' mean targets.
        # A pair's weight is 1 after one visit, and levels off with more.
        visits = self._visits.numpy()[self._pairs]
        self._pair_weights = (visits * (1 + _VISIT_WEIGHT) / (1 + _VISIT_WEIGHT * visits)).astype(
            np.float32
        )
        on_states, design = self._columns(terms)
        self._use(terms, on_states, design, self._products(design, design))

    @cached_property
    def leverages(self) -> Tensor:
        return 1 / (1 + _VISIT_WEIGHT * self._visits.view(self.shape))

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        means = (sums.flatten() / self._visits).numpy()[self._pairs].astype(np.float32)
        moments = torch.from_numpy(self._design.T @ (self._pair_weights * means)).double()
        weights = torch.cholesky_solve(moments[:, None], self._factor)[:, 0]
        return torch.cat([weights, sums.flatten()])

    def values(self, weights: Tensor) -> Tensor:
        general = self.general(weights)
        return general + self.corrections(weights, general)

    def refit(self, targets: Tensor, last: Fit) -> Fit:
        """One turn of backfitting, which is exact unless an action is several terms."""
        start = last._replace(targets=targets, offset=self.mean(targets))
        sums = self.totals(start.residuals) + self._visits.view(self.shape) * last.values
        return start._replace(weights=(weights := self.solve(sums)), values=self.values(weights))

    def _joint_fit(self, start: Fit, iterations: int) -> Fit:
        return self.refit(start.targets, start)

    def by_action(self, weights: Tensor) -> Tensor:
        """[k, A]: each term's weight for each action."""
        return weights[: len(self.terms), None] * self._applies

    def general(self, weights: Tensor) -> Tensor:
        """[m, A]: the values that the terms give, without the indicators."""
        return torch.from_numpy(self._on_states @ self.by_action(weights).float().numpy()).double()

    def corrections(self, weights: Tensor, general: Tensor) -> Tensor:
        """[m, A]: the indicators' weights, which are the pairs' mean residuals, shrunk."""
        sums, visits = weights[len(self.terms) :].view(self.shape), self._visits.view(self.shape)
        return (sums - visits * general) * (_VISIT_WEIGHT * self.leverages)

    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        hashes, order = self._seen.hashes.sort()
        corrections = self.corrections(fit.weights, self.general(fit.weights))[order]
        leverages = nn.functional.pad(self.leverages[order], (0, 0, 0, 1), value=1)
        table = (
            nn.functional.pad(corrections, (0, 0, 0, 1)) + confidence.bonus(leverages) + fit.offset
        )
        conjunctions = [term.conjunction for term in self.terms]
        tests = listed(conjunctions, max(map(len, conjunctions), default=0))
        weights = self.by_action(fit.weights).float()
        return GrownQ(tests, weights, Distinct(hashes), table.float(), self._seen.known_by)

    def evaluate(self, head: nn.Module) -> Tensor:
        """`head` must have this regressor's terms."""
        assert isinstance(head, GrownQ)
        corrections = head.table[head.seen.place(self._seen.hashes.to(head.table.device))].cpu()
        return (
            corrections + torch.from_numpy(self._on_states @ head.weights.cpu().numpy())
        ).double()

    def grow(
        self, fit: Fit, most: int, depth: int, random: np.random.Generator, worth: float = 4.0
    ) -> None:
        """Add the terms that best explain the residuals of `fit`'s terms, and drop weak ones.

        A new term must lower the squared error by `worth` times the variance of one residual, and
        an old one by an eighth of that. At most `most` terms remain, of up to `depth` tests each.
        """
        k, general = len(self.terms), self.general(fit.weights)
        means = (fit.weights[k:] / self._visits - general.flatten()).numpy()
        residuals = means[self._pairs].astype(np.float32)
        threshold = worth * float(np.mean(self._pair_weights * residuals**2))
        if not threshold:
            return
        fresh = self._candidates(residuals, depth, random)
        if not fresh:
            return
        on_states, design = self._columns(fresh)
        cross, fresh_gram = self._products(self._design, design), self._products(design, design)
        whitened = torch.linalg.solve_triangular(self._factor, cross, upper=False).float()
        schur = fresh_gram - (whitened.mT @ whitened).double() + _TERM_RIDGE * torch.eye(len(fresh))
        sums = torch.from_numpy(design.T @ (self._pair_weights * residuals)).double()
        added = _forward_selection(
            schur.numpy(), sums.numpy(), threshold, min(len(fresh), most) // 3 + 1
        )

        gains = fit.weights[:k].square() / torch.cholesky_inverse(self._factor).diagonal()
        best = gains.argsort(descending=True, stable=True)[: most - len(added)]
        kept = best[gains[best] > threshold / 8].sort().values.tolist()
        cross = cross[kept][:, added]
        gram = torch.cat(
            [
                torch.cat([self._gram[kept][:, kept], cross], 1),
                torch.cat([cross.mT, fresh_gram[added][:, added]], 1),
            ]
        )
        self._use(
            [self.terms[index] for index in kept] + [fresh[index] for index in added],
            scipy.sparse.hstack([self._on_states[:, kept], on_states[:, added]], "csr"),
            scipy.sparse.hstack([self._design[:, kept], design[:, added]], "csr"),
            gram,
        )

    def _candidates(
        self, residuals: np.ndarray, depth: int, random: np.random.Generator
    ) -> list[Term]:
        """The new terms that best match `residuals`: each extends a conjunction by one test."""
        # Importance sampling: pairs with large residuals are drawn more often, and weigh less.
        sizes = np.abs(residuals) + np.abs(residuals).mean()
        inputs = self._seen.inputs
        wanted = min(_SCORED_PAIRS, _SCORED_ENTRIES * inputs.shape[0] / max(inputs.nnz, 1))
        probabilities = np.minimum(1, wanted * sizes / sizes.sum())
        rows = np.flatnonzero(random.random(len(probabilities)) < probabilities)
        places = {
            conjunction: index
            for index, (conjunction, _) in enumerate(self.terms)
            if len(conjunction) < depth
        }
        parents, states = [(), *places], self._states[rows]
        always = scipy.sparse.csr_array(np.ones((len(rows), 1), np.float32))
        sample = Truths(inputs[states])
        found = best_products(
            scipy.sparse.hstack([always, self._on_states[states][:, list(places.values())]], "csr"),
            sample.of(sample.literals),
            residuals[rows],
            (self._pair_weights / probabilities)[rows],
            self._actions[rows],
            _CANDIDATES,
        )
        tests, known = sample.literals, set(self.terms)
        terms = (
            Term(joined(parents[parent], tests[test]), action) for parent, test, action in found
        )
        return [term for term in dict.fromkeys(terms) if term not in known]

    def _columns(
        self, terms: list[Term]
    ) -> "tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]":
        """Where the terms hold: among the states, and among the pairs that were seen."""
        on_states = self._truths.of([term.conjunction for term in terms])
        design = on_states[self._states]
        term_actions = np.array([term.action for term in terms], np.int32)[design.indices]
        design.data *= (term_actions < 0) | (
            term_actions == np.repeat(self._actions, np.diff(design.indptr))
        )
        design.eliminate_zeros()
        return on_states, design

    def _products(self, left: "scipy.sparse.csr_array", right: "scipy.sparse.csr_array") -> Tensor:
        """leftᵀ W right as a dense matrix, where W holds the pairs' weights."""
        weighted = right.copy()
        weighted.data *= np.repeat(self._pair_weights, np.diff(right.indptr))
        return torch.from_numpy((left.T.tocsr() @ weighted).toarray()).double()

    def _use(
        self,
        terms: list[Term],
        on_states: "scipy.sparse.csr_array",
        design: "scipy.sparse.csr_array",
        gram: Tensor,
    ) -> None:
        """Adopt `terms`, with their columns and Gram matrix, and factor that."""
        self.terms, self._on_states, self._design, self._gram = terms, on_states, design, gram
        self._factor = torch.linalg.cholesky(gram + _TERM_RIDGE * torch.eye(len(terms)))
        term_actions = torch.tensor([term.action for term in terms]).view(-1, 1)
        self._applies = (term_actions < 0) | (term_actions == torch.arange(self.shape[1]))


def _forward_selection(
    gram: np.ndarray, sums: np.ndarray, threshold: float, most: int
) -> list[int]:
    """Choose columns one by one, while the best lowers the squared error by over `threshold`."""
    norms, pivots = gram.diagonal().copy(), np.zeros((most, len(sums)))
    chosen: list[int] = []
    for turn in range(most):
        gains = sums**2 / norms.clip(1e-6)
        gains[chosen] = 0
        best = int(gains.argmax())
        if gains[best] <= threshold:
            break
        chosen.append(best)
        pivots[turn] = (gram[best] - pivots[:turn, best] @ pivots[:turn]) / norms[best] ** 0.5
        sums = sums - pivots[turn] * sums[best] / norms[best] ** 0.5
        norms = norms - pivots[turn] ** 2
    return chosen


def as_sparse(values: Tensor) -> "scipy.sparse.csr_array":
    """[n, d], on the CPU. It is several times as quick as SciPy's own conversion."""
    flat = values.contiguous().numpy().ravel()
    places, (rows, width) = (flat != 0).nonzero()[0], values.shape
    edges = places.searchsorted(torch.arange(rows + 1).numpy() * width).astype("int32")
    return scipy.sparse.csr_array(
        (flat[places], (places % width).astype("int32"), edges), (rows, width)
    )


class SparseReader:
    """Reads a dataset through `encoder` into sparse states, featurizing each distinct one once."""

    def __init__(self, encoder: Encoder, actions: int, terms: ActionTerms | None = None) -> None:
        # Centred copies are functions of the image, so the image alone identifies a state.
        self._expand = encoder.expand if isinstance(encoder, Centred) else lambda inputs: inputs
        self._encoder = encoder.inputs if isinstance(encoder, Centred) else encoder
        self._index = StateIndex(actions, terms)
        self._inputs: list[scipy.sparse.csr_array] = []
        self._rows: list[Rows] = []

    def regressor(self, dataset: Dataset, terms: list[Term]) -> GrownRidge:
        """The regression of all steps' transitions on `terms`."""
        if dataset.masked != self._index.masked:
            self._index = StateIndex(self._index.num_actions, self._index.next_actions.terms, True)
            self._inputs, self._rows = [], []
        index = self._index
        for piece in dataset.pieces[len(self._rows) :]:
            chunks = (chunk for seen in piece.frames.chunks() for chunk in seen.split(_CHUNK))
            self._rows.append(index.rows(piece, torch.cat([*map(self._numbered, chunks)])))
        self._inputs = [scipy.sparse.vstack(self._inputs, "csr")]
        seen = SparseStates(self._inputs[0], index.keys, self._encoder.width)
        rows = Rows.joined(*self._rows)
        regressor = GrownRidge(seen, rows, index.num_actions, terms, index.next_actions)
        regressor.successors = dataset.successors()
        return regressor

    @torch.no_grad()
    def _numbered(self, observations: Tensor) -> Tensor:
        """[n]: each observation's state number. The inputs of new states are stored."""
        vectors = finite(self._encoder(observations.to(self._encoder.device), 0).float())
        states, fresh = self._index.add(fingerprints(vectors).cpu())
        if len(fresh):
            self._inputs.append(as_sparse(self._expand(vectors[fresh]).cpu()))
        return states
