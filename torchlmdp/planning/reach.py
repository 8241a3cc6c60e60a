"""Planning to reach an emulator's anchors, by fitted Q-iteration on stored transitions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.emulator import Emulator, EmulatorQuality
from torchlmdp.heads.iteration import Estimate, best_values, legal_values, plan_backward
from torchlmdp.heads.regression import Regressor
from torchlmdp.heads.values import Confidence
from torchlmdp.policies.base import Policy


class EmulatedStep(NamedTuple):
    """One step's `emulator` of K anchors, and all that it takes to plan for them."""

    emulator: Emulator
    quality: EmulatorQuality
    regressors: Sequence[Any]  # Of this step and each before it, with no rewards.
    starts: Tensor | None  # The distribution over the first regressor's states. None is uniform.
    arrivals: Tensor  # [m, A, K]: the emulator's prediction at the last regressor's states.
    novelty: Tensor  # [K], above 0: higher for an anchor that the data has seldom visited.
    sampled: Tensor  # [K]: the probability that episodes already played give each anchor.
    # The greedy policy, from the earlier steps' estimates and this step's weights on the anchors.
    policy: Callable[[list[Estimate], Tensor], Policy]


def cover_anchors(
    step: EmulatedStep, share: float, tolerance: float, max_policies: int
) -> Cover[Policy]:
    """Greedy Cover, until each anchor has `share` of the best probability that a policy gives it.

    When the anchors outnumber the policies, the novel ones come first. On a grid those are the
    frontier, and the others have been explored at earlier steps.
    """
    crowded = len(step.novelty) > max_policies
    priority = step.novelty / step.novelty.max() if crowded else torch.ones_like(step.novelty)

    def planner(weights: Tensor) -> tuple[Policy, Tensor]:
        payoffs = step.arrivals @ weights
        plan = _plan_for(step, payoffs)
        action_values = [*(estimate.action_values for estimate in plan), payoffs]
        visits = occupancy(step.regressors, action_values, step.starts)[-1]
        return step.policy(plan, weights), visits.flatten().double() @ step.arrivals.flatten(0, 1)

    # The cover works in the basis of the anchors, where E[φ] is the probability of reaching each.
    greedy = GreedyCover(len(priority), tolerance, max_policies).to(priority.device)
    thresholds = share * best_reach(step) * priority
    return greedy.fit(priority.diag(), planner, thresholds, step.sampled * priority)


def best_reach(step: EmulatedStep) -> Tensor:
    """[K]: the highest probability that any policy gives each anchor."""
    plan = _plan_for(step, step.arrivals)
    action_values = plan[0].action_values if plan else step.arrivals
    values = best_values(action_values, step.regressors[0].next_actions).clamp(0, 1).double()
    return values.mean(0) if step.starts is None else step.starts @ values


def _probability_backup(regressor: Regressor, targets: Tensor, step: int) -> Estimate:
    """Q is as fitted, and V stays between 0 and 1."""
    fit = regressor.fit(targets)
    estimate = Estimate(fit, Confidence(), (0.0, 1.0))
    shifted = torch.is_tensor(fit.offset) or fit.offset  # A pass over the values is worth saving.
    estimate.action_values = fit.values + fit.offset if shifted else fit.values
    return estimate


def _plan_for(step: EmulatedStep, payoffs: Tensor) -> list[Estimate]:
    """The estimates of the steps before the last, if the last pays `payoffs` [m, A, ...]."""
    *earlier, last = step.regressors
    values = best_values(payoffs, last.next_actions).clamp(0, 1)
    return list(plan_backward(earlier, _probability_backup, values))[::-1]


def beats_uniform(plan: Sequence[Estimate], starts: Tensor | None = None) -> bool:
    """Whether a plan's gain over uniform play is more than picking the luckiest actions explains.

    Each step adds about one standard error to the gain, even where actions do nothing.
    """
    regressors: Any = [estimate.fit.regressor for estimate in plan]
    greedy = occupancy(regressors, [estimate.action_values for estimate in plan], starts)
    uniform = occupancy(regressors, [None] * len(plan), starts)
    gain = luck = 0.0
    for estimate, regressor, best, any_ in zip(plan, regressors, greedy, uniform, strict=True):
        shares = regressor.influence(best) - regressor.influence(any_)
        gain += float(shares @ regressor.rows.rewards)
        luck += float((shares * estimate.fit.residuals).norm())
    return gain > 2 * luck


def occupancy(
    regressors: Sequence[Any],
    action_values: Sequence[Tensor | None],
    starts: Tensor | None = None,
) -> list[Tensor]:
    """For each step, [m, A]: weights on its stored states that stand for a policy's visits.

    The policy is greedy on that step's `action_values`, and uniform where they are None. Each
    step's regression carries the weights on to the next states. `starts` [m] are the first step's,
    which are otherwise equal.
    """
    visits: list[Tensor] = []
    for step, (regressor, table) in enumerate(zip(regressors, action_values, strict=True)):
        shares = regressor.rows.counts.new_zeros(regressor.shape[0] + 1)  # Ends go to the last.
        if step:
            before = regressors[step - 1]
            shares.index_add_(0, before.rows.after % len(shares), before.influence(visits[-1]))
        else:
            shares[:-1] = 1 / regressor.shape[0] if starts is None else starts
        table = shares.new_zeros(regressor.shape) if table is None else table
        values = legal_values(table, regressor.next_actions)
        best = (values - values.amax(1, keepdim=True)).sign_().add_(1)  # 1 at the best, else 0.
        visits.append(best.mul_((shares[:-1].to(best) / best.sum(1))[:, None]))
    return visits
