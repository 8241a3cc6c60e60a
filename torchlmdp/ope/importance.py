"""Importance ratios: how much likelier the policy makes a logged episode than the log's own did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.planning.logs import Log, Stage

FEWEST_EPISODES = 30  # Below this, a mean is too far from normal for its interval.


class Ratios(NamedTuple):
    """[n] each: the policy's `probabilities` of the logged actions, and those over the log's.

    `products` are the `single` ratios multiplied along each episode, and `final` [episodes] the
    last of them. They leave enough effective episodes before the step `lasting`. `ips` and `snips`
    are the per-decision importance sampling estimates, plain and self-normalised.
    """

    probabilities: Tensor
    single: Tensor
    products: Tensor
    final: Tensor
    lasting: int
    ips: float
    snips: float


def importance_ratios(
    stages: Sequence[Stage], probabilities: Sequence[Tensor], rows: Tensor
) -> Ratios:
    """The ratios in the episodes of `rows` [n]. An episode that lacks its start has none."""
    log = stages[0].log
    propensities = _estimated_propensities(stages) if log.propensities is None else log.propensities
    latest = log.by_episode((rows & (log.steps == 0)).double())
    count, lasting = float(latest.sum()), log.longest
    # The bar rises more slowly than the episodes, so that more steps pass as a log grows.
    enough = max(2 * count**0.5, FEWEST_EPISODES)
    chosen, products = torch.zeros(2, len(rows), dtype=torch.float64)
    rewards, ips, snips = log.discounted(log.rewards), 0.0, 0.0
    for step, now in enumerate(log.steps.argsort(stable=True).split(log.steps.bincount().tolist())):
        nearest = min(step, len(stages) - 1)
        places = torch.searchsorted(stages[nearest].views, log.before[now])
        chosen[now] = probabilities[nearest][places, log.actions[now]]
        latest[log.episodes[now]] *= chosen[now] / propensities[now]
        products[now] = latest[log.episodes[now]]
        if latest.sum().square() <= enough * latest.square().sum():
            lasting = min(lasting, step)
        total = products[now] @ rewards[now]
        ips, snips = ips + float(total / count), snips + float(total / latest.sum())
    return Ratios(chosen, chosen / propensities, products, latest, lasting, ips, snips)


def mean_ratio(log: Log, ratios: Tensor, rows: Tensor) -> tuple[float, float]:
    """The mean of `ratios` [n] over `rows`, and its standard error.

    It is 1, less the share of the policy's actions that the log's policy never takes.
    """
    excess = log.by_episode((ratios - 1) * rows)
    return 1 + float(excess.sum() / rows.sum()), float(excess.norm() / rows.sum())


def _estimated_propensities(stages: Sequence[Stage]) -> Tensor:
    """[n]: by counting where observations recur, and otherwise by regression."""
    log, actions = stages[0].log, stages[0].log.spec.num_actions
    probabilities = torch.ones_like(log.rewards)
    for stage in set(stages):
        index = stage.start
        if stage.tabular and len(stage.views) * 10 > len(index):
            index = stage.regressor.rows.pairs // actions
        if stage.tabular or len(stage.views) * 10 <= len(index):
            pairs = index * actions + stage.actions
            probabilities[stage.own] = pairs.bincount()[pairs].double() / index.bincount()[index]
            continue
        regressor: Any = stage.regressor
        inputs = regressor.states.flatten(1)[regressor.rows.pairs // actions].double()
        taken = torch.nn.functional.one_hot(stage.actions, actions).double()
        guesses = with_intercept(inputs) @ least_squares(inputs, taken)[0]
        guesses = guesses.clamp(min=len(inputs) ** -0.5 / actions)
        if stage.options.legal is not None:
            guesses = guesses * (stage.options.legal[index] | taken.bool())
        probabilities[stage.own] = (guesses * taken).sum(1) / guesses.sum(1)
    return probabilities
