"""Watching episodes through the ground truth, which the wrapped environment then hides."""

import torch
from torch import Tensor

from torchlmdp.envs.base import Environment, GroundTruth, Step, spec_of


class Monitor(Environment):
    """Records the episodes' latent states, and what their actions gave up, where those are known.

    It offers no ground truth itself, so a learner that is handed it cannot read any.
    """

    def __init__(self, env: Environment) -> None:
        self._env, self.spec, self._step = env, spec_of(env), 0
        self._truth = env if isinstance(env, GroundTruth) else None
        self._best_reach: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        self._started, self._given_up = 0, 0.0
        # By step, and then by batch: the latent states before and after, and which episodes ended.
        self._moves: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = {}

    @property
    def max_batch(self) -> int:
        return self._env.max_batch

    @property
    def max_steps(self) -> int:
        return self._env.max_steps

    def batch_size(self, episodes: int) -> int:
        return self._env.batch_size(episodes)

    def action_mask(self) -> Tensor | None:
        return self._env.action_mask()

    def reset(self, episodes: int, generator: torch.Generator) -> Tensor:
        self._started, self._step = self._started + episodes, 0
        return self._env.reset(episodes, generator)

    def step(self, actions: Tensor) -> Step:
        if (truth := self._truth) is None:
            return self._env.step(actions)
        before, values = truth.latent_states().clone(), truth.optimal_action_values()
        self._given_up += float(values.amax(1).sum() - values.gather(1, actions[:, None]).sum())
        outcome = self._env.step(actions)
        move = before, truth.latent_states().clone(), outcome.terminated | outcome.truncated
        self._moves.setdefault(self._step, []).append(move)
        self._step += 1
        return outcome

    def regret(self) -> float | None:
        """The sum of V*(x) − Q*(x, a) over the steps since `clear`, where Q* is known.

        For whole episodes its expectation is their regret, with far less noise than their returns.
        """
        return None if self._truth is None else self._given_up

    def moves(self, step: int) -> Tensor | None:
        """[n, 2]: the latent states before and after `step`, if known. An end counts as −1."""
        pairs = []
        for before, after, ended in self._moves.get(step, ()):
            # Episodes that have just ended may have left the batch already.
            arrived = after[~ended] if len(after) == len(before) else after
            after = torch.full_like(before, -1).masked_scatter(~ended, arrived)
            pairs.append(torch.stack([before, after], 1))
        return torch.cat(pairs) if pairs else None

    def coverage(self, step: int) -> float | None:
        """α since `clear`: the worst ratio of a state's frequency at `step` to its best."""
        if self._truth is None or (moves := self.moves(step)) is None:
            return None
        if self._best_reach is None:
            self._best_reach = self._truth.best_reach()
        best = self._best_reach[step]
        frequency = moves[:, 0].bincount(minlength=len(best)) / self._started
        return float((frequency / best)[best > 1e-9].min())
