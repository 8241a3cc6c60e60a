"""The learner, for a loop that its user owns."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from torchlmdp import files
from torchlmdp.algorithms.auto import auto_learner
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.observations import Space
from torchlmdp.envs.outcomes import observed_mask
from torchlmdp.envs.spec import OPEN_HORIZON, EnvSpec
from torchlmdp.errors import InputError, checked_seed, require, whole
from torchlmdp.logs.actions import ActionSet, numbered
from torchlmdp.logs.autoreset import ResetSteps
from torchlmdp.logs.decisions import Answered, EpisodeId, Ledger, OpenEpisode, checked_ids
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.journal import Journal
from torchlmdp.logs.logged import LoggedData, episode_steps, require_log
from torchlmdp.migrations import current_state
from torchlmdp.policies.base import Policy, checked_batch
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.masks import given_mask
from torchlmdp.serialization import describe, rebuild

_LARGEST_REWARD = 1e30  # Values are float32, in which sums of larger rewards would overflow.
_CHANGING = ("act", "observe", "learn_from")

Method = TypeVar("Method", bound=Callable[..., Any])


def _atomic(method: Method) -> Method:
    """Run an agent's calls one at a time, and undo any that does not finish."""

    @wraps(method)
    def call(agent: "Agent", *arguments: Any, **keywords: Any) -> Any:
        journal = agent._journal
        with journal.lock:
            if journal.running:  # This thread's own call, which a signal handler has suspended.
                require(
                    method.__name__ not in _CHANGING,
                    f"{method.__name__} was called inside another call of this agent, as by a "
                    "signal handler. A handler may only read the agent, or save it.",
                )
                return call(agent._detached(), *arguments, **keywords)
            try:
                journal.running = True
                agent._begin()
                result = method(agent, *arguments, **keywords)
                journal.commit()
                journal.running = False
            except BaseException:
                try:
                    journal.undo()
                finally:
                    journal.running = False
                raise
            return result

    return cast(Method, call)


@dataclass
class _Snapshot:
    """The learner's `state` after an update, and its `parts` to which the agent's records point.

    Unless it is `current`, some work on the learner was left half done.
    """

    state: dict[str, Any]
    parts: list[Any]
    current: bool = True


