"""A check that a user's own encoder or featurizer keeps the contract that the library relies on."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, require, whole
from torchlmdp.features.base import Encoder, Featurizer, require_features, row_of

_BATCH = 6


def check_featurizer(
    featurizer: Encoder | Featurizer,
    observations: spaces.Space | Tensor | np.ndarray,
    *,
    steps: Sequence[int] = (0, 1),
    fresh: Encoder | Featurizer | None = None,
) -> None:
    """Raise `InputError`, with the remedy, at the first rule that `featurizer` breaks.

    `observations` is a batch [B, *shape], or a Gymnasium space to sample one from. `fresh` is
    another instance, built with another seed, that must give the same features once it has loaded
    the `state_dict`. Only copies are run, in eval mode.
    """
    require_features(featurizer)
    require(len(steps), "steps is empty. Give at least one step to check.")
    batch = _batch(observations).to(featurizer.device)
    with _running("cannot be deep-copied, and policies keep copies of it"):
        module = copy.deepcopy(featurizer).eval()
    with _running("fails in calibrate"):
        module.calibrate(batch.clone())
    for step in steps:
        with torch.no_grad():
            features = _check_forward(module, batch, whole("steps", step, 0))
            _check_shortcuts(module, batch, step, features)
            _check_state(module, batch, step, features, fresh)
        _check_gradient(module, batch, step)


def _batch(observations: Any) -> Tensor:
    if isinstance(observations, spaces.Space):
        layout, space = ObservationSpec.of(observations), copy.deepcopy(observations)
        space.seed(0)
        return layout.stack([space.sample() for _ in range(_BATCH)])
    require(
        isinstance(observations, Tensor | np.ndarray)
        and observations.ndim
        and len(observations) > 1,
        "observations must be a Gymnasium space, or an array of at least two observations.",
    )
    batch = torch.as_tensor(observations).detach().clone()
    return batch[:, None] if batch.ndim == 1 else batch


def _check_forward(module: Encoder | Featurizer, batch: Tensor, step: int) -> Tensor:
    before, given = copy.deepcopy(module.state_dict()), batch.clone()
    with _running(f"fails on observations {list(batch.shape)} of {batch.dtype}, at step {step}"):
        features = module(given, step)
    tail = [module.num_actions, module.dim] if isinstance(module, Featurizer) else [module.width]
    require(
        isinstance(features, Tensor) and features.is_floating_point(),
        "featurizer must return a floating-point tensor.",
    )
    require(
        list(features.shape) == [len(batch), *tail],
        f"featurizer returns the shape {list(features.shape)} for {len(batch)} observations, but "
        f"the sizes given to its base class promise {[len(batch), *tail]}.",
    )
    require(features.isfinite().all(), f"featurizer gives a NaN or infinity at step {step}.")
    require(torch.equal(given, batch), "featurizer changes its input. Avoid in-place operations.")
    after = module.state_dict()
    for name in after:
        require(
            name in before and _same(before[name], after[name]),
            f"featurizer changes {name} in forward. Take statistics of the data in calibrate.",
        )
    _expect(
        lambda: module(batch, step),
        features,
        "gives other features on a second call. Draw random numbers once, into a buffer",
    )
    _expect(
        lambda: torch.cat([module(part, step) for part in (batch[:1], batch[1:])]),
        features,
        "must give an observation the same features in any batch, even a batch of one",
    )
    _expect(
        lambda: module(torch.stack([batch, batch.flip(0)]), step),
        torch.stack([features, features.flip(0)]),
        "must keep leading batch dimensions. Index from the end, as in x[..., 0]",
    )
    return features


def _same(first: Tensor, second: Tensor) -> bool:
    """A buffer may hold NaN for a value that is not known yet."""
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def _check_shortcuts(
    module: Encoder | Featurizer, batch: Tensor, step: int, features: Tensor
) -> None:
    """The methods that skip work, and that algorithms call in place of `forward`."""
    wrong = "has a method {} that disagrees with forward".format
    columns = torch.tensor([module.width - 1, 0], device=batch.device).unique().flip(0)
    if isinstance(module, Encoder):
        for chosen in columns, columns[:0]:
            read = partial(module.columns, batch, step, chosen)
            _expect(read, features[..., chosen], wrong("columns"))
        return
    actions = torch.arange(module.num_actions, device=batch.device)
    rows = features.unflatten(-1, (module.blocks, -1))[:, actions, actions % module.blocks]
    stored_rows = rows if module.blocks == 1 else rows[:, :1]
    for chosen in columns, columns[:0]:
        _expect(partial(module.rows, batch, step, chosen), stored_rows[..., chosen], wrong("rows"))
    taken = torch.arange(len(batch), device=batch.device) % module.num_actions
    _expect(lambda: module.taken(batch, taken, step), row_of(rows, taken), wrong("taken"))
    _expect(lambda: module.averaged(batch, step), rows.mean(-2), wrong("averaged"))


def _check_state(
    module: Encoder | Featurizer,
    batch: Tensor,
    step: int,
    features: Tensor,
    fresh: Encoder | Featurizer | None,
) -> None:
    for path, part in module.named_modules(prefix="featurizer"):
        for name, value in vars(part).items():
            require(
                not isinstance(value, Tensor),
                f"{path}.{name} is a plain tensor, which state_dict and .to() miss. "
                "Use register_buffer.",
            )
    if fresh is not None:
        restored = copy.deepcopy(fresh).eval()
        with _running("has a state_dict that fresh cannot load"):
            restored.load_state_dict(module.state_dict())
        _expect(
            lambda: restored(batch, step),
            features,
            "keeps state outside its state_dict. Hold it in buffers or parameters",
        )
    wide = batch.double() if batch.is_floating_point() else batch
    with _running("fails after .double(). Cast to the dtype of its own tensors, not to float32"):
        copy.deepcopy(module).double()(wide, step)


def _check_gradient(module: Encoder | Featurizer, batch: Tensor, step: int) -> None:
    inputs = batch.clone().requires_grad_(batch.is_floating_point())
    with _running("fails when gradients are taken through it"):
        features = module(inputs, step)
        if features.requires_grad:  # Indicators have no gradient, and need none.
            features.square().sum().backward()
    gradients = [tensor.grad for tensor in (inputs, *module.parameters())]
    require(
        all(gradient is None or gradient.isfinite().all() for gradient in gradients),
        f"featurizer has a NaN or infinite gradient at step {step}.",
    )


def _expect(compute: Callable[[], Tensor], expected: Tensor, problem: str) -> None:
    with _running(problem):
        actual = compute().to(expected)
    # Another batch size may round differently, in proportion to the largest feature.
    slack = 1e-4 * float(expected.abs().max()) if expected.numel() else 0
    require(
        actual.shape == expected.shape and torch.allclose(actual, expected, atol=slack),
        f"featurizer {problem}.",
    )


@contextmanager
def _running(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"featurizer {problem}. {type(error).__name__}: {error}") from error
