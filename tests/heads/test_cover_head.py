"""`CoverHead` against exact dynamic programming, and on a room with a wall."""

import pytest
import torch

from torchlmdp import InputError
from torchlmdp.heads import CoverHead

STATES, ACTIONS, DISCOUNT = 7, 3, 0.9


def table_buffer():
    """Twenty samples of each pair, and their frequencies. The last state ends an episode."""
    states = torch.arange(STATES - 1).repeat_interleave(20 * ACTIONS)
    actions, generator = torch.arange(len(states)) % ACTIONS, torch.Generator().manual_seed(0)
    noise = torch.randint(3, states.shape, generator=generator)
    after = (states + actions + noise - 2).clamp(0, STATES - 1)
    counts = torch.zeros(STATES, ACTIONS, STATES)
    counts.index_put_((states, actions, after), torch.tensor(1.0), accumulate=True)
    return states, actions, after, counts / 20


def exact_values(frequencies, rewards, legal):
    values = torch.zeros(STATES)
    for _ in range(300):
        action_values = rewards + DISCOUNT * frequencies @ values
        values = action_values.masked_fill(~legal, -torch.inf).amax(1)
    return action_values[:-1], values


@pytest.mark.parametrize("read", [torch.arange(STATES), torch.eye(STATES)], ids=["states", "rows"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_table_plans_as_dynamic_programming_does(read, masked):
    states, actions, after, frequencies = table_buffer()
    legal = torch.ones(STATES, ACTIONS, dtype=torch.bool)
    legal[2:4, 2] = not masked
    head, paid = CoverHead(STATES, ACTIONS, DISCOUNT), torch.tensor([0, -1, 0.5, 0, -2, 0, 9])
    buffer = read[states], actions, read[after], after == STATES - 1, read[:1]
    fidelity = head.fit(*buffer, next_mask=legal[after])
    assert fidelity.mass == pytest.approx(1) and not fidelity.worst_negative and fidelity.error < 1
    on_arrival = head.plan(lambda x: paid[x] if x.ndim == 1 else x @ paid)
    stored = head.plan(paid[after] - 0.1 * actions)
    costs = 0.1 * torch.arange(ACTIONS) * frequencies.sum(2)
    for plan, rewards in (on_arrival, frequencies @ paid), (stored, frequencies @ paid - costs):
        expected, values = exact_values(frequencies, rewards, legal)
        torch.testing.assert_close(plan(read[:-1]), expected, atol=1e-4, rtol=0)
        assert plan.in_reach and plan.value == pytest.approx(float(values[0]), abs=1e-4)


def star():
    """Three arms of four states leave state 0. Action k goes out along arm k, and others back."""
    states, actions = torch.cartesian_prod(torch.arange(13), torch.arange(3)).T
    arm, depth = (states - 1) // 4, (states - 1) % 4
    inside = torch.where(actions == arm, states + (depth < 3), (states - 1) * (depth > 0))
    after = torch.where(states == 0, 1 + 4 * actions, inside)
    head = CoverHead(15, 3)
    head.fit(states, actions, after, torch.zeros(39), torch.tensor([0]))
    return head, after.view(13, 3)


def test_a_covers_members_together_visit_every_state():
    head, successors = star()
    cover, visited = head.cover(), set()
    for member in cover.policies:
        state = torch.tensor([0])
        for _ in range(5):
            visited.add(int(state))
            state = successors[state, member(state).argmax(1)]
    assert len(visited) == 13 and len(cover.policies) == 3
    assert cover.complete and not cover.uncovered.any() and cover.reach.shape == (3, 13)


def test_states_that_were_covered_before_give_way():
    head, successors = star()
    covered = 99.0 * (successors.flatten() != 4)
    (member,) = head.cover(share=0.01, covered=covered).policies
    assert head.features[member.goals].tolist() == [4]


def test_a_plan_says_when_its_reward_is_out_of_reach():
    plan = star()[0].plan(lambda states: states == 14)
    assert not plan.in_reach and plan.value == 0


def moved(places, actions):
    """A unit square, with a wall up its middle that leaves a door at the top."""
    ahead = (places + 0.1 * torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])[actions]).clamp(0, 1)
    blocked = ((ahead[:, 0] - 0.5).abs() < 0.06) & (ahead[:, 1] < 0.7)
    return torch.where(blocked[:, None], places, ahead)


def test_a_plan_on_real_features_goes_round_a_wall():
    generator = torch.Generator().manual_seed(0)
    places = torch.rand(4000, 2, generator=generator)
    places = places[((places[:, 0] - 0.5).abs() > 0.06) | (places[:, 1] > 0.7)]
    actions = torch.randint(4, (len(places),), generator=generator)
    starts, goal = 0.1 + 0.2 * places[:200], torch.tensor([0.8, 0.2])
    head = CoverHead(2, 4, 0.95, anchors=1000)
    fidelity = head.fit(places, actions, moved(places, actions), 0 * actions, starts, updates=200)
    assert fidelity.mass < 1 + 1e-9 and not fidelity.worst_negative and fidelity.error < 0.3
    plan, arrived = head.plan(lambda x: (x - goal).norm(dim=1) < 0.15), torch.zeros(200).bool()
    for step in range(60):  # A few random steps free it from the corner, which anchors blur.
        random = torch.randint(4, (200,), generator=generator)
        starts = moved(starts, plan(starts).argmax(1) if step % 5 else random)
        arrived |= (starts - goal).norm(dim=1) < 0.15
    assert arrived.sum() >= 180
    misses = head.model.predict(head(places), actions) - head(moved(places, actions))
    assert misses.norm(dim=1).mean() < head.stride / 2


def test_observed_transitions_correct_the_value_of_a_poor_models_plan():
    """The model is never trained. A step right from place 0 is the only way to the reward."""
    generator = torch.Generator().manual_seed(0)
    places, actions = torch.randint(2, (2, 4000), generator=generator)
    before, after = (
        torch.stack([places, actions])[..., None]
        + torch.rand(2, 4000, 1, generator=generator) / 100
    )
    head = CoverHead(1, 2, 0.9, anchors=2)
    head.fit(before, actions, after, 0 * actions, torch.zeros(1, 1), updates=0)
    assert not head.tabular and head.plan(lambda x: x > 0.5).value == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"features": torch.zeros(3, 5)}, "features must have the shape"),
        ({"next_features": torch.full((3, 2), torch.nan)}, "next_features must be finite"),
        ({"actions": [0, 1, 2]}, "actions must be whole numbers from 0 to 1"),
        ({"starts": torch.zeros(0, 2)}, "starts must have the shape"),
        ({"next_mask": torch.ones(3, 3)}, "next_mask must have the shape"),
    ],
)
def test_a_wrong_buffer_is_refused_by_name(wrong, message):
    rows, head = torch.eye(3, 2), CoverHead(2, 2)
    buffer = {"features": rows, "actions": [0, 1, 0], "next_features": rows, "starts": rows}
    with pytest.raises(InputError, match=message):
        head.fit(**buffer | wrong, terminated=[0, 0, 0])
    with pytest.raises(InputError, match="Call fit first"):
        head.cover()
