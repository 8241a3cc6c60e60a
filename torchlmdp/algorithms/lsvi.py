"""The round that the LSVI algorithms share: plan, play a batch, store it."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.data.sampler import Rollout
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.features.grown import GrownConjunctions, grown_parts
from torchlmdp.features.observed import indicators_of
from torchlmdp.features.scaled import ScaledEncoder
from torchlmdp.memory import require_memory
from torchlmdp.migrations import current_state
from torchlmdp.planning.batches import BatchSchedule
from torchlmdp.planning.bonuses import Estimate
from torchlmdp.planning.growth import grow_by_step, grow_for_dynamics, grow_pooled
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.stores import Store
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.selection.sequential import SHORT_HORIZON
from torchlmdp.training.encoders import train_encoders, training_figures

_RETRAIN_GROWTH = 2  # Learned encoders are trained again when the episodes multiply by this.
_WARM_UP = 0.1  # The share of the budget that untrained encoders get to see played uniformly.
_SAMPLED_ENTRIES = 2**22  # Of the stored observations, to check an encoder's scale against.


class LSVI(Algorithm):
    """Least-squares value iteration with bonuses. Subclasses say how to store, and how to plan.

    `self.experience` holds the raw transitions, and `_store` is derived from it.
    """

    _paced = True

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None,
        seed: int,
        steps: int | None,
        beta: float,
        ridge: float,
        growth: float,
        discount: float | None = None,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self.beta, self.ridge = number("beta", beta), number("ridge", ridge, above=True)
        self._batches = BatchSchedule(self.sampler, number("growth", growth))
        self._table: Any = indicators_of(self.featurizer)
        self._scale = RewardScale(self.spec.horizon, self.spec.reward_range, discount)
        self._rounds = self._rebuilt_from = self._trained_on = 0
        self._store = self._new_store()

    @abstractmethod
    def _new_store(self) -> Store:
        """An empty store. It refuses, before allocating them, caches that would not fit."""

    @abstractmethod
    def _explorer(self) -> tuple[Policy, dict[str, float]]:
        """The policy for the next batch, and the scalars of the planning behind it."""

    def run(self) -> Iterator[Progress]:
        if calibration := self._calibrate():
            self._scale.update(calibration)
            self._rebuild()
            yield Progress(whole_episodes=calibration)
        while self.sampler.remaining:
            self._rounds += 1
            progress, (scalars, histograms) = self._warm_up() or self._round(), self._train()
            yield replace(progress, scalars=progress.scalars | scalars, histograms=histograms)

    def _round(self) -> Progress:
        """Plan once, and play a batch."""
        policy, scalars = self._explorer() if self.dataset.pieces else (self._greedy([]), {})
        size = self._batches.size()
        rollout, fresh = self._play(policy, size)
        self._batches.update(size, fresh)
        return self._progress(scalars, rollout)

    def _play(self, policy: Policy, episodes: int) -> tuple[Rollout, float]:
        """Run and store episodes. Also returns the share of their information that is fresh."""
        rollout, first = self.sampler.rollout(policy, episodes), len(self.dataset.pieces)
        self.dataset.extend(rollout.pieces)
        self._scale.update(rollout)
        self._require_storage()
        if self._rescale_featurizer():
            self._rebuild()
            return rollout, 0.0
        before, alone = self._store.log_determinant(), self._add_from(first)
        return rollout, (self._store.log_determinant() - before) / alone if alone else 1.0

    def _progress(self, scalars: dict[str, float], rollout: Rollout) -> Progress:
        return Progress(scalars | {"lsvi/log_determinant": self._store.log_determinant()}, rollout)

    def _warm_up(self) -> Progress | None:
        """A bonus on untrained features soon stops exploring, before they could be learned."""
        if self._trained_on or self._features_ready:
            return None
        episodes = min(math.ceil(_WARM_UP * self.sampler.budget), self.sampler.remaining)
        return self._progress({}, self._play(UniformPolicy(self.spec), episodes)[0])

    def _train(self) -> tuple[dict[str, float], dict[str, Tensor]]:
        if self.sampler.episodes < _RETRAIN_GROWTH * self._trained_on:
            return {}, {}
        self._trained_on, actions = self.sampler.episodes, self.spec.num_actions
        paths = train_encoders(self.featurizer, self.dataset, actions, self.generator)
        for part in grown_parts(self.featurizer):
            self._grow(part)
        if paths or grown_parts(self.featurizer):
            self._rebuild()
        return training_figures(paths)

    def _grow(self, part: GrownConjunctions) -> None:
        dataset, actions = self.dataset, self.spec.num_actions
        if self._one_head or dataset.depth > SHORT_HORIZON:
            return grow_pooled(part, dataset, actions)
        grow_by_step(part, dataset, actions)
        for step in range(dataset.depth - 1):  # A bonus can seek only what the features show.
            grow_for_dynamics(part, StepData(dataset, self.featurizer, step))

    def _rescale_featurizer(self) -> bool:
        """Let encoders follow the data, whose range grows as the policy learns to go further."""
        encoders = [part for part in self.featurizer.modules() if isinstance(part, ScaledEncoder)]
        if not encoders:
            return False
        stride = 1 + self.sampler.steps * self.spec.observation.size // _SAMPLED_ENTRIES
        seen = torch.cat([x for piece in self.dataset.pieces for x in piece.frames.chunks(stride)])
        return any([encoder.rescale(seen.to(encoder.device)) for encoder in encoders])

    def _rebuild(self) -> None:
        """Recompute the cached features and Gram matrices. Call it when the features change."""
        self._rebuilt_from = len(self.dataset.pieces)
        self._replay()

    def _replay(self) -> None:
        """Repeat the last rebuild and each addition since, which gives the very same numbers."""
        self._store = self._new_store()
        self._store.add(range(self._rebuilt_from))
        self._add_from(self._rebuilt_from)

    def _add_from(self, first: int) -> float:
        pieces = range(first, len(self.dataset.pieces))
        return sum(self._store.add(range(index, index + 1)) for index in pieces)

    def _require_memory(self, heads: int, states: float) -> None:
        featurizer, width = self.featurizer, self.featurizer.width
        if self._table is not None:
            seen = min(width, self.sampler.budget * self.spec.horizon)
            needed, remedy = 48.0 * heads * seen * featurizer.blocks, "Use featurizer=fourier."
        else:
            rows = featurizer.num_actions // featurizer.blocks
            needed = (28 * heads + 24) * featurizer.blocks * width**2 + 4 * states * rows * width
            remedy = "Use fewer features, or +exp=auto or algo=poem, which select a few."
        require_memory(
            needed,
            f"featurizer has {featurizer.dim:,} features, so LSVI",
            remedy,
            featurizer.device,
        )

    def _greedy(
        self,
        heads: Sequence[nn.Module],
        *,
        frozen: bool = False,
        columns: Sequence[Tensor] | None = None,
    ) -> ValuePolicy:
        featurizer = self._table or self.featurizer
        if frozen:
            featurizer = copy.deepcopy(featurizer).requires_grad_(False).eval()
        return ValuePolicy(self.spec, featurizer, heads, columns, self._one_head)

    def warnings(self) -> list[str]:
        return super().warnings() or self._scale.warnings(self.sampler.episodes)

    def state_dict(self) -> dict[str, Any]:
        counters = [self._batches.wanted, self._rounds, self._rebuilt_from, self._trained_on]
        return super().state_dict() | {"scale": self._scale.state(), "counters": counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        super().load_state_dict(state)
        self._scale.restore(state["scale"])
        self._batches.wanted, self._rounds, self._rebuilt_from, self._trained_on = state["counters"]
        self._replay()


def plan_scalars(estimates: Iterable[Estimate]) -> dict[str, float]:
    """A plan's mean bonus and Bellman error, for the dashboard."""
    count, bonus, squares = torch.stack([each.sums() for each in estimates]).sum(0).tolist()
    return {"lsvi/bonus": bonus / count, "lsvi/bellman_error": (squares / count) ** 0.5}
