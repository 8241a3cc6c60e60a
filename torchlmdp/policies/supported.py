"""A greedy policy whose real-valued actions stay where a log has data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.envs.actions import ActionTerms
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.frozen import unshared_copy
from torchlmdp.policies.base import best_actions
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import Rebuildable

_LARGEST = 100.0  # Of the logarithm of a scale, so that a wild input leaves it finite.


class ActionRange(Rebuildable, nn.Module, kind="action_range"):
    """The actions a = m(x) + s(x)·Lu that a log has at x, for u in the range of the `basis`.

    Each of the `following` entries has its m in `centres` and its log s in `scales`, each a
    regression that a policy of one action holds. Other entries have m = 0 and s = 1. The triangular
    `mixing` L follows entries that were logged together. An entry stays between its first and last
    `levels`, and on one of them if it is `gridded` [J].
    """

    def __init__(
        self,
        basis: ActionTerms,
        levels: ActionTerms,
        gridded: Tensor,
        mixing: Tensor,
        following: Sequence[int],
        centres: Sequence[ValuePolicy],
        scales: Sequence[ValuePolicy],
    ) -> None:
        super().__init__()
        self.basis, self.levels, self.gridded, self.mixing = basis, levels, gridded, mixing
        self.following = following
        self.centres: Any = nn.ModuleList(centres)
        self.scales: Any = nn.ModuleList(scales)

    def frame(self, observations: Tensor) -> Tensor:
        """[2, B, J]: m(x) and s(x)."""
        ones = observations.new_ones(observations.shape[0], dtype=torch.float64)
        frames = [torch.stack([0 * ones, ones])] * len(self.gridded)
        for entry, *fits in zip(self.following, self.centres, self.scales, strict=True):
            centre, log_scale = (fit._values(observations, 0)[:, 0].to(ones) for fit in fits)
            frames[entry] = torch.stack([centre, log_scale.clamp(-_LARGEST, _LARGEST).exp()])
        return torch.stack(frames, 2)

    def forward(self, observations: Tensor, relative: Tensor) -> Tensor:
        """u [B, ...] → the environment's own actions."""
        (centre, scale), levels = self.frame(observations), self.levels
        own = centre + scale * (relative.flatten(1).to(scale) @ self.mixing.T.to(scale))
        own = own.clamp(levels.low.to(own), levels.high.to(own))
        distances = (own[:, levels.entries] - levels.values.to(own)).abs()
        nearest = levels.values.to(own)[levels.best_levels(-distances)]
        own = nearest.where(self.gridded.to(own.device), own)
        own = own if levels.values.is_floating_point() else own.round()
        return own.to(levels.values.dtype).reshape(own.shape[0], *levels.shape)


class SupportedPolicy(ValuePolicy, kind="supported_policy"):
    """Greedy among the actions of its `support`, whose basis the head's values are those of."""

    def __init__(
        self,
        spec: EnvSpec,
        featurizer: Any,
        head: Any,
        columns: Sequence[Tensor],
        support: ActionRange,
        fitted_on: Tensor | None = None,
    ) -> None:
        super().__init__(spec, featurizer, head, columns, None, fitted_on)
        self.support = support

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        batch, basis = self.spec.observation.batch(observations), self.support.basis
        relative = basis.actions(best_actions(self._values(batch, step), generator, None, basis))
        return self.spec.terms.positions(self.support(batch, relative).cpu())  # type: ignore[union-attr]

    def export(self) -> nn.Module:
        spec = self.spec.with_terms(self.support.basis)
        relative = ValuePolicy(spec, self.featurizer, self.head, self.columns).export()
        return _Actions(relative, unshared_copy(self.support)).eval().requires_grad_(False)


class _Actions(nn.Module):
    """Observations [B, ...] and steps [B] → the actions of a `SupportedPolicy`."""

    def __init__(self, relative: Any, support: ActionRange) -> None:
        super().__init__()
        self.relative, self.support = relative, support

    def forward(self, observations: Tensor, step: Tensor) -> Tensor:
        batch = observations.reshape(observations.shape[0], *self.relative.shape)
        return self.support(batch, self.relative(batch, step))
