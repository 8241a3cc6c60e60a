"""Stored transitions as whole episodes of a featurizer's columns, of a bounded size."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from torchlmdp.data.dataset import Transitions
from torchlmdp.features.base import Featurizer, finite, row_of
from torchlmdp.matrices.rows import one_term_each
from torchlmdp.selection.sequential import Episodes

# Beyond these, evenly spaced episodes stand for the rest. The entries take a gigabyte.
_MOST_STEPS, _MOST_ENTRIES = 2**15, 2**28
_FEWEST_EPISODES = 16  # Longer episodes are cut, so that so many fit.
_CHUNK_ENTRIES = 2**22


@torch.no_grad()
def stored_episodes(chunks: Sequence[Transitions], featurizer: Featurizer) -> Episodes:
    """A chunk may hold only part of an episode, which then counts as one of its own."""
    sources = [chunk.by_episode() for chunk in chunks]
    by_action = featurizer.blocks < featurizer.num_actions
    most = min(_MOST_STEPS, _MOST_ENTRIES // (featurizer.width * (1 + by_action)))
    before, after, actions, rewards, terminated = (
        torch.cat([getattr(source, name) for source in sources])
        for name in ("before", "after", "actions", "rewards", "terminated")
    )
    follows = torch.cat([pad(source.before[1:] == source.after[:-1], (1, 0)) for source in sources])
    rows = torch.arange(len(follows))
    steps = rows - (rows * ~follows).cummax(0).values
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
    for source, places in zip(sources, torch.arange(len(rows)).split(sizes), strict=False):
        for part in places.split(max(1, _CHUNK_ENTRIES // featurizer.dim)) if len(places) else ():
            features = featurizer.rows(source.frames.take(frames[part]).to(featurizer.device), 0)
            features = finite(features.float().cpu())
            inputs[part] = features.mean(1)
            if by_action:
                played = row_of(features, one_term_each(actions[rows[part]]))
                taken[part] = torch.where(last[part, None], inputs[part], played)
    outcomes = actions[chosen], rewards[chosen], terminated[chosen]
    return Episodes(inputs, taken, steps[rows] + last, *outcomes)
