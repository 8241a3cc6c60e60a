"""Telling the steps in which a Gymnasium vector environment only resets from real ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torchlmdp.logs.decisions import Decision, EpisodeId

_REMEMBERED = 64  # Early decisions, and episodes that ended before the latest call.
# Levels of evidence: at which held steps prove real, at which they prove resets, and the lowest.
_REFUTED, _CONFIRMED, _LOWEST = -2.0, 10.0, -30.0
_MARGIN = 0.3  # Against resets, so that chance alone does not add up to evidence for them.


@dataclass(eq=False)
class ResetSteps:
    """Under next-step autoreset, a step from an episode's last observation pays 0 and goes on.

    A real step can look the same, where a loop reports the next start as the last observation. So
    unless `next_step` says which loop this is, a sequential test adds up the `evidence` of such
    steps. Those that it takes for resets are `held` until it is sure.
    Fields are replaced and never changed in place, so that a shallow copy is a snapshot.
    """

    next_step: bool | None = None
    evidence: float | None = None
    early: list[Decision] = field(default_factory=list)  # From before any step could be a reset.
    endings: dict[EpisodeId, Decision] = field(default_factory=dict)
    last_ids: Sequence[EpisodeId] = ()
    held: list[Decision] = field(default_factory=list)
    calls: int = 0  # In a row, with batches of one size.
    clocks: dict[int, tuple[int, int | None]] = field(default_factory=dict)  # See `_time`.

    def review(
        self, ids: Sequence[EpisodeId], decisions: list[Decision], ended: list[bool], horizon: int
    ) -> tuple[list[Decision], list[Decision]]:
        """The resets among answered `decisions`, and any earlier ones that have proved real.

        `ended` marks those that the loop itself reported as terminated or truncated.
        """
        suspects = []
        for row, (name, decision) in enumerate(zip(ids, decisions, strict=True)):
            if decision.step or (ending := self._ending(name, row, len(ids))) is None:
                continue
            if not np.array_equal(decision.observation, ending.arrival):  # type: ignore[arg-type]
                self.evidence = min(self.evidence or 0.0, _REFUTED)
            elif decision.reward or ended[row]:
                self.evidence = -math.inf
            else:
                suspects.append(decision)
                self.evidence = (self.evidence or 0.0) + self._support(ending, decision)
        if len(ids) != len(self.last_ids):
            self.calls, self.clocks = 0, {}
        self.calls, self.last_ids = self.calls + 1, [*ids]
        if any(ended):
            self._time({row: each for row, each in enumerate(decisions) if ended[row]}, horizon)
            endings = {ids[row]: each for row, each in enumerate(decisions) if ended[row]}
            self.endings = dict([*self.endings.items()][-_REMEMBERED:]) | endings
        if self.evidence is None:
            self.early = self.early + decisions[: _REMEMBERED - len(self.early)]
            return [], []
        self.evidence = min(max(self.evidence, _LOWEST), _CONFIRMED)
        if self.next_step is not None:
            return suspects if self.next_step else [], []
        resets, held = suspects if self.evidence > 0 else [], self.held
        self.held = held + resets if _REFUTED < self.evidence < _CONFIRMED else []
        # Their episodes have gone on without them, so each comes back as one that was cut.
        return resets, [replace(each, truncated=True) for each in held if self.evidence <= _REFUTED]

    def _ending(self, name: EpisodeId, row: int, count: int) -> Decision | None:
        """Take the last decision of the episode that had this id, or else this row, before."""
        if name not in self.endings and count == len(self.last_ids):
            name = self.last_ids[row]
        if name not in self.endings:
            return None
        self.endings = dict(self.endings)
        return self.endings.pop(name)

    def _time(self, endings: dict[int, Decision], horizon: int) -> None:
        """After a reset step, a time limit takes one more call to reach than it did at first.

        `clocks` has each row's last call with an ending, and its limit if its first episode met it.
        """
        self.clocks = dict(self.clocks)
        for row, ending in endings.items():
            last, limit = self.clocks.get(row, (0, self.calls if ending.truncated else None))
            extra = self.calls - last - (limit or horizon)
            if last and ending.truncated and extra in (0, 1) and self.evidence is not None:
                self.evidence += _CONFIRMED / 2 if extra else _REFUTED
            self.clocks[row] = self.calls, limit

    def _support(self, ending: Decision, suspect: Decision) -> float:
        """Roughly the log-likelihood ratio of a reset to a real step, after that `ending`."""
        firsts = [each for each in self.early if not each.step] or [ending]
        going = [each for each in self.early if not each.terminated]
        unpaid = (1 + sum(not each.reward for each in going)) / (1 + len(going))
        alike = sum(not (each.reward or each.terminated) for each in firsts)
        surprise = -math.log((alike + unpaid) / (len(firsts) + 1))

        # A reset jumps to a start. Otherwise the jump to a start came one observation earlier.
        seen = [ending.observation, suspect.observation, suspect.arrival]
        seen += [each.observation for each in firsts if each is not ending] or seen[:1]
        before, last, after, *starts = np.array(seen, float)
        began, begins = (any((each == x).all() for x in starts) for each in (last, after))
        if began or begins:
            return 0.0 if began and begins else -1.0 if began else surprise + 1
        gaps = [abs(starts - each).min(0) for each in (last, after)]
        as_real, as_reset = gaps[0] + abs(after - last), gaps[1] + abs(last - before)
        moved = as_real + as_reset > 0
        shares = (as_real - as_reset)[moved] / (as_real + as_reset)[moved]
        return surprise + 2 * float(shares.sum()) / max(1, len(shares)) - _MARGIN
