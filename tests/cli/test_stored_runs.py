"""Files that releases have stored. tests/runs/store_runs.py writes those of the current format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import torchlmdp
from tests.runs.store_agents import LANES, TASKS, computed, log_columns, play
from tests.runs.store_runs import covered
from torchlmdp import files, report, serialization
from torchlmdp.algorithms import Agent
from torchlmdp.cli import CONF
from torchlmdp.cli.build import built_in
from torchlmdp.files import FORMAT_VERSION
from torchlmdp.integrations.sb3 import VecEllipticalBonus
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.storage import read_config

pytestmark = pytest.mark.usefixtures("undrawn_figures")

STORED = Path(__file__).parents[1] / "runs" / "stored"


def each(pattern):
    """The stored folders that hold `pattern`."""
    folders = [file.parent for file in sorted(STORED.rglob(pattern))]
    names = ["-".join(folder.relative_to(STORED).parts) for folder in folders]
    return pytest.mark.parametrize("stored", folders, ids=names)


def test_the_current_format_is_stored_for_every_algorithm():
    runs = (STORED / f"format_{FORMAT_VERSION}").glob("*/finished")
    offered = {built_in("algo", file.stem).algo._target_ for file in CONF.glob("algo/*.yaml")}
    assert offered <= {read_config(run)["algo"]["_target_"] for run in runs}


def kinds_in(value):
    if isinstance(value, dict):
        return {value.get("__kind__")} | kinds_in([*value.values()])
    return set().union(*map(kinds_in, value)) if isinstance(value, list | tuple) else set()


def test_every_kind_is_in_some_stored_file():
    stored = kinds_in([files.load(file, "format_version") for file in STORED.rglob("*.pt")])
    assert not serialization._KINDS.keys() - stored


@each("played.json")
def test_a_stored_policy_acts_as_it_did(stored):
    policy = torchlmdp.load_policy(stored / "finished")
    for step, played in enumerate(json.loads((stored / "played.json").read_text())):
        observations = torch.tensor(played["observations"]).to(policy.spec.observation.dtype)
        actions = policy.act(observations, step, generator=torch.Generator().manual_seed(0))
        assert actions.tolist() == played["actions"]


@each("covered.json")
def test_a_stored_cover_reaches_the_states_that_it_did(stored):
    then = json.loads((stored / "covered.json").read_text())
    assert covered(stored / "finished") == pytest.approx(then, abs=0.04)


def experience(folder):
    """Each stored transition's step, action and reward."""
    chunks = [chunk["arguments"] for chunk in Checkpoint(Path(folder)).load()[1]["experience"]]
    columns = [[chunk[key].tolist() for key in ("steps", "actions", "rewards")] for chunk in chunks]
    return [row for chunk in columns for row in zip(*chunk, strict=True)]


@each("halfway")
def test_a_stored_checkpoint_goes_on_with_all_of_its_experience(cli, stored):
    shutil.copytree(stored / "halfway", "run")
    earlier = experience("run")
    assert cli.attempt("resume=run") == 0, cli.err
    assert experience("run")[: len(earlier)] == earlier

    then, now = cli.result(stored / "finished"), cli.result("run")
    # Rounding differs between machines, and a later release need not learn the same policy.
    assert 0.9 * then["episodes"] <= now["episodes"] <= read_config(Path("run"))["episodes"]
    assert now["return"] >= 0.9 * then["return"] > 0.4
    assert now["return_curve"][0] == then["return_curve"][0]
    assert cli.call(report.main, stored / "finished", "--out", "report") == 0
    shutil.copytree(stored / "finished", "finished")
    assert cli.attempt("resume=finished") == 0 and cli.result("finished") == then


