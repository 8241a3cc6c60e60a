import copy
import io

import pytest
import torch
from torch import nn

from torchlmdp import InputError, load_policy, save_policy
from torchlmdp.algorithms import (
    LSVIUCB,
    POEM,
    DiscountedLSVI,
    LSVIUCBPlusPlus,
    SparseLSVI,
    collect,
    fit_encoder,
)
from torchlmdp.envs import (
    DiabolicalLock,
    GymEnvironment,
    ImageLock,
    NoisyInputLock,
    PCIDLock,
    TreeLock,
)
from torchlmdp.evaluation import mean_return
from torchlmdp.features import CNN, MLP, Conjunctions, Identity, Learned, Softmax, concat
from torchlmdp.heads import RidgeQ
from torchlmdp.policies import UniformPolicy
from torchlmdp.serialization import describe, rebuild
from torchlmdp.training.encoders import train_encoders
from torchlmdp.training.prediction import predicted


def share_of_optimal(env, policy):
    return mean_return(env, policy, 500, seed=99) / env.optimal_return()


def test_the_score_is_the_variance_that_ridge_regressions_explain():
    generator = torch.Generator().manual_seed(0)
    codes, targets = torch.randn(2, 50, 3, generator=generator, dtype=torch.float64)
    actions, expected = torch.arange(50) % 2, 0
    for action in range(2):
        x = torch.cat([codes[action::2], torch.ones(25, 1)], 1)
        y = targets[action::2]
        expected += (y * (x @ torch.linalg.solve(x.T @ x + torch.eye(4), x.T @ y))).sum() / 50
    fitted = predicted(RidgeQ(4, blocks=2), codes, actions, targets)
    torch.testing.assert_close((fitted * targets).sum() / 50, expected)


def test_softmax_codes_solve_the_diabolical_lock():
    env = DiabolicalLock(horizon=5, seed=7)
    poem = POEM(env, Softmax(env.spec.observation, 5), 2700)
    losses = [progress.scalars["representation/loss"] for progress in poem.run()]
    assert share_of_optimal(env, poem.policy) > 0.95 and max(losses) < 0


@pytest.mark.parametrize("shared", [False, True])
def test_covers_and_policies_do_not_change_when_the_encoder_is_retrained(shared):
    env = PCIDLock(horizon=3)
    encoder = Softmax(env.spec.observation, 3, shared, updates=20)
    poem = POEM(env, concat(encoder, Identity(env.spec.observation)), 900)
    run = poem.run()
    next(run)
    early = collect(env, poem.cover(1), 200).actions
    list(run)
    policy, before = poem.policy, copy.deepcopy(encoder.state_dict())
    late = [collect(env, each, 200).actions for each in (poem.cover(2), policy)]
    fit_encoder(encoder, collect(PCIDLock(horizon=3, seed=1), UniformPolicy(env.spec), 600))
    assert any(not before[name].equal(value) for name, value in encoder.named_parameters())
    for actions, frozen in zip([early, *late], [poem.cover(1), poem.cover(2), policy], strict=True):
        assert collect(env, frozen, 200).actions.equal(actions)


@pytest.mark.parametrize("penalty", ["group_lasso", "sparse_group_lasso", "mcp"])
def test_the_chosen_strength_closes_the_noise_inputs_and_pruning_keeps_outputs(penalty):
    env = NoisyInputLock(inputs=40, horizon=2, actions=3, seed=2)
    data = collect(env, UniformPolicy(env.spec), 1500)
    encoder = MLP(env.spec.observation, hidden=[16], width=6, penalty=penalty, updates=100)
    (path,) = fit_encoder(encoder, data)
    (chosen,) = [point for point in path if point.chosen]
    surviving = chosen.group_norms.nonzero().flatten()
    assert (
        len(path) > 1 and len(surviving) and torch.isin(surviving, env.informative_inputs()).all()
    )
    pruned = rebuild(describe(encoder.prune()))
    assert (
        sum(p.numel() for p in pruned.parameters())
        < sum(p.numel() for p in encoder.parameters()) / 2
    )
    torch.testing.assert_close(pruned(data.observations), encoder(data.observations))


def test_inputs_that_earlier_data_closed_altogether_open_again():
    env = NoisyInputLock(inputs=20, horizon=2, actions=3, seed=2)
    encoder = MLP(env.spec.observation, hidden=[16], width=6, penalty="group_lasso", updates=100)
    (gate,) = encoder.nets
    gate.inputs.weight.data.zero_()
    fit_encoder(encoder, collect(env, UniformPolicy(env.spec), 1500))
    assert torch.isin(gate.surviving_groups(), env.informative_inputs()).sum() >= 2


def test_an_input_that_earlier_data_closed_opens_again_once_it_matters():
    env = NoisyInputLock(inputs=20, informative=2, horizon=3, actions=3, seed=2)
    encoder = MLP(env.spec.observation, hidden=[16], width=6, penalty="group_lasso", updates=100)
    data, (gate,) = collect(env, UniformPolicy(env.spec), 1500), encoder.nets
    fit_encoder(encoder, data)
    lost = env.informative_inputs()[0]  # Four states need both bits.
    gate.inputs.weight.data[lost] = 0
    next(gate.module.parameters()).data[:, lost] = 0
    fit_encoder(encoder, data)
    assert torch.equal(gate.surviving_groups(), env.informative_inputs())


