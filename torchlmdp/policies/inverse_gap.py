"""Drawing actions with known probabilities, as SquareCB does (Foster and Rakhlin, 2020)."""

import numpy as np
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
    # From here on in NumPy, whose calls cost a fraction of torch's on a single row.
    scores = values.numpy()[:, None] if terms is None else terms.profiles(values).numpy()
    gaps, allowed = scores.max(2, keepdims=True) - scores, scores > -np.inf
    count, best = allowed.sum(2, keepdims=True), gaps == 0
    probabilities = 1 / (count + sharpness * gaps)
    probabilities += best * (1 - probabilities.sum(2, keepdims=True)) / best.sum(2, keepdims=True)
    if epsilon:
        probabilities += epsilon * (allowed / count - probabilities)
    waits = torch.empty(scores.shape, dtype=torch.float64).exponential_(generator=generator)
    levels = (probabilities / waits.numpy()).argmax(2)
    drawn = levels[..., None] == np.arange(scores.shape[2])
    cells, chances = (
        torch.from_numpy(levels),
        torch.from_numpy(probabilities.prod((1, 2), where=drawn)),
    )
    if terms is None:
        return cells[:, 0], chances
    positions, volumes = terms.within(cells, generator)
    return positions, chances / volumes
