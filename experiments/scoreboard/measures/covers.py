"""Exploring a maze with no reward, and then planning a way to each of its cells."""

import torch

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures import timed
from torchlmdp.algorithms import DiscountedPOEM
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import MLP, Identity

NEAR = 0.45  # The distance from a cell's centre at which PointMaze counts a goal as reached.


def place_reader(env):
    """A function from observations to where the ball is, which is all that a goal reads."""
    maze = env.instance(0)
    if len(env.spec.observation.shape) > 1:
        axis = torch.linspace(-6, 6, 16)

        def centroid(images):
            bright = (images[:, 0] - 0.1).clamp(min=0)
            totals = torch.stack([bright.sum(2) @ axis, bright.sum(1) @ axis], 1)
            return totals / bright.sum((1, 2))[:, None]

        return centroid
    columns = maze.get_wrapper_attr("task_inputs")[:2] if env.spec.observation.size > 4 else [0, 1]
    return lambda observations: observations[:, columns]


def explored(env, seed, steps, way):
    """By Greedy Cover, by `random` held actions, or by heading for the `least_visited` anchor."""
    pixels = len(env.spec.observation.shape) > 1
    poem = DiscountedPOEM(
        env, (MLP if pixels else Identity)(env.spec.observation), None, seed, steps=steps
    )
    explorer = poem.explorer
    for _ in poem.run():
        if way == "random":
            explorer.members = []
        elif way == "least_visited" and explorer.head:
            explorer.members = explorer.policies(explorer.head.cover(1, share=0).policies)
    return poem


def reached(env, policy, place, centre, generator):
    observations = env.reset(1, generator)
    for step in range(env.spec.horizon):
        observations = env.step(policy(observations, step, generator, None)).observations
        if (place(observations) - centre).norm() < NEAR:
            return True
    return False


def maze(seed, task, steps, way="cover", goals=None):
    env = GymEnvironment(f"experiments.tasks:{task}-v0", {"layout": seed}, copies=1)
    poem, seconds = timed(explored, env, seed, steps, way)
    centres = torch.tensor(env.instance(0).get_wrapper_attr("centres")).float()
    centres = centres[torch.linspace(0, len(centres) - 1, goals or len(centres)).round().long()]
    place, generator = place_reader(env), torch.Generator().manual_seed(EVALUATION_SEED + seed)
    count = planning = 0
    for centre in centres:
        policy, spent = timed(
            poem.plan, lambda x, a, step, c=centre: (place(x) - c).norm(dim=1) < NEAR
        )
        count += policy.in_reach and reached(env, policy, place, centre, generator)
        planning += spent / len(centres)
    return {
        "cells_reached": count,
        "cells": len(centres),
        "plan_seconds": planning,
        "seconds": seconds,
    }
