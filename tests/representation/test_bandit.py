import cvxpy
import torch

from torchlmdp.data.rows import Rows
from torchlmdp.planning.ridge import Ridge
from torchlmdp.representation import bandit


def predictions(kind, inputs, rewards):
    regressor, rows = kind(1, 1, 1e-6, None), torch.arange(len(inputs))
    states = torch.stack([inputs, torch.ones_like(inputs)], 1)[:, None]
    regressor.add(states, None, Rows.single(rows, torch.full_like(rows, -1), rewards))
    fit = regressor.fit(rewards)
    return fit.values[:, 0] + fit.offset


def test_refits_approach_the_least_loss_that_is_flat_beyond_the_rewards(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(60, generator=generator, dtype=torch.float64)
    rewards = torch.bernoulli((0.5 + inputs).clamp(0, 1), generator=generator)
    line = cvxpy.Variable() * inputs.numpy() + cvxpy.Variable()
    # Its slope at a prediction p is clip(p, 0, 1) − reward.
    loss = cvxpy.huber(line - 0.5, 0.5) / 2 + cvxpy.multiply(0.5 - rewards.numpy(), line)
    cvxpy.Problem(cvxpy.Minimize(cvxpy.sum(loss))).solve()
    wanted = torch.tensor(line.value)
    plain, clipped = (predictions(kind, inputs, rewards) for kind in (Ridge, bandit.ClippedRidge))
    assert (clipped - wanted).norm() < 0.9 * (plain - wanted).norm()
    monkeypatch.setattr(bandit, "_REFITS", 1000)
    assert torch.allclose(predictions(bandit.ClippedRidge, inputs, rewards), wanted, atol=1e-2)
