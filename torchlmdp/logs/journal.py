"""An undo log, with which a call takes effect whole or not at all."""

import threading
from collections.abc import Callable
from typing import Any


class Journal:
    """The steps that undo the call which is `running` under `lock`.

    Each is noted before the change that it undoes, and may be taken twice. So Ctrl-C can land
    anywhere, even in `undo`. A deep copy of a journal undoes the copies of its objects.
    """

    def __init__(self) -> None:
        self.lock, self.running = threading.RLock(), False
        self._steps: list[tuple[Any, ...]] = []

    def note(self, step: Callable[..., object], *arguments: Any) -> None:
        self._steps.append((step, *arguments))

    def keep_attributes(self, *owners: object) -> None:
        for owner in owners:
            self._steps.append((_set_attributes, owner, owner.__dict__.copy()))

    def keep_lengths(self, *containers: list[Any] | dict[Any, Any]) -> None:
        """For lists and dicts that only grow."""
        for each in containers:
            self._steps.append((_shorten, each, len(each)))

    def commit(self) -> None:
        self._steps = []

    def undo(self) -> None:
        for step, *arguments in reversed(self._steps):
            step(*arguments)
        self.commit()


def _set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    object.__setattr__(owner, "__dict__", attributes.copy())


def _shorten(container: list[Any] | dict[Any, Any], length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()
