"""Reading a time limit that nobody declared from the lengths of episodes."""

from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.selection.sequential import SHORT_HORIZON

_FEWEST_EPISODES = 3


def time_limit(steps: Tensor, terminated: Tensor, truncated: Tensor) -> int | None:
    """The length that no episode outlasts, if a clock seems to set it. The tensors are [n].

    A clock ends every episode that gets so far, and either it truncates them, or they pile up
    there: far more end at that step than at the one before.
    """
    if not len(steps):
        return None
    longest, ended = int(steps.max()) + 1, terminated | truncated
    last = steps == longest - 1
    at_limit, just_before = int((last & ended).sum()), int(((steps == longest - 2) & ended).sum())
    if at_limit < int(last.sum()):
        return None
    only_cut_there = truncated.any() and not (truncated & ~last).any()
    return longest if only_cut_there or at_limit >= 2 * just_before + _FEWEST_EPISODES else None


def short_limit(spec: EnvSpec, dataset: Dataset) -> int | None:
    """A time limit, declared or shown by the data, if it is short enough to plan for each step."""
    if not spec.open_ended and spec.horizon <= SHORT_HORIZON:
        return spec.horizon
    if not 0 < dataset.depth <= SHORT_HORIZON:
        return None
    return time_limit(*map(dataset.column, ("steps", "terminated", "truncated")))
