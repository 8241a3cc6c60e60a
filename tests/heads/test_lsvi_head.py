"""`LSVIHead` against exact dynamic programming and numbers worked by hand."""

import copy
import io

import pytest
import torch
from torch import nn

from torchlmdp import InputError
from torchlmdp.heads import LSVIHead, RidgeQ
from torchlmdp.heads.iteration import lambda_returns

STATES, ACTIONS, OUTCOMES = 7, 3, 4


def random_task(seed):
    """A buffer that holds each of a random MDP's equally likely outcomes once, and a mask."""
    generator = torch.Generator().manual_seed(seed)
    shape = STATES, ACTIONS, OUTCOMES
    after = torch.randint(STATES, shape, generator=generator)
    rewards, ends = torch.randn(shape, generator=generator), torch.rand(shape, generator=generator)
    legal = torch.rand(STATES, ACTIONS, generator=generator) < 0.6
    legal[torch.arange(STATES), torch.arange(STATES) % ACTIONS] = True
    states, actions, _ = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return [x.flatten() for x in (states, actions, rewards, after, ends < 0.1)], legal


def exact_values(buffer, discount, sweeps, legal=None):
    _, _, rewards, after, ends = buffer
    values = torch.zeros(STATES, ACTIONS, dtype=torch.float64)
    for _ in range(sweeps):
        best = (values if legal is None else values.masked_fill(~legal, -torch.inf)).amax(1)
        targets = rewards + discount * best[after] * ~ends
        values = targets.view(STATES, ACTIONS, OUTCOMES).mean(2)
    return values.float()


