"""The learner, for a loop that its user owns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp import files
from torchlmdp.algorithms.auto import auto_learner
from torchlmdp.data.actions import ActionSet, numbered
from torchlmdp.data.decisions import Answered, EpisodeId, Ledger, checked_ids
from torchlmdp.data.episode_log import EpisodeLog
from torchlmdp.data.logged import LoggedData, episode_steps, require_log
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.spec import EnvSpec, Space
from torchlmdp.errors import InputError, checked_seed, require, whole
from torchlmdp.policies.base import Policy, checked_batch
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.masks import given_mask
from torchlmdp.serialization import describe, rebuild


class Agent:
    """Acts when it is asked to, and learns from rewards whenever they come. It needs no budget.

    It chooses its features as `auto` does. `observation_space` is a Gymnasium space or a log's
    `space`, and `action_space` a Gymnasium space or a list of labels. An episode ends after
    `horizon` steps, if that is given, and `horizon=1` makes a contextual bandit. At most
    `most_waiting` episodes are open at once: beyond that, the one that has been idle longest is
    dropped. A refused call changes nothing. Calls from several threads need a lock around them.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Space | Sequence[Any],
        horizon: int | None = None,
        seed: int = 0,
        *,
        most_waiting: int = 100_000,
    ) -> None:
        spec = EnvSpec.of(observation_space, spaces.Discrete(1), horizon)
        spec = replace(spec, **vars(ActionSet.of(action_space)))
        self._start(spec, checked_seed("seed", seed), whole("most_waiting", most_waiting))

    def _start(self, spec: EnvSpec, seed: int, most_waiting: int) -> None:
        self.spec, self._generator = spec, torch.Generator().manual_seed(seed)
        self._learner, self._ledger = (
            auto_learner(spec, self._generator),
            Ledger(spec, most_waiting),
        )
        self._ended: list[list[float]] = []  # The return and length of each since the last update.

    @property
    def waiting(self) -> list[EpisodeId]:
        """The ids of the episodes whose last decision has no reward yet, oldest first."""
        return [name for name, each in self._ledger.open.items() if each.latest.reward is None]

    @property
    def dropped(self) -> int:
        """How many episodes were given up to keep within `most_waiting`."""
        return self._ledger.dropped

    @torch.no_grad()
    def act(self, observations: Any, *, episodes: Any, mask: Any = None) -> Any:
        """An exploring action for each observation of a batch, in the forms of `Policy.act`.

        `episodes` has an id for each. One that is not open starts an episode. `mask` [B, A] marks
        the legal actions. Once one has been given, every call needs one.
        """
        ids, ledger = checked_ids(episodes), self._ledger
        batch = self._batch("observations", observations, len(ids))
        legal = given_mask(self.spec, observations, batch, mask)
        ledger.require_free(ids)
        judged = self._learner.turn.policy if self._learner.turn.judged else None
        groups: dict[tuple[Policy | None, int], list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            episode = ledger.open.get(name)
            key = (judged, 0) if episode is None else (episode.candidate, episode.latest.step + 1)
            groups[key].append(row)
        drawn: dict[int, tuple[Any, float]] = {}
        for (candidate, step), rows in groups.items():
            chosen = rows if len(groups) > 1 else slice(None)
            allowed = None if legal is None else legal[chosen]
            draws = self._learner.act(batch[chosen], step, self._generator, allowed, candidate)
            drawn.update(
                zip(rows, zip(*(each.tolist() for each in draws), strict=True), strict=True)
            )
        if legal is not None:
            self.spec.mark_masked()
        for row, name in enumerate(ids):
            allowed = None if legal is None else legal[row].clone()
            ledger.record(name, batch[row].clone(), allowed, *drawn[row], judged)
        ledger.drop_surplus()
        actions = torch.tensor([drawn[row][0] for row in range(len(ids))], dtype=torch.long)
        return self.spec.user_actions(actions, observations)

    def observe(
        self,
        rewards: Any,
        next_observations: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        episodes: Any,
    ) -> None:
        """Answer the waiting decision of each of `episodes`, and learn if that is due.

        With `horizon=1`, the rewards are enough.
        """
        ids, ledger, one_step = checked_ids(episodes), self._ledger, self.spec.horizon == 1
        require(
            one_step or (next_observations is not None and terminated is not None),
            "observe needs next_observations and terminated, unless the horizon is 1.",
        )
        paid = _numbers("rewards", rewards, len(ids))
        ended = _flags("terminated", terminated, len(ids), True)
        cut = _flags("truncated", truncated, len(ids), False)
        arrivals: Sequence[Any] = [None] * len(ids)
        if next_observations is not None:
            batch = self._batch("next_observations", next_observations, len(ids))
            arrivals = [each.clone() for each in batch]
        ledger.require_waiting(ids)
        ended_before = len(self._ended)
        for answer in zip(ids, paid, arrivals, ended, cut, strict=True):
            if (episode := ledger.answer(*answer)) is not None:
                self._ended.append([episode.earned, episode.latest.step + 1])
                if episode.candidate is not None:
                    self._learner.race.record(episode.candidate, [episode.earned])
        # An update waits for the end of an episode, but not for ever.
        wanted, steps = self._learner.batch, len(ledger.fresh)
        enough = len(self._ended) >= wanted.episodes or steps >= wanted.steps
        overdue = min(wanted.steps, self._learner.dataset.transitions) + self.spec.horizon
        if (enough and len(self._ended) > ended_before) or steps >= overdue:
            self._learn()

    def learn_from(self, data: LoggedData) -> None:
        """Learn from a log, whoever played it. Its rows do not become part of `log()`."""
        require_log(data)
        spec = self.spec
        log = EpisodeLog(data, numbered(data, spec.observation, spec), episode_steps(data))
        require(
            spec.open_ended or log.longest <= spec.horizon,
            f"The log has an episode of {log.longest} steps, and the horizon is {spec.horizon}.",
        )
        piece = log.transitions
        frames = replace(piece.frames, data=piece.frames.data.to_dense().to(spec.observation.dtype))
        for chunk in frames.chunks():
            spec.observation.require_inside(chunk)
        if frames.legal is not None:
            spec.mark_masked()
        spec.observation.adopt_names(data.space)
        piece = replace(piece, frames=replace(frames, dtype=frames.data.dtype))
        lengths = log.episodes.bincount()
        self._learner.observe(Rollout([piece], log.by_episode(log.rewards), lengths))
        self._learner.race.clear()  # Its candidates know nothing of the log.
        self._learn()

    def _learn(self) -> None:
        returns, lengths = torch.tensor(self._ended, dtype=torch.float64).view(-1, 2).unbind(1)
        self._learner.observe(Rollout(self._ledger.store(), returns, lengths))
        self._ended = []
        if self._learner.dataset.pieces:
            self._learner.update()

    @property
    def policy(self) -> ValuePolicy:
        """The best greedy policy as of the last update, frozen."""
        policy = self._learner.policy
        policy.spec = replace(self.spec, horizon=policy.spec.horizon)
        return policy

    def choices(self) -> list[str]:
        """What it has decided for itself, in sentences."""
        return self._learner.representation.choices()

    def log(self) -> LoggedData:
        """The decisions that were answered, with their propensities, in episode order."""
        return self._ledger.log()

    def save(self, path: str | Path) -> None:
        """Write all that `load` needs to one file, which is replaced in a single step."""
        ledger = self._ledger
        pieces = {id(piece): place for place, piece in enumerate(self._learner.dataset.pieces)}
        agent = {
            "spec": describe(self.spec),
            "seed": self._generator.initial_seed(),
            "generator": self._generator.get_state(),
            "counts": [ledger.limit, ledger.started, ledger.dropped],
            "ended": self._ended,
            "stored": [[pieces[id(piece)], *columns] for piece, *columns in ledger.stored],
            "learner": self._learner.state(dict(ledger.open), ledger.fresh),
        }
        files.save(Path(path), {"agent": agent})

    @classmethod
    def load(cls, path: str | Path) -> "Agent":
        """An agent that goes on exactly as the saved one would, with the decisions that wait."""
        state, agent = files.load(Path(path), "agent")["agent"], cls.__new__(cls)
        limit, started, dropped = state["counts"]
        agent._start(rebuild(state["spec"]), state["seed"], limit)
        learner, ledger = agent._learner, agent._ledger
        open_episodes, ledger.fresh = learner.restore(state["learner"], None, torch.device("cpu"))
        ledger.open.update(open_episodes)
        ledger.started, ledger.dropped, agent._ended = started, dropped, state["ended"]
        pieces = learner.dataset.pieces
        ledger.stored = [Answered(pieces[place], *columns) for place, *columns in state["stored"]]
        agent._generator.set_state(state["generator"])
        return agent

    def _batch(self, name: str, observations: Any, count: int) -> Tensor:
        layout = self.spec.observation
        batch = checked_batch(layout, observations, name, add_texts=True).detach().cpu()
        if len(batch) != count:
            raise InputError(f"{name} has {len(batch)} rows, and episodes has {count} ids.")
        layout.require_inside(batch)
        return (
            batch
            if batch.dtype == layout.dtype
            else checked_batch(layout, batch.to(layout.dtype), name)
        )


def _numbers(name: str, given: Any, count: int) -> list[float]:
    try:
        values = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from error
    if values.size != count:
        raise InputError(f"{name} has {values.size} values, and episodes has {count} ids.")
    listed = values.ravel().tolist()
    if not all(map(math.isfinite, listed)):
        raise InputError(f"{name} has a NaN or an infinite value. Leave that episode out.")
    return listed


def _flags(name: str, given: Any, count: int, default: bool) -> list[bool]:
    if given is None or isinstance(given, bool):
        return [default if given is None else given] * count
    values = _numbers(name, given, count)
    require({*values} <= {0, 1}, f"{name} must hold booleans.")
    return [*map(bool, values)]
