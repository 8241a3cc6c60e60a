"""The probabilities of the policy that is judged, from any form in which users give it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.matching import rows_of
from torchlmdp.envs.columns import by_name, column_names
from torchlmdp.envs.labels import plain
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.logs.actions import (
    ActionSet,
    Numbered,
    are_rounded,
    checked_entries,
    in_order,
    listed_rows,
)
from torchlmdp.logs.logged import LoggedData
from torchlmdp.logs.recoding import as_frame, recoded
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.logs.support import Support
from torchlmdp.matrices.checks import as_real
from torchlmdp.policies.base import Policy, choose, entry_totals, known_probabilities
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.supported import SupportedPolicy
from torchlmdp.selection.sequential import SHORT_HORIZON

# Where a policy does not state its probabilities, it is asked for so many actions at the first
# step, and fewer as episodes end. The fewest tell if it is random at all.
_DRAWS, _FEWEST_DRAWS, _MOST_ENTRIES = 2**17, 2**10, 2**24
_DRAWS_PER_ROW = 32  # For the density of a real-valued action.


class Target(NamedTuple):
    """A policy on a log: its `probabilities` [states, A] at each step.

    For real-valued actions those are J times its mean shares. It then has a smoothed density at
    each logged action, in `densities` [n], and takes a share `uncovered` of its actions where the
    log has none.
    """

    probabilities: list[Tensor]
    densities: Tensor | None = None
    uncovered: float = 0.0


class FunctionPolicy(Policy):
    """A function of observations, and perhaps the step, that gives actions or their probabilities.

    It sees a DataFrame if the log has named columns, and otherwise an array.
    """

    def __init__(self, function: Callable[..., Any], spec: EnvSpec, horizon: int) -> None:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        required = [each for each in parameters.values() if each.default is each.empty]
        self._takes_step = "step" in parameters or len(required) > 1
        super().__init__(replace(spec, horizon=horizon if self._takes_step else 1))
        self._function = function
        self.rounded = False  # Whether it has given an action that lies between two levels.

    def _answer(self, observations: Tensor, step: int) -> Any:
        seen: Any = observations.numpy()
        if isinstance(self._function, torch.nn.Module):
            seen = observations.float()
        elif self.spec.observation.columns is not None:
            seen = as_frame(seen, self.spec.observation)
        answer = self._function(seen, step) if self._takes_step else self._function(seen)
        names, entries = column_names(answer), self.spec.action_columns
        if names and entries and {*names} & {*entries}:
            answer = by_name(answer, in_order(names, entries))
        require(
            np.shape(answer)[:1] == (len(observations),),
            f"policy gave the shape {list(np.shape(answer))} for {len(observations):,} "
            "observations. It must give an action, or a row of probabilities, for each.",
        )
        return answer

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        answer, spec = self._answer(observations, step), self.spec
        entries = (
            np.size(spec.action_meanings()[0]) if spec.terms is None else len(spec.terms.sizes)
        )
        gives_actions = np.asarray(answer).size == entries * len(observations)
        return None if gives_actions else _checked_table(answer, spec, legal)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        answer, terms = np.asarray(self._answer(observations, step)), self.spec.terms
        if terms is None:
            return ActionSet.of(self.spec).indices(listed_rows(answer), "policy plays")
        entries = checked_entries(as_real("policy", answer), terms, "The policy's actions")
        self.rounded |= are_rounded(entries, terms)
        return terms.positions(entries)


class TablePolicy(Policy):
    """One row of probabilities for all of a log's rows, or one for each, in its frame's order.

    In place of observations, it reads the numbers of the log's rows.
    """

    def __init__(self, table: Any, data: LoggedData, coded: Numbered) -> None:
        super().__init__(coded.spec)
        rows = data.frame_length or len(data)
        self.table = _checked_table(table, coded.spec, None)
        require(
            len(self.table) in (1, rows),
            f"policy has {len(self.table):,} rows of probabilities. It needs one, or one for each "
            f"of the log's {rows:,} rows. For a rule by state, give a function.",
        )
        if len(self.table) > 1 and data.frame_rows is not None:
            self.table = self.table[data.frame_rows]
        _require_legal(self.table, coded.masks)

    def _probabilities(self, observations: Tensor, step: int, legal: Tensor | None) -> Tensor:
        values = self.table[observations % len(self.table)]
        if legal is None:
            return values
        values = (values + 1e-12) * legal  # A row stands in for the state after a cut, too.
        return values / entry_totals(values, self.spec.terms)


def gives_probabilities(policy: Any, data: LoggedData, spec: EnvSpec) -> bool:
    """Whether `policy` is a table, or a function that answers with a number for each level."""
    if not callable(policy):
        return True
    seen = recoded(rows_of(data.observations, torch.tensor([0, 0])), data.space, spec.observation)
    answer = FunctionPolicy(policy, spec, 1)._answer(seen.to_dense(), 0)
    return np.size(np.asarray(answer)) == 2 * len(spec.terms.values)  # type: ignore[union-attr]


def table_width(table: Any, data: LoggedData) -> int | None:
    """The actions that an array has columns for, if the log leaves their number open."""
    unnamed = isinstance(table, list | tuple | np.ndarray | Tensor)
    if not unnamed or data.action_set is not None or data.masks is not None:
        return None
    width = np.atleast_1d(as_real("policy", table)).shape[-1]
    return width if data.actions.min() >= 0 and data.actions.max() < width else None


def _checked_table(table: Any, spec: EnvSpec, legal: Tensor | None) -> Tensor:
    """[·, A], from rows of probabilities. Names, as of a DataFrame's columns, are actions."""
    actions, count = ActionSet.of(spec), spec.num_actions
    names = list(table.keys()) if isinstance(table, Mapping) or hasattr(table, "iloc") else None
    values = np.stack([table[name] for name in names], -1) if names else table
    values = torch.atleast_2d(as_real("policy", values)).double()
    only_positions = names == [*range(count)] and not {*range(count)} & {*actions.values()}
    if names and not (only_positions and hasattr(table, "columns")):
        played = values.any(0)
        names = [plain(name) for name, used in zip(names, played, strict=True) if used]
        places = actions.indices(names, "policy plays").long()
        values = values.new_zeros(len(values), count).index_add_(1, places, values[:, played])
    problem = (
        f"policy must have a probability for each of the {count} actions {actions.values()[:10]}, "
        f"and each {'row' if spec.terms is None else 'entry'} must sum to 1."
    )
    require(values.shape[1:] == (count,), problem)
    totals = entry_totals(values, spec.terms)
    rounding = min(0.05, 0.0051 * count)  # As of probabilities with two decimals.
    require(values.min() >= 0 and ((totals - 1).abs() <= rounding).all(), problem)
    _require_legal(values, legal)
    return values / totals


