"""Runs of the command line. This file imports little, so that it adds nothing to their cost."""

import json
import re
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gymnasium
import numpy as np

from torchlmdp import load_policy


@contextmanager
def _run_folder(settings):
    """The folder that `python -m torchlmdp.train` leaves. It runs inside this process."""
    with tempfile.TemporaryDirectory() as folder:
        words = [f"{key}={value}" for key, value in settings.items()]
        with patch.object(sys, "argv", ["train", *words, f"hydra.run.dir={folder}"]):
            runpy.run_module("torchlmdp.train", run_name="__main__")
        yield Path(folder)


def train(seed, words, more="", **budget):
    """A command line. A key in `more` replaces the same key in `words`."""
    settings = dict(word.split("=", 1) for word in f"{words} {more}".format(seed=seed).split())
    settings |= {unit: amount for unit, amount in budget.items() if amount}
    with _run_folder(settings | {"seed": seed, "threads": 1}) as folder:
        result, policy = json.loads((folder / "result.json").read_text()), load_policy(folder)
    figures = {key: result[key] for key in ("return", "steps") if key in result}
    if result["optimal_return"]:
        figures["share"] = result["return"] / result["optimal_return"]
    if "+env.kwargs.layout" in settings:
        env = gymnasium.make(settings["env.id"], layout=seed)
        if env.has_wrapper_attr("task_inputs"):
            kept = {int(name[1:]) for name in result["kept_inputs"] if re.fullmatch(r"x\d+", name)}
            figures["clutter_kept"] = len(kept - set(env.get_wrapper_attr("task_inputs")))
        if env.has_wrapper_attr("held_out_rows"):
            from experiments.tasks.bandits import held_out_rounds

            inputs, labels = held_out_rounds(env, seed)
            figures["held_out"] = np.mean(policy.act(inputs, 0) == labels)
    return figures
