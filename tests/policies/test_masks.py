"""A mask reaches `act` in any form that a table can hold it."""

from dataclasses import replace

import pandas as pd
import pytest
from gymnasium import spaces

from torchlmdp.envs import EnvSpec
from torchlmdp.policies import UniformPolicy


def policy_of(mask_columns):
    spec = EnvSpec.of(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    layout = replace(spec.observation, columns=["x"])
    return UniformPolicy(replace(spec, observation=layout, masked=True, mask_columns=mask_columns))


@pytest.mark.parametrize("name", ["legal", 7])
def test_one_column_of_lists(name):
    frame = pd.DataFrame({"x": [0.0] * 20, name: [[1, 0], [0, 1]] * 10})
    assert policy_of([str(name)]).act(frame, 0).tolist() == [0, 1] * 10


@pytest.mark.parametrize("names", [("left", "right"), (7, 3)])
def test_a_column_for_each_action_is_matched_by_name(names):
    mask = pd.DataFrame({names[1]: [0, 1] * 10, names[0]: [1, 0] * 10})
    policy, frame = policy_of(list(map(str, names))), mask.assign(x=0.0)
    assert (
        policy.act(frame, 0).tolist() == policy.act(frame[["x"]], 0, mask).tolist() == [0, 1] * 10
    )
