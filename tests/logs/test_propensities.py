"""Impossible propensities are refused, and those of any real logging policy are not."""

import numpy as np
import pytest

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData

SIZE = 4000


def log(actions, propensities):
    zeros = np.zeros(len(actions))
    return LoggedData(zeros, actions, zeros, zeros, zeros + 1, propensities=propensities)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.parametrize(
    "policy",
    [
        lambda random: np.full((SIZE, 2), 0.5),
        lambda random: np.full((SIZE, 500), 1 / 500),
        lambda random: np.eye(3)[random.integers(3, size=SIZE)],
        lambda random: np.tile([1 - 2e-4, 1e-4, 1e-4], (SIZE, 1)),
        lambda random: 0.99 * np.eye(10)[random.integers(10, size=SIZE)] + 0.001,
        lambda random: softmax(6 * random.normal(size=(SIZE, 5))),
        lambda random: softmax(np.linspace(0, 12, SIZE)[:, None] * [0, 0.5, 1]),
    ],
    ids=["coin", "many", "deterministic", "rare", "greedy", "skewed", "learning"],
)
def test_true_propensities_pass_also_when_rounded_or_clipped(policy):
    for seed in range(5):
        random = np.random.default_rng(seed)
        probabilities = policy(random)
        actions = (probabilities.cumsum(1) < random.random((SIZE, 1))).sum(1)
        true = probabilities[np.arange(SIZE), actions]
        for given in true, true.round(2).clip(0.01, 0.99):
            assert log(actions, given).propensities.tolist() == given.tolist()


@pytest.mark.parametrize(
    ("share", "given", "message"),
    [
        (0.5, np.random.default_rng(1).uniform(0.05, 0.95, SIZE), "too small"),  # A score.
        (0.5, np.full(SIZE, 0.25), "too small"),  # The wrong number of actions.
        (0.2, np.full(SIZE, 0.2), "too small"),  # That of action 1, in every row.
        (0.7, np.full(SIZE, 0.7), "too large"),
    ],
)
def test_impossible_propensities_are_refused(share, given, message):
    with pytest.raises(InputError, match=message):
        log(np.random.default_rng(0).random(SIZE) < share, given)
