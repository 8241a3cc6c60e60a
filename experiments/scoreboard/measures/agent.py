"""`Agent`, in a loop that its user owns."""

import time

import gymnasium
import numpy as np

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures.intervals import coverage
from experiments.tasks.bandits import held_out_rounds, training_rounds
from experiments.tasks.synthetic import Offers
from torchlmdp import algorithms
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import estimate_value, mean_return
from torchlmdp.features import Identity


def _play(env, seed, steps, horizon):
    """An agent that has played `steps` steps, one at a time."""
    agent = algorithms.Agent(env.observation_space, env.action_space, horizon=horizon, seed=seed)
    episode, (observation, _) = 0, env.reset(seed=seed)
    for _ in range(steps):
        action = agent.act(observation[None], episodes=[episode])[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        agent.observe([reward], observation[None], [terminated], [truncated], episodes=[episode])
        if terminated or truncated:
            episode, (observation, _) = episode + 1, env.reset()
    return agent


def control(seed, task, steps, evaluations=100):
    env = gymnasium.make(task)
    policy = _play(env, seed, steps, env.spec.max_episode_steps).policy
    value = mean_return(GymEnvironment(task), policy, evaluations, EVALUATION_SEED + seed)
    return {"return": value}


def bandit(seed, task, rounds):
    """One `act` and one `observe` a round. Their time includes the learning."""
    env = gymnasium.make(task, layout=seed)
    inputs, labels = training_rounds(env, rounds, seed)
    agent = algorithms.Agent(env.observation_space, env.action_space, horizon=1, seed=seed)
    earned, started = 0, time.process_time()
    for index, label in enumerate(labels):
        reward = float(agent.act(inputs[index : index + 1], episodes=[index])[0] == label)
        agent.observe([reward], episodes=[index])
        earned += reward
    seconds = time.process_time() - started
    inputs, labels = held_out_rounds(env, seed)
    return {
        "held_out": np.mean(agent.policy.act(inputs, 0) == labels),
        "mean_reward": earned / rounds,
        "microseconds": 1e6 * seconds / rounds,
    }


def judged_on_its_log(seed, logs, size):
    """A fixed rule, judged on the logs of agents that were learning as they played."""
    env = Offers()
    played = (_play(env, seed + index, size, 1).log() for index in range(logs))
    featurizer = Identity(env.observation_space)
    return coverage((estimate_value(env.policy, log, featurizer) for log in played), env.truth)
