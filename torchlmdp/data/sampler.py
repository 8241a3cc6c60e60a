"""Running policies in an environment, against a budget of episodes or steps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Frames, Transitions
from torchlmdp.envs.base import Environment, Step, spec_of
from torchlmdp.errors import InputError
from torchlmdp.policies.base import Policy, choose

_FEWEST_EPISODES = 20


class Rollout(NamedTuple):
    """The kept transitions, and each episode's return and number of steps."""

    pieces: list[Transitions]
    returns: Tensor
    lengths: Tensor

    @staticmethod
    def joined(parts: "list[Rollout]") -> "Rollout":
        pieces, returns, lengths = zip(*parts, strict=True)
        return Rollout([p for part in pieces for p in part], torch.cat(returns), torch.cat(lengths))


class Sampler:
    """A learner's only access to its environment, within `episodes` episodes and `steps` steps.

    Either limit may be None. An episode starts only if the steps that are left could finish it,
    unless `cuts` is set.
    """

    def __init__(
        self,
        env: Environment,
        episodes: int | None,
        generator: torch.Generator,
        steps: int | None = None,
        cuts: bool = False,
    ) -> None:
        self._env, self._most_episodes, self._cuts = env, episodes, cuts
        self.spec, self.most_steps, self.generator = spec_of(env), steps, generator
        self.episodes = 0
        self.steps = 0
        self._longest = self.spec.horizon
        if steps is not None and self.spec.open_ended:  # It may never end an episode by itself.
            self._longest = min(self._longest, math.ceil(steps / _FEWEST_EPISODES))

    @property
    def remaining(self) -> int:
        """The episodes that are left. Under a limit on steps this is an estimate."""
        left = math.inf if self._most_episodes is None else self._most_episodes - self.episodes
        if self.most_steps is not None:
            length = self.steps / self.episodes if self.steps else self._longest
            steps = self.most_steps - self.steps
            left = min(left, math.ceil(steps / length) if self._affordable(self._longest) else 0)
        return int(left)

    @property
    def budget(self) -> int:
        return self.episodes + self.remaining

    @property
    def limit(self) -> str:
        """The budget as a message should name it."""
        if self.most_steps is None:
            return f"episodes={self.budget}"
        return f"steps={self.most_steps}, which allows {self.budget} episodes,"

    @property
    def spent(self) -> float:
        """The share of the budget that is used."""
        shares = (
            self.episodes / (self._most_episodes or math.inf),
            self.steps / (self.most_steps or math.inf),
        )
        return max(shares) if self.remaining else 1.0

    def _affordable(self, stop: int) -> float:
        if self.most_steps is None:
            return math.inf
        steps = self.most_steps - self.steps
        return max(steps // stop, self._cuts and steps > 0)

    @torch.no_grad()
    def rollout(
        self, policy: Policy, episodes: int, *, stop: int | None = None, keep_from: int = 0
    ) -> Rollout:
        """Run `episodes` episodes for at most `stop` steps; keep the steps from `keep_from` on.

        It runs fewer if the steps run out.
        """
        if episodes > self.remaining:
            raise InputError(
                f"{self.limit} is too small: {self.remaining} are left, "
                f"and the next fit needs {episodes}."
            )
        stop = self._longest if stop is None else min(stop, self._longest)
        batches, goal = [], self.episodes + episodes
        while size := int(min(goal - self.episodes, self._env.max_batch, self._affordable(stop))):
            left = (self.most_steps or math.inf) - self.steps
            batches.append(self._batch(policy, size, int(min(stop, left)), keep_from))
        return Rollout.joined(batches)

    def uncut(self, latest: Rollout) -> list[float]:
        """Its returns, without that of an episode which the budget's last step may have cut."""
        return latest.returns[: len(latest.returns) - (self.steps == self.most_steps)].tolist()

    def warnings(self, pieces: list[Transitions]) -> list[str]:
        """Whether the budget cut most episodes short of the horizon."""
        cut = sum(int(((x.steps == self._longest - 1) & ~x.terminated).sum()) for x in pieces)
        if self._longest == self.spec.horizon or 2 * cut <= self.episodes:
            return []
        return [
            f"The environment has no time limit, so steps={self.most_steps} cut most episodes at "
            f"{self._longest} steps. If later steps matter, set env.horizon."
        ]

    def _batch(self, policy: Policy, episodes: int, stop: int, keep_from: int) -> Rollout:
        self.episodes += episodes
        observations, legal = self._env.reset(episodes, self.generator), self._env.action_mask()
        _require_finite(observations, "observation", 0)
        state = policy.start(episodes, self.generator)
        running = torch.arange(episodes)
        rewards: list[tuple[Tensor, Tensor]] = []
        kept = _Recorder()
        for step in range(stop):
            actions = choose(policy, observations, step, self.generator, state, legal)
            if step == max(keep_from, 0):
                kept.begin(observations, legal)
            outcome, legal = self._env.step(actions), self._env.action_mask()
            _require_finite(outcome.rewards, "reward", step)
            _require_finite(outcome.observations, "observation", step + 1)
            rewards.append((running, outcome.rewards.clone()))
            if step >= keep_from:
                kept.add(step, actions, outcome, legal)
            observations, ended = outcome.observations, outcome.terminated | outcome.truncated
            if ended.any():
                going = ~ended
                running, observations = running[going], observations[going]
                state, legal = (None if each is None else each[going] for each in (state, legal))
                kept.drop_ended(going)
                if not len(running):
                    break
        owners, amounts = map(torch.cat, zip(*rewards, strict=True))
        self.steps += len(owners)
        return Rollout(kept.pieces(), owners.bincount(amounts.double()), owners.bincount())

    def state(self) -> dict[str, Any]:
        generator = self.generator.get_state()
        return {"episodes": self.episodes, "steps": self.steps, "generator": generator}

    def restore(self, state: dict[str, Any]) -> None:
        self.episodes, self.steps = state["episodes"], state["steps"]
        self.generator.set_state(state["generator"])


class _Recorder:
    """Builds one batch's transitions, so that a step's successor is the next step's start.

    It copies what it is given, since an environment may write each step into the same tensors.
    """

    def __init__(self) -> None:
        self._frames: list[Tensor] = []
        self._masks: list[Tensor] = []
        self._stored = 0
        self._current = torch.zeros(0, dtype=torch.long)
        self._rows: list[tuple[Tensor, ...]] = []

    def begin(self, observations: Tensor, legal: Tensor | None) -> None:
        self._current = self._store(observations, legal)

    def add(self, step: int, actions: Tensor, outcome: Step, legal: Tensor | None) -> None:
        before, self._current = self._current, self._store(outcome.observations, legal)
        steps = torch.full_like(actions, step)
        self._rows.append((before, self._current, steps, actions, *map(torch.clone, outcome[1:])))

    def drop_ended(self, going: Tensor) -> None:
        if self._rows:
            self._current = self._current[going]

    def pieces(self) -> list[Transitions]:
        if not self._rows:
            return []
        columns = map(torch.cat, zip(*self._rows, strict=True))
        legal = torch.cat(self._masks) if self._masks else None
        return [Transitions(Frames.of(self._frames, legal), *columns)]

    def _store(self, observations: Tensor, legal: Tensor | None) -> Tensor:
        self._frames.append(observations.clone())
        if legal is not None:
            self._masks.append(legal.clone())
        self._stored += len(observations)
        return torch.arange(self._stored - len(observations), self._stored)


def _require_finite(values: Tensor, what: str, step: int) -> None:
    # The sum is a quick screen; it can overflow, so the entries have the last word.
    if values.is_floating_point() and not values.sum().isfinite() and not values.isfinite().all():
        raise InputError(f"The environment gave a NaN or infinite {what} at step {step}.")
