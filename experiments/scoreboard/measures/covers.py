"""Exploring a maze with no reward, and then planning a way to each of its cells."""

import torch

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures import timed
from experiments.scoreboard.peers import bonus_dqn
from experiments.tasks.mazes import carved
from torchlmdp.algorithms import DiscountedPOEM
from torchlmdp.envs import GymEnvironment
from torchlmdp.features import CNN, Crossed, Identity
from torchlmdp.heads import CoverHead
from torchlmdp.policies.planned import PlannedPolicy, listed_moves

NEAR = 0.45  # The distance from a cell's centre at which PointMaze counts a goal as reached.
HOLD = 8  # What `DiscountedPOEM` takes in these mazes.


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


def by_poem(env, seed, steps, way):
    """By Greedy Cover, by `random` held actions, or by heading for the `least_visited` anchor.

    Returns what was seen, and a planner for a reward of the observations.
    """
    encoder = CNN if len(env.spec.observation.shape) > 1 else Identity
    poem = DiscountedPOEM(env, encoder(env.spec.observation), None, seed, steps=steps)
    explorer = poem.explorer
    for _ in poem.run():
        if way == "random":
            explorer.members = []
        elif way == "least_visited" and explorer.head:
            explorer.members = explorer.policies(explorer.head.cover(1, share=0).policies)
    seen = (chunk.next_observations for chunk in poem.dataset.chunks)
    return seen, lambda reward: poem.plan(lambda observations, actions, step: reward(observations))


def by_dqn(env, seed, steps, way):
    """The same, from a DQN that holds its actions as long, and earns nothing but the bonus."""
    spec, moves = env.spec, listed_moves(env.spec)
    before, actions, after, starts = bonus_dqn.explore(env, moves, HOLD, steps, seed)
    head = CoverHead(before.shape[1], len(moves), 1 - HOLD / spec.horizon, seed=seed)
    head.fit(before, actions, after, 0 * actions, starts, updates=steps // 20)
    features = Crossed(Identity(spec.observation), spec.num_actions)
    return [after], lambda reward: PlannedPolicy.of(spec, features, head.plan(reward), HOLD)


def reached(env, policy, place, centre, generator):
    observations, state = env.reset(1, generator), policy.start(1, generator)
    for step in range(env.spec.horizon):
        observations = env.step(policy(observations, step, generator, state)).observations
        if (place(observations) - centre).norm() < NEAR:
            return True
    return False


def maze(seed, task, steps, way="cover", goals=None):
    env = GymEnvironment(f"experiments.tasks:{task}-v0", {"layout": seed}, copies=1)
    (seen, plan), seconds = timed(by_dqn if way == "dqn" else by_poem, env, seed, steps, way)
    centres = torch.tensor(env.instance(0).get_wrapper_attr("centres")).float()
    centres = centres[torch.linspace(0, len(centres) - 1, goals or len(centres)).round().long()]
    place, generator = place_reader(env), torch.Generator().manual_seed(EVALUATION_SEED + seed)
    visited = (torch.cdist(torch.cat([*map(place, seen)]), centres) < NEAR).any(0)
    count = planning = 0
    for centre in centres:
        policy, spent = timed(plan, lambda x, c=centre: (place(x) - c).norm(dim=1) < NEAR)
        count += policy.in_reach and reached(env, policy, place, centre, generator)
        planning += spent / len(centres)
    return {
        "cells_reached": count,
        "cells_visited": int(visited.sum()),
        "cells": len(centres),
        "plan_seconds": planning,
        "seconds": seconds,
    }


def buffer(seed, steps, updates=1000, goals=10):
    """Greedy play of the plans of a bare `CoverHead`, with no held or random move to help it."""
    walls, generator = torch.tensor(carved(7, seed)).bool(), torch.Generator().manual_seed(seed)
    centres = (~walls).nonzero() + 0.5

    def moved(places, actions):
        noise = 0.02 * torch.randn(places.shape, generator=generator)
        ahead = places + 0.25 * torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])[actions] + noise
        return torch.where(walls[(*ahead.long().T,)][:, None], places, ahead)

    places = centres[torch.randint(len(centres), (steps,), generator=generator)]
    places += 0.999 * (torch.rand(steps, 2, generator=generator) - 0.5)
    actions = torch.randint(4, (steps,), generator=generator)
    aims = centres[1:][torch.randperm(len(centres) - 1, generator=generator)[:goals]]

    def planned():
        head = CoverHead(2, 4, seed=seed)
        head.fit(places, actions, moved(places, actions), 0 * actions, centres[:1], updates=updates)
        return [head.plan(lambda x, c=centre: (x - c).norm(dim=1) < NEAR) for centre in aims]

    plans, seconds = timed(planned)
    count = 0
    for plan, centre in zip(plans, aims, strict=True):
        place = centres[:1]
        for _ in range(200):
            place = moved(place, plan(place).argmax(1))
            if (place - centre).norm() < NEAR:
                count += 1
                break
    return {"cells_reached": count, "cells": goals, "seconds": seconds}
