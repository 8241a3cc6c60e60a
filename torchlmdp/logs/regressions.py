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
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.iteration import Backup, Bonus, Estimate, plan_backward
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import Buffer, Fit, Linear, NextActions, Table
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.logs.columns import ROWS_PER_WEIGHT, ColumnSearch, Selecting
from torchlmdp.logs.episode_log import ROWS_PER_STATE, EpisodeLog
from torchlmdp.matrices.columns import magnitudes
from torchlmdp.matrices.rows import Rows, one_term_each, pairs_of
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.planning.stationarity import counts_agree, fits_agree
from torchlmdp.selection.sequential import SHORT_HORIZON

# Steps. Fitted on continuous features, values this far back no longer change the best action, and
# only gather errors. It is about the horizon of the usual discount of 0.99.
LOOK_AHEAD = 128
_LEFT_OUT = 1e-30  # The count of a row that a fit must not use. At 0, a fit to none would be NaN.
_RESIDUE = 1e-3  # Discounted iteration stops when this share of the horizon's weight is left.
_MOST_EXACT = 2**18  # Feature values that are held in float64. More would outgrow the cache.

AnyBackup = TypeVar("AnyBackup", bound=Backup)


class StepRegression(Buffer):
    """The log's rows at `step`, or with None at all steps, and least squares on their `columns`.

    `members` are those rows' indices, and `states` the log's states that they start from or that
    the step before arrives at. `start` is each row's place among the states. Only the rows that are
    `used` count in a fit.
    """

    def __init__(self, log: EpisodeLog, featurizer: Featurizer, step: int | None) -> None:
        self._log, self._featurizer, self._step = log, featurizer, step or 0
        self.members, self.states = log.rows_at(step), log.states_at(step)
        self.start = torch.searchsorted(self.states, log.before[self.members])
        following = self.states if step is None else log.states_at(step + 1)
        after = torch.searchsorted(following, log.after[self.members])
        self.rows = Rows.single(
            pairs_of(self.start, log.actions[self.members], log.spec.num_actions),
            after.masked_fill(log.terminated[self.members], -1),
            log.rewards[self.members],
            log.transitions[self.members].offsets,
        )
        self.legal = None if log.legal is None else log.legal[self.states]
        self.used = log.covered[self.members]
        if step is None and log.inner.any():
            self.used &= log.inner
        self.columns = torch.tensor([-1])

    def read(self, columns: Tensor) -> None:
        """Fit on these columns from now on. States that they do not tell apart become one cell."""
        if torch.equal(columns, self.columns):
            return
        self.columns, actions, terms = columns, self._featurizer.num_actions, self._log.spec.terms
        features = self._log.features(self._featurizer, self.states, self._step, columns)
        by_state = self._featurizer.blocks == actions
        one_hot = ((features == 0) | (features == 1)).all() and (features.sum(2) <= 1).all()
        self.tabular = by_state and terms is None and bool(one_hot)  # Terms need a joint fit.
        cells = torch.arange(len(features))
        if self.tabular:  # The last cell is that which lights no column.
            cells = nn.functional.pad(features[:, 0], (0, 1), value=0.5).argmax(1)
        elif by_state:
            cells, distinct = Numbering().add(row_fingerprints(features))
            features = features[distinct]
        self.cells, taken = cells[self.start], self.rows.pairs % actions
        rows = self.rows._replace(pairs=pairs_of(self.cells, taken, actions))
        arrivals = NextActions(self.legal, cells, terms=terms)
        self.whole: Linear
        if self.tabular:
            self.whole = _Means(rows, (len(columns) + 1, actions), 1.0, arrivals)
        else:
            features = features.double() if features.numel() <= _MOST_EXACT else features
            played = features.expand(-1, actions, -1)[self.cells, one_term_each(taken)]
            scaling = Standardizer.by_spread(played)
            self.whole = _Bounded(features, rows, actions, 1.0, arrivals, lambda _: scaling)
        self.regressor = self.on(torch.ones_like(self._log.terminated))

    def on(self, rows: Tensor) -> Linear:
        """The fit to its share of the log's `rows` [n]."""
        used = self.used & rows[self.members]
        return self.whole if used.all() else self.whole.weighted(used.double().clamp(min=_LEFT_OUT))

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
        log.require_tables(sum(len(each.states) for each in self.distinct))
        if self.pooled and log.discount is not None:
            horizon = math.ceil(math.log(_RESIDUE) / math.log(log.discount)) if log.discount else 1
        self.steps = self.distinct * (horizon or 1)

    def __len__(self) -> int:
        return len(self.steps)

    def choose_columns(self, backup: Backup, selecting: Selecting) -> None:
        """Plan once, and choose columns for the `targets` [n] on the way.

        A pooled regression chooses on fits 1, 2, 4, 8, …, as its values change ever more slowly.
        """
        steps = self.steps[:LOOK_AHEAD] if self.pooled else self.steps
        log, self.targets = self.log, torch.zeros_like(self.log.rewards)

        def choosing(_: object, targets: Tensor, step: int) -> Estimate:
            regression, left = steps[step], len(steps) - step
            if left == 1 or not self.pooled:
                at = 0 if self.pooled else step
                self._search = ColumnSearch(log, self.featurizer, regression.members, at, selecting)
            if left & (left - 1) == 0 or not self.pooled:
                regression.read(self._search.columns(targets))
            self.targets[regression.members] = targets
            # Nothing reads the values of step 0.
            return (backup if step else Bonus())(regression.regressor, targets, step)

        deque(self.plan(steps, choosing), 0)

    def steps_agree(self, exactly: bool) -> bool:
        """Whether the pooled regression predicts as well as separate steps do.

        With `exactly`, any difference that counting shows is reason enough to part them.
        """
        log, (pooled,) = self.log, self.distinct
        low, high = log.rewards[log.inner | ~log.inner.any()].aminmax()
        if log.rewards.max() - log.rewards.min() > 2 * (high - low):
            return False  # Only the last step pays this, however seldom, and a pool would miss it.
        weights = self.featurizer.blocks * (len(pooled.columns) + 1)
        thin = log.steps.bincount().median() < ROWS_PER_WEIGHT * weights
        if thin and log.longest > SHORT_HORIZON and not (exactly or pooled.recurs):
            return True  # Long episodes' steps lie in different regions, and too few rows in each.
        # An effect that changes its sign with the step cancels in the pool, and is seen only apart.
        wider, apart = copy.copy(pooled), {0, int(log.steps.median()), log.longest - 1}
        found = [self._search.columns(self.targets, log.steps == step) for step in apart]
        wider.read(torch.cat([pooled.columns, *found]).unique())
        regressor, cells, used = wider.whole, wider.whole.next_actions.states, pooled.used
        assert cells is not None
        if wider.recurs:  # The rows that are not used show their reward, but not where they lead.
            rows = regressor.rows._replace(offsets=None)
            moves = rows._replace(after=cells[rows.after].where(rows.after >= 0, -1)).take(used)
            rewards = rows._replace(after=0 * rows.after)
            agree = counts_agree(moves, log.steps[used]) and counts_agree(rewards, log.steps)
            if agree or exactly:
                return agree
        noise = torch.randn(len(log), 2, generator=torch.Generator().manual_seed(0)).double()
        scores = regressor.fit(noise).values.mean(1)[cells]
        if isinstance(regressor, Ridge) and (scaling := regressor.standardizer) is not None:
            # Left-out errors need the leverages of the fit itself, and one term in each row.
            rows = regressor.rows._replace(pairs=one_term_each(regressor.rows.pairs))
            states, actions = scaling(regressor.states), log.spec.num_actions
            regressor = Ridge(states, rows, actions, 1.0, NextActions())
        return fits_agree(regressor, log.steps, used, scores)

    def regressors(self, rows: Tensor) -> list[Linear]:
        """Each step's fit to the log's `rows` [n]."""
        made = [each.regressor if rows.all() else each.on(rows) for each in self.distinct]
        return made * len(self) if self.pooled else made

    def merged(self, regressors: Sequence[Linear]) -> list[Linear]:
        """The same fits, from one row for each move, which is quicker where states recur."""
        if not self.pooled or len(self) == 1:
            return [*regressors]
        rows, twin = regressors[0].rows, copy.copy(regressors[0])
        twin.rows = rows.take(rows.counts > rows.counts.max() / 2).merged()[0]
        return [twin] * len(self)

    def plan(self, buffers: Sequence[Buffer], backup: Backup) -> Iterator[Estimate]:
        """`plan_backward` at the log's discount, with a progress bar if it takes long."""
        discount = 1.0 if self.log.discount is None else self.log.discount
        estimates = plan_backward(buffers, backup, None, discount)
        return iter(tqdm(estimates, "Backups", len(buffers), leave=False, delay=5))


def logged_regressions(
    log: EpisodeLog,
    featurizer: Featurizer,
    backup_for: Callable[[LoggedRegressions], AnyBackup],
    selecting: Selecting,
    horizon: int | None,
    sharing: Literal["always", "if alike", "if equal"],
) -> tuple[LoggedRegressions, AnyBackup]:
    """Regressions with their columns chosen, and their backup.

    They are pooled over `horizon` steps as `sharing` says, and never if that is None, or if the
    features themselves change with the step.
    """
    some, last = log.before[:: -(-len(log) // 4)], log.longest - 1
    first, *later = (log.features(featurizer, some, step) for step in (0, min(1, last), last))
    if horizon is not None and (sharing == "always" or all(map(first.equal, later))):
        pooled = LoggedRegressions(log, featurizer, horizon)
        pooled.choose_columns(backup := backup_for(pooled), selecting)
        if sharing == "always" or not last or pooled.steps_agree(sharing == "if equal"):
            return pooled, backup
    apart = LoggedRegressions(log, featurizer, None)
    apart.choose_columns(backup := backup_for(apart), selecting)
    return apart, backup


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
