"""A contextual bandit that fits from sums, so that a call costs the same at any age."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.agent.basis import Basis, BasisEncoder, Inputs
from torchlmdp.agent.changes import RecentErrors
from torchlmdp.agent.exploration import ThompsonShares, drawn
from torchlmdp.agent.posterior import Posterior
from torchlmdp.agent.review import by_action, revised
from torchlmdp.agent.table import Table, TableBeside, table_keys
from torchlmdp.algorithms.auto import choose
from torchlmdp.data.dataset import Transitions
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.heads.elliptical import EllipticalBonus
from torchlmdp.heads.values import FittedQ
from torchlmdp.logs.outliers import bounded_rewards
from torchlmdp.memory import CHUNK_ENTRIES, require_memory
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import rebuild

_GROWTH, _LONGEST_WAIT = 0.15, 256  # It fits again after this share of its rows, or so many.
_PAGE = 2048  # Rows. It reviews its basis as its rows double, and then once a page.
_PAGES = 32  # That it holds, to fill the sums of a new basis, or fewer if rows are wide.
_REVIEWED = 3  # The latest pages, which a review reads and which fill those sums at once.
_ROWS_PER_WEIGHT = 4  # Of the linear fit, before any curve may join it.
_LEAST_ROOM, _MOST_ROOM = 8, 128  # For inputs. Many actions leave less, as each has a Gram matrix.

Page = tuple[np.ndarray, np.ndarray, np.ndarray]  # Flat observations, actions and rewards.
_PARTS = {"_fit": Posterior, "_recent": RecentErrors, "_table": Table, "_shares": ThompsonShares}


class Bandit:
    """A `Posterior` of the reward on a `Basis` that it revises, and perhaps a `Table` beside it.

    When its `RecentErrors` show a change, it starts again from the rows since then. Public methods
    return a new bandit, which shares arrays with the old one, so none is ever changed in place.
    """

    _recent: RecentErrors
    _behind: int  # How many of the first pages the sums still lack.
    player = None  # No plan of its is on trial.

    @staticmethod
    def suits(spec: EnvSpec) -> bool:
        """Whether there is one step, with listed actions, and no image or row for each action."""
        rows = list(spec.observation.shape[:-1]) == [spec.num_actions]
        plain = spec.horizon == 1 and spec.terms is None and not rows
        return plain and choose(spec).algo in ("sparse_discounted", "lsvi_ucb")

    def __init__(self, spec: EnvSpec, seed: int) -> None:
        self.spec, self._seed, actions = spec, seed, spec.num_actions
        _require_room(actions, _LEAST_ROOM)
        constant = Inputs.of(
            spec.observation, np.zeros((1, spec.observation.size), bool), 1, []
        ).at([0])
        self._basis = Basis(constant, np.zeros((0, 2), int), np.zeros((1, 0), np.float32))
        ones = np.ones((actions, 1), np.float32)
        self._fit = Posterior(0 * ones, ones[..., None], np.ones(1), np.ones(1))
        self._table: Table | None = None
        self._pages: list[Page] = []
        self._rewards = np.zeros(0)  # Those of the pages, as they count.
        self._shares = ThompsonShares(np.zeros(actions))
        self._age = self._due = self._reviews = 0  # Its age counts the rows since any change.
        self._changed = False
        self._refill()

    def act(
        self, batch: np.ndarray, legal: np.ndarray | None, uniforms: np.ndarray, turns: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """An action for each observation, and its probability."""
        seen = batch.reshape(len(batch), -1)
        values, leverages = self._fit.read(self._basis(seen))
        if self._table is not None:
            corrections, more = self._table.read(seen)
            values, leverages = values + corrections, leverages + more
        return drawn(self._shares(values, leverages, legal), uniforms)

    def is_due(self, ledger: Any, fresh: Any, episodes: int, closing: bool) -> bool:
        return episodes >= min(max(_GROWTH * self._age, len(self._sums) / 2), _LONGEST_WAIT)

    def learned(self, spec: EnvSpec, chunk: Transitions, *_: Any) -> "Bandit":
        """After the rows of `chunk`, which it played."""
        twin = copy.copy(self)
        twin.spec = spec
        twin._learn(*_page(chunk))
        twin._trim()
        return twin

    def studied(self, spec: EnvSpec, chunks: Sequence[Transitions], *_: Any) -> "Bandit":
        """After the rows of a log. Their order may mean nothing, so none counts as outdated."""
        twin, rows = copy.copy(self), _joined([*map(_page, chunks)])
        twin.spec, order = spec, np.random.default_rng(self._seed).permutation(len(rows[0]))
        twin._hold(*(column[order] for column in rows))
        for _pass in range(twin._age.bit_length()):  # As many reviews as playing them would give.
            twin._review(always=True)
        while twin._behind:
            twin._catch_up()
        twin._solve()
        twin._trim()
        return twin

    def widened(self, spec: EnvSpec) -> "Bandit":
        """With the further actions of `spec`, of which it knows nothing."""
        _require_room(spec.num_actions, self._basis.width)
        if not self._pages:
            return Bandit(spec, self._seed)
        twin, added = copy.copy(self), (0, spec.num_actions - self.spec.num_actions)
        twin.spec, twin._sums = spec, np.pad(self._sums, [added, (0, 0), (0, 0)])
        twin._recent = RecentErrors(*(np.pad(x, [(0, 0), added, (0, 0)]) for x in self._recent))
        if (table := self._table) is not None:
            sums, counts = (np.pad(each, [(0, 0), added]) for each in (table.sums, table.counts))
            twin._table = table._replace(sums=sums, counts=counts)
        twin._solve()
        twin._trim()
        return twin

    def _learn(self, seen: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        former, features = self._rewards, self._basis(seen)
        self._hold(seen, actions, rewards)
        rewards, given = self._rewards[len(former) :], self._given()[: len(former)]
        corrections = self._absorb(seen, features, actions, rewards)
        if ((former == given) != (self._rewards[: len(former)] == given)).any():
            self._refill()  # An earlier reward has proved an outlier, or no outlier.
        elif self._behind:
            self._catch_up()
        self._solve()
        errors = self._errors(rewards, self._fit.predicted(features, actions)) - corrections
        self._recent = self._recent.adding(features, actions, errors / self._fit.variance**0.5)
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
        affordable = _PAGES * CHUNK_ENTRIES // (2 * _PAGE * self.spec.observation.size)
        surplus = max(0, len(self._pages) - min(_PAGES, max(affordable, _REVIEWED)))
        self._pages, self._rewards = self._pages[surplus:], self._rewards[surplus * _PAGE :]
        self._behind, maturity = max(0, self._behind - surplus), self._age / (self._age + _PAGE)
        noise, rising = (self._table or self._fit).noise, maturity * self._recent.rising()
        self._shares = ThompsonShares.of(self._fit, noise, float(self._rewards.min()), rising)

    def _refill(self) -> None:
        """Make the sums anew from the latest pages. Each later fit adds an earlier one."""
        actions, width = self.spec.num_actions, self._basis.width
        self._sums = np.zeros((actions, width + 1, width + 1))
        self._recent, self._behind = RecentErrors.none(actions, width), len(self._pages)
        self._table = self._table and Table.empty(self._table.keys, actions, self._table.ridge)
        for _ in self._pages[-_REVIEWED:]:
            self._catch_up()

    def _catch_up(self) -> None:
        self._behind -= 1
        seen, actions, _ = self._pages[self._behind]
        rewards = self._rewards[self._behind * _PAGE :][:_PAGE]
        self._absorb(seen, self._basis(seen), actions, rewards)

    def _absorb(
        self, seen: np.ndarray, features: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        """Add rows to the table and the sums. Returns what the table explains of each."""
        predicted = self._fit.predicted(features, actions)
        errors, corrections = self._errors(rewards, predicted), np.zeros(1)
        if self._table is not None:
            self._table, corrections = self._table.adding(seen, actions, errors)
        targets = predicted + errors - corrections
        rows, self._sums = np.column_stack([features, targets]), self._sums.copy()
        for action, own in by_action(actions).items():
            self._sums[action] += (part := rows[own]).T.dot(part)
        # An error that is forgiven still counts as noise, or the weights would grow without end.
        self._sums[0, -1, -1] += np.square(rewards - predicted - errors).sum()
        return corrections

    def _errors(self, rewards: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """A prediction beyond the least or the greatest reward is right about it, as in a hinge."""
        errors, low, high = rewards - predicted, self._rewards.min(), self._rewards.max()
        return errors * ((rewards != np.where(errors > 0, low, high)) | (low == high))

    def _solve(self, ridges: np.ndarray | None = None) -> None:
        ridges, head = self._fit.ridges if ridges is None else ridges, vars(self).get("_head")
        if head is None or (head.blocks, head.dim) != (len(self._sums), len(ridges)):
            self._head = EllipticalBonus(len(ridges), blocks=len(self._sums))
        self._fit = Posterior.of(self._sums, ridges, len(self._basis.rates), self._head)
        self._table = self._table and self._table.fitted(self._fit.variance)

    def _review(self, always: bool) -> None:
        """Revise the basis and the table. Unless `always`, only a real change costs the sums."""
        former, fit, space, count = self._basis, self._fit, self.spec.observation, len(self._sums)
        affordable = _REVIEWED * CHUNK_ENTRIES // space.size
        seen, actions, _ = self._latest(min(max(affordable, _PAGE), _REVIEWED * _PAGE))
        predicted = fit.predicted(former(seen), actions)
        rows = seen, actions, self._errors(self._rewards[-len(seen) :], predicted)
        room = min(max(math.isqrt(CHUNK_ENTRIES // 2 // count), _LEAST_ROOM), _MOST_ROOM)
        # Wide rows are reviewed a slice at a time, and so much more often.
        slices = math.ceil(seen.size / CHUNK_ENTRIES)
        entries = np.array_split(np.arange(space.size), slices)[self._reviews % slices]
        self._reviews += 1
        random = np.random.default_rng([self._seed, self._reviews])
        curves = self._age > _ROWS_PER_WEIGHT * count * len(former.rates)
        basis, places = revised(former, fit.strengths, space, entries, rows, room, curves, random)
        keys = [] if self._table is None else self._table.keys.tolist()
        joining = places[: len(basis.rates)].min() < 0  # New inputs may well explain the errors.
        self._due = self._age + min(self._age, _PAGE) // (slices + int(joining))
        if not joining and keys != (keys := table_keys(space, rows, room)):
            self._table, always = Table.empty(np.array(keys), count) if keys else None, True
        if (
            always
            or basis.width != former.width
            or places.min() < 0
            or former.inputs.is_off(basis.inputs)
        ):
            usual = np.exp(np.log(fit.ridges).mean()) if former.width > 1 else basis.width
            weights = np.column_stack([fit.weights, np.zeros(count, np.float32)])[:, places]
            self._basis, self._fit = basis, fit._replace(weights=weights)
            self._refill()
            self._solve(np.append(fit.ridges, usual)[places])

    def policy(self, spec: EnvSpec) -> ValuePolicy:
        table, weights = self._table, np.pad(self._fit.weights.astype(float), [(0, 0), (0, 1)])
        weights[:, -1] = self._fit.mean
        keys = torch.tensor([] if table is None else table.keys.tolist()).long()
        encoder = BasisEncoder(spec.observation, _converted(self._basis, torch.tensor), keys)
        head: Any = FittedQ(weights=torch.from_numpy(weights))
        head = head if table is None else TableBeside(head, table.head(), len(keys))
        return ValuePolicy(spec, Crossed(encoder, spec.num_actions), [head])

    def choices(self) -> list[str]:
        (inputs, pairs, rates), space = self._basis, self.spec.observation
        kept = f"It kept {len({*inputs.entries[1:]}):,} of {space.size:,} inputs."
        extra = f"with {len(pairs)} products and {rates.shape[1]} Fourier features of them"
        found = [
            f"{kept} Values are linear in them{f', {extra}' * (self._basis.width > len(rates))}."
        ]
        if self._table is not None:
            names = ", ".join(np.array(space.names)[self._table.keys])
            found += [f"A table of {names} corrects them."]
        if self._changed:
            found += [f"The world has changed, so it goes by the last {self._age:,} rewards."]
        return found

    @property
    def state(self) -> dict[str, Any]:
        """All that it needs to go on, as tensors and plain values."""
        own = {name: part for name, part in vars(self).items() if name not in ("spec", "_head")}
        return _converted(own, torch.tensor)

    @staticmethod
    def restored(spec: EnvSpec, seed: int, state: dict[str, Any]) -> "Bandit":
        """The inverse of `state`. From a `Planner`'s, it learns the data anew."""
        bandit = Bandit(spec, seed)
        if "data" in state:
            return bandit.studied(spec, rebuild(state["data"])) if state["data"] else bandit
        state = _converted(state, Tensor.numpy)
        inputs, *rest = state["_basis"]
        parts = {name: state[name] and kind(*state[name]) for name, kind in _PARTS.items()}
        vars(bandit).update(state | parts, _basis=Basis(Inputs(*inputs), *rest))
        return bandit


def _require_room(actions: int, width: int) -> None:
    copies = 8 * 8  # In bytes, of each entry of the Gram matrices while they are solved.
    job = f"A bandit of {actions:,} actions"
    require_memory(copies * actions * width**2, job, "Offer fewer, or describe each by a row.")


def _page(chunk: Transitions) -> Page:
    seen = chunk.observations.numpy()
    return seen.reshape(len(seen), -1), chunk.actions.numpy(), chunk.rewards.numpy()


def _joined(pages: Sequence[Any]) -> Any:
    return tuple(map(np.concatenate, zip(*pages, strict=True)))


def _converted(value: Any, convert: Any) -> Any:
    """Nested lists and dicts of `value`, with each array or tensor converted."""
    if isinstance(value, dict):
        return {key: _converted(part, convert) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(part, convert) for part in value]
    return convert(value) if isinstance(value, np.ndarray | Tensor) else value
