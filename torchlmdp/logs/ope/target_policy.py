"""The probabilities of the policy that is judged, from any form in which users give it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.matching import rows_of
from torchlmdp.envs.columns import is_frame
from torchlmdp.envs.labels import plain
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import InputError, require
from torchlmdp.logs.actions import ActionSet, Numbered, nearest_terms
from torchlmdp.logs.columns import require_tables
from torchlmdp.logs.logged import LoggedData
from torchlmdp.logs.recoding import as_frame
from torchlmdp.logs.regressions import LoggedRegressions
from torchlmdp.matrices.checks import as_real
from torchlmdp.matrices.rows import pairs_of
from torchlmdp.policies.base import Policy, choose, entry_totals, known_probabilities
from torchlmdp.policies.greedy import ValuePolicy

# Where a policy does not state its probabilities, it is asked for so many actions at the first
# step, and fewer as episodes end. The fewest tell if it is random at all.
_DRAWS, _FEWEST_DRAWS, _MOST_ENTRIES = 2**17, 2**10, 2**24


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
        space = self.spec.observation
        seen: Any = observations.numpy()
        if isinstance(self._function, torch.nn.Module):
            seen = observations.float()
        elif space.columns is not None:
            seen = as_frame(seen, space)
        answer = self._function(seen, step) if self._takes_step else self._function(seen)
        require(
            np.shape(answer)[:1] == (len(observations),),
            f"policy gave the shape {list(np.shape(answer))} for {len(observations):,} "
            "observations. It must give an action, or a row of probabilities, for each.",
        )
        return answer

    def _probabilities(
        self, observations: Tensor, step: int, legal: Tensor | None
    ) -> Tensor | None:
        answer = self._answer(observations, step)
        combinations = self.spec.combinations
        width = 1 if combinations is None else combinations[0].numel()
        width = width if self.spec.terms is None else len(self.spec.terms.sizes)
        if np.size(np.asarray(answer)) == width * len(observations):
            return None
        return probability_table(answer, self.spec, legal)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        answer = np.asarray(self._answer(observations, step)).reshape(len(observations), -1)
        if self.spec.terms is not None:
            given = as_real("policy", answer)
            terms, rounded = nearest_terms(given, self.spec.terms, "The policy's actions")
            self.rounded |= rounded
            return terms
        actions = [row[0] if len(row) == 1 else tuple(row) for row in answer.tolist()]
        return _numbers(actions, self.spec)


def _numbers(actions: list[Any], spec: EnvSpec) -> Tensor:
    known = {action: number for number, action in enumerate(ActionSet.of(spec).values())}
    if unknown := set(actions) - known.keys():
        raise InputError(
            f"policy plays {sorted(unknown, key=str)[:10]}, which the log cannot judge: its "
            f"actions are {list(known)[:10]}. If there are more, give the log its action_space."
        )
    return torch.tensor([known[action] for action in actions])


def probability_table(table: Any, spec: EnvSpec, legal: Tensor | None = None) -> Tensor:
    """[·, A], from rows of probabilities. Names, as of a DataFrame's columns, are actions."""
    names = list(table.keys()) if isinstance(table, Mapping) or hasattr(table, "iloc") else None
    values = np.stack([table[name] for name in names], -1) if names else table
    values = torch.atleast_2d(as_real("policy", values))
    require_tables(len(values), spec.num_actions)
    values = values.double()
    positional = (
        is_frame(table) and spec.labels is not None and not set(names or ()) & {*spec.labels}
    )
    if names is not None and not (positional and names == list(range(spec.num_actions))):
        played = values.any(0)
        places = _numbers([plain(x) for x, used in zip(names, played, strict=True) if used], spec)
        values = values.new_zeros(len(values), spec.num_actions).index_add_(
            1, places, values[:, played]
        )
    problem = (
        f"policy must have a probability for each of the {spec.num_actions} actions "
        f"{ActionSet.of(spec).values()[:10]}, and each "
        f"{'row' if spec.terms is None else 'entry'} must sum to 1."
    )
    require(values.shape[1:] == (spec.num_actions,), problem)
    totals = entry_totals(values, spec.terms)
    rounding = min(0.05, 0.0051 * spec.num_actions)  # As of probabilities with two decimals.
    require(values.min() >= 0 and ((totals - 1).abs() <= rounding).all(), problem)
    _require_legal(values, legal)
    return values / totals


def _require_legal(probabilities: Tensor, legal: Tensor | None) -> None:
    require(
        legal is None or not ((probabilities > 0) & ~legal).any(),
        "policy gives a probability to an action that the log's mask forbids.",
    )


