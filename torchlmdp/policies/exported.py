"""A greedy policy's action values, as a module whose graph does not depend on its inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.errors import InputError
from torchlmdp.features.base import Featurizer
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.selected import place_among
from torchlmdp.heads.values import FittedQ, StepwiseQ, TableQ


class ActionValues(nn.Module):
    """Observations [B, ...] and steps [B] → action values [B, A], as a `ValuePolicy` gives them.

    An action that the `mask` [B, A] forbids has the value −∞. Where actions have `terms`, the
    result is the best actions instead, [B, *shape] in the environment's own units.
    Every distinct rule is applied to the whole batch, and each row then takes its step's.
    """

    rule_at: Tensor
    row_of: Tensor
    played: Tensor | None

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.featurizer, self.shape = policy.featurizer, tuple(policy.spec.observation.shape)
        self.num_actions, self.masked = policy.spec.num_actions, policy.spec.masked
        self.terms, self.on_levels = policy.spec.terms, policy._on_levels
        self.indexed = not isinstance(policy.featurizer, Featurizer)
        device, heads = policy.featurizer.device, policy.heads
        horizon = 1 if policy.stationary else policy.spec.horizon
        depth = min(len(heads), horizon)
        fresh = [step == 0 or not policy.repeats(step) for step in range(depth)]
        self.steps = [step for step in range(depth) if fresh[step]]
        self.each_step = reads_the_step(self.featurizer)
        # Steps without a head come last, and have a rule of zeros.
        self.padded = depth < horizon
        rules = torch.tensor([*fresh, True] if self.padded else fresh).cumsum(0) - 1
        self.register_buffer("rule_at", rules.to(device))
        self.register_buffer("played", None if policy.played is None else policy.played.to(device))
        stacked = isinstance(heads, StepwiseQ)
        self.heads: Any = heads if stacked else nn.ModuleList(heads[step] for step in self.steps)
        self.selects = policy.columns is not None and not self.indexed and depth > 0
        if self.selects:
            by_rule = [policy.columns[step].to(device) for step in self.steps]
            columns, places = torch.cat(by_rule).unique(return_inverse=True)
            self.register_buffer("columns", columns)
            self.register_buffer("places", places)
            self.sizes = [len(each) for each in by_rule]
        only_tables = self.indexed and all(type(head) in (TableQ, FittedQ) for head in heads)
        self.tabular = only_tables and not self.each_step and depth > 0
        if self.tabular:  # One look-up, however long the horizon.
            declared = torch.arange(self.featurizer.width, device=device)
            listed = torch.cat([getattr(head, "states", declared) for head in self.heads]).unique()
            # The last place serves a category that was never seen, whose index is −1.
            keys = nn.functional.pad(declared, (0, 1), value=-1)
            self.register_buffer("row_of", place_among(listed, keys))
            tables = [head(nn.functional.pad(listed, (0, 1), value=-1)) for head in self.heads]
            if self.padded:
                tables.append(torch.zeros_like(tables[0]))
            self.heads = TableQ(torch.stack(tables))

    def forward(self, observations: Tensor, step: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None and self.masked:
            raise InputError(
                "This policy was learned with an action mask. Pass the mask [B, A] as the third "
                "input, with True for each legal action."
            )
        values = self._values(observations, step)
        if mask is not None:
            values = torch.where(mask.bool(), values, -torch.inf)
        if self.terms is None:
            return values
        best = self.terms.best_levels if self.on_levels or mask is not None else self.terms.best
        return self.terms.actions(best(values))

    def _values(self, observations: Tensor, step: Tensor) -> Tensor:
        batch = observations.reshape(observations.shape[0], *self.shape)
        rules = self.rule_at[step.long().clamp(0, self.rule_at.shape[0] - 1)].expand(batch.shape[0])
        if self.tabular:
            return self.heads.table[rules, self.row_of[self.featurizer.index(batch, 0)]]
        values = rules.new_zeros(batch.shape[0], self.num_actions, dtype=torch.float32)
        places = self.places.split(self.sizes) if self.selects else None  # type: ignore[operator]
        for rule, first_step in enumerate(self.steps):
            if rule == 0 or self.each_step:
                inputs = self._inputs(batch, first_step)
            head = self.heads[first_step if isinstance(self.heads, StepwiseQ) else rule]
            found = head(inputs if places is None else inputs.index_select(-1, places[rule]))
            values = torch.where((rules == rule)[:, None], found, values.to(found.dtype))
        return demoted(values, self.played)

    def _inputs(self, batch: Tensor, step: int) -> Tensor:
        if self.indexed:
            return self.featurizer.index(batch, step)
        return self.featurizer.rows(batch, step, self.columns if self.selects else None)


def demoted(values: Tensor, played: Tensor | None) -> Tensor:
    """Values [B, A], with each action outside `played` [A] below the lowest of those inside."""
    if played is None:
        return values
    played = played.to(values.device)
    lowest = torch.where(played, values, values.amax(1, keepdim=True)).amin(1, keepdim=True)
    # The margin survives a cast to float32.
    return torch.where(played, values, values.minimum(lowest - 1e-3 * (1 + lowest.abs())))
