"""The contract of an algorithm."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchlmdp.algorithms.rules import decision_lists
from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Rollout, Sampler
from torchlmdp.envs.actions import MOST_COMBINATIONS
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.errors import checked_seed, require, whole
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.features.declared import require_reads
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.observed import indicators_of
from torchlmdp.files import FORMAT_VERSION
from torchlmdp.memory import require_memory
from torchlmdp.policies.base import Policy, UniformPolicy


@dataclass(frozen=True)
class Progress:
    """What happened since the last report.

    `scalars` and `histograms` are plotted against episodes, and `by_step` against `step`, the step
    of the horizon that was just explored. `whole_episodes` holds the episodes that were played from
    their start to learn from. A budget in steps, or a task without a time limit, may cut some.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    whole_episodes: Rollout | None = None
    step: int | None = None
    by_step: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Tensor] = field(default_factory=dict)


class Algorithm(ABC):
    """Spends at most `episodes` episodes and `steps` steps of `env`. One of the two may be None.

    It computes on the featurizer's device. At each yield of `run`, `state_dict` captures all that
    is needed to go on: a fresh instance that loads it and runs ends with the same policy.
    """

    _one_head = False  # Whether one head serves all steps, so that no horizon is needed.
    _paced = False  # Whether it can do without knowing its number of episodes in advance.
    _lists_actions = True  # Whether it needs few enough actions to try each.
    _chosen_because: Sequence[str] = ()  # Set by `auto`.

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
    ) -> None:
        self.spec = spec_of(env)
        require(
            self._one_head or not self.spec.open_ended,
            f"horizon is needed, because the environment has no max_episode_steps and "
            f"{type(self).__name__} has a head for each step. Set env.horizon, or use +exp=auto.",
        )
        require(
            self.spec.terms is None or not self._lists_actions,
            f"{type(self).__name__} needs few actions, and those of a Box, or more than "
            f"{MOST_COMBINATIONS:,} combinations, are too many. Use +exp=auto or an LSVI "
            "algorithm, or offer a few actions with an action wrapper.",
        )
        self.featurizer = as_featurizer(featurizer, env.spec.num_actions).to(featurizer.device)
        require_reads(featurizer, self.spec.observation)
        self.generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        if episodes is not None or steps is None:
            episodes = whole("episodes", episodes)
        if steps is not None:
            steps = whole("steps", steps, 1 if self._one_head else self.spec.horizon)
            if not self._paced:
                episodes = min(episodes or steps, steps // self.spec.horizon)
        self.sampler = Sampler(env, episodes, self.generator, steps, cuts=self._one_head)
        self.dataset = Dataset()

    @abstractmethod
    def run(self) -> Iterator[Progress]:
        """Spend what is left of the budget."""

    @property
    @abstractmethod
    def policy(self) -> Policy:
        """A frozen snapshot of the best policy so far. Reading it does not affect the run."""

    @property
    def draft_policy(self) -> Policy:
        """A quicker `policy`, which may be worse, for the learning curve."""
        return self.policy

    def learn(self) -> Policy:
        """Run to the end, raise any `warnings()` as Python warnings, and return the policy."""
        for _ in self.run():
            pass
        for message in self.warnings():
            warnings.warn(message, stacklevel=2)
        return self.policy

    def selected(self) -> dict[int, list[str]]:
        """The names of the features in use at each step, for an algorithm that selects."""
        return {}

    def kept_inputs(self) -> dict[str, str]:
        """The name of each input that is in use, and why, for an algorithm that selects inputs."""
        return {}

    def choices(self) -> list[str]:
        """What the algorithm has decided for itself, in sentences."""
        return list(self._chosen_because)

    def rules(self) -> list[str]:
        """With conjunctions as features, the policy as a decision list for each step."""
        parts = [part for part in self.featurizer.modules() if isinstance(part, Conjunctions)]
        return (
            decision_lists(self.policy, parts[0], self.dataset)
            if parts and self.spec.terms is None
            else []
        )

    def covers(self) -> dict[int, Policy]:
        """A policy that explores each step, for an algorithm that builds covers."""
        return {}

    def codes(self, observations: Tensor, step: int) -> Tensor | None:
        """[B, c]: the learned features of the state, or None if the featurizer is fixed."""
        batch = observations.to(self.featurizer.device)
        codes = [part(batch, step).detach() for part in learned_parts(self.featurizer)]
        return torch.cat(codes, -1) if codes else None

    def warnings(self) -> list[str]:
        """Reasons to distrust the result, each with its remedy."""
        if not all(part.trained for part in learned_parts(self.featurizer)):
            return ["The featurizer had too few transitions to be trained. Raise episodes."]
        for part in grown_parts(self.featurizer):
            if len(part._held()) == part.width:
                return [f"All {part.width} conjunctions are taken. Raise featurizer.width."]
        chunks = self.dataset.chunks
        rewards = torch.cat([chunk.rewards for chunk in chunks]).unique() if chunks else []
        last = self.spec.horizon - 1
        early = any((chunk.ended & (chunk.steps < last)).any() for chunk in chunks)
        if len(rewards) != 1 or (early and rewards[0] != 0):  # Then lengths set the return.
            return []
        return [
            f"Every reward was {rewards[0]:g}. If the task has another, exploration has not found "
            "it: raise episodes, or give finer features.",
        ]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. Subclasses add their own keys."""
        return self._common_state() | {"experience": self.dataset.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_common_state(state)
        self.dataset.restore(state["experience"])

    def _common_state(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "sampler": self.sampler.state(),
            "featurizer": self.featurizer.state_dict(),
        }

    def _load_common_state(self, state: dict[str, Any]) -> None:
        self.sampler.restore(state["sampler"])
        self.featurizer.load_state_dict(state["featurizer"])

    def _require_fixed_features(self) -> None:
        parts: list[Any] = [*learned_parts(self.featurizer), *grown_parts(self.featurizer)]
        require(
            all(part.trained for part in parts),
            f"featurizer is untrained, and {type(self).__name__} trains none. Use fixed features, "
            "or an algorithm that does, such as algo=lsvi_discounted or algo=poem.",
        )

    def _require_room(self, frames: float, rows: float, visited_only: bool = False) -> None:
        """Refuse a job whose episodes each take so many observations and rows of features.

        With `visited_only`, the learner reads no indicators but those of the states that it met.
        """
        budget, featurizer = self.sampler.budget, self.featurizer
        narrow = visited_only and indicators_of(featurizer)
        width = min(featurizer.width, budget) if narrow else featurizer.width
        width += 2 * self.spec.num_actions  # A row's action values, in float64.
        require_memory(
            budget * (frames * self.spec.observation.stored_bytes + 4 * rows * width),
            f"episodes={budget} with {featurizer.dim:,} features",
            "Lower episodes, or use a featurizer with fewer features.",
        )

    def _calibrate(self) -> Rollout | None:
        """If the featurizer needs a scale, spend a few uniform episodes on it, and store them."""
        if self.featurizer.calibrated:
            return None
        episodes = min(20, max(1, self.sampler.remaining // 20))
        rollout = self.sampler.rollout(UniformPolicy(self.spec), episodes)
        self.dataset.add(rollout.chunks)
        seen = [
            x for chunk in rollout.chunks for x in (chunk.observations, chunk.next_observations)
        ]
        self.featurizer.calibrate(torch.cat(seen).to(self.featurizer.device))
        return rollout
