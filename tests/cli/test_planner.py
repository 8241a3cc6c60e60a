"""A finished run of either POEM plans for a new reward, with no environment."""

import pytest
import torch

from torchlmdp import InputError, load_cover, load_planner, load_policy

LAKE = "env=gym env.id=FrozenLake-v1 +env.kwargs.is_slippery=false +env.kwargs.desc=[SFF,FFG]"
LAKE += " env.horizon=6 featurizer=one_hot eval_episodes=5"


@pytest.mark.parametrize("algo", ["poem episodes=400", "poem_discounted episodes=60"])
def test_a_loaded_planner_plans_as_its_run_did_and_for_other_rewards(cli, algo):
    assert cli.train(*f"{LAKE} algo={algo}".split())["return"] == 1
    planner, cells = load_planner("run"), torch.arange(5)
    expected = load_policy("run").action_values(cells, 2)
    assert torch.equal(planner.plan().action_values(cells, 2), expected)
    assert planner.plan(lambda x, a, step: x.flatten() == 3).act(cells[:1], 0) == 1  # Down.
    assert load_cover("run").steps >= 3


def test_another_algorithms_run_is_refused(cli):
    cli.train(*f"{LAKE} algo=lsvi_discounted episodes=5".split())
    with pytest.raises(InputError, match="Use algo=poem or algo=poem_discounted"):
        load_planner("run")
