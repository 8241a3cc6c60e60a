"""The examples and the documented snippets run, against the real libraries."""

import importlib
import re
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import MountainCarEnv
from gymnasium.envs.registration import EnvSpec

ROOT = Path(__file__).parents[2]
RUNNABLE = ("agent", "covers", "features", "integrations", "logs", "lsvi", "poem", "sparsity")


class Downhill(MountainCarEnv):
    """Stands in for MountainCar, whose goal no brief run reaches.

    Each step costs 1 unless it pushes towards the valley, so the best policy must read the position
    and earns 0. In 10 steps, uniform play earns −6.7 and any one action −5 at best.
    """

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"low": -1.1, "high": 0.1})

    def step(self, action):
        right = 2 if self.state[0] < -0.5 else 0
        observation, _, *rest = super().step(action)
        return observation, -float(action != right), *rest


def learned(mean):
    """A return above 0 has some of the bonus in it."""
    return -3 < mean <= 0


# Each example's arguments, and what a run that brief must show.
BRIEF = {
    "custom_env": ({}, lambda returns: min(returns) > 0.9),
    "dqn": ({"steps": 1200}, lambda pair: learned(pair[0]) and 0 in pair[1] and len(pair[1]) < 10),
    "from_a_log": (
        {"machines": 600},
        lambda pair: pair[0].logged < pair[0].low < pair[1] < pair[0].high,
    ),
    # Uniform play lasts 22 steps.
    "gated_lsvi": ({"rounds": 5, "clutter": 4, "steps": 400}, lambda result: result[0] > 50),
    "sb3_ppo": ({"steps": 2048}, learned),
    "torchrl_q": ({"episodes": 15}, learned),
}


@pytest.mark.parametrize("name", sorted(p.stem for p in ROOT.glob("experiments/examples/*.py")))
def test_example_runs(name, monkeypatch):
    stand_in = EnvSpec("MountainCar-v0", Downhill, max_episode_steps=10)
    monkeypatch.setitem(gymnasium.registry, stand_in.id, stand_in)
    arguments, holds = BRIEF[name]
    assert holds(importlib.import_module(f"experiments.examples.{name}").main(**arguments))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_python_snippets_run_in_order(page, tmp_path, monkeypatch):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert snippets
    monkeypatch.chdir(tmp_path)
    names = {}
    for index, snippet in enumerate(snippets):
        exec(compile(snippet, f"{page}, snippet {index + 1}", "exec"), names)