def table_width(table: Any, data: LoggedData) -> int | None:
    """The actions that an array has columns for, if the log leaves their number open."""
    unnamed = isinstance(table, list | tuple | np.ndarray | Tensor)
    if not unnamed or data.action_set is not None or data.masks is not None:
        return None
    width = np.atleast_1d(as_real("policy", table)).shape[-1]
    return width if data.actions.min() >= 0 and data.actions.max() < width else None


def by_transition(table: Any, data: LoggedData, coded: Numbered) -> Tensor:
    """[1 or n, A]: one row for all of the log's, or one for each, from the order of its frame."""
    values, rows = probability_table(table, coded.spec), data.frame_length or len(data)
    require(
        len(values) in (1, rows),
        f"policy has {len(values):,} rows of probabilities. It needs one, or one for each of the "
        f"log's {rows:,} rows. For a rule by state, give a function.",
    )
    if len(values) > 1 and data.frame_rows is not None:
        values = values[data.frame_rows]
    _require_legal(values, coded.masks)
    return values


def table_probabilities(table: Tensor, regressions: LoggedRegressions) -> list[Tensor]:
    """For each step, the rows of `table` [1 or n, A] that belong to its regression's states."""
    log = regressions.log
    table = table.expand(len(log), -1)
    found = [table[log.origins[each.states]] for each in regressions.distinct]
    for values, each in zip(found, regressions.distinct, strict=True):
        if each.next_actions.legal is not None:  # A row stands in for the state after a cut, too.
            values.mul_(each.next_actions.legal).add_(1e-12 * each.next_actions.legal)
            values /= entry_totals(values, log.spec.terms).clamp(min=1e-300)
    return found * len(regressions) if regressions.pooled else found


def policy_probabilities(
    policy: Policy, seen: Tensor, regressions: LoggedRegressions
) -> list[Tensor]:
    """For each step, [states, A]. `seen` are the log's states, as the policy reads them.

    Steps with the same rule share one tensor. Actions that only the log has get 0.
    """
    log, generator = regressions.log, torch.Generator().manual_seed(0)
    actions, probabilities = policy.spec.num_actions, list[Tensor]()
    chunk = max(1, _MOST_ENTRIES // seen.shape[1:].numel())
    for step, regression in enumerate(regressions.steps):
        asked, shared = min(step, policy.spec.horizon - 1), regressions.pooled and step > 0
        if shared and (asked < step or (isinstance(policy, ValuePolicy) and policy.repeats(step))):
            probabilities.append(probabilities[-1])
            continue
        if shared:  # A rule that changes with the step needs a table for each.
            require_tables(len(regression.states), actions, len({*map(id, probabilities)}))
        legal = regression.next_actions.legal
        if legal is not None:
            legal = legal[:, :actions] | ~legal[:, :actions].any(1, keepdim=True)
        parts = torch.arange(len(regression.states)).split(chunk)
        draws = _DRAWS * len(log.rows_at(min(step, log.longest - 1))) / len(log.rows_at(0))
        found = torch.cat(
            [
                _asked(
                    policy,
                    rows_of(seen, regression.states[part]).to_dense(),
                    asked,
                    None if legal is None else legal[part],
                    draws / len(parts),
                    generator,
                )
                for part in parts
            ]
        )
        found = pad(found, (0, log.spec.num_actions - actions))
        same = shared and torch.equal(found, probabilities[-1])
        probabilities.append(probabilities[-1] if same else found)
    return probabilities


def _asked(
    policy: Policy,
    seen: Tensor,
    step: int,
    legal: Tensor | None,
    draws: float,
    generator: torch.Generator,
) -> Tensor:
    """The probabilities that the policy states, or else how often it takes each action."""
    if (known := known_probabilities(policy, seen, step, legal)) is not None:
        return known
    actions = policy.spec.num_actions
    for total in _FEWEST_DRAWS, max(_FEWEST_DRAWS, draws):
        copies = max(2, min(round(total / len(seen)), _MOST_ENTRIES // seen.numel()))
        places = torch.arange(len(seen)).repeat(copies)
        allowed = None if legal is None else legal[places]
        drawn = choose(policy, seen[places], step, generator, None, allowed)
        counts = pairs_of(places, drawn, actions).flatten().bincount(minlength=len(seen) * actions)
        if counts.count_nonzero() * copies == drawn.numel():
            break
        require(
            drawn[0].numel() == 1,
            "policy draws its actions at random, and samples cannot tell how likely each "
            "combination of entries is. Give the probabilities of each entry's levels instead.",
        )
    return counts.view(-1, actions).double() / copies
