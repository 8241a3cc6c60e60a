"""Learners of real-valued actions, beside an optimum that is known."""

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures import timed
from experiments.tasks.regulator import HORIZON, Regulator
from torchlmdp import algorithms
from torchlmdp.envs import GymEnvironment


def regulator(seed, steps, episodes=100):
    """`auto` and the Riccati solution meet the same starts and the same noise."""
    env, task = GymEnvironment(Regulator, {"layout": seed}, HORIZON), Regulator(seed)
    policy, seconds = timed(algorithms.auto(env, seed=seed, steps=steps).learn)
    seeds = range(EVALUATION_SEED, EVALUATION_SEED + episodes)
    cost = task.mean_cost(lambda seen: policy.act(seen[None], 0)[0], seeds)
    least = task.mean_cost(task.riccati_action, seeds)
    return {"cost_over_riccati": cost / least, "return": -cost, "seconds": seconds}
