"""Sparse LSVI: feature selection, and then LSVI-UCB on what was selected. It has no guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.base import Progress
from torchlmdp.algorithms.lsvi_ucb import LSVIUCB
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.errors import number
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.ridge import least_squares
from torchlmdp.heads.values import Confidence
from torchlmdp.matrices.columns import in_blocks, unit_columns, with_intercept
from torchlmdp.migrations import current_state
from torchlmdp.planning.bonuses import Bonus, Optimism, Pessimism
from torchlmdp.planning.loops import state_values
from torchlmdp.planning.regressors import Fit
from torchlmdp.planning.stores import FeatureStore, Store
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import Dithered, ValuePolicy
from torchlmdp.selection.stepwise import select

# Columns are selected again each time that the episodes multiply by one of these.
_SELECT_GROWTH = 1.05  # At the steps where exploration has just arrived.
_SWEEP_GROWTH = 1.25  # At all steps.


class SparseLSVI(LSVIUCB):
    """LSVI-UCB on the features that predict the reward, the next value, or what actions move.

    A step also keeps the features that the step before it predicts, so that the bonus covers a
    state as soon as it can be recognised. A feature that has been selected stays. `uniform` is the
    expected number of uniformly random actions in an episode.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        beta: float = 1.0,
        ridge: float = 1e-3,
        growth: float = 0.1,
        uniform: float = 0.2,
    ) -> None:
        self.uniform = number("uniform", uniform)
        nothing = torch.zeros(0, dtype=torch.long, device=featurizer.device)
        self._columns, self._selected_at = [nothing] * spec_of(env).horizon, [0, 0]
        self._moved: dict[int, Tensor] = {}  # The columns that earlier actions bear on, by step.
        knobs: dict[str, Any] = {"beta": beta, "ridge": ridge, "growth": growth, "steps": steps}
        super().__init__(env, featurizer, episodes, seed, share_steps=False, **knobs)
        self._table = None

    def _round(self) -> Progress:
        progress, episodes = super()._round(), self.sampler.episodes
        last, (selected_at, swept_at) = not self.sampler.remaining, self._selected_at
        if last or episodes >= max(_SELECT_GROWTH * selected_at, selected_at + 8):
            sweep = last or episodes >= _SWEEP_GROWTH * swept_at
            self._selected_at = [episodes, episodes if sweep else swept_at]
            before = sum(map(len, self._columns))
            self._select(sweep)
            if sum(map(len, self._columns)) > before:
                self._rebuild()
        return progress

    def _select(self, sweep: bool) -> None:
        """Add to the columns of every step, or only of those where exploration has just arrived."""
        plan, self._columns = self._plan(Pessimism(self._scale), share=False), list(self._columns)
        frontier = max((step for step, moved in self._moved.items() if len(moved)), default=0)
        steps = range(len(plan)) if sweep else range(max(0, frontier - 1), len(plan))
        for step in steps:
            if min(map(len, self._columns[step : step + 2])) < self.featurizer.width:
                values = state_values(plan[step + 1]) if step + 1 < len(plan) else None
                self._select_at(StepData(self.dataset, self.featurizer, step), values)
            if not sweep and step >= frontier and not len(self._moved.get(step + 1, ())):
                break

    def _select_at(self, data: StepData, next_values: Tensor | None) -> None:
        step, columns = data.step, self._columns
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

    def _explorer(self) -> tuple[Policy, dict[str, float]]:
        policy, scalars = super()._explorer()
        scalars["lsvi/selected_features"] = sum(map(len, self._columns)) / self.dataset.depth
        return Dithered(policy, self.uniform / self.spec.horizon), scalars

    def _optimism(self) -> Bonus:
        needed = 2 * self.spec.num_actions * math.log(self.featurizer.dim + 1)
        return _Patient(self._scale, self.beta, self.sampler.episodes, needed=needed)

    def _new_store(self) -> Store:
        self._require_room(self.spec.horizon + 1, 7, visited_only=True)
        return FeatureStore(self.dataset, self.ridge, self.featurizer, columns=self._columns)

    def _greedy(self, heads: Sequence[nn.Module], **options: Any) -> ValuePolicy:
        return super()._greedy(heads, columns=self._columns, **options)

    def selected(self) -> dict[int, list[str]]:
        return {
            step: [self.featurizer.name(column) for column in columns.tolist()]
            for step, columns in enumerate(self._columns[: self.dataset.depth])
        }

    def state_dict(self) -> dict[str, Any]:
        own = {
            "columns": list(self._columns),
            "selected_at": list(self._selected_at),
            "moved": dict(self._moved),
        }
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        device, self._selected_at = self.featurizer.device, list(state["selected_at"])
        self._columns = [columns.to(device) for columns in state["columns"]]
        self._moved = {step: columns.to(device) for step, columns in state["moved"].items()}
        super().load_state_dict(state)


@dataclass
class _Patient(Optimism):
    """Optimism that lasts until a step has the `needed` visits for selection to work."""

    needed: float = 0.0

    def confidence(self, fit: Fit, step: int) -> Confidence:
        # Selection needs several visits to tell where an action leads, so novelty must outlast one.
        usual, lasting = super().confidence(fit, step), self.beta * 2 * self.scale.worth()
        # A step that few episodes reach looks dull only because nothing is selected there yet.
        unsearched = lasting * self.needed * max(1 / len(fit.targets) - 1 / self.episodes, 0)
        return replace(
            usual, offset=usual.offset + unsearched, novelty=usual.novelty + lasting, widest=1.0
        )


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
    basis, sizes, _ = torch.linalg.svd(centred[:, known], full_matrices=False)
    shares = (basis[:, sizes > 1e-3].T @ centred).square().sum(0)
    return (shares >= 0.99).nonzero()[: len(arrivals) // 4, 0]
