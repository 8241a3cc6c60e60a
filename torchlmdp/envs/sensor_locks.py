"""The sparse lock's latent model, seen through noisy inputs or as images."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.locks import lock_model
from torchlmdp.errors import checked_seed, number, require, whole

_SIDE, _SHAPE_SIDE = 24, 7
_DIMMEST = 64  # No colour is lost against the black background.


class NoisyInputLock(LatentEnvironment):
    """`informative` of the `inputs` hold the state's ±1 code plus N(0, sigma²) noise.

    The rest are N(0, 1). The places and the codes are random, and the same at every step.
    """

    def __init__(
        self,
        inputs: int = 256,
        informative: int = 8,
        sigma: float = 0.3,
        horizon: int = 10,
        actions: int = 6,
        live: int = 3,
        seed: int = 0,
    ) -> None:
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        model = lock_model(horizon, actions, live, generator)
        states = len(model.start)
        informative = whole("informative", informative, (states - 1).bit_length())
        inputs = whole("inputs", inputs, informative)
        self._sigma = number("sigma", sigma)
        super().__init__(model, Box(-np.inf, np.inf, (inputs,)))
        self._places = torch.randperm(inputs, generator=generator)[:informative].sort().values
        codes: dict[tuple[int, ...], None] = {}
        while len(codes) < states:  # Two states never share a code.
            codes[tuple(torch.randint(2, (informative,), generator=generator).tolist())] = None
        self._codes = 2.0 * torch.tensor(list(codes)) - 1

    def informative_inputs(self) -> Tensor:
        """The places of the code, in order. This is ground truth, for evaluation only."""
        return self._places.clone()

    def _emit(self, states: Tensor, step: int) -> Tensor:
        inputs = torch.randn(len(states), self.spec.observation.size, generator=self._generator)
        inputs[:, self._places] = self._codes[states] + self._sigma * inputs[:, self._places]
        return inputs


class ImageLock(LatentEnvironment):
    """uint8 images [24, 24, 3] of the state's own 7 × 7 shape, over `dots` one-pixel distractors.

    Every place and colour is drawn afresh for each image.
    """

    def __init__(
        self, dots: int = 12, horizon: int = 10, actions: int = 6, live: int = 3, seed: int = 0
    ) -> None:
        self._dots = whole("dots", dots, 0)
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        model = lock_model(horizon, actions, live, generator)
        shapes = _shape_pixels()
        require(
            len(model.start) <= len(shapes),
            f"live must be at most {len(shapes) - 1}, so that each state has a shape, not {live}.",
        )
        super().__init__(model, Box(0, 255, (_SIDE, _SIDE, 3), np.uint8))
        self._shapes = shapes[torch.randperm(len(shapes), generator=generator)]

    def _emit(self, states: Tensor, step: int) -> Tensor:
        count, generator = len(states), self._generator
        colours = torch.randint(
            _DIMMEST, 256, (count, self._dots + 1, 3), generator=generator, dtype=torch.uint8
        )
        dots = torch.randint(_SIDE**2, (count, self._dots), generator=generator)
        top, left = torch.randint(_SIDE - _SHAPE_SIDE + 1, (2, count, 1), generator=generator)
        shape = self._shapes[states] + top * _SIDE + left
        images = torch.zeros(count, _SIDE**2, 3, dtype=torch.uint8)
        # NumPy writes repeated places in order, so two dots on one pixel stay reproducible.
        canvas, rows = images.numpy(), np.arange(count)[:, None]
        canvas[rows, dots.numpy()] = colours[:, 1:].numpy()
        canvas[rows, shape.numpy()] = colours[:, :1].numpy()
        return images.view(count, _SIDE, _SIDE, 3)


def _shape_pixels() -> Tensor:
    """[shapes, n]: each shape's pixels in a flat image, from its corner, repeated up to n."""
    edge = _SHAPE_SIDE // 2
    y, x = torch.meshgrid(2 * [torch.arange(-edge, edge + 1)], indexing="ij")
    masks = [
        torch.maximum(x.abs(), y.abs()) == edge,  # square
        (x == 0) | (y == 0),  # plus
        x.abs() == y.abs(),  # cross
        x.abs() + y.abs() == edge,  # diamond
        (x == -edge) | (y == edge) | (x == y),  # triangle
        (x == 0) | (y == -edge),  # T
    ]
    pixels = [((y + edge) * _SIDE + x + edge)[mask] for mask in masks]
    most = max(map(len, pixels))
    return torch.stack([lit[torch.arange(most) % len(lit)] for lit in pixels])
