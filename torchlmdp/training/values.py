"""Training an encoder so that values, rewards and the next inputs are linear in its features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.features.base import Encoder
from torchlmdp.matrices.columns import centre_and_spread

_MOST_CODES = 8  # Numbers that stand for an action in the prediction of its outcomes.
_OUTCOME_WEIGHT = 0.1  # Of the outcomes' mean squared error, beside the value's.


class Examples(NamedTuple):
    """n transitions: where each `starts` among `observations`, and its action's `terms` [n, J].

    `outcomes` [n, T] holds the reward, the end, and how the inputs changed, all standardised.
    `cumulative` [n] rises to 1, by the probability that each transition is drawn for a batch.
    """

    observations: Tensor
    starts: Tensor
    terms: Tensor
    outcomes: Tensor
    cumulative: Tensor


class LinearHeads(nn.Module):
    """Linear maps from features [B, width], whose last is 1, to Q and to a transition's outcomes.

    Q is a value of the state plus an advantage for each of the action's terms, in units that
    follow the targets. The outcomes are linear in the features times a code of the action.
    """

    units: Tensor

    def __init__(self, width: int, actions: int, entries: int, outcomes: int) -> None:
        super().__init__()
        self.entries, codes = entries, min(actions, _MOST_CODES)
        drawn = torch.randn(actions, codes, generator=torch.Generator().manual_seed(0))
        self.codes = nn.Parameter(torch.linalg.qr(drawn).Q * (actions / codes) ** 0.5)
        self.values = nn.Parameter(torch.zeros(1 + actions, width))
        self.outcomes = nn.Parameter(torch.zeros((1 + codes) * outcomes, width))
        self.register_buffer("units", torch.tensor([0.0, 1.0]))  # The targets' mean and spread.

    @torch.no_grad()
    def weights(self) -> Tensor:
        """[A, width]: each term's weights, for a Q less `units[0]` that is their mean."""
        return self.units[1] * (self.values[:1] + self.entries**0.5 * self.values[1:])

    @torch.no_grad()
    def standardised(self, targets: Tensor) -> Tensor:
        """Change the units to those of `targets` [n], in a way that leaves Q as it is."""
        (old_centre, old_spread), (centre, spread) = self.units, centre_and_spread(targets)
        self.values.mul_(old_spread / spread)
        self.values[0, -1] += (old_centre - centre) / spread
        self.units = torch.stack([centre, spread]).to(self.units)
        return ((targets - centre) / spread).to(self.units)

    def forward(self, features: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised Q [B] and the outcomes [B, T] of the actions `terms` [B, J]."""
        taken = features.new_zeros(len(terms), len(self.values))
        taken.scatter_(1, terms + 1, self.entries**-0.5)[:, 0] = 1
        values = (nn.functional.linear(features, self.values) * taken).sum(1)
        codes = torch.cat([taken[:, :1], taken[:, 1:] @ self.codes], 1)
        by_code = nn.functional.linear(features, self.outcomes).view(*codes.shape, -1)
        return values, (by_code * codes[..., None]).sum(1)


class ValueObjective:
    """The loss of an `encoder` and its `heads` on random batches, with `returns` [n] as targets."""

    def __init__(
        self,
        encoder: Encoder,
        heads: LinearHeads,
        examples: Examples,
        returns: Tensor,
        batch: int,
        generator: torch.Generator,
    ) -> None:
        self._encoder, self._heads, self._examples = encoder, heads, examples
        self._targets, self._batch, self._generator = heads.standardised(returns), batch, generator

    def __call__(self) -> Tensor:
        value_loss, outcomes, wanted = self._batch_results()
        return value_loss.add(nn.functional.mse_loss(outcomes, wanted), alpha=_OUTCOME_WEIGHT)

    @torch.no_grad()
    def losses(self) -> dict[str, float]:
        """For the dashboard: one batch's squared errors, as shares of the targets' variances."""
        value_loss, outcomes, wanted = self._batch_results()
        errors = (outcomes - wanted).square().mean(0)
        losses = {"value": value_loss, "reward": errors[0], "input": errors[2:].mean()}
        return {f"representation/{name}_loss": float(loss) for name, loss in losses.items()}

    def _batch_results(self) -> tuple[Tensor, Tensor, Tensor]:
        seen, starts, terms, wanted, cumulative = self._examples
        draws = torch.rand(self._batch, dtype=cumulative.dtype, generator=self._generator)
        rows = torch.searchsorted(cumulative, draws).to(seen.device)
        features = self._encoder(seen.index_select(0, starts[rows]), 0)
        values, outcomes = self._heads(features, terms.index_select(0, rows))
        value_loss = nn.functional.mse_loss(values, self._targets[rows])
        return value_loss, outcomes, wanted.index_select(0, rows)
