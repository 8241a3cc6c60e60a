"""A run's checkpoint: one file of state, and append-only files of experience."""

from pathlib import Path
from typing import Any

from torchlmdp import files
from torchlmdp.errors import require
from torchlmdp.migrations import EXPERIENCE_KEY
from torchlmdp.runs import storage


class Checkpoint:
    """The state file is replaced last, so it only ever names experience that is on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / storage.CHECKPOINT
        self._state = self._folder / storage.STATE
        self._files = self._chunks = 0

    def exists(self) -> bool:
        return self._state.exists()

    def config(self) -> dict[str, Any]:
        run = self._folder.parent
        if (run / storage.RESULT).exists() and not self.exists():  # Users may delete it by then.
            return storage.read_config(run)
        require(
            self.exists() or not run.is_dir(),
            f"{run} holds no checkpoint. Give the folder of a run or a sweep. A run that was "
            "stopped before its first checkpoint had learned nothing, so start it again.",
        )
        return storage.current_config(files.load(self._state, "config")["config"])

    def save(self, config: dict[str, Any], run: dict[str, Any], algorithm: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        algorithm = dict(algorithm)
        chunks = algorithm.pop("experience")
        if len(chunks) > self._chunks:
            files.save(self._experience(self._files), {EXPERIENCE_KEY: chunks[self._chunks :]})
            self._files, self._chunks = self._files + 1, len(chunks)
        content = {"config": config, "run": run, "algorithm": algorithm, "files": self._files}
        files.save(self._state, content)

    def load(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `run` and `algorithm` that were last saved."""
        content = files.load(self._state, "algorithm")
        stored = [files.load(self._experience(i), EXPERIENCE_KEY) for i in range(content["files"])]
        chunks = [chunk for file in stored for chunk in file[EXPERIENCE_KEY]]
        self._files, self._chunks = len(stored), len(chunks)
        return content["run"], content["algorithm"] | {"experience": chunks}

    def _experience(self, index: int) -> Path:
        return self._folder / f"experience-{index:05d}.pt"
