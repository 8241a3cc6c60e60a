import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
from matplotlib.image import imread
from PIL import Image

from torchlmdp import evaluate, report


def replay(cli, *arguments):
    assert cli.call(evaluate.main, *arguments, "--json") == 0, cli.err
    return json.loads(cli.out)


def test_replay_on_the_same_and_on_another_lock(cli):
    result = cli.train(*cli.lock, "env.actions=4", "episodes=600")
    same = replay(cli, "run", "episodes=2e3", "seed=9")
    assert same["episodes"] == 2000 and 0 < same["interval"] < 0.03
    assert same["return"] == pytest.approx(result["return"], abs=2 * same["interval"])
    assert replay(cli, "run", "env.seed=1")["return"] < result["return"] / 2
    assert replay(cli, "run", "env.horizon=5")["steps"] == 5000
    signed = "env.dim=32", "env=signed_lock", "env.actions=4", "env.horizon=3"
    shorter = "env.dim=32", "env=sparse_lock", "env.actions=4", "env.horizon=2"
    assert replay(cli, "run", *shorter)["optimal_return"] != result["optimal_return"]
    for arguments, reason in [
        (("run", *signed), "dtype bool cannot hold"),
        (("run", "env.dim=64"), "learned for the shape [4, 32]"),
        (("run", "env.dimm=64"), "Did you mean env.dim?"),
        (("run", "algo.share=1"), "algo is not a setting"),
        (("nowhere",), "does not exist"),
    ]:
        assert cli.call(evaluate.main, *arguments) == 1 and reason in cli.err


def test_replay_with_the_users_own_code(cli):
    cli.train(*cli.corridor, "featurizer=rotated", cli.own_configs)
    assert cli.call(evaluate.main, "run", "+env.kwargs.prize=7", "episodes=10") == 0
    assert cli.out.startswith("Return      7 ± 0 ")


def test_replay_of_an_unfinished_run(cli, fuse):
    cli.attempt(*cli.corridor, "algo=lsvi_ucb", fuse(120, int(signal.SIGINT)), "hydra.run.dir=run")
    result = replay(cli, "run", "episodes=10")
    assert result["return"] == 1 and not result["finished"]


def test_a_gif_shows_each_step_of_an_episode(cli):
    cli.train("+exp=minigrid", "env.id=minigrid:MiniGrid-Empty-5x5-v0", "steps=3000")
    steps = replay(cli, "run", "episodes=1", "--gif", "room.gif")["steps"]
    with Image.open("room.gif") as film:
        assert film.n_frames == steps + 1 < 10


def test_a_lock_cannot_be_filmed(cli):
    cli.train(*cli.lock)
    assert cli.call(evaluate.main, "run", "--gif", "lock.gif") == 1 and "renders" in cli.err


def test_report_groups_seeds_and_says_what_it_leaves_out(cli):
    names = "featurizer.names=null,['$\\frac{$',b,c,d,e,f]"
    assert cli.attempt("-m", *cli.corridor, names, "seed=0,1,2", "hydra.sweep.dir=été 1") == 0
    for index, value in enumerate([1.0, 2.0, 6.0]):
        file = Path(f"été 1/{index}/result.json")
        file.write_text(json.dumps(cli.result(file.parent) | {"return": value}))
    Path("été 1/5/result.json").unlink()
    shutil.copytree("été 1/0", "again")
    assert cli.call(report.main, "été 1", "again", "été 1/1") == 0, cli.err

    with Path("été 1/report/table.csv").open(encoding="utf-8") as file:
        plain, named = csv.DictReader(file)
    assert (plain["settings"], plain["seeds"], plain["return"]) == (
        "featurizer.names=None",
        "3",
        "3.0",
    )
    assert float(plain["interval_95"]) == pytest.approx(4.30265 * (7 / 3) ** 0.5, rel=1e-5)
    assert (named["seeds"], named["unfinished"]) == ("2", "1") and "frac{$" in cli.out
    assert "été 1/5" in cli.out and "repeats another run's seed" in cli.out
    for name in ("return.png", "final_return.png"):
        assert imread(f"été 1/report/{name}").std() > 0

    assert cli.call(report.main, "été 1/report") == 1 and "holds no run" in cli.err
    Path("again/result.json").write_text("{")
    assert cli.call(report.main, "again") == 1 and "result.json is damaged" in cli.err


def test_report_shows_the_warnings_of_its_runs(cli):
    idle = *cli.corridor, "algo=watcher", "+env.kwargs.prize=0", "episodes=10", cli.own_configs
    assert cli.attempt("-m", *idle, "seed=3,4", "hydra.sweep.dir=runs/idle") == 0
    cli.train(*cli.corridor, folder="runs/good")
    assert cli.call(report.main, "runs") == 0
    (line,) = [line for line in cli.out.splitlines() if "no better than uniform play" in line]
    assert "algo=Watcher" in line and "seed=3,4" in line
    rows = csv.DictReader(Path("runs/report/table.csv").read_text().splitlines())
    assert [row["warned"] for row in rows] == ["0", "2"]


def test_replay_without_one_of_the_kwargs(cli):
    cli.train(*cli.corridor, "+env.kwargs.prize=0.1")
    assert replay(cli, "run", "episodes=7")["interval"] == 0
    assert replay(cli, "run", "~env.kwargs.prize")["return"] == 1
