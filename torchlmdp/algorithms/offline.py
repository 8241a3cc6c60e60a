"""Fitted Q-iteration on logged data, with feature selection and pessimism."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.logged import (
    LoggedData,
    action_numbers,
    as_dataset,
    checked_discount,
    episode_steps,
    layout_of,
    require_every_step,
    require_log,
)
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.declared import name_entries
from torchlmdp.features.grown import grown_parts
from torchlmdp.heads.values import Confidence
from torchlmdp.ope.doubly_robust import ValueEstimate, doubly_robust, supported
from torchlmdp.ope.fqe import direct_values, on_rows
from torchlmdp.planning.bonuses import Bonus, Estimate
from torchlmdp.planning.growth import grow_by_step, grow_pooled
from torchlmdp.planning.logs import Log, Stage, compacted
from torchlmdp.planning.loops import legal_values
from torchlmdp.planning.regressors import Fit, Regressor
from torchlmdp.planning.sharing import LOOK_AHEAD, reads_alike, steps_agree
from torchlmdp.policies.base import greedy_probabilities
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.selection.sequential import SHORT_HORIZON

# The penalties to choose from, mildest first, as multiples of u and of u², for the bonus u. The
# last of the u² counts an untried action as the worst outcome, and one tried n times as if that
# had happened once more.
_PENALTIES = (0, 0), (0, 0.1), (0, 0.3), (0, 1), (0.1, 1)
_USUAL = 3  # The one to take unless held-out episodes speak for another.
_MOST_TUNED = 2**19  # Distinct states times actions. With more, trying each takes minutes.
_FEWEST_EPISODES = 4
_EXACT_STEPS = 16  # Further from the time limit, one head serves until the time left has halved.


@dataclass(frozen=True)
class OfflineFit:
    """The greedy `policy`, and the names of the features `selected` at each step.

    `estimate` is the value of the same fit to half of the episodes, judged on the other half.
    `policy.action_values(observations, step)` gives its Q-values, less the penalty.
    """

    policy: ValuePolicy
    selected: dict[int, list[str]]
    estimate: ValueEstimate


@torch.no_grad()
def fit_offline(
    data: LoggedData,
    featurizer: Encoder | Featurizer,
    actions: int | spaces.Discrete | None = None,
    *,
    pessimism: float | Literal["auto"] = "auto",
    discount: float | Literal["auto"] | None = "auto",
    select: bool = True,
    unlogged: bool = False,
    allow_worse: bool = False,
) -> OfflineFit:
    """Fit a policy to `data`, with no environment. `featurizer` is copied, and left as it is.

    By default held-out episodes choose the pessimism, and the steps share their data if they are
    alike. With `discount=None` each step is fitted alone, and with a discount all
    share one Q-function, on the features of step 0. Only `terminated` stops a backup. With
    `select`, a fit reads only the features that predict its reward or next value. A `pessimism`
    times the range of a fit's targets times √(φᵀΛ⁻¹φ) is subtracted from Q. `actions` is the action
    space or its size. The policy plays an action that the log never took only with `unlogged`.
    A policy that its estimate calls worse than the log's own is refused, unless `allow_worse`.
    """
    require_log(data)
    tuned, pools = pessimism == "auto", discount == "auto"
    penalty: Any = (0, 0) if tuned else (number("pessimism", pessimism), 0)
    rate = None if pools else checked_discount(discount)
    steps, ordered = _steps(data, rate)
    spec = _spec(data, featurizer, actions)
    numbers = action_numbers(data, spec)
    if not all(part.trained for part in grown_parts(featurizer)):
        featurizer = _grown(
            featurizer, as_dataset(data, spec.observation, steps, numbers), spec, rate
        )
    log = Log(data, featurizer, spec, numbers, steps, rate)
    name_entries(log.featurizer, spec.observation)
    played = log.actions.bincount(minlength=spec.num_actions) > 0
    if restricted := not (unlogged or played.all()):
        legal = played.expand(len(log.views), -1) if log.legal is None else log.legal
        log.legal = torch.where((legal & played).any(1, keepdim=True), legal & played, legal)

    with log.progress:
        log.progress.set_description_str("Selecting features", refresh=False)
        options = {"search": bool(select), "cautious": tuned or penalty[0] > 0, "tables": True}
        stages = _shared(log, options) if pools else None
        if stages is None:
            stages = (
                log.by_step(**options) if rate is None else [log.pooled(**options)] * log.sweeps(1)
            )
            deque(_plan(stages, stages, penalty), 0)
        judged = (
            ordered
            and min(int((log.steps[half] == 0).sum()) for half in (log.odd, ~log.odd))
            >= _FEWEST_EPISODES
        )
        if tuned:
            log.progress.set_description_str("Choosing the pessimism", refresh=False)
            small = max(math.prod(stage.regressor.shape) for stage in stages) <= _MOST_TUNED
            penalty = _PENALTIES[_best_penalty(stages) if judged and small else _USUAL]
        plan = _plan(stages, compacted(on_rows(stages, None)), penalty)
        log.progress.set_description_str("Estimating the value", refresh=False)
        estimate = _cross_fitted(stages, penalty) if judged else _unknown(log, ordered)

    stationary = _is_stationary(stages)
    heads = {
        id(each): each.head().to(log.featurizer.device)
        for each in plan[:: len(plan) if stationary else 1]
    }
    kept = 1 if stationary else len(plan)
    policy = ValuePolicy(
        replace(spec, horizon=len(stages) if rate is None else 1),
        log.featurizer,
        [heads[id(each)] for each in plan[:kept]],
        [stage.columns for stage in stages[:kept]],
        stationary,
        played if restricted else None,
        log.fingerprints(log.views),
    )
    names = {stage: [*map(log.featurizer.name, stage.columns.tolist())] for stage in set(stages)}
    rounding = 1e-3 * float(log.rewards.std(correction=0)) + 1e-6 * abs(estimate.logged)
    require(
        allow_worse or not estimate.logged - estimate.high > rounding,
        f"The fitted policy is worse than the log's own: it is estimated at {estimate.value:.4g}, "
        f"beside the log's {estimate.logged:.4g}. The features may not express what the log's "
        "policy knew. Use richer ones, or set allow_worse=True to have the policy all the same.",
    )
    selected = {step: names[stages[step]] for step in range(policy.spec.horizon)}
    return OfflineFit(policy, selected, supported(estimate))


def _grown(featurizer: Any, dataset: Dataset, spec: EnvSpec, rate: float | None) -> Any:
    """A copy, with the conjunctions that the log's action values need."""
    featurizer = copy.deepcopy(featurizer)
    grow = grow_by_step if rate is None and dataset.depth <= SHORT_HORIZON else grow_pooled
    for part in grown_parts(featurizer):
        grow(part, dataset, spec.num_actions)
    return featurizer


