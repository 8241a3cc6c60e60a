"""Agents, fitted policies and modules for store_runs.py to store, each with what it computed."""

import enum
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import nn

from torchlmdp import features, files, heads, save_policy
from torchlmdp.algorithms import Agent, LoggedData, fit_offline
from torchlmdp.features.frozen import Frozen
from torchlmdp.features.selected import SelectedRows
from torchlmdp.features.twins import TwinPerceptrons
from torchlmdp.serialization import describe

LOG_COLUMNS = ["observations", "actions", "rewards", "next_observations", "terminated"]
LOG_COLUMNS += ["truncated", "steps", "propensities", "masks", "next_masks"]
LANES = list(range(8))


class Task(NamedTuple):
    """Each observation shows a random bit. An action is paid if it is `high` when that is set.

    An agent is stored after so many `rounds`, if there are any.
    """

    observation_space: Any
    show: Callable
    action_space: Any = Discrete(2)
    high: Any = 1
    horizon: int | None = 1
    rounds: int = 20

    def rewards(self, bits, actions):
        firsts = np.asarray(actions).reshape(len(bits), -1)[:, 0]
        return ((firsts >= self.high) == bits).astype(float)

    def probes(self):
        """Twenty bits, and observations of them."""
        bits = np.arange(20) % 2 == 0
        return bits, self.show(bits, np.random.RandomState(1))


def sign(bits, random):
    sizes = random.uniform(0.2, 1, (len(bits), 2))
    return (sizes * np.stack([2 * bits - 1, random.choice([-1, 1], len(bits))], 1)).astype("f4")


def wide(bits, random):
    return np.column_stack([sign(bits, random), random.rand(len(bits), 9).astype("f4")])


def ring(bits, random):
    """No linear function tells the bit."""
    sides = random.choice([-0.7, 0.7], (len(bits), 1))
    return (random.uniform(-0.2, 0.2, (len(bits), 2)) + sides * bits[:, None]).astype("f4")


def table(bits, random):
    plans, spend = np.where(bits, "pro", "free").tolist(), random.uniform(0, 100, len(bits))
    return pd.DataFrame({"plan": plans, "spend": spend})


def words(bits, random):
    return {"size": sign(bits, random)[:, 1:], "word": np.where(bits, "up", "down").tolist()}


def masked(bits, random):
    legal = np.stack([bits | True, bits | True, random.rand(len(bits)) < 0.5], 1)
    return {"action_mask": legal.astype("i1"), "observation": sign(bits, random)}


def times(bits, random):
    return (1.7e9 + 100 * bits + random.uniform(0, 20, len(bits)))[:, None]


def state(bits, random):
    return bits + 2 * random.randint(2, size=len(bits))


def users(bits, random):
    return bits + 2 * random.randint(5, size=len(bits))


def clutter(bits, random):
    return np.column_stack([bits, random.randint(2, size=(len(bits), 39))]).astype("i1")


def rows(bits, random):
    return np.stack([sign(~bits, random), sign(bits, random)], 1)


def grid(bits, random):
    images = np.zeros((len(bits), 4, 4, 1), "u1")
    images[np.arange(len(bits)), 3 * bits, random.randint(4, size=len(bits))] = 1
    return images


def pixels(bits, random):
    return np.kron(grid(bits, random), np.ones((1, 2, 2, 1), "f4"))


SIGN = Box(-1, 1, (2,))
Key = enum.StrEnum("Key", ["size"])
ODD_KEYS = Dict({Key.size: Box(-1, 1), np.str_("word"): Text(4)})
WIDE = Box(-1, 1, (11,))  # Too wide for Fourier features, whose Gram matrices make files large.
TASKS = {
    "discrete": Task(Discrete(4), state, Discrete(3, start=-1)),
    "many_categories": Task(Discrete(1000), users),
    "curved": Task(SIGN, ring, rounds=60),
    "labels": Task(Discrete(4), state, ["left", "right"], "right"),
    "doses": Task(Discrete(4), state, [0.5, 250.0], 250),
    "multi_discrete": Task(Discrete(4), state, MultiDiscrete([2, 3], start=[5, 0]), 6),
    "multi_discrete_large": Task(WIDE, wide, MultiDiscrete([2, 9, 9, 9]), rounds=30),
    "multi_binary": Task(WIDE, wide, MultiBinary(2)),
    "multi_binary_large": Task(WIDE, wide, MultiBinary(11), rounds=30),
    "box": Task(WIDE, wide, Box(-2, 2, (2,)), 0.5),
    "integer_box": Task(Discrete(4), state, Box(0, 2, (1,), np.int32)),
    "frame": Task(None, table, ["left", "right"], "right"),
    "text": Task(Dict(size=Box(-1, 1), word=Text(4)), words),
    "odd_keys": Task(ODD_KEYS, words),
    "tuple": Task(
        Tuple([Discrete(4), SIGN]), lambda *given: (state(*given), sign(*given)), horizon=2
    ),
    "timestamps": Task(Box(0, np.inf, (1,), np.float64), times, horizon=2),
    "rows": Task(Box(-1, 1, (2, 2)), rows, horizon=2),
    "bandit_rows": Task(Box(-1, 1, (2, 2)), rows),
    "masked": Task(Dict(action_mask=MultiBinary(3), observation=SIGN), masked, Discrete(3), 1, 3),
    "table": Task(Discrete(4), state, horizon=3),
    "discounted_table": Task(Discrete(4), state, horizon=None),
    "selected_table": Task(MultiBinary(40), clutter, horizon=3, rounds=50),
    "linear": Task(SIGN, sign, horizon=None, rounds=32),
    "network": Task(SIGN, ring, horizon=None, rounds=100),
    "box_network": Task(SIGN, ring, Box(-2, 2), 0.5, horizon=4, rounds=100),
    "grid": Task(Box(0, 1, (4, 4, 1), np.uint8), grid, horizon=None),
    "pixels": Task(Box(0, 2, (8, 8, 1)), pixels, rounds=0),
}


