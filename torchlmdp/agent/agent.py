"""The learner, for a loop that its user owns."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from torchlmdp import files
from torchlmdp.agent.bandit import Bandit, Readings
from torchlmdp.agent.planner import Planner
from torchlmdp.agent.reading import (
    by_id,
    checked_flags,
    checked_ids,
    checked_numbers,
    checked_observations,
)
from torchlmdp.agent.window import Windowed, window
from torchlmdp.envs.actions import action_terms
from torchlmdp.envs.columns import codes
from torchlmdp.envs.observations import Space
from torchlmdp.envs.outcomes import observed_mask
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import checked_seed, require, whole
from torchlmdp.logs.actions import ActionSet, numbered
from torchlmdp.logs.autoreset import ResetSteps
from torchlmdp.logs.decisions import Change, EpisodeId, Ledger, joined
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, episode_steps, require_log
from torchlmdp.migrations import current_agent
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.masks import given_mask
from torchlmdp.serialization import describe, rebuild

_CHANGING = "act", "observe", "learn_from", "add_actions"
_UNIFORMS = 1024  # Random numbers that are drawn at a time, one for each decision.
_INTERVALS = 10  # Of a bandit's splines, for all of a Box's entries. It can afford finer ones.

Learning = Bandit | Readings | Planner | Windowed
Method = TypeVar("Method", bound=Callable[..., Any])


def _atomic(method: Method) -> Method:
    """Run an agent's calls one at a time, each after the last one's change is complete.

    A call works out its whole change before it makes any of it, and hands that to `_commit`.
    """

    @wraps(method)
    def call(agent: "Agent", *arguments: Any, **keywords: Any) -> Any:
        with agent._lock:
            if nested := agent._running:  # A signal handler has suspended this thread's call.
                require(
                    method.__name__ not in _CHANGING,
                    f"{method.__name__} was called inside another call of this agent, as by a "
                    "signal handler. A handler may only read the agent, or save it.",
                )
            try:
                agent._running = True
                if agent._unfinished is not None:
                    agent._commit(*agent._unfinished)
                result = method(agent, *arguments, **keywords)
                agent._running = nested
            except BaseException:
                agent._running = nested
                raise
            return result

    return cast(Method, call)


class Agent:
    """Acts when it is asked to, and learns from rewards whenever they come. It needs no budget.

    It chooses its own features. `observation_space` is a Gymnasium space or a log's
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
        layout = copy.deepcopy(spec.observation)
        if layout.columns and not (layout.dtype.is_floating_point or layout.categorical.all()):
            layout = replace(layout, dtype=torch.float64)  # A log's 2 and 3 do not rule out 2.5.
        spec = replace(spec, observation=layout, **vars(ActionSet.of(action_space)))
        if horizon == 1 and spec.smooth and isinstance(action_space, spaces.Box):
            finer = action_terms(action_space, max(3, 2 + _INTERVALS // action_space.low.size))
            spec = spec.with_terms(replace(finer, smooth=True))
        files.storable(describe(spec), "An agent")  # Sooner refused now than at its first save.
        self._start(spec, checked_seed("seed", seed), whole("most_waiting", most_waiting))
        self._resets = ResetSteps(autoreset_mode and autoreset_mode is AutoresetMode.NEXT_STEP)
        self._learner = _new_learner(spec, self._seed)

    def _start(self, spec: EnvSpec, seed: int, most_waiting: int) -> None:
        self.spec, self._seed, self._ledger = spec, seed, Ledger(most_waiting)
        self._lock, self._running = threading.RLock(), False
        self._unfinished: tuple[Change | None, dict[str, Any]] | None = None
        self._uniforms, self._draws = np.zeros(0), 0  # Those left, and how often it has drawn more.
        self._studied = torch.zeros(0, dtype=torch.long)  # A hash of each episode of other logs.
        self._own_actions = _own_actions(spec)

    def _commit(self, change: Change | None, attributes: dict[str, Any]) -> None:
        """Change the ledger and set `attributes`. If that is cut short, the next call ends it."""
        self._unfinished = change, attributes
        if change is not None:
            change()
        vars(self).update(attributes)
        self._unfinished = None

    @property
    @_atomic
    def waiting(self) -> list[EpisodeId]:
        """The ids of the episodes whose last decision has no reward yet, oldest first."""
        return [name for name, latest in self._ledger.open.items() if latest.reward is None]

    @property
    @_atomic
    def dropped(self) -> int:
        """How many episodes were given up to keep within `most_waiting`."""
        return self._ledger.dropped

    @_atomic
    def act(self, observations: Any, *, episodes: Any, mask: Any = None) -> Any:
        """An exploring action for each observation of a batch, in the forms of `Policy.act`.

        `episodes` has an id for each. One that is not open starts an episode. `mask` [B, A] marks
        the legal actions. Once one has been given, every call needs one.
        """
        ids, ledger, learner = checked_ids(episodes), self._ledger, self._learner
        observations, count, legal = by_id(observations, ids), len(ids), None
        spec, batch = self._read("observations", observations, count)
        if mask is not None or spec.masked:
            mask = by_id(mask, ids)
            legal = np.array(given_mask(spec, observations, torch.from_numpy(batch), mask).numpy())  # type: ignore[union-attr]
            (spec := copy.copy(spec)).mark_masked(mask)
        if not count:
            nothing = torch.zeros(0, *() if spec.terms is None else spec.terms.firsts.shape)
            return spec.user_actions(nothing.long(), observations)
        turns = ledger.turns(ids, spec.horizon, learner.player)
        uniforms, draws = self._uniforms, self._draws
        if len(uniforms) < count:
            # With a spawn key, its draws are not those of a user's generator of the same seed.
            stream = np.random.SeedSequence(self._seed, spawn_key=[draws])
            uniforms = np.random.default_rng(stream).random(max(count, _UNIFORMS))
            draws += 1
        actions, propensities = learner.act(batch, legal, uniforms[:count], turns)
        if self._own_actions is None or isinstance(observations, Tensor):
            own = spec.user_actions(torch.from_numpy(actions), observations)
        else:
            own = self._own_actions[actions]
        masks = [None] * count if legal is None else legal
        change = ledger.recording(ids, turns, batch, masks, actions.tolist(), propensities.tolist())
        self._commit(change, {"spec": spec, "_uniforms": uniforms[count:], "_draws": draws})
        return own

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
        ids, ledger, resets = checked_ids(episodes), self._ledger, self._resets
        count, whole_step = len(ids), next_observations is not None and terminated is not None
        require(
            whole_step or self.spec.horizon == 1,
            "observe needs next_observations and terminated, unless the horizon is 1.",
        )
        paid = checked_numbers("rewards", by_id(rewards, ids), count)
        ended = checked_flags("terminated", by_id(terminated, ids), count, True)
        cut = checked_flags("truncated", by_id(truncated, ids), count, False)
        spec, arrivals, masks = self._arrivals(by_id(next_observations, ids), count)
        fresh = ledger.answers(spec, ids, paid, arrivals, masks, ended, cut)
        latest = {
            k: None if x.terminated or x.truncated else x for k, x in zip(ids, fresh, strict=True)
        }
        closing = None in latest.values()
        if whole_step:
            resets = copy.copy(resets)
            idle, real = resets.review(ids, fresh, [*map(max, ended, cut)], spec.horizon)
            latest = {name: None if each in idle else each for name, each in latest.items()}
            fresh = real + [each for each in fresh if each not in idle]
        learner, sealed = self._learner, None
        stretches = ledger.ended + sum([each.ends_stretch(spec.horizon) for each in fresh])
        if fresh and learner.is_due(ledger, fresh, stretches, closing):
            # A decision is held back until its episode's next one brings the mask that it led to.
            going = () if spec.horizon == 1 else filter(None, (ledger.open | latest).values())
            playing = [*going]
            blind = {each for each in playing if spec.masked and each.arrival_legal is None}
            if ready := [each for each in ledger.fresh + fresh if each not in blind]:
                fresh = [each for each in ledger.fresh + fresh if each in blind]
                sealed = joined(spec, ready)
                learner = learner.learned(spec, sealed[0], ready, chain(playing, fresh))
        change = ledger.answering(latest, fresh, stretches, sealed)
        self._commit(change, {"spec": spec, "_learner": learner, "_resets": resets})

    def _read(self, name: str, observations: Any, count: int) -> tuple[EnvSpec, np.ndarray]:
        """The spec, with any names, categories and texts that are new, and a batch in it."""
        spec = self.spec
        layout, batch = checked_observations(spec.observation, name, observations, count)
        if layout is not spec.observation:
            vars(spec := copy.copy(spec)).update(observation=layout)
        return spec, batch

    def _arrivals(self, observations: Any, count: int) -> tuple[EnvSpec, Any, Any]:
        """As `_read`, and the mask inside each observation. What is missing is None."""
        masks = [None] * count
        if observations is None:
            return self.spec, masks, masks
        spec, batch = self._read("next_observations", observations, count)
        inside = observed_mask(None, observations, torch.from_numpy(batch)) if spec.masked else None
        if inside is not None:
            inside = inside.masked_fill((inside == 0).all(-1, keepdim=True), 1)  # As at an end.
            masks = given_mask(spec, observations, torch.from_numpy(batch), inside).numpy().copy()  # type: ignore[union-attr, assignment]
        return spec, batch, masks

    @_atomic
    def learn_from(self, data: LoggedData) -> None:
        """Learn from a log, whoever played it. Its rows do not become part of `log()`."""
        require_log(data)
        layout, source = self.spec.observation.meeting(None), data.space
        if source is not None and source.columns and source.labels:
            layout = layout.with_categories(dict(zip(source.columns, source.labels, strict=True)))
        spec = replace(self.spec, observation=layout)
        log = EpisodeLog(data, numbered(data, layout, spec), episode_steps(data))
        require(
            spec.open_ended or log.longest <= spec.horizon,
            f"The log has an episode of {log.longest} steps, and the horizon is {spec.horizon}.",
        )
        frames = log.transitions.frames
        frames = replace(frames, data=frames.data.to_dense().to(layout.dtype), dtype=layout.dtype)
        for chunk in frames.batches():
            layout.require_inside(chunk)
        checked_numbers("The log's reward column", log.rewards, len(log))
        layout.adopt_names(source)
        spec = replace(spec, action_columns=log.spec.action_columns)
        if frames.legal is not None:
            spec.mark_masked(dict.fromkeys(log.spec.mask_columns or ()))
        studied = torch.cat([self._studied, log.episode_hashes()])
        learner, box = self._learner, spec.terms
        if box and box.smooth and not (self._draws or len(self._studied)):  # Its first data.
            terms = window(box, box.actions(log.transitions.positions))
            learner = Windowed(_new_learner(spec.with_terms(terms), self._seed), box, terms)
        learner = learner.studied(spec, [replace(log.transitions, frames=frames)], log)
        self._commit(None, {"spec": spec, "_learner": learner, "_studied": studied})

    @_atomic
    def add_actions(self, labels: Iterable[Any]) -> None:
        """Let it choose these actions too. They come after the others, in masks as elsewhere."""
        spec, known = self.spec, ActionSet.of(self.spec)
        require(
            spec.terms is None and spec.combinations is None,
            "add_actions is for labels or a Discrete space, and these actions have entries.",
        )
        require(
            not _may_be_rows(spec),
            "The observation has a row for each action, so the actions are fixed by its space.",
        )
        require(not isinstance(labels, str), f"labels must be a list, such as [{labels!r}].")
        new = ActionSet.of(labels.tolist() if isinstance(labels, Tensor) else [*labels]).values()
        if repeated := [label for label in new if label in {*known.values()}]:
            require(False, f"The agent already has the actions {repeated[:10]}.")
        if texts := [label for label in known.values() if isinstance(label, str)]:
            codes("labels", [x for x in new if isinstance(x, str)], texts)  # Refuses a respelling.
        counted = replace(known, num_actions=known.num_actions + len(new))
        goes_on = known.labels is None and counted.values() == known.values() + new
        spec = replace(spec, mask_columns=None, **vars(counted if goes_on else known.extended(new)))
        learner = self._learner.widened(spec)
        self._commit(None, {"spec": spec, "_learner": learner, "_own_actions": _own_actions(spec)})

    @property
    @_atomic
    def policy(self) -> ValuePolicy:
        """The best greedy policy as of the last update, frozen."""
        policy = self._learner.policy(copy.deepcopy(self.spec))
        policy.fitted_on = torch.cat([self._studied, self._ledger.episode_hashes()])
        return policy

    @_atomic
    def choices(self) -> list[str]:
        """What it has decided for itself, in sentences."""
        return self._learner.choices()

    @_atomic
    def log(self, skip: int = 0) -> LoggedData:
        """The decisions that were answered, with their propensities, in episode order.

        It leaves out the episodes of the first `skip` of them to be answered.
        """
        return self._ledger.log(copy.deepcopy(self.spec), whole("skip", skip, 0))

    @_atomic
    def save(self, path: str | Path) -> None:
        """Write all that `load` needs to one file, which is replaced in a single step."""
        files.save(Path(path), {"agent": self._state()})

    @classmethod
    def load(cls, path: str | Path) -> "Agent":
        """An agent that goes on exactly as the saved one would, with the decisions that wait."""
        agent = cls.__new__(cls)
        agent.__setstate__(current_agent(files.load(Path(path), "agent")))
        return agent

    @_atomic
    def __getstate__(self) -> dict[str, Any]:
        return copy.deepcopy(self._state())

    def _state(self) -> dict[str, Any]:
        records = {"spec": self.spec, "ledger": vars(self._ledger), "resets": vars(self._resets)}
        return describe(records) | {
            "seed": self._seed,
            "uniforms": [torch.tensor(self._uniforms), self._draws],
            "studied": self._studied,
            "learner": self._learner.state,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec, ledger, resets = rebuild([state["spec"], state["ledger"], state["resets"]])
        self._start(spec, state["seed"], ledger["limit"])
        vars(self._ledger).update(ledger, open=OrderedDict(ledger["open"]))
        self._resets, self._studied = ResetSteps(**resets), state["studied"]
        self._uniforms, self._draws = state["uniforms"][0].numpy(), state["uniforms"][1]
        self._learner = _restored_learner(spec, state["seed"], state["learner"])


def _may_be_rows(spec: EnvSpec) -> bool:
    return spec.terms is None and list(spec.observation.shape[:-1]) == [spec.num_actions]


def _new_learner(spec: EnvSpec, seed: int) -> Learning:
    if not Bandit.suits(spec):
        return Planner.start(spec, seed)
    plain = Bandit(spec, seed)
    return Readings([Bandit(spec, seed, by_rows=True), plain]) if _may_be_rows(spec) else plain


def _restored_learner(spec: EnvSpec, seed: int, state: dict[str, Any]) -> Learning:
    """A bandit that format 3 stored as a `Planner` learns its data anew."""
    if spec.terms and "window" in state:
        terms = rebuild(state["window"])
        inner = _restored_learner(spec.with_terms(terms), seed, state["learner"])
        return Windowed(inner, spec.terms, terms, state["crowds"])
    if "readings" in state:
        return Readings([Bandit.restored(spec, each) for each in state["readings"]])
    if "planner" not in state:
        return Bandit.restored(spec, state)
    if not Bandit.suits(spec):
        return Planner.restored(state)
    learner = _new_learner(spec, seed)
    return learner.studied(spec, rebuild(state["data"]), None) if state["data"] else learner


def _own_actions(spec: EnvSpec) -> np.ndarray | None:
    """The user's own form of each action, if they can be listed."""
    return None if spec.terms else spec.user_actions(torch.arange(spec.num_actions))
