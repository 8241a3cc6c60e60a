"""A budget of steps, beside or in place of one of episodes."""

import csv
import signal
from pathlib import Path

import pytest

from torchlmdp import evaluate, report
from torchlmdp.runs.storage import read_config

pytestmark = pytest.mark.usefixtures("undrawn_figures")

CORRIDOR = "env=gym env.id=my_module:MyEnv-v0 env.horizon=3 featurizer=identity eval_episodes=10"
LEARNER = *CORRIDOR.split(), "algo=lsvi_discounted"


@pytest.mark.parametrize(
    ("typed", "episodes"),
    [
        ("", 300),
        ("+exp=cartpole", 300),
        ("episodes=200", 200),  # The same as the algorithm's default.
        ("+exp=mine", 200),
        ("+exp=heir", 200),
    ],
)
def test_only_the_users_own_episodes_cut_the_steps_short(cli, typed, episodes):
    Path("conf/exp").mkdir(parents=True)
    Path("conf/exp/mine.yaml").write_text("episodes: 200")
    Path("conf/exp/heir.yaml").write_text("defaults: [mine]\nseed: 1")
    result = cli.train(*LEARNER, "steps=9e2", *typed.split(), "--config-dir=conf")
    assert (result["episodes"], result["steps"]) == (episodes, 3 * episodes)
    assert read_config(Path("run"))["episodes"] == (None if episodes == 300 else episodes)


def test_the_bar_the_curve_and_the_report_follow_the_steps(cli):
    assert cli.attempt("-m", *LEARNER, "steps=150,300", "hydra.sweep.dir=sweep") == 0
    curve = cli.result("sweep/1")["return_curve_by_steps"]
    assert "300/300" in cli.err and len(curve) >= 6 and curve[-1] == [300, 1]
    logged = cli.events("sweep/1")["eval/return_by_steps"]
    assert [position for position, _ in logged] == [steps for steps, _ in curve]
    assert cli.call(report.main, "sweep") == 0
    rows = csv.DictReader(Path("sweep/report/table.csv").read_text().splitlines())
    assert {row["settings"]: row["steps"] for row in rows} == {
        "steps=150": "150.0",
        "steps=300": "300.0",
    }


def test_a_run_by_steps_goes_on_and_can_be_given_more(cli, fuse):
    settings = *LEARNER, "steps=300", fuse(60, int(signal.SIGINT))
    assert cli.attempt(*settings, "hydra.run.dir=stopped") == 130
    assert cli.call(evaluate.main, "stopped", "episodes=5") == 0
    assert cli.attempt("resume=stopped") == 0
    cli.train(*settings)
    cli.assert_same_run("stopped", "run")
    assert cli.attempt("resume=run", "steps=450") == 0 and cli.result("run")["steps"] == 450


def test_an_algorithm_that_ignores_steps_is_refused(cli):
    settings = *CORRIDOR.split(), "algo=watcher", "algo._target_=my_module.Stepless"
    message = cli.refusal(*settings, "episodes=20", "steps=60", cli.own_configs)
    assert "steps does not reach Stepless" in message
