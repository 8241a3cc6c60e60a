"""POEM as published: ℓ₁-ball Lasso, fresh PSDP roll-outs, and covers two steps ahead."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.poem import cover_scalars
from torchlmdp.data.dataset import Rewards, Transitions
from torchlmdp.data.steps import StepData, step_data
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number, require, whole
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.cover import GreedyCover
from torchlmdp.heads.emulator import Emulator
from torchlmdp.matrices.checks import Backend, checked_backend
from torchlmdp.matrices.columns import in_blocks
from torchlmdp.policies.base import Mixture, Policy, RollIn, UniformPolicy
from torchlmdp.policies.greedy import linear_policy
from torchlmdp.representation.separate import emulator_scalars
from torchlmdp.serialization import describe, rebuild
from torchlmdp.solvers import lasso


class PublishedPOEM(Algorithm):
    """The method of Golowich, Moitra and Rohatgi, for features with ‖φ‖∞ ≤ 1.

    `radius` (C) bounds the ℓ₁ norm of every regression, and `tolerance` is Greedy Cover's ξ. Every
    fit draws fresh episodes, so the budget is divided as if each cover had `max_policies` members.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        radius: float = 6.0,
        tolerance: float = 0.5,
        max_policies: int = 3,
        backend: Backend = "torch",
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._radius = number("radius", radius, above=True)
        self._tolerance = number("tolerance", tolerance, 0, 1, above=True)
        self._max_policies = whole("max_policies", max_policies)
        self._backend = checked_backend(backend)
        self._require_fixed_features()
        fits = self._fits_from(0)
        require(
            self.sampler.budget >= 2 * self.spec.num_actions * fits,
            f"{self.sampler.limit} is too small: the published method makes {fits} fits "
            f"on fresh episodes, so it needs at least {2 * self.spec.num_actions * fits}, and "
            "usually 50 times that. Raise episodes, or use algo=poem.",
        )
        # One fit's episodes are held at a time, as their features, their next features, and the
        # Lasso's design, which has every block and is in float64.
        rows = 2 + 2 * self.featurizer.blocks
        self._require_room(frames=(self.spec.horizon + 1) / fits, rows=rows / fits)
        uniform = UniformPolicy(self.spec)
        self._covers: list[Policy] = [uniform, uniform]
        self._policy: Policy = uniform
        self._batch = 0  # Episodes for each fit.

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        horizon = self.spec.horizon
        for step in range(len(self._covers) - 2, horizon - 2):
            self._batch = self.sampler.remaining // self._fits_from(step)
            yield Progress(step=step, by_step=self._cover_two_steps_after(step))
        if isinstance(self._policy, UniformPolicy):
            self._batch = self.sampler.remaining // horizon
            self._policy = self._psdp(horizon - 1, lambda part: part.rewards)
            yield Progress()

    @property
    def policy(self) -> Policy:
        return copy.deepcopy(self._policy)

    def covers(self) -> dict[int, Policy]:
        covers = copy.deepcopy(self._covers[: self.spec.horizon])
        return {step: RollIn(cover, step) for step, cover in enumerate(covers)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"policies": describe([self._policy, *self._covers])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        policies = rebuild(state["policies"], self.featurizer)
        self._policy, *self._covers = (each.to(self.featurizer.device) for each in policies)

    def _fits_from(self, step: int) -> int:
        """The most batches of episodes that the steps from `step` on, and the last plan, take."""
        horizon = self.spec.horizon
        return horizon + sum(1 + self._max_policies * (h + 1) for h in range(step, horizon - 2))

    def _cover_two_steps_after(self, step: int) -> dict[str, float]:
        featurizer, device = self.featurizer, self.featurizer.device
        data = self._sample(RollIn(self._covers[step], step), step)
        if not len(data) or data.ended.all():
            self._covers.append(self._covers[-1])
            return {}
        emulator = Emulator(
            featurizer.width, blocks=featurizer.blocks, radius=self._radius, backend=self._backend
        ).to(device)
        quality = emulator.fit(data.features(), data.mean_features(), data.blocks, data.ended)

        def embedded(part: Transitions) -> Tensor:
            actions = part.actions.to(device)
            taken = featurizer.taken(part.observations.to(device), actions, step)
            return emulator.embed(taken, actions)

        def planner(direction: Tensor) -> tuple[Policy, Tensor]:
            last = emulator.columns, direction.view(featurizer.blocks, -1)
            policy = self._psdp(step, lambda part: embedded(part) @ direction, last)
            visits = self._sample(policy, step)
            if not len(visits):
                return policy, torch.zeros_like(direction)
            return policy, emulator.embed(visits.features(), visits.blocks).sum(0) / self._batch

        greedy = GreedyCover(emulator.vectors.shape[1], self._tolerance, self._max_policies)
        cover = greedy.to(device).fit(emulator.vectors, planner)
        # Its members act uniformly after this step, which makes them a cover two steps on.
        self._covers.append(Mixture(cover.policies) if cover.policies else self._covers[-1])
        return emulator_scalars(emulator, quality) | cover_scalars(cover)

    def _psdp(
        self, last: int, payoff: Rewards, known: tuple[Tensor, Tensor] | None = None
    ) -> Policy:
        """Policy search by dynamic programming: regress roll-out returns, from step `last` back.

        With `known`, the columns and weights of the payoff, it is paid only at the last step.
        Otherwise it is paid at every step.
        """
        featurizer = self.featurizer
        nothing = torch.zeros(0, dtype=torch.long, device=featurizer.device)
        fits = [(nothing, nothing.new_zeros(featurizer.blocks, 1).double())] * (last + 1)
        fits[last] = known or fits[last]

        def greedy() -> Policy:
            return linear_policy(self.spec, featurizer, *zip(*fits, strict=True))

        for step in reversed(range(last if known else last + 1)):
            behaviour = RollIn(self._covers[step], step, greedy())
            rollout = self.sampler.rollout(behaviour, self._batch, stop=last + 1, keep_from=step)
            data = step_data(rollout.chunks, featurizer, step)
            if not len(data):
                continue
            paid_from = last if known else step
            returns = torch.cat([_returns(chunk, payoff, paid_from) for chunk in rollout.chunks])
            design = in_blocks(data.features(), data.blocks, featurizer.blocks)
            fit = lasso(design, returns.to(design), radius=self._radius, backend=self._backend)
            weights = fit.weights.double().view(featurizer.blocks, -1)
            columns = weights.any(0).nonzero().squeeze(1)
            fits[step] = columns, torch.nn.functional.pad(weights[:, columns], (0, 1))
        return greedy()

    def _sample(self, policy: Policy, step: int) -> StepData:
        rollout = self.sampler.rollout(policy, self._batch, stop=step + 1, keep_from=step)
        return step_data(rollout.chunks, self.featurizer, step)


def _returns(chunk: Transitions, payoff: Rewards, paid_from: int) -> Tensor:
    """For each transition at the chunk's first step, its episode's payoff from `paid_from` on."""
    to_go = torch.zeros(len(chunk.frames.data), dtype=torch.float64)  # By frame.
    for step in chunk.steps.unique().flip(0).tolist():
        part = chunk[chunk.steps == step]
        to_go[part.before] = to_go[part.after] + (payoff(part).cpu() if step >= paid_from else 0)
    return to_go[part.before]
