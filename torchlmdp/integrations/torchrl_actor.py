"""A linear Q head as a TorchRL Q-value actor."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import QValueActor

from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import InputError, checked_seed, number, require
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.features.declared import require_reads
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.integrations.torchrl_specs import Reader
from torchlmdp.policies.base import best_actions


def q_value_actor(
    env: EnvBase,
    featurizer: Encoder | Featurizer,
    head: RidgeQ,
    *,
    optimism: float = 0.0,
    in_keys: Sequence[NestedKey] = ("observation",),
    seed: int = 0,
    mask_key: NestedKey = "action_mask",
) -> QValueActor:
    """Acts greedily on ⟨φ, w⟩ + optimism·√(φᵀΛ⁻¹φ), for the features of step 0.

    It shares `featurizer` and `head`, so refitting the head changes the actor. Ties are broken at
    random, from `seed`. If the environment has the entry `mask_key`, only its actions are played.
    """
    reader = Reader(env, in_keys, featurizer)
    if not isinstance(reader.action_space, spaces.Discrete):
        raise InputError(f"env must have one discrete action, not {reader.action_space}.")
    require_reads(featurizer, ObservationSpec.of(reader.space))
    crossed = as_featurizer(featurizer, int(reader.action_space.n)).to(featurizer.device)
    require(
        isinstance(head, RidgeQ)
        and (head.bonus.dim, head.bonus.blocks) == (crossed.width, crossed.blocks),
        f"head must be a RidgeQ({crossed.width}, blocks={crossed.blocks}), to fit the featurizer.",
    )
    values = _ActionValues(reader, crossed, head, number("optimism", optimism, -torch.inf), seed)
    # A Composite spec has the batch size that lets the actor check an action's shape.
    spec = env.full_action_spec_unbatched
    entries = [*env.observation_spec.keys(True, True), *env.state_spec.keys(True, True)]
    keys = [*reader.keys, mask_key] if mask_key in entries else reader.keys
    return QValueActor(
        values, in_keys=keys, spec=spec, action_key=env.action_key, strict_shape="auto"
    )


class _ActionValues(nn.Module):
    def __init__(
        self, reader: Reader, featurizer: Featurizer, head: RidgeQ, optimism: float, seed: int
    ) -> None:
        super().__init__()
        self.featurizer, self.head = featurizer, head
        self._reader, self._optimism = reader, optimism
        self._generator = torch.Generator().manual_seed(checked_seed("seed", seed))

    def forward(self, *entries: Tensor) -> Tensor:
        """Observation entries [..., *], and then any mask [..., A] → [..., A]."""
        entries, masks = entries[: len(self._reader.keys)], entries[len(self._reader.keys) :]
        observations = self._reader.observations(entries)
        rows = self.featurizer.rows(observations.to(self.featurizer.device), 0)
        values = self.head(rows)
        if self._optimism:
            values = values + self._optimism * self.head.bonus(rows)
        values = values.to(observations.device)
        for mask in masks:
            # A finite value, since TorchRL multiplies the values by the action's one-hot code.
            lowest = torch.finfo(values.dtype).min
            values = values.masked_fill(~mask.bool().reshape(values.shape), lowest)
        # TorchRL takes the first of tied actions, or lights them all in a one-hot code. So one of
        # them is raised by a rounding error.
        chosen = best_actions(values.detach(), self._generator).to(values.device)[:, None]
        best = values.detach().gather(1, chosen)
        tied = (values == best).sum(1, keepdim=True) > 1
        nudge = tied * torch.finfo(best.dtype).eps * (1 + best.abs())
        values = values.scatter_add(1, chosen, nudge)
        return values.view(*self._reader.batch_shape(entries), -1)