def test_after_the_last_step_a_shared_encoder_trains_for_every_step():
    env = PCIDLock(horizon=3)
    poem = POEM(env, Identity(env.spec.observation), 600)
    poem.explore()

    def trained(step):
        encoder = Softmax(env.spec.observation, 3, shared=True, updates=20)
        train_encoders(encoder, poem.dataset, env.spec.num_actions, torch.Generator(), step)
        return nn.utils.parameters_to_vector(encoder.parameters())

    assert trained(2).equal(trained(None)) and not trained(1).equal(trained(None))


def test_a_penalty_on_outputs_leaves_fewer_features():
    env = NoisyInputLock(inputs=8, horizon=2, actions=3, seed=2)
    data = collect(env, UniformPolicy(env.spec), 1500)
    encoder = MLP(env.spec.observation, penalty="group_lasso", gate_inputs=False, gate_outputs=True)
    fit_encoder(encoder, data)
    full, pruned = encoder(data.observations), encoder.prune()
    assert 0 < pruned.width < encoder.width
    torch.testing.assert_close(pruned(data.observations), full[:, full.any(0)])


def test_a_cnn_learns_to_tell_the_shapes_apart():
    env = ImageLock(horizon=2, actions=3)
    encoder = CNN(env.spec.observation, updates=100)
    ((point,),) = fit_encoder(encoder, collect(env, UniformPolicy(env.spec), 1500))
    assert point.score > 0.2


@pytest.mark.parametrize("algorithm", [LSVIUCB, LSVIUCBPlusPlus, DiscountedLSVI, SparseLSVI])
def test_lsvi_trains_its_encoder_and_resumes_to_the_same_policy(algorithm):
    env = PCIDLock(horizon=3)
    whole, first, second = (
        algorithm(env, MLP(env.spec.observation, width=4, hidden=[8], updates=40), 300)
        for _ in range(3)
    )
    next(each for each in first.run() if any("loss" in name for name in each.scalars))
    torch.save(first.state_dict(), stored := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    states = [each.learn().state_dict() for each in (second, whole)]
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
    # One head cannot serve a lock whose right actions change with the step.
    assert algorithm is DiscountedLSVI or share_of_optimal(env, whole.policy) > 0.85


def test_an_encoder_is_trained_on_episodes_that_come_one_at_a_time():
    env = GymEnvironment("torchlmdp/PCIDLock-v0", {"horizon": 2}, copies=1)
    encoder = Softmax(env.spec.observation, 2, updates=20)
    POEM(env, encoder, 200).explore()
    assert not encoder.strengths.isnan().any()


def test_an_encoder_that_was_never_trained_is_warned_about():
    env = PCIDLock(horizon=2)
    learner = LSVIUCB(env, MLP(env.spec.observation), 5)
    learner.learn()
    assert "too few transitions" in learner.warnings()[0]


@pytest.mark.parametrize("kind", ["frozen", "no parameters", "float64", "unbounded"])
def test_modules_as_users_bring_them(kind):
    env = PCIDLock(horizon=2)
    torch.manual_seed(0)
    module = {
        "frozen": nn.Linear(5, 8).requires_grad_(False),
        "no parameters": nn.Identity(),
        "float64": nn.Sequential(nn.Linear(5, 8), nn.Tanh()).double(),
        "unbounded": nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 8)),
    }[kind]
    poem = POEM(env, Learned(module, env.spec.observation, updates=20), 1000)
    assert share_of_optimal(env, poem.learn()) > 0.9 and not poem.warnings()


def own_module():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh())


def test_a_users_module_is_trained_resumed_and_passed_back_in(tmp_path):
    env = PCIDLock(horizon=3)
    torch.manual_seed(0)
    module = own_module()
    whole, first, second = (
        POEM(env, Learned(copy.deepcopy(module), env.spec.observation, updates=40), 1500)
        for _ in range(3)
    )
    next(first.run())
    torch.save(first.state_dict(), stored := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    torch.testing.assert_close(
        second.learn().state_dict(), whole.learn().state_dict(), rtol=0, atol=0, equal_nan=True
    )
    save_policy(whole.policy, tmp_path)
    with pytest.raises(InputError, match="featurizer="):
        load_policy(tmp_path)
    assert share_of_optimal(env, load_policy(tmp_path, own_module())) > 0.9


def test_codes_are_retrained_for_a_reward_that_they_had_no_reason_to_see():
    env = PCIDLock(horizon=2)
    poem = POEM(env, Softmax(env.spec.observation, 2), 1500)
    poem.explore()
    policy = poem.plan(lambda x, actions, step: (actions == x[:, 4]) * (step == 1))
    data = collect(env, policy, 300)
    assert (data.actions == data.observations[:, 4])[data.steps == 1].float().mean() > 0.95


def test_a_tree_run_gives_rules_that_play_as_the_policy_does():
    env = TreeLock(bits=8, depth=3, horizon=4, seed=3)
    poem = POEM(env, Conjunctions(env.spec.observation, 3), 4000)
    assert share_of_optimal(env, poem.learn()) > 0.95
    data = collect(env, poem.policy, 300)

    def play(bits, line):
        *rules, otherwise = line.split(": ", 1)[1].split("; ")
        for rule in rules:
            literals = rule[3 : rule.index(":")].split(" & ")
            if all(bits[int(each.lstrip("!x"))] != each.startswith("!") for each in literals):
                return int(rule.split()[-1])
        return int(otherwise.split()[-1])

    rules = poem.rules()
    played = [
        play(x, rules[step]) for x, step in zip(data.observations.tolist(), data.steps, strict=True)
    ]
    assert (torch.tensor(played) == data.actions).float().mean() > 0.9
