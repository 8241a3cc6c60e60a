"""Planning to reach anchors, on stored transitions. That is exact in a linear MDP."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.values import fitted
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.planning.bonuses import Bonus, Estimate
from torchlmdp.planning.loops import best_values, legal_values, plan_backward
from torchlmdp.planning.regressors import Fit, Linear
from torchlmdp.planning.ridge import Ridge
from torchlmdp.planning.selected import least_squares_on


class _Probability(Bonus):
    def bounds(self, fit: Fit, step: int) -> tuple[float, float]:
        return 0.0, 1.0


class _Step(NamedTuple):
    pieces: int  # Of the experience, that have been read.
    states: Tensor
    regressor: Ridge


class ReachPlanner:
    """Plans for probabilities that are linear in one step's `columns`, spending no episodes."""

    def __init__(self, dataset: Dataset, featurizer: Featurizer) -> None:
        self._dataset, self._featurizer = dataset, featurizer
        self.columns: dict[int, Tensor] = {}
        self._steps: dict[int, _Step] = {}

    def use(self, step: int, columns: Tensor) -> None:
        """Set a step's columns. Call it again whenever that step's features change."""
        self.columns[step] = columns
        self._steps.pop(step, None)

    def best(self, step: int, objectives: Tensor) -> Tensor:
        """[K]: the most that any policy earns of each of `objectives` [blocks, s + 1, K]."""
        _, values, estimates = self._plan(step, objectives)
        if estimates:
            values = best_values(estimates[0].action_values, self._step(0).regressor.options)
        return values.clamp(0, 1).mean(0)

    def solve(self, step: int, objective: Tensor) -> tuple[list[Tensor], Tensor]:
        """The best policy's Q weights at each step up to `step`, and its E[φ] there, flat."""
        action_values, _, estimates = self._plan(step, objective)
        regressors = [self._step(each).regressor for each in range(step + 1)]
        tables = [*(estimate.action_values for estimate in estimates), action_values]
        visits = occupancy(regressors, tables)[-1]
        rows = with_intercept(self._step(step).states.double())
        blocks = self._featurizer.blocks
        expected = visits.T @ rows[:, 0] if blocks > 1 else visits.flatten() @ rows.flatten(0, 1)
        weights = [
            own.coefficients(each.fit) for own, each in zip(regressors, estimates, strict=False)
        ]
        return [*weights, objective], expected.flatten()

    def _plan(self, step: int, objectives: Tensor) -> tuple[Tensor, Tensor, list[Estimate]]:
        _, states, last = self._step(step)
        action_values = fitted(with_intercept(states.double()), objectives)
        values = best_values(action_values, last.options).clamp(0, 1)
        earlier = [self._step(each).regressor for each in range(step)]
        return action_values, values, list(plan_backward(earlier, _Probability(), values))[::-1]

    def _step(self, step: int) -> _Step:
        """Brings a step up to date. Each piece is featurized once, and always on its own."""
        dataset, featurizer, columns = self._dataset, self._featurizer, self.columns[step]
        known, pieces = self._steps.get(step), len(dataset.pieces)
        if known is not None and known.pieces == pieces:
            return known
        fresh = range(known.pieces if known else 0, pieces)
        own = (StepData(dataset, featurizer, step, range(i, i + 1)) for i in fresh)
        added = [data.states(columns) for data in own if not data.empty]
        if known is not None and not added:
            self._steps[step] = known._replace(pieces=pieces)
        else:
            states = torch.cat([known.states, *added] if known else added)
            data = StepData(dataset, featurizer, step)
            rows = data.rows._replace(rewards=torch.zeros_like(data.rows.rewards))
            self._steps[step] = _Step(pieces, states, least_squares_on(data, columns, states, rows))
        return self._steps[step]


def beats_uniform(plan: Sequence[Estimate], starts: Tensor | None = None) -> bool:
    """Whether a plan's gain over uniform play is more than picking the luckiest actions explains.

    Each step adds about one standard error of its own to the gain, even where actions do nothing.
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
    regressors: Sequence[Linear],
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
        values = legal_values(table, regressor.options)
        best = (values == values.amax(1, keepdim=True)).to(shares)
        visits.append(best * (shares[:-1] / best.sum(1))[:, None])
    return visits
