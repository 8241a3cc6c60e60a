"""One emulator for all steps of a long task, with Greedy Cover and a planner on it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from torchlmdp.errors import checked_seed, number, require, whole
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.anchors import NEIGHBOURS, Anchors, LatentModel, Plan, farthest_first
from torchlmdp.heads.base import Head
from torchlmdp.heads.buffer import checked_column
from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.memory import chunked

_HELD_OUT = 16  # One transition in so many does not train the model.
_NEW = 0.05  # The features make a table if a smaller share of the transitions finds a new state.
_REGION = 4  # Transitions for each region, on average.
_HOPS = 4  # Real steps, within which a prediction may spread from a well-visited region.
# A prediction is off the data if it is farther from an anchor than this share of the real
# transitions' are. For each step beyond that, the log of its mass falls by the second.
_USUAL, _DISTRUST = 0.9, 0.3
_PATHS = 8  # A region is well visited if it is linked to as many regions as so many paths give.
# Random steps, over which visits are averaged, and which a member takes on arrival.
_SMOOTHING = 10
_COVERED = 0.1  # The probability with which a member must visit a region.


class Fidelity(NamedTuple):
    """The emulator's largest total probability, its most negative one, and its held-out error.

    `error` is the squared error of the expected next code, over that of predicting no change.
    """

    mass: float
    worst_negative: float
    error: float


class CoverHead(Head, kind="cover_head"):
    """An emulator of a replay buffer's dynamics, which reads no reward and plans for any.

    Its states are at most so many `anchors`, which are visited states. Where states recur, or are
    whole numbers [n] below `dim`, every state is one, and the probabilities are the observed ones.
    Otherwise a `LatentModel` predicts where an action leads, and that is spread over the nearest
    anchors, but not over those that the data shows to lie behind a wall. The mass that is lost, far
    from the data or by an untried action, earns the worst reward for ever.
    """

    features: Tensor  # [m, dim]: the anchors, with those last at which episodes have ended.
    codes: Tensor
    ended: Tensor
    legal: Tensor  # [A, m]
    regions: Tensor  # [m]: anchors are grouped so that each group has some data.
    starts: Tensor  # [m]: a distribution.
    moves: Tensor  # [n, 3]: each transition's anchor, its action, and the anchor that it led to.
    places: Tensor  # [2, ·]: the row a·m + i and the column j of each P(j | i, a).
    probabilities: Tensor
    tabular: Tensor
    _resizable = (
        *("features", "codes", "ended", "legal", "regions", "starts"),
        *("moves", "places", "probabilities", "tabular"),
    )

    def __init__(
        self, dim: int, num_actions: int, discount: float = 0.99, anchors: int = 4000, seed: int = 0
    ) -> None:
        super().__init__()
        self.dim, self.num_actions = whole("dim", dim), whole("num_actions", num_actions)
        self.discount, self.anchors = number("discount", discount, 0, 1), whole("anchors", anchors)
        require(discount < 1, "discount must be below 1.")
        self.seed = checked_seed("seed", seed)
        self.model = LatentModel(self.dim, self.num_actions, self.seed)
        for name in self._resizable:
            self.register_buffer(name, torch.zeros(0))

    def forward(self, features: Tensor) -> Tensor:
        """[..., dim] → [..., c]: the codes whose distances say which anchors are near."""
        return features if self.tabular.any() else self.model(features)

    @torch.no_grad()
    def fit(
        self,
        features: Any,
        actions: Any,
        next_features: Any,
        terminated: Any,
        starts: Any,
        *,
        next_mask: Any = None,
        updates: int = 1000,
        encoder: nn.Module | None = None,
    ) -> Fidelity:
        """Fit to a whole buffer of n transitions. The model takes so many more `updates`.

        `starts` [k, dim] is where episodes begin. `terminated` [n] is true where nothing follows,
        and `next_mask` [n, A] marks the legal next actions. With an `encoder`, the features are
        given as its inputs, and it is trained with the model.
        """
        states, moves, ended, firsts = self._checked(
            features, actions, next_features, terminated, starts, encoder is not None
        )
        legal = torch.ones(len(states), self.num_actions, dtype=torch.bool)
        if next_mask is not None:
            mask, shape = torch.as_tensor(next_mask).cpu() != 0, [len(moves), self.num_actions]
            require(list(mask.shape) == shape, f"next_mask must have the shape {shape}.")
            legal[moves[:, 2]] = mask | ~mask.any(1, True)
        new = (moves[:, 2].bincount() == 1).sum() / len(moves)
        tabular = bool(states.ndim == 1 or (new < _NEW and len(states) <= self.anchors))
        held = torch.arange(len(moves)) % _HELD_OUT == _HELD_OUT - 1
        if not tabular:
            self._train(states, moves[~held], whole("updates", updates, 0), encoder)
        if encoder is not None:
            states = torch.cat([encoder(chunk) for chunk in chunked(states)])
        self.tabular = torch.tensor(tabular)
        codes = self(states).reshape(len(states), -1).float()
        if tabular:
            chosen = anchor_of = regions = torch.arange(len(states))
        else:
            chosen, anchor_of, regions = self._placed(codes.cpu().numpy(), ended, len(moves))
        self.features, self.codes, self.regions = states[chosen], codes[chosen], regions
        self.ended, self.legal = ended[chosen], legal[chosen].T
        self.starts = anchor_of[firsts].bincount(minlength=len(chosen)).double() / len(firsts)
        self.moves = torch.stack([anchor_of[moves[:, 0]], moves[:, 1], anchor_of[moves[:, 2]]], 1)
        error = self._count() if tabular else self._emulate(codes, moves, chosen, held)
        self.to(self.model.centre.device)
        mass = float(self._table().sum(1).max())
        return Fidelity(mass, max(0.0, -float(self.probabilities.min())), error)

    @torch.no_grad()
    def plan(self, reward: Callable[[Tensor], Tensor] | Tensor) -> Plan:
        """The best policy for `reward`: a function [m, dim] → [m] that is paid on arrival.

        It may also be the rewards [n] of the buffer that was last fitted.
        """
        table, count = self._table(), len(self.codes)
        paid: Any = (
            torch.as_tensor(reward(self.features) if callable(reward) else reward).cpu().double()
        )
        size = count if callable(reward) else len(self.moves)
        require(
            paid.shape in ((size,), (size, 1)) and paid.isfinite().all(),
            f"reward must give {size} finite numbers, one for each row.",
        )
        paid, mass = paid.flatten().numpy(), table.sum(1)
        arrival, rewards = (
            (paid, table @ paid) if callable(reward) else self._regressed(paid, table)
        )
        floor = min(0.0, (rewards / np.maximum(mass, 1e-300)).min()) / (1 - self.discount)
        values = self._solved(table, rewards + (1 - mass) * floor, floor)
        # An end is worth heading for, or avoiding, unless nothing is paid anywhere.
        reached = np.isfinite(self._distances(table))
        ends = paid.any() and (reached & _array(self.ended)).any()
        varies = np.ptp(arrival[reached]) > 1e-6 * np.abs(paid).max()
        values[mass.reshape(values.shape) == 0] -= 1e-3 * (np.abs(values).max() or 1)
        return self._policy(self._frozen_anchors(), values, in_reach=bool(varies or ends))

    @torch.no_grad()
    def cover(
        self, max_policies: int = 32, share: float = 1.0, covered: Tensor | None = None
    ) -> Cover[Plan]:
        """Policies that together visit the `share` of the anchors that has the least data.

        Each heads for its goals, and is taken to act at random from there. `covered` [n] counts the
        earlier covers that held each transition's next state. Each counts as that data again,
        so states that stay rare under every policy cannot keep all covers to themselves.
        """
        table, anchors, count = self._table(), self._frozen_anchors(), len(self.codes)
        regions, going = _array(self.regions), ~_array(self.ended)
        walk = scipy.sparse.hstack([scipy.sparse.eye_array(count)] * self.num_actions) @ table
        walk, distances = _stochastic(walk + walk.T), self._distances(table)
        wanted = going & np.isfinite(distances)
        data = self._data(walk, covered)
        wanted &= data <= np.quantile(data[wanted], number("share", share, 0, 1))
        # The scarcest come first, and among equals the farthest, whose way leads past others.
        worth = np.exp(-2 * (data - data.min())) * np.where(wanted, 1 + distances, 0) ** 0.5
        aimed = np.unique(regions[wanted])

        def planner(direction: Tensor) -> tuple[Plan, Tensor]:
            prize = worth * np.isin(regions, aimed[direction.numpy() > 0])
            values = self._solved(table, 0.0, 0.0, prize)
            legal = np.where(_array(self.legal), values, -np.inf)
            goals = (prize > 0) & (prize >= legal.max(0))
            visits = self._visits(table[legal.argmax(0) * count + np.arange(count)], goals, walk)
            plan = self._policy(anchors, values / prize.max(), goals=goals)
            return plan, torch.from_numpy(visits[aimed])

        greedy = GreedyCover(len(aimed), 1e-3 * _COVERED, max_policies)
        found = greedy.fit(torch.eye(len(aimed)), planner, torch.full((len(aimed),), _COVERED))
        inside, place = torch.from_numpy(np.isin(regions, aimed)), np.searchsorted(aimed, regions)
        place = place.clip(max=len(aimed) - 1)
        uncovered = found.uncovered[place] & inside
        return replace(found, reach=found.reach[:, place] * inside, uncovered=uncovered)

    def _checked(
        self, before: Any, actions: Any, after: Any, terminated: Any, starts: Any, encoded: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The distinct states, the moves among them, which of them are ends, and the starts."""
        before, device = torch.as_tensor(before), self.model.centre.device
        require(before.ndim and len(before), "features is empty. Give at least one transition.")
        numbered = before.ndim == 1 and not before.is_floating_point() and not encoded
        count, row = len(before), before.shape[1:] if encoded or numbered else (self.dim,)

        def column(name: str, given: Any, shape: tuple[int, ...], below: int | None) -> Tensor:
            values = checked_column(name, given, shape, below).cpu()
            require(values.isfinite().all(), f"{name} must be finite, and some are not.")
            return values.float() if below is None and not encoded else values

        below = self.dim if numbered else None
        parts = [
            column("features", before, (count, *row), below),
            column("next_features", after, (count, *row), below),
            column("starts", starts, (max(1, len(starts)), *row), below),
        ]
        ended = nn.functional.pad(
            column("terminated", terminated, (count,), 2), (count, len(starts))
        )
        states = torch.cat(parts)
        hashes = torch.cat([fingerprints(x) for x in chunked(states.reshape(len(states), -1))])
        hashes = hashes.unique(return_inverse=True)[1]
        numbers = (hashes + ended * len(hashes)).unique(return_inverse=True)[1]
        kept = torch.from_numpy(np.unique(numbers.numpy(), return_index=True)[1])
        origins, arrivals, firsts = numbers.split([*map(len, parts)])
        actions = column("actions", actions, (count,), self.num_actions)
        moves = torch.stack([origins, actions, arrivals], 1)
        return states[kept].to(device), moves, ended[kept].bool(), firsts

    def _train(self, states: Tensor, moves: Tensor, updates: int, encoder: Any) -> None:
        if encoder is None:
            spread, centre = torch.std_mean(states, 0, correction=0)
            self.model.centre.copy_(centre)
            self.model.spread.copy_(spread.where(spread > 1e-6 * centre.abs(), torch.inf))
        others = [] if encoder is None else [x for x in encoder.parameters() if x.requires_grad]
        read = (lambda rows: encoder(states[rows])) if encoder else states.__getitem__
        generator = torch.Generator().manual_seed(self.seed + len(moves))
        self.model.fit(read, moves.to(states.device), updates, generator, others)

    def _placed(self, codes: np.ndarray, ended: Tensor, transitions: int) -> tuple[Tensor, ...]:
        """The states that are anchors, each state's anchor, and each anchor's region.

        Ends have anchors and regions of their own. Regions shrink as the data grows, so they tell
        the sides of ever thinner walls apart, and always have enough transitions to be linked.
        """
        chosen: list[int] = []
        anchor_of, regions = np.zeros(len(codes), int), []
        for rows in np.flatnonzero(~ended.numpy()), np.flatnonzero(ended.numpy()):
            if len(rows):
                picked = rows[farthest_first(codes[rows], min(self.anchors, len(rows)))]
                centres = picked[: 1 + transitions * len(rows) // (_REGION * len(codes))]
                anchor_of[rows] = (
                    len(chosen) + scipy.spatial.KDTree(codes[picked]).query(codes[rows])[1]
                )
                regions += [
                    *(len(chosen) + scipy.spatial.KDTree(codes[centres]).query(codes[picked])[1])
                ]
                chosen += [*picked]
        return torch.tensor(chosen), torch.from_numpy(anchor_of), torch.tensor(regions)

    def _count(self) -> float:
        """Take the observed frequencies. Returns the error of leaving each transition out."""
        origins, actions, arrivals = self.moves.T
        pairs = actions * len(self.codes) + origins
        self.places, counts = torch.stack([pairs, arrivals]).unique(dim=1, return_counts=True)
        rows, counts = self.places[0], counts.double()
        totals, squares = rows.bincount(counts)[rows], rows.bincount(counts**2)[rows]
        self.probabilities, rest = counts / totals, (totals - 1).clamp(min=1)
        errors = 1 - 2 * (counts - 1) / rest + (squares - 2 * counts + 1) / rest**2
        return float(errors @ counts / (2 * (origins != arrivals).sum().clamp(min=1)))

    def _emulate(self, codes: Tensor, moves: Tensor, chosen: Tensor, held: Tensor) -> float:
        """Spread the model's predictions over the anchors. Returns the held-out error."""
        count, regions, tree = (
            len(chosen),
            self.regions.numpy(),
            scipy.spatial.KDTree(_array(self.codes)),
        )
        left, entered = regions[self.moves[:, 0].numpy()], regions[self.moves[:, 2].numpy()]
        links = scipy.sparse.csr_array((np.ones(len(left), bool), (left, entered)), (count, count))
        linked = links = links + links.T + scipy.sparse.eye_array(count, dtype=bool)
        for _ in range(_HOPS - 1):
            linked = linked @ links
        # Where few paths cross, a missing link shows no wall.
        linked, unknown = linked.toarray(), linked.sum(1) < _PATHS * 2 * _HOPS
        changes = codes[moves[:, 2]] - codes[moves[:, 0]]
        stride = float(changes.norm(dim=1).mean()) or 1.0
        guesses = self.model.predict(codes[moves[:, 0]], moves[:, 1].to(codes.device))
        usual = np.quantile(tree.query(_array(guesses))[0], _USUAL)

        def spread(at: Tensor, here: np.ndarray, actions: Tensor) -> tuple[np.ndarray, np.ndarray]:
            guess = _array(self.model.predict(at, actions.to(at.device)))
            gaps, near = tree.query(guess, [*range(1, 1 + min(NEIGHBOURS, count))])
            allowed = linked[regions[here, None], regions[near]] | unknown[regions[here, None]]
            blocked = ~allowed.any(1)  # It runs into a wall, and stays where it is.
            near[blocked, 0], allowed[blocked, 0] = here[blocked], True
            weights = allowed / (gaps**2 + 1e-9)
            mass = np.exp(-_DISTRUST * np.maximum(gaps[:, :1] - usual, 0) / stride)
            return near, mass * weights / weights.sum(1, keepdims=True)

        actions, here = np.divmod(np.arange(self.num_actions * count), count)
        near, weights = spread(self.codes[here], here, torch.from_numpy(actions))
        rows, slots = weights.nonzero()
        # The model counts as one transition, so playing a wrong plan corrects it.
        pairs = _array(self.moves[:, 1] * count + self.moves[:, 0])
        places = np.r_[rows, pairs], np.r_[near[rows, slots], _array(self.moves[:, 2])]
        shares = np.r_[weights[rows, slots], np.ones(len(pairs))]
        shares /= 1 + np.bincount(pairs, minlength=len(here))[places[0]]
        self.places, self.probabilities = (
            torch.from_numpy(np.stack(places)),
            torch.from_numpy(shares),
        )
        origins, actions, arrivals = moves[held].T
        near, weights = spread(codes[origins], self.moves[held, 0].numpy(), actions)
        # The true successor may be an anchor, which it would not be for a new transition.
        weights = weights * (chosen.numpy()[near] != arrivals.numpy()[:, None]) + 1e-300
        expected = (weights[..., None] * tree.data[near]).sum(1) / weights.sum(1, keepdims=True)
        errors = float(np.square(expected - _array(codes[arrivals])).sum())
        return errors / (float(changes[held].square().sum()) or 1.0)

    def _table(self) -> Any:
        """[A·m, m]: the probabilities."""
        require(len(self.codes), "There is nothing to plan on. Call fit first.")
        shape = self.num_actions * len(self.codes), len(self.codes)
        return scipy.sparse.csr_array(
            (_array(self.probabilities), tuple(_array(self.places))), shape
        )

    def _regressed(self, paid: np.ndarray, table: Any) -> tuple[np.ndarray, np.ndarray]:
        """What each anchor pays on arrival, beside an action's own cost, and each row's reward."""
        (origins, actions, arrivals), count = _array(self.moves).T, len(self.codes)
        # A median, since the rare large reward is for a place, and not for the action before it.
        costs = [
            np.median(x) if len(x := paid[actions == a]) else 0 for a in range(self.num_actions)
        ]
        arrival = _means(arrivals, paid - np.array(costs)[actions], count)
        if self.tabular:
            return arrival, _means(actions * count + origins, paid, table.shape[0])
        return arrival, table @ arrival + np.repeat(costs, count) * table.sum(1)

    def _solved(self, table: Any, rewards: Any, floor: float, prize: Any = None) -> np.ndarray:
        """[A, m]: Q by value iteration from `floor`. Stopping at an anchor may earn its `prize`."""
        going, barred = ~_array(self.ended), np.where(_array(self.legal), 0, -np.inf)
        table, values = self.discount * table, floor * going
        # A small table can afford to converge to the last digits.
        for _ in range(int(max(4 / (1 - self.discount), 1e7 / (table.nnz + 1000)))):
            action_values = (rewards + table @ values).reshape(barred.shape)
            former, values = values, (action_values + barred).max(0) * going
            values = values if prize is None else np.maximum(values, prize)
            if (
                np.abs(values - former) <= (1e-8 if prize is None else 1e-3) * np.abs(values)
            ).all():
                break
        return action_values

    def _distances(self, table: Any) -> np.ndarray:
        """[m]: the fewest steps from a start in which each anchor can be reached."""
        usable = scipy.sparse.diags_array(1.0 * _array(self.legal & ~self.ended).ravel())
        graph = (
            scipy.sparse.hstack([scipy.sparse.eye_array(table.shape[1])] * self.num_actions)
            @ usable
            @ table
        )
        starts = np.flatnonzero(_array(self.starts))
        return scipy.sparse.csgraph.dijkstra(
            scipy.sparse.csr_matrix(graph > 0), True, starts, unweighted=True, min_only=True
        )

    def _data(self, walk: Any, covered: Tensor | None) -> np.ndarray:
        """[m]: the log of the density of the data around each anchor."""
        (origins, _, arrivals), codes, count = (
            _array(self.moves).T,
            _array(self.codes),
            len(self.codes),
        )
        visits = np.bincount(arrivals, minlength=count) + _array(self.starts)
        if self.tabular:
            data = np.log1p(visits)
        else:
            gaps, near = scipy.spatial.KDTree(codes).query(
                codes, [*range(1, 1 + min(NEIGHBOURS, count))]
            )
            # Codes spread out where the data is dense, so distances are counted in steps.
            changes = np.linalg.norm(codes[arrivals] - codes[origins], axis=1)
            strides = np.bincount(arrivals, changes, count)[near].sum(1) + 1e-3 * changes.mean()
            visits = 1 + visits[near].sum(1)
            data = np.log(visits * ((strides / visits + 1e-9) / (gaps[:, -1] + 1e-9)) ** 2)
        if covered is not None:
            require(covered.shape == arrivals.shape, "covered needs a count for each transition.")
            data += np.log1p(_means(arrivals, _array(covered), count))
        for _ in range(0 if self.tabular else _SMOOTHING):
            data = walk @ data
        return data

    def _visits(self, chain: Any, goals: np.ndarray, walk: Any) -> np.ndarray:
        """[m]: about the probability that each region is visited, on the way or after arrival."""
        regions, going = _array(self.regions), ~(goals | _array(self.ended))
        chain, at, passed = _stochastic(chain).T, _array(self.starts), np.zeros(len(goals))
        for _ in range(int(2 / (1 - self.discount))):
            passed = np.maximum(passed, np.bincount(regions, at, len(goals)))
            if at @ going < 0.01:
                break
            at = chain @ (at * going) + at * goals
        at = at * goals
        for _ in range(_SMOOTHING):
            at = walk.T @ at
            passed += np.bincount(regions, at, len(goals)) * (1 - passed)
        return passed

    def _frozen_anchors(self) -> Anchors:
        model = None if self.tabular else copy.deepcopy(self.model)
        return Anchors(model, self.codes[~self.ended])

    def _policy(
        self, anchors: Anchors, values: Any, in_reach: bool = True, goals: Any = None
    ) -> Plan:
        going = ~_array(self.ended)
        value = float(np.where(_array(self.legal), values, -np.inf).max(0) @ _array(self.starts))
        table = torch.from_numpy(values.T[going]).float().contiguous()
        goals = None if goals is None else torch.from_numpy(goals[going])
        return Plan(anchors, table, value, in_reach, goals).to(self.codes.device)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def _means(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(groups, values, count) / np.bincount(groups, minlength=count).clip(min=1)


def _stochastic(matrix: Any) -> Any:
    return scipy.sparse.diags_array(1 / np.maximum(matrix.sum(1), 1e-300)) @ matrix
