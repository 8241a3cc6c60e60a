"""Instances of a Gymnasium environment that step together, in this process or in several."""

import signal
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv

from torchlmdp.envs.outcomes import MASK
from torchlmdp.errors import InputError

# `outcomes.started` or `outcomes.stepped`. The last item that it returns is the info.
Move = Callable[[gymnasium.Env, Any], tuple[Any, ...]]


class Instances:
    """Numbered instances, each made when it is first needed."""

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self._make = make
        self.made: dict[int, gymnasium.Env] = {}

    def __getitem__(self, index: int) -> gymnasium.Env:
        try:
            if index not in self.made:
                self.made[index] = self._make()
        except Exception as error:
            raise InputError(
                f"Instance {index + 1} of the environment cannot be made "
                f"({type(error).__name__}: {error}). Set env.copies={max(index, 1)}."
            ) from error
        return self.made[index]

    def each(self, move: Move, arguments: Mapping[int, Any]) -> list[tuple[Any, ...]]:
        """`move` on the instances whose numbers are the keys of `arguments`, in that order."""
        return [move(self[index], argument) for index, argument in arguments.items()]

    def close(self) -> None:
        for env in self.made.values():
            env.close()


class Workers:
    """`Instances` that are dealt out in turn to `count` of Gymnasium's worker processes."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        hosts = [partial(_Host, make, number, count) for number in range(count)]
        self._processes = AsyncVectorEnv(hosts, shared_memory=False)
        self._processes.call("ignore_interrupts")

    def each(self, move: Move, arguments: Mapping[int, Any]) -> list[tuple[Any, ...]]:
        try:
            answers = self._processes.call("each", move, arguments)
        except (EOFError, ConnectionError):
            self._abandon()
            raise RuntimeError("A worker process died. To see why, set env.workers=1.") from None
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        shares = list(map(iter, answers))
        return [next(shares[index % len(shares)]) for index in arguments]

    def close(self) -> None:
        self._processes.close(terminate=False)

    def _abandon(self) -> None:
        """Gymnasium's own `close` would wait for the dead worker's answer."""
        for process in self._processes.processes:
            process.kill()
            process.join()
        self._processes.closed = True


class _Host(gymnasium.Env):
    """What one worker holds. It is an environment only so that Gymnasium will run it."""

    observation_space = action_space = Discrete(1)

    def __init__(self, make: Callable[[], gymnasium.Env], number: int, count: int) -> None:
        self._instances, self._number, self._count = Instances(make), number, count

    def ignore_interrupts(self) -> None:
        """Ctrl-C reaches the workers too, and the run needs them to finish its fit."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def each(self, move: Move, arguments: Mapping[int, Any]) -> Any:
        """Only each info's mask and an error's text go back, as the rest may not pickle."""
        own = {index: x for index, x in arguments.items() if index % self._count == self._number}
        try:
            outcomes = self._instances.each(move, own)
        except InputError as error:
            return error
        except Exception as error:
            fault = RuntimeError(f"A worker's environment raised {type(error).__name__}: {error}")
            fault.add_note(traceback.format_exc())
            return fault
        return [(*rest, {MASK: info[MASK]} if MASK in info else {}) for *rest, info in outcomes]

    def close(self) -> None:
        self._instances.close()
