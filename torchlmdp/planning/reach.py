"""Where a plan leads, as far as its steps' regressions show."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchlmdp.heads.iteration import Estimate, legal_values


def occupancy(regressors: Sequence[Any], action_values: Sequence[Tensor | None]) -> list[Tensor]:
    """For each step, [m, A]: weights on its stored states that stand for a policy's visits.

    The policy is greedy on that step's `action_values`, and uniform where they are None. Each
    step's regression carries the weights on to the next states. The first step's are equal.
    """
    visits: list[Tensor] = []
    for step, (regressor, table) in enumerate(zip(regressors, action_values, strict=True)):
        shares = regressor.rows.counts.new_zeros(regressor.shape[0] + 1)  # Ends go to the last.
        if step:
            before = regressors[step - 1]
            shares.index_add_(0, before.rows.after % len(shares), before.influence(visits[-1]))
        else:
            shares += 1 / regressor.shape[0]
        table = shares.new_zeros(regressor.shape) if table is None else table
        values = legal_values(table, regressor.next_actions)
        best = (values - values.amax(1, keepdim=True)).sign_().add_(1)  # 1 at the best, else 0.
        visits.append(best.mul_((shares[:-1].to(best) / best.sum(1))[:, None]))
    return visits


def beats_uniform(plan: Sequence[Estimate]) -> bool:
    """Whether a plan's gain over uniform play is more than picking the luckiest actions explains.

    Each step adds about one standard error to the gain, even where actions do nothing.
    """
    regressors: Any = [estimate.fit.regressor for estimate in plan]
    greedy = occupancy(regressors, [estimate.action_values for estimate in plan])
    uniform = occupancy(regressors, [None] * len(plan))
    gain = luck = 0.0
    for estimate, regressor, best, any_ in zip(plan, regressors, greedy, uniform, strict=True):
        shares = regressor.influence(best) - regressor.influence(any_)
        gain += float(shares @ regressor.rows.rewards)
        luck += float((shares * estimate.fit.residuals).norm())
    return gain > 2 * luck
