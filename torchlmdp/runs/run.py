"""Drives an algorithm, and keeps its run folder up to date."""

import json
import math
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from tqdm import tqdm

from torchlmdp import files
from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.lsvi import LSVI
from torchlmdp.envs.base import Environment
from torchlmdp.envs.copies import check_copies
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.evaluation.codes import sample_codes
from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.evaluation.gates import input_gates
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.evaluation.returns import Measurement, beats_uniform, cut_warnings, measure
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.runs import storage
from torchlmdp.runs.checkpoint import Checkpoint
from torchlmdp.runs.dashboard import ENV_STEPS, HORIZON, Dashboard
from torchlmdp.runs.lock import exclusive
from torchlmdp.runs.signals import StopSignals
from torchlmdp.runs.summary import (
    kept_lines,
    printable,
    result_lines,
    resume_command,
    selected_lines,
)

_CURVE_POINTS = 8  # Evaluations over the budget, the final one included.
_EARLY_POINTS = 6  # Before those, each at half the episodes of the next.
_EARLIEST = 20  # Episodes.
_REGRET_POINTS = 50  # In result.json.
_LEAST_UNIFORM_EPISODES = 30
_CHECKPOINT_SHARE = 0.02  # Of the run's time.
_CHECKPOINT_SECONDS = 1, 300  # The shortest and the longest wait between checkpoints.


