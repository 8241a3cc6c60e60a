import gymnasium
import numpy as np
import psutil
import pytest

from torchlmdp import InputError, memory
from torchlmdp.algorithms import DiscountedLSVI
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import Encoder


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs limits on a process")
def test_a_limit_on_the_process_counts(monkeypatch):
    most = psutil.Process().memory_info().vms + 10**9
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (most, most))
    memory.require_memory(5e8, "It", "")
    with pytest.raises(InputError, match=r"about 2\.0 GB.*ulimit -v\) leaves 1\.0 GB"):
        memory.require_memory(2e9, "It", "")


@pytest.mark.parametrize(
    ("member", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/jobs/7", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_parent_control_group_counts(member, file, tmp_path, monkeypatch):
    (tmp_path / "jobs/7").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    for name, text in {"own": member, "jobs/7/memory.max": "max", file: "500000000"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_group_limit", memory._group_limit.__wrapped__)
    with pytest.raises(InputError, match=r"control group allows 0\.5 GB"):
        memory.require_memory(6e8, "It", "")


def test_stored_observations_count_once_an_episode_has_shown_their_number():
    class First(Encoder):
        def forward(self, observations, step=0):
            return observations[..., :2]

    def wide():
        space = gymnasium.spaces.Box(-9, 9, (20_000,))
        car = gymnasium.make("MountainCar-v0")
        return gymnasium.wrappers.TransformObservation(car, lambda x: np.tile(x, 10_000), space)

    learner = DiscountedLSVI(GymEnvironment(wide), First(2), 1_000_000)
    with pytest.raises(InputError, match=r"episodes=1000000 needs about 16,08\d\.\d GB"):
        learner.learn()
    assert learner.sampler.episodes == 1
