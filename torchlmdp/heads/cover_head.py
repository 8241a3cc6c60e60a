"""One emulator for all steps of a long task, with Greedy Cover and a planner on it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from torchlmdp.errors import checked_seed, number, require, whole
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.anchors import NEIGHBOURS, Anchors, Plan, farthest_first
from torchlmdp.heads.base import Head
from torchlmdp.heads.buffer import checked_column
from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.latent import LatentModel
from torchlmdp.memory import chunked

_HELD_OUT = 16  # One transition in so many does not train the model.
_NEW = 0.05  # The features make a table if a smaller share of the transitions finds a new state.
# Random steps, over which visits are averaged, and which a member takes on arrival.
_SMOOTHING = 10
_DISTRUST = 0.1  # What the log of a prediction's mass loses for each usual step from the data.
_PRIOR = 2  # In a plan, the model's prediction counts as so many transitions from each anchor.
_TOLERANCE = 0.1  # Greedy Cover's ξ.
_SETTLED = 1e-3  # The relative change at which value iteration on a model stops.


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
    anchors. The mass that is lost, far from the data or by an untried action, earns the worst
    reward for ever.
    """

    features: Tensor  # [m, dim]: the anchors.
    codes: Tensor
    ended: Tensor
    legal: Tensor  # [A, m]
    starts: Tensor  # [m]: a distribution.
    moves: Tensor  # [n, 3]: each transition's anchor, its action, and the anchor that it led to.
    places: Tensor  # [2, ·]: the row a·m + i and the column j of each P(j | i, a).
    probabilities: Tensor
    stride: Tensor
    tabular: Tensor
    _resizable = (
        *("features", "codes", "ended", "legal", "starts"),
        *("moves", "places", "probabilities", "stride", "tabular"),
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
        given as its inputs, and the first third of the updates train it too.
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
        updates, generator = whole("updates", updates, 0), torch.Generator()
        generator.manual_seed(self.seed + len(moves))
        training = moves[~held].to(states.device)
        if encoder is not None:
            trained = [each for each in encoder.parameters() if each.requires_grad]
            joint = 0 if tabular else updates // 3
            self.model.fit(lambda rows: encoder(states[rows]), training, joint, generator, trained)
            states = torch.cat([encoder(chunk) for chunk in chunked(states)])
            updates -= joint
        elif not tabular:
            self.model.standardise(states)
        if not tabular:
            self.model.fit(states.__getitem__, training, updates, generator)
        self.tabular = torch.tensor(tabular)
        codes = self(states).reshape(len(states), -1).float()
        chosen = anchor_of = torch.arange(len(states))
        if not tabular:
            chosen, anchor_of = self._placed(_array(codes), ended.numpy())
        self.features, self.codes = states[chosen], codes[chosen]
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
        table, going = self._corrected(), ~_array(self.ended)
        paid: Any = torch.as_tensor(reward(self.features) if callable(reward) else reward)
        size = len(going) if callable(reward) else len(self.moves)
        require(
            paid.shape in ((size,), (size, 1)) and paid.isfinite().all(),
            f"reward must give {size} finite numbers, one for each row.",
        )
        paid, kept = _array(paid.double().flatten()), _stochastic(table)
        arrival, costs = (paid, np.zeros((self.num_actions, 1)))
        if not callable(reward):
            arrival, costs = self._attributed(paid)
        rewards = costs + (kept @ arrival).reshape(-1, len(going))
        # Above the floor all is positive: an end earns what the worst reward for ever would not.
        floor = min(0.0, rewards.min()) / (1 - self.discount)
        mass, ends = table.sum(1).reshape(rewards.shape), -floor * ~going
        gains = rewards - (1 - self.discount) * floor
        action_values, values = self._solved(table, mass * gains, ends)
        reached = np.isfinite(self._distances(table))
        varies = np.ptp(arrival[reached]) > 1e-6 * np.abs(paid).max()
        # An end is worth heading for, or avoiding, unless nothing is paid anywhere.
        in_reach = bool(varies or (paid.any() and (reached & ~going).any()))
        greedy = self._greedy(action_values)
        earned = self._solved(kept[greedy], gains.ravel()[None, greedy], ends)[1]
        # Its goals are where the present reward is of the order of the plan's average.
        goals = gains.ravel()[greedy] >= (1 - self.discount) * earned / 2
        if self.tabular:
            above = np.where(mass > 0, action_values, -_SETTLED * (values.max() or 1))
        else:
            above = costs + arrival - (1 - self.discount) * floor + self.discount * values
        value = float(floor + earned @ _array(self.starts))
        return self._plan(self._kernel(), above, goals, value, float(floor), in_reach)

    @torch.no_grad()
    def plan_backward(self, steps: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Plan]:
        """For a table, a plan for each step of a finite horizon, from the last back.

        Each of `steps` gives the buffer's rewards [n] at that step, and how much each row counts
        [n]. Nothing is discounted, and an untried action gets the lowest target.
        """
        (origins, actions, arrivals), count = _array(self.moves).T, len(self.codes)
        pairs, size = actions * count + origins, self.num_actions * count
        values, anchors = np.zeros(count), self._kernel()
        for rewards, weights in steps:
            targets, counts = _array(rewards) + values[arrivals], _array(weights)
            totals, means = np.bincount(pairs, counts, size), np.full(size, targets.min())
            np.divide(np.bincount(pairs, counts * targets, size), totals, means, where=totals > 0)
            values = means[self._greedy(means.reshape(-1, count))] * ~_array(self.ended)
            value = float(values @ _array(self.starts))
            yield self._plan(anchors, means.reshape(-1, count), np.zeros(count, bool), value)

    @torch.no_grad()
    def cover(
        self, max_policies: int = 32, share: float = 1.0, covered: Tensor | None = None
    ) -> Cover[Plan]:
        """Policies that together visit the `share` of the anchors that has the least data.

        Each heads for its goals, and is taken to act at random from there. `covered` [n] counts the
        earlier covers that held each transition's next state. Each counts as that data again,
        so states that stay rare under every policy cannot keep all covers to themselves.
        """
        # Leaving the data is what a cover is for, so no mass is lost by it.
        table, anchors, count = self._table(), self._kernel(0.0), len(self.codes)
        kept, distances = _stochastic(table), self._distances(table)
        walk = _over_actions(kept)
        walk = _stochastic(walk + walk.T)
        wanted, data = ~_array(self.ended) & np.isfinite(distances), self._data(walk, covered)
        wanted &= data <= np.quantile(data[wanted], number("share", share, 0, 1))
        aimed = np.flatnonzero(wanted)[data[wanted].argsort()[: self.anchors]]
        # The scarcest come first, and among equals the farthest, whose way leads past others.
        worth = np.exp(-2 * (data[aimed] - data.min())) * np.sqrt(1 + distances[aimed])

        def planner(direction: Tensor) -> tuple[Plan, Tensor]:
            prize = np.bincount(aimed, worth * direction.numpy(), count)
            action_values, values = self._solved(kept, 0.0, prize / prize.max())
            goals = (prize > 0) & (values <= prize / prize.max())
            visits = self._visits(kept[self._greedy(action_values)], goals, walk)
            above = action_values if self.tabular else np.tile(values, (self.num_actions, 1))
            plan = self._plan(anchors, above, goals, float(values @ _array(self.starts)))
            return plan, torch.from_numpy(visits[aimed])

        greedy = GreedyCover(len(aimed), _TOLERANCE, max_policies)
        found = greedy.fit(torch.eye(len(aimed), dtype=torch.float64), planner)
        reach = found.reach.new_zeros(len(found.policies), count)
        uncovered = torch.zeros(count, dtype=torch.bool)
        reach[:, aimed], uncovered[aimed] = found.reach, found.uncovered
        return replace(found, reach=reach, uncovered=uncovered)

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

    def _placed(self, codes: np.ndarray, ended: np.ndarray) -> tuple[Tensor, Tensor]:
        """The states that are anchors, and each state's anchor. Ends have anchors of their own."""
        chosen: list[int] = []
        anchor_of = np.zeros(len(codes), int)
        for rows in filter(len, [np.flatnonzero(~ended), np.flatnonzero(ended)]):
            picked = rows[farthest_first(codes[rows], self.anchors)]
            anchor_of[rows] = len(chosen) + _nearest(codes[picked], codes[rows], 1)[1][:, 0]
            chosen += [*picked]
        return torch.tensor(chosen), torch.from_numpy(anchor_of)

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
        changes, known = codes[moves[:, 2]] - codes[moves[:, 0]], _array(self.codes)
        self.stride = changes.norm(dim=1).mean().clamp(min=torch.finfo().eps)
        origins, actions, arrivals = moves[held].to(codes.device).T
        planned = self.model.predict(self.codes).transpose(0, 1).flatten(0, 1)
        guesses = torch.cat([planned, self.model.predict(codes[origins], actions)])
        gaps, near = map(torch.from_numpy, _nearest(known, _array(guesses), NEIGHBOURS))
        weights, count = self._kernel().weights(gaps), len(planned)
        rows = torch.arange(count).repeat_interleave(near.shape[1])
        self.places = torch.stack([rows, near[:count].flatten()])
        self.probabilities = weights[:count].flatten()
        # The true successor may be an anchor, which it would not be for a new transition.
        weights = weights[count:] * (chosen[near[count:]] != arrivals.cpu()[:, None])
        weights = nn.functional.normalize(weights, 1)[..., None]
        errors = (weights * self.codes.cpu()[near[count:]]).sum(1) - codes[arrivals].cpu()
        return float(errors.square().sum()) / (float(changes[held].square().sum()) or 1.0)

    def _table(self) -> Any:
        """[A·m, m]: the probabilities."""
        require(len(self.codes), "There is nothing to plan on. Call fit first.")
        shape = self.num_actions * len(self.codes), len(self.codes)
        return scipy.sparse.csr_array(
            (_array(self.probabilities), tuple(_array(self.places))), shape
        )

    def _corrected(self) -> Any:
        """The table, moved towards the observed frequencies. That closes a model's leaks in walls.

        Covers do without it, as they would stop trying what has failed a few times by chance.
        """
        table, (origins, actions, arrivals) = self._table(), _array(self.moves).T
        places = actions * table.shape[1] + origins, arrivals
        counts = scipy.sparse.csr_array((np.ones(len(origins)), places), table.shape)
        return scipy.sparse.diags_array(1 / (_PRIOR + counts.sum(1))) @ (_PRIOR * table + counts)

    def _attributed(self, paid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards [n] → what each anchor pays on arrival [m], and the actions' part [A, m or 1]."""
        (origins, actions, arrivals), count = _array(self.moves).T, len(self.codes)
        # A median, since the rare large reward is for a place, and not for the action before it.
        groups = [paid[actions == action] for action in range(self.num_actions)]
        costs = np.array([np.median(group) if len(group) else 0 for group in groups])
        arrival = _means(arrivals, paid - costs[actions], count)
        if not self.tabular:
            return arrival, costs[:, None]
        rest = _means(actions * count + origins, paid - arrival[arrivals], len(costs) * count)
        return arrival, rest.reshape(-1, count)

    def _solved(self, table: Any, rewards: Any, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q [A, m] and V [m] by value iteration. An episode may stop anywhere, and earn `stop`."""
        barred = np.where(_array(self.legal) | (table.shape[0] == len(stop)), 0, -np.inf)
        going, table, values = ~_array(self.ended), self.discount * table, stop
        tolerance = _SETTLED * ((1 - self.discount) ** 3 if self.tabular else 1)
        while True:
            action_values = rewards + (table @ values).reshape(-1, len(stop))
            former, values = values, np.maximum((action_values + barred).max(0) * going, stop)
            if (values - former <= tolerance * values).all():
                return action_values, values

    def _greedy(self, action_values: np.ndarray) -> np.ndarray:
        """[m]: the table's row for the best legal action at each anchor."""
        best = np.where(_array(self.legal), action_values, -np.inf).argmax(0)
        return best * len(best) + np.arange(len(best))

    def _distances(self, table: Any) -> np.ndarray:
        """[m]: the fewest steps from a start in which each anchor can be reached."""
        usable = scipy.sparse.diags_array(1.0 * _array(self.legal & ~self.ended).ravel())
        graph = scipy.sparse.csr_matrix(_over_actions(usable @ table) > 0)
        starts = np.flatnonzero(_array(self.starts))
        return scipy.sparse.csgraph.dijkstra(graph, True, starts, unweighted=True, min_only=True)

    def _data(self, walk: Any, covered: Tensor | None) -> np.ndarray:
        """[m]: the log of the density of the data around each anchor.

        For a model, later rows count more, or one long early stay would close a place for good.
        """
        arrivals, codes = _array(self.moves[:, 2]), _array(self.codes)
        weights = None if self.tabular else np.linspace(0, 2, len(arrivals))
        visits = np.bincount(arrivals, weights, len(codes)) + _array(self.starts)
        if self.tabular:
            data = np.log1p(visits)
        else:
            gaps, near = _nearest(codes, codes, 2 * NEIGHBOURS)
            data = np.log1p(visits[near].sum(1)) - 2 * np.log(gaps[:, -1] + torch.finfo().eps)
        if covered is not None:
            require(covered.shape == arrivals.shape, "covered needs a count for each transition.")
            data += np.log1p(_means(arrivals, _array(covered), len(codes)))
        for _ in range(0 if self.tabular else _SMOOTHING):
            data = walk @ data
        return data

    def _visits(self, chain: Any, goals: np.ndarray, walk: Any) -> np.ndarray:
        """[m]: about the probability that each anchor is visited, on the way or after arrival."""
        going, chain = ~(goals | _array(self.ended)), chain.T
        passed = at = _array(self.starts)
        for _ in range(int(2 / (1 - self.discount))):
            at = chain @ (at * going) + at * goals
            passed = np.maximum(passed, at)
        at = at * goals
        for _ in range(0 if self.tabular else _SMOOTHING):
            at = walk.T @ at
            passed = passed + at * (1 - passed)
        return passed

    def _kernel(self, distrust: float = _DISTRUST) -> Anchors:
        """A frozen copy of what a plan needs. A table's plans are never read at an end."""
        if self.tabular:
            return Anchors(None, self.codes[~self.ended])
        return Anchors(copy.deepcopy(self.model), self.codes, distrust / float(self.stride))

    def _plan(self, anchors: Anchors, above: np.ndarray, goals: np.ndarray, *figures: Any) -> Plan:
        held = ~(_array(self.ended) & bool(self.tabular))
        table, marks = torch.from_numpy(above.T[held].copy()), torch.from_numpy(goals[held])
        return Plan(anchors, table, marks, *figures).to(self.codes.device)


def _nearest(known: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """[n, k]: the distances to the nearest `known` points, and their places."""
    return scipy.spatial.KDTree(known).query(points, [*range(1, 1 + min(count, len(known)))])


def _over_actions(table: Any) -> Any:
    """[A·m, m] → [m, m]: the sum over the actions."""
    rows, count = table.shape
    return scipy.sparse.hstack([scipy.sparse.eye_array(count)] * (rows // count)) @ table


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def _means(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(groups, values, count) / np.bincount(groups, minlength=count).clip(min=1)


def _stochastic(matrix: Any) -> Any:
    return scipy.sparse.diags_array(1 / np.maximum(matrix.sum(1), np.finfo(float).tiny)) @ matrix
