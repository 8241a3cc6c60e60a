"""POEM's model of a task whose steps differ: each step is emulated from its transitions alone."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.emulator import Emulator, EmulatorQuality
from torchlmdp.heads.iteration import Bonus, Estimate, best_values, plan_backward
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.values import fitted
from torchlmdp.matrices.checks import Backend
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.planning.reach import occupancy
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import linear_policy
from torchlmdp.training.encoders import next_state_summary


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
        self.start_sweep()

    def start_sweep(self) -> None:
        """Take the features as they are now, to explore from the first step again."""
        self.frozen = copy.deepcopy(self._featurizer).eval()
        for encoder in learned_parts(self.frozen):
            encoder.unshare(self._spec.horizon)
        self.columns: dict[int, Tensor] = {}
        self._regressions: dict[int, tuple[int, Ridge]] = {}  # With the chunks that were read.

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

    def cover(
        self, step: int, latest: int, share: float, max_policies: int
    ) -> tuple[Cover[Policy], dict[str, float]]:
        """Emulate the step, and give each anchor `share` of the best probability that it can have.

        The step's `latest` episodes went on to sample the next step too. Also returns the
        emulator's figures.
        """
        emulator, quality, sampled = self._emulate(step, latest)
        *earlier, last = regressors = [self._regression(each) for each in range(step + 1)]
        vectors = emulator.vectors.T.unflatten(0, (self.frozen.blocks, -1))
        arrivals = fitted(with_intercept(last.states.double()), vectors)  # [m, A, K]

        def plan_for(payoffs: Tensor) -> list[Estimate]:
            values = best_values(payoffs, last.next_actions).clamp(0, 1)
            return list(plan_backward(earlier, Bonus(), values))[::-1]

        def planner(weights: Tensor) -> tuple[Policy, Tensor]:
            plan = plan_for(payoffs := arrivals @ weights)
            visits = occupancy(regressors, [*(x.action_values for x in plan), payoffs])[-1]
            reach = visits.flatten().double() @ arrivals.flatten(0, 1)
            return self._greedy(plan, vectors @ weights), reach

        first = plan_for(arrivals)[0].action_values if step else arrivals
        best = best_values(first, regressors[0].next_actions).clamp(0, 1).double().mean(0)
        # The cover works in the basis of the anchors, where E[φ] is the probability of each.
        greedy = GreedyCover(len(best), 1 / (1 + latest), max_policies).to(best.device)
        cover = greedy.fit(torch.eye(len(best)), planner, share * best, sampled)
        return cover, emulator_scalars(emulator, quality)

    def _emulate(self, step: int, latest: int) -> tuple[Emulator, EmulatorQuality, Tensor]:
        """Select and emulate. Also returns [K]: the `latest` episodes' share at each anchor."""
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
        sampled = emulator(features[-latest:], None if blocks is None else blocks[-latest:])
        return emulator, quality, sampled.mean(0)

    def draft_policy(self) -> Policy:
        """A plan for the stored rewards on the columns so far, which costs no selection."""
        regressors = []
        for step in range(self._dataset.depth):
            regressor = copy.copy(self._regression(step))
            regressor.rows = StepData(self._dataset, self.frozen, step).rows
            regressors.append(regressor)
        return self._greedy(list(plan_backward(regressors, Bonus()))[::-1])

    def state(self) -> dict[str, Any]:
        """Everything but `frozen`, which is stored with the covers that share it."""
        return {"moved": dict(self._moved), "columns": dict(self.columns)}

    def restore(self, state: Mapping[str, Any], frozen: Featurizer) -> None:
        device = self._featurizer.device
        self.frozen, self._regressions = frozen.to(device), {}
        self._moved = {step: columns.to(device) for step, columns in state["moved"].items()}
        self.columns = {step: columns.to(device) for step, columns in state["columns"].items()}

    def _greedy(self, plan: list[Estimate], *last: Tensor) -> Policy:
        """Greedy on the `plan`, and then on any `last` weights."""
        heads = [*(x.fit.regressor.coefficients(x.fit) for x in plan), *last]  # type: ignore[attr-defined]
        columns = [self.columns.get(step, self._no_columns) for step in range(len(heads))]
        return linear_policy(self._spec, self.frozen, columns, heads)

    @property
    def _no_columns(self) -> Tensor:
        return torch.zeros(0, dtype=torch.long, device=self.frozen.device)

    def _regression(self, step: int) -> Ridge:
        """A step's regression on all its rows, with no rewards.

        Each chunk is featurized once and alone, so that a resumed run gets the very same numbers.
        """
        dataset, columns = self._dataset, self.columns.get(step, self._no_columns)
        read, known = self._regressions.get(step, (0, None))
        unread = range(read, len(dataset.chunks))
        by_chunk = (StepData(dataset, self.frozen, step, range(i, i + 1)) for i in unread)
        added = [data.states(columns) for data in by_chunk if not data.empty]
        if added or known is None:
            data = StepData(dataset, self.frozen, step)
            data.rows = data.rows._replace(rewards=torch.zeros_like(data.rows.rewards))
            known = data.regressor(torch.cat([known.states, *added] if known else added))
        self._regressions[step] = len(dataset.chunks), known
        return known


def emulator_scalars(emulator: Emulator, quality: EmulatorQuality) -> dict[str, float]:
    return {
        "emulator/selected_features": len(emulator.columns),
        "emulator/l1_mass": quality.mass,
        "emulator/worst_negative": quality.worst_negative,
        "emulator/worst_error": quality.worst_error,
        "emulator/widening": quality.widening,
    }
