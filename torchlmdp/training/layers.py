"""The linear layers through which a network is trained: on action values, and on outcomes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlmdp.envs.actions import ActionTerms, entry_levels
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.base import Head
from torchlmdp.matrices.columns import centre_and_spread, with_intercept

_TAGS, _CHANGES = 4, 8  # Numbers that stand for an action, and for the inputs' change.
_OUTCOME_WEIGHT = 0.1  # Of the outcomes' mean squared error, beside that of the values.


class ValueLayer(Head):
    """Features [B, width], whose last is 1, → Q [B, A], as a value of the state plus advantages.

    Each action or term has an advantage of its `own`. It shares the others, as `codes` says. The
    weights are in units that follow the targets, as in PopArt (van Hasselt et al., 2016).

    The first features may come from two networks, `twin` from each. Each then has a Q that counts
    its own features twice and the other's not at all, and the layer's Q is their mean.
    """

    codes: Tensor
    twins: Tensor  # [width, 2]: how often each twin counts each feature.
    units: Tensor

    def __init__(self, width: int, spec: EnvSpec, twin: int = 0) -> None:
        super().__init__()
        signs = functional.pad(
            torch.tensor([1.0, -1]).repeat_interleave(twin), (0, width - 2 * twin)
        )
        self.register_buffer("twins", torch.stack([1 + signs, 1 - signs], 1), persistent=False)
        self.entries = 1 if spec.terms is None else len(spec.terms.sizes)
        codes, self._own_scale = torch.zeros(spec.num_actions, 0), self.entries**0.5
        if spec.terms is not None:
            codes = _term_trends(spec.terms)
        elif spec.combinations is not None:
            levels = entry_levels(spec.combinations)
            first, last = levels.aminmax(dim=0)
            trends = _trends((levels - first) / (last - first).clamp(min=1))
            codes = functional.one_hot(levels).sum(1) * levels.shape[1] ** -0.5
            self._own_scale = min(1, codes.shape[1] / len(codes)) ** 0.5
            codes = torch.cat([codes, trends], 1)
        self.register_buffer("codes", with_intercept(codes.float()), persistent=False)
        self.register_buffer("units", torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.shared = nn.Parameter(torch.zeros(self.codes.shape[1], width))
        self.own = nn.Parameter(torch.zeros(spec.num_actions, width))

    @property
    def centre(self) -> float:
        """The mean of the latest targets."""
        return float(self.units[0])

    @torch.no_grad()
    def weights(self) -> Tensor:
        """[A, width]: each action's weights for Q − `centre`."""
        return (self.units[1] * (self.codes @ self.shared + self._own_scale * self.own)).double()

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.weights().to(features).T).double().add_(self.centre)

    def lower(self, features: Tensor, shares: Tensor) -> Tensor:
        """[B]: the lower of the twins' values for an action, given as its `shares` [B, A]."""
        weights = shares.to(features) @ self.weights().to(features)
        return ((weights * features) @ self.twins).amin(1).double() + self.centre

    @torch.no_grad()
    def standardised(self, targets: Tensor, counts: Tensor) -> Tensor:
        """Change the units to those of `targets` [n], in a way that leaves Q as it is."""
        (old_centre, old_spread), (centre, spread) = self.units, centre_and_spread(targets, counts)
        for weights in self.parameters():
            weights.mul_(old_spread / spread)
        self.shared[-1, -1] += (old_centre - centre) / spread
        self.units = torch.stack([centre, spread])
        return ((targets - centre) / spread).to(self.own)

    def loss(
        self, features: Tensor, actions: Tensor, codes: Tensor, targets: Tensor, counts: Tensor
    ) -> Tensor:
        """The twins' mean squared error, on `standardised` targets [B, 1] with `counts` [B, 1]."""
        weights = torch.addmm(picked(self.own, actions), codes, self.shared, beta=self._own_scale)
        return (((weights * features) @ self.twins - targets).square() * counts).mean()


class OutcomeLayer(nn.Module):
    """Predicts the reward and the inputs' change from features times a random tag of the action.

    A linear MDP asks that of its features. Without it, LunarLander often learns only to hover.
    """

    tags: Tensor

    def __init__(self, width: int, actions: int) -> None:
        super().__init__()
        drawn = torch.randn(actions, _TAGS, generator=torch.Generator().manual_seed(0))
        self.register_buffer("tags", drawn, persistent=False)
        self.weight = nn.Parameter(torch.zeros((1 + _TAGS) * (1 + _CHANGES), width))

    def targets(self, rewards: Tensor, changes: Tensor) -> Tensor:
        """[n, 1 + 8]: `rewards` [n] and `changes` [n, c], standardised. Many are blended."""
        width = changes.shape[1]
        drawn = torch.randn(width, _CHANGES, generator=torch.Generator().manual_seed(0))
        blends = drawn if width > _CHANGES else torch.eye(width, _CHANGES)
        columns = rewards[:, None], _standardised(changes.double()) @ blends.to(rewards)
        return _standardised(torch.cat(columns, 1)).to(self.weight)

    def tags_of(self, actions: Tensor) -> Tensor:
        """[n, ·, 1]: the tags of `actions`, as `picked` takes them."""
        return with_intercept(_standardised(picked(self.tags, actions)))[..., None]

    def loss(self, features: Tensor, tags: Tensor, targets: Tensor) -> Tensor:
        by_tag = functional.linear(features, self.weight).view(len(features), 1 + _TAGS, -1)
        return _OUTCOME_WEIGHT * functional.mse_loss((by_tag * tags).sum(1), targets)


def picked(table: Tensor, actions: Tensor) -> Tensor:
    """The rows of `table` [A, ·] for listed `actions` [n], or their mean by the shares [n, A]."""
    return table.index_select(0, actions) if actions.ndim == 1 else actions @ table


def _trends(fractions: Tensor, pairs: bool = True) -> Tensor:
    """Entries from 0 to 1 [n, J] → a line and a parabola in each, and the product of each pair."""
    points, entries = 2 * fractions - 1, fractions.shape[1]
    first, second = torch.triu_indices(entries, entries, 1 if pairs else entries)
    products = points[:, first] * points[:, second] / max(1, entries - 1) ** 0.5
    return torch.cat([points, (3 * points.square() - 1) / 2, products], 1) / entries**0.5


def _term_trends(terms: ActionTerms) -> Tensor:
    """[A, ·]: the terms' values that make Q each of the `_trends`."""
    generator, entries = torch.Generator().manual_seed(0), len(terms.sizes)
    drawn = terms.at(torch.rand(8 * terms.count, entries, generator=generator))
    drawn = drawn if terms.smooth else drawn.round()
    trends = _trends(terms.fractions(drawn), terms.count > len(terms.values))
    return torch.linalg.pinv(terms.shares(drawn), rtol=1e-6) @ trends


def _standardised(values: Tensor) -> Tensor:
    centre, spread = centre_and_spread(values)
    return ((values - centre) / spread).clamp(-5, 5)