@dataclass
class _Tally:
    """What a run counts beside the algorithm, kept in its checkpoint."""

    seconds: float = 0.0
    eval_episodes: int = 0
    check_episodes: int = 0
    evaluations: int = -_EARLY_POINTS  # The curve's last point, as `_curve_point` counts them.
    explored: int = 0
    regret: float = 0.0
    return_curve: list[list[float]] = field(default_factory=list)
    steps_curve: list[list[float]] = field(default_factory=list)
    regret_curve: list[list[float]] = field(default_factory=list)
    dashboard: dict[str, Any] = field(default_factory=dict)
    coverage: list[float] = field(default_factory=list)
    spaces: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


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
        self._tally = _Tally()
        self._final_episodes = config["eval_episodes"] or default_eval_episodes(env)
        self._signals = StopSignals(f"Stopped. To go on: {resume_command(folder)}")

    def execute(self, resume: bool, swept: Mapping[str, Any], show_bar: bool) -> dict[str, Any]:
        """Learn, evaluate and store; return the content of result.json."""
        with exclusive(self._folder), self._signals:
            if not resume:
                self._require_no_run()
                self._check_env()
                self._write_checkpoint()
            elif (result := self._restore()) is not None:
                return result
            self._started = time.perf_counter() - self._tally.seconds
            text = yaml.safe_dump(self._config, sort_keys=False, allow_unicode=True)
            files.write(self._folder / storage.CONFIG, text.encode())
            (self._folder / storage.RESULT).unlink(missing_ok=True)  # It is unfinished again.
            self._dashboard = Dashboard(self._folder, self._tally.dashboard, self._config, swept)
            with closing(self._dashboard):
                self._learn(show_bar)
                return self._finish()

    def _restore(self) -> dict[str, Any] | None:
        """Load the checkpoint, or return the result if there is nothing left to do."""
        if not self._checkpoint.exists():
            stored = storage.read_config(self._folder)
            require(
                all(self._config.get(key) == stored.get(key) for key in storage.BUDGETS),
                f"The budget cannot be raised, since {self._folder} no longer has its checkpoint.",
            )
            return storage.read_finished(self._folder)
        tally, state = self._checkpoint.load()
        stored = self._checkpoint.config()
        raised = [key for key in storage.BUDGETS if self._config.get(key) != stored.get(key)]
        if not raised:
            with suppress(InputError):  # What is missing or damaged is made again.
                return storage.read_finished(self._folder)
        require(
            not raised or isinstance(self._algorithm, LSVI),
            f"{' and '.join(raised)} cannot change for {type(self._algorithm).__name__}, which "
            "divides its budget in advance. Only the LSVI learners go on to a larger one. Keep the "
            "stored value, or start a new run.",
        )
        self._tally = _Tally(**tally)
        now = _spaces(self._env.spec)
        for name, then in self._tally.spaces.items():
            require(
                then == now[name],
                f"The environment's {name} has changed since the run started, from {then} to "
                f"{now[name]}. Restore the environment, or start a new run.",
            )
        self._algorithm.load_state_dict(state)
        if raised:
            self._tally.evaluations = self._curve_point()
        return None

    def _check_env(self) -> None:
        self._tally.spaces = _spaces(self._env.spec)
        if isinstance(self._env, GymEnvironment):
            self._tally.warnings = check_copies(self._env)
            self._tally.eval_episodes = self._tally.check_episodes = self._env.resets

    def _require_no_run(self) -> None:
        folder = self._folder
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

    def _learn(self, show_bar: bool) -> None:
        sampler, (shortest, longest) = self._algorithm.sampler, _CHECKPOINT_SECONDS
        due = time.perf_counter() + shortest
        # The default lock is a semaphore, which a killed worker would leak, with a warning.
        tqdm.set_lock(threading.RLock())
        unit = "episodes" if sampler.most_steps is None else "steps"
        with tqdm(
            total=sampler.most_steps or sampler.budget,
            initial=getattr(sampler, unit),
            unit=f" {unit}",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not show_bar,
        ) as bar:
            for progress in self._algorithm.run():
                self._log(progress)
                if curve := self._tally.return_curve:
                    bar.set_postfix_str(f"return {curve[-1][1]:.3g}", refresh=False)
                bar.update(getattr(sampler, unit) - bar.n)
                if self._signals.pending or time.perf_counter() > due:
                    wait = self._save() / _CHECKPOINT_SHARE
                    due = time.perf_counter() + min(max(wait, shortest), longest)
                if self._signals.pending:
                    bar.close()
                    self._signals.act()
        self._save()
        self._signals.deferring = False  # Nothing that follows changes the checkpoint.
        self._signals.act()

    def _log(self, progress: Progress) -> None:
        sampler, tally, dashboard = self._algorithm.sampler, self._tally, self._dashboard
        dashboard.scalars(progress.scalars, sampler.episodes)
        dashboard.histograms(progress.histograms, sampler.episodes)
        if progress.whole_episodes is not None:
            dashboard.episodes(progress.whole_episodes, sampler)
            regret, optimal = self._monitor.regret(), self._optimal
            if regret is None and optimal is not None:
                regret = float((optimal - progress.whole_episodes.returns).sum())
            if regret is not None:
                self._add_regret(regret)
        if progress.step is not None:
            reached = self._monitor.coverage(progress.step)
            tally.coverage += [] if reached is None else [reached]
            coverage = {"cover/true_coverage": reached}
            # A second pass over the horizon goes on along the same axis.
            position = max(progress.step, tally.explored)
            dashboard.scalars({**progress.by_step, **coverage}, position, HORIZON)
            tally.explored = position + 1
        self._monitor.clear()
        point = self._curve_point()
        if tally.evaluations < point < _CURVE_POINTS:
            self._add_curve_point(point)
        dashboard.flush()

    def _curve_point(self) -> int:
        """From 1 for each eighth of the budget, and down from 0 for the halvings before that."""
        sampler = self._algorithm.sampler
        if (eighths := _CURVE_POINTS * sampler.spent) >= 1:
            return int(eighths)
        return (
            -_EARLY_POINTS if sampler.episodes < _EARLIEST else math.floor(math.log2(2 * eighths))
        )

    def _add_curve_point(self, point: int) -> None:
        self._tally.evaluations = point
        episodes = self._final_episodes // (12 if point > 0 else 50)
        self._evaluate(self._algorithm.draft_policy, max(1, episodes))

    def _add_regret(self, regret: float) -> None:
        sampler, tally = self._algorithm.sampler, self._tally
        tally.regret += regret
        self._dashboard.scalars({"train/regret": tally.regret}, sampler.episodes)
        curve = tally.regret_curve
        if len(curve) > 1 and curve[-1][0] - curve[-2][0] < sampler.budget / _REGRET_POINTS:
            curve.pop()
        curve.append([sampler.episodes, tally.regret])

    def _evaluate(self, policy: Policy, episodes: int) -> Measurement:
        """Measure `policy`, and put its return on the curve."""
        measured = self._measure(policy, episodes)
        sampler, tally, value = self._algorithm.sampler, self._tally, measured.value
        for curve, at in (tally.return_curve, sampler.episodes), (tally.steps_curve, sampler.steps):
            curve[:] = [*(point for point in curve if point[0] < at), [at, value]]
        values = {"eval/return": value, "eval/optimal_return": self._optimal}
        gap = None if self._optimal is None else round(self._optimal - value, 12)
        self._dashboard.scalars(values | {"eval/gap": gap}, sampler.episodes)
        if sampler.most_steps is not None:
            self._dashboard.scalars({"eval/return_by_steps": value}, sampler.steps, ENV_STEPS)
        return measured

    def _measure(self, policy: Policy, episodes: int) -> Measurement:
        self._tally.eval_episodes += episodes
        return measure(self._env, policy, episodes, self._evaluation_seed())

    def _warnings(self, final: Measurement, uniform: Measurement) -> list[str]:
        env, found = self._env, [*self._tally.warnings, *self._algorithm.warnings()]
        if env.spec.num_actions > 1 and not beats_uniform(final, uniform, self._optimal):
            found.append(
                f"The policy is no better than uniform play, which earns {uniform.value:.4g}. "
                "Raise the budget, or choose another featurizer or algorithm."
            )
        own = env.warnings if isinstance(env, GymEnvironment) else []
        return [*found, *own, *cut_warnings(env, final.cut)]

    def _evaluation_seed(self) -> int:
        # Each evaluation has its own stream, apart from the learner's.
        return (self._config["seed"] + 1_000_003 * (max(self._tally.evaluations, 0) + 1)) % 2**32

    def _finish(self) -> dict[str, Any]:
        algorithm, tally, dashboard = self._algorithm, self._tally, self._dashboard
        policy, episodes = algorithm.policy, algorithm.sampler.episodes
        if covers := algorithm.covers():
            storage.save_covers(covers, self._folder)
        storage.save_policy(policy, self._folder)
        tally.evaluations = _CURVE_POINTS
        final = self._evaluate(policy, self._final_episodes)
        tally.evaluations += 1
        few = max(_LEAST_UNIFORM_EPISODES, self._final_episodes // 10)
        uniform = self._measure(UniformPolicy(self._env.spec), few)
        # With the curve's seven tenths and uniform play's one, 1,000 episodes stay within 2,000.
        most = min(self._final_episodes * 3 // 10, 180)
        samples, spent = sample_codes(self._env, algorithm, most, self._evaluation_seed())
        dashboard.codes(samples, episodes)
        selected = {str(step): names for step, names in algorithm.selected().items()}
        rules, gates = algorithm.rules(), input_gates(algorithm.featurizer)
        ranked = sorted(filter(gates.get, gates), key=lambda name: -gates[name])
        kept = {name: f"the penalty left its gate open, at {gates[name]:.2g}" for name in ranked}
        result: dict[str, Any] = {
            "format_version": files.FORMAT_VERSION,
            "return": final.value,
            "optimal_return": self._optimal,
            "uniform_return": uniform.value,
            "episodes": episodes,
            "steps": algorithm.sampler.steps,
            "eval_episodes": tally.eval_episodes + spent,
            "check_episodes": tally.check_episodes,
            "seconds": time.perf_counter() - self._started,
            "warnings": self._warnings(final, uniform),
            "covers": len(covers),
            "selected_features": selected,
            "kept_inputs": kept | algorithm.kept_inputs(),
            "choices": [*filter(None, [self._config.get("auto")]), *algorithm.choices()],
            "rules": rules,
            "return_curve": tally.return_curve,
            "return_curve_by_steps": tally.steps_curve,
            "regret_curve": tally.regret_curve,
        }
        if selected:
            lines = ["The features that the final policy reads", *selected_lines(selected)]
            dashboard.text("features/selected", lines, episodes)
        if inputs := kept_lines(result):
            total = f"{len(inputs):,}{f' of {len(gates):,}' if gates else ''} inputs were kept"
            dashboard.text("features/kept_inputs", [total, *inputs], episodes)
        dashboard.figures(result, tally.coverage, gates)
        dashboard.text("choices", map(printable, result["choices"]), episodes)
        dashboard.text("features/rules", map(printable, rules), episodes)
        dashboard.text("result", result_lines(result), episodes)
        dashboard.flush()
        # This file marks the run as finished, so it comes last.
        files.write(self._folder / storage.RESULT, json.dumps(result, indent=2).encode())
        return result

    @cached_property
    def _optimal(self) -> float | None:
        return optimal_return(self._env)

    def _save(self) -> float:
        """Write a checkpoint, and return the seconds that took."""
        before = time.perf_counter()
        self._tally.seconds = before - self._started
        self._tally.dashboard = self._dashboard.state()
        self._write_checkpoint()
        return time.perf_counter() - before

    def _write_checkpoint(self) -> None:
        self._checkpoint.save(self._config, asdict(self._tally), self._algorithm.state_dict())


def default_eval_episodes(env: Environment) -> int:
    """1,000 episodes, or as few as 100 when they are long."""
    return max(100, min(1000, 100_000 // env.spec.horizon))


def _spaces(spec: EnvSpec) -> dict[str, str]:
    """What must stay the same for a run's experience to keep its meaning."""
    seen = spec.observation
    layout = [seen.low.tolist(), seen.high.tolist(), [*map(list, seen.paths)], [*seen.sizes]]
    actions = spec.own_actions(torch.arange(spec.num_actions)).tolist()
    return {
        "observation space": f"{list(seen.shape)} of {seen.dtype}, with bounds and keys of "
        f"checksum {zlib.crc32(repr(layout).encode()):x}",
        "action space": f"{len(actions)} actions, from {actions[0]} to {actions[-1]}",
        "horizon": str(spec.horizon),
        "action mask": "present" if spec.masked else "absent",
    }
