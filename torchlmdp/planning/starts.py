"""Where discounted value iteration starts from."""

from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.planning.bonuses import Estimate
from torchlmdp.planning.regressors import Linear
from torchlmdp.serialization import describe, rebuild


class WarmStarts:
    """The heads of the last plans with and without optimism, which read the present features."""

    def __init__(self) -> None:
        self.forget()

    def forget(self, action_values: Tensor | None = None) -> None:
        """The features have changed. The next plan starts from `action_values` [m, A], if given."""
        self._heads: dict[bool, nn.Module] = {}
        self._carried = action_values

    def keep(self, estimate: Estimate, hopeful: bool) -> None:
        self._heads[hopeful], self._carried = estimate.head(), None

    def values(self, regressor: Linear, hopeful: bool) -> tuple[Tensor | None, bool]:
        """Action values at the regressor's states, and whether they are of a plan of that kind."""
        head = self._heads.get(hopeful, self._heads.get(not hopeful))
        return self._carried if head is None else regressor.evaluate(head), hopeful in self._heads

    def state(self) -> dict[bool, Any]:
        return describe(self._heads)

    def restore(self, state: dict[bool, Any], device: torch.device) -> None:
        self._heads = {hopeful: head.to(device) for hopeful, head in rebuild(state).items()}
