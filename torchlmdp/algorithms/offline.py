"""Fitted Q-iteration on logged data, with feature selection and optional pessimism."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.data.experience import Experience
from torchlmdp.data.logged import LoggedData, as_experience, episode_steps, layout_of
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.heads.values import Confidence
from torchlmdp.memory import require_memory
from torchlmdp.planning.bonuses import Estimate, ScaledBonus
from torchlmdp.planning.loops import plan_backward, plan_discounted, state_values
from torchlmdp.planning.regressors import Fit
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.ridge import Ridge
from torchlmdp.planning.selected import Selected
from torchlmdp.policies.greedy import ValuePolicy

_MOST_UNTESTED = 256
_RESIDUE = 1e-3  # Discounted iteration stops when this share of the horizon's weight is left.


class OfflineFit(NamedTuple):
    """The greedy `policy`, and the names of the features `selected` at each step.

    `policy.action_values(observations, step)` gives its Q-values, less the bonus.
    """

    policy: ValuePolicy
    selected: dict[int, list[str]]


@torch.no_grad()
def fit_offline(
    data: LoggedData,
    featurizer: Encoder | Featurizer,
    actions: int | spaces.Discrete | None = None,
    *,
    pessimism: float = 0.0,
    discount: float | None = None,
    select: bool = True,
) -> OfflineFit:
    """Fit a policy to `data`, with no environment. `featurizer` is copied, and left as it is.

    Each step has its own Q-function, up to the longest episode. With `discount`, all steps share
    one, on the features of step 0. Only `terminated` stops a backup. With `select`, a fit reads
    only the features that predict its reward or next value. `pessimism` times the range of a
    fit's targets times √(φᵀΛ⁻¹φ) is subtracted from Q. `actions` is the action space or its size;
    by default it is the featurizer's, or 0 up to the largest one logged.
    """
    require(
        isinstance(data, LoggedData),
        f"data is a {type(data).__name__}. Put the arrays in a torchlmdp.algorithms.LoggedData.",
    )
    pessimism = number("pessimism", pessimism)
    if discount is not None:
        require(number("discount", discount, 0, 1) < 1, "discount must be below 1, or None.")
    steps = _steps(data) if discount is None else torch.zeros(len(data), dtype=torch.long)
    spec = _spec(data, featurizer, actions, int(steps.max()) + 1)
    crossed = (
        copy.deepcopy(as_featurizer(featurizer, spec.num_actions)).to(featurizer.device).eval()
    )
    require_memory(
        12 * int(steps.bincount().max()) * crossed.width * (1 if select else spec.num_actions),
        f"featurizer, with {crossed.width:,} features for {len(data):,} transitions,",
        "Use fewer of either.",
    )
    uncut = copy.copy(data)  # A cut episode is backed up like any other.
    uncut.truncated = torch.zeros_like(data.truncated)
    experience = as_experience(uncut, spec.observation, steps, spec.first_action)
    if not crossed.calibrated:
        crossed.calibrate(spec.observation.batch(data.observations).to(crossed.device))
    scale = RewardScale(spec.horizon, [float(end) for end in data.rewards.aminmax()], discount)
    bonus = _Pessimism(scale, pessimism)
    if discount is None:
        by_step = (StepData(experience, crossed, step) for step in range(spec.horizon))
        plan = plan_backward([_Logged(each, select, pessimism) for each in by_step], bonus)
    else:
        pooled = StepData(Experience(experience.pieces, pooled=True), crossed, 0)
        plan = iter([_iterated(_Logged(pooled, select, pessimism), bonus, discount)])
    fits: Any = [(each.head(), each.fit.regressor.columns) for each in plan][::-1]  # type: ignore[attr-defined]
    heads, columns = map(list, zip(*fits, strict=True))
    policy = ValuePolicy(spec, crossed, heads, columns, discount is not None)
    names = [[crossed.name(column) for column in sorted(own.tolist())] for own in columns]
    return OfflineFit(policy, dict(enumerate(names)))


@dataclass
class _Pessimism(ScaledBonus):
    """Takes off `strength` times the range of the targets, or the rewards, times √(φᵀΛ⁻¹φ)."""

    strength: float

    def confidence(self, fit: Fit, step: int) -> Confidence:
        low, high = map(float, fit.targets.aminmax())
        span = max(high - low, self.scale.high - self.scale.low) or self.scale.worth(1)
        return Confidence(fit.offset, -self.strength * span, 0.0, math.inf, math.inf)

    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        # The floor is the worst that rewards allow, as pessimism may go below every target.
        return self.scale.bounds(step)[0], float(fit.targets.max())


class _Logged(Selected):
    """Reads all columns or selected ones, and under pessimism also those that were never tried."""

    def __init__(self, data: StepData, select: bool, pessimism: float) -> None:
        every = torch.arange(data.featurizer.width, device=data.featurizer.device)
        known = (_untested(data) if pessimism else None) if select else every
        super().__init__(data, known, search=select)

    def chosen_for(self, targets: Tensor) -> Ridge:
        return super().chosen_for(targets).bounded()


def _iterated(selected: Selected, bonus: ScaledBonus, discount: float) -> Estimate:
    """Values change ever more slowly, so columns are selected again after 1, 2, 4, … sweeps."""
    total = math.ceil(math.log(_RESIDUE) / math.log(discount)) if discount else 1
    plan = bonus(selected, selected.targets(None), 0)
    for doubling in range((total - 1).bit_length()):
        regressor = selected.chosen_for(selected.targets(discount * state_values(plan)))
        sweeps = min(2**doubling, total - 2**doubling)
        plan = plan_discounted(regressor, bonus, discount, sweeps, plan.action_values)
    return plan


def _untested(data: StepData) -> Tensor:
    """The columns that vary far less in the logged actions than they could in the others.

    No test can find that such a column matters, so the bonus has to see it regardless.
    """

    def moments(seen: Tensor, _: slice) -> Tensor:
        rows = data.featurizer.rows(seen, data.step)
        return torch.stack(torch.var_mean(rows, 1, correction=0), 1)

    within, means = data.read("before", moments).unbind(1)
    spread, centre = within.mean(0) + means.var(0, correction=0), means.mean(0)
    shares, taken, blocks = torch.ones_like(centre), data.features(), data.blocks
    for own in [taken] if blocks is None else [taken[blocks == b] for b in blocks.unique()]:
        variance, mean = torch.var_mean(own, 0, correction=0)
        possible = spread + (mean - centre).square()
        shares = torch.minimum(shares, torch.where(spread > 0, variance / possible, 1))
    order = shares.argsort(stable=True)[:_MOST_UNTESTED]
    return order[shares[order] < 1 / 4]


def _steps(data: LoggedData) -> Tensor:
    steps = episode_steps(data)
    seen = steps.unique()
    require(
        len(seen) == seen[-1] + 1,
        f"steps has no row for step {int((seen == torch.arange(len(seen))).sum())}, but has later "
        "ones. Count from 0 in each episode.",
    )
    require(
        len(seen) < len(steps),
        "data holds a single episode, which is too little for a fit at each step. "
        "Set discount, to share one fit between the steps.",
    )
    return steps


def _spec(
    data: LoggedData,
    featurizer: Encoder | Featurizer,
    actions: int | spaces.Discrete | None,
    horizon: int,
) -> EnvSpec:
    if actions is None:
        actions = getattr(featurizer, "num_actions", max(int(data.actions.max()), 0) + 1)
    if not isinstance(actions, spaces.Discrete):
        actions = spaces.Discrete(whole("actions", actions))
    first, count = int(actions.start), int(actions.n)
    outside = ((data.actions < first) | (data.actions >= first + count)).nonzero().flatten()
    if len(outside):
        raise InputError(
            f"actions[{outside[0]}] is {data.actions[outside[0]]}, outside {first} to "
            f"{first + count - 1}. Pass the action space as actions=."
        )
    return EnvSpec(layout_of(data, featurizer), count, horizon, first)
