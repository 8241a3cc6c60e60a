"""POEM's steps share a table when they are alike, and only then."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary

from torchlmdp.algorithms import POEM, collect
from torchlmdp.envs import GymEnvironment, TreeLock
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Identity, Polynomial

CELLS, HORIZON = 8, 10


class Corridor(gymnasium.Env):
    """Go left, stay or go right, among 60 noise bits. Each step in the last cell pays 1."""

    observation_space, action_space = MultiBinary(CELLS + 60), Discrete(3)

    def __init__(self, swapped=(), paid=range(HORIZON)):
        self.swapped, self.paid = swapped, paid

    def seen(self):
        return np.int8([*np.eye(CELLS)[self.cell], *self.np_random.integers(2, size=60)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.time = 0
        return self.seen(), {}

    def step(self, action):
        reward = float(self.cell == CELLS - 1 and self.time in self.paid)
        move = (action - 1) * (-1 if self.time in self.swapped else 1)
        self.cell, self.time = int(np.clip(self.cell + move, 0, CELLS - 1)), self.time + 1
        return self.seen(), reward, False, False, {}


def explored(episodes=600, **options):
    env = GymEnvironment(Corridor, options, HORIZON)
    poem = POEM(env, Identity(env.spec.observation), episodes)
    poem.explore()
    return env, poem


def test_one_exploration_serves_every_goal_at_any_step_or_at_one():
    env, poem = explored()
    assert "share a table" in poem.choices()[0] and not poem.warnings()
    assert poem.selected()[0] == [f"x{cell}" for cell in range(CELLS)]
    assert mean_return(env, poem.policy, 5) == HORIZON - (CELLS - 1)
    for goal in 2, 5:
        soonest = poem.plan(lambda x, a, step, goal=goal: x[:, goal])
        last = poem.plan(
            lambda x, a, step, goal=goal: x[:, goal] * (step == 9) - x[:, 1] * (step < 5)
        )
        assert collect(env, soonest, 1).observations[goal:, goal].all()
        cells = collect(env, last, 1).observations[:, :CELLS].long().argmax(1)
        assert cells[9] == goal and (cells[:5] == 0).all()


@pytest.mark.parametrize("options", [{"swapped": [1, 2]}, {"swapped": [6]}, {"paid": [8]}])
def test_steps_that_differ_are_told_apart(options):
    env, poem = explored(3000, **options)
    assert mean_return(env, poem.policy, 20) == (1 if "paid" in options else 3)


def test_a_cover_reaches_every_cell_that_its_step_can():
    env, poem = explored()
    log = collect(env, poem.cover(8), 400)
    assert log.observations[log.steps == 8, :CELLS].sum(0).min() >= 4


@pytest.mark.parametrize("bits", [4, 6])
def test_noisy_observations_that_recur_at_unlike_steps_are_not_pooled(bits):
    env = TreeLock(bits, depth=2, horizon=5, seed=bits)
    poem = POEM(env, Polynomial(env.spec.observation, 2), 2500)
    assert mean_return(env, poem.learn()) > 0.95 * env.optimal_return()
    assert not poem.choices()


def test_a_view_whose_codes_do_not_fill_their_space_is_pooled():
    env = GymEnvironment("minigrid:MiniGrid-DoorKey-5x5-v0", horizon=4)
    poem = POEM(env, Identity(env.spec.observation), 400)
    poem.explore()
    assert "share a table" in poem.choices()[0]


def test_pooled_steps_report_their_emulator():
    env = GymEnvironment(Corridor, horizon=6)
    poem = POEM(env, Identity(env.spec.observation), 400)
    figures = [progress.by_step for progress in poem.run()][3]
    assert poem.choices() and figures["emulator/anchors"] == 6  # The cells within five moves.
    assert figures["emulator/worst_negative"] == figures["cover/uncovered_anchors"] == 0
