"""The targets of discounted plans."""

import pytest
import torch

from torchlmdp.heads.iteration import lambda_returns


def test_lambda_returns_match_the_recursion():
    rewards, values = torch.tensor([1.0, 2, 3, 5]).double(), torch.tensor([10.0, 20, 0, 8]).double()
    targets, successors = rewards + 0.9 * values, torch.tensor([1, 2, -1, -1])
    second = 2 + 0.9 * (0.5 * 20 + 0.5 * 3)
    by_hand = [1 + 0.9 * (0.5 * 10 + 0.5 * second), second, 3, 5 + 0.9 * 8]
    assert lambda_returns(targets, values, successors, 0.45).tolist() == pytest.approx(by_hand)
