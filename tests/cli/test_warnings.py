"""What a run says about a result that should not be trusted."""

import importlib

import gymnasium
import pytest

from torchlmdp.evaluation.returns import Measurement, beats_uniform

pytestmark = pytest.mark.usefixtures("undrawn_figures")

LAKE = "env=gym env.id=FrozenLake-v1 featurizer=one_hot algo=lsvi_ucb episodes=40"


@pytest.mark.parametrize(
    ("typed", "warns"),
    [
        ("env.dim=32 env.horizon=3 env.actions=3 episodes=600", False),
        ("env=pcid_lock env.horizon=3 featurizer=identity algo=watcher", True),
        ("+exp=mountain_car env.horizon=20 episodes=5", True),
        (f"{LAKE} env.horizon=2", False),  # The goal is out of reach, so uniform play is optimal.
        (f"{LAKE} +env.kwargs.desc=[GGG,GSG,GGG]", False),
    ],
)
def test_a_policy_that_is_no_better_than_uniform_play(cli, typed, warns):
    result = cli.train(*typed.split(), "eval_episodes=100", cli.own_configs)
    assert any("uniform play" in warning for warning in result["warnings"]) == warns
    assert ("no better than uniform play" in cli.out) == warns


@pytest.mark.parametrize(
    ("policy", "uniform", "optimal", "expected"),
    [
        ((24, 1), (22, 2), None, False),
        ((40, 1), (22, 2), None, True),
        ((0.05, 0), (0.04, 0), 1, False),
        ((0.8, 0), (0.3, 0.4), 1, True),
        ((0.49, 0.02), (0.52, 0.05), 0.5, True),
    ],
)
def test_what_counts_as_better(policy, uniform, optimal, expected):
    assert beats_uniform(Measurement(*policy, 0), Measurement(*uniform, 0), optimal) == expected


@pytest.mark.parametrize(("threshold", "warns"), [(1, False), (1.5, True)])
def test_a_return_under_the_reward_threshold(cli, monkeypatch, threshold, warns):
    importlib.import_module("my_module")
    monkeypatch.setattr(gymnasium.spec("MyEnv-v0"), "reward_threshold", threshold)
    result = cli.train(*cli.corridor)
    assert result["return"] == 1 and result["reward_threshold"] == threshold
    assert (f"reward_threshold of {threshold}" in cli.out) == warns == bool(result["warnings"])


def test_every_episode_is_accounted_for(cli):
    import my_module

    my_module.Corridor.resets = 0
    result = cli.train(*cli.corridor)
    assert my_module.Corridor.resets == result["episodes"] + result["eval_episodes"]
    assert f"({result['check_episodes']} of them to check" in cli.out and not result["warnings"]


def test_instances_with_layouts_of_their_own_leave_one_to_play(cli):
    result = cli.train(*cli.corridor, "env.id=my_module:Unseeded-v0")
    assert result["return"] > 0 and "fit that instance alone" in cli.out
    assert ["differ in Corridor.scales" in each for each in result["warnings"]] == [True]
