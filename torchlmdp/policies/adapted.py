"""A policy in an environment whose spaces are laid out in another way than its own."""

from dataclasses import replace

import torch
from torch import Tensor

from torchlmdp.envs.matching import matched
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.policies.base import Follower, Policy, choose, known_probabilities


def adapted(policy: Policy, spec: EnvSpec) -> Policy:
    """A policy that plays in `spec` what `policy.act` gives. If there is none, it is refused."""
    return policy if policy.spec is spec else _Adapted(policy, spec)


class _Adapted(Follower):
    def __init__(self, first: Policy, spec: EnvSpec) -> None:
        super().__init__(first)
        self.spec = replace(spec, horizon=first.spec.horizon)
        self._places = _places(first.spec, spec)
        nothing = torch.zeros(0, *spec.observation.shape, dtype=spec.observation.dtype)
        self._seen(nothing, torch.ones(0, spec.num_actions, dtype=torch.bool))

    def _seen(self, observations: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The observations and the mask, as `first` reads them."""
        layout, legal = (
            self.first.spec.observation,
            None if legal is None else legal[:, self._places],
        )
        return layout.batch(matched(observations, self.spec.observation, layout, legal)), legal

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        seen, legal = self._seen(observations, legal)
        return self._places[choose(self.first, seen, step, generator, state, legal)]

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        seen, legal = self._seen(observations, legal)
        known = known_probabilities(self.first, seen, min(step, self.spec.horizon - 1), legal)
        return None if known is None else known[:, self._places.argsort()]


def _places(own: EnvSpec, other: EnvSpec) -> Tensor:
    """[A]: the number that `other` has for each action, or each term, of `own`."""
    require(
        own.num_actions == other.num_actions,
        f"env has {other.num_actions} actions, but the policy was learned for {own.num_actions}.",
    )
    places = {action: place for place, action in enumerate(other.action_meanings())}
    foreign = [action for action in own.action_meanings() if action not in places]
    require(
        not foreign,
        f"The policy was learned for the actions {foreign[:5]}, which are not among the "
        f"environment's: {list(places)[:10]}. Give the environment the policy's action space, or "
        "call policy.act in a loop of your own.",
    )
    return torch.tensor([places[action] for action in own.action_meanings()])
