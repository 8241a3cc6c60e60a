import math

import pytest
import torch

from torchlmdp import InputError
from torchlmdp.heads.ridge import least_squares
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.selection.significance import evidence
from torchlmdp.selection.stepwise import select


def problem(seed, rows=400, dim=1000, targets=600):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(rows, size, generator=generator) for size in (dim, targets))
    return x, y, generator


@pytest.mark.parametrize("seed", range(3))
def test_a_few_real_targets_are_found_among_noise_at_any_scale(seed):
    x, y, generator = problem(seed)
    y[:, 5] += x[:, 3] - x[:, 70]
    y[:, 500] += x[:, 999]
    x[:, 4] = x[:, 3] + 0.7 * x[:, 4]  # A noisy copy.
    found = select(x, y)
    assert found.converged and {3, 70, 999} <= set(found.columns.tolist()) - {4}
    assert len(found.columns) <= 4 and found.predictable[:2].tolist() == [5, 500]
    scales = 10 ** (6 * torch.rand(1000, generator=generator) - 3)
    assert select((x + 5) * scales, 1e4 * y).columns.tolist() == found.columns.tolist()


@pytest.mark.parametrize("rate", [0.003, 0.02, 0.25])
def test_coincidences_of_rare_bits_are_not_selected(rate):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.rand(2, 400, 1000, generator=generator) < rate).float()
    assert len(select(x, y).columns) <= 1


def test_a_column_that_later_ones_explain_is_dropped():
    x, y, _ = problem(0, dim=50, targets=1)
    x[:, 0] = x[:, 1] + x[:, 2] + 0.5 * x[:, 0]
    assert sorted(select(x, x[:, 1:2] + x[:, 2:3] + 0.1 * y).columns.tolist()) == [1, 2]


def test_blocks_show_an_effect_that_cancels_overall():
    x, y, _ = problem(1, dim=50, targets=1)
    blocks = torch.arange(400) % 2
    y = 0.3 * y + x[:, 9:10] * (2 * blocks[:, None] - 1)
    assert select(x, y, blocks).columns.tolist() == [9]
    assert select(x, y, blocks, keep=torch.tensor([4])).columns.tolist() == [4, 9]


def test_constant_and_duplicate_columns_and_tiny_samples():
    x, _, _ = problem(2, dim=6)
    x[:, 0], x[:, 2] = 0.1, x[:, 1]
    assert select(x, x[:, 1:2]).columns.tolist() in ([1], [2])
    assert len(select(x[:2], x[:2]).columns) == len(select(x, x[:, :1]).columns) == 0


def test_evidence_is_gaussian_for_small_jumps_and_poisson_for_large_ones():
    assert float(evidence(torch.tensor(16.0), torch.tensor(0.0))) == pytest.approx(8, rel=0.02)
    seen, mean = 5, 0.2
    found = evidence(torch.tensor((seen - mean) ** 2 / mean), torch.tensor(mean**-0.5))
    assert float(found) == pytest.approx(seen * math.log(seen / mean) - (seen - mean), rel=1e-4)


def test_block_least_squares_matches_lstsq():
    x, y, _ = problem(3, rows=3000, dim=4, targets=2)
    y += x[:, :2] + 3
    blocks = torch.arange(3000) % 2
    weights = least_squares(x, y, blocks, 3)
    expected = torch.linalg.lstsq(with_intercept(x[1::2]), y[1::2]).solution
    torch.testing.assert_close(weights[1].float(), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(weights[2, -1].float(), y.mean(0))


def test_arrays_and_one_target_are_taken_and_mistakes_are_named():
    x, _, _ = problem(4, dim=30)
    assert select(x.numpy(), (x[:, 7] > 0).numpy()).columns.tolist() == [7]
    for arguments, message in [
        ((x, x[1:]), "must be .n, d."),
        ((x, x[:, 0], None, [30]), "keep must list"),
        ((x, x[:, 0].log()), "targets holds a NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            select(*arguments)
