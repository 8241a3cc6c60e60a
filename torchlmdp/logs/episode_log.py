"""A log's transitions in episode order, with what only a log has: propensities and cut episodes."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Dataset, Frames, Transitions
from torchlmdp.data.matching import episode_hashes, first_rows, row_fingerprints, rows_of
from torchlmdp.data.state_index import Numbering
from torchlmdp.data.time_limit import time_limit
from torchlmdp.errors import require
from torchlmdp.logs.actions import Numbered
from torchlmdp.logs.logged import LoggedData
from torchlmdp.logs.recoding import recoded, shaped
from torchlmdp.matrices.rows import Rows, pairs_of

ROWS_PER_STATE = 10  # With so many, states recur, and their outcomes can be counted.


class EpisodeLog:
    """The n `transitions` of `data`, by episode and then by step, laid out as `numbered.spec` says.

    They are the one chunk of `dataset`. `before` and `after` number their m distinct states.
    A state is an observation, its `legal` actions and any of the `tags` [n] that the caller gives
    the rows of `data`. `origins` [m] holds a row of `data` for each state. `limit` is the time
    limit, if there is one.
    """

    def __init__(
        self,
        data: LoggedData,
        numbered: Numbered,
        steps: Tensor,
        discount: float | None = None,
        tags: Tensor | None = None,
    ) -> None:
        self.spec, self.discount, size = numbered.spec, discount, len(data)
        space = self.spec.observation
        seen, following = (
            shaped(recoded(each, data.space, space), space)
            for each in (data.observations, data.next_observations)
        )
        hashes, legal = torch.cat([row_fingerprints(seen), row_fingerprints(following)]), None
        if numbered.masks is not None and numbered.next_masks is not None:
            legal = torch.cat([numbered.masks, numbered.next_masks])
            hashes = hashes * 3 + row_fingerprints(legal)
        before, after = Numbering().add(hashes)[0].chunk(2)
        firsts = first_rows(before, after, steps, data.terminated | data.truncated)
        order = (firsts * (steps.max() + 1) + steps).argsort()
        self.episodes = firsts[order].unique_consecutive(return_inverse=True)[1]
        self.steps, self.actions = steps[order], numbered.actions[order]
        self.rewards, self.terminated = data.rewards[order], data.terminated[order]
        self.rounded, self.propensities = numbered.rounded, None
        if data.propensities is not None and not self.rounded:  # A level's is not the action's.
            self.propensities = data.propensities[order]
        last = self.episodes.diff(append=self.episodes[-1:] + 1) != 0
        self.truncated = last & ~self.terminated

        # As in played episodes, a row arrives at the frame that the next one starts from.
        kept, rows = torch.cat([order, order[last] + size]), torch.arange(size)
        arrivals = torch.where(last, size + last.cumsum(0) - 1, rows + 1)
        legal = None if legal is None else legal[kept]
        seen = torch.cat([rows_of(seen, order), rows_of(following, order[last])])
        frames = Frames(seen, list(seen.shape[1:]), seen.dtype, False, legal)
        outcomes = self.steps, self.actions, self.rewards, self.terminated, self.truncated
        self.transitions = Transitions(frames, rows, arrivals, *outcomes)
        self.dataset = Dataset([self.transitions])
        hashes = hashes[kept] if tags is None else hashes[kept] * 3 + tags[kept % size]
        states, self._frames = Numbering().add(hashes)
        self.before, self.after = states[:size], states[arrivals]
        self.origins = kept[self._frames] % size
        self.legal = None if legal is None else legal[self._frames]

        self.longest = int(steps.max()) + 1
        require(
            self.longest <= (data.horizon or self.longest),
            f"horizon is {data.horizon}, but an episode has {self.longest} steps.",
        )
        self.limit = data.horizon or time_limit(self.steps, self.terminated, self.truncated)
        # Rows that show no successor, or that the clock ended, cannot tell where a move leads.
        self.inner = torch.ones_like(last) if data.blind is None else ~data.blind[order]
        at_limit = self.steps + 1 == (self.limit or 0)
        if discount is None and self.terminated[at_limit].all():
            self.inner &= ~at_limit

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def states_recur(self) -> bool:
        """Whether counting by state shows all that a fit on the inputs could."""
        return len(self.origins) * ROWS_PER_STATE <= len(self)

    def observations(self, states: Tensor) -> Tensor:
        """Those of some states. They are sparse if the log's are."""
        return rows_of(self.transitions.frames.data, self._frames[states])

    def rows_at(self, step: int | None) -> Tensor:
        """The indices of the rows at `step`, or with None of all."""
        if step is None:
            return torch.arange(len(self))
        return self._by_step[step] if 0 <= step < self.longest else self.steps[:0]

    @cached_property
    def _by_step(self) -> tuple[Tensor, ...]:
        return self.steps.argsort(stable=True).split(self.steps.bincount().tolist())

    def states_at(self, step: int | None) -> Tensor:
        """In increasing order, the states that rows start from at `step`, or arrive at then."""
        earlier = self.rows_at(None if step is None else step - 1)
        arrivals = self.after[earlier[~self.terminated[earlier]]]
        return torch.cat([self.before[self.rows_at(step)], arrivals]).unique()

    def rows(self, step: int | None) -> Rows:
        """`rows_at(step)`, from `states_at` that step to those at the next."""
        rows = self.rows_at(step)
        start = torch.searchsorted(self.states_at(step), self.before[rows])
        following = self.states_at(None if step is None else step + 1)
        after = torch.searchsorted(following, self.after[rows])
        pairs = pairs_of(start, self.actions[rows], self.spec.num_actions)
        return Rows.single(pairs, after.masked_fill(self.terminated[rows], -1), self.rewards[rows])

    def by_episode(self, amounts: Tensor) -> Tensor:
        """[n] → each episode's total."""
        return amounts.new_zeros(int(self.episodes[-1]) + 1).index_add_(0, self.episodes, amounts)

    def half(self, digit: int = 0) -> Tensor:
        """[n]: the rows of a random half of the episodes. Each `digit` splits them anew."""
        count, generator = int(self.episodes[-1]) + 1, torch.Generator().manual_seed(0)
        return (torch.randperm(count, generator=generator) >> digit & 1).bool()[self.episodes]

    def episode_hashes(self, observations: Tensor | None = None) -> Tensor:
        """`observations` [m, ...] are the states' as a policy reads them, if that differs."""
        if observations is None:
            observations = self.observations(torch.arange(len(self.origins)))
        seen = row_fingerprints(observations.float())[self.before]
        return episode_hashes(seen, self.actions, self.rewards, self.steps, self.episodes)

    def discounted(self, amounts: Tensor) -> Tensor:
        """[n]: each row's amount, as it counts at the start of its episode."""
        return amounts if self.discount is None else amounts * self.discount ** self.steps.double()

    def mean_return(self) -> float:
        """Each step's mean reward, times the share of episodes that get so far, summed.

        For whole episodes that is their mean return. Missing rows and cuts do not bias it.
        """
        counts = self.steps.bincount()
        ending = self.steps.bincount(self.terminated.double()) / counts
        alive = pad((1 - ending).cumprod(0), (1, -1), value=1.0)
        return float(alive @ (self.steps.bincount(self.discounted(self.rewards)) / counts))

    def unfinished(self) -> Tensor:
        """[n]: at the last row of an episode that was cut, the weight of the steps after it."""
        if self.discount is None:
            return (self.truncated & (self.steps + 1 != (self.limit or 0))).double()
        return self.discounted(self.truncated.double()) * self.discount

    def possible_returns(self, steps: float) -> tuple[float, float]:
        """The bounds on a sum of `steps` logged rewards, of which only the last ends an episode."""
        (low, high), (last_low, last_high) = self._reward_ranges
        least = max(steps * low + last_low, steps * min(low, last_low))
        return least, min(steps * high + last_high, steps * max(high, last_high))

    @cached_property
    def _reward_ranges(self) -> list[list[float]]:
        """Of the rows that go on, and of those that terminate. Both include 0."""
        parts = self.rewards[~self.terminated], self.rewards[self.terminated]
        return [[*map(float, pad(each, (0, 1)).aminmax())] for each in parts]
