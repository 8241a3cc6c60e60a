import errno
import os
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import filelock
import gymnasium
import pytest
import torch

import torchlmdp
from torchlmdp import evaluate
from torchlmdp.runs import storage, summary
from torchlmdp.runs.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("undrawn_figures")


def advice(text):
    """The words of the command that a message ends with."""
    return shlex.split(text.rpartition("python -m torchlmdp.train ")[2])


@pytest.mark.parametrize(
    ("number", "algo", "after"),
    [
        (signal.SIGINT, "poem", 60),
        (signal.SIGTERM, "lsvi_ucb", 110),
        (signal.SIGINT, "poem", 212),  # In the final evaluation.
    ],
)
def test_a_signal_saves_and_prints_a_command_that_goes_on(cli, fuse, number, algo, after):
    folder = "été 1 (Zoë's, 50%)"
    settings = *cli.corridor, f"algo={algo}", fuse(after, int(number))
    assert cli.attempt(*settings, f"hydra.run.dir={folder}") == 128 + number
    assert not Path(folder, "result.json").exists()
    assert cli.attempt(*advice(cli.err)) == 0
    cli.train(*settings, folder="unbroken")
    cli.assert_same_run(folder, "unbroken")
    assert not list(Path("outputs").iterdir())


def test_a_signal_to_the_whole_group_of_workers_saves_and_stops(cli):
    Path("fuse").write_text("40 group")
    Path("sitecustomize.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)"
    )
    settings = *cli.corridor, "algo=lsvi_ucb", "+env.kwargs.fuse=fuse", "env.workers=2"
    done = cli.spawn(*settings, "threads=1", "hydra.run.dir=run", start_new_session=True)
    assert done.returncode == 143 and "Traceback" not in done.stderr, done.stderr
    assert Checkpoint(Path("run")).load()[1]["sampler"]["episodes"] > 30
    assert cli.attempt(*advice(done.stderr), "env.workers=1") == 0
    assert cli.result("run")["return"] == 1


def test_sigkill(cli, fuse):
    settings = *cli.corridor, "threads=1", fuse(150, int(signal.SIGKILL))
    assert cli.spawn(*settings, "hydra.run.dir=killed").returncode == -signal.SIGKILL
    with pytest.raises(torchlmdp.InputError, match="resume=killed"):
        torchlmdp.load_policy("killed")
    assert cli.attempt("resume=killed") == 0
    cli.train(*settings)
    cli.assert_same_run("killed", "run")


def test_an_exception_in_the_environment(cli, fuse, eager_checkpoints):
    import my_module

    settings = *cli.corridor, "algo=lsvi_ucb", fuse(150, "raise")
    assert cli.attempt(*settings, "hydra.run.dir=broken") == 1
    assert "my_module.py" in cli.err and "ZeroDivisionError: the simulator fell over" in cli.err
    my_module.Corridor.episodes = 0
    assert cli.attempt(*advice(cli.err)) == 0
    assert my_module.Corridor.episodes < 150  # It went on, and did not start again.
    cli.train(*settings)
    cli.assert_same_run("broken", "run")


def test_a_disk_that_fills_at_any_write(cli, monkeypatch, eager_checkpoints):
    fsync, left = os.fsync, [0]

    def filling(descriptor):
        left[0] -= 1
        if left[0] == 0:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    cli.train(*cli.lock)
    writes = -left[0]
    assert writes >= 10
    for write in (2, 3, 5, 6, *range(writes - 2, writes + 1)):
        left[0] = write
        assert cli.attempt(*cli.lock, f"hydra.run.dir=full{write}") == 1
        assert f"No space left on device: '{Path.cwd()}/full{write}/" in cli.err
        assert not list(Path().rglob("*.partial"))
        assert cli.attempt(*advice(cli.err)) == 0
        cli.assert_same_run(f"full{write}", "run")


def test_a_run_is_never_overwritten_changed_or_shared(cli):
    cli.train(*cli.lock)
    stored = {file: file.read_bytes() for file in Path("run").rglob("*.*") if file.name != ".lock"}
    assert "resume=" in cli.refusal(*cli.lock, "seed=1", "hydra.run.dir=run")
    assert "episodes cannot change for POEM" in cli.refusal("resume=run", "episodes=900")
    assert "env.dim cannot change" in cli.refusal("resume=run", "env.dim=64")
    with filelock.FileLock("run/.lock"):
        assert "in use" in cli.refusal("resume=run")
    assert "exp cannot change" in cli.refusal("resume=run", "+exp=signed")
    assert cli.attempt("resume=run", "+exp=sparse", "env=sparse_lock", *cli.lock, "threads=1") == 0
    assert "Return " in cli.out
    assert all(file.read_bytes() == content for file, content in stored.items())

    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    assert "config.yaml" in cli.refusal(*cli.lock, "hydra.run.dir=mine")


