import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchlmdp.errors import InputError
from torchlmdp.features import Fourier, Polynomial, RadialBasis, Tiles
from torchlmdp.serialization import describe, rebuild

ENCODERS = [Fourier, RadialBasis, Tiles, Polynomial]
SQUARE = spaces.Box(-1, 1, (2,))
SPACES = [
    spaces.Box(-np.inf, np.inf, (3,)),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(0, 1, ()),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), SQUARE]), b=spaces.Box(2, 2, (1,))),
]


def uniform(*shape):
    return 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1


@pytest.mark.parametrize("make", ENCODERS)
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_space_gives_distinct_features_that_survive_storage(make, space):
    space.seed(0)
    encoder = make(space) if make is Polynomial else make(space, seed=1)
    batch = encoder.space.stack([space.sample() for _ in range(12)])
    encoder.calibrate(batch)
    features = encoder(batch)
    assert features.shape == (12, encoder.width) and features.isfinite().all()
    assert len(features.round(decimals=4).unique(dim=0)) >= 0.8 * len(batch.unique(dim=0))
    fresh = make(space)
    fresh.load_state_dict(encoder.state_dict())
    for twin in fresh, rebuild(describe(encoder)), copy.deepcopy(encoder).double():
        assert twin.calibrated
        torch.testing.assert_close(twin(batch[None])[0].float(), features, atol=2e-3, rtol=0)


@pytest.mark.parametrize("make", ENCODERS)
def test_forward_compiles(make):
    encoder, batch = make(SQUARE), uniform(4, 2)
    assert torch.equal(
        torch.compile(encoder, backend="eager", fullgraph=True)(batch), encoder(batch)
    )


def test_fourier_products_approach_the_gaussian_kernel():
    points = uniform(20, 2)
    features = Fourier(SQUARE, width=20_000, bandwidth=0.3)(points)
    kernel = (-torch.cdist(points, points).square() / (2 * 2 * 0.3**2)).exp()
    torch.testing.assert_close(features @ features.T, kernel, atol=0.03, rtol=0)


def test_radial_bumps_are_normalised_gaussians():
    encoder, points = RadialBasis(SQUARE, width=16), uniform(5, 2)
    bumps = (-torch.cdist(points, encoder.centres).square() / (2 * encoder.length**2)).exp()
    torch.testing.assert_close(encoder(points), bumps / bumps.norm(dim=1, keepdim=True))


def test_near_points_share_tiles_and_far_ones_do_not():
    features = Tiles(SQUARE, tilings=4)(
        torch.tensor([[0.0, 0.0], [0.05, 0.0], [0.0, 0.9], [9, -9]])
    )
    assert (features > 0).sum(1).tolist() == [4] * 4
    assert features[0] @ features[1] >= 0.5 and features[0] @ features[2] == 0


def test_polynomials_by_hand():
    encoder = Polynomial(SQUARE, degree=2)
    values = encoder(torch.tensor([0.5, -1.0])).tolist()
    expected = {"1": 1, "x0": 0.5, "x1": -1, "x0^2": 0.25, "x0 * x1": -0.5, "x1^2": 1}
    assert {encoder.name(column): value for column, value in enumerate(values)} == expected
    with pytest.raises(InputError, match="degree"):
        Polynomial(spaces.Box(0, 1, (1000,)))


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_an_unbounded_box_takes_its_scale_from_data(bound):
    points, units = uniform(200, 2), torch.tensor([1e-3, 1e3])
    plain, scaled = (Fourier(spaces.Box(-bound, bound, (2,))) for _ in range(2))
    assert not plain.calibrated
    plain.calibrate(points)
    scaled.calibrate((points + 5) * units)
    torch.testing.assert_close(scaled((points + 5) * units), plain(points), atol=1e-4, rtol=0)


def test_rescaling_overrules_loose_bounds_and_follows_growth():
    encoder, points = Tiles(spaces.Box(-1000, 1000, (2,))), uniform(200, 2)
    assert encoder.rescale(points) and encoder.radius.max() <= 1
    assert not encoder.rescale(1.1 * points)
    assert encoder.rescale(3 * points) and encoder.radius.min() > 2.5
