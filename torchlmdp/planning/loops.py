"""The two loops of fitted Q-iteration. They hold the only maximum over actions."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchlmdp.data.rows import NextActions
from torchlmdp.planning.bonuses import Estimate, ScaledBonus
from torchlmdp.planning.regressors import Linear, Regressor

_BONUS_EVERY = 10  # Sweeps. A bonus follows the residuals, which change slowly.

Backup = Callable[[Regressor, Tensor, int], Estimate]


def plan_backward(
    regressors: Sequence[Regressor],
    backup: Backup,
    values: Tensor | None = None,
    discount: float = 1.0,
) -> Iterator[Estimate]:
    """Each step's estimate of Q, from the last step back to the first.

    `backup(regressor, targets, step)` fits a step; a `Bonus` is one. `values` are those of the
    states after the last step, which otherwise earn nothing.
    """
    for step, regressor in reversed(list(enumerate(regressors))):
        estimate = backup(regressor, regressor.targets(values), step)
        yield estimate
        values = discount * state_values(estimate)


def plan_discounted(
    regressor: Linear,
    bonus: ScaledBonus,
    discount: float,
    sweeps: int,
    start: Tensor | None = None,
    trace: float = 0.0,
    greedy_traces: bool = False,
) -> Estimate:
    """One estimate of Q for all steps, iterated from the action values `start` [m, A].

    With a `trace` (λ), the targets are λ-returns. Rewards then travel many steps in one sweep, and
    less through the features' mistakes. That needs the regressor's `successors`. `greedy_traces`
    end where an episode leaves the greedy policy, as Watkins's do. Peng's go on, which biases
    values towards the behaviour's, and so keeps a network's from running away.
    """
    bounds = bonus.scale.bounds(0, bonus.hopeful)
    ending = discount * bonus.scale.after_end(bonus.hopeful) * bonus.scale.ahead(0)

    def backed_up(action_values: Tensor, extra: Tensor | float, offset: float) -> Tensor:
        values = best_values(action_values + extra, regressor.next_actions) + offset
        targets = regressor.targets(discount * values.clamp(*bounds), ending)
        if not trace or (successors := regressor.successors) is None:
            return targets
        best = best_values(action_values, regressor.next_actions)[regressor.rows.after]
        if greedy_traces:
            successors = successors.masked_fill(
                regressor.taken(action_values)[successors] < best, -1
            )
        return lambda_returns(targets, best + offset, successors, trace * discount)

    fit = regressor.fit(regressor.rows.rewards if start is None else backed_up(start, 0.0, 0.0))
    for sweep in range(sweeps - 1):
        if sweep % _BONUS_EVERY == 0:
            extra = bonus.confidence(fit, 0).bonus(regressor.leverages)
        fit = regressor.refit(backed_up(fit.values, extra, fit.offset), fit)
    return bonus.estimate(fit, 0)


def lambda_returns(targets: Tensor, best: Tensor, successors: Tensor, decay: float) -> Tensor:
    """[n]: one-step `targets`, plus the errors further along each episode, shrunk by `decay` (γλ).

    `best` is the value of the state that each row arrives at, and `successors` is the row that goes
    on from there, or −1.
    """
    carried = (successors >= 0).to(targets) * decay
    errors = carried * (targets[successors] - best)
    for _ in range(5):  # Each turn doubles the steps.
        errors = errors + carried * errors[successors]
        carried, successors = carried * carried[successors], successors[successors]
    return targets + errors


def state_values(estimate: Estimate) -> Tensor:
    """V at the states that the step before leads to."""
    next_actions = estimate.fit.regressor.next_actions
    return best_values(estimate.action_values, next_actions).clamp(*estimate.bounds)


def best_values(action_values: Tensor, next_actions: NextActions) -> Tensor:
    """[m, A, ...] → [m, ...]: the highest value of a legal action, or that of a given policy."""
    terms = next_actions.terms
    if next_actions.probabilities is not None:
        values = (
            legal_values(action_values, next_actions._replace(legal=None))
            * next_actions.probabilities
        )
        return values.sum(1) if terms is None else values.sum(1) / len(terms.sizes)
    if terms is not None:
        return terms.by_entry(legal_values(action_values, next_actions)).amax(2).mean(1)
    if next_actions.legal is None and next_actions.states is not None:
        return action_values.amax(1)[next_actions.states]
    return legal_values(action_values, next_actions).amax(1)


def legal_values(action_values: Tensor, next_actions: NextActions) -> Tensor:
    """The action values, with −∞ for each illegal action."""
    values = action_values if next_actions.states is None else action_values[next_actions.states]
    if next_actions.legal is None:
        return values
    legal = next_actions.legal.view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.masked_fill(~legal, -torch.inf)
