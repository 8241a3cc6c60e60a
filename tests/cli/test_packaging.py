import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from torchlmdp.cli import CONF
from torchlmdp.cli.build import build_algorithm, build_env, checked_config, with_choice

ROOT = Path(__file__).parents[2]

# What a config needs beside it, where the other groups' defaults do not suit it.
GYM = "env=gym env.id=CartPole-v1 env.horizon=10"
COMPANIONS = {
    "+exp=hopper": "env.id=Pendulum-v1",  # The tests do without MuJoCo and Box2D.
    "+exp=lunar_lander": "env.id=CartPole-v1",
    "env=gym": "env.id=CartPole-v1 featurizer=identity",
    "featurizer=per_action": "",
    "featurizer=concat": f"{GYM} featurizer.parts=[identity,fourier]",
    "featurizer=conjunctions": "env=tree_lock",
    "featurizer=one_hot": "env=gym env.id=FrozenLake-v1 env.horizon=10",
    "featurizer=cnn": "env=image_lock",
    "algo=olive": "env=tree_lock env.horizon=2 env.bits=4 featurizer=identity",
    "algo=pcid": "env=pcid_lock featurizer=identity",
    "env": "featurizer=identity",
    "featurizer": GYM,
    "algo": "env.dim=32 env.horizon=3",
    "algo=grown_lsvi": "env=tree_lock featurizer=identity",
    "+exp=minatar": "env.id=CartPole-v1",  # The tests do without MinAtar.
    "algo=poem_discounted": "env=tree_lock featurizer=identity",
    "+exp=maze": "env.id=CartPole-v1 ~env.kwargs",  # And without Gymnasium-Robotics.
    "+exp=auto": "env.id=CartPole-v1",
    "+exp": "",
}
CHOICES = [
    f"{group}={file.stem}"
    for group in ("env", "featurizer", "algo", "+exp")
    for file in sorted((CONF / group.lstrip("+")).glob("*.yaml"))
]


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_builds(choice):
    companions = COMPANIONS.get(choice, COMPANIONS[choice.split("=")[0]]).split()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = checked_config(compose("config", [choice, *companions]))
    with closing(build_env(config)) as env:
        config = with_choice(config, env) if "auto" in config else config
        episodes = config["episodes"] or config["steps"] // env.spec.horizon
        assert build_algorithm(config, env).sampler.remaining == episodes


def test_the_package_list_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("torchlmdp/**/*.py")
    }
    assert set(listed) == found | {"torchlmdp.conf"}


def test_importing_the_library_loads_nothing_heavy_or_optional():
    loaded = python("-c", "import sys, torchlmdp; print(*sys.modules)", cwd=ROOT).split()
    assert not set(loaded) & {
        *("hydra", "omegaconf", "tensorboard", "cvxpy", "matplotlib", "sklearn", "joblib"),
        "scipy.sparse",
        *("submitit", "stable_baselines3", "torchrl", "tensordict", "bsuite", "minigrid"),
    }


def test_a_wheel_runs_a_users_experiment_from_another_directory(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "my work"
    for name in ("torchlmdp", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    shutil.rmtree(source)
    assert {file.relative_to(site / "torchlmdp/conf") for file in site.rglob("*.yaml")} == {
        file.relative_to(CONF) for file in CONF.rglob("*.yaml")
    }

    (work / "mine/exp").mkdir(parents=True)
    (work / "mine/exp/own.yaml").write_text("# @package _global_\nepisodes: 300\n")
    module = (Path(__file__).parent / "user_code/my_module.py").read_text()
    (work / "my_module.py").write_text(f"{module}\nimport torchlmdp\nprint(torchlmdp.__file__)\n")
    typed = (
        "-m torchlmdp.train --config-dir mine +exp=own env=gym env.id=my_module:MyEnv-v0 "
        "+env.kwargs.size=4 featurizer=identity algo=poem eval_episodes=20"
    )
    assert str(site) in python(*typed.split(), cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    (result,) = (json.loads(file.read_text()) for file in work.glob("outputs/*/result.json"))
    assert (result["episodes"], result["return"], result["optimal_return"]) == (300, 1, None)


def test_the_command_starts_where_argparse_checks_help_as_python_3_14_does(cli, monkeypatch):
    add = argparse.ArgumentParser.add_argument

    def checked(parser, *names, **options):
        action = add(parser, *names, **options)
        parser._check_help(action)
        return action

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", checked)
    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", lambda _, a: "%" in a.help, False)
    assert cli.attempt("--cfg", "job") == 0 and "episodes: 5000" in cli.out
