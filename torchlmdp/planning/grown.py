"""Ridge regression on conjunctions, which are added greedily to explain its residuals."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.state_index import StateIndex
from torchlmdp.envs.actions import ActionTerms
from torchlmdp.features.base import Encoder, finite
from torchlmdp.features.centred import Centred
from torchlmdp.features.grown import held, listed
from torchlmdp.features.selected import Distinct, fingerprints
from torchlmdp.heads.grown import GrownQ
from torchlmdp.heads.linear import Corrected
from torchlmdp.heads.regression import Fit, Linear, NextActions, Table
from torchlmdp.heads.values import Confidence
from torchlmdp.matrices.rows import Rows
from torchlmdp.memory import CHUNK_ENTRIES, chunked
from torchlmdp.selection.conjunction_search import Conjunction, Truths, best_products, joined
from torchlmdp.selection.standardised import EXPLAINED

_SCORED_PAIRS = 2**13  # Candidates are found on a sample of so many, and chosen on all the data.
_CANDIDATES = 512

Sparse: TypeAlias = "scipy.sparse.csr_array"


class Rule(NamedTuple):
    """A conjunction that counts for one `action`, or for all if that is −1."""

    conjunction: Conjunction
    action: int


class SparseStates(NamedTuple):
    """m distinct states: their `inputs` [m, d], and `hashes` [m] of the first `known_by` inputs."""

    inputs: Sparse
    hashes: Tensor
    known_by: int


class GrownRidge(Corrected):
    """Ridge regression on `rules`, corrected by a table of the states that were `seen`.

    It works on the CPU, in sparse matrices.
    """

    general: "_RuleRidge"

    def __init__(
        self, seen: SparseStates, rows: Rows, actions: int, rules: list[Rule], arrivals: NextActions
    ) -> None:
        shape, self._known_by = (len(seen.hashes), actions), seen.known_by
        table = Table(rows, shape, 1 / 3, arrivals, seen.hashes)
        super().__init__(table, lambda pairs: _RuleRidge(seen.inputs, pairs, shape, rules))

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        weights, corrections = self.parts(fit.weights)
        hashes, table, leverages = self.table.listed(corrections).values()
        table = table + confidence.bonus(leverages) + fit.offset
        conjunctions = [rule.conjunction for rule in self.general.rules]
        tests = listed(conjunctions, max(map(len, conjunctions), default=0))
        by_action = self.general.by_action(weights).float()
        return GrownQ(tests, by_action, Distinct(hashes), table.float(), self._known_by)

    def evaluate(self, frozen: Any) -> Tensor:
        corrections = frozen.table[frozen.seen.place(self.table.states.to(frozen.table.device))]
        truths = self.general.truths.of(held(frozen.tests.cpu()))
        return (
            corrections.cpu() + torch.from_numpy(truths @ frozen.weights.cpu().numpy())
        ).double()

    def grow(
        self, fit: Fit, most: int, depth: int, random: np.random.Generator, worth: float = 4.0
    ) -> list[Rule]:
        """Add the rules that best explain what `fit` leaves to the table, and drop weak ones.

        A new rule must lower the squared error by `worth` times the variance of one residual, and
        an old one by an eighth of that. At most `most` remain, of up to `depth` tests each.
        """
        general, (weights, corrections) = self.general, self.parts(fit.weights)
        residuals = general.taken(corrections / (1 - self.ridge * self.leverages)).float().numpy()
        threshold = worth * float(np.mean(general.counts * residuals**2))
        if threshold and (fresh := general.candidates(residuals, depth, random)):
            general.exchange(fresh, weights, residuals, threshold, most)
        return general.rules


class _RuleRidge(Linear):
    """The regression of distinct pairs of a state and an action on `rules`."""

    ridge = 2.0

    def __init__(
        self, inputs: Sparse, rows: Rows, shape: tuple[int, int], rules: list[Rule]
    ) -> None:
        self.rows, self.shape, self.truths, self._inputs = rows, shape, Truths(inputs), inputs
        self._states, self._actions = np.divmod(rows.pairs.numpy(), shape[1])
        self.counts = rows.counts.float().numpy()
        on_states, design = self._columns(rules)
        self._use(rules, on_states, design, self._products(design, design))

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        moments = torch.from_numpy(self._design.T @ self.taken(sums).float().numpy()).double()
        return torch.cholesky_solve(moments[:, None], self._factor)[:, 0]

    def values(self, weights: Tensor) -> Tensor:
        return torch.from_numpy(self._on_states @ self.by_action(weights).float().numpy()).double()

    def by_action(self, weights: Tensor) -> Tensor:
        """[k, A]: each rule's weight for each action."""
        return weights[:, None] * self._applies

    def exchange(
        self, fresh: list[Rule], weights: Tensor, residuals: np.ndarray, threshold: float, most: int
    ) -> None:
        """Add the best of the `fresh` rules, and drop those whose `weights` are weak."""
        on_states, design = self._columns(fresh)
        cross, fresh_gram = self._products(self._design, design), self._products(design, design)
        whitened = torch.linalg.solve_triangular(self._factor, cross, upper=False).float()
        schur = fresh_gram - (whitened.mT @ whitened).double() + self.ridge * torch.eye(len(fresh))
        sums = torch.from_numpy(design.T @ (self.counts * residuals)).double()
        added = _forward_selection(
            schur.numpy(), sums.numpy(), threshold, min(len(fresh), most) // 3 + 1
        )

        gains = weights.square() / torch.cholesky_inverse(self._factor).diagonal()
        best = gains.argsort(descending=True, stable=True)[: most - len(added)]
        kept = best[gains[best] > threshold / 8].sort().values.tolist()
        rules, chosen = [*self.rules, *fresh], kept + [len(self.rules) + index for index in added]
        gram = torch.cat([torch.cat([self._gram, cross], 1), torch.cat([cross.T, fresh_gram], 1)])
        self._use(
            [rules[index] for index in chosen],
            scipy.sparse.hstack([self._on_states[:, kept], on_states[:, added]], "csr"),
            scipy.sparse.hstack([self._design[:, kept], design[:, added]], "csr"),
            gram[chosen][:, chosen],
        )

    def candidates(
        self, residuals: np.ndarray, depth: int, random: np.random.Generator
    ) -> list[Rule]:
        """The new rules that best match `residuals`: each extends a conjunction by one test."""
        # Importance sampling: pairs with large residuals are drawn more often, and weigh less.
        sizes = np.abs(residuals) + np.abs(residuals).mean()
        inputs = self._inputs
        wanted = min(_SCORED_PAIRS, CHUNK_ENTRIES * inputs.shape[0] / max(inputs.nnz, 1))
        probabilities = np.minimum(1, wanted * sizes / sizes.sum())
        rows = np.flatnonzero(random.random(len(probabilities)) < probabilities)
        places = {
            conjunction: index
            for index, (conjunction, _) in enumerate(self.rules)
            if len(conjunction) < depth
        }
        parents, states = [(), *places], self._states[rows]
        always = scipy.sparse.csr_array(np.ones((len(rows), 1), np.float32))
        sample = Truths(inputs[states])
        found = best_products(
            scipy.sparse.hstack([always, self._on_states[states][:, list(places.values())]], "csr"),
            sample.of(sample.literals),
            residuals[rows],
            (self.counts / probabilities)[rows],
            self._actions[rows],
            _CANDIDATES,
        )
        tests, known = sample.literals, set(self.rules)
        rules = (
            Rule(joined(parents[parent], tests[test]), action) for parent, test, action in found
        )
        return [rule for rule in dict.fromkeys(rules) if rule not in known]

    def _columns(self, rules: list[Rule]) -> tuple[Sparse, Sparse]:
        """Where the rules hold: among the states, and among the pairs that were seen."""
        on_states = self.truths.of([rule.conjunction for rule in rules])
        design = on_states[self._states]
        rule_actions = np.array([rule.action for rule in rules], np.int32)[design.indices]
        design.data *= (rule_actions < 0) | (
            rule_actions == np.repeat(self._actions, np.diff(design.indptr))
        )
        design.eliminate_zeros()
        return on_states, design

    def _products(self, left: Sparse, right: Sparse) -> Tensor:
        """leftᵀ W right as a dense matrix, where W holds the pairs' weights."""
        weighted = right.copy()
        weighted.data *= np.repeat(self.counts, np.diff(right.indptr))
        return torch.from_numpy((left.T.tocsr() @ weighted).toarray()).double()

    def _use(self, rules: list[Rule], on_states: Sparse, design: Sparse, gram: Tensor) -> None:
        """Adopt `rules`, with their columns and Gram matrix, and factor that."""
        self.rules, self._on_states, self._design, self._gram = rules, on_states, design, gram
        self._factor = torch.linalg.cholesky(gram + self.ridge * torch.eye(len(rules)))
        rule_actions = torch.tensor([rule.action for rule in rules]).view(-1, 1)
        self._applies = (rule_actions < 0) | (rule_actions == torch.arange(self.shape[1]))