def _require_legal(probabilities: Tensor, legal: Tensor | None) -> None:
    require(
        legal is None or not ((probabilities > 0) & ~legal).any(),
        "policy gives a probability to an action that the log's mask forbids.",
    )


def target_of(policy: Policy, regressions: LoggedRegressions, support: Support | None) -> Target:
    """Steps with the same rule share one tensor. Real-valued actions need the log's `support`."""
    log, generator, uncovered = regressions.log, torch.Generator().manual_seed(0), [0.0]
    seen = log.origins if isinstance(policy, TablePolicy) else log.read_as(policy.spec.observation)
    actions, size = policy.spec.num_actions, max(1, _MOST_ENTRIES // seen.shape[1:].numel())

    def drawn(states: Tensor, step: int, legal: Tensor | None, draws: float) -> Tensor:
        """[K, states, ...]: actions at those states. K is 1 if the policy always takes the same."""
        batch, step = rows_of(seen, states).to_dense(), min(step, policy.spec.horizon - 1)
        for total in _FEWEST_DRAWS, max(_FEWEST_DRAWS, draws):
            copies = max(2, min(round(total / len(batch)), _MOST_ENTRIES // batch.numel()))
            copies = 1 if isinstance(policy, SupportedPolicy) else copies
            places = torch.arange(len(batch)).repeat(copies)
            allowed = None if legal is None else legal[places]
            found = choose(policy, batch[places], step, generator, None, allowed)
            found = found if support is None else policy.spec.own_actions(found).double()
            found = found.reshape(copies, len(batch), -1)
            if torch.allclose(found.double(), found[:1].double(), rtol=1e-6):
                return found[:1]
        return found

    def table(states: Tensor, step: int, legal: Tensor | None, draws: float) -> Tensor:
        if support is not None:
            shares, covered = support.shares(states, drawn(states, step, None, draws))
            uncovered.append(1 - float(covered.double().mean()))
            return shares
        known = known_probabilities(policy, rows_of(seen, states).to_dense(), step, legal)
        if known is None:
            found = drawn(states, step, legal, draws)
            require(
                1 in (len(found), found.shape[2]),
                "policy draws its actions at random, and samples cannot tell how likely each "
                "combination of entries is. Give the probabilities of each entry's levels instead.",
            )
            known = torch.zeros(len(states), actions, dtype=torch.float64)
            known.scatter_(1, found.transpose(0, 1).flatten(1), 1 / len(found), reduce="add")
        return pad(known, (0, log.spec.num_actions - actions))  # Those that only the log has.

    probabilities: list[Tensor] = []
    for step, regression in enumerate(regressions.steps):
        asked, shared = min(step, policy.spec.horizon - 1), regressions.pooled and step > 0
        if shared and (asked < step or (isinstance(policy, ValuePolicy) and policy.repeats(step))):
            probabilities.append(probabilities[-1])
            continue
        states, legal = regression.states, regression.legal
        if shared:  # A rule that changes with the step needs a table for each.
            log.require_tables(len(states), len({*map(id, probabilities)}))
        if legal is not None:
            legal = legal[:, :actions] | ~legal[:, :actions].any(1, keepdim=True)
        parts = torch.arange(len(states)).split(size)
        draws = _DRAWS * len(log.rows_at(min(step, log.longest - 1))) / len(log.rows_at(0))
        found = torch.cat(
            [
                table(states[x], asked, None if legal is None else legal[x], draws / len(parts))
                for x in parts
            ]
        )
        same = shared and torch.equal(found, probabilities[-1])
        probabilities.append(probabilities[-1] if same else found)
    if support is None:
        return Target(probabilities)
    densities = torch.zeros_like(log.rewards)
    for step in range(
        log.longest * (log.propensities is not None and log.longest <= SHORT_HORIZON)
    ):
        for rows in log.rows_at(step).split(size):
            played = drawn(log.before[rows], step, None, min(_DRAWS_PER_ROW * len(rows), _DRAWS))
            densities[rows] = support.densities(rows, played)
    return Target(probabilities, densities, max(uncovered))
