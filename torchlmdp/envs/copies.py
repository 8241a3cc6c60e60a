"""Finding out whether instances of a Gymnasium environment can run side by side.

They can if one seed gives one episode, if they hold the same data after the same reset, and if they
leave each other's episodes alone. Otherwise one instance plays every episode.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch

from torchlmdp.envs.fingerprints import attribute_fingerprints, fingerprint
from torchlmdp.envs.instances import RUNNING_STATISTICS, layers
from torchlmdp.envs.outcomes import legal_actions, started, stepped
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.envs.workers import Instances, Workers
from torchlmdp.errors import InputError

_REPLAYED_INSTANCES = 5  # These play an episode. Of later ones, only the attributes are compared.
_REPLAYED_STEPS = 200
_SHORT_REPLAYS = 64  # They show state that survives a reset, even if few episodes depend on it.
_SHORT_STEPS = 2


class CopyCheck:
    """Compares each instance with the first, before it plays an episode that counts.

    `first` holds the first one's attributes after `first_reset`. `mask_of` finds the mask in an
    observation and its info. `resets` counts the episodes that the check has started.
    """

    def __init__(
        self,
        instances: Instances,
        copies: int,
        first: Mapping[str, int],
        spec: EnvSpec,
        mask_of: Callable[[Any, Mapping[str, Any]], Any],
    ) -> None:
        self._instances, self._first, self._spec, self._mask_of = instances, first, spec, mask_of
        self._replayed, self._compared = min(copies, _REPLAYED_INSTANCES), 0
        self.resets = 0
        self.side_by_side = self.repeatable = True
        self.draws_globally = False
        self.difference: str | None = None  # In what two instances were seen to differ.

    def allows(self, count: int) -> bool:
        """Whether the first `count` instances can run side by side."""
        if not self._compared:
            self._replay_all()
            self._compared = self._replayed
        if self.side_by_side and count > self._compared:
            self.compare(self._instances, range(self._compared, count))
            self._compared = count
        return self.side_by_side

    def compare(self, instances: Instances | Workers, indices: range) -> None:
        """Make these instances, and compare their attributes with the first one's."""
        try:
            outcomes = instances.each(first_reset, dict.fromkeys(indices))
        except InputError:  # No more can be made, as when a simulator has one licence.
            self.side_by_side = False
            return
        self.resets += len(indices)
        for attributes, _ in outcomes:
            if names := [k for k, v in attributes.items() if self._first.get(k, v) != v]:
                self.side_by_side, self.difference = False, ", ".join(names[:5])

    def _replay_all(self) -> None:
        alone = self._play([0])
        if self._play([0], global_seed=_REPLAYED_STEPS + 1) != alone:
            self.draws_globally = self.repeatable = self._play([0]) == alone
        self.side_by_side = self.repeatable = self.repeatable and self._forgets_episodes()
        if not self.repeatable:
            self._require_no_drifting_wrapper()
        for index in range(1, self._replayed):
            if self.side_by_side:
                self.compare(self._instances, range(index, index + 1))
            if self.side_by_side and not self._plays_alike([index], alone):
                self.side_by_side, self.difference = False, "their episodes"
        self.side_by_side = self.side_by_side and self._plays_alike([0, 1], alone)

    def _forgets_episodes(self) -> bool:
        """Whether an episode is the same whichever came before it."""
        self.resets += 1
        if first_reset(self._instances[0], None)[0] == self._first:
            return True
        seeds = range(_SHORT_REPLAYS)
        forwards = [self._play([0], seed, _SHORT_STEPS) for seed in seeds]
        backwards = [self._play([0], seed, _SHORT_STEPS) for seed in reversed(seeds)]
        return forwards == backwards[::-1]

    def _require_no_drifting_wrapper(self) -> None:
        """Refuse a wrapper whose own data changes what it makes of one and the same start."""
        for layer in layers(self._instances[0]):
            if isinstance(layer, gymnasium.ObservationWrapper):
                self.resets += 2
                with _global_generators_kept():
                    one, other = _wrapped_start(layer), _wrapped_start(layer)
                if one[0] == other[0] and one[1] != other[1] and one[2] != other[2]:
                    raise InputError(RUNNING_STATISTICS.format(type(layer).__name__))

    def _plays_alike(self, indices: list[int], alone: list[int]) -> bool:
        try:
            return self._play(indices) == alone
        except Exception:  # The first instance has just played this episode without an error.
            return False

    def _play(
        self, indices: list[int], seed: int = 1, steps: int = _REPLAYED_STEPS, global_seed: int = 0
    ) -> list[int]:
        """Fingerprints of what the first of these instances shows, while each acts at random."""
        self.resets += len(indices)
        draws = {index: np.random.default_rng([seed, place]) for place, index in enumerate(indices)}
        with _global_generators_kept():
            _seed_global_generators(global_seed)
            seeds = {index: seed + place for place, index in enumerate(indices)}
            running = dict(zip(indices, self._instances.each(started, seeds), strict=True))
            shown = [fingerprint(running[indices[0]][0])]
            for step in range(min(steps, self._spec.horizon)):
                actions = {i: self._random_action(running[i], draws[i], step) for i in running}
                _seed_global_generators(global_seed + step + 1)
                outcomes = self._instances.each(stepped, actions)
                shown.append(fingerprint(outcomes[0][:4]))
                going = zip(actions, outcomes, strict=True)
                running = {index: outcome for index, outcome in going if not any(outcome[2:4])}
                if indices[0] not in running:
                    break
        return shown

    def _random_action(
        self, outcome: tuple[Any, ...], draws: np.random.Generator, step: int
    ) -> Any:
        scores = torch.from_numpy(draws.random((1, self._spec.num_actions)))
        if (mask := self._mask_of(outcome[0], outcome[-1])) is not None:
            scores += legal_actions([mask], [False], self._spec.num_actions, step)
        return self._spec.listed_actions(self._spec.best_actions(scores))[0]


def first_reset(env: gymnasium.Env, _: None) -> tuple[dict[str, int], Mapping[str, Any]]:
    """The same reset for every instance → its attributes afterwards, and the info."""
    with _global_generators_kept():
        _, info = started_with_global_seed(env, 0)
    return attribute_fingerprints(env), info


def _wrapped_start(wrapper: Any) -> tuple[int, int, int]:
    """Fingerprints of a seeded start, of what `wrapper` makes of it, and of its data afterwards."""
    start, _ = started_with_global_seed(wrapper.env, 0)
    given, shown = fingerprint(start), fingerprint(wrapper.observation(start))
    return given, shown, fingerprint(wrapper, {id(wrapper.env)})


def started_with_global_seed(env: gymnasium.Env, seed: int) -> tuple[Any, Mapping[str, Any]]:
    """A reset after which an environment that draws from global generators is repeatable too."""
    _seed_global_generators(seed)
    return started(env, seed)


def _seed_global_generators(seed: int) -> None:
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
