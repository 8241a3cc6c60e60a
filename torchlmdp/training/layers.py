"""The linear layers through which a network is trained: on action values, and on outcomes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.envs.actions import entry_levels
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.base import Head
from torchlmdp.matrices.columns import centre_and_spread, with_intercept

_TAGS, _CHANGES = 4, 8  # Numbers that stand for an action, and for the inputs' change.
_OUTCOME_WEIGHT = 0.1  # Of the outcomes' mean squared error, beside that of the values.


class ValueLayer(Head):
    """Features [B, width], whose last is 1, → Q [B, A], as a value of the state plus advantages.

    Each level of each entry of an action has an advantage, which all actions with that level share.
    Listed combinations also have one each, which learns the more slowly the more there are. Weights
    are in units that follow the targets, as in PopArt (van Hasselt et al., 2016).
    """

    codes: Tensor
    scales: Tensor
    units: Tensor

    def __init__(self, width: int, spec: EnvSpec) -> None:
        super().__init__()
        actions = torch.arange(spec.num_actions)
        self.entries = 1 if spec.terms is None else len(spec.terms.sizes)
        codes = torch.stack([0 * actions, 1 + actions], 1)
        scales = [1.0, self.entries**0.5]  # Q is the mean of the terms.
        if spec.combinations is not None:
            levels = entry_levels(spec.combinations)
            scales[1] = min(1, (int(levels.max()) + 1) / len(actions)) ** 0.5
            scales += [levels.shape[1] ** -0.5] * levels.shape[1]
            codes = torch.cat([codes, 1 + len(actions) + levels], 1)
        # For each action, the rows of `weight` that add up to its weights, times `scales`.
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", torch.tensor(scales), persistent=False)
        self.register_buffer("units", torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.weight = nn.Parameter(torch.zeros(int(codes.max()) + 1, width))

    @property
    def centre(self) -> float:
        """The mean of the latest targets."""
        return float(self.units[0])

    @torch.no_grad()
    def weights(self) -> Tensor:
        """[A, width]: each action's weights for Q − `centre`."""
        return (self.units[1] * (self.scales @ self.weight[self.codes])).double()

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.weights().to(features).T).double().add_(self.centre)

    @torch.no_grad()
    def standardised(self, targets: Tensor) -> Tensor:
        """Change the units to those of `targets` [n], in a way that leaves Q as it is."""
        (old_centre, old_spread), (centre, spread) = self.units, centre_and_spread(targets)
        self.weight.mul_(old_spread / spread)
        self.weight[0, -1] += (old_centre - centre) / spread
        self.units = torch.stack([centre, spread])
        return ((targets - centre) / spread).to(self.weight)

    def terms_of(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Batches of actions [U, B, J] → the rows of `weight` that each reads, and scales."""
        codes = self.codes[actions].flatten(2)
        scales = (self.scales / self.entries).repeat(codes.shape[1], self.entries)
        return codes, scales.expand(codes.shape)

    def loss(self, features: Tensor, codes: Tensor, scales: Tensor, targets: Tensor) -> Tensor:
        """The mean squared error on one batch, whose `targets` [B] are `standardised`."""
        weights = functional.embedding_bag(
            codes, self.weight, mode="sum", per_sample_weights=scales
        )
        return functional.mse_loss((weights * features).sum(1), targets)


class OutcomeLayer(nn.Module):
    """Predicts the reward and the inputs' change from features times a random tag of the action.

    A linear MDP asks that of its features. Without it, LunarLander often learns only to hover.
    """

    tags: Tensor

    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        drawn = torch.randn(actions, _TAGS, generator=torch.Generator().manual_seed(0))
        self.register_buffer("tags", with_intercept(drawn), persistent=False)
        self.weight = nn.Parameter(torch.zeros((1 + _TAGS) * (1 + _CHANGES), width))

    def targets(self, rewards: Tensor, changes: Tensor) -> Tensor:
        """[n, 1 + 8]: `rewards` [n] and `changes` [n, c], standardised. Many are blended."""
        width = changes.shape[1]
        drawn = torch.randn(width, _CHANGES, generator=torch.Generator().manual_seed(0))
        blends = drawn if width > _CHANGES else torch.eye(width, _CHANGES)
        columns = rewards[:, None], _standardised(changes.double()) @ blends.to(rewards)
        return _standardised(torch.cat(columns, 1)).to(self.weight)

    def tags_of(self, actions: Tensor) -> Tensor:
        """Batches of actions [U, B, J] → [U, B, ·, 1]."""
        tags = self.tags[actions].sum(2) / actions.shape[2] ** 0.5
        return tags.index_fill(2, torch.tensor(_TAGS, device=tags.device), 1)[..., None]

    def loss(self, features: Tensor, tags: Tensor, targets: Tensor) -> Tensor:
        by_tag = functional.linear(features, self.weight).view(len(features), 1 + _TAGS, -1)
        return _OUTCOME_WEIGHT * functional.mse_loss((by_tag * tags).sum(1), targets)


def _standardised(values: Tensor) -> Tensor:
    centre, spread = centre_and_spread(values)
    return ((values - centre) / spread).clamp(-5, 5)
