import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import torchlmdp
from torchlmdp import train
from torchlmdp.cli.launch import launch

USER_CODE = Path(__file__).parent / "user_code"
ROOT = Path(__file__).parents[2]


class CommandLine:
    """Runs the commands inside this process, which spares importing torch for each."""

    lock = ("env.dim=32", "env.horizon=3", "env.actions=3", "episodes=300", "eval_episodes=50")
    corridor = (
        "env=gym",
        "env.id=my_module:MyEnv-v0",
        "env.horizon=3",
        "featurizer=identity",
        "episodes=200",
        "eval_episodes=20",
    )

    own_configs = f"--config-dir={USER_CODE / 'conf'}"

    def __init__(self, capsys):
        self._capsys = capsys
        self.out = self.err = ""

    def call(self, function, *arguments):
        """The exit status. What was printed is in `out` and `err`."""
        self._capsys.readouterr()
        try:
            function([str(argument) for argument in arguments])
            status, message = 0, ""
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        self.out, self.err = self._capsys.readouterr()
        self.err += message
        return status

    def attempt(self, *arguments):
        return self.call(lambda words: launch(train.main, words), *arguments)

    def train(self, *arguments, folder="run"):
        assert self.attempt(*arguments, f"hydra.run.dir={folder}") == 0, self.err
        return self.result(folder)

    def refusal(self, *arguments):
        assert self.attempt(*arguments) == 1
        assert self.err.startswith("Error: ") and len(self.err.splitlines()) <= 2, self.err
        return self.err

    @staticmethod
    def spawn(*arguments, **options):
        """Run `torchlmdp.train` in a process of its own."""
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, USER_CODE, Path.cwd()])),
            "OMP_NUM_THREADS": "2",
        }
        return subprocess.run(
            [sys.executable, "-m", "torchlmdp.train", *map(str, arguments)],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )

    @staticmethod
    def result(folder):
        return json.loads(Path(folder, "result.json").read_text())

    @staticmethod
    def events(folder):
        """Each tag's (position, value) pairs, as they lie in the files."""
        logged = {}
        for file in sorted(Path(folder).rglob("*tfevents*")):
            for event in LegacyEventFileLoader(str(file)).Load():
                for value in event.summary.value:
                    logged.setdefault(value.tag, []).append((event.step, value))
        return logged

    def assert_same_run(self, first, second):
        results = [self.result(folder) | {"seconds": 0} for folder in (first, second)]
        for result in results:  # Each process checks the environment again.
            result["eval_episodes"] -= result.pop("check_episodes")
        assert results[0] == results[1]
        states = [torchlmdp.load_policy(folder).state_dict() for folder in (first, second)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        curves = [
            {
                tag: [(position, value.simple_value) for position, value in points]
                for tag, points in self.events(folder).items()
            }
            for folder in (first, second)
        ]
        assert curves[0] == curves[1]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(USER_CODE)
    # Hydra's logging set-up would close the handlers, and so the streams, that pytest relies on.
    monkeypatch.setattr("logging.config.DictConfigurator.configure", lambda _: None)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        yield CommandLine(capsys)
    torch.set_num_threads(threads)


@pytest.fixture
def eager_checkpoints(monkeypatch):
    monkeypatch.setattr("torchlmdp.runs.run._CHECKPOINT_SECONDS", (0, 0))


@pytest.fixture
def fuse(cli):
    """Returns the override that makes the corridor go wrong after some episodes."""
    import my_module

    def light(after, trouble):
        my_module.Corridor.episodes = 0
        Path("fuse").write_text(f"{after} {trouble}")
        return "+env.kwargs.fuse=fuse"

    return light
