"""The decisions of a loop that the user owns: those that wait for a reward, and those with one."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Frames, Transitions
from torchlmdp.data.matching import episode_hashes, row_fingerprints
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.logs.journal import Journal
from torchlmdp.logs.logged import LoggedData
from torchlmdp.policies.base import Policy
from torchlmdp.serialization import Rebuildable, plain_scalar

EpisodeId = str | int


@dataclass(eq=False)
class Decision(Rebuildable, kind="decision"):
    """One action of the `episode` with that number. It waits for as long as `reward` is None."""

    episode: int
    step: int
    observation: Tensor
    legal: Tensor | None
    action: int | list[int]
    propensity: float
    reward: float | None = None
    arrival: Tensor | None = None
    arrival_legal: Tensor | None = None
    terminated: bool = False
    truncated: bool = False


@dataclass(eq=False)
class OpenEpisode(Rebuildable, kind="open_episode"):
    """An episode's `latest` decision, what it has `earned`, and any `candidate` that plays it.

    The last two start afresh after each `spec.horizon` steps of an episode that has no time limit.
    Such a stretch is scored as an episode would be, since the end may never come. `used` orders
    episodes by their latest decision or reward.
    """

    latest: Decision
    earned: float = 0.0
    candidate: Policy | None = None
    used: int = 0


class Answered(NamedTuple):
    """Answered decisions, with each one's probability and the number of its episode, both [n]."""

    transitions: Transitions
    propensities: Tensor
    episodes: Tensor


