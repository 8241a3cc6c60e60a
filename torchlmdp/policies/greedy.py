"""Acting greedily on action values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Featurizer
from torchlmdp.features.declared import reads_the_step
from torchlmdp.features.frozen import unshared_copy
from torchlmdp.features.selected import fingerprints
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.values import StepwiseQ
from torchlmdp.policies.base import (
    Follower,
    Policy,
    best_actions,
    best_listed,
    checked_steps,
    choose,
    greedy_probabilities,
    known_probabilities,
    uniform_actions,
)
from torchlmdp.policies.exported import ActionValues, demoted

_BUCKETS = 1021
_NOISE = 0.1  # The standard deviation of a real-valued entry's dither, as a share of its range.


class ValuePolicy(Policy, kind="greedy_policy"):
    """Greedy on a `head`, and uniform at the steps that it has no values for.

    The head reads a featurizer's rows, and of those only `columns[step]` if given, or else the
    `index` of an encoder of indicators. A list of each step's values stands for an `LSVIHead`.
    `featurizer` must not change afterwards. Actions outside `played` [A] are valued below all
    others. `fitted_on` holds a hash of each logged episode that the policy has seen.
    """

    _like: Tensor
    _on_levels = False  # Whether the head's values are those of levels, even for smooth terms.

    def __init__(
        self,
        spec: EnvSpec,
        featurizer: Any,
        head: LSVIHead | StepwiseQ | Sequence[nn.Module],
        columns: Sequence[Tensor] | Tensor | None = None,
        played: Tensor | None = None,
        fitted_on: Tensor | None = None,
    ) -> None:
        super().__init__(spec)
        self.featurizer, self.played, self.fitted_on = featurizer, played, fitted_on
        # It follows `.to()`, and spares each step a search of the featurizer for its device.
        self.register_buffer("_like", torch.zeros(0, device=featurizer.device), persistent=False)
        if not isinstance(head, nn.Module):
            head = LSVIHead(featurizer.width, spec.num_actions, 1, horizon=spec.horizon, fits=head)
        self.head: Any = head
        self.stationary = isinstance(head, LSVIHead) and head.horizon is None
        if isinstance(columns, Tensor):
            self.register_buffer("columns", columns)
        else:
            self.columns = columns

    @property
    def heads(self) -> Any:
        """Each step's values."""
        return self.head if isinstance(self.head, StepwiseQ) else self.head.fits

    def action_values(self, observations: Any, step: Any) -> Tensor:
        """A batch of observations and steps, as `act` takes them → [B, A]."""
        batch = self._batch(observations)
        steps = checked_steps(step, len(batch), self.spec.horizon)
        distinct = steps.unique().tolist() or [0]
        parts = [self._values(batch[steps == each], each) for each in distinct]
        joined = torch.cat([part.to(self.featurizer.device) for part in parts])
        return joined[steps.argsort(stable=True).argsort()]

    def _values(self, batch: Tensor, step: int) -> Tensor:
        step, heads = 0 if self.stationary else step, self.heads
        if step >= len(heads):
            return torch.zeros(len(batch), self.spec.num_actions)
        return demoted(heads[step](self._inputs(batch, step)), self.played)

    def _leverages(self, batch: Tensor, step: int) -> Tensor:
        """[B, A]: φᵀΛ⁻¹φ under the head's data, which is infinite at a step that had none."""
        step, heads = 0 if self.stationary else step, self.heads
        if step >= len(heads):
            return torch.full((len(batch), self.spec.num_actions), torch.inf)
        return heads[step].leverages(self._inputs(batch, step))

    def _inputs(self, batch: Tensor, step: int) -> Tensor:
        featurizer, batch = self.featurizer, batch.to(self._like.device)
        if not isinstance(featurizer, Featurizer):
            return featurizer.index(batch, step)
        columns = None if self.columns is None else self.columns[step].to(batch.device)
        return featurizer.rows(batch, step, columns)

    def repeats(self, step: int) -> bool:
        """Whether the rule at `step` is surely that of the step before."""
        if self.stationary or step >= len(self.heads):
            return self.stationary or step > len(self.heads)
        columns = self.columns
        return (
            self.heads[step] is self.heads[step - 1]
            and (columns is None or torch.equal(columns[step], columns[step - 1]))
            and not reads_the_step(self.featurizer)
        )

    def export(self) -> nn.Module:
        """A plain module, with a copy of the featurizer inside, for `torch.export` and ONNX.

        It maps observations [B, ...], steps [B] and a mask [B, A] to the action values [B, A].
        The mask is optional unless the policy was learned with one. Where actions are too many
        to list, as in a Box, it gives the best actions themselves.
        """
        return ActionValues(unshared_copy(self)).eval().requires_grad_(False)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        batch = self.spec.observation.batch(observations)
        best = best_listed if self._on_levels else best_actions
        return best(self._values(batch, step), generator, legal, self.spec.terms)

    def _probabilities(self, observations: Tensor, step: int, legal: Tensor | None) -> Tensor:
        return greedy_probabilities(self._values(observations, step), legal, self.spec.terms)


