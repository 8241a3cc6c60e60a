"""TensorBoard's event files, written so that a resumed run repeats no point."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from torchlmdp.files import naming
from torchlmdp.runs.storage import EVENTS


class EventLog:
    """Starts a new event file, after cutting the earlier ones back to what `state` knew.

    `SummaryWriter` writes from a thread, so a checkpoint could not tell how far it had got, and a
    full disk would surface late. Its `purge_step` assumes one axis, and a run has three.

    `settings` get a file that no `state` knows, so each start replaces them. They could not be
    appended, since TensorBoard keeps the first hparams that it reads.
    """

    def __init__(self, folder: Path, state: dict[str, Any], settings: Iterable[Summary]) -> None:
        self._sizes: dict[str, int] = dict(state.get("sizes", {}))
        self._positions: dict[str, int] = dict(state.get("positions", {}))
        earlier = list(folder.glob(EVENTS.format("*")))
        for file in earlier:
            if file.name not in self._sizes:
                file.unlink()
            elif file.stat().st_size > self._sizes[file.name]:
                os.truncate(file, self._sizes[file.name])
        # Readers order the files by name, and the clocks of a cluster's nodes may disagree.
        stamp = max([int(time.time()), *(int(file.name.split(".")[3]) + 1 for file in earlier)])
        self._open(folder / EVENTS.format(stamp))
        for summary in settings:
            if summary.value[0].tag not in self._positions:  # Format 1 kept them in the log.
                self._write(Event(summary=summary))
        self.close()
        self._open(folder / EVENTS.format(stamp + 1))

    def _open(self, path: Path) -> None:
        self._path = path
        self._file = self._path.open("xb")
        self._records = RecordWriter(self._file)
        self._write(Event(file_version="brain.Event:2"))

    def add(self, summary: Summary, position: int = 0) -> None:
        """Log a summary of one tag. A position that is taken moves to the next free one."""
        tag = summary.value[0].tag
        self._positions[tag] = max(position, self._positions.get(tag, -1) + 1)
        self._write(Event(summary=summary, step=self._positions[tag]))

    def has(self, tag: str) -> bool:
        return tag in self._positions

    def flush(self) -> None:
        with naming(self._path):
            self._file.flush()

    def state(self) -> dict[str, Any]:
        self.flush()
        sizes = self._sizes | {self._path.name: self._file.tell()}
        return {"sizes": sizes, "positions": dict(self._positions)}

    def close(self) -> None:
        with naming(self._path):
            self._file.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with naming(self._path):
            self._records.write(event.SerializeToString())
