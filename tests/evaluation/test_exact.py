import gymnasium
import pytest

from torchlmdp.envs import GymEnvironment, SparseLock
from torchlmdp.evaluation.exact import optimal_return


@pytest.mark.parametrize(
    "name, kwargs, horizon, expected",
    [
        ("CliffWalking-v1", {}, 50, -13),
        ("CliffWalking-v1", {}, 5, -5),
        ("FrozenLake-v1", {"is_slippery": False}, 6, 1),
        ("FrozenLake-v1", {"is_slippery": False}, 5, 0),
        ("FrozenLake-v1", {"desc": ["SG"]}, 2, 1 - (2 / 3) ** 2),
    ],
)
def test_toy_text_optimum_respects_the_horizon(name, kwargs, horizon, expected):
    assert optimal_return(GymEnvironment(name, kwargs, horizon)) == pytest.approx(expected)


def test_the_optimum_is_unknown_when_the_table_is_not_the_whole_truth():
    def doubled():
        return gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda r: 2 * r)

    assert optimal_return(GymEnvironment(doubled, horizon=10)) is None
    assert optimal_return(GymEnvironment("Taxi-v4", {"fickle_passenger": True})) is None
    assert optimal_return(GymEnvironment("Blackjack-v1", horizon=20)) is None
    assert optimal_return(GymEnvironment("CartPole-v1")) is None


def test_ground_truth_is_read_from_the_environment():
    assert optimal_return(SparseLock(24, horizon=1)) in (pytest.approx(0.05), 1)
