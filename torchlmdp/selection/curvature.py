"""Whether a task is linear in its inputs, so that no features need to be learned."""

import torch

from torchlmdp.matrices.columns import with_intercept
from torchlmdp.selection.dependence import Timeline, standardized
from torchlmdp.selection.sequential import Episodes

_MOST_ROWS, _MOST_COLUMNS = 4096, 1024  # Of the test's regressions.
_WAVES = 128
_EXPLAINED = 0.5  # The share of the rewards' variance that a linear model must explain.
_GAIN = 0.25  # The share of an outcome's linear error that curved features must remove to count.
_EXACT = 1e-5  # An error below this share of the variance is rounding and the ridge's.


def looks_linear(episodes: Episodes, columns: list[int]) -> bool:
    """Whether, for each action, the reward and the next inputs are linear in these inputs.

    The rival model adds random waves of the inputs and the step. Both are judged on held-out
    episodes. An episode that ends before the time limit is no linear event.
    """
    starts = episodes.starts
    steps, actions, rewards = episodes.steps[starts], episodes.actions, episodes.rewards
    if episodes.terminated[steps < steps.max()].any():
        return False
    inputs, arrivals = (episodes.inputs[:, columns][starts + later] for later in (0, 1))
    stride = 1 + len(steps) // _MOST_ROWS
    rows = (((steps == 0).cumsum(0) - 1) % stride == 0).nonzero()[: 2 * _MOST_ROWS, 0]
    taken, numbers = actions[rows].view(len(rows), -1).unique(return_inverse=True)
    if (1 + len(taken)) * (1 + inputs.shape[1]) > _MOST_COLUMNS:
        return False
    codes = torch.zeros(len(rows), 1 + len(taken)).scatter_(1, numbers + 1, 1.0)
    codes[:, 0] = 1
    values = standardized(inputs[rows].float())
    linear = (codes[:, :, None] * with_intercept(values)[:, None]).flatten(1)
    changes = arrivals[rows] - inputs[rows]
    outcomes = standardized(torch.cat([rewards[rows, None], changes], 1)).float()
    timeline = Timeline(steps[rows])
    errors = timeline.held_out_errors(linear, outcomes)
    plain = errors.square().mean(0)
    if not outcomes[:, 0].any() or plain[0] > 1 - _EXPLAINED:
        return False
    values = torch.cat([values, standardized(steps[rows, None].float())], 1)
    generator = torch.Generator().manual_seed(0)
    # Each wave follows about two inputs, or it would be too rough to learn from.
    rates = torch.randn(values.shape[1], _WAVES, generator=generator)
    rates *= torch.rand(rates.shape, generator=generator) < 2 / values.shape[1]
    waves = (values @ rates + 6 * torch.rand(_WAVES, generator=generator)).cos()
    curved = timeline.held_out_errors(torch.cat([linear, waves], 1), outcomes).square().mean(0)
    return bool((plain - curved < _GAIN * plain + _EXACT).all())
