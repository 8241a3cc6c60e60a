"""For each step, the few of a featurizer's columns that matter there."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.columns import in_blocks, unit_columns, with_intercept
from torchlmdp.planning.exploration import SelectionOptimism
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Replan, Report, Update
from torchlmdp.representation.fixed import FixedFeatures, fixed_traits
from torchlmdp.selection.standardised import orthonormal
from torchlmdp.selection.stepwise import select

# Columns are selected again each time that the episodes multiply by one of these.
_SELECT_GROWTH = 1.05  # At the steps where exploration has just arrived.
_SWEEP_GROWTH = 1.25  # At all steps.


class SelectedColumns(FixedFeatures):
    """The columns that predict the reward, the next value, or what actions move.

    A step also keeps the columns that the step before it predicts, so that the bonus covers a state
    as soon as it can be recognised. A column that has been selected stays. `epsilon` is the share
    of uniform actions.
    """

    _stored: ClassVar[tuple[str, ...]] = (*FixedFeatures._stored, "_used", "_moved", "_selected_at")

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, float],
        featurizer: Featurizer,
        generator: torch.Generator,
        epsilon: float,
    ) -> None:
        visits = 2 * spec.num_actions * math.log(featurizer.dim + 1)
        traits = replace(
            fixed_traits(spec.horizon), exploration=SelectionOptimism(epsilon, visits=visits)
        )
        super().__init__(spec, traits.given(settings), featurizer, generator)
        self._used = [torch.zeros(0, dtype=torch.long, device=featurizer.device)] * spec.horizon
        self._moved: dict[int, Tensor] = {}  # The columns that earlier actions bear on, by step.
        self._selected_at = [0, 0]  # The episodes at the last selection, and at the last sweep.

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        update, episodes = super().update(dataset, replan), dataset.episodes
        selected_at, swept_at = self._selected_at
        if episodes >= max(_SELECT_GROWTH * selected_at, selected_at + 8):
            sweep, before = episodes >= _SWEEP_GROWTH * swept_at, sum(map(len, self._used))
            self._selected_at = [episodes, episodes if sweep else swept_at]
            self._select(dataset, replan, sweep)
            if sum(map(len, self._used)) > before:
                update.changed = True
                self._forget(len(dataset.chunks))
        update.scalars["lsvi/selected_features"] = sum(map(len, self._used)) / dataset.depth
        return update

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        return ValuePolicy(self.spec, super().policy(head, frozen).featurizer, head, self._used)

    def report(self, dataset: Dataset) -> Report:
        by_step = enumerate(self._used[: dataset.depth])
        return Report({step: [*map(self.featurizer.name, x.tolist())] for step, x in by_step})

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        device = self.featurizer.device
        self._used = [columns.to(device) for columns in self._used]
        self._moved = {step: columns.to(device) for step, columns in self._moved.items()}

    @property
    def _width(self) -> int:
        return max(map(len, self._used))

    def _columns(self, step: int | None) -> Tensor:
        return self._used[step or 0]

    def _select(self, dataset: Dataset, replan: Replan, sweep: bool) -> None:
        """Add to the columns of every step, or only of those where exploration has just arrived."""
        plan, self._used = replan(greedy=True), list(self._used)
        frontier = max((step for step, moved in self._moved.items() if len(moved)), default=0)
        for step in range(0 if sweep else max(0, frontier - 1), len(plan)):
            if min(map(len, self._used[step : step + 2])) < self.featurizer.width:
                values = plan[step + 1].state_values if step + 1 < len(plan) else None
                self._select_at(StepData(dataset, self.featurizer, step), values)
            if not sweep and step >= frontier and not len(self._moved.get(step + 1, ())):
                break

    def _select_at(self, data: StepData, next_values: Tensor | None) -> None:
        step, columns = data.step, self._used
        moved = self._moved.get(step, columns[step][:0])
        data, candidates = data.narrowed(moved, *columns[step : step + 2])
        features, outcomes = data.compact_features(), [data.rows.rewards, data.ended.double()]
        if next_values is not None:
            outcomes.append(next_values[data.rows.after] * ~data.ended)
        known = candidates.places(columns[step])
        known = select(features, torch.stack(outcomes, 1), data.blocks, known).columns
        if next_values is not None:
            seeds = candidates.places(moved)
            features, arrivals, blocks, (_, found, moved) = data.dynamics(features, seeds)
            known = select(features, arrivals[:, moved], blocks, known).columns
            clear = _clearest(
                features[:, known], arrivals[:, found], blocks, self.featurizer.blocks
            )
            seen = torch.cat([candidates.places(columns[step + 1]), found[clear]]).unique()
            if blocks is None:
                seen = torch.cat([seen, _companions(arrivals, seen)]).unique()
            self._moved[step + 1] = candidates.columns[moved]
            columns[step + 1] = candidates.columns[seen]
        columns[step] = candidates.columns[known.sort().values]


def _clearest(features: Tensor, arrivals: Tensor, blocks: Tensor | None, count: int) -> Tensor:
    """The columns of `arrivals` that `features` predict about as well as any.

    Noisy copies of a true feature are predictable too, and would only dilute the bonus.
    """
    if not arrivals.shape[1]:
        return torch.zeros(0, dtype=torch.long, device=arrivals.device)
    weights = least_squares(features, unit_columns(arrivals), blocks, count).flatten(0, 1)
    shares = (in_blocks(with_intercept(features.double()), blocks, count) @ weights).square().sum(0)
    return (shares >= 0.5 * shares.max()).nonzero()[: len(features) // 2, 0]


def _companions(arrivals: Tensor, known: Tensor) -> Tensor:
    """The columns whose means over the actions, `arrivals` [n, d], those of `known` determine.

    They belong to the other actions of a state that is already recognised. Without them those
    actions look familiar, and at a rare state they stay untried.
    """
    if not 0 < 4 * len(known) <= len(arrivals):
        return known[:0]
    centred = unit_columns(arrivals)
    shares = (orthonormal(centred[:, known]).float().T @ centred).square().sum(0)
    return (shares >= 0.99).nonzero()[: len(arrivals) // 4, 0]
