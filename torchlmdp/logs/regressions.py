"""A log as the regressions of fitted Q-iteration: one for each step, or one that all share."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchlmdp.data.matching import row_fingerprints
from torchlmdp.data.state_index import Numbering
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.heads.iteration import Backup, Bonus, Estimate, plan_backward
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import Fit, Linear, NextActions, Regressor, Table
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.logs.columns import (
    ROWS_PER_WEIGHT,
    ColumnSearch,
    Selecting,
    read,
    require_tables,
    stays_sparse,
)
from torchlmdp.logs.episode_log import ROWS_PER_STATE, EpisodeLog
from torchlmdp.matrices.columns import magnitudes
from torchlmdp.matrices.rows import one_term_each, pairs_of
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.planning.stationarity import counts_agree, fits_agree
from torchlmdp.selection.sequential import SHORT_HORIZON

# Steps. Fitted on continuous features, values this far back no longer change the best action, and
# only gather errors. It is about the horizon of the usual discount of 0.99.
LOOK_AHEAD = 128
_LEFT_OUT = 1e-30  # The count of a row that a fit must not use. At 0, a fit to none would be NaN.
_RESIDUE = 1e-3  # Discounted iteration stops when this share of the horizon's weight is left.
_SETTLED = 1e-6  # A change in targets, as a share of their range, that is not worth another fit.
_MOST_CALIBRATED = 2**26  # Entries. Evenly spaced rows stand for the rest.
_MOST_EXACT = 2**18  # Feature values that are held in float64. More would outgrow the cache.

AnyBackup = TypeVar("AnyBackup", bound=Backup)


class StepRegression(Regressor):
    """Least squares on the log's rows at `step`, or with None at all steps, once it has `columns`.

    `members` are those rows' indices, and `states` the log's states that they start from or that
    the step before arrives at. `start` is each row's place among the states. Only the rows that are
    `used` count in a fit.
    """

    def __init__(self, log: EpisodeLog, featurizer: Featurizer, step: int | None) -> None:
        self._log, self._featurizer, self._step = log, featurizer, step or 0
        self.members, self.states = log.rows_at(step), log.states_at(step)
        self.rows = log.rows(step)
        self.start = one_term_each(self.rows.pairs) // featurizer.num_actions
        legal = None if log.legal is None else log.legal[self.states]
        self.next_actions = NextActions(legal, terms=log.spec.terms)
        self.used = log.inner | ~log.inner.any() if step is None else self.start >= 0
        self.columns = torch.tensor([-1])

    def read(self, columns: Tensor) -> None:
        """Fit on these columns from now on. States that they do not tell apart become one."""
        if torch.equal(columns, self.columns):
            return
        self.columns, featurizer, actions = columns, self._featurizer, self._featurizer.num_actions
        features = self._features()
        indicators = featurizer.blocks == actions and ((features == 0) | (features == 1)).all()
        one_hot = indicators and (features.sum(-1) <= 1).all()
        self.tabular = bool(one_hot) and self.next_actions.terms is None  # Terms need a joint fit.
        if self.tabular:  # The last state is that which lights no column.
            index = nn.functional.pad(features[:, 0], (0, 1), value=0.5).argmax(1)
        elif featurizer.blocks == actions:
            index, distinct = Numbering().add(row_fingerprints(features))
            features = features[distinct]
        else:
            index = torch.arange(len(features))
        starts, taken = index[self.start], self.rows.pairs % actions
        rows = self.rows._replace(pairs=pairs_of(starts, taken, actions))
        arrivals = self.next_actions._replace(states=index)
        self.whole: Linear
        if self.tabular:
            self.whole = _Means(rows, (len(columns) + 1, actions), 1.0, arrivals)
        else:
            features = features.double() if features.numel() <= _MOST_EXACT else features
            scaling = Standardizer.by_spread(
                features.expand(-1, actions, -1)[starts, one_term_each(taken)]
            )
            self.whole = _Bounded(features, rows, actions, 1.0, arrivals, lambda _: scaling)
        self.regressor = self.on(None)

    def _features(self) -> Tensor:
        """[states, A or 1, columns]."""
        log, featurizer = self._log, self._featurizer
        if stays_sparse(log, featurizer):
            chosen = log.observations(self.states).index_select(1, self.columns)
            return chosen.to(featurizer._like.dtype).to_dense()[:, None]
        columns, step = self.columns.to(featurizer.device), self._step
        entries = featurizer.num_actions // featurizer.blocks * len(columns)
        return read(
            log, featurizer, self.states, entries, lambda x, _: featurizer.rows(x, step, columns)
        )

    def on(self, rows: Tensor | None) -> Linear:
        """The fit to its share of the log's `rows` [n], or to all of that."""
        used = self.used if rows is None else self.used & rows[self.members]
        return self.whole if used.all() else self.whole.weighted(used.double().clamp(min=_LEFT_OUT))

    def fit(self, targets: Tensor) -> Fit:
        return self.regressor.fit(targets)

    def taken(self, rows: Tensor | slice = slice(None), most: int | None = None) -> Tensor:
        """[rows, columns]: the features of some rows' states and actions, in the first columns."""
        actions, pairs = self.whole.shape[1], one_term_each(self.rows.pairs)[rows]
        return (
            self._features()[..., :most]
            .expand(-1, actions, -1)[pairs // actions, pairs % actions]
            .float()
        )

    @property
    def recurs(self) -> bool:
        """Whether its columns tell only a few states apart."""
        return self.whole.shape[0] * ROWS_PER_STATE <= len(self.members)


class LoggedRegressions:
    """The regression at each of the `steps`. With a `horizon` they are `pooled`: one serves all."""

    def __init__(self, log: EpisodeLog, featurizer: Featurizer, horizon: int | None) -> None:
        self.log, self.featurizer, self.pooled = log, featurizer, horizon is not None
        steps = [None] if self.pooled else range(log.longest)
        self.distinct = [StepRegression(log, featurizer, step) for step in steps]
        require_tables(sum(len(each.states) for each in self.distinct), log.spec.num_actions)
        discounted = self.pooled and log.discount is not None
        self.steps = self.distinct * (_sweeps(log.discount) if discounted else horizon or 1)

    def __len__(self) -> int:
        return len(self.steps)

    def choose_columns(self, backup: Backup, selecting: Selecting) -> None:
        """Plan once, and choose columns for the `targets` [n] on the way.

        A pooled regression chooses on fits 1, 2, 4, 8, …, as its values change ever more slowly.
        """
        steps = self.steps[:LOOK_AHEAD] if self.pooled else self.steps
        log, self.targets = self.log, torch.zeros_like(self.log.rewards)

        def choosing(_: Regressor, targets: Tensor, step: int) -> Estimate:
            regression, left = steps[step], len(steps) - step
            if left == 1 or not self.pooled:
                read_at = 0 if self.pooled else step
                self._search = ColumnSearch(
                    log, self.featurizer, regression.members, read_at, selecting
                )
            if left & (left - 1) == 0 or not self.pooled:
                regression.read(self._search.columns(targets))
            self.targets[regression.members] = targets
            return (backup if step else Bonus())(regression, targets, step)  # Nothing reads step 0.

        deque(self._plan(steps, choosing), 0)

    def steps_agree(self, exactly: bool) -> bool:
        """Whether the pooled regression predicts as well as separate steps do.

        With `exactly`, any difference that counting shows is reason enough to part them.
        """
        log, (pooled,) = self.log, self.distinct
        low, high = log.rewards[pooled.used].aminmax()
        if log.rewards.max() - log.rewards.min() > 2 * (high - low):
            return False  # Only the last step pays this, however seldom, and a pool would miss it.
        weights = self.featurizer.blocks * (len(pooled.columns) + 1)
        thin = log.steps.bincount().median() < ROWS_PER_WEIGHT * weights
        if thin and log.longest > SHORT_HORIZON and not (exactly or pooled.recurs):
            return True  # Long episodes' steps lie in different regions, and too few rows in each.
        # An effect that changes its sign with the step cancels in the pool, and is seen only apart.
        columns, apart = pooled.columns, {0, int(log.steps.median()), log.longest - 1}
        found = [self._search.columns(self.targets, log.steps == step) for step in apart]
        pooled.read(torch.cat([columns, *found]).unique())
        agree = pooled.recurs and self._counts_agree()
        if not agree and not (pooled.recurs and exactly):
            regressor, generator = pooled.whole, torch.Generator().manual_seed(0)
            noise = torch.randn(len(log), 2, dtype=torch.float64, generator=generator)
            scores = regressor.fit(noise).values.mean(1)[regressor.next_actions.states]
            if isinstance(regressor, Ridge) and (scaling := regressor.standardizer) is not None:
                # Left-out errors need the leverages of the fit itself, and one term in each row.
                rows = regressor.rows._replace(pairs=one_term_each(regressor.rows.pairs))
                regressor = Ridge(
                    scaling(regressor.states), rows, log.spec.num_actions, 1.0, NextActions()
                )
            agree = fits_agree(regressor, log.steps, pooled.used, scores)
        pooled.read(columns)
        return agree

    def _counts_agree(self) -> bool:
        (pooled,) = self.distinct
        rows, states = pooled.whole.rows, pooled.whole.next_actions.states
        assert states is not None
        moves = rows._replace(after=states[rows.after].where(rows.after >= 0, -1))
        inner = pooled.used  # The other rows show their reward, but not where they lead.
        rewards, steps = moves._replace(after=0 * moves.after), self.log.steps
        return counts_agree(moves.take(inner), steps[inner]) and counts_agree(rewards, steps)

    def regressors(self, rows: Tensor | None) -> list[Linear]:
        """Each step's fit to the log's `rows` [n], or to all."""
        made = [each.regressor if rows is None else each.on(rows) for each in self.distinct]
        return made * len(self) if self.pooled else made

    def plan(
        self, regressors: Sequence[Linear], backup: Backup, rules: Sequence[object] | None = None
    ) -> Iterator[Estimate]:
        """`plan_backward`, which repeats a pooled estimate once its targets have settled.

        `rules` must differ between any two steps whose backups do.
        """
        last: Estimate | None = None

        def settling(regressor: Regressor, targets: Tensor, step: int) -> Estimate:
            nonlocal last
            if last is not None and self.pooled and (not rules or rules[step] is rules[step + 1]):
                change = (targets - last.fit.targets).abs().max()
                if change <= _SETTLED * (targets.max() - targets.min()):
                    return last
            last = backup(regressor, targets, step)
            return last

        return self._plan(regressors, settling)

    def _plan(self, regressors: Sequence[Regressor], backup: Backup) -> Iterator[Estimate]:
        discount = 1.0 if self.log.discount is None else self.log.discount
        estimates = plan_backward(regressors, backup, None, discount)
        return iter(tqdm(estimates, "Backups", len(regressors), leave=False, delay=5))

    def merged(self, regressors: Sequence[Linear]) -> list[Linear]:
        """The same fits, from one row for each move, which is quicker where states recur."""
        made = []
        for regressor in regressors[: len(self.distinct)]:
            rows, twin = regressor.rows, copy.copy(regressor)
            twin.rows = rows.take(rows.counts > rows.counts.max() / 2).merged()[0]
            if isinstance(regressor, Table):  # Its leverages come from its rows.
                vars(twin)["leverages"] = regressor.leverages
            made.append(twin)
        return made * len(regressors) if self.pooled else made


def logged_regressions(
    log: EpisodeLog,
    featurizer: Featurizer,
    backup_for: Callable[[LoggedRegressions], AnyBackup],
    selecting: Selecting,
    horizon: int | None,
    sharing: Literal["always", "if alike", "if equal"] = "if alike",
) -> tuple[LoggedRegressions, AnyBackup]:
    """Regressions with their columns chosen, and their backup.

    They are pooled over `horizon` steps as `sharing` says, and never if that is None.
    """
    if horizon is not None and (sharing == "always" or _same_at_each_step(log, featurizer)):
        pooled = LoggedRegressions(log, featurizer, horizon)
        pooled.choose_columns(backup := backup_for(pooled), selecting)
        untested = sharing == "always" or log.longest == 1
        if untested or pooled.steps_agree(sharing == "if equal"):
            return pooled, backup
    apart = LoggedRegressions(log, featurizer, None)
    apart.choose_columns(backup := backup_for(apart), selecting)
    return apart, backup


def calibrated(features: Encoder | Featurizer, log: EpisodeLog) -> Featurizer:
    """`features` crossed with the log's actions, with any scale that they lack taken from it."""
    featurizer = as_featurizer(features, log.spec.num_actions).to(features.device).eval()
    if not featurizer.calibrated:
        every = -(-len(log) * log.spec.observation.size // _MOST_CALIBRATED)
        featurizer.calibrate(log.observations(log.before[::every]).to_dense().to(featurizer.device))
    return featurizer


def _sweeps(discount: float | None) -> int:
    return math.ceil(math.log(_RESIDUE) / math.log(discount)) if discount else 1


def _same_at_each_step(log: EpisodeLog, featurizer: Featurizer) -> bool:
    """Whether the featurizer gives the same features at the first, the second and the last step."""
    seen = log.observations(log.before[:: -(-len(log) // 4)]).to_dense().to(featurizer.device)
    steps = {min(1, log.longest - 1), log.longest - 1} - {0}
    return all(torch.equal(featurizer.rows(seen, 0), featurizer.rows(seen, each)) for each in steps)


class _Bounded(Ridge):
    """Its leverages are those of columns that are scaled into [−1, 1], whatever its fit's are.

    For an indicator they are then about 1 before the first visit and 1/n after n, as in a table.
    """

    def _factor(self) -> None:
        super()._factor()
        played = self._scaled.flatten(0, 1)[self.rows.pairs.flatten() // self._blocks]
        scales = magnitudes(played).to(played.dtype)
        bounded = Ridge(self._scaled / scales, self.rows, self.shape[1], 1.0, self.next_actions)
        self.whitener = bounded.whitener / scales
        self._frozen_whitener = self.unscaled(self.whitener.double()).to(played.dtype)

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """The steps that pool their data share one whitener."""
        limits = self.standardizer.limits if self.standardizer else None
        return FittedQ(confidence, self.unscaled(fit.weights), self._frozen_whitener, limits)


class _Means(Table):
    """A table of plain means, where the ridge sets only the leverages."""

    @cached_property
    def _inverses(self) -> Tensor:
        # A ridge that fades with the visits stops a state that once led to itself from being a
        # trap. Its last trace makes the shorter of two paths to a reward worth a little more.
        return (self.leverages.reciprocal() - 1 + self.leverages + 1e-3).reciprocal()

    def solve(self, sums: Tensor, start: Tensor | None = None) -> Tensor:
        if start is not None:
            sums = sums + start * self.visits()
        return sums * self._inverses.view(*self.shape, *[1] * (sums.ndim - 2))

    def frozen(self, fit: Fit, confidence: Confidence) -> nn.Module:
        """A state that the log never showed gets each action's mean value over the others.

        The values are linear in the columns, so a count that was only 0 or 1 keeps its slope.
        """
        values = confidence.values(fit.values, lambda: self.leverages)
        visits = self.visits().sum(1)
        values = values.where(visits[:, None] > 0.5, visits @ values / visits.sum())
        weights, whitener = (
            torch.cat([table[:-1] - table[-1], table[-1:]]).T
            for table in (values, self.leverages.sqrt())
        )
        return FittedQ(weights=weights, whitener=whitener[:, None])
