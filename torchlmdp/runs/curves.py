"""A run's curves: what its learner reports, and its policy's return on separate episodes."""

import math

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.envs.base import Environment
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.evaluation.returns import Measurement, measure
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.runs.dashboard import ENV_STEPS, HORIZON, Dashboard
from torchlmdp.runs.tally import EARLY_POINTS, Tally

_POINTS = 8  # Evaluations over the budget, the final one included.
_EARLIEST = 20  # Episodes of learning before an early point.
_CHEAP_STEPS = 1000  # What a point may always cost.
_REGRET_POINTS = 50  # In result.json.
_LEAST_UNIFORM_EPISODES = 30


def default_eval_episodes(env: Environment) -> int:
    """1,000 episodes, or as few as 100 when they are long."""
    return max(100, min(1000, 100_000 // env.spec.horizon))


class Curves:
    """Writes each point to `tally` and to `dashboard`. `monitor` wraps `env` for the learner."""

    def __init__(
        self,
        env: Environment,
        monitor: Monitor,
        algorithm: Algorithm,
        tally: Tally,
        dashboard: Dashboard,
        eval_episodes: int | None,
        seed: int,
    ) -> None:
        self._env, self._monitor, self._algorithm = env, monitor, algorithm
        self._tally, self._dashboard, self._seed = tally, dashboard, seed
        self._final_episodes = eval_episodes or default_eval_episodes(env)
        self.optimal = optimal_return(env)
        self._checks_counted = 0

    def log(self, progress: Progress) -> None:
        """Record a learner's report, and evaluate its policy if a point is due."""
        sampler, tally, dashboard = self._algorithm.sampler, self._tally, self._dashboard
        spent = dashboard.position(sampler.episodes, sampler.steps)
        dashboard.scalars(progress.scalars, spent, dashboard.unit)
        dashboard.histograms(progress.histograms, spent)
        if (rollout := progress.whole_episodes) is not None:
            whole = self._monitor.whole(len(rollout.returns))
            dashboard.episodes(rollout, whole, sampler)
            regret = self._monitor.regret()
            if regret is None and self.optimal is not None:
                regret = float((self.optimal - rollout.returns[whole]).sum())
            if regret is not None:
                self._add_regret(regret)
                dashboard.scalars({"train/regret": tally.regret}, spent, dashboard.unit)
        if progress.step is not None:
            reached = self._monitor.coverage(progress.step)
            tally.coverage += [] if reached is None else [reached]
            coverage = {"cover/true_coverage": reached}
            # A second pass over the horizon goes on along the same axis.
            position = max(progress.step, tally.explored)
            dashboard.scalars({**progress.by_step, **coverage}, position, HORIZON)
            tally.explored = position + 1
        self._monitor.clear()
        if tally.evaluations < (point := self.current_point()) < _POINTS:
            tally.evaluations = point
            measured = self._measure(self._algorithm.draft_policy, self._point_episodes(point))
            self.add_return(measured.value)
            self._dashboard.cover(self._algorithm)
        self.count_checks()
        dashboard.flush()

    def count_checks(self) -> None:
        """Tally the episodes that checked the environment. Each resume plays some more."""
        played = self._env.check_episodes if isinstance(self._env, GymEnvironment) else 0
        self._tally.check_episodes += played - self._checks_counted
        self._tally.eval_episodes += played - self._checks_counted
        self._checks_counted = played

    def current_point(self) -> int:
        """From 1 for each eighth of the budget, and down from 0 for the halvings before that."""
        sampler = self._algorithm.sampler
        if (eighths := _POINTS * sampler.spent) >= 1:
            return int(eighths)
        return -EARLY_POINTS if sampler.episodes < _EARLIEST else math.floor(math.log2(2 * eighths))

    def evaluate_final(self, policy: Policy) -> tuple[Measurement, Measurement]:
        """The return of the final policy, which ends the curve, and that of uniform play."""
        self._tally.evaluations = _POINTS
        final = self._measure(policy, self._final_episodes)
        self.add_return(final.value)
        self._tally.evaluations += 1
        episodes = max(_LEAST_UNIFORM_EPISODES, self._final_episodes // 10)
        return final, self._measure(UniformPolicy(self._env.spec), episodes)

    def add_return(self, value: float) -> None:
        """Put a return on the curve, at the episodes and steps that are spent."""
        sampler, tally = self._algorithm.sampler, self._tally
        for curve, at in (tally.return_curve, sampler.episodes), (tally.steps_curve, sampler.steps):
            curve[:] = [*(point for point in curve if point[0] < at), [at, value]]
        values = {"eval/return": value, "eval/optimal_return": self.optimal}
        gap = None if self.optimal is None else round(self.optimal - value, 12)
        self._dashboard.scalars(values | {"eval/gap": gap}, sampler.episodes)
        if sampler.most_steps is not None:
            self._dashboard.scalars({"eval/return_by_steps": value}, sampler.steps, ENV_STEPS)

    def evaluation_seed(self) -> int:
        """Each evaluation has its own stream, apart from the learner's."""
        return (self._seed + 1_000_003 * (max(self._tally.evaluations, 0) + 1)) % 2**32

    def _point_episodes(self, point: int) -> int:
        """A small share of the final evaluation's, and fewer where they would outweigh learning."""
        sampler = self._algorithm.sampler
        cheap = _CHEAP_STEPS * sampler.episodes // max(sampler.steps, 1)
        affordable = max(cheap, sampler.budget // (2 * _POINTS))
        return max(1, min(affordable, self._final_episodes // (12 if point > 0 else 50)))

    def _add_regret(self, regret: float) -> None:
        sampler, tally = self._algorithm.sampler, self._tally
        tally.regret += regret
        curve = tally.regret_curve
        if len(curve) > 1 and curve[-1][0] - curve[-2][0] < sampler.budget / _REGRET_POINTS:
            curve.pop()
        curve.append([sampler.episodes, tally.regret])

    def _measure(self, policy: Policy, episodes: int) -> Measurement:
        measured = measure(self._env, policy, episodes, self.evaluation_seed())
        self._tally.eval_episodes += measured.episodes
        return measured
