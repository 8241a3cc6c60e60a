import multiprocessing
import os
import sys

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
