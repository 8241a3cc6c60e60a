"""A policy from a log speaks in its user's actions, and masks follow them."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, collect, fit_offline
from torchlmdp.envs import GymEnvironment
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.features import Identity
from torchlmdp.logs.actions import numbered
from torchlmdp.policies import UniformPolicy

BIT = ObservationSpec.of(spaces.MultiBinary(1))


def log(actions, rewards=None, **keywords):
    zeros = np.zeros(len(actions))
    rewards = zeros if rewards is None else rewards
    return LoggedData(zeros, actions, rewards, zeros, zeros + 1, space=BIT, **keywords)


@pytest.mark.parametrize("names", [[1, 2, 3], [-1, 0, 1], [5, 10, 200]])
@pytest.mark.parametrize("form", ["dict", "list", "lists", "arrays"])
def test_actions_need_not_count_from_zero(names, form):
    """The later action pays more, and the last one is legal in every other row."""
    rows = np.arange(240)
    masks = np.stack([rows >= 0, rows >= 0, rows % 2 == 0], 1)
    taken = np.minimum(rows % 3, 2 - rows % 2)
    frame = pd.DataFrame(masks, columns=["a", "b", "c"])
    frame = frame.assign(action=np.array(names)[taken], reward=taken, lists=masks.tolist())
    mask = {"dict": dict(zip(names[::-1], "cba", strict=True)), "list": [*"abc"], "lists": "lists"}
    if form == "arrays":
        data, given = log(frame.action, taken, masks=masks), (np.zeros((2, 1)), 0, masks[:2])
    else:
        data = LoggedData.from_frame(frame, None, observations=[], mask=mask[form])
        given = frame[:2], 0
    assert fit_offline(data, Identity(data.space)).policy.act(*given).tolist() == names[:0:-1]


class Switches(gymnasium.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action[1] - action[0]), True, False, {}


def test_combined_actions_come_back_combined():
    env = GymEnvironment(Switches, horizon=1)
    taken = np.array([[0, 5], [1, 7], [0, 7]] * 50)
    for data in collect(env, UniformPolicy(env.spec), 150), log(taken, taken @ [-1, 1]):
        policy = fit_offline(data, Identity(data.space)).policy
        assert policy.act(np.zeros((1, 1), int), 0).tolist() == [[0, 7]]
    assert numbered(log(taken), BIT, Switches.action_space).actions[:3].tolist() == [0, 5, 2]


def test_labels_in_arrays_are_read_and_checked():
    spec, actions, *_ = numbered(log(["wait", "call", "wait"]), BIT)
    assert spec.labels == ["call", "wait"] and actions.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match=r"spellings \['Call', 'call'\]"):
        log(["call", "Call"])


@pytest.mark.parametrize("masks", [[[0, 1], [1, 0]], [[0, 0], [0, 0]], [[1, 1], [1, 0]]])
def test_an_action_that_its_mask_forbids_is_refused(masks):
    episode = {"observations": [0] * 3, "actions": [0, 1], "rewards": [0, 0]}
    episode |= {"terminations": [0, 1], "masks": [*masks, [0, 0]]}
    frame = pd.DataFrame(masks, columns=[7, 8]).assign(action=["a", "b"], reward=0)
    for make in (
        lambda: log([0, 1], masks=masks),
        lambda: LoggedData.from_episodes([episode]),
        lambda: LoggedData.from_frame(frame, None, observations=[], mask={"a": 7, "b": 8}),
    ):
        with pytest.raises(InputError, match="masks forbid the action that was taken"):
            make()


def test_the_action_space_settles_which_action_a_column_is_for():
    data = log([1, 2], masks=[[1, 0, 0], [0, 1, 0]])
    assert numbered(data, BIT, spaces.Discrete(3, start=1)).actions.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"in the order \[0, 1, 2\]"):
        numbered(data, BIT)


def numbered_against(data, spec):
    return numbered(data, BIT, spec, extend=True)


def test_a_later_logs_new_actions_are_appended_and_its_masks_follow():
    spec = numbered(log(["b", "c", "d"]), BIT).spec
    later = numbered_against(log(["a", "c", "b"], masks=[[1, 1, 0], [0, 0, 1], [0, 1, 1]]), spec)
    assert later.spec.labels == ["b", "c", "d", "a"] and later.actions.tolist() == [3, 1, 0]
    assert later.masks.int().tolist() == [[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 0]]
    for actions, message in (["b", "C"], "'C', where the log had 'c'"), ([0, 1], "policy's are"):
        with pytest.raises(InputError, match=message):
            numbered_against(log(actions), spec)
    counted = numbered_against(log([7, 1]), numbered(log([0, 1]), BIT).spec)
    assert counted.spec.labels == [0, 1, 7] and counted.actions.tolist() == [2, 1]
    combined = numbered_against(log([[1, 1], [0, 1]]), numbered(log([[0, 1], [2, 0]]), BIT).spec)
    assert combined.spec.combinations[combined.actions].tolist() == [[1, 1], [0, 1]]
