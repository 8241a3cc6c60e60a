"""Stored or logged transitions as whole episodes of a featurizer's columns, of a bounded size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Transitions
from torchlmdp.data.logged import LoggedData, episode_steps
from torchlmdp.data.matching import rows_of
from torchlmdp.data.rows import one_term_each
from torchlmdp.errors import require
from torchlmdp.features.base import Featurizer, finite, row_of
from torchlmdp.selection.sequential import Episodes

# Beyond these, evenly spaced episodes stand for the rest. The entries take a gigabyte.
_MOST_STEPS, _MOST_ENTRIES = 2**15, 2**28
_FEWEST_EPISODES = 16  # Longer episodes are cut, so that so many fit.
_CHUNK_ENTRIES = 2**22


class _Source(NamedTuple):
    """Transitions in episode order. `take` reads the observations `before` and `after` them."""

    take: Callable[[Tensor], Tensor]
    before: Tensor
    after: Tensor
    steps: Tensor
    actions: Tensor
    rewards: Tensor
    terminated: Tensor


def stored_episodes(pieces: Sequence[Transitions], featurizer: Featurizer) -> Episodes:
    ordered = [piece.by_episode() for piece in pieces]
    sources = []
    for piece in ordered:
        # A piece may hold only part of an episode, which then counts as one of its own.
        rows, follows = torch.arange(len(piece)), piece.before == piece.after.roll(1)
        steps = rows - (rows * ~follows).cummax(0).values
        outcomes = piece.actions, piece.rewards, piece.terminated
        sources.append(_Source(piece.frames.take, piece.before, piece.after, steps, *outcomes))
    return _read(sources, featurizer)


def logged_episodes(data: LoggedData, featurizer: Featurizer, shape: Sequence[int]) -> Episodes:
    """Observations are read in the `shape` that the featurizer expects."""
    size, steps = len(data), episode_steps(data)
    follows = pad(steps.diff() == 1, (1, 0))
    require(
        (~follows & (steps > 0)).sum() <= size / _FEWEST_EPISODES,
        "data must have its rows in episode order, since selection follows each input over time.",
    )

    def take(index: Tensor) -> Tensor:
        seen, last = rows_of(data.observations, index % size).to_dense(), index >= size
        seen[last] = rows_of(data.next_observations, index[last] - size).to_dense().to(seen.dtype)
        return seen.reshape(-1, *shape)

    rows, actions = torch.arange(size), data.actions - data.actions.min()
    steps = rows - (rows * ~follows).cummax(0).values
    source = _Source(take, rows, rows + size, steps, actions, data.rewards, data.terminated)
    return _read([source], featurizer)


@torch.no_grad()
def _read(sources: list[_Source], featurizer: Featurizer) -> Episodes:
    by_action = featurizer.blocks < featurizer.num_actions
    most = min(_MOST_STEPS, _MOST_ENTRIES // (featurizer.width * (1 + by_action)))
    _, *columns = zip(*sources, strict=True)
    before, after, steps, actions, rewards, terminated = map(torch.cat, columns)
    owners = torch.repeat_interleave(torch.tensor([len(source.steps) for source in sources]))
    steps = steps % max(2, most // _FEWEST_EPISODES)
    episodes = (steps == 0).cumsum(0)
    share = min(1, most / (len(steps) + int(episodes[-1])))
    chosen = ((episodes * share).ceil() > ((episodes - 1) * share).ceil()).nonzero()[:, 0]
    # An episode's last step is read twice: for the observation before it, and the one after.
    rows = chosen.repeat_interleave(1 + (steps.roll(-1) == 0)[chosen])
    last = pad(rows.diff() == 0, (1, 0))
    frames, sizes = torch.where(last, after[rows], before[rows]), owners[rows].bincount().tolist()
    inputs = torch.empty(len(rows), featurizer.width)
    taken = torch.empty_like(inputs) if by_action else inputs
    for source, own in zip(sources, torch.arange(len(rows)).split(sizes), strict=False):
        for part in own.split(max(1, _CHUNK_ENTRIES // featurizer.dim)) if len(own) else ():
            features = featurizer.rows(source.take(frames[part]).to(featurizer.device), 0)
            features = finite(features.float().cpu())
            inputs[part] = features.mean(1)
            if by_action:
                played = row_of(features, one_term_each(actions[rows[part]]))
                taken[part] = torch.where(last[part, None], inputs[part], played)
    outcomes = actions[chosen], rewards[chosen], terminated[chosen]
    return Episodes(inputs, taken, steps[rows] + last, *outcomes)
