"""A baseline: OLIVE (after Jiang, Krishnamurthy, Agarwal, Langford and Schapire, 2016)."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.data.steps import StepData, step_data
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Encoder, Featurizer, row_of
from torchlmdp.heads.iteration import legal_values
from torchlmdp.heads.regression import NextActions
from torchlmdp.heads.values import fitted
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.memory import require_memory
from torchlmdp.policies.base import Policy, RollIn, UniformPolicy
from torchlmdp.policies.greedy import linear_policy

_MOST_CANDIDATES = 4096
_STANDARD_ERRORS = 3.5


class OLIVE(Algorithm):
    """Plays the most optimistic Q-function left, and eliminates those that its data refute.

    At each step the class holds every sum of at most `sparsity` features, with weights from
    `values`; it must contain Q*. OLIVE stops once a function earns within `tolerance` of what it
    predicts. Each estimate takes `batch` episodes, by default the budget over 16·H.

    Departures: the class is a product over steps, so pairs of neighbouring steps' functions are
    eliminated, at a cost of m² for m candidates a step instead of m^H. The threshold adds standard
    errors to a fixed one. If it never stops, it returns the best policy that it has played.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        sparsity: int = 2,
        values: Sequence[float] = (1.0,),
        tolerance: float = 0.1,
        batch: int | None = None,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._require_fixed_features()
        budget, horizon = self.sampler.budget, self.spec.horizon
        self._tolerance = number("tolerance", tolerance, above=True)
        self._batch = max(2, budget // (16 * horizon)) if batch is None else whole("batch", batch)
        require(budget >= 4 * self._batch, f"episodes must be at least {4 * self._batch}.")
        self._class = _candidates(self.featurizer, whole("sparsity", sparsity), values)
        size, device = self._class.shape[-1], self.featurizer.device
        require_memory(horizon * size**2, f"sparsity={sparsity}", "Lower it, or the horizon.")
        # allowed[h, i, j]: whether candidate i at step h may be followed by candidate j.
        self._allowed = torch.ones(horizon, size, size, dtype=torch.bool, device=device)
        self._promises: Tensor | None = None  # Each candidate's mean value at the start.
        self._best: tuple[float, list[int]] = -math.inf, []
        self._accepted = self._outdone = False

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        sampler, batch = self.sampler, self._batch
        if self._promises is None:
            starts = self._explore(UniformPolicy(self.spec), 0)
            self._promises = self._values(starts, arrived=False).amax(1).mean(0)
        while not self._accepted and sampler.remaining >= 2 * batch and (chain := self._chain()):
            policy = self._greedy(chain)
            rollout = sampler.rollout(policy, batch)
            errors = [
                self._bellman_error(step_data(rollout.chunks, self.featurizer, step), chain)
                for step in range(int(rollout.lengths.max()))
            ]
            self._accepted = sum(errors) <= self._tolerance
            # With Q* in the class, nothing earns more than the highest promise.
            noise = _STANDARD_ERRORS * float(rollout.returns.std(correction=0)) / math.sqrt(batch)
            self._outdone = -sum(errors) > self._tolerance + noise
            self._best = max(self._best, (float(rollout.returns.mean()), chain))
            if not self._accepted:
                self._eliminate(self._explore(policy, errors.index(max(errors))))
            yield Progress({"olive/promised_return": float(self._promises[chain[0]])}, rollout)

    @property
    def policy(self) -> Policy:
        return self._greedy(self._best[1]) if self._best[1] else UniformPolicy(self.spec)

    def warnings(self) -> list[str]:
        if self._outdone or not self._chain():
            return ["The class misses Q*. Set algo.values to its weights, or raise algo.sparsity."]
        return [] if self._accepted else ["No Q-function has kept its promise. Raise episodes."]

    def state_dict(self) -> dict[str, Any]:
        state = [
            self._allowed.clone(),
            self._promises,
            list(self._best),
            self._accepted,
            self._outdone,
        ]
        return super().state_dict() | {"olive": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        allowed, promises, best, self._accepted, self._outdone = state["olive"]
        self._allowed.copy_(allowed)
        self._promises = None if promises is None else promises.to(self._class)
        self._best = tuple(best)

    def _chain(self) -> list[int]:
        """The surviving function with the highest promise, as a candidate for each step."""
        alive = [torch.ones_like(self._allowed[0, 0])]
        for allowed in reversed(self._allowed.unbind()):
            alive.insert(0, (allowed & alive[0]).any(1))
        if self._promises is None or not alive[0].any():
            return []
        chain = [int(torch.where(alive[0], self._promises, -torch.inf).argmax())]
        for allowed, following in zip(self._allowed, alive[1:], strict=True):
            chain.append(int((allowed[chain[-1]] & following).int().argmax()))
        return chain

    def _greedy(self, chain: list[int]) -> Policy:
        columns = torch.arange(self.featurizer.width, device=self.featurizer.device)
        weights = [self._class[..., each].double() for each in chain[:-1]]
        return linear_policy(
            self.spec, copy.deepcopy(self.featurizer), [columns] * len(weights), weights
        )

    def _explore(self, policy: Policy, step: int) -> StepData:
        behaviour = RollIn(policy, step)
        rollout = self.sampler.rollout(behaviour, self._batch, stop=step + 1, keep_from=step)
        return step_data(rollout.chunks, self.featurizer, step)

    def _values(self, data: StepData, arrived: bool, chosen: slice = slice(None)) -> Tensor:
        """[n, A, candidates]: Q at the transitions' states, or at those that they `arrived` at."""
        which = "after" if arrived else "before"
        values = fitted(with_intercept(data.states(which=which)), self._class[..., chosen]).float()
        values = legal_values(values, NextActions(data.legal(which)))
        return torch.where(data.ended[:, None, None], 0, values) if arrived else values

    def _bellman_error(self, data: StepData, chain: list[int]) -> float:
        now, then = (slice(each, each + 1) for each in chain[data.step : data.step + 2])
        drops = self._values(data, False, now).amax(1) - self._values(data, True, then).amax(1)
        return float(drops.sum() - data.rows.rewards.sum()) / self._batch

    def _eliminate(self, data: StepData) -> None:
        """Estimate every pair's average Bellman error, by weighting the uniform action."""
        if not len(data):
            return
        values, following = self._values(data, False), self._values(data, True).amax(1)
        greedy = (values == values.amax(1, keepdim=True)).to(values)
        choices = values.isfinite().sum(1, keepdim=True)
        weights = row_of(greedy * choices / greedy.sum(1, keepdim=True), data.actions)
        gaps = weights * (row_of(values, data.actions) - data.rows.rewards.to(values)[:, None])
        mean = (gaps.sum(0)[:, None] - weights.T @ following) / self._batch
        squares = gaps.square().sum(0)[:, None] - 2 * (gaps * weights).T @ following
        squares += weights.square().T @ following.square()
        error = ((squares / self._batch - mean.square()).clamp(min=0) / self._batch).sqrt()
        threshold = self._tolerance / (2 * self.spec.horizon) + _STANDARD_ERRORS * error
        self._allowed[data.step] &= mean.abs() <= threshold


def _candidates(featurizer: Featurizer, sparsity: int, values: Sequence[float]) -> Tensor:
    """[blocks, width + 1, m]: the class at one step. The intercept is 0."""
    require(isinstance(values, Sequence) and values, f"values must be a list, not {values!r}.")
    values, dim = [number("values", value, -math.inf) for value in values], featurizer.dim
    sizes = range(min(sparsity, dim, 64) + 1)
    require(
        sum(math.comb(dim, size) * len(values) ** size for size in sizes) <= _MOST_CANDIDATES,
        f"sparsity={sparsity} with {dim:,} features gives more than {_MOST_CANDIDATES:,} "
        "candidates a step, which OLIVE enumerates. Lower it, or use fewer features or algo=poem.",
    )
    members = [
        torch.zeros(dim).index_put((torch.tensor(support).long(),), torch.tensor(weights))
        for size in sizes
        for support in combinations(range(dim), size)
        for weights in product(values, repeat=size)
    ]
    stacked = torch.stack(members, 1).view(featurizer.blocks, featurizer.width, -1)
    return torch.nn.functional.pad(stacked, (0, 0, 0, 1)).to(featurizer.device)