class Agent:
    """Acts when it is asked to, and learns from rewards whenever they come. It needs no budget.

    It chooses its features as `auto` does. `observation_space` is a Gymnasium space or a log's
    `space`, and `action_space` a Gymnasium space or a list of labels. An episode ends after
    `horizon` steps, if that is given, and `horizon=1` makes a contextual bandit. At most
    `most_waiting` episodes are open at once: beyond that, the one that has been idle longest is
    dropped. The reset steps of a vector environment are left out; without its `autoreset_mode`,
    the data tells them apart. Threads may share an agent, and a call that is refused, fails or is
    interrupted takes effect whole or not at all.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Space | Sequence[Any],
        horizon: int | None = None,
        seed: int = 0,
        *,
        most_waiting: int = 100_000,
        autoreset_mode: AutoresetMode | None = None,
    ) -> None:
        require(
            action_space is not None,
            "action_space is None, as a log's labels are when its actions are numbers. List the "
            "actions, or give their Gymnasium space.",
        )
        require(
            isinstance(autoreset_mode, AutoresetMode | None),
            f'autoreset_mode must be an env\'s metadata["autoreset_mode"], not {autoreset_mode!r}.',
        )
        spec = EnvSpec.of(observation_space, spaces.Discrete(1), horizon)
        layout = copy.deepcopy(spec.observation)  # It may gain texts and names.
        if layout.columns and not (layout.dtype.is_floating_point or layout.categorical.all()):
            layout = replace(layout, dtype=torch.float64)  # A log's 2 and 3 do not rule out 2.5.
        spec = replace(spec, observation=layout, **vars(ActionSet.of(action_space)))
        files.storable(describe(spec), "An agent")  # Sooner refused now than at its first save.
        self._start(spec, checked_seed("seed", seed), whole("most_waiting", most_waiting))
        self._resets = ResetSteps(autoreset_mode and autoreset_mode is AutoresetMode.NEXT_STEP)
        self._take_snapshot()

    def _start(self, spec: EnvSpec, seed: int, most_waiting: int) -> None:
        self.spec, self._generator = spec, torch.Generator().manual_seed(seed)
        self._learner = auto_learner(spec, self._generator)
        self._journal = Journal()
        self._ledger = Ledger(spec, most_waiting, self._journal)
        self._ended: list[list[float]] = []  # The return and length of each since the last update.
        self._scores: list[list[Any]] = []  # The candidate and return of those that had one.
        self._studied = torch.zeros(0, dtype=torch.long)  # A hash of each episode of other logs.

    def _begin(self) -> None:
        """Note how to undo the coming call, and mend what the last one left."""
        journal, layout = self._journal, self.spec.observation
        journal.undo()  # A second Ctrl-C may have cut that short.
        journal.keep_attributes(self, self.spec, layout, self._resets)
        journal.keep_lengths(self._ended, self._scores)
        for vocabulary in layout.vocabularies:
            journal.keep_lengths(vocabulary.codes_of, vocabulary.text_of)
        self._ledger.begin()
        if not self._snapshot.current:
            self._restore_snapshot()

    def _keep_random_state(self) -> Tensor:
        state = self._generator.get_state()
        self._journal.note(torch.Generator.set_state, self._generator, state)
        return state

    def _take_snapshot(self) -> None:
        playing = [each.candidate for each in self._ledger.open.values()]
        scored = [candidate for candidate, _ in self._scores]
        policies = [*dict.fromkeys([self._learner.round.policy, *playing, *scored])]
        state = _copied(self._learner.state(*policies))
        self._snapshot = _Snapshot(state, [*policies, *self._learner.dataset.chunks])

    def _restore_snapshot(self) -> None:
        """Replace the learner by one as of its last update, and point the records at its parts."""
        snapshot, ledger, random_state = self._snapshot, self._ledger, self._keep_random_state()
        self._learner = auto_learner(self.spec, self._generator)
        policies = self._learner.restore(_copied(snapshot.state), None, torch.device("cpu"))
        self._generator.set_state(random_state)
        self._snapshot = _Snapshot(snapshot.state, [*policies, *self._learner.dataset.chunks])
        new = dict(zip(map(id, snapshot.parts), self._snapshot.parts, strict=True))
        ledger.stored = [Answered(new[id(chunk)], *columns) for chunk, *columns in ledger.stored]
        self._scores = [[new[id(candidate)], earned] for candidate, earned in self._scores]
        self._journal.keep_attributes(*ledger.open.values())
        for episode in ledger.open.values():
            episode.candidate = new.get(id(episode.candidate))

    def _detached(self) -> "Agent":
        """A copy of the agent as it was before the call that is under way."""
        twin = type(self).__new__(type(self))
        replaced = {id(self): twin, id(self._learner): None}
        replaced[id(self._journal.lock)] = threading.RLock()  # type: ignore[assignment]
        vars(twin).update(copy.deepcopy(vars(self), replaced))
        twin._journal.undo()
        twin._journal.running = twin._snapshot.current = False
        return twin

    @property
    @_atomic
    def waiting(self) -> list[EpisodeId]:
        """The ids of the episodes whose last decision has no reward yet, oldest first."""
        return [name for name, each in self._ledger.open.items() if each.latest.reward is None]

    @property
    @_atomic
    def dropped(self) -> int:
        """How many episodes were given up to keep within `most_waiting`."""
        return self._ledger.dropped

    @_atomic
    @torch.no_grad()
    def act(self, observations: Any, *, episodes: Any, mask: Any = None) -> Any:
        """An exploring action for each observation of a batch, in the forms of `Policy.act`.

        `episodes` has an id for each. One that is not open starts an episode. `mask` [B, A] marks
        the legal actions. Once one has been given, every call needs one.
        """
        ids, ledger = checked_ids(episodes), self._ledger
        observations, mask = _by_id(observations, ids), _by_id(mask, ids)
        batch = self._batch("observations", observations, len(ids))
        legal = given_mask(self.spec, observations, batch, mask)
        ledger.require_free(ids)
        batch = self._with_new_texts(observations, batch)
        judged = self._learner.round.policy if self._learner.round.judged else None
        groups: dict[tuple[Policy | None, int], list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            groups[ledger.player(name, judged)].append(row)
        self._keep_random_state()
        drawn: dict[int, tuple[Any, float]] = {}
        for (candidate, step), rows in groups.items():
            seen, allowed = batch, legal
            if len(groups) > 1:
                seen, allowed = batch[rows], None if legal is None else legal[rows]
            draws = self._learner.act(seen, step, self._generator, allowed, candidate)
            drawn.update(
                zip(rows, zip(*(each.tolist() for each in draws), strict=True), strict=True)
            )
        if legal is not None:
            self.spec.mark_masked(mask)
        for row, name in enumerate(ids):
            allowed = None if legal is None else legal[row].clone()
            ledger.record(name, batch[row].clone(), allowed, *drawn[row], judged)
        ledger.drop_surplus()
        actions = np.array([drawn[row][0] for row in range(len(ids))])
        return self.spec.user_actions(torch.from_numpy(actions), observations)

    @_atomic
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
        rewards, next_observations, terminated, truncated = (
            _by_id(each, ids) for each in (rewards, next_observations, terminated, truncated)
        )
        paid = _numbers("rewards", rewards, len(ids))
        ended = _flags("terminated", terminated, len(ids), True)
        cut = _flags("truncated", truncated, len(ids), False)
        ledger.require_waiting(ids)
        arrivals, masks = self._arrivals(next_observations, len(ids))
        rows = zip(ids, paid, arrivals, masks, ended, cut, strict=True)
        answered = {name: ledger.answer(name, *answer) for name, *answer in rows}
        if next_observations is not None and terminated is not None:
            self._leave_out_resets(answered, [*map(max, ended, cut)])
        for episode in answered.values():
            self._score(episode)
        # An update waits for the end of an episode, but not for ever.
        wanted, steps = self._learner.round.size, len(ledger.fresh) - ledger.held_back
        enough = len(self._ended) >= wanted.episodes or steps >= wanted.steps
        patience = min(self.spec.horizon, OPEN_HORIZON)
        overdue = steps >= min(wanted.steps, self._learner.dataset.transitions) + patience
        if (enough and any(name not in ledger.open for name in answered)) or overdue:
            self._learn()

    def _leave_out_resets(self, answered: dict[EpisodeId, OpenEpisode], ended: list[bool]) -> None:
        """Take reset steps out of `answered`, and out of the ledger."""
        ledger, decisions = self._ledger, [each.latest for each in answered.values()]
        resets, real = self._resets.review([*answered], decisions, ended, self.spec.horizon)
        for name in [name for name, each in answered.items() if each.latest in resets]:
            del answered[name]
            ledger.close(name)
        kept = [each.latest for each in answered.values()]
        ledger.fresh[len(ledger.fresh) - len(decisions) :] = real + kept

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
                self._scores.append([episode.candidate, episode.earned])

    @_atomic
    def learn_from(self, data: LoggedData) -> None:
        """Learn from a log, whoever played it. Its rows do not become part of `log()`."""
        require_log(data)
        spec = self.spec
        log = EpisodeLog(data, numbered(data, spec.observation, spec), episode_steps(data))
        require(
            spec.open_ended or log.longest <= spec.horizon,
            f"The log has an episode of {log.longest} steps, and the horizon is {spec.horizon}.",
        )
        rows = log.transitions
        frames = replace(rows.frames, data=rows.frames.data.to_dense().to(spec.observation.dtype))
        for chunk in frames.batches():
            spec.observation.require_inside(chunk)
        _numbers("The log's reward column", log.rewards, len(log))
        spec.observation.adopt_names(data.space)
        if frames.legal is not None:
            spec.mark_masked(dict.fromkeys(log.spec.mask_columns or ()))
        rows = replace(rows, frames=replace(frames, dtype=frames.data.dtype))
        self._studied = torch.cat([self._studied, log.episode_hashes()])
        lengths = log.episodes.bincount()
        self._snapshot.current = False
        self._learner.observe(Rollout([rows], log.by_episode(log.rewards), lengths))
        self._learner.race.clear()  # Its candidates know nothing of the log.
        self._scores = []
        self._journal.keep_attributes(*self._ledger.open.values())
        for episode in self._ledger.open.values():
            episode.candidate = None
        self._learn(spent=1.0)  # It makes do with this much data, as at the end of a budget.

    def _learn(self, spent: float | None = None) -> None:
        returns, lengths = torch.tensor(self._ended, dtype=torch.float64).view(-1, 2).unbind(1)
        self._keep_random_state()
        self._snapshot.current = False
        for candidate, earned in self._scores:
            self._learner.race.record(candidate, [earned])
        self._learner.observe(Rollout(self._ledger.store(), returns, lengths))
        self._ended, self._scores = [], []
        if self._learner.dataset.chunks:
            self._learner.schedule.spent = spent
            self._learner.update()
        self._take_snapshot()

    @property
    @_atomic
    def policy(self) -> ValuePolicy:
        """The best greedy policy as of the last update, frozen."""
        self._snapshot.current = False  # Planning fills the learner's caches.
        policy = self._learner.policy
        self._snapshot.current = True
        policy.spec = replace(copy.deepcopy(self.spec), horizon=policy.spec.horizon)
        policy.fitted_on = torch.cat([self._studied, self._ledger.episode_hashes()])
        return policy

    @_atomic
    def choices(self) -> list[str]:
        """What it has decided for itself, in sentences."""
        return self._learner.representation.report(self._learner.dataset).choices

    @_atomic
    def log(self, skip: int = 0) -> LoggedData:
        """The decisions that were answered, with their propensities, in episode order.

        It leaves out the episodes of the first `skip` of them to be answered.
        """
        return self._ledger.log(whole("skip", skip, 0))

    @_atomic
    def save(self, path: str | Path) -> None:
        """Write all that `load` needs to one file, which is replaced in a single step."""
        files.save(Path(path), {"agent": self._state()})

    @classmethod
    def load(cls, path: str | Path) -> "Agent":
        """An agent that goes on exactly as the saved one would, with the decisions that wait."""
        agent, stored = cls.__new__(cls), files.load(Path(path), "agent")
        learner = stored["agent"]["learner"] | {"format_version": stored["format_version"]}
        agent.__setstate__(stored["agent"] | {"learner": current_state(learner)})
        return agent

    @_atomic
    def __getstate__(self) -> dict[str, Any]:
        return copy.deepcopy(self._state())

    def _state(self) -> dict[str, Any]:
        ledger = self._ledger
        places = {id(chunk): place for place, chunk in enumerate(self._learner.dataset.chunks)}
        return {
            "spec": describe(self.spec),
            "seed": self._generator.initial_seed(),
            "generator": self._generator.get_state(),
            "counts": [ledger.limit, ledger.started, ledger.dropped, ledger.held_back],
            "ended": self._ended,
            "studied": self._studied,
            "stored": [[places[id(chunk)], *columns] for chunk, *columns in ledger.stored],
            "resets": describe(vars(self._resets)),
            "learner": self._learner.state(dict(ledger.open), ledger.fresh, *self._scores),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        limit, *counts = state["counts"]
        self._start(rebuild(state["spec"]), state["seed"], limit)
        learner, ledger = self._learner, self._ledger
        records = learner.restore(state["learner"], None, torch.device("cpu"))
        open_episodes, ledger.fresh, *self._scores = records
        for name, episode in open_episodes.items():
            ledger.append(name, episode)
        ledger.started, ledger.dropped, ledger.held_back = counts
        self._ended, self._studied = state["ended"], state["studied"]
        self._resets = ResetSteps(**rebuild(state.get("resets", {})))
        chunks = learner.dataset.chunks
        ledger.stored = [Answered(chunks[place], *columns) for place, *columns in state["stored"]]
        self._generator.set_state(state["generator"])
        self._take_snapshot()

    def _batch(self, name: str, observations: Any, count: int) -> Tensor:
        layout = self.spec.observation
        if not count and isinstance(observations, list | tuple) and not observations:
            return torch.empty(0, *layout.shape, dtype=layout.dtype)
        layout.adopt_names(layout.named_by(observations))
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


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """A deep copy of a learner's state, which shares the experience, as that never changes."""
    return copy.deepcopy(state, {id(state["experience"]): state["experience"]})


def _by_id(given: Any, ids: Sequence[EpisodeId]) -> Any:
    """A Series or DataFrame that is indexed by the text `ids`, in their order."""
    texts = hasattr(given, "loc") and all(isinstance(name, str) for name in ids)
    return given.loc[ids] if texts and {*given.index} == {*ids} else given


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
