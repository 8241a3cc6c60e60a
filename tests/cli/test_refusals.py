from pathlib import Path

import pytest
import torch
from hydra.core.config_store import ConfigStore

GYM = "env=gym featurizer=identity env.id="
MINE = f"{GYM}my_module:MyEnv-v0 env.horizon=3 episodes=200"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("episods=10", "Did you mean episodes?"),
        ("+episods=10", "Did you mean episodes?"),
        ("algo.shar=0.2", "Did you mean algo.share?"),
        ("+algo.shar=0.2", "Did you mean algo.share?"),
        ("env.zzz=1", "env has: dim, horizon"),
        ("algo=peom", "Did you mean poem?"),
        ("+exp=sprase", "Did you mean sparse?"),
        ("exp=sparse", "+exp=sparse"),
        ("seed=0,1", "Add -m"),
        ("seed=(", "seed=( cannot be read"),
        ("seed=-1", "seed must be a whole number"),
        ("seed=4294967296", "seed must be below"),
        ("env.seed=abc", "env.seed must be a whole number"),
        ("algo=lsvi_ucb algo.share_steps=no", "algo.share_steps must be true or false"),
        ("episodes=2.5", "episodes must be a whole number"),
        ("episodes=5", "Raise episodes"),
        ("eval_episodes=0", "eval_episodes must be"),
        ("threads=0", "threads must be"),
        ("algo.share=7", "algo.share must be"),
        ("algo.share=${nothing}", "algo.share"),
        ("env._target_=nowhere.Env", "env._target_"),
        ("device=gpu", "device must be cpu, cuda"),
        ("+algo.episodes=9000", "Did you mean episodes?"),
        ("featurizer=concat featurizer.parts=[identity] +featurizer.width=3", "featurizer.width"),
        ("env=CartPole-v1", "env=gym env.id=CartPole-v1"),
        ("--config-name none.yaml", "none.yaml is not found"),
        (f"{GYM}./my_module.py:MyEnv-v0", "names a file"),
        ("env=gym", "env.id is required"),
        (f"{GYM}Nothing-v0", "env.id Nothing-v0"),
        (f"{GYM}no_module:Env-v0", "no_module"),
        (f"{GYM}Pendulum-v1", "POEM needs few actions"),
        (f"{GYM}my_module:Endless-v0", "Set env.horizon"),
        ("+exp=auto", "env.id is required"),
        ("+exp=auto env.id=Taxi-v4 algo=poem", "chooses the algo itself"),
        ("+exp=auto env.id=Taxi-v4 algo.beta=2", "+algo.beta=2"),
        ("steps=0", "steps must be a whole number"),
        ("episodes=null", "episodes must be a whole number"),
        ("+algo.steps=9000", "Did you mean steps?"),
        (f"{MINE} env.kwargs.size=4", "+env.kwargs.size=4"),
        (f"{MINE} +env.kwargs.sise=4", "sise"),
        ("env=gym env.id=CartPole-v1 featurizer=per_action", "per_action"),
        ("env=gym env.id=CartPole-v1 featurizer=one_hot", "one_hot"),
        ("featurizer=concat featurizer.parts=[identity,furier]", "Did you mean fourier?"),
        ("featurizer=concat featurizer.parts=identity", "featurizer.parts must be a list"),
        ("env.dim=1e5 algo=lsvi_ucb", " GB"),
        ("env=tree_lock env.bits=200 featurizer=conjunctions featurizer.depth=5", " GB"),
    ],
)
def test_refused_at_once_and_nothing_is_left(cli, typed, expected):
    assert expected in cli.refusal(*typed.split(), "hydra.run.dir=run")
    assert not Path("run").exists()


def test_cuda_without_a_gpu(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "Use device=cpu" in cli.refusal("device=cuda")


@pytest.mark.parametrize(
    ("launcher", "plugin", "package"),
    [
        ("cores", "joblib", "hydra-joblib-launcher"),
        ("joblib", "joblib", "hydra-joblib-launcher"),
        ("slurm", "submitit_slurm", "hydra-submitit-launcher"),
    ],
)
def test_a_missing_extra(cli, monkeypatch, launcher, plugin, package):
    cli.attempt("--cfg", "job")  # Hydra finds its plugins on first use.
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{plugin}.yaml")
    assert f"pip install {package}" in cli.refusal("-m", f"hydra/launcher={launcher}")


def test_a_folder_that_cannot_be_made(cli):
    Path("file").touch()
    assert "file/run" in cli.refusal("hydra.run.dir=file/run")


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("algo", ["poem", "lsvi_ucb"])
@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("+env.kwargs.nan=observation", "NaN or infinite observation at step 2"),
        ("+env.kwargs.nan=reward", "NaN or infinite reward at step 1"),
        (
            "featurizer=rotated +featurizer.broken=2",
            "NaN or infinite feature at step 2",
        ),
    ],
)
def test_values_that_are_not_finite_name_their_step(cli, algo, typed, expected):
    assert cli.attempt(*MINE.split(), f"algo={algo}", *typed.split(), cli.own_configs) == 1
    assert expected in cli.err.splitlines()[-1] and "Traceback" not in cli.err


@pytest.mark.parametrize("entry", ["override /algo: lsvi_ucb", "- algo: lsvi_ucb"])
def test_a_defaults_list_in_the_wrong_form(cli, entry):
    Path("conf/exp").mkdir(parents=True)
    Path("conf/exp/mine.yaml").write_text(f"defaults:\n  {entry}\n")
    assert "'- override /algo: " in cli.refusal("--config-dir", "conf", "+exp=mine")


def test_a_config_path_in_place_of_a_config_dir(cli):
    Path("config.yaml").write_text("seed: 1\n")
    assert "--config-dir" in cli.refusal(f"--config-path={Path.cwd()}")
