import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml

from torchlmdp import evaluate
from torchlmdp.cli import sweep

pytestmark = pytest.mark.usefixtures("undrawn_figures")


def threads(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_bytes())["threads"]


def test_joblib_workers_take_one_thread_and_match_a_single_run(cli):
    Path("conf/exp").mkdir(parents=True)
    Path("conf/exp/mine.yaml").write_text("# @package _global_\nseed: 5\n", encoding="utf-8-sig")
    settings = *cli.lock, "+exp=mine", "--config-dir", "conf"
    launcher = "hydra/launcher=cores", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=my sweep"
    done = cli.spawn("-m", *settings, "algo.share=0.5,7,0.3", *launcher)
    assert done.returncode == 1 and "#1 " in done.stderr and "algo.share must be" in done.stderr
    assert "Traceback" not in done.stderr
    assert threads("my sweep/0") == threads("my sweep/2") == 1
    cli.train(*settings, "algo.share=0.3")
    cli.assert_same_run("my sweep/2", "run")


def test_a_job_that_submitit_requeues_goes_on(cli, fuse):
    # Slurm sends this signal before it takes a job's node away.
    settings = *cli.corridor, fuse(100, int(signal.SIGUSR2))
    done = cli.spawn("-m", *settings, "hydra/launcher=slurm_local", "hydra.sweep.dir=sweep")
    assert done.returncode == 0, done.stderr
    assert "preempted" in "".join(log.read_text() for log in Path("sweep").rglob("*_log.*"))
    assert threads("sweep/0") == 1
    cli.train(*settings)
    cli.assert_same_run("sweep/0", "run")


def test_the_slurm_config_fits_submitit(cli):
    assert cli.attempt("hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher") == 0
    launcher = yaml.safe_load(cli.out)
    assert launcher["_target_"].endswith("SlurmLauncher") and launcher["max_num_timeout"] > 0


def test_a_stopped_sweep_goes_on_as_a_whole(cli, fuse):
    Path("conf/exp").mkdir(parents=True)
    Path("conf/exp/mine.yaml").write_text("algo: {share: 0.4}")
    settings = *cli.corridor, "+exp=mine", fuse(300, int(signal.SIGTERM)), "--config-dir", "conf"
    assert cli.attempt("-m", *settings, "seed=0,1,2", "hydra.sweep.dir=né") == 143
    assert cli.err.endswith(f"'resume={Path('né').resolve()}'\n")
    assert Path("né/1/checkpoint").exists() and not Path("né/2").exists()
    first = Path("né/0/result.json").read_bytes()

    Path("conf/exp/mine.yaml").write_text("algo: {share: 0.9}")
    assert "another sweep" in cli.refusal("-m", *settings, "seed=0,1,2", "hydra.sweep.dir=né")
    assert "another sweep" in cli.refusal("-m", *settings, "seed=7,8", "hydra.sweep.dir=né")
    assert "seed cannot change" in cli.refusal("resume=né", "seed=3")
    assert cli.attempt("resume=né", "threads=1") == 0
    assert "torchlmdp.report" in cli.out
    assert Path("né/0/result.json").read_bytes() == first and cli.result("né/2")["return"] == 1
    assert "share: 0.4" in Path("né/2/config.yaml").read_text()
    cli.train(*settings, "seed=1", "algo.share=0.4")
    cli.assert_same_run("né/1", "run")


def test_sweepers_get_the_final_return(cli, monkeypatch):
    returned = []

    def note(self, config, job_return, **_):
        returned.append(job_return.return_value)

    monkeypatch.setattr(sweep.SweepNotices, "on_job_end", note)
    assert cli.attempt("-m", *cli.corridor, "+env.kwargs.prize=2,5", "hydra.sweep.dir=sweep") == 0
    assert returned == pytest.approx([2, 5])
    assert b"env.kwargs.prize" in min(Path("sweep/0").rglob("*tfevents*")).read_bytes()


def test_a_refused_sweep_frees_its_folder_and_a_finished_one_needs_no_checkpoints(cli):
    sweep = "-m", *cli.corridor, "seed=0,1", "hydra.run.dir=sweep"
    assert cli.attempt(*sweep, "algo.share=7") == 1
    assert cli.attempt(*sweep) == 0, cli.err
    result = cli.result("sweep/0")
    shutil.rmtree("sweep/0/checkpoint")
    assert cli.attempt("resume=sweep") == cli.attempt("resume=sweep/0") == 0, cli.err
    assert cli.result("sweep/0") == result
    assert cli.call(evaluate.main, "sweep") == 1 and "holds a sweep" in cli.err
    Path("sweep/multirun.yaml").write_text("")
    assert "multirun.yaml is damaged" in cli.refusal("resume=sweep")


def test_stopping_a_slurm_sweep_says_how_to_cancel_its_jobs(cli, monkeypatch):
    def submit_and_be_stopped(*_, **__):
        for job in ("4711", "4711_0", "4711_1"):
            Path("sweep/.submitit", job).mkdir(parents=True)
        signal.raise_signal(signal.SIGINT)

    cli.attempt("--cfg", "job")  # Hydra loads its plugins anew on first use.
    plugin = sys.modules["hydra_plugins.hydra_submitit_launcher.submitit_launcher"]
    monkeypatch.setattr(plugin.SlurmLauncher, "launch", submit_and_be_stopped)
    assert cli.attempt("-m", "seed=0,1", "hydra/launcher=slurm", "hydra.sweep.dir=sweep") == 130
    assert "scancel 4711\n" in cli.err
