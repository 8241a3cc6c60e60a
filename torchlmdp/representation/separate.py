"""POEM's model of a task whose steps differ: each step is emulated from its transitions alone."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.heads.emulator import Emulator
from torchlmdp.heads.iteration import Bonus, Estimate, plan_backward
from torchlmdp.heads.values import fitted
from torchlmdp.matrices.checks import Backend
from torchlmdp.matrices.columns import slabs, with_intercept
from torchlmdp.planning.reach import EmulatedStep
from torchlmdp.planning.transition_ridge import TransitionRidge
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import linear_policy
from torchlmdp.training.encoders import next_state_summary


class _Regression(NamedTuple):
    chunks: int  # How many of the dataset's have been read.
    states: Tensor  # [m, A or 1, c]: the step's columns.
    regressor: TransitionRidge


class SeparateSteps:
    """Selects `columns` for each step, and fits that step's emulator on them.

    `featurizer` may go on learning. Covers read `frozen`, a copy in which each step's features stay
    as they were when that step was explored.
    """

    def __init__(
        self, spec: EnvSpec, featurizer: Featurizer, dataset: Dataset, backend: Backend
    ) -> None:
        self._spec, self._featurizer, self._dataset = spec, featurizer, dataset
        self._backend = backend
        self._moved: dict[int, Tensor] = {}  # The columns that earlier actions affect, by step.
        self._squares: Any = 0.0  # Of each next feature, summed over the steps explored.
        self.start_sweep()

    def start_sweep(self) -> None:
        """Take the features as they are now, to explore from the first step again."""
        self.frozen = copy.deepcopy(self._featurizer).eval()
        for encoder in learned_parts(self.frozen):
            encoder.unshare(self._spec.horizon)
        self.columns: dict[int, Tensor] = {}
        self._regressions: dict[int, _Regression] = {}

    def freeze(self, step: int) -> None:
        """Copy what the featurizer has learned for `step`.

        New conjunctions take empty columns, so the covers so far stay as they are.
        """
        frozen, featurizer = self.frozen, self._featurizer
        for copied, encoder in zip(learned_parts(frozen), learned_parts(featurizer), strict=True):
            copied.adopt(encoder, step)
        for grown, part in zip(grown_parts(frozen), grown_parts(featurizer), strict=True):
            grown._add(part._held())

    def assume(self, step: int, columns: list[int]) -> None:
        """Take `columns` for those of a step that was explored while the steps were pooled."""
        chosen = torch.tensor(columns, device=self.frozen.device)
        self.columns[step] = self._moved[step + 1] = chosen
        self._regressions.pop(step, None)

    def emulate(self, step: int, latest: int) -> EmulatedStep:
        """Select and emulate. The step's `latest` episodes went on to sample the next step too."""
        frozen, dataset = self.frozen, self._dataset
        moved = self._moved.get(step, self._no_columns)
        data, candidates = StepData(dataset, frozen, step).narrowed(moved)
        features, blocks = data.compact_features(), data.blocks
        # Learned and grown features were made to matter, and are not those of the step before.
        adaptive = learned_parts(frozen) or grown_parts(frozen)
        seeds = None if adaptive else candidates.places(moved)
        summary = next_state_summary(self._featurizer, dataset, step) if adaptive else None
        _, next_features, _, dynamics = data.dynamics(features, seeds, summary)
        width = next_features.shape[1]
        next_columns = torch.arange(width).to(moved) if adaptive else candidates.columns
        self._moved[step + 1] = next_columns[dynamics.moved]

        emulator = Emulator(features.shape[1], width, frozen.blocks, backend=self._backend)
        emulator.to(frozen.device)
        quality = emulator.emulate(dynamics, features, next_features, blocks, data.going)
        self.columns[step] = candidates.columns[emulator.columns]
        self._regressions.pop(step, None)

        regressions = [self._regression(each) for each in range(step + 1)]
        regressors = [each.regressor for each in regressions]
        vectors = emulator.vectors.T.unflatten(0, (frozen.blocks, -1))
        sampled = emulator(features[-latest:], None if blocks is None else blocks[-latest:])
        return EmulatedStep(
            emulator,
            quality,
            regressors,
            starts=None,
            arrivals=fitted(with_intercept(regressions[-1].states.double()), vectors),
            novelty=self._novelty(emulator.anchors, next_features, next_columns),
            sampled=sampled.mean(0).clamp(min=0),
            policy=partial(self._policy, regressors, vectors),
        )

    def draft_policy(self) -> Policy:
        """A plan for the stored rewards on the columns so far, which costs no selection."""
        regressors = []
        for step in range(self._dataset.depth):
            regressor = copy.copy(self._regression(step).regressor)
            regressor.rows = StepData(self._dataset, self.frozen, step).rows
            regressors.append(regressor)
        plan = list(plan_backward(regressors, Bonus()))[::-1]
        heads = [ridge.coefficients(x.fit) for ridge, x in zip(regressors, plan, strict=True)]
        return self._greedy(heads)

    def state(self) -> dict[str, Any]:
        """Everything but `frozen`, which is stored with the covers that share it."""
        return {"moved": dict(self._moved), "columns": dict(self.columns), "squares": self._squares}

    def restore(self, state: Mapping[str, Any], frozen: Featurizer) -> None:
        device = self._featurizer.device
        self.frozen, self._regressions = frozen.to(device), {}
        self._moved = {step: columns.to(device) for step, columns in state["moved"].items()}
        self.columns = {step: columns.to(device) for step, columns in state["columns"].items()}
        self._squares = torch.as_tensor(state["squares"]).to(device)

    def _novelty(self, anchors: Tensor, next_features: Tensor, columns: Tensor) -> Tensor:
        """[K]: each anchor's leverage under a diagonal Gram matrix of all steps' next features.

        For indicators that is one over the visits to the anchor's state.
        """
        squares = torch.cat([part.double().square().sum(0) for part in slabs(next_features)])
        total = squares.new_zeros(max(self.frozen.width, len(squares))) + self._squares
        self._squares = total.index_add(0, columns, squares)
        return (anchors.square() / self._squares[columns].clamp(min=1e-300)).sum(1)

    def _policy(
        self,
        regressors: list[TransitionRidge],
        vectors: Tensor,
        plan: list[Estimate],
        weights: Tensor,
    ) -> Policy:
        heads = [ridge.coefficients(x.fit) for ridge, x in zip(regressors, plan, strict=False)]
        return self._greedy([*heads, vectors @ weights])

    def _greedy(self, heads: list[Tensor]) -> Policy:
        columns = [self._columns_of(step) for step in range(len(heads))]
        return linear_policy(self._spec, self.frozen, columns, heads)

    def _columns_of(self, step: int) -> Tensor:
        return self.columns.get(step, self._no_columns)

    @property
    def _no_columns(self) -> Tensor:
        return torch.zeros(0, dtype=torch.long, device=self.frozen.device)

    def _regression(self, step: int) -> _Regression:
        """A step's regression on all its rows.

        Each chunk is featurized once and alone, so that a resumed run gets the very same numbers.
        """
        dataset, columns, actions = self._dataset, self._columns_of(step), self._spec.num_actions
        known, chunks = self._regressions.get(step), len(dataset.chunks)
        unread = range(known.chunks if known else 0, chunks)
        by_chunk = (StepData(dataset, self.frozen, step, range(i, i + 1)) for i in unread)
        added = [data.states(columns) for data in by_chunk if not data.empty]
        if known is not None and not added:
            self._regressions[step] = known._replace(chunks=chunks)
        else:
            states = torch.cat([known.states, *added] if known else added)
            data = StepData(dataset, self.frozen, step)
            rows = data.rows._replace(rewards=torch.zeros_like(data.rows.rewards))
            regressor = TransitionRidge(states, data.legal(), rows, actions, self.frozen.blocks)
            self._regressions[step] = _Regression(chunks, states, regressor)
        return self._regressions[step]