@dataclass
class _Pessimism(Bonus):
    """Takes off `penalty` · (u, u²) times the range of the targets, or of the rewards.

    `penalty` may be K such pairs, for K columns of targets.
    """

    log: Log
    penalty: Any

    def __post_init__(self) -> None:
        low, high = map(float, self.log.rewards.aminmax())
        self._span = high - low or abs(high) or 1.0
        self._floor = 0.0

    def estimate(self, fit: Fit, step: int) -> Estimate:
        noise, novelty = torch.tensor(self.penalty, dtype=torch.float64).unbind(-1)
        low, high = fit.targets.amin(0), fit.targets.amax(0)
        span = (high - low).clamp(min=self._span)
        # The floor is the worst that rewards allow, as pessimism may go below every target.
        self._floor = min(self._floor, 0) + float(fit.regressor.rows.rewards.min())
        floor = self._floor
        if self.log.discount is not None:  # Fits that extrapolate would climb past any real return.
            floor, ceiling = self.log.possible_returns(1 / (1 - self.log.discount))
            high = torch.full_like(high, ceiling)
        bounds: Any = torch.full_like(high, floor), high
        if fit.targets.ndim == 1:
            confidence = Confidence(
                fit.offset, -float(noise * span), -float(novelty * span), math.inf, math.inf
            )
            values = confidence.values(fit.values, fit.regressor.leverages)
            return Estimate(fit, confidence, values, bounds)
        squares = fit.regressor.leverages
        penalties = torch.stack([squares.sqrt(), squares], -1) @ (
            torch.stack([noise, novelty]) * span
        )
        return Estimate(
            fit, self.confidence(fit, step), fit.values + fit.offset - penalties, bounds
        )


def _plan(stages: Sequence[Stage], regressors: Sequence[Regressor], penalty: Any) -> list[Estimate]:
    """Each step's estimate. Steps that share their data share one where they have long to go."""
    log, pooled = stages[0].log, stages[0] is stages[-1]
    ends = (
        None
        if isinstance(penalty[0], int | float)
        else log.rewards.new_zeros(len(stages[-1].views), len(penalty))
    )
    reach = _reach(stages)
    estimates = log.plan(regressors[:reach], _Pessimism(log, penalty), ends)
    if _is_stationary(stages):
        return [*deque(estimates, 1)] * len(stages)
    plan: list[Estimate] = []
    for left, estimate in enumerate(estimates, 1):
        if not pooled or left <= _EXACT_STEPS or left & (left - 1) == 0 or left == reach:
            plan += [estimate] * (left - len(plan))
    return plan[-1:] * (len(stages) - reach) + plan[::-1]


