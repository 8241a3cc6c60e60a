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
from torchlmdp.migrations import current_state
from torchlmdp.planning.bonuses import Bonus, Caution, Optimism
from torchlmdp.planning.loops import state_values
from torchlmdp.planning.regressors import Fit
from torchlmdp.planning.stores import FeatureStore, Store
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import Dithered, ValuePolicy
from torchlmdp.solvers.columns import in_blocks, unit_columns, with_intercept
from torchlmdp.solvers.dynamics import Dynamics
from torchlmdp.solvers.selection import select

_SELECT_GROWTH = 1.1  # Columns are selected again each time that the episodes multiply by this.


class SparseLSVI(LSVIUCB):
    """LSVI-UCB on the features that predict the reward, the next value, or what actions move.

    A step also keeps the features that the step before it predicts, so that the bonus covers a
    state as soon as it can be recognised. `uniform` is the expected number of uniformly random
    actions in an episode.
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
        self._columns, self._selected_at = [nothing] * spec_of(env).horizon, 0
        knobs: dict[str, Any] = {"beta": beta, "ridge": ridge, "growth": growth, "steps": steps}
        super().__init__(env, featurizer, episodes, seed, share_steps=False, **knobs)
        self._table = None

    def _round(self) -> Progress:
        progress, episodes = super()._round(), self.sampler.episodes
        due = episodes >= max(_SELECT_GROWTH * self._selected_at, self._selected_at + 8)
        if due or not self.sampler.remaining:
            self._selected_at, columns = episodes, self._select()
            if sum(map(len, columns)) > sum(map(len, self._columns)):
                self._columns = columns
                self._rebuild()
        return progress

    def _select(self) -> list[Tensor]:
        """Each step's columns. One that has been selected stays."""
        columns, plan = list(self._columns), self._plan(Caution(self._scale), share=False)
        moved = recognised = columns[0][:0]
        for step in range(len(plan)):
            data = StepData(self.experience, self.featurizer, step)
            features, known = data.features(), torch.cat([columns[step], recognised]).unique()
            outcomes = [data.rows.rewards, data.ended.double()]
            if step + 1 < len(plan):
                outcomes.append(state_values(plan[step + 1])[data.rows.after] * ~data.ended)
            known = select(features, torch.stack(outcomes, 1), data.blocks, known).columns
            recognised = known[:0]
            if not data.ended.all():
                features, arrivals, blocks, dynamics = data.dynamics(features, moved)
                moved = dynamics.moved
                known = select(features, arrivals[:, moved], blocks, known).columns
                recognised = _recognised(
                    features, arrivals, blocks, self.featurizer.blocks, dynamics
                )
                if blocks is None:
                    seen = torch.cat([*columns[step + 1 : step + 2], recognised]).unique()
                    recognised = torch.cat([recognised, _companions(arrivals, seen)])
            columns[step] = known.sort().values
        return columns

    def _explorer(self) -> tuple[Policy, dict[str, float]]:
        policy, scalars = super()._explorer()
        scalars["lsvi/selected_features"] = sum(map(len, self._columns)) / self.experience.depth
        return Dithered(policy, self.uniform / self.spec.horizon), scalars

    def _optimism(self) -> Bonus:
        needed = 2 * self.spec.num_actions * math.log(self.featurizer.dim + 1)
        return _Patient(self._scale, self.beta, self.sampler.episodes, needed=needed)

    def _new_store(self) -> Store:
        self._require_room(self.spec.horizon + 1, 7)
        return FeatureStore(self.experience, self.ridge, self.featurizer, columns=self._columns)

    def _greedy(self, heads: Sequence[nn.Module], **options: Any) -> ValuePolicy:
        return super()._greedy(heads, columns=self._columns, **options)

    def selected(self) -> dict[int, list[str]]:
        return {
            step: [self.featurizer.name(column) for column in columns.tolist()]
            for step, columns in enumerate(self._columns[: self.experience.depth])
        }

    def state_dict(self) -> dict[str, Any]:
        own = {"columns": list(self._columns), "selected_at": self._selected_at}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        self._columns = [columns.to(self.featurizer.device) for columns in state["columns"]]
        self._selected_at = state["selected_at"]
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


def _recognised(
    features: Tensor, arrivals: Tensor, blocks: Tensor | None, count: int, dynamics: Dynamics
) -> Tensor:
    """The columns of `arrivals` [n, d] that are predicted about as well as any."""
    found, chosen = dynamics.predictable, features[:, dynamics.columns].double()
    if not len(found):
        return found
    weights = least_squares(chosen, unit_columns(arrivals[:, found]), blocks, count)
    shares = (
        (in_blocks(with_intercept(chosen), blocks, count) @ weights.flatten(0, 1)).square().sum(0)
    )
    # Noisy copies of a true feature are predictable too, and would only dilute the bonus.
    return found[shares >= 0.5 * shares.max()][: len(features) // 2]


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
