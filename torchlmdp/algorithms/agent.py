"""The learner, for a loop that its user owns."""

import copy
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
from torchlmdp.data.decisions import Answered, EpisodeId, Ledger, OpenEpisode, checked_ids
from torchlmdp.data.episode_log import EpisodeLog
from torchlmdp.data.logged import LoggedData, episode_steps, require_log
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.outcomes import observed_mask
from torchlmdp.envs.spec import OPEN_HORIZON, EnvSpec, Space
from torchlmdp.errors import InputError, checked_seed, require, whole
from torchlmdp.policies.base import Policy, checked_batch
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.masks import given_mask
from torchlmdp.serialization import describe, rebuild

_LARGEST_REWARD = 1e30  # Values are float32, in which sums of larger rewards would overflow.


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
        require(
            action_space is not None,
            "action_space is None, as a log's labels are when its actions are numbers. List the "
            "actions, or give their Gymnasium space.",
        )
        spec = EnvSpec.of(observation_space, spaces.Discrete(1), horizon)
        layout = copy.deepcopy(spec.observation)  # It may gain texts and names.
        if layout.columns and not (layout.dtype.is_floating_point or layout.categorical.all()):
            layout = replace(layout, dtype=torch.float64)  # A log's 2 and 3 do not rule out 2.5.
        spec = replace(spec, observation=layout, **vars(ActionSet.of(action_space)))
        self._start(spec, checked_seed("seed", seed), whole("most_waiting", most_waiting))

    def _start(self, spec: EnvSpec, seed: int, most_waiting: int) -> None:
        self.spec, self._generator = spec, torch.Generator().manual_seed(seed)
        self._learner = auto_learner(spec, self._generator)
        self._ledger = Ledger(spec, most_waiting)
        self._ended: list[list[float]] = []  # The return and length of each since the last update.
        self._studied = torch.zeros(0, dtype=torch.long)  # A hash of each episode of other logs.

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
        batch = self._with_new_texts(observations, batch)
        judged = self._learner.turn.policy if self._learner.turn.judged else None
        groups: dict[tuple[Policy | None, int], list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            groups[ledger.player(name, judged)].append(row)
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
        ledger.require_waiting(ids)
        arrivals, masks = self._arrivals(next_observations, len(ids))
        open_before = len(ledger.open)
        for answer in zip(ids, paid, arrivals, masks, ended, cut, strict=True):
            self._score(ledger.answer(*answer))
        # An update waits for the end of an episode, but not for ever.
        wanted, steps = self._learner.batch, len(ledger.fresh) - ledger.held_back
        enough = len(self._ended) >= wanted.episodes or steps >= wanted.steps
        patience = min(self.spec.horizon, OPEN_HORIZON)
        overdue = steps >= min(wanted.steps, self._learner.dataset.transitions) + patience
        if (enough and len(ledger.open) < open_before) or overdue:
            self._learn()

    def _arrivals(self, observations: Any, count: int) -> tuple[list[Any], list[Any]]:
        """A copy of each next observation, and of the mask inside it. What is missing is None."""
        missing = [None] * count
        if observations is None:
            return missing, missing
        batch, masks = self._batch("next_observations", observations, count), missing
        inside = observed_mask(None, observations, batch) if self.spec.masked else None
        if inside is not None:
            ended = (inside == 0).all(-1, keepdim=True)  # The last state may allow nothing.
            legal: Any = given_mask(self.spec, observations, batch, inside.masked_fill(ended, 1))
            masks = [each.clone() for each in legal]
        return [each.clone() for each in self._with_new_texts(observations, batch)], masks

    def _score(self, episode: OpenEpisode) -> None:
        """Note the return of an episode or a stretch, if its last reward has just come."""
        last, horizon = episode.latest, self.spec.horizon
        length = last.step % horizon + 1
        if last.terminated or last.truncated or length == horizon:
            self._ended.append([episode.earned, length])
            # What is left after whole stretches is short through no fault of its candidate.
            if episode.candidate is not None and (last.step < horizon or length == horizon):
                self._learner.race.record(episode.candidate, [episode.earned])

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
        _numbers("The log's reward column", log.rewards, len(log))
        spec.observation.adopt_names(data.space)  # The last thing that may refuse.
        if frames.legal is not None:
            spec.mark_masked()
        piece = replace(piece, frames=replace(frames, dtype=frames.data.dtype))
        self._studied = torch.cat([self._studied, log.episode_hashes()])
        lengths = log.episodes.bincount()
        self._learner.observe(Rollout([piece], log.by_episode(log.rewards), lengths))
        self._learner.race.clear()  # Its candidates know nothing of the log.
        for episode in self._ledger.open.values():
            episode.candidate = None
        self._learn(spent=1.0)  # It makes do with this much data, as at the end of a budget.

    def _learn(self, spent: float | None = None) -> None:
        returns, lengths = torch.tensor(self._ended, dtype=torch.float64).view(-1, 2).unbind(1)
        self._learner.observe(Rollout(self._ledger.store(), returns, lengths))
        self._ended = []
        if self._learner.dataset.pieces:
            self._learner.update(spent)

    @property
    def policy(self) -> ValuePolicy:
        """The best greedy policy as of the last update, frozen."""
        policy = self._learner.policy
        policy.spec = replace(self.spec, horizon=policy.spec.horizon)
        policy.fitted_on = torch.cat([self._studied, self._ledger.episode_hashes()])
        return policy

    def choices(self) -> list[str]:
        """What it has decided for itself, in sentences."""
        return self._learner.representation.choices()

    def log(self, skip: int = 0) -> LoggedData:
        """The decisions that were answered, with their propensities, in episode order.

        It leaves out the episodes of the first `skip` of them to be answered.
        """
        return self._ledger.log(whole("skip", skip, 0))

    def save(self, path: str | Path) -> None:
        """Write all that `load` needs to one file, which is replaced in a single step."""
        ledger = self._ledger
        pieces = {id(piece): place for place, piece in enumerate(self._learner.dataset.pieces)}
        agent = {
            "spec": describe(self.spec),
            "seed": self._generator.initial_seed(),
            "generator": self._generator.get_state(),
            "counts": [ledger.limit, ledger.started, ledger.dropped, ledger.held_back],
            "ended": self._ended,
            "studied": self._studied,
            "stored": [[pieces[id(piece)], *columns] for piece, *columns in ledger.stored],
            "learner": self._learner.state(dict(ledger.open), ledger.fresh),
        }
        files.save(Path(path), {"agent": agent})

    @classmethod
    def load(cls, path: str | Path) -> "Agent":
        """An agent that goes on exactly as the saved one would, with the decisions that wait."""
        state, agent = files.load(Path(path), "agent")["agent"], cls.__new__(cls)
        limit, *counts = state["counts"]
        agent._start(rebuild(state["spec"]), state["seed"], limit)
        learner, ledger = agent._learner, agent._ledger
        open_episodes, ledger.fresh = learner.restore(state["learner"], None, torch.device("cpu"))
        ledger.open.update(open_episodes)
        ledger.started, ledger.dropped, ledger.held_back = counts
        agent._ended, agent._studied = state["ended"], state["studied"]
        pieces = learner.dataset.pieces
        ledger.stored = [Answered(pieces[place], *columns) for place, *columns in state["stored"]]
        agent._generator.set_state(state["generator"])
        return agent

    def _batch(self, name: str, observations: Any, count: int) -> Tensor:
        layout = self.spec.observation
        if not count and isinstance(observations, list | tuple) and not observations:
            return torch.empty(0, *layout.shape, dtype=layout.dtype)
        batch = checked_batch(layout, observations, name).detach().cpu()
        if len(batch) != count:
            raise InputError(f"{name} has {len(batch)} rows, and episodes has {count} ids.")
        layout.require_inside(batch)
        if batch.dtype == layout.dtype:
            return batch
        return checked_batch(layout, batch.to(layout.dtype), name)

    def _with_new_texts(self, observations: Any, batch: Tensor) -> Tensor:
        """The `batch` of `observations`, once their texts have codes for good."""
        layout = self.spec.observation
        if not (layout.texts and len(batch)):
            return batch
        return layout.batch(observations, add_texts=True).to(batch)


def _numbers(name: str, given: Any, count: int) -> list[float]:
    try:
        values = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from error
    if values.size != count:
        raise InputError(f"{name} has {values.size} values, and episodes has {count} ids.")
    listed = values.ravel().tolist()
    if not all(abs(value) <= _LARGEST_REWARD for value in listed):
        raise InputError(
            f"{name} has a NaN, or a value beyond ±{_LARGEST_REWARD:g}. Leave that episode out."
        )
    return listed


def _flags(name: str, given: Any, count: int, default: bool) -> list[bool]:
    if given is None or isinstance(given, bool):
        return [default if given is None else given] * count
    values = _numbers(name, given, count)
    require({*values} <= {0, 1}, f"{name} must hold booleans.")
    return [*map(bool, values)]
