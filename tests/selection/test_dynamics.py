import pytest
import torch

from torchlmdp.selection.dynamics import find_dynamics, state_labels

NO_SEEDS = torch.zeros(0, dtype=torch.long)


def transitions(seed, coupled=False):
    """The action and column 0 move column 1, which moves column 2. All others drift."""
    generator = torch.Generator().manual_seed(seed)
    before, kicks = torch.randn(2, 600, 400, generator=generator)
    actions = torch.randint(2, (600,), generator=generator)
    after = (before.roll(1, 1) if coupled else before) + 0.1 * kicks
    after[:, :4] = 0.1 * kicks[:, :4]
    after[:, 4] = before[:, 4]
    after[:, 1] += actions + before[:, 0] + before[:, 1]
    after[:, 2] += before[:, 1]
    return before, after, actions


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_search_keeps_to_what_actions_move(seed, coupled):
    before, after, actions = transitions(seed, coupled)
    found = find_dynamics(before, after, actions, actions, NO_SEEDS)
    assert sorted(found.columns.tolist()) == [0, 1] and sorted(found.moved.tolist()) == [1, 2]


def test_a_column_that_was_moved_earlier_is_followed():
    before, after, actions = transitions(0)
    found = find_dynamics(before, after, actions, actions, torch.tensor([4]))
    assert sorted(found.moved.tolist()) == [1, 2, 4]


def test_a_weak_column_needs_less_evidence_if_it_was_moved_earlier():
    """Column 4 has a z-score of 4.2 on what the action moves: between the two bars."""
    before, after, actions = transitions(0)
    after[:, 2], noise = 0, torch.randn(600, generator=torch.Generator().manual_seed(1))
    weak = before[:, 4] - before[:, 4].mean()
    noise -= weak * (noise @ weak) / (weak @ weak)
    after[:, 1] = actions + noise + 4.2 * weak / weak.norm()
    before[:, 6] = actions
    for seeds, kept in (NO_SEEDS, [6]), (torch.tensor([4]), [4, 6]):
        found = find_dynamics(before, after[:, :4], actions, None, seeds)
        assert sorted(found.columns.tolist()) == kept


def test_a_switch_is_found_though_its_action_has_no_mean_effect():
    before, after, actions = transitions(1)
    coins = 2.0 * actions - 1
    after[:, 1], after[:, 2] = before[:, 0] * coins, 0
    assert not len(find_dynamics(before, after, actions, actions, NO_SEEDS).moved)
    found = find_dynamics(before, after, actions, actions, NO_SEEDS, [before * coins[:, None]])
    assert found.columns.tolist() == [0] and found.moved.tolist() == [1]


def test_states_are_recognised_whatever_is_done_to_their_indicators():
    states = torch.arange(60) % 5
    plain = torch.eye(5)[states]
    dressed = torch.cat([plain * torch.logspace(-3, 3, 5) + 2, plain, torch.ones(60, 1)], 1)
    for features in plain, dressed:
        labels = state_labels(features)
        assert torch.equal(labels[:, None] == labels, states[:, None] == states)
    assert state_labels(states[:, None].float()) is None
    every_set = (torch.arange(32) >> states[:, None] & 1).float()  # As conjunctions would give.
    assert state_labels(every_set) is None
    assert state_labels(plain + torch.linspace(0, 1, 60)[:, None]) is None
