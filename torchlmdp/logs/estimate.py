"""A policy's value, from a log alone."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchlmdp.data.matching import row_fingerprints
from torchlmdp.errors import require
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.logs.actions import numbered_against
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.features import log_layout, numbered_for, suited_features
from torchlmdp.logs.logged import (
    LoggedData,
    checked_discount,
    episode_steps,
    require_every_step,
    require_log,
)
from torchlmdp.logs.ope.diagnostics import ratio_warnings, shares_episodes
from torchlmdp.logs.ope.doubly_robust import ValueEstimate, doubly_robust, supported
from torchlmdp.logs.ope.fqe import PolicyBackup
from torchlmdp.logs.ope.importance import importance_ratios, logging_propensities
from torchlmdp.logs.ope.target_policy import (
    FunctionPolicy,
    by_transition,
    policy_probabilities,
    table_probabilities,
    table_width,
)
from torchlmdp.logs.recoding import recoded, shaped
from torchlmdp.logs.regressions import LoggedRegressions, logged_regressions
from torchlmdp.policies.base import Policy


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
    require_log(data)
    discount, steps = checked_discount(discount), episode_steps(data)
    require_every_step(steps)
    layout, table = log_layout(data, featurizer), None
    if isinstance(policy, Policy):
        _require_judgeable(policy, data)
        if featurizer is None and data.space is None:
            layout = policy.spec.observation
        coded = numbered_against(data, policy.spec)
        coded = coded._replace(spec=replace(coded.spec, observation=layout))
    else:
        require(not hasattr(type(policy), "policy"), "policy is a learner. Pass its .policy.")
        coded = numbered_for(data, featurizer, table_width(policy, data))
        if callable(policy):
            policy = FunctionPolicy(policy, coded.spec, data.horizon or int(steps.max()) + 1)
        else:
            table = by_transition(policy, data, coded)
    tags = None if table is None or len(table) == 1 else row_fingerprints(table)
    log = EpisodeLog(data, coded, steps, discount, tags)
    seen = _as_policy_reads(log, policy) if table is None else table

    def backup_for(regressions: LoggedRegressions) -> PolicyBackup:
        if table is not None:
            return PolicyBackup(table_probabilities(table, regressions))
        return PolicyBackup(policy_probabilities(policy, seen, regressions))

    horizon = log.limit or max(log.longest, policy.spec.horizon if table is None else 1)
    # A selection's misses are a bias that no interval shows, so all of a few features are read.
    features = suited_features(log, featurizer, "many")[0]
    regressions, backup = logged_regressions(log, features, backup_for, "many", horizon, "if equal")
    probabilities, rows = backup.probabilities, torch.ones_like(log.terminated)
    ratios = importance_ratios(regressions, probabilities, logging_propensities(regressions), rows)
    estimate = doubly_robust(regressions, probabilities, ratios)
    estimate.warnings.extend(ratio_warnings(log, ratios.single, rows))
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


def _as_policy_reads(log: EpisodeLog, policy: Policy) -> Tensor:
    """The observations of the log's states. It refuses a log that the policy was fitted to."""
    space, seen = policy.spec.observation, log.observations(torch.arange(len(log.origins)))
    seen = recoded(seen, log.spec.observation, space)
    require(
        seen.shape[1:].numel() == space.size,
        f"data has observations of shape {list(seen.shape[1:])}, but the policy was learned for "
        f"the shape {list(space.shape)}.",
    )
    seen, fitted = shaped(seen, space), getattr(policy, "fitted_on", None)
    require(
        fitted is None or not shares_episodes(fitted.cpu(), log.episode_hashes(seen)),
        "The policy was fitted to these very episodes, so an estimate from them would flatter it. "
        "Use other episodes: an Agent's later ones are in its log(skip=...). A fit also has an "
        "estimate of its own, which is cross-fitted.",
    )
    return seen
