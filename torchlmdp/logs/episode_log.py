"""A log's transitions in episode order, with what only a log has: propensities and cut episodes."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Dataset, Frames, Transitions, joined
from torchlmdp.data.matching import episode_hashes, first_rows, row_fingerprints, rows_of
from torchlmdp.data.state_index import Numbering
from torchlmdp.data.time_limit import time_limit
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, FeatureMap, Featurizer, as_featurizer, finite
from torchlmdp.features.declared import passes_entries
from torchlmdp.logs.actions import Numbered, are_rounded
from torchlmdp.logs.logged import LoggedData, episode_steps
from torchlmdp.logs.recoding import recoded
from torchlmdp.memory import chunked, require_memory

ROWS_PER_STATE = 10  # With so many, states recur, and their outcomes can be counted.
_WORKING_TABLES = 7  # Of float64, at the peak of a fit: values, leverages and probabilities.
_MOST_CALIBRATED = 2**26  # Entries. Evenly spaced rows stand for the rest.


class EpisodeLog:
    """The n `transitions` of `data`, by episode and then by step, laid out as `numbered.spec` says.

    They are the one chunk of `dataset`. `before` and `after` number their m distinct states.
    A state is an observation, its `legal` actions and any of the `tags` [n] that the caller gives
    the rows of `data`. Where actions have terms, `entries` [n, J] are in their user's units.
    `origins` [m] holds a row of `data` for each state. `limit` is the time
    limit, if there is one.
    """

    def __init__(
        self,
        data: LoggedData,
        numbered: Numbered,
        steps: Tensor | None = None,
        discount: float | None = None,
        tags: Tensor | None = None,
    ) -> None:
        self.spec, self.discount, size = numbered.spec, discount, len(data)
        space, steps = self.spec.observation, episode_steps(data) if steps is None else steps
        seen = recoded(data.observations, data.space, space)
        following = recoded(data.next_observations, data.space, space)
        hashes, legal = torch.cat([row_fingerprints(seen), row_fingerprints(following)]), None
        if numbered.masks is not None and numbered.next_masks is not None:
            legal = torch.cat([numbered.masks, numbered.next_masks])
            hashes = hashes * 3 + row_fingerprints(legal)
        before, after = Numbering().add(hashes)[0].chunk(2)
        firsts = first_rows(before, after, steps, data.terminated | data.truncated)
        order = (firsts * (steps.max() + 1) + steps).argsort()
        self.episodes = firsts[order].unique_consecutive(return_inverse=True)[1]
        self.steps, self.propensities = steps[order], None
        self.rewards, self.terminated = data.rewards[order], data.terminated[order]
        terms, entries = self.spec.terms, numbered.entries
        self.entries = (numbered.actions if entries is None else entries)[order]
        self.rounded = terms is not None and are_rounded(self.entries, terms)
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
        self._places = frames, rows, arrivals
        self.take_actions(self.spec, numbered.actions[order], torch.ones_like(last))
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

    def take_actions(self, spec: EnvSpec, actions: Tensor, covered: Tensor) -> None:
        """Hold the rows' `actions` as `spec` has them. Only the `covered` rows count in a fit."""
        outcomes = self.rewards, self.terminated, self.truncated
        self.transitions = Transitions(*self._places, self.steps, actions, *outcomes)
        self.spec, self.actions, self.covered = spec, self.transitions.actions, covered
        self.dataset = Dataset([self.transitions])

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def states_recur(self) -> bool:
        """Whether counting by state shows all that a fit on the inputs could."""
        return len(self.origins) * ROWS_PER_STATE <= len(self)

    def observations(self, states: Tensor | slice) -> Tensor:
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

    def read(
        self,
        module: FeatureMap,
        states: Tensor,
        entries: int,
        featurize: Callable[[Tensor, slice], Tensor],
    ) -> Tensor:
        """`featurize(observations, their places)` of `states`, which has so many `entries` each."""
        require_memory(
            12 * len(states) * entries,
            f"featurizer, with {entries:,} features for each of {len(states):,} observations,",
            "Use fewer of either.",
        )

        def featurized(chunk: Tensor, places: slice) -> Tensor:
            return featurize(self.observations(chunk).to_dense().to(module.device), places).cpu()

        widest = max(entries, module.width, self.spec.observation.size)
        return finite(joined(len(states), chunked(states, widest // 4), featurized))

    def features(
        self, featurizer: Featurizer, states: Tensor, step: int = 0, columns: Tensor | None = None
    ) -> Tensor:
        """[states, A or 1, columns]: the featurizer's rows."""
        if columns is not None and self.stays_sparse(featurizer):
            chosen = self.observations(states).index_select(1, columns)
            return chosen.to(featurizer._like.dtype).to_dense()[:, None]
        width = featurizer.width if columns is None else len(columns)
        entries = featurizer.num_actions // featurizer.blocks * width
        columns = None if columns is None else columns.to(featurizer.device)
        return self.read(
            featurizer, states, entries, lambda x, _: featurizer.rows(x, step, columns)
        )

    def stays_sparse(self, featurizer: Featurizer) -> bool:
        """Whether sparse observations serve as the features, so that nothing fills their zeros."""
        return self.transitions.frames.data.is_sparse and passes_entries(featurizer)

    def calibrated(self, features: Encoder | Featurizer) -> Featurizer:
        """`features` crossed with the actions, with any scale that they lack taken from the log."""
        self.require_tables(len(self.states_at(None)))
        featurizer = as_featurizer(features, self.spec.num_actions).to(features.device).eval()
        if not featurizer.calibrated:
            states = self.before[:: -(-len(self) * self.spec.observation.size // _MOST_CALIBRATED)]
            featurizer.calibrate(self.observations(states).to_dense().to(featurizer.device))
        return featurizer

    def require_tables(self, rows: int, kept: int = 0) -> None:
        """Refuse to work on tables [rows, A] that cannot fit, beside so many that are `kept`."""
        require_memory(
            8 * (_WORKING_TABLES + kept) * rows * self.spec.num_actions,
            f"A log with {self.spec.num_actions:,} actions at each of {rows:,} observations",
            "Use fewer rows, coarser observations, or fewer actions.",
        )

    def by_episode(self, amounts: Tensor) -> Tensor:
        """[n] → each episode's total."""
        return amounts.new_zeros(int(self.episodes[-1]) + 1).index_add_(0, self.episodes, amounts)

    def z_score(self, amounts: Tensor) -> float:
        """The sum of `amounts` [n] in standard errors, taking whole episodes to be independent."""
        totals = self.by_episode(amounts)
        return float(totals.sum() / totals.norm().clamp(min=1e-300))

    def half(self, digit: int = 0) -> Tensor:
        """[n]: the rows of a random half of the episodes. Each `digit` splits them anew."""
        count, generator = int(self.episodes[-1]) + 1, torch.Generator().manual_seed(0)
        return (torch.randperm(count, generator=generator) >> digit & 1).bool()[self.episodes]

    def read_as(self, layout: ObservationSpec) -> Tensor:
        """[m, ...]: the states' observations, in another layout."""
        return recoded(self.observations(slice(None)), self.spec.observation, layout)

    def episode_hashes(self, spec: EnvSpec | None = None) -> Tensor:
        """A hash of each episode, as a policy with that `spec` would see it."""
        spec, actions = spec or self.spec, self.actions
        if spec.terms is not None:
            actions = spec.terms.positions(self.entries).round().long()
        seen = row_fingerprints(self.read_as(spec.observation).float())[self.before]
        return episode_hashes(seen, actions, self.rewards, self.steps, self.episodes)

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
