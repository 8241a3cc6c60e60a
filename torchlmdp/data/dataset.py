"""The one store of transitions, played or logged. Each observation is held once, bits packed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.bits import pack, unpack
from torchlmdp.matrices.rows import Rows, pairs_of
from torchlmdp.serialization import Rebuildable, describe, rebuild

_CHUNK_ENTRIES = 2**23


@dataclass(frozen=True, eq=False)
class Frames(Rebuildable, kind="frames"):
    """Observations of one `shape` and `dtype`; `packed` when every entry is 0 or 1.

    `data` may be a sparse tensor, of which only the rows that are asked for are made dense.
    `legal` [frames, A] marks the actions that each allows, where the environment has a mask.
    """

    data: Tensor
    shape: Sequence[int]
    dtype: torch.dtype
    packed: bool
    legal: Tensor | None = None

    @staticmethod
    def of(batches: Sequence[Tensor], legal: Tensor | None = None) -> "Frames":
        shape, dtype = batches[0].shape[1:], batches[0].dtype
        if math.prod(shape) >= 8 and all(map(_is_binary, batches)):
            data = torch.cat([pack(batch.flatten(1).bool()) for batch in batches])
            return Frames(data, list(shape), dtype, True, legal)
        return Frames(torch.cat(list(batches)), list(shape), dtype, False, legal)

    def take(self, index: Tensor) -> Tensor:
        return self.unpacked(self.data.index_select(0, index))

    def legal_at(self, index: Tensor, actions: int) -> Tensor:
        """[·, A]: those frames' legal actions. Before an environment's first mask, all were."""
        everything = torch.ones(1, actions, dtype=torch.bool)
        return everything.expand(len(index), -1) if self.legal is None else self.legal[index]

    @property
    def nbytes(self) -> int:
        return self.data._values().nbytes if self.data.is_sparse else self.data.nbytes

    def batches(self, stride: int = 1) -> Iterator[Tensor]:
        """Every `stride`-th observation, in chunks that are small once unpacked."""
        if self.data.is_sparse:
            return map(self.take, torch.arange(0, len(self.data), stride).split(self.batch_size))
        return map(self.unpacked, self.data[::stride].split(self.batch_size))

    @property
    def batch_size(self) -> int:
        return max(1, _CHUNK_ENTRIES // math.prod(self.shape))

    def unpacked(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not self.packed:
            return rows.to_dense()
        return unpack(rows, math.prod(self.shape)).to(dtype or self.dtype).reshape(-1, *self.shape)

    def entries(self, index: Tensor, places: Tensor) -> Tensor:
        """[frames, ·, ·]: the bits at `places` [·, ·] of those frames, with no others unpacked."""
        return self.data[index[:, None, None], places // 8] >> places % 8 & 1


@dataclass(frozen=True, eq=False)
class Transitions(Rebuildable, kind="transitions"):
    """n transitions, as tensors of shape [n]. `before` and `after` index `frames`.

    Where an action has J entries, `actions` [n, J] are their nearest levels. It may be given
    positions between those, and `offsets` then holds the rest.
    """

    frames: Frames
    before: Tensor
    after: Tensor
    steps: Tensor
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    offsets: Tensor | None = None

    def __post_init__(self) -> None:
        if self.actions.ndim == 2 and self.actions.is_floating_point():
            nearest = self.actions.round()
            vars(self).update(actions=nearest.long(), offsets=(self.actions - nearest).float())

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: Tensor | slice) -> "Transitions":
        frames, *columns = vars(self).values()
        taken: Any = (column if column is None else column[rows] for column in columns)
        return Transitions(frames, *taken)

    @property
    def positions(self) -> Tensor:
        """The actions, as a policy gave them."""
        return self.actions if self.offsets is None else self.actions + self.offsets

    @property
    def observations(self) -> Tensor:
        return self.frames.take(self.before)

    @property
    def next_observations(self) -> Tensor:
        return self.frames.take(self.after)

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def successors(self) -> Tensor:
        """[n]: the transition that continues each one's episode, or −1 if none of these does."""
        leaving = torch.full((len(self.frames.data),), -1)
        return leaving.index_put_((self.before,), torch.arange(len(self)))[self.after]

    def by_episode(self) -> "Transitions":
        """The same transitions, in episode order."""
        roots = torch.arange(len(self.frames.data)).index_put_((self.after,), self.before)
        for _ in range(int(self.steps.max()).bit_length() + 1):  # Each pass doubles the steps.
            roots = roots[roots]
        return self[(roots[self.before] * (self.steps.max() + 1) + self.steps).argsort()]


