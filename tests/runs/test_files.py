import os
import random

import pytest
import torch

from torchlmdp import InputError, files


def test_a_changed_byte_is_never_read_as_other_data(tmp_path):
    path, weights = tmp_path / "file.pt", torch.arange(200.0)
    files.save(path, {"weights": weights})
    whole, refused = path.read_bytes(), 0
    for place in random.Random(0).sample(range(len(whole)), 400):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert files.load(path, "weights")["weights"].equal(weights)
        except InputError:
            refused += 1
    assert refused > 150


def test_loading_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "policy": {"spec": Trap()}}, tmp_path / "file.pt")
    with pytest.raises(InputError, match="not a torchlmdp file"):
        files.load(tmp_path / "file.pt", "policy")
    assert not (tmp_path / "ran").exists()