def play(agent, task, rounds, name):
    """Eight episodes at a time, of several lengths. The last eight decisions are left waiting."""
    random = np.random.RandomState(0 if name == "stored" else 2)  # Real numbers do not recur.
    bits = random.rand(len(LANES)) < 0.5
    seen, ids = task.show(bits, random), [f"{name}{lane}" for lane in LANES]
    for step in range(1, rounds + 1):
        rewards = task.rewards(bits, agent.act(seen, episodes=ids))
        bits = random.rand(len(LANES)) < 0.5
        seen = task.show(bits, random)
        cut = [step % (5 + lane) == 0 for lane in LANES]
        agent.observe(rewards, seen, task.horizon == 1, cut, episodes=ids)
    agent.act(seen, episodes=ids)


def served(name):
    task = TASKS[name]
    log = uniform_log(name, 100) if name in ("frame", "grid") else None
    agent = Agent(log.space if log else task.observation_space, task.action_space, task.horizon)
    if log is not None:
        agent.learn_from(log)
    play(agent, task, task.rounds, "stored")
    return agent


def computed(policy, task):
    bits, seen = task.probes()
    actions = policy.act(seen, 0, generator=torch.Generator().manual_seed(0))
    return {
        "actions": np.asarray(actions).tolist(),
        "values": policy.action_values(seen, 0).flatten().tolist(),
        "reward": task.rewards(bits, actions).mean(),
    }


def log_columns(agent):
    log = agent.log()
    columns = {name: getattr(log, name) for name in LOG_COLUMNS}
    return {name: column.numpy() for name, column in columns.items() if column is not None}


def store_policy(policy, task, folder):
    folder.mkdir(parents=True)
    save_policy(policy, folder / "policy.pt")
    expected = {"task": task} | computed(policy, TASKS[task])
    (folder / "computed.json").write_text(json.dumps(expected, separators=(",", ":")))


def store_agents(stored):
    for name, task in TASKS.items():
        if task.rounds and not (folder := stored / "agents" / name).exists():
            agent = served(name)
            store_policy(agent.policy, name, folder)
            agent.save(folder / "agent.pt")
            np.savez_compressed(folder / "log.npz", **log_columns(agent))


def uniform_log(name, rows=400):
    task, random = TASKS[name], np.random.RandomState(0)
    bits, space = random.rand(rows) < 0.5, task.action_space
    if isinstance(space, list):
        actions = random.choice(space, len(bits)).tolist()
    else:
        space.seed(0)
        mask = {"mask": np.int8([1, 1, 0])} if name == "masked" else {}
        actions = np.array([space.sample(**mask) for _ in bits])
    seen, rewards = task.show(bits, random), task.rewards(bits, actions)
    spaces = {"space": task.observation_space, "action_space": space}
    return LoggedData(seen, actions, rewards, seen, bits | True, **spaces)


def fit_options():
    """By name, a task and the keywords of `fit_offline`."""
    gated = features.Gate(features.Crossed(features.Identity(SIGN), 2))
    per_action = features.PerAction(TASKS["rows"].observation_space)
    featurizers = {
        "radial_basis": ("linear", features.RadialBasis(SIGN, 8)),
        "polynomial": ("linear", features.Polynomial(SIGN, 2)),
        "gated_encoder": ("linear", features.Gate(features.Identity(SIGN))),
        "gated_featurizer": ("linear", gated),
        "joined": ("rows", features.concat(per_action, features.Identity(per_action.space))),
        "pixels": ("pixels", features.CNN(TASKS["pixels"].observation_space, width=2)),
        "one_hot": ("table", features.OneHot(Discrete(4))),
    }
    items = pd.DataFrame({"price": [1.0, 2.0]}, index=["left", "right"])
    options = {name: (name, {}) for name, task in TASKS.items() if task.horizon == 1}
    options |= {name: (name, {}) for name in ("masked", "rows", "table", "timestamps", "tuple")}
    options |= {name: (task, {"featurizer": each}) for name, (task, each) in featurizers.items()}
    return options | {"items": ("frame", {"items": items})}


def store_fits(stored):
    for name, (task, options) in fit_options().items():
        if not (folder := stored / "fitted" / name).exists():
            store_policy(fit_offline(uniform_log(task), **options).policy, task, folder)


def store_modules(stored):
    """Kinds that no policy above holds, with their outputs for some inputs."""
    if (path := stored / "modules.pt").exists():
        return
    torch.manual_seed(0)
    inputs, earlier = torch.randn(2, 3), torch.randn(2, 3)
    modules = [heads.RidgeQ(3), heads.EllipticalBonus(3), heads.EpisodicBonus(2, 3)]
    for head in modules:
        head.update(earlier)
    modules[0].fit(earlier, torch.tensor([1.0, -1.0]))
    gate = features.Gate(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), True, True)
    gate.inputs.weight.data[1] = gate.outputs.weight.data[0] = 0
    modules.append(gate.prune())
    modules.append(Frozen(features.Identity(Box(-9, 9, (3,)))))
    modules.append(SelectedRows(features.Crossed(features.Identity(Box(-9, 9, (3,))), 2), [0, 2]))
    modules.append(TwinPerceptrons([3, 4, 2]))
    outputs = [module(inputs).detach() for module in modules]
    files.save(path, {"modules": describe(modules), "inputs": inputs, "outputs": outputs})
