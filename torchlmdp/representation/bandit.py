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
from torchlmdp.planning.regressors import Fit
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.ridge import Ridge
from torchlmdp.representation.base import Tuning
from torchlmdp.representation.given import GivenFeatures

_MOST_CURVED = 10  # Inputs that Fourier features can cover.
_WAVES = 128
_REFITS = 4


def _optimism(scale: RewardScale, beta: float, episodes: int) -> Optimism:
    """LinUCB's bonus, whose width grows as √log t."""
    return Optimism(scale, deviations=beta * 0.3 * math.log(1 + episodes) ** 0.5)


class ClippedRidge(Ridge):
    """A ridge regression in which a prediction beyond the targets' range counts as that bound.

    Plain least squares would bend the fit to hold down the rows that it is most clearly right
    about. Each refit adds the excess to the targets, so that Λ serves them all.
    """

    def fit(self, targets: Tensor) -> Fit:
        fit, (low, high) = super().fit(targets), targets.aminmax()
        for _ in range(_REFITS):
            predicted = self.taken(fit.values) + fit.offset
            fit = self.refit(targets + predicted - predicted.clamp(low, high), fit)
        return fit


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

    def _standardizer(self, rows: Tensor) -> Standardizer:
        """The inputs together get a norm near 1, as the Fourier features have already."""
        centre, spread = robust_centre_and_spread(rows.flatten(0, -2))
        spread *= self._count**0.5
        centre[self._count :], spread[self._count :] = 0, 1
        return Standardizer(centre, spread, 1.0, MOST_SPREADS / self._count**0.5)

    def _empty(self, columns: Tensor | None) -> Ridge:
        actions, ridge = self.spec.num_actions, self.tuning.ridge
        return ClippedRidge(actions, actions, ridge, self._standardizer, columns, self.spec.terms)
