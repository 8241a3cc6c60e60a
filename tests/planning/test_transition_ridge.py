import pytest
import torch

from torchlmdp.matrices.rows import Rows
from torchlmdp.planning.transition_ridge import TransitionRidge

STATES, ACTIONS = 200, 3


@pytest.mark.parametrize("blocks", [1, ACTIONS])
def test_values_coefficients_and_influence_are_those_of_least_squares(blocks):
    generator = torch.Generator().manual_seed(0)
    states = 5 + torch.randn(STATES, ACTIONS // blocks, 2, generator=generator).double()
    pairs = torch.randint(STATES * ACTIONS, (3000,), generator=generator)
    rows = Rows.single(pairs, pairs, torch.zeros(3000).double())
    regressor = TransitionRidge(states, None, rows, ACTIONS, blocks)

    design = torch.nn.functional.pad(states, (0, 1), value=1)
    if blocks > 1:
        design = torch.eye(ACTIONS)[:, :, None] * design[:, None]
    design = design.reshape(STATES * ACTIONS, -1)
    truth = torch.randn(design.shape[1], 2, generator=generator).double()
    targets = design[pairs] @ truth + torch.randn(3000, 2, generator=generator)
    expected = design @ torch.linalg.lstsq(design[pairs], targets).solution
    values = regressor.fit(targets).values.flatten(0, 1).double()
    torch.testing.assert_close(values, expected, atol=0.02, rtol=0)  # The ridge is one sample's.

    fit = regressor.fit(targets[:, 1])
    by_coefficients = design @ regressor.coefficients(fit).flatten()
    torch.testing.assert_close(by_coefficients, values[:, 1], atol=1e-4, rtol=0)
    visits = torch.rand(STATES, ACTIONS, generator=generator)
    total = float(regressor.influence(visits) @ targets[:, 1])
    assert total == pytest.approx(float((visits * fit.values).sum()), rel=1e-4)
    assert len(regressor.fit(torch.full_like(targets, 0.3)).values.unique()) == 1
