"""Worker processes change where the instances step, and nothing else."""

import os
from contextlib import closing

import gymnasium
import psutil
import pytest
import torch

from torchlmdp import InputError
from torchlmdp.algorithms import collect
from torchlmdp.envs import GymEnvironment
from torchlmdp.policies import UniformPolicy

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|ERROR)")


def log(task, **options):
    with closing(GymEnvironment(task, horizon=12, copies=5, **options)) as env:
        return collect(env, UniformPolicy(env.spec), 12)


@pytest.mark.parametrize("task", ["CartPole-v1", "Taxi-v4"])
def test_a_seed_gives_the_same_episodes(task):
    here, there = (log(task, workers=count) for count in (1, 3))
    for name in "observations", "actions", "rewards", "terminated", "truncated":
        assert torch.equal(getattr(here, name), getattr(there, name))


def test_the_steps_run_in_so_many_other_processes_which_then_end():
    def make():
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1"), lambda _: os.getpid()
        )

    ids = {int(each) for each in log(make, workers=2).rewards}
    assert len(ids - {os.getpid()}) == 2 and not any(map(psutil.pid_exists, ids))


def faulty_in_workers(fault):
    main = os.getpid()
    return lambda: gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1"), lambda paid: paid if os.getpid() == main else fault(paid)
    )


def test_a_fault_in_a_worker_keeps_its_message():
    make = faulty_in_workers(lambda _: "much")
    with pytest.raises(InputError, match="the reward 'much'"):
        log(make, workers=2)


class LicenceError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")


def lose_licence(_):
    raise LicenceError(7, "licence lost")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lose_licence, "LicenceError: 7: licence lost"), (lambda _: os._exit(3), "process died")],
)
def test_an_error_that_does_not_pickle_and_a_dead_worker_are_named(fault, message):
    make = faulty_in_workers(fault)
    with pytest.raises(RuntimeError, match=message):
        log(make, workers=2)
