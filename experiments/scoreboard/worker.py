"""One run in a process of its own: python -m experiments.scoreboard.worker REQUEST RESULT_FILE."""

import importlib
import json
import math
import sys
from pathlib import Path


def measure(function, seed, arguments):
    """The figures of one call, as plain floats. Those that are NaN are left out."""
    module, name = function.split(":")
    call = getattr(importlib.import_module(f"experiments.scoreboard.{module}"), name)
    figures = call(seed, **arguments)
    return {key: float(f"{value:.6g}") for key, value in figures.items() if not math.isnan(value)}


def import_package_from(checkout):
    """Only `torchlmdp` comes from there, so that both checkouts get the same tasks."""
    sys.path.insert(0, checkout)
    importlib.import_module("torchlmdp")
    sys.path.remove(checkout)


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    if checkout := request.pop("checkout"):
        import_package_from(checkout)
    Path(sys.argv[2]).write_text(json.dumps(measure(**request)))
