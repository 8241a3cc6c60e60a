"""How often the 95% interval of `estimate_value` or of a fit holds a policy's true value."""

import numpy as np

from experiments.scoreboard.measures.offline import one_step_log
from experiments.tasks import hard_logs, synthetic, tabular
from experiments.tasks.logs import open_bandit as open_bandit_frame
from torchlmdp.algorithms import fit_offline
from torchlmdp.envs import EnvSpec
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity, OneHot
from torchlmdp.policies import UniformPolicy


def coverage(estimates, truth):
    """An estimate whose bounds are NaN has declined to give an interval.

    `truth` is one value, or one for each estimate.
    """
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in estimates]).T
    given, held = ~np.isnan(lows), (lows <= truth) & (truth <= highs)
    return {
        "truth": np.mean(truth),
        "estimate": values.mean(),
        "width": (highs - lows)[given].mean() if given.any() else np.nan,
        "held": held.sum(),
        "missed": (given & ~held).sum(),
        "declined": (~given).sum(),
    }


def _estimates(policy, featurizer, draw_log, seed, logs, propensities):
    """With `propensities="half"`, every second log leaves them to be estimated."""
    for index in range(logs):
        logged = index % 2 == 0 if propensities == "half" else propensities
        yield estimate_value(policy, draw_log(seed + index, logged), featurizer)


def _tabular(task, behaviour, rule, features, seed, logs, size):
    """`features` has a row for each state. None stands for indicators."""

    def draw_log(log_seed, logged):
        return task.log(behaviour, size, log_seed, propensities=logged)

    featurizer = OneHot(task.space) if features is None else tabular.Lookup(features)
    policy = tabular.Tabled(task.spec, rule)
    estimates = _estimates(policy, featurizer, draw_log, seed, logs, "half")
    return coverage(estimates, task.value(lambda step: rule))


def lake(seed, logs, size, poor):
    """The optimal rule, from episodes in which 3 of its actions in 10 are uniform."""
    task = tabular.frozen_lake()
    features = np.stack(np.divmod(np.arange(16), 4), 1) if poor else None
    return _tabular(task, tabular.mixed(task.best(), 0.3), task.best(), features, seed, logs, size)


def low_rank(seed, logs, size, poor):
    """The optimal rule, from uniform episodes."""
    task, features = tabular.low_rank()
    features = features[:, :2] if poor else features
    return _tabular(task, tabular.mixed(task.best(), 1), task.best(), features, seed, logs, size)


def sepsis(seed, logs, size, optimal, poor, horizon=500):
    """From the clinicians' episodes: the optimal rule, or the best of their frequent actions."""
    task, clinicians, vital_signs = tabular.sepsis(horizon)
    rule = task.best()
    if not optimal:
        frequent = clinicians >= np.minimum(0.1, clinicians.max(1, keepdims=True))
        rule = np.eye(task.actions)[np.where(frequent, task.last_values, -1).argmax(1)]
    return _tabular(task, clinicians, rule, vital_signs if poor else None, seed, logs, size)


def _synthetic(task, seed, logs, size, propensities):
    def draw_log(log_seed, logged):
        return task.log(size, log_seed, logged)

    featurizer = Identity(synthetic.LINE)
    estimates = _estimates(task.policy, featurizer, draw_log, seed, logs, propensities)
    return coverage(estimates, task.truth)


def stripes(seed, logs, size):
    return _synthetic(synthetic.Stripes(), seed, logs, size, True)


def band(seed, logs, size, horizon, propensities):
    return _synthetic(synthetic.Band(horizon), seed, logs, size, propensities)


def banners(seed, logs, size, rate):
    """A banner that the agents learned to avoid, judged on their own logs."""
    played = (hard_logs.banner_log(size, rate, seed + index) for index in range(logs))
    return coverage((estimate_value([0, 1, 0], log) for log in played), rate)


def confounded(seed, logs, size):
    """Always action 0, on a line that cannot express where it pays or where it was logged."""
    drawn = (hard_logs.confounded_log(size, seed + index) for index in range(logs))
    return coverage((estimate_value({0: 1}, log, Identity(log.space)) for log in drawn), 0.5)


def joint(seed, logs, size):
    """Each fit's own estimate, against the value of the policy that it returned."""
    estimates, truths = [], []
    for index in range(logs):
        log = hard_logs.joint_log(size, seed + index)
        fit = fit_offline(log, allow_worse=True)
        estimates.append(fit.estimate)
        truths.append(hard_logs.joint_reward(fit.policy.act(log.observations, 0)).mean())
    return coverage(estimates, np.array(truths))


def open_bandit(seed, campaign, rows):
    """The uniform policy's clicks in 1,000 rows, from the Thompson log and from its own."""
    frame = open_bandit_frame(campaign, "bts")
    items, frame = frame["action"].nunique(), frame[:rows]
    data = one_step_log(frame)
    found = estimate_value(UniformPolicy(EnvSpec(data.space, items, 1)), data, Identity(data.space))
    weighted = frame["reward"] / (items * frame["propensity"])
    clicks = open_bandit_frame(campaign, "random")["reward"]
    margin = 1.96 * clicks.sem()
    return {
        "clicks": 1000 * found.value,
        "clicks_low": 1000 * found.low,
        "clicks_high": 1000 * found.high,
        "observed_low": 1000 * (clicks.mean() - margin),
        "observed_high": 1000 * (clicks.mean() + margin),
        "width_over_ips": (found.high - found.low) / (2 * 1.96 * weighted.sem()),
    }