@each("global.pt")
@pytest.mark.parametrize("name", ["episodic", "global"])
def test_a_stored_bonus_pays_what_it_did(stored, name):
    venv = VecEllipticalBonus.load(stored / f"{name}.pt", make_vec_env("MountainCar-v0", 1, seed=1))
    venv.reset()
    paid = [venv.step(np.array([2]))[3][0]["intrinsic_reward"] for _ in range(5)]
    assert paid == pytest.approx(json.loads((stored / "expected.json").read_text())[name], rel=1e-4)


@each("model.zip")
def test_a_stored_model_with_our_extractor_has_the_values_it_had(stored):
    expected = json.loads((stored / "expected.json").read_text())
    policy = PPO.load(stored / "model.zip", device="cpu").policy
    values = policy.predict_values(torch.tensor(expected["observations"]))
    assert values.flatten().tolist() == pytest.approx(expected["values"], abs=1e-5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda recipe: recipe["state"].update(renamed=recipe["state"].pop("weights")),
        lambda recipe: recipe["state"].clear(),
        lambda recipe: recipe["state"].update(extra=torch.ones(1)),
        lambda recipe: recipe["state"].update(weights=torch.ones(7)),
        lambda recipe: recipe["arguments"].update(extra=1),
        lambda recipe: recipe.update(__kind__="unknown"),
    ],
    ids=["renamed", "missing", "extra", "reshaped", "keyword", "kind"],
)
def test_a_recipe_that_does_not_match_its_module_is_refused(tmp_path, damage):
    policies, file = torchlmdp.policies, tmp_path / "policy.pt"
    uniform = policies.UniformPolicy(torchlmdp.envs.SparseLock(dim=32).spec)
    torchlmdp.save_policy(policies.Mixture([uniform, uniform], [1, 3]), file)
    assert torchlmdp.load_policy(file).weights.tolist() == [0.25, 0.75]
    content = torch.load(file)
    damage(content["policy"])
    torch.save(content, file)
    with pytest.raises(torchlmdp.InputError, match="damaged"):
        torchlmdp.load_policy(file)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/agent.pt")), ids=lambda p: p.parent.name)
def test_a_stored_agent_goes_on_with_its_waiting_decision(path):
    agent = Agent.load(path)
    agent.observe([1], episodes=[50])
    assert len(agent.log()) == 60
    assert agent.policy.act([[-0.7], [0.7]], 0).tolist() == ["minus", "plus"]


@each("computed.json")
def test_a_stored_policy_of_an_agent_or_a_fit_computes_what_it_did(stored):
    then = json.loads((stored / "computed.json").read_text())
    now = computed(torchlmdp.load_policy(stored), TASKS[then["task"]])
    assert now["actions"] == then["actions"]
    assert now["values"] == pytest.approx(then["values"], rel=1e-4, abs=1e-4)


@each("log.npz")
def test_a_stored_agent_keeps_its_log_and_its_skill_and_goes_on_learning(stored):
    agent, task = Agent.load(stored / "agent.pt"), TASKS[stored.name]
    np.testing.assert_equal(log_columns(agent), dict(np.load(stored / "log.npz")))
    skill = json.loads((stored / "computed.json").read_text())["reward"]
    before, rows = computed(agent.policy, task), len(agent.log())
    assert before["reward"] >= skill - 0.1

    assert agent.waiting == [f"stored{lane}" for lane in LANES]
    seen = task.show(np.ones(len(LANES), bool), np.random.RandomState(0))
    agent.observe([0] * len(LANES), seen, task.horizon == 1, True, episodes=agent.waiting)
    play(agent, task, 15, "later")
    assert len(agent.log()) == rows + 16 * len(LANES)
    assert len(agent.policy.fitted_on) > len(torchlmdp.load_policy(stored).fitted_on)
    assert computed(agent.policy, task)["reward"] >= skill - 0.1


@each("modules.pt")
def test_stored_heads_and_pruned_layers_compute_what_they_did(stored):
    content = files.load(stored / "modules.pt", "modules")
    outputs = [module(content["inputs"]) for module in serialization.rebuild(content["modules"])]
    torch.testing.assert_close(outputs, content["outputs"])
