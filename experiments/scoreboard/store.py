"""The measured figures, one line for each seed, with the commit and the machine."""

import hashlib
import json
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from experiments.common import ROOT

FIGURES = Path(__file__).with_name("figures.jsonl")
OURS = "torchlmdp"


def check_of(peer):
    """The subject under which a peer's check is stored."""
    return f"{peer.name}, checked"


def code_version():
    """Changes with the package's code or its configs."""
    files = sorted([*ROOT.glob("torchlmdp/**/*.py"), *ROOT.glob("conf/**/*.yaml")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def provenance():
    """The commit, and the processor with its number of cores."""
    words = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(words, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    details = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", details.read_text()) if details.exists() else []
    processor = names[0] if names else platform.processor()
    return {"commit": commit, "machine": f"{processor}, {os.cpu_count()} cores"}


def _signature(job):
    described = json.dumps([job.function, job.arguments], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:8]


class Store:
    def __init__(self, path=FIGURES):
        self.path = path

    def _read(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def records(self, row, subject, job):
        """The seeds that were measured with the job as it is now defined. They share a version."""
        wanted = row.name, subject, _signature(job)
        return [
            each for each in self._read() if (each["row"], each["subject"], each["job"]) == wanted
        ]

    def has(self, run):
        records = self.records(run.row, run.subject, run.job)
        return any((each["seed"], each["version"]) == (run.seed, run.version) for each in records)

    def add(self, run, figures, origin):
        """Replaces the same seed, and every seed of another version or definition of the job."""
        new = {"row": run.row.name, "subject": run.subject, "seed": run.seed, "figures": figures}
        new |= {"job": _signature(run.job), "version": run.version, **origin}

        def replaced(old):
            same = {
                key: old[key] == new[key] for key in ("row", "subject", "seed", "job", "version")
            }
            outdated = not (same["job"] and same["version"])
            return same["row"] and same["subject"] and (same["seed"] or outdated)

        with FileLock(Path(tempfile.gettempdir(), "torchlmdp-scoreboard.lock")):
            records = [old for old in self._read() if not replaced(old)] + [new]
            records.sort(key=lambda each: (each["row"], each["subject"], each["seed"]))
            draft = self.path.with_suffix(".tmp")
            draft.write_text("".join(f"{json.dumps(each)}\n" for each in records))
            draft.replace(self.path)
