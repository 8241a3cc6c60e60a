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
from tests.runs.store_runs import covered
from torchlmdp import report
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
    folders = [folder for folder in sorted(STORED.glob("*/*")) if (folder / pattern).exists()]
    return pytest.mark.parametrize("stored", folders, ids=lambda p: f"{p.parent.name}-{p.name}")


def test_the_current_format_is_stored_for_every_algorithm():
    runs = (STORED / f"format_{FORMAT_VERSION}").glob("*/finished")
    offered = {built_in("algo", file.stem).algo._target_ for file in CONF.glob("algo/*.yaml")}
    assert offered <= {read_config(run)["algo"]["_target_"] for run in runs}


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
    pieces = [piece["arguments"] for piece in Checkpoint(Path(folder)).load()[1]["experience"]]
    columns = [[piece[key].tolist() for key in ("steps", "actions", "rewards")] for piece in pieces]
    return [row for piece in columns for row in zip(*piece, strict=True)]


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
