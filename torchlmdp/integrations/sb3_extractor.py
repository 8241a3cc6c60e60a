"""An encoder as a Stable-Baselines3 features extractor."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder
from torchlmdp.features.declared import declared_space, reading_layout, require_reads


class EncoderExtractor(BaseFeaturesExtractor):
    """Runs a copy of `encoder` at step 0, on observations as the environment gives them.

    That undoes Stable-Baselines3's one-hot codes, its division of images by 255 (unless
    `normalize_images` is off, as in the policy), and its moving of channels to the front. Where the
    encoder's space does not show that they were moved, `channels_last` says so.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        encoder: Encoder,
        *,
        normalize_images: bool = True,
        channels_last: bool = True,
    ) -> None:
        require(
            isinstance(encoder, Encoder),
            f"encoder must be a torchlmdp.features.Encoder, not a {type(encoder).__name__}: "
            "an extractor is given no action.",
        )
        super().__init__(observation_space, encoder.width)
        # DQN builds its network and its target from the same arguments.
        self.encoder = copy.deepcopy(encoder)
        shown, declared = ObservationSpec.of(observation_space), declared_space(encoder)
        # For each array, by its path: whether its channels were moved, should it be an image.
        known = (
            dict(zip(map(tuple, declared.paths), declared.shapes, strict=False)) if declared else {}
        )
        if declared is not None and not isinstance(observation_space, spaces.Dict):
            known[()] = declared.shape
        self._moved = {
            path: list(known[path]) != seen if path in known else channels_last
            for path, seen in zip(map(tuple, shown.paths), shown.shapes, strict=True)
        }
        shape = tuple(shown.shape)
        if is_image_space(observation_space) and self._moved[()]:
            shape = (*shape[1:], shape[0])
        self._normalized, layout = normalize_images, reading_layout(encoder, shown)
        require_reads(encoder, replace(layout, shape=shape))
        self._keys = [str(key) for path in layout.paths for key in path]

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        # PPO's orthogonal initialisation would overwrite the encoder's weights, frozen or not.
        return self if getattr(fn, "func", None) is BasePolicy.init_weights else super().apply(fn)

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        space = self._observation_space
        if isinstance(observations, dict):
            assert isinstance(space, spaces.Dict)
            parts = [self._restored(observations[key], space[key], key) for key in self._keys]
            return self.encoder(torch.cat([part.reshape(len(part), -1) for part in parts], 1))
        return self.encoder(self._restored(observations, space))

    def _restored(self, values: Tensor, space: spaces.Space, *path: str) -> Tensor:
        if isinstance(space, spaces.Discrete):
            return values.argmax(-1).view(-1, 1)  # Buffers add a dimension that rollouts lack.
        if isinstance(space, spaces.MultiDiscrete):
            return torch.stack([code.argmax(-1) for code in values.split(list(space.nvec), -1)], -1)
        if is_image_space(space):
            values = (values * 255).round() if self._normalized else values
            return (values.movedim(-3, -1) if self._moved[path] else values).to(torch.uint8)
        return values if space.shape else values[..., None]
