"""Estimates against exact values, and the reasons for which a log gives no interval."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from experiments.tasks.tabular import Lookup, Tabled, Task, frozen_lake, low_rank, mixed
from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.envs import EnvSpec, ObservationSpec
from torchlmdp.evaluation import estimate_value
from torchlmdp.features import Identity, OneHot
from torchlmdp.logs.logged import episode_steps
from torchlmdp.policies import Mixture, UniformPolicy

LAKE = frozen_lake()
BEST = Tabled(LAKE.spec, LAKE.best())


def lake_log(episodes, seed, share=0.3, **options):
    return LAKE.log(mixed(LAKE.best(), share), episodes, seed, **options)


def holds(estimate, truth):
    """Within 3 standard errors, which a single right estimate misses once in 370."""
    return (
        estimate.low - estimate.value
        <= (truth - estimate.value) / 1.5
        <= estimate.high - estimate.value
    )


def said(estimate, words):
    return any(words in message for message in estimate.warnings)


def test_intervals_are_as_wide_as_the_estimates_scatter():
    task, table = low_rank(states=40, rank=4, horizon=6)
    truth, policy = task.value(lambda step: task.best()), Tabled(task.spec, task.best())
    logs = (task.log(mixed(task.best(), 1), 300, seed, propensities=seed % 2) for seed in range(60))
    found = [estimate_value(policy, log, Lookup(table)) for log in logs]
    errors = np.array([(each.value - truth) / (each.high - each.low) * 2 * 1.96 for each in found])
    assert abs(errors.mean()) < 0.4 and 0.7 < errors.std() < 1.25
    assert sum(bool(each.warnings) for each in found) <= 3


@pytest.mark.parametrize("discount", [None, 0.9])
def test_the_lakes_exact_value_is_held_in_any_order_of_rows(discount):
    rule, data = LAKE.best(), lake_log(2000, 0)
    truth = LAKE.value(lambda step: rule, discount or 1, 500 if discount else None)
    found = estimate_value(BEST, data, OneHot(LAKE.space), discount)
    assert holds(found, truth) and found.high - found.low < 0.5 * truth and not found.warnings
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    shuffled = LoggedData(
        *(getattr(data, n)[order] for n in names), steps=episode_steps(data)[order], horizon=100
    )
    assert holds(estimate_value(BEST, shuffled, OneHot(LAKE.space), discount), truth)


@pytest.mark.parametrize("logged", [True, False])
def test_propensities_mend_features_that_miss_a_confounder(logged):
    """Action 1 is mostly logged in state 1, which pays 1 whatever is done. It adds 0.2."""
    rewards = (np.arange(2)[:, None] + np.array([0, 0.2]))[..., None] * np.ones(2)
    task = Task(np.full((2, 2, 2), 0.5), rewards, np.full(2, 0.5), np.zeros(2, bool), 2)
    data = task.log(np.array([[0.8, 0.2], [0.2, 0.8]]), 5000, 0, propensities=logged)
    found = estimate_value(Tabled(task.spec, np.eye(2)[[1, 1]]), data, Lookup(np.ones((2, 1))))
    # The features alone would give 2.
    assert found.value == pytest.approx(1.4, abs=0.1)
    assert holds(found, 1.4) == logged != said(found, "Bellman test")


def test_steps_that_differ_are_not_pooled():
    steps, actions = np.arange(4000) % 4, np.random.default_rng(0).integers(2, size=4000)
    zeros = np.zeros(4000, int)
    data = LoggedData(zeros, actions, actions * (steps == 3) * 2 - actions, zeros, steps == 3)
    space = spaces.Discrete(1)
    fit = fit_offline(data, OneHot(space))
    assert fit.policy.act(zeros[:4], steps[:4]).tolist() == [0, 0, 0, 1]
    assert fit.estimate.value == pytest.approx(1, abs=1e-3)
    always = Tabled(fit.policy.spec, np.array([[0.0, 1.0]]))
    assert holds(estimate_value(always, data, OneHot(space)), -2)


def test_features_that_merge_states_fail_the_bellman_test():
    rows = Lookup(np.eye(4)[np.arange(16) // 4])
    found = estimate_value(BEST, lake_log(500, 0), rows)
    assert said(found, "Bellman test") and np.isnan([found.low, found.high]).all()


def test_a_curve_fails_the_bellman_test_where_no_state_recurs():
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(2000, 2)), random.integers(2, size=2000)
    space = spaces.Box(-np.inf, np.inf, (2,))
    policy = UniformPolicy(EnvSpec(ObservationSpec.of(space), 2, 1))
    for power in 1, 2:
        rewards = seen[:, 0] ** power * actions + random.normal(size=2000)
        found = estimate_value(
            policy, LoggedData(seen, actions, rewards, seen, np.ones(2000)), Identity(space)
        )
        assert said(found, "Bellman") == (power == 2)


def test_an_untried_action_widens_the_interval():
    other = LAKE.best()
    other[0] = [0, 0, 1, 0]
    found = estimate_value(Tabled(LAKE.spec, other), lake_log(300, 0, share=0), OneHot(LAKE.space))
    assert holds(found, LAKE.value(lambda step: other))


def test_a_log_without_a_time_limit_says_so():
    data = lake_log(2000, 0, share=1)
    data.horizon, short = None, Tabled(EnvSpec(LAKE.spec.observation, 4, 1), LAKE.best())
    assert said(estimate_value(short, data, OneHot(LAKE.space)), "no time limit")


def test_the_episodes_of_the_fit_are_recognised_and_fresh_ones_are_not():
    data = lake_log(400, 0)
    policy = fit_offline(data, OneHot(LAKE.space)).policy
    end = int(data.terminated.nonzero()[100]) + 1
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    part = LoggedData(*(getattr(data, name)[:end] for name in names))
    for log in data, part:
        with pytest.raises(InputError, match="very episodes"):
            estimate_value(policy, log, OneHot(LAKE.space))
    found = estimate_value(policy, lake_log(4000, 1), OneHot(LAKE.space))
    assert holds(found, LAKE.worth(policy))


def test_a_mixture_is_refused():
    with pytest.raises(InputError, match="each of its members"):
        estimate_value(Mixture([BEST]), lake_log(5, 0), OneHot(LAKE.space))