Rewards = Callable[[Transitions], Tensor]  # [n]: what n transitions at one step are paid.


class Part(NamedTuple):
    """One chunk's `rows` at one step, and the frames that are the step's `states`.

    States are numbered within their step, across all chunks. `start` is each row's, and `successor`
    the one that it arrives at, or −1 if its episode has ended.
    """

    rows: Transitions
    states: Tensor
    start: Tensor
    successor: Tensor

    def frames(self, which: str) -> Tensor:
        """The frames of the `states`, or those `before` or `after` each row."""
        return self.states if which == "states" else getattr(self.rows, which)


class Dataset:
    """Transitions in append-only `chunks`, read back one step at a time or all steps pooled.

    Wherever a step is asked for, None pools the steps. A pooled reading looks past time limits:
    only a termination leaves a row without a next state. `chunks` limits a reading to those chunks,
    whose states keep their numbers.
    """

    LEAST_BYTES = 5 * 8 + 2  # Of one transition, without its observation.

    def __init__(self, chunks: Iterable[Transitions] = ()) -> None:
        self._start_with(chunks)

    def _start_with(self, chunks: Iterable[Transitions]) -> None:
        self.chunks: list[Transitions] = []
        self.transitions = self.episodes = self.depth = 0  # Depth is the longest episode's length.
        self.nbytes, self.masked = 0, False
        self._by_step, self._pooled = _Index(pooled=False), _Index(pooled=True)
        self.add(chunks)

    def add(self, chunks: Iterable[Transitions]) -> None:
        for chunk in chunks:
            self.chunks.append(chunk)
            self.transitions += len(chunk)
            self.masked |= chunk.frames.legal is not None
            self.nbytes += chunk.frames.nbytes + self.LEAST_BYTES * len(chunk)
            self.episodes += int((chunk.steps == 0).sum())
            self.depth = max(self.depth, int(chunk.steps.max()) + 1)

    def column(self, name: str) -> Tensor:
        """[n]: one field of every transition, such as "rewards", in the pooled rows' order."""
        return torch.cat([getattr(chunk, name) for chunk in self.chunks])

    def rows(self, step: int | None, num_actions: int, chunks: range | None = None) -> Rows:
        """A row for each transition at `step`, oldest first."""
        found = []
        for rows, _, start, successor in self.parts(step, chunks):
            pairs = pairs_of(start, rows.actions, num_actions)
            found.append(Rows.single(pairs, successor, rows.rewards.double(), rows.offsets))
        return Rows.joined(*found)

    def successors(self) -> Tensor:
        """[n]: the pooled row that continues each one's episode, or −1."""
        found, first = [], 0
        for chunk in self.chunks:
            within = chunk.successors()
            found.append(torch.where(within < 0, -1, within + first))
            first += len(chunk)
        return torch.cat(found)

    def count(self, step: int | None) -> int:
        return sum(len(part.rows) for part in self.parts(step))

    def parts(self, step: int | None, chunks: range | None = None) -> list[Part]:
        """What each chunk holds of `step`, oldest first."""
        index = self._pooled if step is None else self._by_step
        by_chunk = index.parts(self.chunks).get(step or 0, {})
        if chunks is None:
            return list(by_chunk.values())
        return [by_chunk[number] for number in chunks if number in by_chunk]

    def batches(self, step: int | None) -> Iterator[Transitions]:
        """The transitions at `step`, oldest first, in chunks that are small once unpacked."""
        for rows, *_ in self.parts(step):
            for first in range(0, len(rows), rows.frames.batch_size):
                yield rows[first : first + rows.frames.batch_size]

    def gather(self, step: int | None, read: Callable[[Transitions], Tensor]) -> Tensor:
        """`read` of every chunk at `step`, joined. The step must have transitions."""
        return joined(self.count(step), self.batches(step), lambda chunk, _: read(chunk))

    def sample(self, entries: int = 2**22) -> Tensor:
        """Evenly spaced observations, with about so many entries in all."""
        stride = 1 + self.transitions * math.prod(self.chunks[0].frames.shape) // entries
        return torch.cat([seen for chunk in self.chunks for seen in chunk.frames.batches(stride)])

    def state(self) -> list[Any]:
        return describe(self.chunks)

    def restore(self, state: list[Any]) -> None:
        self._start_with(rebuild(state))


