"""The decisions of a loop that the user owns: those that wait for a reward, and those with one."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Frames, Transitions
from torchlmdp.data.matching import episode_hashes, row_fingerprints
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.logs.logged import LoggedData
from torchlmdp.serialization import Rebuildable

EpisodeId = str | int
Change = Callable[[], None]  # It may be called again, in whole or from any point, to no effect.
Answered = tuple[Transitions, Tensor, Tensor]  # With each row's propensity, and its episode.

_ARRAYS = "observation", "legal", "arrival", "arrival_legal"


@dataclass(eq=False)
class Decision(Rebuildable, kind="decision"):
    """One action of the `episode` with that number. It waits for as long as `reward` is None.

    The episode has `earned` so much, under the plan with the number `player` if one is on trial.
    Both start afresh after each `spec.horizon` steps of an episode that has no time limit. Such a
    stretch is scored as an episode would be, since the end may never come.
    """

    episode: int
    step: int
    observation: np.ndarray
    legal: np.ndarray | None
    action: Any
    propensity: float
    player: int | None = None
    earned: float = 0.0
    reward: float | None = None
    arrival: np.ndarray | None = None
    arrival_legal: np.ndarray | None = None
    terminated: bool = False
    truncated: bool = False

    def __post_init__(self) -> None:
        if type(self.observation) is Tensor:  # As it is stored.
            vars(self).update(self._converted(Tensor.numpy))

    def _arguments(self) -> dict[str, Any]:
        return vars(self) | self._converted(torch.tensor)

    def _converted(self, convert: Callable[[Any], Any]) -> dict[str, Any]:
        return {k: convert(vars(self)[k]) for k in _ARRAYS if vars(self)[k] is not None}

    def ends_stretch(self, horizon: int) -> bool:
        return self.terminated or self.truncated or (self.step + 1) % horizon == 0


class Ledger:
    """Follows episodes by their ids, and turns answered decisions into transitions.

    `open` has the latest decision of at most `limit` episodes, that which has been idle longest
    first. Beyond that, the first is `dropped`. Its answered decisions stay. No method changes the
    ledger: each that would returns the `Change`, so that its caller can still turn back.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.started, self.dropped = limit, 0, 0
        self.open: OrderedDict[EpisodeId, Decision] = OrderedDict()
        self.fresh: list[Decision] = []  # Answered, and not yet `stored`.
        self.held_back = 0  # How many of those were passed over, for want of a next mask.
        self.ended = 0  # How many of the others end an episode or a stretch.
        self.stored: list[Answered] = []

    def turns(self, ids: Sequence[EpisodeId], horizon: int, player: Any) -> list[tuple[Any, ...]]:
        """The step, the player and the earnings of each id's next decision, if it may take one."""
        if len(ids) > self.limit:
            raise InputError(
                f"episodes has {len(ids):,} ids, and most_waiting is {self.limit:,}. Raise that, "
                "or act in smaller batches."
            )
        turns = []
        for name, last in zip(ids, map(self.open.get, ids), strict=True):
            if last is not None and last.reward is None:
                raise InputError(
                    f"The episode {name!r} still waits for the reward of its last decision. "
                    "Observe that first, or use a new id."
                )
            step = 0 if last is None else last.step + 1
            goes_on = last is not None and step % horizon
            turns.append((step, last.player, last.earned) if goes_on else (step, player, 0.0))  # type: ignore[union-attr]
        return turns

    def recording(self, ids: Sequence[EpisodeId], turns: list[Any], *columns: Any) -> Change:
        """Note decisions, from `columns` of their observations, masks, actions and propensities."""
        (seen, masks, actions, propensities), started, rows = columns, self.started, []
        for row, (step, player, earned) in enumerate(turns):
            name, taken = ids[row], (seen[row], masks[row], actions[row], propensities[row])
            last = self.open[name] if step else None
            episode, started = (last.episode, started) if last else (started, started + 1)
            rows.append((name, last, Decision(episode, step, *taken, player, earned)))
        idle: list[EpisodeId] = []
        if (surplus := len(self.open) + started - self.started - self.limit) > 0:
            acting = {*ids}
            idle = [*islice((name for name in self.open if name not in acting), surplus)]
        dropped = self.dropped + len(idle)

        def change() -> None:
            for name, last, decision in rows:
                self.open[name] = decision
                self.open.move_to_end(name)
                if last is not None:
                    last.arrival_legal = decision.legal
            for name in idle:
                self.open.pop(name, None)
            self.started, self.dropped = started, dropped

        return change

    def answers(self, spec: EnvSpec, ids: Sequence[EpisodeId], *columns: Any) -> list[Decision]:
        """Copies of waiting decisions, with `columns` of the fields from `reward` on."""
        found, last_step = [], -1 if spec.open_ended else spec.horizon - 1
        for name, reward, arrival, mask, ended, cut in zip(ids, *columns, strict=True):
            if (was := self.open.get(name)) is None or was.reward is not None:
                dropped = f", or it was dropped to keep within most_waiting={self.limit:,}"
                raise InputError(
                    f"The episode {name!r} waits for no reward. Its id is unknown, or its decision "
                    f"has been answered{dropped if self.dropped else ''}."
                )
            taken = was.episode, was.step, was.observation, was.legal, was.action, was.propensity
            outcome = reward, arrival, mask, ended, (cut or was.step == last_step) and not ended
            found.append(Decision(*taken, was.player, was.earned + reward, *outcome))
        return found

    def answering(
        self,
        latest: dict[EpisodeId, Decision | None],
        fresh: list[Decision],
        ended: int,
        sealed: Answered | None = None,
    ) -> Change:
        """Go on from these `latest` decisions, or close for None, and append to `fresh`.

        With a `sealed` chunk, `fresh` is all that it has held back.
        """
        kept, chunks = 0 if sealed else len(self.fresh), len(self.stored)

        def change() -> None:
            for name, decision in latest.items():
                if decision is None:
                    self.open.pop(name, None)
                else:
                    self.open[name] = decision
                    self.open.move_to_end(name)
            self.fresh[kept:], self.ended = fresh, ended
            if sealed:
                self.stored[chunks:], self.held_back, self.ended = [sealed], len(fresh), 0

        return change

    def episode_hashes(self) -> Tensor:
        """Those of the `stored` decisions, as a log of them would give."""
        columns = []
        for chunk, _, episodes in self.stored:
            seen = torch.cat([row_fingerprints(each.float()) for each in chunk.frames.batches()])
            columns += [(seen[chunk.before], chunk.actions, chunk.rewards, chunk.steps, episodes)]
        if not columns:
            return torch.zeros(0, dtype=torch.long)
        return episode_hashes(*map(torch.cat, zip(*columns, strict=True)))

    def log(self, spec: EnvSpec, skip: int) -> LoggedData:
        """The answered decisions in episode order, but for the episodes of the first `skip`.

        An unfinished episode counts as truncated.
        """
        parts = self.stored + ([joined(spec, self.fresh)] if self.fresh else [])
        require(parts, "No decision has been answered yet, so there is no log.")
        chunks, propensities, numbers = zip(*parts, strict=True)
        answered = torch.cat(numbers)
        episodes, order = answered.sort(stable=True)
        later = ~torch.isin(episodes, answered[:skip])
        require(later.any(), f"Every episode has one of the first {skip:,} decisions. Skip fewer.")
        episodes, order = episodes[later], order[later]

        def column(name: str) -> Tensor:
            return torch.cat([getattr(chunk, name) for chunk in chunks])[order]

        def masks(frames: str) -> Tensor | None:
            count = spec.num_actions
            legal = (chunk.frames.legal_at(getattr(chunk, frames), count) for chunk in chunks)
            return torch.cat([widened(x, count) for x in legal])[order] if spec.masked else None

        return LoggedData(
            column("observations"),
            spec.user_actions(column("positions")),
            column("rewards"),
            column("next_observations"),
            column("terminated"),
            episodes.diff(append=episodes[-1:] + 1) != 0,
            steps=column("steps"),
            space=spec.observation,
            action_space=spec,
            propensities=torch.cat(propensities)[order],
            masks=masks("before"),
            next_masks=masks("after"),
            horizon=None if spec.open_ended else spec.horizon,
        )


