"""Whether the steps of a log follow the same rules, so that one fit can serve them all."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlmdp.planning.logs import Log, Stage
from torchlmdp.planning.loops import Backup
from torchlmdp.planning.selected import parts_of
from torchlmdp.planning.stationarity import counts_agree

# Steps. Fitted on continuous features, values this far back no longer change the best action, and
# only gather errors. It is about the reach of the usual discount of 0.99.
LOOK_AHEAD = 128
_MOST_GROUPS = 64
_GLANCE = 8  # Backups that give values to compare, where no columns have to be chosen.
# Imperfect features fit a little better wherever they are fitted apart. So one group of steps, or
# all, must gain these shares of the outcome's variation.
_MATERIAL = 0.01, 0.05


def reads_alike(log: Log) -> bool:
    """Whether the featurizer gives the same features at the first, the second and the last step."""
    seen = log.seen(torch.arange(0, len(log.views), -(-len(log.views) // 16)))
    first, *later = (
        log.featurizer.rows(seen, min(step, log.longest - 1)) for step in (0, 1, log.longest)
    )
    return all(torch.equal(first, other) for other in later)


def steps_agree(stages: Sequence[Stage], backup: Backup, exactly: bool = False) -> bool:
    """Let a pooled stage choose its columns, and say if it predicts as well as separate steps do.

    With `exactly`, any difference that counting shows is reason enough to part them.
    """
    stage, log = stages[0], stages[0].log
    (last,) = deque(log.plan(stages[: _GLANCE if stage.fixed else LOOK_AHEAD], backup), 1)
    targets, columns = last.fit.targets, stage.columns
    if log.longest == 1:
        return True
    low, high = log.rewards[stage.rows.counts > 0.5].aminmax()
    if log.rewards.max() - log.rewards.min() > 2 * (high - low):
        return False  # Only the last step pays this, however seldom, and a pool would not see it.
    # An effect that changes its sign with the step cancels in the pool, and is seen only apart.
    steps = {0, int(log.steps.median()), log.longest - 1}
    stage.read(
        torch.cat(
            [columns, *(stage.chosen_for(targets, log.steps == each) for each in steps)]
        ).unique()
    )
    agree = stage.recurs and _counts_agree(stage)
    if not agree and not (stage.recurs and exactly):
        agree = _fits_agree(stage, targets)
    stage.read(columns)
    return agree


def _counts_agree(stage: Stage) -> bool:
    rows, states = stage.regressor.rows, stage.regressor.options.states
    assert states is not None
    cells = stage.log.steps * (rows.pairs.max() + 1) + rows.pairs
    after = torch.where(rows.after < 0, -1, states[rows.after])
    tests = [(rows._replace(after=after), rows.counts > 0.5)]
    if not tests[0][1].all():  # The clock's rows show their reward, but not where they lead.
        tests.append((rows._replace(after=after * 0, counts=rows.counts.ceil()), cells >= 0))
    for tested, used in tests:
        order = cells.argsort(stable=True)
        order = order[used[order]]
        if not counts_agree(tested.take(order), cells[order]):
            return False
    return True


def _scores(stage: Stage) -> Tensor:
    """[views, 2]: random linear functions of the stage's features."""
    regressor, generator = stage.regressor, torch.Generator().manual_seed(0)
    noise = torch.randn(len(stage.own), 2, dtype=torch.float64, generator=generator)
    return regressor.fit(noise).values.mean(1)[regressor.options.states]


def _fits_agree(stage: Stage, targets: Tensor) -> bool:
    """Fit groups of steps apart on half of the episodes, and compare errors on the others."""
    log, rows = stage.log, stage.rows
    # The next state enters through its value, and through arbitrary scores of its features.
    scores = _scores(stage)[rows.after] * (rows.after >= 0)[:, None]
    outcomes = torch.cat([parts_of(targets, rows.rewards), scores], 1)
    tested = torch.stack([log.odd, *[log.odd & (rows.counts > 0.5)] * 3], 1)
    shared = stage.on(~log.odd).fit(outcomes).residuals.square()
    sizes = log.steps.bincount()
    # Half of a group must have a row for each weight, or its own fit could never be the better.
    weights = (len(stage.columns) + 1) * log.featurizer.blocks
    count = min(_MOST_GROUPS, -(-len(targets) // (2 * weights)))
    groups = (sizes.cumsum(0) - sizes) * count // len(targets)
    groups[-1] += log.limit == log.longest
    groups = groups[log.steps]
    gains = torch.zeros_like(outcomes)
    for group in groups.unique():
        own = (groups == group).nonzero()[:, 0]
        apart = Stage(log, own, 0, own[:0])
        apart.read(stage.columns)
        gains[own] = shared[own] - apart.on(~log.odd).fit(outcomes[own]).residuals.square()
        log.progress.update()
    gains *= tested
    variation = ((outcomes - outcomes.mean(0)).square() * tested).sum(
        0
    ) + 1e-12 * outcomes.square().sum(0)
    totals, squares = (
        gains.new_zeros(int(groups.max()) + 1, 4).index_add_(0, groups, each)
        for each in (gains, gains.square())
    )
    one = totals > 3 * squares.sqrt() + _MATERIAL[0] * variation
    all_ = totals.sum(0) > 3 * squares.sum(0).sqrt() + _MATERIAL[1] * variation
    return not (one.any() or all_.any())
