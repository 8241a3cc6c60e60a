"""Finding the inputs that are easy to predict, and yet have nothing to do with the task."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchlmdp.matrices.columns import slabs, unit_columns
from torchlmdp.selection.dynamics import CERTAIN, find_dynamics
from torchlmdp.selection.stepwise import select

# An input is easy to predict if one input before it has this correlation with it. Weaker ones earn
# a network little, and may be weak signals of the state that no test of one input would detect.
_EASY = 0.5


def idle_inputs(samples: Sequence[Sequence[Tensor]]) -> Tensor:
    """The easy inputs that neither take part in what actions move, nor predict an outcome.

    A network that is trained to predict its next inputs would spend itself on these. Each sample,
    in the order of the steps, is (inputs, next inputs, actions, going, outcomes).
    """
    idle = torch.zeros_like(samples[0][0][0], dtype=torch.bool)
    for inputs, arrivals, _, going, _ in samples:
        if going.sum() > 2:
            before, after = unit_columns(inputs[going]), unit_columns(arrivals[going])
            best = torch.cat([(before.T @ part).abs().amax(0) for part in slabs(after)])
            idle |= best > _EASY
    moved = idle.nonzero()[:0, 0]
    for inputs, arrivals, actions, going, outcomes in samples if idle.any() else ():
        idle[select(inputs, outcomes, actions, strictness=CERTAIN).columns] = False
        if going.any():
            taken = actions[going]
            columns, _, moved = find_dynamics(inputs[going], arrivals[going], taken, taken, moved)
            idle[torch.cat([columns, moved])] = False
    return idle.nonzero().squeeze(1)
