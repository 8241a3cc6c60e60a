"""The loop that drives a `Learner` with an environment, within a budget."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.explorer import Explorer
from torchlmdp.algorithms.learner import Learner
from torchlmdp.algorithms.scout import Scout
from torchlmdp.data.sampler import Rollout
from torchlmdp.memory import require_memory
from torchlmdp.migrations import current_state
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Report


class LSVI(Algorithm):
    """Plays a batch, observes it and updates, until the budget is spent.

    Subclasses are presets: each makes a learner, and hands it to `_drive`.
    """

    _paced, _lists_actions = True, False

    def _drive(self, learner: Learner) -> None:
        self.learner, self.dataset = learner, learner.dataset
        self._scout = Scout(learner, self.sampler)
        steps = self.sampler.most_steps
        if steps is not None and self.sampler.budget * self.spec.horizon >= steps:
            self._require_storage(steps)

    def run(self) -> Iterator[Progress]:
        while self.sampler.remaining:
            if self._scout.due():
                yield self._scout.play()
                continue
            rollout = self._play()
            self.learner.observe(rollout, self.sampler.uncut(rollout))
            self._require_storage(self._expected_steps())
            self.learner.schedule.spent = self.sampler.spent
            yield replace(self.learner.update(), whole_episodes=rollout)

    def _play(self) -> Rollout:
        """One batch. A plan may loop until it is cut, so under a limit on steps it starts small."""
        sampler, behaviour = self.sampler, self.learner.behaviour
        episodes, steps = self.learner.round.size
        if sampler.most_steps is None:
            return sampler.rollout(behaviour, min(episodes, sampler.remaining))
        if (stop := self.learner.round.stop) is not None and sampler.remaining > 1:
            count = max(1, min(round(steps / stop), sampler.remaining - 1))
            return sampler.rollout(behaviour, count, stop=stop)
        played, count, first = [], 0, sampler.steps
        size = max(1, min(episodes, int(min(steps, sampler.most_steps) // self.spec.horizon)))
        while size > 0 and sampler.remaining:
            played.append(sampler.rollout(behaviour, min(size, sampler.remaining)))
            count += len(played[-1].returns)
            affordable = min(episodes, count * steps / (sampler.steps - first))
            size = min(4 * size, math.floor(affordable) - count)
        return Rollout.joined(played)

    def _expected_steps(self) -> float:
        # Without a time limit, the first episodes can be a hundred times as long as later ones.
        unknown = self.spec.open_ended and self.sampler.most_steps is None
        return self.sampler.steps / (0.5 if unknown else self.sampler.spent)

    def _require_storage(self, steps: float) -> None:
        """Refuse a budget if so many steps would not fit, judging by what is stored so far."""
        dataset = self.dataset
        stored = dataset.nbytes / dataset.transitions if dataset.chunks else dataset.LEAST_BYTES
        require_memory(
            steps * stored + self.learner.representation.planning_bytes(steps),
            f"Learning from {self.sampler.limit}",
            "Lower the budget, or make the observations, the features or the actions fewer.",
        )

    @property
    def policy(self) -> ValuePolicy:
        return self.learner.policy

    @property
    def explorer(self) -> Explorer | None:
        """What explores by covers, if the reward gave no lead."""
        return self._scout.explorer

    def selected(self) -> dict[int, list[str]]:
        return self._report.selected

    def kept_inputs(self) -> dict[str, str]:
        return self._report.kept_inputs

    def choices(self) -> list[str]:
        covered = ["The reward gave no lead, so it explored by covers."] * bool(self.explorer)
        return super().choices() + self._report.choices + covered

    def warnings(self) -> list[str]:
        found, scale = super().warnings(), self.learner.scale
        if not found and self.sampler.episodes > 1 and scale.worst_return == scale.best_return:
            found = [
                f"Every episode returned {scale.best_return:g}. If the task allows another "
                "return, exploration has not found it: raise episodes, or give finer features.",
            ]
        return found + self._report.warnings

    @property
    def _report(self) -> Report:
        return self.learner.representation.report(self.dataset)

    def state_dict(self) -> dict[str, Any]:
        return self._common_state() | self.learner.state() | {"scout": self._scout.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        self._load_common_state(state)
        self.learner.schedule.spent = self.sampler.spent
        self.learner.restore(state, self.featurizer, self.featurizer.device)
        if "scout" in state:  # Formats before 4 have none.
            self._scout.restore(state["scout"])