def _forward_selection(
    gram: np.ndarray, sums: np.ndarray, threshold: float, most: int
) -> list[int]:
    """Choose columns one by one, while the best lowers the squared error by over `threshold`."""
    norms, pivots = gram.diagonal().copy(), np.zeros((most, len(sums)))
    chosen: list[int] = []
    for count in range(most):
        gains = sums**2 / norms.clip(EXPLAINED)
        gains[chosen] = 0
        best = int(gains.argmax())
        if gains[best] <= threshold:
            break
        chosen.append(best)
        pivots[count] = (gram[best] - pivots[:count, best] @ pivots[:count]) / norms[best] ** 0.5
        sums = sums - pivots[count] * sums[best] / norms[best] ** 0.5
        norms = norms - pivots[count] ** 2
    return chosen


def as_sparse(values: Tensor) -> Sparse:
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
        self._index, self._width = StateIndex(actions, terms), encoder.width
        self._inputs: list[Sparse] = []
        self._rows: list[Rows] = []

    def regressor(self, dataset: Dataset, rules: list[Rule]) -> GrownRidge:
        """The regression of all steps' transitions on `rules`."""
        index = self._index
        for chunk in dataset.chunks[len(self._rows) :]:
            batches = (x for seen in chunk.frames.batches() for x in chunked(seen, self._width))
            self._rows.append(index.rows(chunk, torch.cat([*map(self._numbered, batches)])))
        self._inputs = [scipy.sparse.vstack(self._inputs, "csr")]
        seen = SparseStates(self._inputs[0], index.keys, self._encoder.width)
        rows = Rows.joined(*self._rows)
        regressor = GrownRidge(seen, rows, index.num_actions, rules, index.next_actions)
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