def test_unusable_checkpoints_are_refused_by_name(cli):
    cli.train(*cli.lock)
    dataset, state = "checkpoint/experience-00000.pt", "checkpoint/state.pt"
    cases = [
        (state, lambda file: os.truncate(file, 900), "damaged"),
        (dataset, lambda file: file.write_bytes(b""), "damaged"),
        (dataset, Path.unlink, "does not exist"),
        (state, lambda file: torch.save({"format_version": 99}, file), "Upgrade"),
    ]
    for index, (name, spoil, reason) in enumerate(cases):
        spoil(shutil.copytree("run", Path(f"copy{index}")) / name)
        message = cli.refusal(f"resume=copy{index}")
        assert name in message and reason in message
    assert "does not exist" in cli.refusal("resume=nowhere")
    assert not Path("nowhere").exists()
    assert "holds no checkpoint" in cli.refusal("resume=.")


@pytest.mark.parametrize("name", ["policy.pt", "covers.pt", "result.json"])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: os.truncate(file, 200)])
def test_a_finished_runs_files_are_restored_from_its_checkpoint(cli, name, spoil):
    cli.train(*cli.corridor)
    spoil(shutil.copytree("run", Path("spoilt")) / name)
    shutil.copytree("spoilt", "bare", ignore=shutil.ignore_patterns("checkpoint"))
    assert cli.attempt("resume=spoilt") == 0
    cli.assert_same_run("spoilt", "run")
    assert torchlmdp.load_cover("spoilt", 2).steps == 2
    cli.refusal("resume=bare")


@pytest.mark.parametrize(
    ("change", "name"), [({"size": 4}, "observation space"), ({"actions": 3}, "action space")]
)
def test_a_resume_after_the_spaces_changed_is_refused(cli, fuse, monkeypatch, change, name):
    cli.attempt(*cli.corridor, fuse(60, int(signal.SIGINT)), "hydra.run.dir=run")
    monkeypatch.setattr(gymnasium.registry["MyEnv-v0"], "kwargs", change)
    assert f"{name} has changed" in cli.refusal("resume=run")


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_text_that_looks_like_an_interpolation_stays_text(cli, fuse, sweep):
    settings = *cli.corridor, fuse(60, int(signal.SIGINT)), r"+env.kwargs.nan='\${x}'"
    assert cli.attempt(*sweep, *settings, r"hydra.run.dir=c \${x}") == 130
    assert cli.attempt(*advice(cli.err), *([] if sweep else settings)) == 0, cli.err
    folder = Path("c ${x}", "0" if sweep else "")
    assert storage.read_config(folder)["env"]["kwargs"]["nan"] == "${x}"
    assert cli.call(evaluate.main, folder, "episodes=5") == 0 and "Return      1 " in cli.out


def test_a_file_system_without_locks(cli, monkeypatch):
    def unsupported(_):
        raise NotImplementedError("FileSystem does not appear to support flock")

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    assert cli.train(*cli.corridor)["return"] == 1 and "cannot be locked" in cli.err


def test_the_command_for_cmd_exe_has_double_quotes(monkeypatch):
    monkeypatch.setattr(summary, "sys", SimpleNamespace(platform="win32"))
    assert summary.resume_command(r"C:\my runs\1").endswith(r' "resume=C:\my runs\1"')


def test_a_nan_among_the_settings_is_no_edit(cli):
    cli.train(*cli.corridor, "+env.kwargs.nan=nan")
    assert cli.attempt("resume=run") == 0, cli.err


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_run_goes_on_with_other_workers(cli, fuse, sweep):
    settings = *cli.corridor, fuse(60, int(signal.SIGINT))
    assert cli.attempt(*sweep, *settings, "hydra.run.dir=stopped") == 130
    assert cli.attempt("resume=stopped", "env.workers=2") == 0, cli.err
    folder = Path("stopped", "0" if sweep else "")
    assert storage.read_config(folder)["env"]["workers"] == 2
    assert cli.attempt(f"resume={folder}", *settings) == 0, cli.err
    cli.train(*settings)
    cli.assert_same_run(folder, "run")


def test_workers_are_refused_where_the_environment_has_none(cli):
    cli.train(*cli.lock)
    assert "env.workers is not a setting" in cli.refusal("resume=run", "env.workers=2")
