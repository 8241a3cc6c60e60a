"""A baseline: PCID (after Du, Krishnamurthy, Jiang, Agarwal, Dudík and Langford, 2019)."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import require, whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.base import Head
from torchlmdp.heads.iteration import Pessimism, plan_backward
from torchlmdp.heads.regression import NextActions, Table
from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.memory import require_memory
from torchlmdp.migrations import current_state
from torchlmdp.policies.base import Mixture, Policy, RollIn, UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy

_RIDGE = 1e-6  # Only so that an untried action has a value.


class DecodedQ(Head, kind="decoded_q"):
    """Rows [B, A or 1, w] → the row of `table` [S, A] for the state that `decoder` gives them."""

    decoder: Tensor
    table: Tensor

    def __init__(self, decoder: Tensor, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("decoder", decoder)
        self.register_buffer("table", table)

    @staticmethod
    def decode(rows: Tensor, decoder: Tensor) -> Tensor:
        """[B]: the state with the highest score. `decoder` is [w + 1, S], the intercept last."""
        return torch.addmm(decoder[-1], rows.mean(1).double(), decoder[:-1]).argmax(1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.table[self.decode(rows, self.decoder)]


class PCID(Algorithm):
    """Policy cover by inductive decoding, with `states` latent states at each step.

    It regresses the last state and action on the features, clusters the predictions, and plans to
    reach each cluster. It needs one start state, and states that differ in where they come from.

    Departures: the regression is linear, k-means stands in for clustering by a threshold, and one
    batch of episodes serves for the regression, the clusters and the transition estimates.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        states: int = 4,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._require_fixed_features()
        states, actions, horizon = whole("states", states), self.spec.num_actions, self.spec.horizon
        least = 2 * states * actions * horizon
        require(
            self.sampler.budget >= least,
            f"{self.sampler.limit} is too small: PCID tries each action in each state at "
            f"each step, so it needs at least {least}. Raise episodes.",
        )
        width = self.featurizer.width
        # A regression holds its Gram matrix and that one's factor, and one step's features and a
        # standardised copy, all in float64.
        require_memory(2 * 8 * width**2, f"PCID with {width:,} features", "Use fewer features.")
        self._require_room(frames=2, rows=2 * 2 / horizon)
        like = torch.zeros(0, dtype=torch.float64, device=self.featurizer.device)
        # Equal scores decode as state 0, which is the start.
        self._decoders = like.new_zeros(horizon, width + 1, states)
        self._tables: list[Table] = []  # Each step's transitions between the decoded states.
        self._step = 0

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        while (step := self._step) < self.spec.horizon:
            episodes = self.sampler.remaining // (self.spec.horizon - step)
            rollout = self.sampler.rollout(
                self._cover(step), episodes, stop=step + 1, keep_from=step
            )
            self.dataset.add(rollout.chunks)
            if self.dataset.count(step):
                self._decode_next_step(self._tabulate(step))
            self._step += 1
            yield Progress(step=step)

    @property
    def policy(self) -> Policy:
        return self._plan(self._tables)

    def covers(self) -> dict[int, Policy]:
        return {step: self._cover(step) for step in range(self._step)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"decoders": self._decoders.clone(), "step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = current_state(state)
        super().load_state_dict(state)
        self._decoders = state["decoders"].to(self.featurizer.device, copy=True)
        self._step, self._tables = state["step"], []
        for step in range(self.dataset.depth):
            self._tabulate(step)

    def _tabulate(self, step: int) -> StepData:
        """Add the step's table."""
        data, actions = StepData(self.dataset, self.featurizer, step), self.spec.num_actions
        decoded = DecodedQ.decode(data.states(), self._decoders[step])
        pairs = decoded[data.rows.pairs // actions] * actions + data.actions
        rows = data.rows._replace(pairs=pairs)
        shape = self._decoders.shape[-1], actions
        self._tables.append(Table(rows, shape, _RIDGE, NextActions(data.legal(), decoded)))
        return data

    def _decode_next_step(self, data: StepData) -> None:
        from scipy.cluster.vq import kmeans  # SciPy is slow to import.

        step, table, going = data.step, self._tables[-1], ~data.ended
        if step + 1 == self.spec.horizon or not going.any():
            return
        states, actions = table.shape
        pairs = torch.nn.functional.one_hot(table.rows.pairs[going], states * actions)
        arrivals = data.mean_features()[going].double()
        backward = least_squares(arrivals, pairs)[0]
        predictions = (with_intercept(arrivals) @ backward).cpu().numpy()
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=self.generator)))
        found = kmeans(predictions, min(states, len(predictions)), iter=10, rng=rng)[0]
        centres = torch.from_numpy(found).to(backward)[torch.arange(states) % len(found)]
        # The nearest centre is the one with the highest of these linear scores.
        self._decoders[step + 1] = backward @ centres.T
        self._decoders[step + 1, -1] -= centres.square().sum(1) / 2

    def _cover(self, step: int) -> Policy:
        """A plan to reach each state that has been seen at `step`."""
        arrived = StepData(self.dataset, self.featurizer, step)
        if not step or arrived.empty:
            return RollIn(UniformPolicy(self.spec), step)
        labels = DecodedQ.decode(arrived.states(), self._decoders[step])
        unpaid = [_unpaid(table) for table in self._tables[:step]]
        members = [self._plan(unpaid, (labels == state).double()) for state in labels.unique()]
        return RollIn(Mixture(members), step)

    def _plan(self, tables: list[Table], values: Tensor | None = None) -> Policy:
        plan = list(plan_backward(tables, Pessimism(), values))[::-1]
        pairs = zip(self._decoders, plan, strict=False)
        heads = [DecodedQ(decoder.clone(), each.action_values) for decoder, each in pairs]
        return ValuePolicy(self.spec, copy.deepcopy(self.featurizer), heads)


def _unpaid(table: Table) -> Table:
    rows = table.rows._replace(rewards=torch.zeros_like(table.rows.rewards))
    return Table(rows, table.shape, _RIDGE, table.next_actions)
