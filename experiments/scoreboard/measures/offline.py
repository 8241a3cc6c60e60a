"""Policies fitted to logs, each scored by its exact value."""

import numpy as np
import torch
from gymnasium.spaces import Box

from experiments.common import EVALUATION_SEED
from experiments.scoreboard.measures import timed
from experiments.tasks import logs, tabular
from experiments.tasks.synthetic import Rule
from torchlmdp.algorithms import LoggedData, collect, fit_offline
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Identity, OneHot


def lake(seed, episodes, inputs):
    """The value is exact if the policy reads no clutter, and is otherwise sampled."""
    task, kwargs = tabular.frozen_lake(), {"task": "FrozenLake-v1", "inputs": inputs}
    env = GymEnvironment("torchlmdp/Cluttered-v0", kwargs, task.horizon)
    places = env.instance(0).get_wrapper_attr("task_inputs")
    best = torch.tensor(task.best().argmax(1))
    behaviour = Rule(env.spec, lambda seen: best[seen[:, places].argmax(1)], 0.3)
    data = collect(env, behaviour, episodes, seed)
    fit, seconds = timed(fit_offline, data, Identity(env.spec.observation))
    if set(fit.selected[0]) <= {f"x{place}" for place in places}:
        observations = np.zeros((task.states, task.states + inputs))
        observations[range(task.states), places] = 1
        value = task.worth(fit.policy, observations)
    else:
        value = mean_return(env, fit.policy, 4 * episodes, EVALUATION_SEED + seed)
    probabilities = tabular.mixed(task.best(), 0.3)
    logged = task.value(lambda step: probabilities)
    return {"return": value, "logged": logged, "seconds": seconds}


def sepsis(seed, episodes, horizon):
    task, clinicians, _ = tabular.sepsis(horizon)
    data = task.log(clinicians, episodes, seed, propensities=False)
    fit, seconds = timed(fit_offline, data, OneHot(task.space))
    logged = task.value(lambda step: clinicians)
    return {"return": task.worth(fit.policy), "logged": logged, "seconds": seconds}


def many_actions(seed, rows, actions):
    """One step, uniform actions, and a reward that is linear in 10 inputs for each action."""
    random, space = np.random.default_rng(seed), Box(-np.inf, np.inf, (10,))
    weights = random.normal(size=(10, 1)) + random.normal(size=(10, actions))
    inputs, fresh = random.normal(size=(2, rows, 10)).astype(np.float32) / 10**0.5
    taken = random.integers(actions, size=rows)
    rewards = random.normal((inputs * weights.T[taken]).sum(1), 0.1)
    data = LoggedData(inputs, taken, rewards, inputs, np.ones(rows, bool), space=space)
    fit, seconds = timed(fit_offline, data, Identity(space))
    value = (fresh * weights.T[fit.policy.act(fresh, 0)]).sum(1).mean()
    return {"return": value, "logged": rewards.mean(), "seconds": seconds}


def one_step_log(frame):
    columns = logs.input_columns(frame)
    return LoggedData.from_frame(frame, episode=None, observations=columns, propensity="propensity")


def banded(seed, rows):
    fit, seconds = timed(fit_offline, one_step_log(logs.banded_log(rows, seed)))
    share = logs.banded_share(lambda inputs: fit.policy.act(inputs, 0), seed)
    return {"share": share, "seconds": seconds}
