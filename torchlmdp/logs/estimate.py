"""A policy's value, from a log alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.data.matching import row_fingerprints
from torchlmdp.envs.actions import action_terms
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.logs.actions import ActionSet, numbered
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.features import numbered_for, suited_features
from torchlmdp.logs.logged import LoggedData, checked_discount, every_step, layout_of
from torchlmdp.logs.ope.diagnostics import ratio_warnings
from torchlmdp.logs.ope.doubly_robust import ValueEstimate, doubly_robust, supported
from torchlmdp.logs.ope.fqe import PolicyBackup
from torchlmdp.logs.ope.importance import Ratios, logging_propensities
from torchlmdp.logs.ope.target_policy import (
    FunctionPolicy,
    TablePolicy,
    gives_probabilities,
    table_width,
    target_of,
)
from torchlmdp.logs.regressions import logged_regressions
from torchlmdp.logs.support import Support
from torchlmdp.policies.base import Policy
from torchlmdp.policies.supported import SupportedPolicy


@torch.no_grad()
def estimate_value(
    policy: Any,
    data: LoggedData,
    featurizer: Encoder | Featurizer | None = None,
    discount: float | None = None,
) -> ValueEstimate:
    """The expected return of `policy` from the starts of the log's episodes, with a 95% interval.

    `policy` is a `Policy`; a function from observations, and perhaps the step, to actions or their
    probabilities; or a table of probabilities, with one row or one for each of the log's. The
    estimate is fitted Q evaluation, made doubly robust with the log's propensities or estimated
    ones. Without a `featurizer`, held-out episodes choose one. The return runs to the log's time
    limit, or with `discount` looks past it. Where the log supports no interval, the result has
    none, and says why.
    """
    layout, steps, tags = layout_of(data, featurizer), every_step(data), None
    if isinstance(policy, Policy):
        _require_judgeable(policy, data)
        layout = policy.spec.observation if featurizer is None and data.space is None else layout
        coded = numbered(data, layout, _actions_for(policy, data), extend=True)
    else:
        require(not hasattr(type(policy), "policy"), "policy is a learner. Pass its .policy.")
        coded = numbered_for(data, featurizer, table_width(policy, data))
        horizon = data.horizon or int(steps.max()) + 1
        if coded.spec.smooth and gives_probabilities(policy, data, coded.spec):
            coded = numbered(data, layout, ActionSet.of(coded.spec).on_levels())
        if callable(policy):
            policy = FunctionPolicy(policy, coded.spec, horizon)
        elif len((policy := TablePolicy(policy, data, coded)).table) > 1:
            tags = row_fingerprints(policy.table)
    log = EpisodeLog(data, coded, steps, checked_discount(discount), tags)
    if (fitted := getattr(policy, "fitted_on", None)) is not None:
        require(
            not _shares_episodes(fitted.cpu(), log.episode_hashes(policy.spec)),
            "The policy was fitted to these very episodes, so an estimate from them would flatter "
            "it. Use other episodes: an Agent's later ones are in its log(skip=...). A fit also "
            "has an estimate of its own, which is cross-fitted.",
        )
    support = Support(log) if log.spec.smooth else None
    # A selection's misses are a bias that no interval shows, so all of a few features are read.
    regressions, backup = logged_regressions(
        log,
        suited_features(log, featurizer, "many")[0],
        lambda regressions: PolicyBackup(target_of(policy, regressions, support)),
        "many",
        log.limit or max(log.longest, policy.spec.horizon),
        "if equal",
    )
    rows = torch.ones_like(log.terminated)
    ratios = Ratios(regressions, backup.target, logging_propensities(regressions), rows)
    estimate = doubly_robust(regressions, ratios)
    estimate.warnings.extend(ratio_warnings(log, ratios.single))
    if isinstance(policy, FunctionPolicy) and policy.rounded:
        estimate.warnings.append("The policy was judged as if it played the nearest levels.")
    return supported(estimate)


def _require_judgeable(policy: Policy, data: LoggedData) -> None:
    require(
        policy.start(1, torch.Generator()) is None,
        "policy keeps a state for each episode, as a Mixture does. Estimate each of its members.",
    )
    require(
        data.masks is not None or not policy.spec.masked,
        "The policy was learned with an action mask, and the log has none, so an estimate would "
        "let it play illegal actions. Give the log its masks.",
    )


def _actions_for(policy: Policy, data: LoggedData) -> ActionSet:
    """The policy's actions. One that plays levels of a Box is judged in the log's smooth basis."""
    actions, logged = ActionSet.of(policy.spec), data.action_set and data.action_set.terms
    if actions.terms is None or not (
        isinstance(policy, SupportedPolicy) or (logged and logged.smooth)
    ):
        return actions
    terms = action_terms(spaces.Box(*actions.terms.bounds.numpy(), dtype=np.float64))
    return replace(actions, num_actions=terms.count, terms=terms)


def _shares_episodes(fitted: Tensor, given: Tensor) -> bool:
    """Whether two logs, as `episode_hashes`, hold copies of the same episodes.

    Small tasks repeat episodes by chance. But of the episodes that one log has once, chance would
    put some in the other twice: under any logging policy their counts there are a mixture of
    Poissons, so that N₁² ≤ 2·N₀·N₂. Copies break that bound.
    """
    if torch.equal(fitted.sort().values, given.sort().values):
        return len(given.unique()) > 1
    # Logs of the same starts, such as one list of customers, repeat some episodes and not others.
    both = [_seen_once(each >> 32) for each in (fitted, given)]
    common = torch.isin(given >> 32, both[0][torch.isin(*both)])
    if 2 * common.sum() > len(given) and torch.isin(given[common], fitted).double().mean() < 0.99:
        return False
    for one, other in (fitted, given), (given, fitted):
        singles, other = _seen_once(one), other.sort().values
        counts = torch.searchsorted(other, singles, right=True) - torch.searchsorted(other, singles)
        never, once, twice = counts.bincount(minlength=3)[:3].double()
        if once**2 > 2 * (never.sqrt() + 2) ** 2 * (twice.sqrt() + 2) ** 2:
            return True
    return False


def _seen_once(hashes: Tensor) -> Tensor:
    values, counts = hashes.unique(return_counts=True)
    return values[counts == 1]
