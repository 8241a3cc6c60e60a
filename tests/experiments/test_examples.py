"""The examples and the documented snippets run, against the real libraries."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUNNABLE = (
    "agent",
    "clutter",
    "export",
    "grids",
    "integrations",
    "learned",
    "offline",
    "own-environment",
    "poem",
)
# Each example's arguments, and what a run that brief must show.
BRIEF = {
    "custom_env": ({}, lambda returns: min(returns) > 0.9),
    "dqn": ({"steps": 400}, lambda result: result[0] == -200 and len(result[1]) < 10),
    "from_a_log": (
        {"machines": 600},
        lambda pair: pair[0].logged < pair[0].low < pair[1] < pair[0].high,
    ),
    # Neither reaches the goal so soon, so any other return has some of the bonus in it.
    "sb3_ppo": ({"steps": 2048}, lambda mean: mean == -200),
    "torchrl_q": ({"episodes": 1}, lambda mean: mean == -200),
}


@pytest.mark.parametrize("name", sorted(p.stem for p in ROOT.glob("experiments/examples/*.py")))
def test_example_runs(name):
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
