"""Fixed features of selected inputs, for tasks of one step."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.joined import concat
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import real_space
from torchlmdp.heads.values import Standardizer
from torchlmdp.matrices.columns import MOST_SPREADS, robust_centre_and_spread
from torchlmdp.planning.bonuses import Optimism
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.representation.base import Tuning
from torchlmdp.representation.given import GivenFeatures

_MOST_CURVED = 10  # Inputs that Fourier features can cover.
_WAVES = 128


def _optimism(scale: RewardScale, beta: float, episodes: int) -> Optimism:
    """LinUCB's bonus, whose width grows as √log t."""
    return Optimism(scale, deviations=beta * 0.3 * math.log(1 + episodes) ** 0.5)


class BanditFeatures(GivenFeatures):
    """`count` standardised inputs, and beside few of them Fourier features.

    With one step no value bootstraps, and a decision should take microseconds, so nothing is
    trained.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        count: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        space, self._count = real_space(count), count
        encoder: Any = Identity(space)
        if count <= _MOST_CURVED:
            encoder = concat(encoder, Fourier(space, _WAVES, seed=generator.initial_seed()))
        featurizer = Crossed(encoder, spec.num_actions).to(device)
        tuning = Tuning(ridge=0.5, growth=0.1, optimism=_optimism)
        super().__init__(spec, settings, featurizer, generator, tuning, stepwise=True)
        self._scaling = self._standardizer

    def _standardizer(self, rows: Tensor) -> Standardizer:
        """The inputs together get a norm near 1, as the Fourier features have already."""
        centre, spread = robust_centre_and_spread(rows.flatten(0, -2))
        spread *= self._count**0.5
        centre[self._count :], spread[self._count :] = 0, 1
        return Standardizer(centre, spread, 1.0, MOST_SPREADS / self._count**0.5)
