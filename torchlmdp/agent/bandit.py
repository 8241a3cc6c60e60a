"""A contextual bandit that fits from sums, so that a call costs the same at any age."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.agent.basis import Basis, BasisEncoder, EncodedRows, Inputs
from torchlmdp.agent.changes import RecentErrors
from torchlmdp.agent.entries import Entries
from torchlmdp.agent.exploration import ThompsonShares, drawn
from torchlmdp.agent.posterior import Posterior
from torchlmdp.agent.review import by_action, revised
from torchlmdp.agent.table import Table, TableBeside, table_keys
from torchlmdp.algorithms.auto import choose
from torchlmdp.data.dataset import Transitions
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.heads.elliptical import EllipticalBonus
from torchlmdp.heads.values import FittedQ
from torchlmdp.logs.outliers import bounded_rewards
from torchlmdp.memory import CHUNK_ENTRIES, require_memory
from torchlmdp.policies.greedy import ValuePolicy

_GROWTH, _LONGEST_WAIT = 0.15, 256  # It fits again after this share of its rows, or so many.
_PAGE = 2048  # Rows. It reviews its basis as its rows double, and then once a page.
_PAGES = 32  # That it holds, to fill the sums of a new basis, or fewer if rows are wide.
_REVIEWED = 2  # The latest pages, which a review reads and which fill those sums at once.
_ROWS_PER_WEIGHT = 4  # Of the linear fit, before any curve may join it.
_CURIOSITY = 16  # How much more often an action is tried while it is owed trials.
_LEAST_ROOM, _MOST_ROOM = 8, 128  # For inputs. Many actions leave less, as each has a Gram matrix.

Page = tuple[np.ndarray, np.ndarray, np.ndarray]  # Flat observations, actions and rewards.
_PARTS = {"_fit": Posterior, "_recent": RecentErrors, "_table": Table, "_shares": ThompsonShares}


class Bandit:
    """A `Posterior` of the reward on a `Basis` that it revises, and perhaps a `Table` beside it.

    When its `RecentErrors` show a change, it starts again from the rows since then. Public methods
    return a new bandit, which shares arrays with the old one, so none is ever changed in place.

    Each listed action has a regression of its own, which is a block. There is one block for all
    actions if they have entries, or if the bandit reads the observation `by_rows`, one for each.
    """

    _recent: RecentErrors
    _behind: int  # How many of the first pages the sums still lack.
    player = None  # No plan of its is on trial.

    @staticmethod
    def suits(spec: EnvSpec) -> bool:
        """Whether there is one step and no image. Terms have no table, so must leave it room."""
        space = spec.observation
        categories = float((space.high - space.low + 1)[space.categorical].sum())
        fits = spec.terms is None or _room(1, spec.terms.count) >= max(categories, _LEAST_ROOM)
        return spec.horizon == 1 and fits and choose(spec).algo in ("sparse_discounted", "lsvi_ucb")

    def __init__(self, spec: EnvSpec, seed: int, by_rows: bool = False) -> None:
        self.spec, self._seed, self._by_rows = spec, seed, by_rows
        self._entries = None if spec.terms is None else Entries.of(spec.terms)
        blocks, copies = self._shape
        _require_room(blocks, _LEAST_ROOM)
        constant = Inputs.of(self._space, np.zeros((1, self._space.size), bool), 1, [])
        self._basis = Basis(constant, np.zeros((0, 2), int), np.zeros((1, 0), np.float32))
        whitener = np.tile(np.eye(copies, dtype=np.float32), (blocks, 1, 1))
        self._fit = Posterior(0 * whitener[:, 0], whitener, *np.ones((2, copies)))
        self._table: Table | None = None
        self._pages: list[Page] = []
        self._rewards = np.zeros(0)  # Those of the pages, as they count.
        self._shares = ThompsonShares(np.zeros(1))
        self._owed = np.zeros(blocks, int)  # Trials, to see whether an action's windfall recurs.
        self._age = self._due = self._reviews = 0  # Its age counts the rows since any change.
        self._played = 0  # Rows since the last log or new actions, which leave it much to try.
        self._changed, self.loss = False, 0.0  # Its squared errors, on rows before it learned them.
        self._refill()

    @property
    def _shape(self) -> tuple[int, int]:
        """The number of blocks, and that of the copies of the basis in each."""
        if self._entries is not None:
            return 1, self._entries.contrasts.shape[1]
        return 1 if self._by_rows else self.spec.num_actions, 1

    @property
    def _space(self) -> ObservationSpec:
        """What its basis reads."""
        return _one_row(self.spec.observation) if self._by_rows else self.spec.observation

    def act(
        self, batch: np.ndarray, legal: np.ndarray | None, uniforms: np.ndarray, turns: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """An action for each observation, and its probability or density."""
        if (
            count := len(batch)
        ) > _LONGEST_WAIT:  # The work on each row takes far more memory than the row does.
            parts = slice(count // 2), slice(count // 2, None)
            masks = [legal if legal is None else legal[part] for part in parts]
            halves = zip(parts, masks, strict=True)
            return _joined([self.act(batch[x], mask, uniforms[x], turns) for x, mask in halves])
        seen = batch.reshape(-1, batch.shape[-1]) if self._by_rows else batch.reshape(count, -1)
        if self._entries is not None:
            return self._entries.drawn(self._fit, self._shares, self._basis(seen), legal, uniforms)
        values, leverages = self._fit.read(self._basis(seen))
        if self._table is not None:
            corrections, more = self._table.read(seen)
            values, leverages = values + corrections, leverages + more
        odds = self._shares(values.reshape(count, -1), leverages.reshape(count, -1), legal)
        return drawn(odds, uniforms)

    def is_due(self, ledger: Any, fresh: Any, episodes: int, closing: bool) -> bool:
        known = min(self._age, self._played)
        return episodes >= min(max(_GROWTH * known, len(self._sums) / 2), _LONGEST_WAIT)

    def learned(self, spec: EnvSpec, chunk: Transitions, *_: Any) -> "Bandit":
        """After the rows of `chunk`, which it played."""
        twin = copy.copy(self._with_terms(spec))
        twin.spec, twin._played = spec, twin._played + len(chunk)
        twin._learn(*twin._page(chunk))
        twin._trim()
        return twin

    def studied(self, spec: EnvSpec, chunks: Sequence[Transitions], *_: Any) -> "Bandit":
        """After the rows of a log. Their order may mean nothing, so none counts as outdated."""
        return self._with_terms(spec)._after(spec, _joined([*map(self._page, chunks)]))

    def _with_terms(self, spec: EnvSpec) -> "Bandit":
        """Itself, unless the terms of `spec` have moved: then one that has studied its pages."""
        former, terms = self.spec.terms, spec.terms
        if former is None or terms is None or former.values.equal(terms.values):
            return self
        twin = Bandit(spec, self._seed)
        if not self._pages:
            return twin
        (seen, actions, rewards), twin._changed = _joined(self._pages), self._changed
        actions = terms.taking(torch.from_numpy(actions), former).numpy()
        return twin._after(spec, (seen, actions, rewards))

    def _after(self, spec: EnvSpec, rows: Page) -> "Bandit":
        twin = copy.copy(self)
        twin.spec, order = spec, np.random.default_rng(self._seed).permutation(len(rows[0]))
        twin._hold(*(column[order] for column in rows))
        for _pass in range(twin._age.bit_length()):  # As many reviews as playing them would give.
            twin._review(always=True)
        while twin._behind:
            twin._catch_up()
        twin._solve()
        noise, settled = (twin._table or twin._fit).noise, twin._fit.settled
        twin._played = 0
        twin.loss += noise * (len(order) + settled)  # Akaike's estimate of it.
        twin._trim()
        return twin

    def widened(self, spec: EnvSpec) -> "Bandit":
        """With the further actions of `spec`, of which it knows nothing."""
        _require_room(spec.num_actions, self._basis.width)
        if not self._pages:
            return Bandit(spec, self._seed)
        twin, added = copy.copy(self), (0, spec.num_actions - self.spec.num_actions)
        twin.spec, twin._played = spec, 0
        twin._sums = np.pad(self._sums, [added, (0, 0), (0, 0)])
        twin._owed, twice = np.pad(self._owed, added), [(0, 0), (0, 2 * added[1]), (0, 0)]
        twin._recent = RecentErrors(*(np.pad(each, twice) for each in self._recent))
        if (table := self._table) is not None:
            sums, counts = (np.pad(each, [(0, 0), added]) for each in (table.sums, table.counts))
            twin._table = table._replace(sums=sums, counts=counts)
        twin._solve()
        twin._trim()
        return twin

    def _page(self, chunk: Transitions) -> Page:
        seen, actions = chunk.observations.numpy(), chunk.positions.numpy()
        if self._by_rows:
            seen, actions = seen[np.arange(len(seen)), actions], 0 * actions
        return seen.reshape(len(seen), -1), actions, chunk.rewards.numpy()

    def _design(self, seen: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each decision's row in its regression, and the block of that."""
        if self._entries is None:
            return self._basis(seen), actions
        return self._entries.rows(self._basis(seen), actions), np.zeros(len(seen), int)

    def _learn(self, seen: np.ndarray, actions: np.ndarray, paid: np.ndarray) -> None:
        former, (features, blocks) = self._rewards, self._design(seen, actions)
        self._hold(seen, actions, paid)
        rewards, given = self._rewards[len(former) :], self._given()[: len(former)]
        values = features @ self._fit.weights.T
        trials = values.argmax(1) != blocks
        self._owed = np.maximum(self._owed - np.bincount(blocks[trials], None, len(self._owed)), 0)
        self._owed[blocks[trials & (paid > rewards)]] = _LONGEST_WAIT
        errors, corrections = self._absorb(seen, features, blocks, rewards)
        self.loss += float(errors @ errors)
        if ((former == given) != (self._rewards[: len(former)] == given)).any():
            self._refill()  # An earlier reward has proved an outlier, or no outlier.
        elif self._behind and self._age < self._due:  # A review is work enough for one call.
            self._catch_up()
        self._solve()
        errors = self._errors(rewards, self._fit.predicted(features, blocks)) - corrections
        count, total, squares = self._sums[:, [0, 0, -1], [0, -1, -1]].T
        count = count.clip(1)
        own = (squares - total**2 / count) / count  # Rare prizes make one action vary more.
        errors = errors / np.maximum(own, self._fit.variance)[blocks] ** 0.5
        self._recent = self._recent.adding(features, blocks, trials, errors)
        if (since := self._recent.since_change()) is not None and since < self._age:
            kept = self._latest(since)
            self._pages, self._age, self._due, self._changed = [], 0, 2 * since, True
            self._hold(*kept)
            self._refill()
            self._solve()
        if self._age >= self._due:
            self._review(always=self._age <= _REVIEWED * _PAGE)

    def _hold(self, *rows: Any) -> None:
        """Append rows to the pages."""
        rest = _joined([*self._pages[-1:], rows])
        starts = range(0, len(rest[0]), _PAGE)
        self._pages = self._pages[:-1] + [tuple(x[at : at + _PAGE] for x in rest) for at in starts]
        self._age, self._rewards = self._age + len(rows[0]), bounded_rewards(self._given())

    def _latest(self, count: int) -> Page:
        """So many rows, or all that it holds."""
        parts: list[Any] = []
        for page in reversed(self._pages):
            if count > 0:
                parts, count = [tuple(x[-count:] for x in page), *parts], count - len(page[0])
        return _joined(parts)

    def _given(self) -> np.ndarray:
        return np.concatenate([rewards for *_, rewards in self._pages])

    def _trim(self) -> None:
        """Drop the oldest pages, whose rows stay in the sums, and get ready to act."""
        affordable = _PAGES * CHUNK_ENTRIES // (2 * _PAGE * self._pages[0][0].shape[1])
        surplus = max(0, len(self._pages) - min(_PAGES, max(affordable, _REVIEWED)))
        self._pages, self._rewards = self._pages[surplus:], self._rewards[surplus * _PAGE :]
        self._behind, maturity = max(0, self._behind - surplus), self._age / (self._age + _PAGE)
        rising = maturity * self._recent.rising(self._basis.inputs.indicator.nonzero()[0])
        rising = np.maximum(rising, _CURIOSITY * (self._owed > 0))
        noise = (self._table or self._fit).noise
        self._shares = ThompsonShares.of(self._fit, noise, float(self._rewards.min()), rising)

    def _refill(self) -> None:
        """Make the sums anew from the latest pages. Each later fit adds an earlier one."""
        blocks, width = self._shape[0], self._shape[1] * self._basis.width
        self._sums = np.zeros((blocks, width + 1, width + 1))
        self._recent, self._behind = RecentErrors.none(blocks, width), len(self._pages)
        self._table = self._table and Table.empty(self._table.keys, blocks, self._table.ridge)
        for _ in self._pages[-_REVIEWED:]:
            self._catch_up()

    def _catch_up(self) -> None:
        self._behind -= 1
        seen, actions, _ = self._pages[self._behind]
        rewards = self._rewards[self._behind * _PAGE :][:_PAGE]
        self._absorb(seen, *self._design(seen, actions), rewards)

    def _absorb(
        self, seen: np.ndarray, features: np.ndarray, blocks: np.ndarray, rewards: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add rows to the table and the sums. Returns their errors, and what the table explains."""
        predicted = self._fit.predicted(features, blocks)
        errors, corrections = self._errors(rewards, predicted), np.zeros(1)
        if self._table is not None:
            self._table, corrections = self._table.adding(seen, blocks, errors)
        targets = predicted + errors - corrections
        rows, self._sums = np.column_stack([features, targets]), self._sums.copy()
        for block, own in by_action(blocks).items():
            self._sums[block] += (part := rows[own]).T.dot(part)
        # An error that is forgiven still counts as noise, or the weights would grow without end.
        self._sums[0, -1, -1] += np.square(rewards - predicted - errors).sum()
        return errors - corrections, corrections

    def _errors(self, rewards: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """A prediction beyond the least or the greatest reward is right about it, as in a hinge."""
        errors, low, high = rewards - predicted, self._rewards.min(), self._rewards.max()
        return errors * ((rewards != np.where(errors > 0, low, high)) | (low == high))

    def _solve(self, ridges: np.ndarray | None = None) -> None:
        ridges, head = self._fit.ridges if ridges is None else ridges, vars(self).get("_head")
        blocks, width = self._sums[:, 1:].shape[:2]
        if head is None or (head.blocks, head.dim) != (blocks, width):
            self._head = EllipticalBonus(width, blocks=blocks)
        kinds = np.resize(self._basis.kinds, width)
        self._fit = Posterior.of(self._sums, ridges, kinds, self._head)
        self._table = self._table and self._table.fitted(self._fit.variance)

    def _review(self, always: bool) -> None:
        """Revise the basis and the table. Unless `always`, only a real change costs the sums."""
        former, fit, space, (blocks, copies) = self._basis, self._fit, self._space, self._shape
        affordable = _REVIEWED * CHUNK_ENTRIES // space.size
        seen, actions, _ = self._latest(min(max(affordable, _PAGE), _REVIEWED * _PAGE))
        predicted = fit.predicted(*self._design(seen, actions))
        if actions.ndim == 2:  # The entries take turns, and rows are grouped by the nearest level.
            actions = np.rint(actions[:, self._reviews % actions.shape[1]]).astype(int)
        rows = seen, actions, self._errors(self._rewards[-len(seen) :], predicted)
        room = min(max(_room(blocks, copies), _LEAST_ROOM), _MOST_ROOM)
        # Wide rows are reviewed a slice at a time, and so much more often.
        slices = math.ceil(seen.size / CHUNK_ENTRIES)
        entries = np.array_split(np.arange(space.size), slices)[self._reviews % slices]
        self._reviews += 1
        random = np.random.default_rng([self._seed, self._reviews])
        curves = self._age > _ROWS_PER_WEIGHT * blocks * copies * len(former.rates)
        curves &= not self._behind  # Or a stream of small gains would keep old rows out for good.
        strengths = fit.strengths.reshape(copies, -1).max(0)
        basis, places = revised(former, strengths, space, entries, rows, room, curves, random)
        keys = [] if self._table is None else self._table.keys.tolist()
        joining = places[: len(basis.rates)].min() < 0  # New inputs may well explain the errors.
        self._due = self._age + min(self._age, _PAGE) // (slices + int(joining))
        if not (joining or self.spec.terms) and keys != (keys := table_keys(space, rows, room)):
            self._table, always = Table.empty(np.array(keys), blocks) if keys else None, True
        if (
            always
            or basis.width != former.width
            or places.min() < 0
            or former.inputs.is_off(basis.inputs)
        ):
            usual = np.exp(np.log(fit.ridges).mean()) if former.width > 1 else basis.width
            places = np.where(places < 0, -1, places + former.width * np.arange(copies)[:, None])
            weights = np.pad(fit.weights, [(0, 0), (0, 1)])[:, places.ravel()]
            self._basis, self._fit = basis, fit._replace(weights=weights)
            self._refill()
            self._solve(np.append(fit.ridges, usual)[places.ravel()])

    def policy(self, spec: EnvSpec) -> ValuePolicy:
        table, weights = self._table, self._fit.weights.astype(float).reshape(-1, self._basis.width)
        weights = weights if self._entries is None else self._entries.contrasts @ weights
        weights = np.pad(weights, [(0, 0), (0, 1)], constant_values=self._fit.mean)
        keys = torch.tensor([] if table is None else table.keys.tolist()).long()
        space = self._space if self._by_rows else spec.observation
        encoder = BasisEncoder(space, _converted(self._basis, torch.tensor), keys)
        featurizer = (EncodedRows if self._by_rows else Crossed)(encoder, spec.num_actions)
        head: Any = FittedQ(weights=torch.from_numpy(weights))
        head = head if table is None else TableBeside(head, table.head(), len(keys))
        return ValuePolicy(spec, featurizer, [head])

    def choices(self) -> list[str]:
        (inputs, pairs, rates), space = self._basis, self._space
        kept = f"It kept {len({*inputs.entries[1:]}):,} of {space.size:,} inputs."
        extra = f"with {len(pairs)} products and {rates.shape[1]} Fourier features of them"
        found = [
            f"{kept} Values are linear in them{f', {extra}' * (self._basis.width > len(rates))}."
        ]
        if self._by_rows:
            found += ["Each action is valued by its own row of the observation."]
        if self._table is not None:
            names = ", ".join(np.array(space.names)[self._table.keys])
            found += [f"A table of {names} corrects them."]
        if self._changed:
            found += [f"The world has changed, so it goes by the last {self._age:,} rewards."]
        return found

    @property
    def state(self) -> dict[str, Any]:
        """All that it needs to go on, as tensors and plain values."""
        derived = "spec", "_head", "_entries"
        own = {name: part for name, part in vars(self).items() if name not in derived}
        return _converted(own, torch.tensor)

    @staticmethod
    def restored(spec: EnvSpec, state: dict[str, Any]) -> "Bandit":
        """The inverse of `state`."""
        bandit, state = Bandit(spec, 0), _converted(state, Tensor.numpy)
        inputs, *rest = state["_basis"]
        parts = {name: state[name] and kind(*state[name]) for name, kind in _PARTS.items()}
        vars(bandit).update(state | parts, _basis=Basis(Inputs(*inputs), *rest))
        return bandit


class Readings:
    """Two bandits, for an observation that may or may not be a row for each action.

    Both learn from every reward. The one that has predicted better answers all other calls.
    """

    def __init__(self, bandits: Sequence[Bandit]) -> None:
        self._bandits = bandits

    def __getattr__(self, name: str) -> Any:
        return getattr(min(self._bandits, key=lambda each: each.loss), name)

    def learned(self, *arguments: Any) -> "Readings":
        return Readings([each.learned(*arguments) for each in self._bandits])

    def studied(self, *arguments: Any) -> "Readings":
        return Readings([each.studied(*arguments) for each in self._bandits])

    @property
    def state(self) -> dict[str, Any]:
        return {"readings": [each.state for each in self._bandits]}


def _room(blocks: int, copies: int) -> int:
    """How many inputs keep the Gram matrices quick to solve. A large one costs its width cubed."""
    return math.isqrt(CHUNK_ENTRIES // 2 // max(blocks, 2)) // copies


def _require_room(actions: int, width: int) -> None:
    copies = 8 * 8  # In bytes, of each entry of the Gram matrices while they are solved.
    job = f"A bandit of {actions:,} actions"
    require_memory(copies * actions * width**2, job, "Offer fewer, or describe each by a row.")


def _one_row(space: ObservationSpec) -> ObservationSpec:
    """The layout that holds any row of the two-dimensional `space`."""
    low, high, counted = (x.view(*space.shape) for x in (space.low, space.high, space.categorical))
    shape, bounds = [space.shape[1]], (low.amin(0), high.amax(0), counted.all(0))
    return ObservationSpec(shape, space.dtype, *bounds, [()], shape)


def _joined(pages: Sequence[Any]) -> Any:
    return tuple(map(np.concatenate, zip(*pages, strict=True)))


def _converted(value: Any, convert: Any) -> Any:
    """Nested lists and dicts of `value`, with each array or tensor converted."""
    if isinstance(value, dict):
        return {key: _converted(part, convert) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(part, convert) for part in value]
    return convert(value) if isinstance(value, np.ndarray | Tensor) else value
