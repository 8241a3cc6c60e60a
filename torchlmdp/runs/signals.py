"""Ctrl-C and SIGTERM, held back until the algorithm's state is whole."""

import signal
import sys
import threading
from typing import Any, Self

from torchlmdp.errors import InputError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignals:
    """While `deferring`, a first signal waits in `pending` for `act`. Any other acts at once.

    Acting prints `message` and exits, unless the process had a handler of its own, as a sweep or
    submitit has. Then that one decides.
    """

    def __init__(self, message: str) -> None:
        self.deferring = True
        self.pending: int | None = None
        self._message = message
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {each: signal.signal(each, self._receive) for each in STOP_SIGNALS}
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # A signal to the whole group also ends a simulator's processes, which is no failure.
        if isinstance(error, Exception) and not isinstance(error, InputError):
            self.act()

    def act(self) -> None:
        number, self.pending = self.pending, None
        if number is None:
            return
        handler = self._previous[number]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
        else:
            print(f"\n{self._message}", file=sys.stderr)
            raise SystemExit(128 + number)

    def _receive(self, number: int, _frame: object) -> None:
        at_once = self.pending is not None or not self.deferring
        self.pending = number
        if at_once:
            self.act()
