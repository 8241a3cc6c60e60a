"""Features of a state and an action, from a table that describes each action."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.envs.labels import Label, restored, stored
from torchlmdp.features.base import Encoder, Featurizer


class ItemFeatures(Featurizer, kind="item_features"):
    """Each product of one of [1, ψ(x)] with one of [1, `items`[a]], and then indicators of a.

    `items` [A, k] has the columns `item_names`, and only the actions `indicated` [j] have an
    indicator, after the first `products` columns. All actions share their weights, so one that
    was never played is valued like those that resemble it. `labels` name the actions.
    """

    items: Tensor
    indicated: Tensor

    def __init__(
        self,
        encoder: Encoder,
        items: Tensor,
        item_names: list[str],
        indicated: Tensor,
        labels: Sequence[Label],
    ) -> None:
        self.products = (encoder.width + 1) * (items.shape[1] + 1)
        super().__init__(len(items), self.products + len(indicated))
        self.encoder, self.item_names, self.labels = encoder, item_names, [*map(restored, labels)]
        self.register_buffer("items", items)
        self.register_buffer("indicated", indicated)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"labels": [*map(stored, self.labels)]}

    def of_actions(self, labels: Sequence[Label]) -> "ItemFeatures":
        """The same features of these actions. One that is no item here is the average item."""
        places = {label: place for place, label in enumerate(self.labels)}
        rows = torch.tensor([places.get(label, -1) for label in labels], device=self.device)
        items = torch.cat([self.items, self.items.mean(0, keepdim=True)])[rows]
        indicated = (torch.isin(rows, self.indicated) | (rows < 0)).nonzero()[:, 0]
        return ItemFeatures(self.encoder, items, self.item_names, indicated, labels).to(self.device)

    def _default_name(self, column: int) -> str:
        if column >= self.products:
            return f"item {self.labels[int(self.indicated[column - self.products])]}"
        state, item = divmod(column, self.items.shape[1] + 1)
        factors = [self.encoder.name(state - 1)] if state else []
        factors += [self.item_names[item - 1]] if item else []
        return " * ".join(factors) or "1"

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return self.rows(observations, step, torch.arange(self.width, device=self.device))

    def rows(self, observations: Tensor, step: int, columns: Tensor | None = None) -> Tensor:
        if columns is None:
            return self(observations, step)
        states, items = self._factors(observations, step)
        actions = torch.arange(self.num_actions, device=self.device)[:, None]
        owners = pad(self.indicated, (self.products, 0), value=-1)[columns]
        indicators = (actions == owners).to(items.dtype)
        by_action = torch.where(owners < 0, items[:, columns % items.shape[1]], indicators)
        return states[..., None, columns // items.shape[1] * (owners < 0)] * by_action

    def taken(self, observations: Tensor, actions: Tensor, step: int) -> Tensor:
        states, items = self._factors(observations, step)
        products = (states[:, :, None] * items[actions, None]).flatten(1)
        return torch.cat([products, actions[:, None] == self.indicated], 1)

    def _factors(self, observations: Tensor, step: int) -> tuple[Tensor, Tensor]:
        states = self.encoder(observations, step)
        return pad(states, (1, 0), value=1.0), pad(self.items, (1, 0), value=1.0)
