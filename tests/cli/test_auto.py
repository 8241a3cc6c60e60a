"""+exp=auto chooses once, says so, and records it."""

import signal
from pathlib import Path

import gymnasium
import pytest

import torchlmdp
from torchlmdp import evaluate, report
from torchlmdp.runs.storage import read_config

pytestmark = pytest.mark.usefixtures("undrawn_figures")

CORRIDOR = "+exp=auto", "env.id=my_module:MyEnv-v0", "eval_episodes=10"


def test_the_choice_is_said_and_recorded_and_is_the_librarys(cli):
    lake = "env.id=FrozenLake-v1", "+env.kwargs.is_slippery=false", "env.horizon=7"
    result = cli.train("+exp=auto", *lake, "steps=2000", "+algo.growth=0.3", "eval_episodes=10")
    config = read_config(Path("run"))
    env = torchlmdp.envs.GymEnvironment("FrozenLake-v1", horizon=7)
    learner = torchlmdp.algorithms.auto(env, steps=2000)
    assert config["algo"]["_target_"].endswith(type(learner).__name__)
    assert config["featurizer"]["_target_"].endswith("OneHot") and config["algo"]["growth"] == 0.3
    assert learner.choices()[0] in config["auto"] and config["auto"] == result["choices"][0]
    assert cli.err.startswith(config["auto"]) and config["auto"] in cli.out
    assert result["return"] == 1 and result["episodes"] > 200 and result["steps"] <= 2000


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_resume_keeps_the_choice(cli, fuse, monkeypatch, sweep):
    settings = *CORRIDOR, "episodes=60", fuse(40, int(signal.SIGINT))
    assert cli.attempt(*sweep, *settings, "hydra.run.dir=stopped") == 130
    cli.train(*settings)
    monkeypatch.setattr("torchlmdp.cli.build.choose", None)
    assert cli.attempt("resume=stopped", *([] if sweep else settings)) == 0, cli.err
    cli.assert_same_run("stopped/0" if sweep else "stopped", "run")
    assert cli.call(report.main, "run") == 0


def test_no_illegal_action_is_played_in_a_run_or_a_replay(cli, monkeypatch):
    taxi = type(gymnasium.make("Taxi-v4").unwrapped)
    step, legal = taxi.step, []

    def watched(env, action):
        legal.append(env.action_mask(env.s)[action])
        return step(env, action)

    monkeypatch.setattr(taxi, "step", watched)
    cli.train("+exp=auto", "env.id=Taxi-v4", "env.horizon=40", "episodes=10", "eval_episodes=5")
    assert cli.call(evaluate.main, "run", "episodes=5") == 0
    assert len(legal) > 1000 and all(legal)


def test_box_actions_are_learned_resumed_and_replayed(cli):
    pendulum = "+exp=auto", "env.id=Pendulum-v1", "env.horizon=20", "eval_episodes=5"
    assert cli.train(*pendulum, "steps=400")["steps"] == 400
    assert cli.attempt("resume=run", "steps=500") == 0, cli.err
    assert cli.result("run")["steps"] == 500
    assert cli.call(evaluate.main, "run", "episodes=2") == 0, cli.err
    actions = torchlmdp.load_policy("run").act([[1.0, 0.0, 0.0]], 0)
    assert actions.shape == (1, 1) and abs(actions).max() <= 2

    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("levels: null", "levels: 7"))
    assert "levels" in cli.refusal("resume=run", "steps=600")


def test_a_network_with_a_penalty_and_box_actions_gets_its_dashboard(cli):
    task = "env=gym", "env.id=Pendulum-v1", "env.horizon=10", "eval_episodes=2", "steps=40"
    cli.train(*task, "featurizer=mlp", "featurizer.penalty=group_lasso", "algo=lsvi_discounted")
    assert {"codes/all_steps", "representation/open_groups"} <= cli.events("run").keys()