def joined(spec: EnvSpec, decisions: list[Decision]) -> Answered:
    """One chunk. A decision arrives at the frame that the next one starts from, if they agree."""
    decisions = sorted(decisions, key=attrgetter("episode"))

    def column(name: str) -> np.ndarray:
        return np.array([*map(attrgetter(name), decisions)])

    seen, episodes = column("observation"), column("episode")
    after = before = np.arange(len(seen))
    frames, masks = [seen], [each.legal for each in decisions]
    if any(each.arrival is not None for each in decisions):
        arrivals = np.array([x.observation if x.arrival is None else x.arrival for x in decisions])
        same = (arrivals[:-1] == seen[1:]).all(tuple(range(1, seen.ndim)))
        loose = ~np.append(same & (np.diff(episodes) == 0), False)
        after = np.where(loose, len(before) + loose.cumsum() - 1, before + 1)
        frames += [arrivals[loose]]
        masks += [decisions[row].arrival_legal for row in before[loose]]
    legal: Any = None
    if spec.masked:
        legal = np.zeros((len(masks), spec.num_actions), bool)
        for row, mask in zip(legal, masks, strict=True):
            row[: None if mask is None else len(mask)] = True if mask is None else mask
        legal = torch.from_numpy(legal)
    names = "step", "action", "reward", "terminated", "truncated", "propensity"
    arrays = before, after, *map(column, names), episodes
    *columns, propensities, numbers = map(torch.from_numpy, arrays)
    return (
        Transitions(Frames.of([*map(torch.from_numpy, frames)], legal), *columns),
        propensities,
        numbers,
    )


def widened(legal: Tensor, actions: int) -> Tensor:
    """Masks for so many `actions`, of which those that were added later were not legal."""
    return pad(legal, (0, actions - legal.shape[1]))
