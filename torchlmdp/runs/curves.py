"""A run's curves: what its learner reports, and its policy's return on separate episodes."""

import math
from dataclasses import dataclass, field
from typing import Any

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.envs.base import Environment
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.evaluation.returns import Measurement, measure
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.runs.dashboard import ENV_STEPS, EPISODES, HORIZON, Dashboard

_POINTS = 8  # Evaluations over the budget, the final one included.
_EARLY_POINTS = 6  # Before the first eighth.
_EARLIEST = 20  # Episodes of learning before an early point.
_CHEAP_STEPS = 1000  # What a point may always cost.
_REGRET_POINTS = 50  # In result.json.
_LEAST_UNIFORM_EPISODES = 30


def default_eval_episodes(env: Environment) -> int:
    """1,000 episodes, or as few as 100 when they are long."""
    return max(100, min(1000, 100_000 // env.spec.horizon))


@dataclass
class Tally:
    """Every checkpoint stores these fields by name."""

    seconds: float = 0.0
    eval_episodes: int = 0
    check_episodes: int = 0  # Those of `eval_episodes` that checked the environment.
    evaluations: int = -_EARLY_POINTS  # The last point of the curve: see `Curves.current_point`.
    explored: int = 0  # Steps of the horizon, over all passes.
    regret: float = 0.0
    return_curve: list[list[float]] = field(default_factory=list)
    steps_curve: list[list[float]] = field(default_factory=list)
    regret_curve: list[list[float]] = field(default_factory=list)
    dashboard: dict[str, Any] = field(default_factory=dict)
    coverage: list[float] = field(default_factory=list)
    spaces: dict[str, str] = field(default_factory=dict)


@dataclass
class Curves:
    """Writes each point to `tally` and to `dashboard`. `monitor` wraps `env` for the learner."""

    env: Environment
    monitor: Monitor
    algorithm: Algorithm
    tally: Tally
    dashboard: Dashboard
    config: dict[str, Any]

    def __post_init__(self) -> None:
        self.optimal = optimal_return(self.env)
        self._final_episodes = self.config["eval_episodes"] or default_eval_episodes(self.env)
        self._checks_counted = 0

    def log(self, progress: Progress) -> None:
        """Record a learner's report, and evaluate its policy if a point is due."""
        monitor, tally, dashboard = self.monitor, self.tally, self.dashboard
        dashboard.scalars(progress.scalars, dashboard.unit)
        dashboard.histograms(progress.histograms)
        if (rollout := progress.whole_episodes) is not None:
            dashboard.episodes(rollout)
            if (regret := monitor.regret()) is not None:
                self._add_regret(regret)
            elif self.optimal is not None:
                self._add_regret(float((self.optimal - rollout.returns[~rollout.cut]).sum()))
        if progress.step is not None:
            reached = monitor.coverage(progress.step)
            tally.coverage += [] if reached is None else [reached]
            # A second pass over the horizon goes on along the same axis.
            position = max(progress.step, tally.explored)
            dashboard.scalars(
                progress.by_step | {"cover/true_coverage": reached}, HORIZON, position
            )
            tally.explored = position + 1
        monitor.clear()
        if tally.evaluations < (point := self.current_point()) < _POINTS:
            tally.evaluations = point
            measured = self._measure(self.algorithm.draft_policy, self._point_episodes(point))
            self.add_return(measured.value)
            dashboard.cover()
        self.count_checks()
        dashboard.flush()

    def count_checks(self) -> None:
        """Tally the episodes that checked the environment. Each resume plays some more."""
        played = self.env.check_episodes if isinstance(self.env, GymEnvironment) else 0
        self.tally.check_episodes += played - self._checks_counted
        self.tally.eval_episodes += played - self._checks_counted
        self._checks_counted = played

    def current_point(self) -> int:
        """From 1 for each eighth of the budget, and down from 0 for the halvings before that."""
        sampler = self.algorithm.sampler
        if (eighths := _POINTS * sampler.spent) >= 1:
            return int(eighths)
        return (
            -_EARLY_POINTS if sampler.episodes < _EARLIEST else math.floor(math.log2(2 * eighths))
        )

    def evaluate_final(self, policy: Policy) -> tuple[Measurement, Measurement]:
        """The return of the final policy, which ends the curve, and that of uniform play."""
        self.tally.evaluations = _POINTS
        final = self._measure(policy, self._final_episodes)
        self.add_return(final.value)
        self.tally.evaluations += 1
        episodes = max(_LEAST_UNIFORM_EPISODES, self._final_episodes // 10)
        return final, self._measure(UniformPolicy(self.env.spec), episodes)

    def add_return(self, value: float) -> None:
        """Put a return on the curve, at the episodes and steps that are spent."""
        sampler, tally = self.algorithm.sampler, self.tally
        for curve, at in (tally.return_curve, sampler.episodes), (tally.steps_curve, sampler.steps):
            curve[:] = [*(point for point in curve if point[0] < at), [at, value]]
        gap = None if self.optimal is None else round(self.optimal - value, 12)
        values = {"eval/return": value, "eval/optimal_return": self.optimal, "eval/gap": gap}
        self.dashboard.scalars(values, EPISODES)
        if sampler.most_steps is not None:
            self.dashboard.scalars({"eval/return_by_steps": value}, ENV_STEPS)

    def evaluation_seed(self) -> int:
        """Each evaluation has its own stream, apart from the learner's."""
        return (self.config["seed"] + 1_000_003 * (max(self.tally.evaluations, 0) + 1)) % 2**32

    def _point_episodes(self, point: int) -> int:
        """A small share of the final evaluation's, and fewer where they would outweigh learning."""
        sampler = self.algorithm.sampler
        cheap = _CHEAP_STEPS * sampler.episodes // max(sampler.steps, 1)
        affordable = max(cheap, sampler.budget // (2 * _POINTS))
        return max(1, min(affordable, self._final_episodes // (12 if point > 0 else 50)))

    def _add_regret(self, regret: float) -> None:
        sampler, tally = self.algorithm.sampler, self.tally
        tally.regret += regret
        curve = tally.regret_curve
        if len(curve) > 1 and curve[-1][0] - curve[-2][0] < sampler.budget / _REGRET_POINTS:
            curve.pop()
        curve.append([sampler.episodes, tally.regret])
        self.dashboard.scalars({"train/regret": tally.regret}, self.dashboard.unit)

    def _measure(self, policy: Policy, episodes: int) -> Measurement:
        measured = measure(self.env, policy, episodes, self.evaluation_seed())
        self.tally.eval_episodes += measured.episodes
        return measured
