"""A policy's value, from a log alone."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchlmdp.data.logged import (
    LoggedData,
    action_numbers,
    checked_discount,
    episode_steps,
    layout_of,
    recoded,
    require_every_step,
    require_log,
    shaped,
)
from torchlmdp.data.matching import rows_of
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.ope.diagnostics import shares_episodes
from torchlmdp.ope.doubly_robust import ValueEstimate, doubly_robust, supported
from torchlmdp.ope.fqe import PolicyBackup
from torchlmdp.planning.logs import Log, Stage
from torchlmdp.planning.sharing import reads_alike, steps_agree
from torchlmdp.policies.base import Policy, choose, known_probabilities
from torchlmdp.policies.greedy import ValuePolicy

# Where a policy does not state its probabilities, it is asked for so many actions at the first
# step, and fewer as episodes end. The fewest tell if its rule is that of the step before.
_DRAWS, _FEWEST_DRAWS, _MOST_ENTRIES = 2**17, 2**10, 2**24
# A selection's misses are a bias that no interval shows, so all of a few features are read.
_MOST_UNSELECTED, _ROWS_PER_WEIGHT = 256, 5


@torch.no_grad()
def estimate_value(
    policy: Policy,
    data: LoggedData,
    featurizer: Encoder | Featurizer,
    discount: float | None = None,
) -> ValueEstimate:
    """The expected return of `policy` from the starts of the log's episodes, with a 95% interval.

    It is fitted Q evaluation on `featurizer`, made doubly robust with the log's propensities or
    with estimated ones. The return runs to the log's time limit, or with `discount` looks past it.
    Where the log supports no interval, the result has none, and says why.
    """
    require(isinstance(policy, Policy), f"policy is a {type(policy).__name__}, not a Policy.")
    require_log(data)
    require(
        policy.start(1, torch.Generator()) is None,
        "policy keeps a state for each episode, as a Mixture does. Estimate each of its members.",
    )
    require(
        data.masks is not None or not policy.spec.masked,
        "The policy was learned with an action mask, and the log has none, so an estimate would "
        "let it play illegal actions. Give the log its masks.",
    )
    discount, steps = checked_discount(discount), episode_steps(data)
    require_every_step(steps)
    spec = replace(policy.spec, observation=layout_of(data, featurizer))
    log = Log(data, featurizer, spec, action_numbers(data, spec), steps, discount)
    seen = recoded(log.views, spec.observation, policy.spec.observation)
    require(
        seen.shape[1:].numel() == policy.spec.observation.size,
        f"data has observations of shape {list(seen.shape[1:])}, but the policy was learned for "
        f"the shape {list(policy.spec.observation.shape)}.",
    )
    seen = shaped(seen, policy.spec.observation)
    fitted = getattr(policy, "fitted_on", None)
    require(
        fitted is None or not shares_episodes(fitted.cpu(), log.fingerprints(seen)),
        "The policy was fitted to these very episodes, so an estimate from them would flatter it. "
        "Use other episodes, or the fit's own estimate, which is cross-fitted.",
    )
    with log.progress:
        log.progress.set_description_str("Estimating", refresh=False)
        stages = [log.pooled()] * log.sweeps(log.limit or max(log.longest, policy.spec.horizon))
        shared = reads_alike(log)
        if shared:
            probabilities = _probabilities(policy, seen, stages)
            shared = steps_agree(_searching(stages), PolicyBackup(probabilities), exactly=True)
        if not shared:
            stages = log.by_step()
            probabilities = _probabilities(policy, seen, stages)
            deque(log.plan(_searching(stages), PolicyBackup(probabilities)), 0)
        return supported(doubly_robust(stages, probabilities))


def _searching(stages: list[Stage]) -> list[Stage]:
    featurizer = stages[0].log.featurizer
    for stage in stages:
        few = featurizer.dim * _ROWS_PER_WEIGHT <= len(stage.own)
        stage.search = not few or featurizer.width > _MOST_UNSELECTED
        stage.confounded = True
    return stages


def _probabilities(policy: Policy, seen: Tensor, stages: Sequence[Stage]) -> list[Tensor]:
    """For each step, the probability of each action at each of its stage's views."""
    generator, alive = torch.Generator().manual_seed(0), stages[0].log.steps.bincount()
    probabilities: list[Tensor] = []
    for step, stage in enumerate(stages):
        own = min(step, policy.spec.horizon - 1)
        same = step > 0 and stage is stages[step - 1]
        if same and (own < step or (type(policy) is ValuePolicy and policy.repeats(step))):
            probabilities.append(probabilities[-1])
            continue
        if not same:
            views, legal = rows_of(seen, stage.views), stage.options.legal
        parts = [
            known_probabilities(policy, part, own, allowed)
            for part, allowed in _chunks(views, legal)
        ]
        if parts[0] is not None:
            found = torch.cat(parts)  # type: ignore[arg-type]
        else:
            found = _drawn(policy, views, own, legal, 2 * len(views), generator)
            if not (same and torch.equal(found, probabilities[-1])):
                draws = _DRAWS * float(alive[min(step, len(alive) - 1)] / alive[0])
                found = _drawn(policy, views, own, legal, draws, generator)
        probabilities.append(
            probabilities[-1] if same and torch.equal(found, probabilities[-1]) else found
        )
    return probabilities


def _drawn(
    policy: Policy,
    views: Tensor,
    step: int,
    legal: Tensor | None,
    draws: float,
    generator: torch.Generator,
) -> Tensor:
    """How often the policy takes each action at each view, in about `draws` draws in all."""
    wanted = round(max(_FEWEST_DRAWS, draws) / len(views))
    copies, actions = max(1, min(wanted, _MOST_ENTRIES // views.numel())), policy.spec.num_actions
    counts = []
    for part, allowed in _chunks(views, legal):
        places = torch.arange(len(part)).repeat(copies)
        allowed = None if allowed is None else allowed[places]
        drawn = choose(policy, part[places], step, generator, None, allowed)
        counts.append((places * actions + drawn).bincount(minlength=len(part) * actions))
    return torch.cat(counts).view(-1, actions).double() / copies


def _chunks(views: Tensor, legal: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Dense views with their legal actions: all at once, or sparse ones a few at a time."""
    if not views.is_sparse:
        yield views, legal
        return
    for own in torch.arange(len(views)).split(max(1, _MOST_ENTRIES // views.shape[1])):
        yield rows_of(views, own).to_dense(), None if legal is None else legal[own]