class _Index:
    """Sorts chunks by step and numbers each step's states, when they are first asked for."""

    def __init__(self, pooled: bool) -> None:
        self._pooled, self._indexed = pooled, 0
        self._parts: dict[int, dict[int, Part]] = {}  # By step, and then by chunk.
        self._states = torch.zeros(0, dtype=torch.long)  # How many each step has.

    def parts(self, chunks: list[Transitions]) -> dict[int, dict[int, Part]]:
        for chunk in chunks[self._indexed :]:
            for step, part in enumerate(self._split(chunk)):
                if len(part.states):
                    self._parts.setdefault(step, {})[self._indexed] = part
            self._indexed += 1
        return self._parts

    def _split(self, chunk: Transitions) -> Iterator[Part]:
        steps = torch.zeros_like(chunk.steps) if self._pooled else chunk.steps
        going = ~(chunk.terminated if self._pooled else chunk.ended)
        frame_steps = torch.full((len(chunk.frames.data),), -1)
        frame_steps[chunk.after[going]] = steps[going] + (not self._pooled)
        frame_steps[chunk.before] = steps
        states = frame_steps.argsort(stable=True)[int((frame_steps < 0).sum()) :]
        sizes = frame_steps[states].bincount(minlength=len(self._states))
        known = torch.nn.functional.pad(self._states, (0, len(sizes) - len(self._states)))
        numbers, firsts = torch.empty_like(frame_steps), sizes.cumsum(0) - sizes
        numbers[states] = torch.arange(len(states)) + (known - firsts)[frame_steps[states]]
        self._states = known + sizes
        order, counts = steps.argsort(stable=True), steps.bincount(minlength=len(sizes))
        rows, successors = chunk[order], torch.where(going, numbers[chunk.after], -1)[order]
        starts, ends = numbers[rows.before], counts.cumsum(0).tolist()
        for step_states, first, end in zip(
            states.split(sizes.tolist()), [0, *ends], ends, strict=False
        ):
            yield Part(rows[first:end], step_states, starts[first:end], successors[first:end])


def observations(
    parts: Sequence[Part], which: str, dtype: torch.dtype | None = None
) -> Iterator[Tensor]:
    """The parts' `frames(which)`, in chunks, with any packed bits as `dtype`.

    Small parts share a chunk, which is much quicker.
    """
    for _, alike in groupby(parts, lambda part: part.rows.frames.packed):
        waiting: list[Tensor] = []
        count = 0
        for part in alike:
            frames = part.rows.frames
            for index in part.frames(which).split(frames.batch_size):
                if count + len(index) > frames.batch_size:
                    yield frames.unpacked(torch.cat(waiting), dtype)
                    waiting, count = [], 0
                waiting.append(frames.data.index_select(0, index))
                count += len(index)
        if count:
            yield frames.unpacked(torch.cat(waiting), dtype)


def joined(size: int, chunks: Iterable[Any], read: Callable[[Any, slice], Tensor]) -> Tensor:
    """`read(chunk, its rows)` of chunks with `size` rows in all, with no second copy."""
    whole, filled = None, 0
    for chunk in chunks:
        span = slice(filled, filled + len(chunk))
        values, filled = read(chunk, span), span.stop
        if len(values) == size:
            return values
        whole = values.new_empty(size, *values.shape[1:]) if whole is None else whole
        whole[span] = values
    assert whole is not None
    return whole


def _is_binary(batch: Tensor) -> bool:
    # Real-valued observations fail on their first row, which spares a pass over the batch.
    return batch.dtype == torch.bool or all(
        ((part == 0) | (part == 1)).all() for part in (batch[:1], batch)
    )
