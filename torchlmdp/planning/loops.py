"""The two loops of fitted Q-iteration. They hold the only maximum over actions."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchlmdp.data.rows import NextActions
from torchlmdp.planning.bonuses import Estimate, ScaledBonus
from torchlmdp.planning.regressors import Fit, Linear, Regressor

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
) -> Estimate:
    """One estimate of Q for all steps, iterated from the action values `start` [m, A].

    With a `trace` (λ), the targets are λ-returns. Rewards then travel many steps in one sweep, and
    less through the features' mistakes. That needs the regressor's `successors`.
    """
    bounds = bonus.scale.bounds(0, bonus.hopeful)
    ending = discount * bonus.scale.after_end(bonus.hopeful) * bonus.scale.ahead(0)

    def backed_up(action_values: Tensor, offset: float) -> Tensor:
        values = (best_values(action_values, regressor.options) + offset).clamp(*bounds)
        return regressor.targets(discount * values, ending)

    first = regressor.rows.rewards if start is None else backed_up(start, 0)
    fit = regressor.fit(first)
    for sweep in range(sweeps - 1):
        if sweep % _BONUS_EVERY == 0:
            extra = bonus.confidence(fit, 0).bonus(regressor.leverages)
        targets = backed_up(fit.values + extra, fit.offset)
        if trace:
            targets = targets + _later_errors(fit, targets, trace * discount)
        fit = regressor.refit(targets, fit)
    return bonus.estimate(fit, 0)


def _later_errors(fit: Fit, targets: Tensor, decay: float) -> Tensor:
    """[n]: the decaying sum of the errors further along each row's episode, while it is greedy."""
    regressor = fit.regressor
    ahead, taken = regressor.successors, regressor.taken(fit.values)
    assert ahead is not None
    best = best_values(fit.values, regressor.options)[regressor.rows.after]
    carried = ((ahead >= 0) & (taken[ahead] >= best)).double() * decay
    sums = carried * (targets[ahead] - fit.offset - best)
    for _ in range(4):  # Each turn doubles the steps.
        sums = sums + carried * sums[ahead]
        carried, ahead = carried * carried[ahead], ahead[ahead]
    return sums


def state_values(estimate: Estimate) -> Tensor:
    """V at the states that the step before leads to."""
    options = estimate.fit.regressor.options
    return best_values(estimate.action_values, options).clamp(*estimate.bounds)


def best_values(action_values: Tensor, options: NextActions) -> Tensor:
    """[m, A, ...] → [m, ...]: the highest value of a legal action, or that of a given policy."""
    terms = options.terms
    if options.probabilities is not None:
        values = legal_values(action_values, options._replace(legal=None)) * options.probabilities
        return values.sum(1) if terms is None else values.sum(1) / len(terms.sizes)
    if terms is not None:
        return terms.by_entry(legal_values(action_values, options)).amax(2).mean(1)
    if options.legal is None and options.states is not None:
        return action_values.amax(1)[options.states]
    return legal_values(action_values, options).amax(1)


def legal_values(action_values: Tensor, options: NextActions) -> Tensor:
    """The action values, with −∞ for each illegal action."""
    values = action_values if options.states is None else action_values[options.states]
    if options.legal is None:
        return values
    legal = options.legal.view(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.masked_fill(~legal, -torch.inf)
