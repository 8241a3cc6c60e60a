"""Training learned encoders from logged data."""

import torch
from torch import nn

from torchlmdp.errors import checked_seed, require
from torchlmdp.features.learned import learned_parts
from torchlmdp.logs.actions import numbered
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, layout_of, require_log
from torchlmdp.training.encoders import train_encoders
from torchlmdp.training.trainer import PathPoint


def fit_encoder(encoder: nn.Module, data: LoggedData, seed: int = 0) -> list[list[PathPoint]]:
    """Train, in place, a learned encoder or those inside a featurizer.

    Returns each network's regularisation path, which is one point unless a penalty's strength is
    left to be chosen. A shared network needs no steps if the rows are single transitions: give
    `steps` of 0.
    """
    require_log(data)
    parts = learned_parts(encoder)
    trainable = any(not part.fixed for part in parts)
    require(
        trainable, "encoder has nothing to train. Use Softmax, MLP, CNN, or Learned(your_module)."
    )
    coded = numbered(data, layout_of(data, parts[0]))
    dataset = EpisodeLog(data, coded).dataset
    generator = torch.Generator().manual_seed(checked_seed("seed", seed))
    paths = train_encoders(encoder, dataset, coded.spec.num_actions, generator)
    require(paths, f"data has {len(data)} transitions, which are too few to train on.")
    return paths
