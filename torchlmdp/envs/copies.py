"""A check that instances of a Gymnasium environment are alike, and leave each other alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch

from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.errors import InputError

_MOST_STEPS = 200
_MOST_OTHERS = 4  # A layout that is one coin's flip escapes them one time in 16.
_SEED_IT = (
    "Draw a layout that all instances share from a fixed seed, and all else from self.np_random "
    "in reset. Or set env.copies=1."
)


def check_copies(env: GymEnvironment) -> list[str]:
    """Refuse `env` if running its instances side by side would change its episodes.

    One seed and one list of actions are played on the first instance twice, on a few others, and
    on the first beside another. Returns warnings about what is only suspect.
    """
    if env.max_batch == 1:
        return []
    with _global_generators_kept():
        alone = _play(env, 0)
        draws_globally = _play(env, 0, global_seed=_MOST_STEPS + 1) != alone
        if draws_globally and _play(env, 0) != alone:
            return [
                "The environment played differently from the same seed, so this run cannot be "
                "repeated, and its copies could not be checked. Draw all randomness from "
                "self.np_random, and set env.copies=1 if instances share any state."
            ]
        first, differing = _numbers(env.instance(0)), set()
        for index in range(1, min(env.max_batch, 1 + _MOST_OTHERS)):
            _seed_global_generators(_MOST_STEPS + index)  # Each constructor gets other draws.
            other = env.instance(index)
            _require_same(env, alone, [index], f"differ under the same seed. {_SEED_IT}")
            differing |= {k for k, v in _numbers(other).items() if first.get(k, v) != v}
        shared = "change each other's episodes, through shared state or arrays. Set env.copies=1."
        _require_same(env, alone, [0, 1], shared)
    names = ", ".join(sorted(differing))
    suspect = f"Instances of the environment differ in {names}, under the same seed. If that is"
    found = [f"{suspect} part of the task, the result is wrong. {_SEED_IT}"] if names else []
    unrepeatable = (
        "The environment draws from the global generator of NumPy, random or torch. Unless its "
        "reset seeds that, this run cannot be repeated. Draw from self.np_random instead."
    )
    return found + [unrepeatable] * draws_globally


def _require_same(env: GymEnvironment, alone: list[Any], indices: list[int], fault: str) -> None:
    message = f"Instances of the environment {fault}"
    try:
        same = _play(env, *indices) == alone
    except Exception as error:  # The same episode has just run without one.
        raise InputError(f"{message} ({type(error).__name__}: {error})") from error
    if not same:
        raise InputError(message)


def _play(env: GymEnvironment, *indices: int, global_seed: int = 0) -> list[Any]:
    """What the first of these instances shows, while each acts at random from its own seed."""
    draws = np.random.default_rng(0)
    _seed_global_generators(global_seed)
    observations = env.start({index: seed for seed, index in enumerate(indices, 1)})
    seen: list[Any] = [observations[0].numpy().tobytes()]
    going = torch.ones(len(indices), dtype=torch.bool)
    for step in range(1, _MOST_STEPS + 1):
        scores = torch.from_numpy(draws.random((2, env.spec.num_actions)))[: int(going.sum())]
        mask = env.action_mask()
        _seed_global_generators(global_seed + step)
        outcome = env.step((scores if mask is None else scores + mask[going]).argmax(1))
        seen += [part[0].numpy().tobytes() for part in outcome]
        going = ~(outcome.terminated | outcome.truncated)
        if not going[0]:
            break
    return seen


def _numbers(instance: Any) -> dict[str, bytes]:
    """The attributes that hold numbers, in which a goal that no episode reached would show."""
    found = {}
    for name, value in vars(instance.unwrapped).items():
        entries = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, np.ndarray) and value.dtype != object:
            found[name] = value.tobytes()
        elif all(isinstance(entry, Number) for entry in entries) and name != "_np_random_seed":
            found[name] = repr(value).encode()
    return found


def _seed_global_generators(seed: int) -> None:
    """An environment that draws from these is then as repeatable as one that has its own."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
