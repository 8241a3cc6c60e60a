"""Watching episodes through the ground truth, which the wrapped environment then hides."""

import torch
from torch import Tensor

from torchlmdp.envs.base import Environment, GroundTruth, Step, spec_of


class Onlooker(Environment):
    """Passes episodes through, and counts their steps. Subclasses read the `_truth`, if any.

    It offers no ground truth itself, so a learner that is handed it cannot read any.
    """

    def __init__(self, env: Environment) -> None:
        self._env, self.spec, self._step = env, spec_of(env), 0
        self._truth = env if isinstance(env, GroundTruth) else None

    @property
    def max_batch(self) -> int:
        return self._env.max_batch

    @property
    def max_steps(self) -> int:
        return self._env.max_steps

    def batch_size(self, episodes: int) -> int:
        return self._env.batch_size(episodes)

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        self._step = 0
        return self._env.reset(episodes, generator)

    def step(self, actions: Tensor) -> Step:
        self._step += 1
        return self._env.step(actions)

    def action_mask(self) -> Tensor | None:
        return self._env.action_mask()


class Monitor(Onlooker):
    """Records which episodes end, their latent states, and what their actions gave up."""

    _running: Tensor  # The numbers of the episodes that are under way.
    _started: int
    _given_up: float

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._best_reach: Tensor | None = None
        self.clear()

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        self._cut.append(self._running)
        self._running = torch.arange(self._started, self._started + episodes)
        self._started += episodes
        return super().reset(episodes, generator)

    def step(self, actions: Tensor) -> Step:
        if self._truth is not None:
            self._visits.setdefault(self._step, []).append(self._truth.latent_states())
            values = self._truth.optimal_action_values()
            self._given_up += float(values.amax(1).sum() - values.gather(1, actions[:, None]).sum())
        outcome = super().step(actions)
        if (ended := outcome.terminated | outcome.truncated).any():
            self._running = self._running[~ended]
        return outcome

    def clear(self) -> None:
        self._started, self._given_up, self._running = 0, 0.0, torch.arange(0)
        self._visits: dict[int, list[Tensor]] = {}
        self._cut: list[Tensor] = []

    def whole(self, episodes: int) -> Tensor:
        """Whether each of the latest `episodes` reached its end, and was not cut before."""
        latest = torch.arange(self._started - episodes, self._started)
        return ~torch.isin(latest, torch.cat([*self._cut, self._running]))

    def regret(self) -> float | None:
        """The sum of V*(x) − Q*(x, a) over the steps since `clear`, where Q* is known.

        For whole episodes its expectation is their regret, with far less noise than their returns.
        """
        return None if self._truth is None else self._given_up

    def coverage(self, step: int) -> float | None:
        """α since `clear`: the worst ratio of a state's frequency at `step` to its best."""
        if self._truth is None or step not in self._visits:
            return None
        if self._best_reach is None:
            self._best_reach = self._truth.best_reach()
        best = self._best_reach[step]
        frequency = torch.cat(self._visits[step]).bincount(minlength=len(best)) / self._started
        return float((frequency / best)[best > 1e-9].min())
