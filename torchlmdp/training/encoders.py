"""Training the learned encoders inside a featurizer, in a run or from logged data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchlmdp.data.dataset import Dataset, Rewards
from torchlmdp.data.steps import StepData
from torchlmdp.features.base import Featurizer
from torchlmdp.features.learned import Learned, learned_parts
from torchlmdp.training.samples import read_samples
from torchlmdp.training.trainer import PathPoint, Trainer


def train_encoders(
    featurizer: nn.Module,
    dataset: Dataset,
    num_actions: int,
    generator: torch.Generator,
    step: int | None = None,
    rewards: Rewards = lambda part: part.rewards,
) -> list[list[PathPoint]]:
    """Train the networks that serve `step`, or all of them, on the transitions up to there."""
    steps = range(dataset.depth if step is None else step + 1)
    # After the last step no cover is built, and the plan needs codes that serve every step.
    paths, newest = [], len(steps) < dataset.depth
    for encoder in learned_parts(featurizer):
        if encoder.fixed:
            continue
        groups: Sequence[Sequence[int]] = [steps]
        if not encoder.shared:
            groups = [[each] for each in (steps if step is None else [step])]
        for group in groups:
            if samples := read_samples(encoder, dataset, group, generator, rewards):
                slot = encoder.slot(group[0])
                paths.append(Trainer(encoder, slot, samples, num_actions, generator, newest).fit())
    return paths


def training_figures(paths: list[list[PathPoint]]) -> tuple[dict[str, float], dict[str, Tensor]]:
    """The scalars and histograms of the networks that were just trained."""
    points = [point for path in paths for point in path if point.chosen]
    if not points:
        return {}, {}
    scalars = {"representation/loss": -sum(point.score for point in points) / len(points)}
    gated = [point for point in points if point.group_norms is not None]
    if not gated:
        return scalars, {}
    norms = torch.cat([point.group_norms for point in gated if point.group_norms is not None])
    scalars["representation/open_groups"] = int(norms.count_nonzero()) / len(gated)
    scalars["representation/penalty_strength"] = sum(p.strength for p in gated) / len(gated)
    return scalars, {"representation/group_norms": norms.cpu()}


def next_state_summary(featurizer: Featurizer, dataset: Dataset, step: int) -> Tensor:
    """[n, T]: the next state's features, and the observation itself where those are untrained."""
    data = StepData(dataset, featurizer, step)
    waiting: list[Learned] = [part for part in learned_parts(featurizer) if not part.shared]
    if not waiting:
        return data.mean_features()
    encoder, slot = waiting[0], waiting[0].slot(step)
    raw = data.read("after", lambda seen, _: encoder.prepared(seen, slot))
    return torch.cat([data.mean_features(), raw.flatten(1)], 1)
