"""Instances of a Gymnasium environment that step together, in this process or in several."""

import signal
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import gymnasium
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv

from torchlmdp.envs.observations import MASK
from torchlmdp.errors import InputError

# A reset or a step, such as `outcomes.stepped`. The last item that it returns is the info.
Move = Callable[[gymnasium.Env, Any], tuple[Any, ...]]


class Instances:
    """Numbered instances, each made when it is first needed."""

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self._make = make
        self.made: dict[int, gymnasium.Env] = {}

    def __getitem__(self, index: int) -> gymnasium.Env:
        if index not in self.made:
            try:
                self.made[index] = self._make()
            except Exception as error:
                raise InputError(
                    f"Instance {index + 1} of the environment cannot be made "
                    f"({type(error).__name__}: {error})."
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
        # Workers ignore SIGTERM, with which multiprocessing would end them at exit.
        self._kill = Finalize(self, _kill, [self._processes], exitpriority=0)
        self._processes.call("ignore_stop_signals")

    def each(self, move: Move, arguments: Mapping[int, Any]) -> list[tuple[Any, ...]]:
        try:
            answers = self._processes.call("each", move, arguments)
        except (EOFError, ConnectionError):
            self._kill()
            raise RuntimeError("A worker process died. To see why, set env.workers=1.") from None
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        shares = list(map(iter, answers))
        return [next(shares[index % len(shares)]) for index in arguments]

    def close(self) -> None:
        self._processes.close(terminate=False)


def _kill(workers: AsyncVectorEnv) -> None:
    """Gymnasium's own `close` would wait for a dead worker's answer."""
    for process in workers.processes:
        process.kill()
        process.join()
    workers.closed = True


class _Host(gymnasium.Env):
    """What one worker holds. It is an environment only so that Gymnasium will run it."""

    observation_space = action_space = Discrete(1)

    def __init__(self, make: Callable[[], gymnasium.Env], number: int, count: int) -> None:
        self._instances, self._number, self._count = Instances(make), number, count

    def ignore_stop_signals(self) -> None:
        """Ctrl-C and a group's SIGTERM reach the workers too, and the run needs them to save."""
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)

    def each(self, move: Move, arguments: Mapping[int, Any]) -> Any:
        """Only each info's mask and an error's text go back, as the rest may not pickle."""
        share = {i: x for i, x in arguments.items() if i % self._count == self._number}
        try:
            outcomes = self._instances.each(move, share)
        except InputError as error:
            return error
        except Exception as error:
            fault = RuntimeError(f"A worker's environment raised {type(error).__name__}: {error}")
            fault.add_note(traceback.format_exc())
            return fault
        return [(*rest, {MASK: info[MASK]} if MASK in info else {}) for *rest, info in outcomes]

    def close(self) -> None:
        self._instances.close()
