"""Whatever saves also loads, and then acts as it did."""

import enum

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from torchlmdp import InputError, files, load_policy, save_policy
from torchlmdp.algorithms import Agent, fit_offline

Word = enum.StrEnum("Word", "up down")
Level = enum.IntEnum("Level", "low high")
Colour = enum.Enum("Colour", "red green")
KEYS = [["a", "b"], np.array(["a", "b"]), Word, Level, np.arange(2)]
LABELS = [*KEYS, Colour, [(0, "a"), (1, "b")], np.float32([0.1, 2]), [True, False], [None, "a"]]
IDS = [range(2), np.array(["a", "b"]), np.uint8([3, 4]), Word, Level, torch.arange(2)]
WHOLE = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def pick(random, options):
    return options[random.integers(len(options))]


def array_space(random):
    shape, whole = pick(random, [(), (1,), (2,), (2, 3)]), pick(random, WHOLE)
    boxes = [(-2, 3, pick(random, ["f2", "f4", "f8"])), (1, 4, whole), (0, 1, bool)]
    low, high, dtype = pick(random, boxes)
    options = [
        spaces.Box(low, high, shape, dtype),
        spaces.Discrete(3, start=random.integers(5), dtype=whole),
        spaces.MultiDiscrete(np.full(shape or 1, 4), whole),
        spaces.MultiBinary(shape or 1),
    ]
    return pick(random, [options[0], *options])


def observation_space(random, depth=2):
    if not depth or random.random() < 0.3:
        others = [spaces.Text(1, charset="ab"), spaces.Box(1.7e9, 1.7e9 + 60, (1,), np.float64)]
        return array_space(random) if random.random() < 0.7 else pick(random, others)
    parts = [observation_space(random, depth - 1) for _ in range(2)]
    keyed = spaces.Dict(dict(zip(pick(random, KEYS), parts, strict=True)))
    return pick(random, [spaces.Tuple(parts), keyed, keyed])


@pytest.mark.parametrize("seed", range(30))
def test_an_agent_and_its_policies_load_and_act_as_before(seed, tmp_path):
    random, path = np.random.default_rng(seed), tmp_path / "file.pt"
    space, horizon = observation_space(random), pick(random, [1, 1, 2])
    actions = array_space(random) if seed % 2 else list(LABELS[seed // 2 % len(LABELS)])
    agent, waiting = Agent(space, actions, np.int64(horizon), np.uint8(seed)), pick(random, IDS)
    space.seed(seed)

    def batch(size):
        singles = [space.sample() for _ in range(size)]
        return concatenate(space, singles, create_empty_array(space, size))

    for _ in range(horizon):
        agent.act(batch(30), episodes=range(10, 40))
        agent.observe(random.random(30), batch(30), False, episodes=range(10, 40))
    agent.act(batch(2), episodes=waiting)
    agent.save(path)
    loaded, seen, played = Agent.load(path), batch(8), []
    assert loaded.waiting == agent.waiting
    for each in agent, loaded:
        played.append([*map(repr, each.act(seen, episodes=range(50, 58)))])
    assert played[0] == played[1]

    for policy in agent.policy, fit_offline(loaded.log(), allow_worse=True).policy:
        save_policy(policy, path)
        twin = load_policy(path)
        assert torch.equal(twin.action_values(seen, 0), policy.action_values(seen, 0))
        assert repr(twin.act(seen, 0)) == repr(policy.act(seen, 0))


class Metres(float):
    pass


def test_odd_scalars_load_as_their_values_however_they_were_stored(tmp_path):
    odd = [
        np.str_("né"),
        np.float32(0.5),
        np.uint64(2**63),
        np.True_,
        Word.up,
        Level.high,
        Metres(2),
    ]
    path, content = tmp_path / "file.pt", {"odd": dict(zip(odd[:5], odd[2:], strict=True))}
    for save in files.save, lambda path, content: torch.save({"format_version": 3} | content, path):
        save(path, content)
        loaded = files.load(path, "odd")["odd"]
        assert repr(loaded) == repr({"né": 2**63, 0.5: True, 2**63: "up", True: 2, "up": 2.0})


@pytest.mark.parametrize("value", [Colour.red, np.datetime64("2020"), np.ones(2), frozenset(), len])
def test_what_could_not_load_is_refused_before_it_replaces_anything(tmp_path, value):
    files.save(tmp_path / "file.pt", {"values": [1]})
    with pytest.raises(InputError, match=f"cannot store the {type(value).__name__}"):
        files.save(tmp_path / "file.pt", {"values": [value]})
    assert files.load(tmp_path / "file.pt", "values")["values"] == [1]
    assert [each.name for each in tmp_path.iterdir()] == ["file.pt"]


def test_an_agent_that_could_never_be_saved_is_refused_at_once():
    with pytest.raises(InputError, match="cannot store the Colour"):
        Agent(spaces.Dict({Colour.red: spaces.Discrete(2)}), spaces.Discrete(2))
