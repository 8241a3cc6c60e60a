"""Resuming a run with another budget."""

import json
import signal
from pathlib import Path

import pytest

from torchlmdp import evaluate, report
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.storage import read_config

pytestmark = pytest.mark.usefixtures("undrawn_figures")


def contents(folder="run"):
    paths = [path for path in Path(folder).rglob("*") if path.name != ".lock"]
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def edit_config(old, new):
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(old, new))


@pytest.fixture
def finished(cli, fuse):
    """The contents of a finished run of 40 episodes, whose environment can be made to fail."""
    cli.train(*cli.corridor, "algo=lsvi_ucb", "episodes=40", fuse(10**6, "raise"))
    return contents()


@pytest.mark.parametrize("algo", ["lsvi_ucb", "lsvi_ucb_pp", "lsvi_discounted", "sparse_lsvi"])
def test_a_larger_budget_keeps_the_earlier_policy_and_its_evaluation(cli, algo):
    import my_module

    first, before = cli.train(*cli.corridor, f"algo={algo}", "episodes=40"), contents()
    my_module.Corridor.episodes = 0
    assert cli.attempt("resume=run", "episodes=100") == 0, cli.err
    result = cli.result("run")
    assert result["episodes"] == result["return_curve"][-1][0] == 100
    assert result["return_curve"][: len(first["return_curve"])] == first["return_curve"]
    assert [position for position, _ in cli.events("run")["eval/return"]].count(40) == 1
    before_it, after_it = (x["eval_episodes"] - x["check_episodes"] for x in (first, result))
    assert my_module.Corridor.episodes == 60 + after_it - before_it
    assert result["check_episodes"] > first["check_episodes"]
    kept = ["config.yaml", "policy.pt", "result.json"]
    assert contents("run/earlier/episodes_40") == {name: before[name] for name in kept}


def test_an_edited_config_raises_the_budget_and_reports_take_the_latest_result(cli, finished):
    edit_config("episodes: 40", "episodes: 60")
    assert cli.attempt("resume=run") == 0 and cli.result("run")["episodes"] == 60
    assert read_config(Path("run/earlier/episodes_40"))["episodes"] == 40
    assert cli.call(evaluate.main, "run/earlier/episodes_40", "episodes=2") == 0
    for folder, episodes in ("run", "60.0"), ("run/earlier", "40.0"):
        assert cli.call(report.main, folder, "--out", "report") == 0
        _, row = Path("report/table.csv").read_text().splitlines()
        assert f",{episodes}," in row
    edit_config("growth: 0.", "growth: 0.9")
    assert "algo.growth cannot change" in cli.refusal("resume=run")


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("episodes=1e13", " GB"),
        ("episodes=39", "cannot fall below 40"),
        ("episodes=40 steps=900", "no further episode"),
        ("episodes=null", "whole number"),
        ("episodes=90 seed=1", "seed cannot change"),
        ("episodes=90 env.workers=0", "workers must be"),
    ],
)
def test_a_refusal_changes_nothing(cli, finished, typed, reason):
    assert cli.attempt("resume=run", *typed.split()) == 1 and reason in cli.err
    assert contents() == finished


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_refusal_after_several_checkpoints_changes_nothing(
    cli, finished, fuse, eager_checkpoints
):
    fuse(50, "nan")
    assert cli.attempt("resume=run", "episodes=200") == 1 and "NaN" in cli.err
    assert contents() == finished
    assert cli.attempt("resume=run", "episodes=50") == 0 and cli.result("run")["episodes"] == 50


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_late_error_keeps_what_was_learned(cli, finished, fuse, eager_checkpoints, monkeypatch):
    monkeypatch.setattr("torchlmdp.runs.resumption._UNDO_SECONDS", 0)
    fuse(50, "nan")
    assert cli.attempt("resume=run", "episodes=200") == 1
    assert Checkpoint(Path("run")).load()[1]["sampler"]["episodes"] > 40
    assert contents()["result.json"] == finished["result.json"]


@pytest.mark.parametrize(
    ("after", "trouble"), [(25, int(signal.SIGTERM)), (25, "raise"), (175, int(signal.SIGINT))]
)
def test_a_stop_or_a_crash_loses_no_result_and_any_unspent_budget_follows(
    cli, finished, fuse, after, trouble
):
    fuse(after, trouble)  # The last is in the final evaluation.
    assert cli.attempt("resume=run", "episodes=200") != 0
    assert all(contents()[name] == finished[name] for name in ("result.json", "policy.pt"))
    assert "_hparams_/session_end_info" not in cli.events("run")
    assert cli.call(report.main, "run", "--out", "report") == 0
    assert "Not finished" in cli.out and ",40.0," in Path("report/table.csv").read_text()

    spent = Checkpoint(Path("run")).load()[1]["sampler"]["episodes"]
    assert (spent == 200) == (after == 175)
    assert f"below {spent}" in cli.refusal("resume=run", f"episodes={spent - 1}")
    assert cli.attempt("resume=run", f"episodes={spent}") == 0, cli.err
    assert cli.result("run")["episodes"] == spent and not Path("run/unfinished").exists()
    first = json.loads(finished["result.json"])
    assert cli.result("run/earlier/episodes_40") == first


def test_a_budget_in_the_other_unit_replaces_the_stored_one(cli, finished):
    assert cli.attempt("resume=run", "steps=150") == 0, cli.err
    assert (cli.result("run")["episodes"], cli.result("run")["steps"]) == (50, 150)
    assert cli.attempt("resume=run", "episodes=55") == 0 and cli.result("run")["steps"] == 165


def test_a_run_that_spent_nothing_takes_any_budget_whatever_its_algorithm(cli, fuse):
    assert cli.attempt(*cli.corridor, fuse(12, "raise"), "hydra.run.dir=run") == 1
    assert cli.attempt("resume=run", "episodes=150") == 0, cli.err
    assert 100 < cli.result("run")["episodes"] <= 150
