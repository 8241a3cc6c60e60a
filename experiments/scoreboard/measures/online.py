"""Learners that are called from Python."""

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures import timed
from experiments.tasks.linear import HORIZON, LinearTask
from torchlmdp import algorithms
from torchlmdp.envs import DeepSea, GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Identity, OneHot, PerAction


def deep_sea(seed, size):
    """The episodes until under 90% of all so far have left the path, which is bsuite's rule."""
    env = DeepSea(size, seed)
    learner = algorithms.LSVIUCB(env, OneHot(env.spec.observation), 10_000, seed)
    for _ in learner.run():
        if env.bad_episodes() < 0.9 * learner.sampler.episodes:
            break
    return {"episodes_to_solve": learner.sampler.episodes}


def replanning(seed, episodes, dim):
    """LSVI-UCB, planning again after every episode."""
    env = GymEnvironment(LinearTask, {"dim": dim, "seed": seed}, HORIZON)
    learner = algorithms.LSVIUCB(env, PerAction(env.spec.observation), episodes, seed, growth=0)
    policy, seconds = timed(learner.learn)
    return {"share": LinearTask(dim, seed).share_of_optimum(policy.act), "seconds": seconds}


def many_actions(seed, actions, steps):
    env = GymEnvironment("experiments.tasks:DriftingTarget-v0", {"actions": actions})
    learner = algorithms.SparseDiscountedLSVI(
        env, Identity(env.spec.observation), seed=seed, steps=steps
    )
    policy, seconds = timed(learner.learn)
    return {"return": mean_return(env, policy, 100, EVALUATION_SEED + seed), "seconds": seconds}