def linear_policy(
    spec: EnvSpec, featurizer: Featurizer, columns: Sequence[Tensor], weights: Sequence[Tensor]
) -> ValuePolicy:
    """From each step's own columns [s] and weights [blocks, s + 1], the intercept last."""
    slopes = pad_sequence([each[:, :-1].T for each in weights], batch_first=True).mT
    heads = StepwiseQ(slopes.contiguous(), torch.stack([each[:, -1] for each in weights]))
    return ValuePolicy(spec, featurizer, heads, pad_sequence(list(columns), batch_first=True))


class RepeatPenalised(Policy):
    """Greedy on `policy`'s values, less `penalty` each time that an episode repeats itself."""

    def __init__(self, policy: ValuePolicy, penalty: float) -> None:
        super().__init__(policy.spec)
        self.policy, self.penalty = policy, penalty

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor:
        """How often each action was taken, for observations hashed into buckets."""
        return torch.zeros(episodes, _BUCKETS, self.spec.num_actions)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        assert state is not None
        places = torch.arange(len(state)), fingerprints(observations.flatten(1)).cpu() % _BUCKETS
        values = self.policy._values(observations, step).cpu() - self.penalty * state[places]
        actions = best_actions(values, generator, legal, self.spec.terms)
        nearest = (actions.view(len(state), -1) + 0.5).long()
        state[places[0][:, None], places[1][:, None], nearest] += 1
        return actions


class Dithered(Follower):
    """Follows `first`, but with probability `epsilon` takes a uniform action, or level of an entry.

    An entry inside its range also moves a little at every step, which shows the slope there.
    """

    def __init__(self, first: Policy, epsilon: float) -> None:
        super().__init__(first)
        self.epsilon = epsilon

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        actions = choose(self.first, observations, step, generator, state, legal)
        if (terms := self.spec.terms) is not None and actions.is_floating_point():
            first, last = terms.firsts, terms.firsts + terms.spans
            inside = (first < actions) & (actions < last)
            noise = torch.randn(actions.shape, generator=generator) * inside
            actions = actions.addcmul(noise, terms.spans, value=_NOISE).clamp(first, last)
            uniform = first + torch.randint(2**30, actions.shape, generator=generator) % (
                terms.spans + 1
            )
        else:
            uniform = uniform_actions(len(actions), self.spec, generator, legal)
        random = torch.rand(actions.shape, generator=generator) < self.epsilon
        return torch.where(random, uniform, actions)

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        followed = known_probabilities(self.first, observations, step, legal)
        if followed is None:
            return None
        uniform = greedy_probabilities(torch.zeros_like(followed), legal, self.spec.terms)
        return followed.lerp(uniform, self.epsilon)