class Ledger:
    """Follows episodes by their ids, and turns answered decisions into transitions.

    At most `limit` episodes are `open`. Beyond that, the one that has been idle longest is
    `dropped`, with any decision that it waits on. Its answered decisions stay.
    After `begin`, the `journal` can undo every change.
    """

    def __init__(self, spec: EnvSpec, limit: int, journal: Journal) -> None:
        self.spec, self.limit, self._journal = spec, limit, journal
        self.open: OrderedDict[EpisodeId, OpenEpisode] = OrderedDict()
        self.started = self.dropped = self._uses = 0
        self.fresh: list[Decision] = []  # Answered, and not yet `stored`.
        self.held_back = 0  # How many of those `store` has passed over, for want of a next mask.
        self.stored: list[Answered] = []

    def begin(self) -> None:
        self._before: dict[EpisodeId, OpenEpisode | None] = {}
        self._journal.note(Ledger._reopen, self, self._before)
        self._journal.keep_attributes(self)
        self._journal.keep_lengths(self.fresh, self.stored)

    def _reopen(self, before: dict[EpisodeId, OpenEpisode | None]) -> None:
        """Give ids the episodes that they had `before`, in the order of that time."""
        if before:
            episodes = [(name, each) for name, each in {**self.open, **before}.items() if each]
            self.open = OrderedDict(sorted(episodes, key=lambda pair: pair[1].used))

    def close(self, name: EpisodeId) -> OpenEpisode | None:
        """Take out the episode of an id, if it has one. The journal keeps it as it is now."""
        self._before.setdefault(name, episode := self.open.get(name))
        if episode is not None:
            self._journal.keep_attributes(episode, episode.latest)
            del self.open[name]
        return episode

    def append(self, name: EpisodeId, episode: OpenEpisode) -> None:
        """Open an episode, as the one that was used last."""
        self._uses += 1
        self.open[name], episode.used = episode, self._uses

    def require_free(self, ids: Sequence[EpisodeId]) -> None:
        """Refuse ids that cannot take a decision now."""
        if len(ids) > self.limit:
            raise InputError(
                f"episodes has {len(ids):,} ids, and most_waiting is {self.limit:,}. Raise that, "
                "or act in smaller batches."
            )
        for name in ids:
            if name in self.open and self.open[name].latest.reward is None:
                raise InputError(
                    f"The episode {name!r} still waits for the reward of its last decision. "
                    "Observe that first, or use a new id."
                )

    def require_waiting(self, ids: Sequence[EpisodeId]) -> None:
        for name in ids:
            if name not in self.open or self.open[name].latest.reward is not None:
                dropped = f", or it was dropped to keep within most_waiting={self.limit:,}"
                raise InputError(
                    f"The episode {name!r} waits for no reward. Its id is unknown, or its decision "
                    f"has been answered{dropped if self.dropped else ''}."
                )

    def player(self, name: EpisodeId, judged: Policy | None) -> tuple[Policy | None, int]:
        """The candidate that takes an id's next decision, if any, and that decision's step."""
        episode = self.open.get(name)
        step = 0 if episode is None else episode.latest.step + 1
        return episode.candidate if episode and step % self.spec.horizon else judged, step

    def record(
        self,
        name: EpisodeId,
        observation: Tensor,
        legal: Tensor | None,
        action: int | list[int],
        propensity: float,
        candidate: Policy | None,
    ) -> None:
        """Note a decision. A `candidate` counts only if this starts an episode or a stretch."""
        if (episode := self.close(name)) is None:
            first = Decision(self.started, 0, observation, legal, action, propensity)
            self.started += 1
            return self.append(name, OpenEpisode(first, 0.0, candidate))
        last = episode.latest
        last.arrival_legal = legal
        if (last.step + 1) % self.spec.horizon == 0:
            episode.earned, episode.candidate = 0.0, candidate
        episode.latest = Decision(
            last.episode, last.step + 1, observation, legal, action, propensity
        )
        self.append(name, episode)

    def drop_surplus(self) -> None:
        while len(self.open) > self.limit:
            self.close(next(iter(self.open)))
            self.dropped += 1

    def answer(
        self,
        name: EpisodeId,
        reward: float,
        arrival: Tensor | None,
        arrival_legal: Tensor | None,
        terminated: bool,
        cut: bool,
    ) -> OpenEpisode:
        """Note what followed a waiting decision, and return its episode."""
        episode = self.open[name]
        self.close(name)
        decision, episode.earned = episode.latest, episode.earned + reward
        cut |= not self.spec.open_ended and decision.step + 1 == self.spec.horizon
        decision.reward, decision.arrival_legal = reward, arrival_legal
        decision.arrival = decision.observation if arrival is None else arrival
        decision.terminated, decision.truncated = terminated, cut and not terminated
        self.fresh.append(decision)
        if not (terminated or cut):
            self.append(name, episode)
        return episode

    def store(self) -> list[Transitions]:
        """The fresh decisions as a chunk of a dataset, but those whose next mask is yet to come."""
        latest = (each.latest for each in self.open.values()) if self.spec.masked else ()
        unknown = {each for each in latest if each.arrival_legal is None}
        ready = [each for each in self.fresh if each not in unknown]
        self.fresh = [each for each in self.fresh if each in unknown]
        self.held_back = len(self.fresh)
        if not ready:
            return []
        self.stored.append(self._joined(ready))
        return [self.stored[-1].transitions]

    def episode_hashes(self) -> Tensor:
        """Those of the `stored` decisions, as a log of them would give."""
        columns = []
        for chunk, _, episodes in self.stored:
            seen = torch.cat([row_fingerprints(each.float()) for each in chunk.frames.batches()])
            columns += [(seen[chunk.before], chunk.actions, chunk.rewards, chunk.steps, episodes)]
        if not columns:
            return torch.zeros(0, dtype=torch.long)
        return episode_hashes(*map(torch.cat, zip(*columns, strict=True)))

    def log(self, skip: int) -> LoggedData:
        """The answered decisions in episode order, but for the episodes of the first `skip`.

        An unfinished episode counts as truncated.
        """
        parts = self.stored + ([self._joined(self.fresh)] if self.fresh else [])
        require(parts, "No decision has been answered yet, so there is no log.")
        spec, chunks = self.spec, [part.transitions for part in parts]
        answered = torch.cat([part.episodes for part in parts])
        episodes, order = answered.sort(stable=True)
        later = ~torch.isin(episodes, answered[:skip])
        require(later.any(), f"Every episode has one of the first {skip:,} decisions. Skip fewer.")
        episodes, order = episodes[later], order[later]

        def column(name: str) -> Tensor:
            return torch.cat([getattr(chunk, name) for chunk in chunks])[order]

        def masks(frames: str) -> Tensor | None:
            legal = (
                chunk.frames.legal_at(getattr(chunk, frames), spec.num_actions) for chunk in chunks
            )
            return torch.cat(list(legal))[order] if spec.masked else None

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
            propensities=torch.cat([part.propensities for part in parts])[order],
            masks=masks("before"),
            next_masks=masks("after"),
            horizon=None if spec.open_ended else spec.horizon,
        )

    def _joined(self, decisions: list[Decision]) -> Answered:
        """A decision arrives at the frame that the next one starts from, where they agree."""
        decisions = sorted(decisions, key=lambda each: each.episode)

        def column(name: str, dtype: torch.dtype | None = None) -> Tensor:
            return torch.tensor([getattr(each, name) for each in decisions], dtype=dtype)

        seen = torch.stack([each.observation for each in decisions])
        arrivals = torch.stack([each.arrival for each in decisions])  # type: ignore[misc]
        episodes, before = column("episode"), torch.arange(len(decisions))
        chained = (episodes.diff() == 0) & (arrivals[:-1] == seen[1:]).flatten(1).all(1)
        loose = ~pad(chained, (0, 1))
        after = torch.where(loose, len(before) + loose.cumsum(0) - 1, before + 1)
        legal = None
        if self.spec.masked:
            ends = [decisions[row].arrival_legal for row in before[loose].tolist()]
            legal = self._masks([*(each.legal for each in decisions), *ends])
        transitions = Transitions(
            Frames.of([seen, arrivals[loose]], legal),
            before,
            after,
            column("step"),
            column("action"),
            column("reward", torch.float64),
            column("terminated"),
            column("truncated"),
        )
        return Answered(transitions, column("propensity", torch.float64), episodes)

    def _masks(self, masks: Iterable[Tensor | None]) -> Tensor:
        everything = torch.ones(self.spec.num_actions, dtype=torch.bool)
        return torch.stack([everything if mask is None else mask for mask in masks])


def checked_ids(episodes: Any) -> list[EpisodeId]:
    """Distinct ids as plain strings and integers, from one id or any sequence of them."""
    ids = episodes.tolist() if hasattr(episodes, "tolist") else episodes
    ids = [ids] if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) else ids
    ids = [each.item() if isinstance(each, Tensor) else plain_scalar(each) for each in ids]
    for name in ids:
        if type(name) not in (str, int):
            raise InputError(f"episodes must hold strings or integers as ids, not {name!r}.")
    if len(set(ids)) < len(ids):
        repeated = next(name for name, count in Counter(ids).items() if count > 1)
        raise InputError(f"episodes has the id {repeated!r} more than once.")
    return ids
