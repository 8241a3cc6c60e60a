"""Pessimistic value iteration on a log: an `LSVIHead`, fitted with a penalty for a bonus."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.errors import InputError, number, require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.iteration import Bonus, best_values, legal_values
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Fit, NextActions
from torchlmdp.heads.values import Confidence
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.features import numbered_for, suited_features
from torchlmdp.logs.logged import LoggedData, checked_discount, every_step
from torchlmdp.logs.ope.diagnostics import SIGNIFICANT, ratio_warnings
from torchlmdp.logs.ope.doubly_robust import ValueEstimate, doubly_robust, supported
from torchlmdp.logs.ope.importance import Ratios, logging_propensities
from torchlmdp.logs.ope.target_policy import Target, target_of
from torchlmdp.logs.outliers import bounded_rewards
from torchlmdp.logs.regressions import LOOK_AHEAD, LoggedRegressions, logged_regressions
from torchlmdp.logs.support import Support
from torchlmdp.policies.base import greedy_probabilities
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.supported import SupportedPolicy
from torchlmdp.representation.base import frozen_copy
from torchlmdp.selection.sequential import SHORT_HORIZON

_FEWEST_EPISODES = 4  # In each half, for an estimate.
_EXACT_STEPS = 16  # So many pooled steps before the time limit each keep their own head.
_MOST_PLANNED = 2**25  # Targets and action values, over all steps of a pooled plan.
_DISCOUNT, _SWEEPS = 0.99, 300  # For steps that are too many to plan for one by one.


@dataclass(frozen=True)
class OfflineFit:
    """The greedy `policy`, and the names of the features `selected` at each step.

    `estimate` is its value, cross-fitted so that the episodes it learned from do not flatter it.
    `policy.action_values(observations, step)` gives its Q-values, less the penalty.
    """

    policy: ValuePolicy
    selected: dict[int, list[str]]
    estimate: ValueEstimate


@torch.no_grad()
def fit_offline(
    data: LoggedData,
    featurizer: Encoder | Featurizer | None = None,
    actions: int | spaces.Space | None = None,
    *,
    pessimism: float | Literal["auto"] = "auto",
    discount: float | Literal["auto"] | None = "auto",
    select: bool = True,
    unlogged: bool = False,
    items: Any = None,
    allow_worse: bool = False,
) -> OfflineFit:
    """Fit a policy to `data`, with no environment.

    Without a `featurizer`, held-out episodes choose one; one that is given is copied. `actions` is
    the action space or its size. The steps share their data if they are alike. With `discount=None`
    each step is fitted alone, and with a number all share one Q-function, on the features of step
    0. With `select`, a fit reads only the features that matter.

    Q is lowered by the range of its targets times u², or times `pessimism`·u if that is a number,
    where u = √(φᵀΛ⁻¹φ). The policy plays an action that the log never took only with `unlogged`, or
    with `items`: a DataFrame of the actions' own features, indexed by action. A policy that its
    estimate calls worse than the log's own is refused, unless `allow_worse`.
    """
    coded = numbered_for(data, featurizer, actions, items)
    weights = (0.0, 1.0) if pessimism == "auto" else (number("pessimism", pessimism), 0.0)
    rate = None if discount == "auto" else checked_discount(discount)
    steps, ordered = _steps(data, rate)
    log = EpisodeLog(data, coded, steps, rate)
    support, spec, played = Support(log) if coded.spec.smooth else None, coded.spec, None
    if support is not None:
        spec = spec.with_terms(support.terms)
    elif not unlogged and items is None:
        played = _restrict(log)
    fitted_on = log.episode_hashes(spec)
    log.rewards.copy_(torch.from_numpy(bounded_rewards(log.rewards.numpy(), log.longest)))
    features, selecting = suited_features(log, featurizer, bool(select), items)
    regressions, penalty = logged_regressions(
        log,
        features,
        lambda regressions: _Pessimism(log, *weights, len(regressions), rate),
        selecting,
        None if discount is None else log.limit or log.longest,
        "if alike" if rate is None else "always",
    )
    spec = replace(spec, horizon=len(regressions) if rate is None else 1)
    columns, frozen = [x.columns for x in regressions.steps[: spec.horizon]], frozen_copy(features)

    def fitted(rows: Tensor) -> tuple[ValuePolicy, Target]:
        head, probabilities = _fitted(regressions, penalty, rows)
        parts = spec, frozen, head.to(features.device), columns
        if support is None:
            return ValuePolicy(*parts, played, fitted_on), Target(probabilities)
        policy = SupportedPolicy(*parts, support.range, fitted_on)
        return policy, target_of(policy, regressions, support)

    policy, target = fitted(torch.ones_like(log.terminated))
    estimate, worse = _cross_fitted(regressions, target, lambda rows: fitted(rows)[1], ordered)
    require(
        allow_worse or not worse,
        f"The fitted policy is worse than the log's own: it is estimated at {estimate.value:.4g}, "
        f"beside the log's {estimate.logged:.4g}. The features may not express what the log's "
        "policy knew. Use richer ones, or set allow_worse=True to have the policy all the same.",
    )
    name = cache(features.name)
    selected = {step: [*map(name, each.tolist())] for step, each in enumerate(columns)}
    return OfflineFit(policy, selected, supported(estimate))


def _restrict(log: EpisodeLog) -> Tensor | None:
    """Make illegal what the log never played, wherever that leaves a choice. Returns the rest."""
    played = log.actions.flatten().bincount(minlength=log.spec.num_actions) > 0
    if played.all():
        return None
    log.require_tables(len(log.states_at(None)))
    legal = played.expand(len(log.origins), -1) if log.legal is None else log.legal
    possible = best_values((legal & played).float(), NextActions(terms=log.spec.terms)) == 1
    log.legal = torch.where(possible[:, None], legal & played, legal)
    return played


@dataclass
class _Pessimism(Bonus):
    """Takes off (`linear`·u + `quadratic`·u²) times the range of the targets, or of the rewards.

    A `quadratic` of 1 counts an untried action as the worst outcome, and one that was tried n times
    as if that had happened once more. Values add up to the `horizon`, or else with a `discount`.
    """

    log: EpisodeLog
    linear: float
    quadratic: float
    horizon: int
    discount: float | None

    def confidence(self, fit: Fit, step: int) -> Confidence:
        low, high = map(float, self.log.rewards.aminmax())
        span = max(float(fit.targets.max() - fit.targets.min()), high - low or abs(high) or 1.0)
        return Confidence(fit.offset, -self.linear * span, -self.quadratic * span)

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        """The penalty may go below every target, but a fit that extrapolates must not go above."""
        ahead = self.horizon - step if self.discount is None else 1 / (1 - self.discount)
        low, high = self.log.possible_returns(ahead)
        return low, min(high, float(fit.targets.max()))


def _fitted(
    regressions: LoggedRegressions, penalty: _Pessimism, rows: Tensor
) -> tuple[LSVIHead, list[Tensor]]:
    """The head of the log's `rows` [n], and its greedy probabilities at each step's states."""
    log, first, steps = regressions.log, regressions.steps[0], len(regressions)
    regressors, discount = regressions.merged(regressions.regressors(rows)), log.discount
    if discount is None and regressions.pooled and steps > SHORT_HORIZON:
        size = math.prod(first.whole.shape) + len(regressors[0].rows.pairs)
        exact = first.tabular or first.recurs
        if steps * size > _MOST_PLANNED or (steps > LOOK_AHEAD and not exact):
            discount = _DISCOUNT
    width = max(1, *(len(each.columns) for each in regressions.distinct))
    actions, per_action = log.spec.num_actions, regressions.featurizer.blocks < log.spec.num_actions
    if discount is not None:
        head = LSVIHead(width, actions, discount, ridge=1.0, per_action=per_action)
        sweeps = _SWEEPS if log.discount is None else steps
        plan = head.fit(regressors[:1], bonus=replace(penalty, discount=discount), sweeps=sweeps)
        kept = [0]
    else:
        if regressions.pooled:  # The plan keeps each step's fit and its penalised values.
            log.require_tables(first.whole.shape[0], 2 * (steps - 1))
        head = LSVIHead(width, actions, 1.0, horizon=steps, ridge=1.0, per_action=per_action)
        plan, kept = head.fit(regressors, bonus=penalty), [*range(steps)]
        if regressions.pooled and (log.limit is None or steps == 1):  # No deadline, so one rule.
            head.horizon, head.discount, kept = None, _DISCOUNT, [0]
        elif regressions.pooled:  # Far from the deadline, a rule lasts until the time left halves.
            time_left = range(steps, 0, -1)
            kept = [-(x if x <= _EXACT_STEPS else 2 ** int(math.log2(x))) for x in time_left]
    head.fits = torch.nn.ModuleList(head.fits[step] for step in kept)
    if log.spec.smooth:  # The policy's range has a say in its actions.
        return head, []
    values = {x: (plan[x].action_values, plan[x].fit.regressor.next_actions) for x in kept}
    del plan  # Its fits and leverages are each as large as the values.
    terms = log.spec.terms
    rules = {x: greedy_probabilities(legal_values(*values.pop(x)), None, terms) for x in {*kept}}
    return head, [rules[step] for step in kept] * (steps // len(kept))


def _cross_fitted(
    regressions: LoggedRegressions, target: Target, fit: Callable[[Tensor], Target], ordered: bool
) -> tuple[ValueEstimate, bool]:
    """The value of the policy that is fitted to the whole log, and whether the log's is better.

    Judged on its own episodes it is flattered, which leaves the interval's upper end valid. For the
    lower end, each half of the episodes also judges the policy of the other, and the lower result
    counts. The halves' errors are not independent, so their ends are averaged, not narrowed.
    """
    log = regressions.log
    half = log.half()
    if not ordered:
        reason = "The rows form no episodes. Give LoggedData their steps."
        return ValueEstimate(math.nan, math.nan, math.nan, math.nan, [reason]), False
    if min(int((log.steps[rows] == 0).sum()) for rows in (half, ~half)) < _FEWEST_EPISODES:
        reason = "There are too few episodes to hold any out."
        return ValueEstimate(math.nan, math.nan, math.nan, log.mean_return(), [reason]), False
    propensities = logging_propensities(regressions)

    def judge(policy: Target, rows: Tensor) -> tuple[ValueEstimate, Tensor]:
        ratios = Ratios(regressions, policy, propensities, rows)
        return doubly_robust(regressions, ratios), ratios.single

    own = judge(target, torch.ones_like(half))[0]
    (one, first), (other, second) = judge(fit(~half), half), judge(fit(half), ~half)
    single = first.where(half, second)
    names = "value", "low", "ips", "snips", "direct"
    figures = {name: (getattr(one, name) + getattr(other, name)) / 2 for name in names}
    crossed = replace(own, **figures)
    warnings = one.warnings or other.warnings or own.warnings
    estimate = replace(
        min(crossed, own, key=lambda each: each.value),
        low=min(crossed.low, own.low),
        warnings=[*warnings, *ratio_warnings(log, single)],
    )

    # Long episodes make an interval too wide to show harm that each step shows plainly: the loss
    # from taking the policy's action once, and the log's otherwise, needs only the single ratios.
    rewards = log.discounted(log.rewards)
    to_go = log.by_episode(rewards).cumsum(0)[log.episodes] - rewards.cumsum(0) + rewards
    gains = (single - 1) * (to_go - (log.steps.bincount(to_go) / log.steps.bincount())[log.steps])
    harmful = log.propensities is not None and log.z_score(gains) < -SIGNIFICANT
    rounding = 1e-3 * float(log.rewards.std(correction=0)) + 1e-6 * abs(own.logged)
    return estimate, own.logged - (own.value if harmful else own.high) > rounding


def _steps(data: LoggedData, discount: float | None) -> tuple[Tensor, bool]:
    """Each row's step, and whether that is known. A discounted fit can do without."""
    try:
        steps = every_step(data)
    except InputError:
        if discount is None:
            raise
        return torch.zeros(len(data), dtype=torch.long), False
    require(
        discount is not None or steps.max() + 1 < len(steps),
        "data holds a single episode, which is too little for a fit at each step. "
        "Set discount, to share one fit between the steps.",
    )
    return steps, True
