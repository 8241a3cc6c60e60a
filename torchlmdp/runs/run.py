"""Drives an algorithm from start or checkpoint to result, and keeps its run folder up to date."""

import json
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from errno import ENOLCK, ENOSYS, EOPNOTSUPP
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from torchlmdp import files
from torchlmdp.algorithms.base import Algorithm
from torchlmdp.envs.base import Environment
from torchlmdp.envs.gym import GymEnvironment, check_copies
from torchlmdp.errors import InputError, require
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.policies.base import Policy
from torchlmdp.runs import resumption, storage
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.curves import Curves, Tally
from torchlmdp.runs.dashboard import Dashboard
from torchlmdp.runs.result import final_result
from torchlmdp.runs.signals import StopSignals
from torchlmdp.runs.summary import dashboard_lines, resume_command

_CHECKPOINT_SHARE = 0.02  # Of the run's time.
_CHECKPOINT_SECONDS = 1, 300  # The shortest and the longest wait between checkpoints.


class Run:
    """`algorithm` learns from `monitor`; `env`, which that wraps, is used for evaluation."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        env: Environment,
        monitor: Monitor,
        algorithm: Algorithm,
    ) -> None:
        self._folder, self._config = folder, config
        self._env, self._monitor, self._algorithm = env, monitor, algorithm
        self._checkpoint = Checkpoint(folder)
        self._tally = Tally()
        self._signals = StopSignals(f"Stopped. To go on: {resume_command(folder)}")

    def execute(
        self, resume: bool, swept: Mapping[str, Any], show_bar: bool, show_address: bool
    ) -> dict[str, Any]:
        """Learn, evaluate and store; return the content of result.json."""
        folder, config = self._folder, self._config
        with _exclusive(folder), self._signals:
            stored = self._checkpoint.config() if resume else config
            changed = [key for key in storage.BUDGETS if config[key] != stored[key]]
            if resume and (result := self._result_if_done(changed)) is not None:
                return result
            with resumption.undone_if_refused(folder, config) if resume else nullcontext():
                if resume:
                    self._restore(stored, changed)
                else:
                    self._start()
                algorithm, tally = self._algorithm, self._tally
                self._started = time.perf_counter() - tally.seconds
                storage.write_config(folder, config)
                with closing(Dashboard(folder, algorithm, tally.dashboard, config, swept)) as board:
                    self._curves = Curves(self._env, self._monitor, algorithm, tally, board, config)
                    if changed:
                        self._adopt_budget()
                    if show_address:
                        print(dashboard_lines(folder), flush=True)
                    with self._bar(show_bar) as bar:
                        self._learn(bar)
                        result = self._finish()
                        self._show(bar)
                        bar.leave = True
                    return result

    def _start(self) -> None:
        folder, env, tally = self._folder, self._env, self._tally
        require(
            not self._checkpoint.exists(),
            f"hydra.run.dir {folder} already holds a run. Choose another folder, or go on with: "
            f"{resume_command(folder)}",
        )
        for name in (storage.RESULT, storage.POLICY, storage.COVERS, storage.CONFIG):
            require(
                not (folder / name).exists(),
                f"hydra.run.dir {folder} already holds {name}. Choose another folder.",
            )
        tally.spaces = resumption.describe_spaces(env.spec)
        if isinstance(env, GymEnvironment):
            check_copies(env)
        self._write_checkpoint()

    def _result_if_done(self, changed: list[str]) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            require(
                not changed,
                f"The budget cannot change, since {self._folder} no longer has its checkpoint.",
            )
            return storage.read_finished(self._folder)
        if storage.finished(self._folder) and not changed:
            self._checkpoint.load()  # Damage is reported while a copy may still exist.
            with suppress(InputError):  # What is missing or damaged is made again.
                return storage.read_finished(self._folder)
        return None

    def _restore(self, stored: dict[str, Any], changed: list[str]) -> None:
        """Load the checkpoint, whose `stored` config has other values of the `changed` budgets."""
        tally, state = self._checkpoint.load()
        tally.pop("warnings", None)  # Formats 1 to 3 stored this field.
        self._tally, sampler = Tally(**tally), self._algorithm.sampler
        resumption.require_same_spaces(self._tally.spaces, self._env.spec)
        if isinstance(self._env, GymEnvironment):
            self._env.require_same_task()
        if not changed:
            self._algorithm.load_state_dict(state)
            return
        resumption.load_with_new_budget(self._algorithm, state, self._config, changed)
        if storage.finished(self._folder):
            require(
                sampler.remaining,
                f"That budget allows no further episode: the run has spent episodes="
                f"{sampler.episodes} and steps={sampler.steps}. Raise each limit that it has.",
            )
            resumption.keep_finished(self._folder, stored, sampler.episodes)

    def _adopt_budget(self) -> None:
        """Space the curve's points for the new budget, and keep an earlier final evaluation."""
        tally = self._tally
        tally.evaluations = self._curves.current_point()
        with suppress(InputError):  # The run may never have had a result.
            earlier = storage.read_result(self._folder)
            latest = earlier["episodes"] == self._algorithm.sampler.episodes
            if latest and tally.eval_episodes < earlier["eval_episodes"]:
                self._started -= earlier["seconds"] - tally.seconds
                tally.eval_episodes = earlier["eval_episodes"]
                tally.check_episodes = earlier.get("check_episodes", 0)
                self._curves.add_return(earlier["return"])
        self._save()

    def _bar(self, shown: bool) -> tqdm:
        sampler = self._algorithm.sampler
        # The default lock is a semaphore, which a killed worker would leak, with a warning.
        tqdm.set_lock(threading.RLock())
        unit = "episodes" if sampler.most_steps is None else "steps"
        return tqdm(
            total=sampler.most_steps or sampler.budget,
            initial=getattr(sampler, unit),
            unit=f" {unit}",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not shown,
            leave=False,  # Or it would be drawn again below the message of a stop.
        )

    def _show(self, bar: tqdm) -> None:
        sampler = self._algorithm.sampler
        if curve := self._tally.return_curve:
            bar.set_postfix_str(f"return {curve[-1][1]:.3g}", refresh=False)
        bar.update((sampler.episodes if sampler.most_steps is None else sampler.steps) - bar.n)

    def _learn(self, bar: tqdm) -> None:
        shortest, longest = _CHECKPOINT_SECONDS
        due = time.perf_counter() + shortest
        for progress in self._algorithm.run():
            self._curves.log(progress)
            self._show(bar)
            if self._signals.pending or time.perf_counter() > due:
                wait = self._save() / _CHECKPOINT_SHARE
                due = time.perf_counter() + min(max(wait, shortest), longest)
                self._stop_if_asked(bar)
        self._save()
        self._signals.deferring = False  # Nothing that follows changes the checkpoint.
        self._stop_if_asked(bar)

    def _stop_if_asked(self, bar: tqdm) -> None:
        if self._signals.pending:
            bar.close()  # So that the message of the stop comes last.
            self._signals.act()

    def _finish(self) -> dict[str, Any]:
        folder, policy = self._folder, self._algorithm.policy
        # A first policy is stored at once. An earlier one stays as long as its result does.
        replacing = (folder / storage.UNFINISHED).exists()
        if not replacing:
            self._store(policy)
        self._tally.seconds = time.perf_counter() - self._started
        result = final_result(self._curves, policy)
        if replacing:
            self._store(policy)
        # These two mark the run as finished, so they come last.
        files.write(folder / storage.RESULT, json.dumps(result, indent=2).encode())
        (folder / storage.UNFINISHED).unlink(missing_ok=True)
        return result

    def _store(self, policy: Policy) -> None:
        if covers := self._algorithm.covers():
            storage.save_covers(covers, self._folder)
        storage.save_policy(policy, self._folder)

    def _save(self) -> float:
        """Write a checkpoint, and return the seconds that took."""
        before = time.perf_counter()
        self._tally.seconds = before - self._started
        self._tally.dashboard = self._curves.dashboard.state()
        self._write_checkpoint()
        return time.perf_counter() - before

    def _write_checkpoint(self) -> None:
        self._checkpoint.save(self._config, asdict(self._tally), self._algorithm.state_dict())


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{folder} is in use by a run that is still going. If none is, on any machine, "
            f"delete {lock.lock_file}."
        ) from None
    except (NotImplementedError, OSError) as error:
        if getattr(error, "errno", ENOSYS) not in (ENOLCK, ENOSYS, EOPNOTSUPP):
            raise
        print(f"{folder} cannot be locked. Keep any second process out of it.", file=sys.stderr)
    try:
        yield
    finally:
        lock.release()
