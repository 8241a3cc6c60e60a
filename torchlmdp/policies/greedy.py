"""Acting greedily on action values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.values import StepwiseQ
from torchlmdp.policies.base import MaskedPolicy, Policy, best_actions, choose, uniform_actions


class ValuePolicy(MaskedPolicy, kind="value_policy"):
    """Greedy on `heads[step]`, and uniform at the steps that have no head.

    The heads read a featurizer's rows, and of those only `columns[step]` if given, or else the
    `index` of an encoder of indicators. A `stationary` policy uses its one head at every step.
    `featurizer` must not change afterwards.
    """

    def __init__(
        self,
        spec: EnvSpec,
        featurizer: Any,
        heads: Sequence[nn.Module] | StepwiseQ,
        columns: Sequence[Tensor] | Tensor | None = None,
        stationary: bool = False,
    ) -> None:
        super().__init__(spec)
        self.featurizer, self.stationary = featurizer, stationary
        self.heads: Any = heads if isinstance(heads, StepwiseQ) else nn.ModuleList(heads)
        if isinstance(columns, Tensor):
            self.register_buffer("columns", columns)
        else:
            self.columns = columns

    def _arguments(self) -> dict[str, Any]:
        names = "spec", "featurizer", "columns", "stationary"
        heads = self.heads if isinstance(self.heads, StepwiseQ) else list(self.heads)
        return {name: getattr(self, name) for name in names} | {"heads": heads}

    def action_values(self, observations: Any, step: int) -> Tensor:
        """A batch of observations → [B, A]."""
        batch = self.spec.observation.batch(observations)
        step = 0 if self.stationary else step
        if step >= len(self.heads):
            return torch.zeros(len(batch), self.spec.num_actions)
        featurizer = self.featurizer
        batch = batch.to(featurizer.device)
        if not isinstance(featurizer, Featurizer):
            return self.heads[step](featurizer.index(batch, step))
        columns = None if self.columns is None else self.columns[step].to(featurizer.device)
        return self.heads[step](featurizer.rows(batch, step, columns))

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        return best_actions(self.action_values(observations, step), generator, legal)


def linear_policy(
    spec: EnvSpec, featurizer: Featurizer, columns: Sequence[Tensor], weights: Sequence[Tensor]
) -> ValuePolicy:
    """From each step's own columns [s] and weights [blocks, s + 1], the intercept last."""
    slopes = pad_sequence([each[:, :-1].T for each in weights], batch_first=True).mT
    heads = StepwiseQ(slopes.contiguous(), torch.stack([each[:, -1] for each in weights]))
    return ValuePolicy(spec, featurizer, heads, pad_sequence(list(columns), batch_first=True))


class Dithered(MaskedPolicy):
    """Follows `policy`, but acts uniformly with probability `chance` at each step."""

    def __init__(self, policy: Policy, chance: float) -> None:
        super().__init__(policy.spec)
        self.policy, self.chance = policy, chance

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        actions = choose(self.policy, observations, step, generator, state, legal)
        uniform = uniform_actions(len(actions), self.spec.num_actions, generator, legal)
        return torch.where(
            torch.rand(len(actions), generator=generator) < self.chance, uniform, actions
        )
