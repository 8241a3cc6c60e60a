"""The contract of a policy, and the policies made from other policies."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.envs.actions import ActionTerms
from torchlmdp.envs.columns import as_array
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.policies.masks import given_mask
from torchlmdp.serialization import Rebuildable


class Policy(Rebuildable, nn.Module):
    """A frozen rule for choosing actions. Subclasses define `forward`."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.spec = spec
        self._fallback_generator: torch.Generator | None = None
        self._orders: dict[frozenset[str], Sequence[str]] = {}  # Of the tables that it has read.

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor | None:
        """The `state` [B] that `act` keeps for each episode, such as a mixture's member."""
        return None

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        """[B, *shape] → actions from 0, [B], among the `legal` ones [B, A] if those are given.

        Where the spec has `terms`, actions are positions [B, J]. The generator, the mask and the
        actions are on the CPU.
        """
        raise NotImplementedError

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """`forward`, or `act` when there is no generator."""
        if len(arguments) < 3 and "generator" not in keywords:
            return self.act(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def export(self) -> nn.Module:
        """A plain module from observations and steps to action values, for a greedy policy."""
        raise InputError(
            f"A {type(self).__name__} has no action values to export. Only a greedy policy does, "
            "such as a learner's or a member of a cover."
        )

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        """Float64 [B, A] on the CPU: each action's probability, if that is known.

        With terms, each entry is drawn on its own, and its terms' probabilities sum to 1.
        """
        return None

    @torch.no_grad()
    def act(
        self,
        observations: Any,
        step: Any,
        mask: Any = None,
        *,
        generator: torch.Generator | None = None,
        state: Tensor | None = None,
    ) -> Any:
        """The environment's own actions, [B, ...], for a batch as a Gymnasium vector env gives it.

        `step` counts from 0 within the episode, and is an int or [B]. A tensor gives a tensor;
        any other batch gives a NumPy array. `mask` [B, A] marks the legal actions. A policy that
        was learned with masks needs one, and reads a Dict observation's `action_mask` by itself.
        A policy from a log with named columns matches a DataFrame's by name, and gives labels.
        """
        batch = self._batch(observations)
        legal = given_mask(self.spec, observations, batch, mask)
        steps = checked_steps(step, len(batch), self.spec.horizon)
        actions = _room_for_actions(self.spec, len(batch))
        generator = self._generator(generator)
        for value in steps.unique().tolist():
            rows = steps == value
            members = None if state is None else torch.as_tensor(state)[rows]
            allowed = None if legal is None else legal[rows]
            chosen = choose(self, batch[rows], value, generator, members, allowed)
            actions[rows] = chosen.to(actions)
            if members is not None:
                torch.as_tensor(state)[rows] = members
        return self.spec.user_actions(actions, observations)

    def _batch(self, observations: Any) -> Tensor:
        layout = self.spec.observation
        if layout.columns is None and (names := layout.named_by(observations).columns):
            require(
                self._orders.setdefault(frozenset(names), names) == names,
                f"The columns {names[:10]} came in another order before, and this policy was "
                "learned without names. Always give them in the order that it was learned with.",
            )
        return checked_batch(layout, observations)

    def _generator(self, given: torch.Generator | None) -> torch.Generator:
        if given is not None:
            return given
        if self._fallback_generator is None:
            self._fallback_generator = torch.Generator().manual_seed(0)
        return self._fallback_generator


class UniformPolicy(Policy, kind="uniform_policy"):
    """Every action with the same probability, or with `on_levels` only those at the levels."""

    def __init__(self, spec: EnvSpec, on_levels: bool = False) -> None:
        super().__init__(spec)
        self.on_levels = on_levels

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        count, terms = len(observations), self.spec.terms
        if terms is not None and terms.smooth and legal is None and not self.on_levels:
            return terms.uniform(count, generator)
        return uniform_actions(count, self.spec, generator, legal)

    def _probabilities(self, observations: Tensor, step: int, legal: Tensor | None) -> Tensor:
        return greedy_probabilities(
            torch.zeros(len(observations), self.spec.num_actions), legal, self.spec.terms
        )


class Mixture(Policy, kind="mixture"):
    """Draws one of `members` for each episode, in proportion to `weights`."""

    weights: Tensor

    def __init__(
        self, members: Sequence[Policy], weights: Tensor | Sequence[float] | None = None
    ) -> None:
        require(
            len(members) and all(isinstance(member, Policy) for member in members),
            "members must be a list of one or more policies.",
        )
        super().__init__(members[0].spec)
        specs = {id(member.spec): member.spec for member in members}.values()
        meanings = [
            (spec.observation.names, spec.observation.part_columns, spec.action_meanings())
            for spec in specs
        ]
        require(
            all(each == meanings[0] for each in meanings),
            "members must have the same entries in their observations, and the same actions, in "
            "the same order. Learn them for one space.",
        )
        self.members: Any = nn.ModuleList(members)
        weights = torch.ones(len(members)) if weights is None else torch.as_tensor(weights)
        require(
            weights.shape == (len(members),) and weights.min() >= 0 and weights.sum() > 0,
            f"weights must be {len(members)} numbers, none negative and not all zero.",
        )
        self.register_buffer("weights", weights / weights.sum())

    def _arguments(self) -> dict[str, Any]:
        return {"members": list(self.members)}

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor:
        generator = self._generator(generator)
        state = torch.multinomial(self.weights.cpu(), episodes, True, generator=generator)
        for index, member in enumerate(self.members):
            # A member that is a mixture itself keeps its own draw in the higher digits.
            if (inner := member.start(episodes, generator)) is not None:
                state += (state == index) * inner * len(self.members)
        return state

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        if state is None:
            raise InputError(
                "A mixture keeps one member for a whole episode. "
                "Call state = policy.start(episodes) at each reset, and pass state=state to act."
            )
        drawn, inner = state % len(self.members), state // len(self.members)
        actions = _room_for_actions(self.spec, len(observations))
        for index, member in enumerate(self.members):
            rows = (drawn == index).nonzero().squeeze(1)
            if len(rows):
                allowed = None if legal is None else legal[rows]
                seen, own = observations[rows], inner[rows]
                actions[rows] = choose(member, seen, step, generator, own, allowed).to(actions)
                state[rows] = index + own * len(self.members)
        return actions


class Follower(Policy):
    """A policy that is built on `first`, and keeps no state for an episode but that one's."""

    def __init__(self, first: Policy) -> None:
        super().__init__(first.spec)
        self.first = first

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor | None:
        return self.first.start(episodes, generator)


class RollIn(Follower, kind="roll_in"):
    """Follows `first` for `steps` steps, acts uniformly once, and then follows `then`.

    Without `then`, it goes on acting uniformly.
    """

    def __init__(self, first: Policy, steps: int, then: Policy | None = None) -> None:
        super().__init__(first)
        self.steps, self.then = steps, then
        self._uniform = UniformPolicy(first.spec)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        if step < self.steps:
            return choose(self.first, observations, step, generator, state, legal)
        policy = self._uniform if step == self.steps or self.then is None else self.then
        return choose(policy, observations, step, generator, None, legal)


def checked_batch(layout: ObservationSpec, observations: Any, name: str = "observations") -> Tensor:
    """`layout.batch`, which is refused if it holds a NaN or an infinity."""
    batch = layout.batch(observations, add_texts=False)
    # The sum is a quick screen; it can overflow, so the entries have the last word.
    if batch.is_floating_point() and not math.isfinite(batch.sum()) and not batch.isfinite().all():
        row, entry = (~batch.isfinite()).flatten(1).nonzero()[0].tolist()
        raise InputError(
            f"{name} has a NaN or infinite {layout.names[entry]} in row {row}. Fill it."
        )
    return batch


def checked_steps(step: Any, count: int, horizon: int) -> Tensor:
    """One step, or one for each of `count` observations → [count]."""
    steps = torch.as_tensor(step if isinstance(step, Tensor) else as_array(step)).cpu()
    require(
        steps.shape in ((), (count,)) and (steps >= 0).all(),
        f"step must be one step from 0, or one for each of the {count} observations.",
    )
    # A vector env shows an episode's last observation too, one step past the horizon.
    return steps.long().expand(count).clamp(max=horizon - 1)


def known_probabilities(
    policy: Policy, observations: Tensor, step: int, legal: Tensor | None
) -> Tensor | None:
    """[B, A]: each action's probability, unless a subclass has since changed how it is chosen."""
    if policy.spec.smooth:
        return None
    for owner in type(policy).__mro__:
        if "_probabilities" in vars(owner):
            return policy._probabilities(observations, step, legal)
        if "forward" in vars(owner):
            break
    return None


def choose(
    policy: Policy,
    observations: Tensor,
    step: int,
    generator: torch.Generator,
    state: Tensor | None,
    legal: Tensor | None,
) -> Tensor:
    """The policy's actions. One that the mask forbids is refused, and so never played."""
    actions = policy.forward(observations, step, generator, state, legal)
    if legal is not None and not legal.gather(1, actions.view(len(legal), -1).long()).all():
        raise InputError(
            f"{type(policy).__name__} chose an action that the mask forbids at step {step}. "
            "Its forward must choose among the actions that its argument legal marks."
        )
    return actions


def uniform_actions(
    count: int, spec: EnvSpec, generator: torch.Generator, legal: Tensor | None
) -> Tensor:
    """Uniform among the listed actions, or among each entry's levels."""
    if legal is None and spec.terms is None:
        return torch.randint(spec.num_actions, (count,), generator=generator)
    return best_listed(torch.zeros(count, spec.num_actions), generator, legal, spec.terms)


def best_actions(
    action_values: Tensor,
    generator: torch.Generator,
    legal: Tensor | None = None,
    terms: ActionTerms | None = None,
) -> Tensor:
    """[B, A] → on the CPU, the legal action of the highest value, ties broken at random."""
    if terms is None or not terms.smooth or legal is not None:
        return best_listed(action_values, generator, legal, terms)
    values = action_values.cpu()
    tied = (values == values[:, :1]).all(1, keepdim=True)
    if not tied.any():
        return terms.best(values)
    uniform = terms.uniform(len(values), generator)
    return uniform if tied.all() else uniform.where(tied, terms.best(values))


def best_listed(
    action_values: Tensor,
    generator: torch.Generator,
    legal: Tensor | None = None,
    terms: ActionTerms | None = None,
) -> Tensor:
    """`best_actions` among the listed actions, or among each entry's levels."""
    best = _is_best(action_values, legal, terms)
    scores = torch.add(best, torch.rand(best.shape, generator=generator), alpha=0.5)
    return scores.argmax(-1) if terms is None else terms.best_levels(scores)


def greedy_probabilities(
    action_values: Tensor, legal: Tensor | None = None, terms: ActionTerms | None = None
) -> Tensor:
    """[B, A] → float64 [B, A] on the CPU: the probability that `best_actions` gives each.

    For smooth terms it is J times the best action's shares.
    """
    if terms is not None and terms.smooth and legal is None:
        return len(terms.sizes) * terms.shares(terms.best(action_values.cpu()))
    best = _is_best(action_values, legal, terms).double()
    return best / entry_totals(best, terms)


def entry_totals(shares: Tensor, terms: ActionTerms | None) -> Tensor:
    """[B, A] → each row's sum [B, 1], or with terms the sum of each one's entry [B, A]."""
    if terms is None:
        return shares.sum(1, keepdim=True)
    return terms.by_entry(shares).clamp(min=0).sum(2)[:, terms.entries]


def _is_best(action_values: Tensor, legal: Tensor | None, terms: ActionTerms | None) -> Tensor:
    values = action_values.cpu()
    if legal is not None:
        values = values.masked_fill(~legal, -torch.inf)
    if terms is None:
        return values == values.amax(1, keepdim=True)
    return values[:, : len(terms.values)] == terms.by_entry(values).amax(2)[:, terms.entries]


def _room_for_actions(spec: EnvSpec, count: int) -> Tensor:
    entries = () if spec.terms is None else (len(spec.terms.sizes),)
    return torch.empty(count, *entries, dtype=torch.float32 if spec.smooth else torch.long)
