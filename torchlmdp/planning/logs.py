"""A log as regressors: one for each step, or one that all steps share."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchlmdp.data.dataset import joined
from torchlmdp.data.logged import LoggedData, recoded, shaped
from torchlmdp.data.matching import distinct, first_rows, keys, rows_of
from torchlmdp.data.steps import Rows
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer, finite
from torchlmdp.features.declared import passes_entries
from torchlmdp.features.observed import indicators_of
from torchlmdp.heads.values import Confidence, IndicatorQ, Standardizer
from torchlmdp.memory import require_memory
from torchlmdp.planning.bonuses import Estimate
from torchlmdp.planning.indicators import binary, exclusive, extent, relatives, variance_and_mean
from torchlmdp.planning.loops import Backup, plan_backward, state_values
from torchlmdp.planning.regressors import Fit, Linear, NextActions, Regressor, Table
from torchlmdp.planning.ridge import Ridge
from torchlmdp.planning.selected import parts_of
from torchlmdp.selection.stepwise import select

_CHUNK_ENTRIES = 2**22
_MOST_CALIBRATED = 2**26  # Entries of a sparse log. Evenly spaced rows stand for the rest.
_LEFT_OUT = 1e-30  # The count of a row that a fit must not use. At 0, a fit to none would be NaN.
_RESIDUE = 1e-3  # Discounted iteration stops when this share of the horizon's weight is left.
_SETTLED = 1e-6  # A change in values, as a share of their range, that ends it sooner.
_MOST_EXACT = 2**18
_RECURRING = 10  # Rows for each state.
_MOST_UNTESTED = 256
_MOST_RELATIVES = 64  # Indicators that join a dense fit, whose cost grows with their square.
_STRICTNESS = 4.0  # Shared steps have rows to spare, and one noise column would spoil a table.


class Log:
    """The n rows of `data`, by episode and then by step, read through a copy of `featurizer`.

    `views` are the distinct observations with their `legal` actions, and `before` and `after`
    index them. They are sparse if the log's are. Only `terminated` stops a backup.
    """

    def __init__(
        self,
        data: LoggedData,
        featurizer: Encoder | Featurizer,
        spec: EnvSpec,
        actions: Tensor,
        steps: Tensor,
        discount: float | None,
    ) -> None:
        self.spec, self.discount = spec, discount
        crossed = copy.deepcopy(as_featurizer(featurizer, spec.num_actions))
        self.featurizer = crossed.to(featurizer.device).eval()
        seen = [self.batch(data, x) for x in (data.observations, data.next_observations)]
        seen = [each.to(torch.promote_types(seen[0].dtype, seen[1].dtype)) for each in seen]
        # Whether the views serve as the features, so that nothing needs to fill in their zeros.
        self.stays_sparse = seen[0].is_sparse and passes_entries(self.featurizer)
        if not crossed.calibrated:
            every = -(-seen[0].numel() // _MOST_CALIBRATED) if seen[0].is_sparse else 1
            sample = rows_of(seen[0], torch.arange(0, len(data), every)) if every > 1 else seen[0]
            crossed.calibrate(sample.to_dense().to(crossed.device))
        hashes, self.legal = torch.cat([keys(each) for each in seen]), None
        if data.masks is not None and data.next_masks is not None:
            self.legal = torch.cat([data.masks, data.next_masks])
            require(
                self.legal.shape[1] == spec.num_actions,
                f"masks has {self.legal.shape[1]} columns, for {spec.num_actions} actions.",
            )
            if illegal := int((~data.masks.gather(1, actions[:, None])).sum()):
                warnings.warn(
                    f"The log's masks forbid {illegal:,} of its own actions. Check that 1 marks "
                    "the legal ones, in the order of the actions.",
                    stacklevel=4,
                )
            hashes = hashes * 3 + keys(self.legal)
        firsts, index = distinct(hashes)
        early = firsts < len(data)
        places = firsts[early], firsts[~early] - len(data)
        self.views = torch.cat([*map(rows_of, seen, places)])
        self.legal = None if self.legal is None else self.legal[firsts]
        before, after = index.chunk(2)
        steps = steps - steps.min()
        owners = first_rows(before, after, steps, data.terminated | data.truncated)
        order = (owners * (steps.max() + 1) + steps).argsort()
        self.episodes = owners[order].unique_consecutive(return_inverse=True)[1]
        self.before, self.after, self.steps = before[order], after[order], steps[order]
        self.actions, self.rewards = actions[order], data.rewards[order]
        self.terminated = data.terminated[order]
        self.propensities = None if data.propensities is None else data.propensities[order]
        self.longest = int(steps.max()) + 1
        require(
            self.longest <= (data.horizon or self.longest),
            f"horizon is {data.horizon}, but an episode has {self.longest} steps.",
        )
        self.limit = data.horizon or self._limit()
        # Rows that show no successor, for a fit that looks past the time limit.
        self.blind = torch.zeros_like(self.terminated) if data.blind is None else data.blind[order]
        last = self.steps == (self.limit or 0) - 1
        self.timed_out = last & self.terminated[last].all()
        self.odd = self.half()
        self.progress = tqdm(delay=5, leave=False, unit=" backups")

    def batch(self, data: LoggedData, observations: Tensor) -> Tensor:
        space = self.spec.observation
        return shaped(recoded(observations, data.space, space), space)

    def _limit(self) -> int | None:
        """The time limit, if episodes pile up at the longest length or are cut only there."""
        lasts = self.episodes.diff(append=self.episodes[-1:] + 1) != 0
        ends, cut = self.steps[lasts], self.steps[lasts & ~self.terminated]
        piled, prior = ((ends == self.longest - back).sum() for back in (1, 2))
        only = len(cut) and cut.min() == self.longest - 1
        return self.longest if only or piled > 2 * prior + 2 else None

    def fingerprints(self, views: Tensor) -> Tensor:
        """A hash of each episode, from the `views` as a policy reads them."""
        parts = keys(views.float())[self.before] >> 16, self.actions, self.rewards.float()
        hashes = keys(torch.stack([part.double() for part in (*parts, self.steps)], 1))
        episodes = self.by_episode(hashes * (hashes >> 32 | 1)) >> 32 & 0xFFFFFFFF
        return self.by_episode(parts[0] * (self.steps == 0)) << 32 | episodes

    def discounted(self, amounts: Tensor) -> Tensor:
        return amounts if self.discount is None else amounts * self.discount ** self.steps.double()

    def mean_return(self) -> float:
        return float(self.discounted(self.rewards).sum() / (self.steps == 0).sum())

    def unfinished(self) -> Tensor:
        """[n]: at the last row of an episode that was cut, the weight of the steps after it."""
        cut = (self.episodes.diff(append=self.episodes[-1:] + 1) != 0) & ~self.terminated
        if self.discount is None:
            return (cut & (self.steps + 1 != (self.limit or 0))).double()
        return self.discounted(cut.double()) * self.discount

    def by_episode(self, amounts: Tensor) -> Tensor:
        return amounts.new_zeros(int(self.episodes[-1]) + 1).index_add_(0, self.episodes, amounts)

    def half(self, digit: int = 0) -> Tensor:
        """[n]: the rows of a random half of the episodes. Each `digit` splits them anew."""
        count, generator = int(self.episodes[-1]) + 1, torch.Generator().manual_seed(0)
        return (torch.randperm(count, generator=generator) >> digit & 1).bool()[self.episodes]

    def possible_returns(self, reach: float) -> tuple[float, float]:
        """The bounds on a sum of `reach` logged rewards, of which only the last ends an episode."""
        (low, high), (last_low, last_high) = self._reward_ranges
        least = max(reach * low + last_low, reach * min(low, last_low))
        return least, min(reach * high + last_high, reach * max(high, last_high))

    @cached_property
    def _reward_ranges(self) -> list[list[float]]:
        """Of the rows that go on, and of those that terminate. Both include 0."""
        parts = self.rewards[~self.terminated], self.rewards[self.terminated]
        return [[*map(float, nn.functional.pad(each, (0, 1)).aminmax())] for each in parts]

    def sweeps(self, horizon: int) -> int:
        """The backups that a shared regressor needs."""
        if self.discount is None:
            return horizon
        return math.ceil(math.log(_RESIDUE) / math.log(self.discount)) if self.discount else 1

    def plan(
        self,
        regressors: Sequence[Regressor],
        backup: Backup,
        values: Tensor | None = None,
        rules: Sequence[object] | None = None,
    ) -> Iterator[Estimate]:
        """`plan_backward`, which skips steps that would repeat a settled one.

        `rules` differ between any two steps whose backups do.
        """
        discount = 1.0 if self.discount is None else self.discount
        step, rules = len(regressors), rules or regressors
        while step:
            last = None
            for estimate in plan_backward(regressors[:step], backup, values, discount):
                step -= 1
                self.progress.update()
                yield estimate
                now, regressor = estimate.action_values, regressors[step]
                shared = regressor is regressors[0] is regressors[-1]
                waits = not shared or (isinstance(regressor, Stage) and not regressor.chose)
                if not waits and last is not None and _settled(last, now):
                    break
                last = now
            while step and rules[step - 1] is rules[step]:
                step -= 1
                yield estimate
            values = discount * state_values(estimate) if step else None

    def by_step(self, **options: bool) -> list["Stage"]:
        rows = self.steps.argsort(stable=True).split(self.steps.bincount().tolist())
        stages = [
            Stage(self, own, step, self.arrivals(rows[step - 1] if step else own[:0]), **options)
            for step, own in enumerate(rows)
        ]
        for stage, following in pairwise(stages):
            stage.lead_to(following)
        return stages

    def pooled(self, **options: bool) -> "Stage":
        rows = torch.arange(len(self.steps))
        stage = Stage(self, rows, 0, self.arrivals(rows), **options)
        stage.lead_to(stage)
        unused = self.blind | (self.timed_out & (self.discount is None))
        if not unused.all():
            stage.rows = stage.rows._replace(counts=_counts(~unused))
        return stage

    def arrivals(self, rows: Tensor) -> Tensor:
        return self.after[rows][~self.terminated[rows]]

    def seen(self, views: Tensor) -> Tensor:
        """A few of the views, as the featurizer takes them."""
        return rows_of(self.views, views).to_dense().to(self.featurizer.device)

    def read(
        self, views: Tensor, featurize: Callable[[Tensor, slice], Tensor], step: int
    ) -> Tensor:
        """`featurize(observations, their places)` of those views, on the CPU."""
        featurizer = self.featurizer
        size = max(
            self.spec.observation.size,
            featurizer.dim * featurizer.num_actions // featurizer.blocks**2,
        )
        features = joined(
            len(views),
            views.split(max(1, _CHUNK_ENTRIES // size)),
            lambda part, own: featurize(self.seen(part), own).cpu(),
        )
        return finite(features, step)


class Stage(Regressor):
    """The log's rows `own`, read as at `step`. It chooses its columns on fits 1, 2, 4, 8, ….

    Without `search` it reads them all. With `cautious` it also reads those that were never tried.
    With `tables`, a chosen indicator brings all the others that exclude it, as in a one-hot code.
    If `confounded`, it also reads the columns on which the log's actions were chosen.
    """

    confounded = False

    def __init__(
        self,
        log: Log,
        own: Tensor,
        step: int,
        arrivals: Tensor,
        search: bool = True,
        cautious: bool = False,
        tables: bool = True,
    ) -> None:
        self.log, self.own, self.step = log, own, step
        self.views = torch.cat([log.before[own], arrivals]).unique()
        self.start = torch.searchsorted(self.views, log.before[own])
        self.actions = log.actions[own]
        self.rows = Rows.single(self.actions, torch.full_like(own, -1), log.rewards[own])
        self.search, self._cautious, self._tables, self._fits = search, cautious, tables, 0
        self._taken: Tensor | None = None
        self.columns: Tensor = None  # type: ignore[assignment]
        self.options = NextActions(None if log.legal is None else log.legal[self.views])

    def lead_to(self, following: "Stage") -> None:
        after = torch.searchsorted(following.views, self.log.after[self.own])
        self.rows = self.rows._replace(after=after.masked_fill(self.log.terminated[self.own], -1))

    def fit(self, targets: Tensor) -> Fit:
        self.chose = self._fits & (self._fits - 1) == 0  # Values change ever more slowly.
        if self.chose:
            self.read(self.chosen_for(targets))
        self._fits += 1
        return self.regressor.fit(targets)

    @property
    def fixed(self) -> bool:
        """Whether its columns are the same for any targets."""
        return not self.search or self._one_hot is not None

    @property
    def recurs(self) -> bool:
        """Whether its columns tell only a few states apart, so that outcomes can be counted."""
        return self._whole.shape[0] * _RECURRING <= len(self.own)

    def chosen_for(self, targets: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """The columns that predict the reward or the rest of `targets`, in all or some rows."""
        if self._one_hot is not None:
            return self._one_hot
        if not self.search:
            return torch.arange(self.log.featurizer.width)
        features, blocks = self._features(), self._blocks(among)
        parts = parts_of(targets, self.rows.rewards)[among]
        if self._tables and parts[:, 1].any():  # Ends are often plainer than a sparse reward.
            parts = torch.cat([parts, self.log.terminated[self.own][among, None]], 1)
        shared = self._tables and len(self.own) == len(self.log.steps)
        known = self._untested(features) if self._cautious and not shared else None
        strictness = _STRICTNESS if shared else 1.0
        own = features if isinstance(among, slice) else rows_of(features, among)
        columns = select(own, parts, blocks, known, strictness=strictness).columns
        if self.confounded and blocks is not None:
            columns = torch.cat([columns, self._confounders]).unique()
        if self._tables and blocks is not None:
            family = torch.cat([columns, relatives(features, columns)])
            if exclusive(features.index_select(1, family)):
                return family
            columns = family if len(family) <= len(columns) + _MOST_RELATIVES else columns
        if self._cautious and shared:
            columns = torch.cat([columns, self._untested(features)])
        return columns.unique()

    def read(self, columns: Tensor) -> None:
        """Fit on these columns from now on. Views that they do not tell apart become one state."""
        columns = columns.sort().values
        if self.columns is not None and torch.equal(columns, self.columns):
            return
        self.columns, featurizer = columns, self.log.featurizer
        actions, chosen = featurizer.num_actions, columns.to(featurizer.device)
        require_memory(
            24 * len(self.views) * len(columns) * actions // featurizer.blocks,
            f"featurizer, with {len(columns):,} features for {len(self.own):,} transitions,",
            "Use fewer of either.",
        )
        if self.log.stays_sparse:
            states = rows_of(self.log.views, self.views).index_select(1, columns)
            states = states.to(featurizer._like.dtype).to_dense()[:, None]
        else:
            states = self._read(self.views, lambda x, _: featurizer.rows(x, self.step, chosen))
        self.tabular = self._tables and featurizer.blocks == actions and exclusive(states[:, 0])
        if self.tabular:
            index, size = IndicatorQ.index(states), len(columns) + 1
        else:
            firsts, index = distinct(keys(states))
            states, size = states[firsts], len(firsts)
            # Where the states outgrow the cache, a backup's time is that of reading them.
            states = states.double() if states.numel() <= _MOST_EXACT else states
        rows = self.rows._replace(pairs=index[self.start] * actions + self.actions)
        options = NextActions(self.options.legal, index)
        if self.tabular:
            self._whole: _Counts | Ridge = _Counts(rows, (size, actions), 1.0, options)
        else:
            taken = states.expand(-1, actions, -1)[index[self.start], self.actions]
            scaling = Standardizer.by_spread(taken)
            self._whole = _Dense(actions, featurizer.blocks, 1.0, lambda _: scaling, columns)
            self._whole.add(states, None, rows)
            self._whole.options = options
        self.regressor = self.on(None)

    def on(self, rows: Tensor | None) -> Linear:
        """Least squares on the stage's share of the log's `rows` [n], or on all of it.

        Its leverages are those of a ridge of 1, on columns that are scaled into [−1, 1].
        """
        whole = self._whole
        if isinstance(whole, Ridge):
            return (whole if rows is None else whole.weighted(_counts(rows[self.own]))).bounded()
        counts = whole.rows.counts * (1 if rows is None else _counts(rows[self.own]))
        return _Counts(whole.rows._replace(counts=counts), whole.shape, 1.0, whole.options)

    @cached_property
    def _one_hot(self) -> Tensor | None:
        """The columns that are lit, if the features are indicators of states."""
        featurizer = self.log.featurizer
        if not self._tables or featurizer.blocks != featurizer.num_actions:
            return None
        views = self.views[self.start.unique()]
        if (encoder := indicators_of(featurizer)) is not None:
            return self._read(views, lambda seen, _: encoder.index(seen)).unique()
        if self.log.stays_sparse or len(views) * featurizer.width > _CHUNK_ENTRIES:
            features = self._features()
        else:
            features = self._read(views, lambda seen, _: featurizer.rows(seen, self.step)[:, 0])
        varied = torch.lt(*extent(features))
        if not binary(rows_of(features, torch.arange(len(features))[:64]))[varied].all():
            return None
        family = relatives(features, views[:0])
        return family if len(family) and binary(features)[varied].all() else None

    @cached_property
    def _confounders(self) -> Tensor:
        """The columns that predict the logged action.

        One with an effect too weak to be selected would still bias an estimate, as its effect
        would be credited to the action.
        """
        taken = nn.functional.one_hot(self.actions).float()
        return select(self._features(), taken, strictness=_STRICTNESS).columns

    def _features(self) -> Tensor:
        """[n, width]: the features of the action that was taken. Only a shared stage keeps them."""
        if self._taken is not None:
            return self._taken
        featurizer = self.log.featurizer
        if self.log.stays_sparse:
            return rows_of(self.log.views, self.log.before[self.own]).to(featurizer._like.dtype)
        require_memory(
            12 * len(self.own) * featurizer.width,
            f"featurizer, with {featurizer.width:,} features for {len(self.own):,} transitions,",
            "Use fewer of either.",
        )
        actions = self.actions.to(featurizer.device)
        features = self._read(
            self.views[self.start],
            lambda seen, own: featurizer.taken(seen, actions[own], self.step),
        )
        self._taken = features if len(self.own) == len(self.log.steps) else None
        return features

    def _blocks(self, among: Tensor | slice = slice(None)) -> Tensor | None:
        return None if self.log.featurizer.blocks == 1 else self.actions[among]

    def _read(self, views: Tensor, featurize: Callable[[Tensor, slice], Tensor]) -> Tensor:
        return self.log.read(views, featurize, self.step)

    def _untested(self, taken: Tensor) -> Tensor:
        """The columns that vary far less in the logged actions than they could in the others.

        No test can find that such a column matters, so the bonus has to see it regardless.
        """
        if hasattr(self, "_shares"):
            return self._shares

        def moments(seen: Tensor, _: slice) -> Tensor:
            rows = self.log.featurizer.rows(seen, self.step)
            return torch.stack(torch.var_mean(rows, 1, correction=0), 1)

        blocks, within, means = self._blocks(), torch.zeros(1, 1), taken
        if blocks is None:
            within, means = self._read(self.views[self.start], moments).unbind(1)
        between, centre = variance_and_mean(means)
        spread, shares = within.mean(0) + between, torch.ones_like(centre)
        for block in [None] if blocks is None else blocks.unique():
            own = taken if block is None else rows_of(taken, blocks == block)
            variance, mean = variance_and_mean(own)
            possible = spread + (mean - centre).square()
            shares = torch.minimum(shares, torch.where(spread > 0, variance / possible, 1))
        order = shares.argsort(stable=True)[:_MOST_UNTESTED]
        self._shares: Tensor = order[shares[order] < 1 / 4]
        return self._shares


class _Counts(Table):
    """Plain means, where the ridge sets only the leverages."""

    @cached_property
    def _inverses(self) -> Tensor:
        # A ridge that fades with the visits stops a state that once led to itself from being a
        # trap. Its last trace makes the shorter of two paths to a reward worth a little more.
        return (self.leverages.reciprocal() - 1 + self.leverages + 1e-3).reciprocal()

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        return sums * self._inverses.view(*self.shape, *[1] * (sums.ndim - 2))

    def head(self, fit: Fit, confidence: Confidence) -> nn.Module:
        return IndicatorQ(confidence.values(fit.values, self.leverages))


class _Dense(Ridge):
    def values(self, weights: Tensor) -> Tensor:
        """As `Ridge` gives them, by the transposed product, which for many states is quicker."""
        states = self._states
        columns = weights.to(states.dtype).movedim(1, -1).flatten(0, -2)
        return (
            (columns @ states.flatten(0, 1).T).T.double().reshape(*self.shape, *weights.shape[2:])
        )


def compacted(regressors: Sequence[Linear]) -> list[Linear]:
    """The same fits, from one row for all equal ones, and without those that are left out."""
    made = {}
    for regressor in set(regressors):
        rows, made[regressor] = regressor.rows, copy.copy(regressor)
        vars(made[regressor])["leverages"] = regressor.leverages
        used = rows.counts > min(0.5, float(rows.counts.max()) / 2)
        rows = rows.take(used)
        firsts, cell = distinct(keys(torch.stack([rows.pairs, rows.after, rows.rewards], 1)))
        made[regressor].rows = rows.take(firsts)._replace(counts=cell.bincount(rows.counts))
    return [made[regressor] for regressor in regressors]


def _settled(last: Tensor, now: Tensor) -> bool:
    if last.shape != now.shape:
        return False
    # A change in a sample of the states is enough to go on, and is quicker to see.
    samples = ((last[::stride], now[::stride]) for stride in (1 + now.numel() // _MOST_EXACT, 1))
    return all(
        (new - old).abs().max() <= _SETTLED * (new.max() - new.min()) for old, new in samples
    )


def _counts(used: Tensor) -> Tensor:
    return used.double().clamp(min=_LEFT_OUT)