FORMS = {
    "table": (lambda states: states, {}),
    "one-hot": (lambda states: torch.eye(STATES)[states], {}),
    "mixed": (
        lambda states: 1e3 * (torch.eye(STATES) + torch.eye(STATES).roll(1, 1) / 2)[states] + 5,
        {"ridge": 1e-6},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("seed", "discount"), [(0, 0.5), (1, 0.9), (2, 0.99)])
def test_it_equals_dynamic_programming(form, masked, seed, discount):
    (states, actions, rewards, after, ends), legal = buffer, _ = random_task(seed)
    features, options = FORMS[form]
    head, masks = LSVIHead(STATES, ACTIONS, discount, **options), legal[after] if masked else None
    head.fit(features(states), actions, rewards, features(after), ends, next_mask=masks)
    expected = exact_values(buffer, discount, 2000, legal if masked else None)
    torch.testing.assert_close(head(features(torch.arange(STATES))), expected, atol=1e-3, rtol=2e-4)


@pytest.mark.parametrize("form", FORMS)
def test_each_step_of_a_horizon_has_the_values_of_the_steps_left(form):
    buffer, legal = random_task(3)
    states, actions, rewards, after, ends = (column.repeat(3) for column in buffer)
    steps = torch.arange(3).repeat_interleave(len(buffer[0]))
    features, options = FORMS[form]
    head = LSVIHead(STATES, ACTIONS, 1, horizon=3, **options)
    columns = features(states), actions, rewards, features(after), ends
    head.fit(*columns, steps=steps, next_mask=legal[after])
    for step in range(3):
        found = head(features(torch.arange(STATES)), step)
        torch.testing.assert_close(
            found, exact_values(buffer, 1, 3 - step, legal), atol=1e-3, rtol=0
        )


def test_features_of_each_action_share_their_weights():
    (states, actions, rewards, after, ends), _ = buffer, _ = random_task(4)
    rows = torch.eye(STATES * ACTIONS).view(STATES, ACTIONS, -1)
    head = LSVIHead(STATES * ACTIONS, ACTIONS, 0.9, per_action=True)
    head.fit(rows[states], actions, rewards, rows[after], ends)
    torch.testing.assert_close(head(rows), exact_values(buffer, 0.9, 300), atol=1e-3, rtol=0)


@pytest.mark.parametrize("reward", [0.0, 1.0, -1.0])
def test_values_stay_bounded_where_plain_iteration_diverges(reward):
    """Tsitsiklis and Van Roy's example: each fit doubles the value of an unvisited state."""
    head, seen = LSVIHead(1, 1, 0.9), torch.tensor([[0.0], [1.0]])
    for _ in range(5):
        head.fit(seen, [0, 0], [0.0, reward], torch.tensor([[0.0], [2.0]]), [False, False])
        assert head(torch.tensor([[0.0], [1.0], [2.0]])).abs().max() <= 10.1 * abs(reward)


def test_a_growing_buffer_ends_with_the_values_of_one_fit():
    buffer, _ = random_task(5)
    order, head = torch.randperm(len(buffer[0])), LSVIHead(STATES, ACTIONS, 0.9)
    for size in 1, 10, len(order):
        head.fit(*(column[order[:size]].numpy() for column in buffer))
    expected = exact_values(buffer, 0.9, 300)
    torch.testing.assert_close(head(torch.arange(STATES)), expected, atol=1e-3, rtol=0)


def test_lambda_returns_by_hand():
    # Rewards 1, 2, 3 with γ = 0.5 and λ = 0.8, where the next values are 10, 20 and 0.
    values, successors = torch.tensor([10.0, 20, 0]), torch.tensor([1, 2, -1])
    returns = lambda_returns(torch.tensor([1.0, 2, 3]) + values / 2, values, successors, 0.4)
    assert returns.tolist() == pytest.approx([1 + (2 + 0.8 * 5.2) / 2, 2 + (4 + 2.4) / 2, 3])


def test_one_sweep_of_lambda_returns_carries_a_reward_along_its_episode_alone():
    states, after = torch.tensor([*range(50), 60]), torch.tensor([*range(1, 51), 0])
    rewards, ends = (states == 49).float(), states == 49
    head = LSVIHead(61, 1, 0.9, trace=1.0)
    head.fit(states, 0 * states, rewards, after, ends, sweeps=1)
    expected = [0.9 ** (49 - state) for state in range(50)] + [0]
    assert head(states)[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("form", ["table", "one-hot"])
def test_the_bonus_counts_visits_and_leads_to_what_is_untried(form):
    features, head = FORMS[form][0], LSVIHead(STATES, 2, 0.9)
    # Action 0 leads from 0 to 1 and stays there. Action 1 was tried in 0 alone, and stays.
    states, actions = torch.tensor([0, 1, 0] * 100), torch.tensor([0, 0, 1] * 100)
    buffer = features(states), actions, 0.0 * states, features(1 - actions), states < 0
    head.fit(*buffer)
    bonus = head.bonus(features(torch.arange(2)))
    assert bonus.flatten()[:3].tolist() == pytest.approx([0.1] * 3, rel=1e-3) and bonus[1, 1] > 100
    for beta, best in (1.0, 0), (-1.0, None):
        head.fit(*buffer, bonus=beta)
        values = head(features(torch.arange(2)))
        assert values[1].argmax() == (beta > 0) and best in (None, values[0].argmax())


def test_it_is_an_ordinary_module():
    generator = torch.Generator().manual_seed(0)
    seen, after = torch.randn(2, 200, 3, generator=generator)
    net, head = nn.Linear(3, 5), LSVIHead(5, 4)
    model = nn.Sequential(net, head)
    assert not model(seen).any() and head.bonus(net(seen)).shape == (200, 4)
    head.fit(net(seen), torch.arange(200) % 4, seen[:, 0], net(after), seen[:, 1] > 0)
    values = model(seen)
    assert values.dtype == torch.float32 and model(seen[0]).shape == (4,)
    assert model(seen[:4]).shape == (4, 4) and model(seen.view(2, 100, 3)).shape == (2, 100, 4)
    values.sum().backward()
    assert net.weight.grad.any()

    torch.save(head.state_dict(), file := io.BytesIO())
    loaded = LSVIHead(5, 4)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    exported = torch.export.export(model, (seen,)).module()
    for other in nn.Sequential(net, loaded), copy.deepcopy(model), exported:
        assert torch.equal(other(seen), values)
    assert torch.equal(loaded.bonus(net(seen)), head.bonus(net(seen)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0, 2]}, "actions must be whole numbers from 0 to 1"),
        ({"actions": [0.5, 1]}, "actions must be whole"),
        ({"rewards": [0.0]}, r"rewards must have the shape \[2\]"),
        ({"rewards": [0.0, torch.nan]}, "rewards must be finite"),
        ({"next_features": torch.ones(2, 4)}, r"next_features must have the shape \[2, 3\]"),
        ({"terminated": None}, "fit needs terminated"),
        ({"next_mask": [[0, 0], [1, 1]]}, "allows no action"),
        ({"steps": [0, 1]}, "has a horizon"),
        ({"features": torch.ones(0, 3)}, "empty"),
    ],
)
def test_a_bad_buffer_is_refused_and_changes_nothing(change, message):
    features, head = torch.eye(3)[:2], LSVIHead(3, 2)
    buffer = {"features": features, "actions": [0, 1], "rewards": [1.0, 0.0]}
    buffer |= {"next_features": features, "terminated": [False, True]}
    head.fit(**buffer)
    before = head(features)
    with pytest.raises(InputError, match=message):
        head.fit(**buffer | change)
    assert torch.equal(head(features), before)


