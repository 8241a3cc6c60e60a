"""`Agent`, in a loop that its user owns."""

import gc
import time

import gymnasium
import numpy as np

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures.intervals import coverage
from experiments.tasks.bandits import clicks, earnings, held_out_rounds, training_rounds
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


def _serve(agent, inputs, paid, batch):
    """Its actions, and its times, which include the learning. `paid` has each action's reward."""
    chosen, seconds, slowest, clock = [], 0, 0, time.process_time
    gc.collect()  # Imports leave a full collection due, which would fall into some call.
    for first in range(0, len(inputs), batch):
        rows = inputs[first : first + batch]
        ids = list(range(first, first + len(rows)))
        started = clock()
        actions = agent.act(rows, episodes=ids)
        acting = clock() - started
        rewards = paid[ids, actions]
        started = clock()
        agent.observe(rewards, episodes=ids)
        observing = clock() - started
        seconds, slowest = seconds + acting + observing, max(slowest, acting, observing)
        chosen += actions.tolist()
    times = {"microseconds": 1e6 * seconds / len(inputs), "slowest_call": 1e3 * slowest}
    return np.array(chosen), times


def bandit(seed, task, rounds, batch=1):
    """One `act` and one `observe` for each `batch` of rounds."""
    env = gymnasium.make(task, layout=seed)
    inputs, labels = training_rounds(env, rounds, seed)
    agent = algorithms.Agent(env.observation_space, env.action_space, horizon=1, seed=seed)
    chosen, times = _serve(agent, inputs, labels[:, None] == np.arange(env.action_space.n), batch)
    figures = {"mean_reward": np.mean(chosen == labels), **times}
    inputs, labels = held_out_rounds(env, seed)
    return {"held_out": np.mean(agent.policy.act(inputs, 0) == labels), **figures}


def service(seed, world, rounds, batch=1):
    """Clicks in a `world` of `experiments.tasks.bandits`."""
    inputs, rates, paid = clicks(world, rounds, seed)
    space = gymnasium.spaces.Box(-np.inf, np.inf, inputs.shape[1:])
    agent = algorithms.Agent(space, gymnasium.spaces.Discrete(rates.shape[1]), horizon=1, seed=seed)
    chosen, times = _serve(agent, inputs, paid, batch)
    return earnings(rates, chosen) | times


def judged_on_its_log(seed, logs, size):
    """A fixed rule, judged on the logs of agents that were learning as they played."""
    env = Offers()
    played = (_play(env, seed + index, size, 1).log() for index in range(logs))
    featurizer = Identity(env.observation_space)
    return coverage((estimate_value(env.policy, log, featurizer) for log in played), env.truth)
