"""The contract of an environment, and the separate one for its ground truth."""

from abc import ABC, ABCMeta, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require


class Step(NamedTuple):
    """The outcome of one action in each running episode. All but `observations` are [B]."""

    observations: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class Environment(ABC):
    """Runs a batch of episodes in step, on the CPU, with no autoreset.

    An episode leaves the batch once a `Step` has reported its end; the others keep their order.
    Every episode ends within `max_steps` steps.
    """

    spec: EnvSpec

    @property
    def max_batch(self) -> int:
        """The most episodes to run at once."""
        return max(1, min(4096, 2**23 // self.spec.observation.size))

    @property
    def max_steps(self) -> int:
        """The most steps of an episode. It may exceed `spec.horizon` only if that is open."""
        return self.spec.horizon

    def batch_size(self, episodes: int) -> int:
        """How many of `episodes` episodes the next `reset` may start."""
        return min(episodes, self.max_batch)

    @abstractmethod
    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        """Start `episodes` episodes, whose randomness comes from `generator` → [B, *shape]."""

    @abstractmethod
    def step(self, actions: Tensor) -> Step:
        """Take one action, from 0, in each running episode."""

    def action_mask(self) -> Tensor | None:
        """Bool [B, A]: the legal actions, or None unless `spec.masked`.

        Its rows are those of the observations that the last `reset` or `step` returned. Each has a
        legal action: an episode that ended with none gets all of them.
        """
        return None

    def close(self) -> None:  # noqa: B027  Most environments hold nothing to release.
        """Release whatever the environment holds."""


def spec_of(env: Environment) -> EnvSpec:
    """`env.spec`. A Gymnasium environment has an attribute of that name too, so it is refused."""
    require(
        isinstance(env, Environment),
        f"env is a {type(env).__name__}, not a torchlmdp Environment. For Gymnasium's, use "
        "env=gym env.id=ID, or in Python torchlmdp.envs.GymEnvironment(id).",
    )
    return env.spec


def vouches_for(env: object, claim: str) -> bool:
    """Whether `env` has the method `claim`, and no user's code has since changed its episodes."""
    for owner in (env, *type(env).__mro__):
        members = getattr(owner, "__dict__", {})
        if claim in members:
            return members[claim] is not None
        changes = members.keys() & {"reset", "step", "_outcomes", "action_mask"}
        if changes and not members.get("__module__", "").startswith("torchlmdp."):
            break
    return False


class _Vouched(ABCMeta):
    def __instancecheck__(cls, env: object) -> bool:
        return all(vouches_for(env, claim) for claim in cls.__abstractmethods__)


class GroundTruth(metaclass=_Vouched):
    """What an environment may know about itself. Evaluation reads it; learners never do.

    Any environment with these methods is an instance, but for one that inherits them and plays
    its episodes in a way of its own, since they then describe another task.
    """

    @abstractmethod
    def optimal_return(self) -> float:
        """The best expected return, V*."""

    @abstractmethod
    def best_reach(self) -> Tensor:
        """[H, S]: the highest probability that any policy gives each latent state."""

    @abstractmethod
    def latent_states(self) -> Tensor:
        """[B]: the latent state of each running episode."""

    @abstractmethod
    def optimal_action_values(self) -> Tensor:
        """[B, A]: Q* in each running episode."""
