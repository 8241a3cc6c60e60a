import pytest

from torchlmdp.runs.result import episodes_to_optimum


@pytest.mark.parametrize(
    ("returns", "optimal", "uniform", "expected"),
    [
        ([0, 1, 1], 1, 0, 20),
        ([1, 0.5, 0.97], 1, 0, 30),  # An early success that did not last.
        ([1, 1, 0.9], 1, 0, None),
        ([1, 1, 1], None, 0, None),
        ([-20, 7, 7.9], 8, -800, 30),
        ([1000, 1000.5, 1001], 1001, 1000, 30),
        ([-5, -0.1, 0], 0, -10, 20),
        ([0, 0, 0], 0, 0, 10),
    ],
)
def test_when_the_optimum_was_reached(returns, optimal, uniform, expected):
    curve = list(zip([10, 20, 30], returns, strict=True))
    assert episodes_to_optimum(curve, optimal, uniform) == expected
