"""Values such as 999,999,999 for "never", which must not set an input's scale or origin."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.features import MLP, Fourier, Identity, Polynomial, RadialBasis, Tiles
from torchlmdp.matrices.scaling import without_sentinels

SPACE = spaces.Box(0, np.inf, (1,), np.float64)
KERNELS = [Tiles, lambda s: Fourier(s, 32), lambda s: RadialBasis(s, 8)]


@pytest.mark.parametrize("encoder", [Identity, Polynomial, *KERNELS])
@pytest.mark.parametrize(("start", "sentinel"), [(0, 999_999_999), (0, 2**63), (1.7e9, 0)])
def test_a_fit_sees_the_input_beside_a_sentinel(encoder, start, sentinel):
    random = np.random.default_rng(0)
    seen, actions = start + random.uniform(0, 30, (400, 1)), random.integers(2, size=400)
    seen[0] = sentinel
    best = seen[:, 0] > start + 15
    log = LoggedData(seen, actions, actions == best, seen, np.ones(400, bool))
    assert np.mean(fit_offline(log, encoder(SPACE)).policy.act(seen, 0) == best) > 0.9


@pytest.mark.parametrize("sentinels", [2, 3, 8])
@pytest.mark.parametrize("encoder", [None, Identity(spaces.Box(0, np.inf, (2,), np.float64))])
def test_an_input_is_selected_whatever_its_first_few_rows_hold(encoder, sentinels):
    random = np.random.default_rng(0)
    seen, actions = random.uniform(0, 30, (1000, 2)), random.integers(2, size=1000)
    best = seen[:, 0] > 15
    seen[:sentinels, 0] = 999_999_999
    clicks = random.random(1000) < np.where(actions == best, 0.7, 0.2)
    log = LoggedData(seen, actions, clicks, seen, np.ones(1000, bool))
    assert np.mean(fit_offline(log, encoder).policy.act(seen, 0) == best) > 0.9


@pytest.mark.parametrize("encoder", [Identity, Polynomial, *KERNELS])
@pytest.mark.parametrize(("start", "first"), [(0, 999_999_999), (1.7e9, 0), (1.7e9, 1.7e9)])
def test_rescaling_leaves_no_trace_of_a_first_row(encoder, start, first):
    seen = start + torch.linspace(0, 30, 50, dtype=torch.float64)[:, None]
    misled, spared = encoder(SPACE), encoder(SPACE)
    misled.calibrate(torch.tensor([[first]], dtype=torch.float64))
    for each in misled, spared:
        each.rescale(seen)
    assert torch.equal(misled(seen), spared(seen)) and not misled.rescale(seen)


@pytest.mark.parametrize("share", [0.05, 0.3])
@pytest.mark.parametrize("sentinel", [999_999_999, -9999])
@pytest.mark.parametrize("grain", [1e-6, 1, 3])
def test_a_sentinel_may_fill_many_rows(share, sentinel, grain):
    random = np.random.default_rng(0)
    seen, actions = random.uniform(0, 6, (600, 1)), random.integers(2, size=600)
    seen -= seen % grain
    seen[random.random(600) < share] = sentinel
    best = seen[:, 0] >= 3
    log = LoggedData(seen, actions, actions == best, seen, np.ones(600, bool))
    encoder = Identity(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    assert np.mean(fit_offline(log, encoder).policy.act(seen, 0) == best) > 0.8

    network = MLP(encoder.space)
    network.standardise(torch.from_numpy(seen), 0)
    assert network.prepared(torch.tensor([[0.0], [5.0]]), 0).diff(dim=0) > 0.3


def test_a_saturated_feature_is_no_sentinel():
    codes = torch.rand(500, 1, generator=torch.Generator().manual_seed(0)) / 1e4
    codes[::10] = 1
    assert without_sentinels(codes)[1] is None
