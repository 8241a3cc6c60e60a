"""One episode of a policy, as an animated GIF."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from PIL import Image

from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.errors import InputError
from torchlmdp.policies.base import Policy

_SMALLEST_SIDE = 200  # Pixels. A game with one pixel for each cell is enlarged to this.


def record(env: Environment, policy: Policy, generator: torch.Generator, path: Path) -> None:
    if not isinstance(env, GymEnvironment):
        raise InputError("--gif needs a Gymnasium environment that renders, and locks do not.")
    try:
        with closing(env._filmed()) as filmed:
            Sampler(filmed, 1, generator).rollout(policy, 1, keep_from=filmed.max_steps)
            instance: Any = filmed.instance(0)
            first, *others = map(_picture, instance.render())
            delay = 1000 / instance.metadata.get("render_fps", 10)
        first.save(path, "GIF", save_all=True, append_images=others, duration=delay, loop=0)
    except (gymnasium.error.DependencyNotInstalled, OSError) as error:
        raise InputError(f"{path} cannot be recorded: {error}") from error


def _picture(pixels: np.ndarray) -> Image.Image:
    """Floats run from 0 to 1."""
    picture = Image.fromarray((pixels * (255 if pixels.dtype.kind == "f" else 1)).astype(np.uint8))
    zoom = max(1, _SMALLEST_SIDE // max(picture.size))
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