def _reach(stages: Sequence[Stage]) -> int:
    """The steps that a plan looks ahead."""
    stage = stages[0]
    if len(stages) <= LOOK_AHEAD or stage is not stages[-1] or stage.log.discount is not None:
        return len(stages)
    return len(stages) if stage.tabular or stage.recurs else LOOK_AHEAD


def _is_stationary(stages: Sequence[Stage]) -> bool:
    """Without a time limit, a policy must not act as if the longest logged episode were one."""
    log = stages[0].log
    return log.discount is not None or (
        log.limit is None and len(stages) > 1 and stages[0] is stages[-1]
    )


def _shared(log: Log, options: dict[str, bool]) -> list[Stage] | None:
    """One stage for every step, with its columns chosen, if the steps are alike."""
    if log.longest == 1 or not reads_alike(log):
        return None
    stages = [log.pooled(**options)] * (log.limit or log.longest)
    return stages if steps_agree(stages, _Pessimism(log, (0, 0))) else None


def _greedy(stages: Sequence[Stage], rows: Tensor, penalty: Any) -> list[Tensor]:
    """For each step, the chances of the policy that is fitted to `rows`, at its stage's views."""
    plan = _plan(stages, compacted(on_rows(stages, rows)), penalty)
    probabilities = {
        key: greedy_probabilities(legal_values(each.action_values, each.fit.regressor.options))
        for key, each in {id(each): each for each in plan}.items()
    }
    return [probabilities[id(each)] for each in plan]


def _best_penalty(stages: Sequence[Stage]) -> int:
    """The penalty whose policy does best on episodes that it has not seen, the mildest if tied.

    Noise alone often favours a bold one, so it must match the usual one in both halves.
    """
    odd, stages = stages[0].log.odd, stages[: _reach(stages)]
    halves = [
        direct_values(stages, _greedy(stages, half, _PENALTIES), ~half) for half in (odd, ~odd)
    ]
    values = torch.stack(halves)
    rounding = 1e-9 * values.abs().max()
    gains = values - values[:, _USUAL, None]
    gains = gains.sum(0).where((gains >= -rounding).all(0), -math.inf)
    return int((gains >= gains.max() - rounding).long().argmax())


def _cross_fitted(stages: Sequence[Stage], penalty: Any) -> ValueEstimate:
    """Each half of the episodes judges the policy of the other.

    The halves' errors are not independent, so the interval is as wide as that of one half.
    """
    odd = stages[0].log.odd
    one, other = (
        doubly_robust(stages, _greedy(stages, half, penalty), ~half) for half in (odd, ~odd)
    )
    names = "value", "low", "high", "ips", "snips", "direct"
    figures = {name: (getattr(one, name) + getattr(other, name)) / 2 for name in names}
    return replace(one, warnings=one.warnings or other.warnings, **figures)


def _unknown(log: Log, ordered: bool) -> ValueEstimate:
    reason = (
        "There are too few episodes to hold any out."
        if ordered
        else "The rows form no episodes. Give LoggedData their steps."
    )
    return ValueEstimate(
        math.nan, math.nan, math.nan, log.mean_return() if ordered else math.nan, [reason]
    )


def _steps(data: LoggedData, discount: float | None) -> tuple[Tensor, bool]:
    """Each row's step, and whether that is known. A discounted fit can do without."""
    try:
        steps = episode_steps(data)
        require_every_step(steps)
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


def _spec(
    data: LoggedData, featurizer: Encoder | Featurizer, actions: int | spaces.Discrete | None
) -> EnvSpec:
    if actions is None:
        seen = max(int(data.actions.max()), 0) + 1 if data.masks is None else data.masks.shape[1]
        actions = getattr(featurizer, "num_actions", len(data.labels or ()) or seen)
    if not isinstance(actions, spaces.Discrete):
        actions = spaces.Discrete(whole("actions", actions))
    require(
        data.labels is None or (actions.start, actions.n) == (0, len(data.labels)),
        f"The log's actions are the labels {data.labels}, and not {actions}. Leave out actions=.",
    )
    return EnvSpec(
        layout_of(data, featurizer),
        int(actions.n),
        1,
        int(actions.start),
        masked=data.masks is not None,
        labels=data.labels,
        mask_columns=data.mask_columns,
    )
