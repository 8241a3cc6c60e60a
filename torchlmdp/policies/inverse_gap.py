"""Drawing actions with known probabilities, as SquareCB does (Foster and Rakhlin, 2020)."""

import torch
from torch import Tensor

from torchlmdp.envs.actions import ActionTerms


def inverse_gap_draw(
    action_values: Tensor,
    sharpness: float,
    epsilon: float,
    generator: torch.Generator,
    legal: Tensor | None = None,
    terms: ActionTerms | None = None,
) -> tuple[Tensor, Tensor]:
    """[B, A] on the CPU → an action for each row, and its probability [B].

    Of K legal actions, one whose value is a gap below the best has the probability
    1 / (K + `sharpness`·gap), and the best share the rest. So every legal action can be drawn, and
    a poor one seldom is. A share `epsilon` of the draws is uniform. With `terms`, each entry of the
    action is drawn so on its own.
    """
    values = action_values if legal is None else action_values.masked_fill(~legal, -torch.inf)
    values = values[:, None] if terms is None else terms.by_entry(values)
    gaps, allowed = values.amax(2, keepdim=True) - values, values > -torch.inf
    count, best = allowed.sum(2, keepdim=True), gaps == 0
    probabilities = torch.add(count, gaps, alpha=sharpness).reciprocal()
    probabilities += best * (1 - probabilities.sum(2, keepdim=True)) / best.sum(2, keepdim=True)
    if epsilon:
        probabilities = probabilities.lerp(allowed.double() / count, epsilon)
    waits = torch.empty_like(probabilities).exponential_(generator=generator)
    levels = (probabilities / waits).argmax(2, keepdim=True)
    propensities = probabilities.gather(2, levels).prod(1)[:, 0]
    return levels[:, 0, 0] if terms is None else levels[..., 0] + terms.firsts, propensities
