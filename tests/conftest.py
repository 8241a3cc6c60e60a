import gc
import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch

# The tests run in parallel workers, whose threads would only get in each other's way.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def forked_workers():
    """Importing TorchRL switches to spawned workers, which each take seconds to import torch.

    A test of the command line covers those.
    """
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)


@pytest.fixture
def undrawn_figures(monkeypatch):
    """A blank image for each of a run's figures, whose drawing takes most of a small run's time."""
    blank = np.zeros((1, 1, 3), np.uint8)
    for name in "summary_figure", "gates_figure", "codes_figure", "episode_figure":
        monkeypatch.setattr(f"torchlmdp.runs.figures.{name}", lambda *_: blank)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that the test modules have imported.
