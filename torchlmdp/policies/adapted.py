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
        self._places = None if _same_box(first.spec, spec) else _places(first.spec, spec)
        nothing = torch.zeros(0, *spec.observation.shape, dtype=spec.observation.dtype)
        self._seen(nothing, torch.ones(0, spec.num_actions, dtype=torch.bool))

    def _seen(self, observations: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The observations and the mask, as `first` reads them."""
        layout = self.first.spec.observation
        legal = None if legal is None or self._places is None else legal[:, self._places]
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
        actions = choose(self.first, seen, step, generator, state, legal)
        if self._places is not None:
            return self._places[actions]
        return self.spec.terms.positions(self.first.spec.own_actions(actions))  # type: ignore[union-attr]

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        seen, legal = self._seen(observations, legal)
        known = known_probabilities(self.first, seen, min(step, self.spec.horizon - 1), legal)
        return None if known is None or self._places is None else known[:, self._places.argsort()]


def _same_box(own: EnvSpec, other: EnvSpec) -> bool:
    """Whether `other` takes any real value within the bounds that `own` was made for."""
    ours, box = own.terms, other.terms
    if ours is None or box is None or not box.smooth or list(ours.shape) != list(box.shape):
        return False
    return torch.equal(ours.bounds.float(), box.bounds.float())


def _places(own: EnvSpec, other: EnvSpec) -> Tensor:
    """[A]: the number that `other` has for each action, or each term, of `own`."""
    remedy = "Give the environment the policy's action space, or call policy.act in your own loop."
    require(
        not own.smooth,
        "The policy plays any value in its Box, and some are not among the environment's actions, "
        f"or those have other bounds. {remedy}",
    )
    require(
        own.num_actions == other.num_actions,
        f"env has {other.num_actions} actions, but the policy was learned for {own.num_actions}.",
    )
    places = {action: place for place, action in enumerate(other.action_meanings())}
    foreign = [action for action in own.action_meanings() if action not in places]
    require(
        not foreign,
        f"The policy was learned for the actions {foreign[:5]}, which are not among the "
        f"environment's: {list(places)[:10]}. {remedy}",
    )
    return torch.tensor([places[action] for action in own.action_meanings()])
