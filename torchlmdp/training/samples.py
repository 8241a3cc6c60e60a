"""Stored transitions, prepared for one network of a learned encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Rewards
from torchlmdp.features.learned import Learned
from torchlmdp.matrices.rows import one_term_each
from torchlmdp.training.prediction import standardised

_HELD_OUT = 5  # One transition in this many.
_HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash.
_MOST_ENTRIES = 2**23  # Of one sample's observations.
_MOST_ROWS = 8192
_MOST_SAMPLES = 16
_ENOUGH_ROWS = 256
_FEWEST_ROWS = 32


@dataclass
class Sample:
    """Transitions that share one set of heads. The first `fitted` train, and the rest are held out.

    `going` marks those after which the episode continues. `arrivals` is the next observation, flat
    and standardised, and 0 where the episode ended. `outcomes` is the reward and the termination,
    standardised. `targets` is what the network is currently trained to predict.
    """

    inputs: Tensor
    actions: Tensor
    next_inputs: Tensor
    going: Tensor
    arrivals: Tensor
    outcomes: Tensor
    fitted: int
    targets: Tensor | None = None


@torch.no_grad()
def read_samples(
    encoder: Learned,
    dataset: Dataset,
    steps: Sequence[int],
    generator: torch.Generator,
    rewards: Rewards,
) -> list[Sample]:
    """A sample for each step; steps with few transitions share one. Empty if there are too few.

    A network that has never been fitted takes its inputs' scale from them.
    """
    slot = encoder.slot(steps[0])
    most = max(_ENOUGH_ROWS, min(_MOST_ROWS, _MOST_ENTRIES // encoder.space.size))
    groups = [
        [column.to(encoder.device) for column in _draw(dataset, group, most, generator, rewards)]
        for group in _groups(dataset, steps)
    ]
    if groups and encoder.strengths[slot].isnan():
        seen = [each for group in groups for each in group[: 2 if encoder.shared else 1]]
        encoder.standardise(torch.cat(seen), slot)
    samples = []
    for before, after, actions, going, outcomes, held in groups:
        inputs, next_inputs = encoder.prepared(before, slot), encoder.prepared(after, slot)
        arrivals = standardised(next_inputs.flatten(1), going)
        outcomes = standardised(outcomes).to(inputs)
        fitted = int((~held).sum())
        samples.append(Sample(inputs, actions, next_inputs, going, arrivals, outcomes, fitted))
    return [sample for sample in samples if 0 < sample.fitted < len(sample.actions)]


def _draw(
    dataset: Dataset,
    steps: list[int],
    most: int,
    generator: torch.Generator,
    rewards: Rewards,
) -> list[Tensor]:
    """A random subset of about `most` of the steps' transitions, with the held-out ones last.

    The columns are the observations, next observations, actions, whether the episode continues, the
    outcomes, and whether the row is held out.
    """
    share = most / sum(map(dataset.count, steps))
    rows = []
    for step in steps:
        first = step  # An offset, so that steps do not all hold out the same episodes.
        for chunk in dataset.batches(step):
            # Hashing its index keeps a held-out transition out of every later fit too.
            hashes = (first + torch.arange(len(chunk))) * _HASH_MULTIPLIER % 2**32
            held = hashes < 2**32 // _HELD_OUT
            first += len(chunk)
            drawn = torch.rand(len(chunk), generator=generator) < share
            if len(part := chunk[drawn]):
                outcomes = torch.stack([rewards(part).double(), part.terminated.double()], 1)
                frames = part.observations, part.next_observations
                rows.append(
                    (*frames, one_term_each(part.actions), ~part.ended, outcomes, held[drawn])
                )
    columns = [torch.cat(column) for column in zip(*rows, strict=True)]
    order = columns[-1].int().argsort(stable=True)
    return [column[order] for column in columns]


def _groups(dataset: Dataset, steps: Sequence[int]) -> list[list[int]]:
    """Runs of consecutive steps, each with enough transitions to fit heads on."""
    total = sum(map(dataset.count, steps))
    if total < _FEWEST_ROWS:
        return []
    enough = (
        _ENOUGH_ROWS if len(steps) <= _MOST_SAMPLES else max(_ENOUGH_ROWS, total / _MOST_SAMPLES)
    )
    groups: list[list[int]] = [[]]
    rows = 0
    for step in steps:
        if rows >= enough and total >= _ENOUGH_ROWS:
            groups.append([])
            rows = 0
        groups[-1].append(step)
        rows += dataset.count(step)
        total -= dataset.count(step)
    return groups