@pytest.mark.parametrize("batch", [1, 3, 4, 5])
def test_ridge_values_of_a_batch_have_a_column_for_each_block(batch):
    features, q = torch.randn(40, 6), RidgeQ(6, blocks=4)
    q.update(features, actions := torch.arange(40) % 4)
    q.fit(features, features[:, 0] * actions, actions)
    for module in q, q.bonus:
        assert module(features[:batch]).shape == (batch, 4)
        assert torch.equal(module(features[:batch]), module(features[:batch, None]))


def fitted_head(bonus=0.0, **options):
    (states, actions, rewards, after, ends), _ = random_task(0)
    head, features = LSVIHead(STATES, ACTIONS, 0.8), torch.eye(STATES)
    arguments = features[states], actions, rewards, features[after], ends
    head.fit(*arguments, bonus=bonus, **options)
    return head, features, arguments


def test_single_sweeps_carry_the_bonus_as_a_whole_fit_does():
    settled, features, arguments = fitted_head(bonus=1.0)
    head = LSVIHead(STATES, ACTIONS, 0.8)
    for _ in range(60):
        head.fit(*arguments, bonus=1.0, sweeps=1)
    torch.testing.assert_close(head(features), settled(features), atol=1e-3, rtol=0)


def test_loading_changes_neither_snapshots_nor_a_head_that_the_state_lacks():
    head, features, _ = fitted_head()
    values, snapshot = head(features), head.snapshot()
    head.load_state_dict({}, strict=False)
    assert torch.equal(head(features), values)
    head.load_state_dict(fitted_head(bonus=1.0)[0].state_dict())
    assert torch.equal(snapshot(features), values) and (head(features) > values).all()


def test_a_state_of_another_width_is_not_read_in_silence():
    head = LSVIHead(STATES + 3, ACTIONS)
    head.load_state_dict(fitted_head()[0].state_dict())
    with pytest.raises(InputError, match="must end in"):
        head(torch.eye(STATES + 3))


def test_rows_of_whole_numbers_are_features_and_a_head_can_change_its_kind():
    (states, actions, rewards, after, ends), _ = buffer, _ = random_task(0)
    head, one_hot = LSVIHead(STATES, ACTIONS, 0.8), torch.eye(STATES).long()
    assert head(one_hot).shape == (STATES, ACTIONS)
    expected = exact_values(buffer, 0.8, 200)
    for features in one_hot.numpy(), torch.arange(STATES), one_hot:
        head.fit(features[states], actions, rewards, features[after], ends)
        torch.testing.assert_close(head(features).float(), expected, atol=1e-3, rtol=0)


def test_a_gradient_passes_before_the_first_fit():
    features = torch.ones(2, 3, requires_grad=True)
    LSVIHead(3, 2)(features).sum().backward()
    assert not features.grad.any()


def test_a_cast_leaves_the_bonus_as_it_was():
    head, features, _ = fitted_head()
    bonus = head.bonus(features)
    assert torch.equal(head.bfloat16().bonus(features), bonus)


def test_what_would_be_ignored_is_refused():
    buffer = torch.tensor([0]), [0], [1.0], torch.tensor([2]), [False]
    with pytest.raises(InputError, match="next_features"):
        LSVIHead(2, 1).fit(*buffer)
    with pytest.raises(InputError, match="no horizon"):
        LSVIHead(3, 1, horizon=1).fit(*buffer, steps=[0], sweeps=3)
