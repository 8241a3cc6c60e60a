"""The LSVI `Learner`, as an agent drives it for all that is more than a plain bandit."""

import copy
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchlmdp.agent.changes import WINDOW, has_fallen
from torchlmdp.agent.exploration import seeded
from torchlmdp.agent.window import retermed
from torchlmdp.algorithms.auto import auto_learner
from torchlmdp.algorithms.learner import Learner
from torchlmdp.data.dataset import Transitions
from torchlmdp.data.sampler import Rollout
from torchlmdp.envs.columns import UNKNOWN
from torchlmdp.envs.spec import OPEN_HORIZON, EnvSpec
from torchlmdp.logs.decisions import Decision, Ledger, widened
from torchlmdp.logs.outliers import bounded_rewards
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import describe, rebuild

_MEMORY = 2**18  # Steps. When it has played more, it goes on from the latest half of them.


class Planner:
    """A learner as of one update, which `state` holds for good.

    The next update takes the live learner away. If that fails, or a signal handler looks in, this
    one builds another from its state. Where the features or the rewards that a learner was built on
    are out of date, the update starts a new one from the same data.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @staticmethod
    def start(spec: EnvSpec, seed: int) -> "Planner":
        generator = torch.Generator().manual_seed(seed)
        return _snapshot(auto_learner(copy.deepcopy(spec), generator), generator, {}, [])

    @staticmethod
    def restored(state: dict[str, Any]) -> "Planner":
        planner = Planner(state)
        planner.choices()  # A damaged state is refused now.
        return planner

    @cached_property
    def _live(self) -> tuple[Learner, torch.Generator, dict[int, Any], list[Transitions]]:
        """The learner, its generator, the plans on trial by number, and its unbounded data."""
        state, generator = self.state, torch.Generator()
        learner = auto_learner(rebuild(state["spec"]), generator.set_state(state["generator"]))
        (players,) = learner.restore(_copied(state["planner"]), None, torch.device("cpu"))
        return learner, generator.set_state(state["generator"]), players, rebuild(state["data"])

    @property
    def player(self) -> int | None:
        """The number of the plan that plays new episodes, if their returns are to judge it."""
        learner = self._live[0]
        return learner.schedule.rounds if learner.round.judged else None

    @torch.no_grad()
    def act(
        self, batch: np.ndarray, legal: np.ndarray | None, uniforms: np.ndarray, turns: list[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """An action for each observation, and its probability or density."""
        (learner, _, players, _), groups = self._live, defaultdict(list)
        space, seen = learner.spec.observation, torch.from_numpy(batch)
        if space.labels:  # A category joins the features at the next update.
            new = space.categorical & (seen.flatten(1) > space.high)
            seen = seen.masked_fill(new.view(seen.shape), UNKNOWN)
        for row, (step, player, _) in enumerate(turns):
            groups[step, player].append(row)
        generator, draws = seeded(uniforms), []
        for (step, player), rows in groups.items():
            allowed = None if legal is None else torch.from_numpy(legal[rows])
            own = seen[rows] if len(groups) > 1 else seen
            draws.append(learner.act(own, step, generator, allowed, players.get(player)))
        order = np.argsort(np.concatenate([*groups.values()]))
        actions, propensities = (torch.cat(x).numpy()[order] for x in zip(*draws, strict=True))
        return actions, propensities

    def is_due(self, ledger: Ledger, fresh: list[Decision], episodes: int, closing: bool) -> bool:
        """An update waits for the end of an episode, but not for ever, nor if rewards fall."""
        learner, steps = self._live[0], len(ledger.fresh) - ledger.held_back + len(fresh)
        wanted, patience = learner.round.size, min(learner.spec.horizon, OPEN_HORIZON)
        if self._watches and steps >= WINDOW and steps % WINDOW < len(fresh):
            latest: Any = [each.reward for each in ledger.fresh[-WINDOW:] + fresh][-WINDOW:]
            if has_fallen(bounded_rewards(np.append(self._live[3][-1].rewards.numpy(), latest))):
                return True
        overdue = steps >= min(wanted.steps, learner.dataset.transitions) + patience
        return overdue or (closing and (episodes >= wanted.episodes or steps >= wanted.steps))

    @property
    def _watches(self) -> bool:
        """Whether rewards can fall only as the world changes: in one step, with an exact fit."""
        learner, *_, data = self._live
        return learner.spec.horizon == 1 and learner.representation.traits.exact and bool(data)

    def learned(
        self, spec: EnvSpec, chunk: Transitions, decisions: list[Decision], latest: Any
    ) -> "Planner":
        """After `chunk`, which holds `decisions`. `latest` has those of the open episodes."""
        ends = [each for each in decisions if each.ends_stretch(spec.horizon)]
        outcomes = [(each.earned, each.step % spec.horizon + 1) for each in ends]
        # What is left after whole stretches is short through no fault of its player.
        whole = [x for x in ends if x.step < spec.horizon or (x.step + 1) % spec.horizon == 0]
        return self._updated(spec, [chunk], outcomes, whole, {each.player for each in latest})

    def studied(self, spec: EnvSpec, chunks: list[Transitions], log: Any) -> "Planner":
        """After the `chunks` of an `EpisodeLog`, of which the plans on trial know nothing."""
        outcomes = torch.stack([log.by_episode(log.rewards), log.episodes.bincount()], 1)
        return self._updated(spec, chunks, outcomes.tolist(), None, set())

    def widened(self, spec: EnvSpec) -> "Planner":
        """With the further actions of `spec`."""
        return self._updated(spec, [], [], [], set())

    def _updated(
        self, spec: EnvSpec, chunks: list[Any], outcomes: list[Any], scored: Any, playing: set[Any]
    ) -> "Planner":
        """`outcomes` are returns and lengths. `scored` ends episodes, and is None for a log."""
        watches, (learner, generator, players, data) = self._watches, self._live
        del self._live
        former, moved = learner.spec.terms, False
        if former and spec.terms and not former.values.equal(spec.terms.values):
            data, moved = [retermed(chunk, former, spec.terms) for chunk in data], True
        played, data = learner.dataset, data + chunks
        if scored and watches and has_fallen(_counted(data, 1)[0]):
            data = [data[-1][-WINDOW // 2 :]]
        elif scored and played.transitions > _MEMORY:
            sizes = np.cumsum([len(chunk) for chunk in data[::-1]])
            data = data[-1 - np.searchsorted(sizes, _MEMORY // 2) :]
        rewards, given = _counted(data, spec.horizon)
        known = played.column("rewards").numpy() if played.chunks else given[:0]
        if (
            moved
            or len(data) < len(played.chunks) + len(chunks)
            or ((known == given[: len(known)]) != (rewards == given)[: len(known)]).any()
            or learner.spec.num_actions != spec.num_actions
            or not learner.spec.observation.high.equal(spec.observation.high)
        ):
            scale, players, rounds = learner.scale, {}, learner.schedule.rounds
            extremes = (scale.worst_return, scale.shortest), (scale.best_return, scale.longest)
            outcomes += extremes if scale.longest else ()
            learner = auto_learner(copy.deepcopy(spec), generator)
            learner.schedule.rounds = rounds
        if spec.masked:
            learner.spec.mark_masked()

        # A return that only an outlier can explain counts as the most that others could give.
        bounds = spec.horizon * rewards.min(initial=0), spec.horizon * rewards.max(initial=0)
        if scored is None:
            learner.race.clear()
        for each in scored or ():
            if each.player in players:
                learner.race.record(players[each.player], [float(np.clip(each.earned, *bounds))])
        returns, lengths = torch.tensor(outcomes, dtype=torch.float64).view(-1, 2).unbind(1)
        parts = torch.from_numpy(rewards).split([*map(len, data)]) if data else ()
        new = [*zip(data, parts, strict=True)][len(learner.dataset.chunks) :]
        fitted = [_as_learned(chunk, part, spec.num_actions) for chunk, part in new]
        learner.observe(Rollout(fitted, returns.clamp(*bounds), lengths))
        if data:
            # With a log it makes do with this much data, as at the end of a budget.
            learner.schedule.spent = 1.0 if scored is None else None
            learner.update()
        players = {number: plan for number, plan in players.items() if number in playing}
        return _snapshot(learner, generator, players, data)

    def policy(self, spec: EnvSpec) -> ValuePolicy:
        live = self._live
        del self._live  # Planning fills the learner's caches.
        policy, self._live = live[0].policy, live
        space, known = spec.observation, live[0].spec.observation
        if not space.high.equal(known.high):
            space = replace(space, high=known.high, labels=known.labels)
        policy.spec = replace(spec, observation=space, horizon=policy.spec.horizon)
        return policy

    def choices(self) -> list[str]:
        learner = self._live[0]
        return learner.representation.report(learner.dataset).choices


def _snapshot(
    learner: Learner, generator: torch.Generator, players: dict[int, Any], data: list[Transitions]
) -> Planner:
    if learner.round.judged:
        players = players | {learner.schedule.rounds: learner.round.policy}
    state = {"spec": describe(learner.spec), "generator": generator.get_state()}
    planner = Planner(state | {"planner": _copied(learner.state(players)), "data": describe(data)})
    planner._live = learner, generator, players, data
    return planner


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """A deep copy of a learner's state, which shares the experience, as that never changes."""
    return copy.deepcopy(state, {id(state["experience"]): state["experience"]})


def _counted(data: list[Transitions], horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The rewards as they count, and as they were given."""
    given = np.concatenate([np.zeros(0), *(chunk.rewards.numpy() for chunk in data)])
    return bounded_rewards(given, horizon), given


def _as_learned(chunk: Transitions, rewards: torch.Tensor, actions: int) -> Transitions:
    frames = chunk.frames
    if frames.legal is not None and frames.legal.shape[1] < actions:
        frames = replace(frames, legal=widened(frames.legal, actions))
    same = rewards.equal(chunk.rewards.double())
    return replace(chunk, frames=frames, rewards=chunk.rewards if same else rewards.clone())
