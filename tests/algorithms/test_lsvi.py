import io
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from torchlmdp.algorithms import LSVIUCB, DiscountedLSVI, LSVIUCBPlusPlus, SparseLSVI
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import DeepSea, FiniteLinearMDP, GymEnvironment, SparseLock
from torchlmdp.errors import InputError
from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.features import Fourier, Identity, OneHot, PerAction
from torchlmdp.representation.selected_columns import _companions
from torchlmdp.serialization import describe, rebuild

ALGORITHMS = [LSVIUCB, DiscountedLSVI, LSVIUCBPlusPlus, SparseLSVI]


class Chain(gymnasium.Env):
    """Action 1 moves right, and action 0 returns to the start. The last state ends the episode.

    With `columns`, the observation is the state's indicator times that matrix.
    """

    def __init__(self, length=5, goal=1.0, step=0.0, back=0.0, columns=None, actions=2):
        self.length, self.rewards, self.columns = length, (goal, step, back), columns
        plain = columns is None
        self.observation_space = (
            Discrete(length + 1) if plain else Box(-np.inf, np.inf, columns.shape[1:])
        )
        self.action_space = Discrete(actions, start=2 - actions)

    def _observe(self):
        return self.state if self.columns is None else self.columns[self.state].astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self._observe(), {}

    def step(self, action):
        goal, step, back = self.rewards
        self.state = self.state + 1 if action == 1 else 0
        done = self.state == self.length
        return self._observe(), step + goal * done + back * (action != 1), done, False, {}


def mean_return(env, policy, episodes=8):
    sampler = Sampler(env, episodes, torch.Generator().manual_seed(1))
    return float(sampler.rollout(policy, episodes).returns.mean())


def learned_return(algorithm, encoder, episodes, horizon=7, **options):
    env = GymEnvironment(Chain, options, horizon)
    return mean_return(env, algorithm(env, encoder(env.spec.observation), episodes).learn())


@pytest.mark.parametrize("algorithm", [LSVIUCB, DiscountedLSVI])
@pytest.mark.parametrize(
    "goal, step, back", [(1, 0, 0), (1000, 0, 5), (0.001, -1e-5, 1e-5), (0, -1, 0), (0, 0, 0)]
)
def test_the_sign_and_scale_of_rewards_do_not_matter(algorithm, goal, step, back):
    value = learned_return(algorithm, OneHot, 60, goal=goal, step=step, back=back)
    assert value >= goal + 5 * step - 1e-9


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_constant_duplicated_and_badly_scaled_columns(algorithm):
    columns = np.c_[np.eye(6), np.eye(6)[:, :2], np.ones(6), np.zeros(6)] * np.logspace(-3, 3, 10)
    assert learned_return(algorithm, Identity, 80, columns=columns, step=-0.01) > 0.9


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("encoder", [OneHot, Fourier])
def test_one_action_one_step_and_one_episode(algorithm, encoder):
    assert learned_return(algorithm, encoder, 1, horizon=2, length=2, actions=1) == 1
    assert learned_return(algorithm, encoder, 12, horizon=1, length=1, back=0.001) == 1


@pytest.mark.parametrize("encoder", [OneHot, Fourier])
@pytest.mark.parametrize("length, expected", [(1, 1), (3, 2)], ids=["terminated", "truncated"])
def test_the_discounted_head_bootstraps_only_past_a_time_limit(encoder, length, expected):
    class Still(Chain):
        def _observe(self):
            return 0

    env = GymEnvironment(Still, {"length": length, "goal": 0, "step": 1, "actions": 1}, 1)
    policy = DiscountedLSVI(env, encoder(env.spec.observation), 50, discount=0.5).learn()
    value = policy.action_values(torch.zeros(1, 1, dtype=torch.long), 0)
    assert float(value) == pytest.approx(expected, abs=0.01)


def test_the_planner_equals_the_papers_recursion():
    env = FiniteLinearMDP.random(states=5, actions=3, horizon=3, dim=40)
    env.spec = type(env.spec)(env.spec.observation, 3, 3, reward_range=[0, 1])
    options = {"beta": 1e-3, "ridge": 1, "schedule": "theory", "growth": 0}
    algorithm = LSVIUCB(env, PerAction(env.spec.observation), 12, **options)
    algorithm.learn()
    policy = algorithm.learner.behaviour
    beta = 1e-3 * 40 * 3 * math.log(2 * 40 * 36 / 0.05) ** 0.5

    def action_values(states, step):
        def read(column):
            return algorithm.dataset.gather(step, column).double()

        rows = read(lambda part: part.observations[torch.arange(len(part)), part.actions])
        targets = read(lambda part: part.rewards)
        if step < 2:
            targets += action_values(read(lambda part: part.next_observations), step + 1).amax(1)
        inverse = torch.linalg.inv(rows.T @ rows + torch.eye(40))
        fitted = targets.mean() + states @ inverse @ rows.T @ (targets - targets.mean())
        return (fitted + beta * (states @ inverse * states).sum(-1).sqrt()).clamp(max=3 - step)

    expected = action_values(env.features[0], 0)
    assert expected.max() < 3
    torch.testing.assert_close(
        policy.action_values(env.features[0].float(), 0), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("beta, optimistic", [(4, True), (0, False)])
def test_unclipped_values_are_optimistic_only_with_a_bonus(beta, optimistic):
    env = FiniteLinearMDP.random(states=6, actions=3, horizon=4, dim=5)
    algorithm = LSVIUCB(env, PerAction(env.spec.observation), 150, beta=beta)
    algorithm.learn()
    policy, margins = algorithm.learner.behaviour, []
    for step, head in enumerate(policy.heads):
        values = policy.action_values(env.features[step].float(), step)
        assert values.max() < head.confidence.top
        margins.append((values - env.model.optimal_action_values[step]).min())
    assert (min(margins) >= 0) == optimistic and max(margins) < 1


def test_untried_actions_tie_and_are_chosen_evenly():
    env = GymEnvironment("FrozenLake-v1", horizon=2)
    algorithm = LSVIUCB(env, OneHot(env.spec.observation), 1)
    fresh = algorithm.policy
    for policy in fresh, algorithm.learn():
        shares = np.bincount(policy.act(np.full(2000, 14), 0)) / 2000
        assert shares == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize(
    "algorithm, task",
    [(each, "lock") for each in ALGORITHMS]
    + [(LSVIUCB, "lake"), (LSVIUCBPlusPlus, "lake"), (DiscountedLSVI, "lake")]
    + [(DiscountedLSVI, "pole")],
)
def test_a_resumed_run_ends_with_the_same_policy(algorithm, task):
    def make():
        if task == "lock":
            env = SparseLock(32, horizon=3, actions=3, live=2)
            return algorithm(env, PerAction(env.spec.observation), 50)
        env = GymEnvironment("FrozenLake-v1" if task == "lake" else "CartPole-v1", horizon=12)
        space = env.spec.observation
        return algorithm(env, OneHot(space) if task == "lake" else Fourier(space, 16), 20)

    unbroken, checkpoints = make(), []
    for _ in unbroken.run():
        torch.save(unbroken.state_dict(), file := io.BytesIO())
        checkpoints.append(file.getvalue())
    observations = unbroken.dataset.chunks[-1].observations
    expected = unbroken.policy.action_values(observations, 0)
    for checkpoint in checkpoints[len(checkpoints) // 2], checkpoints[-2]:
        resumed = make()
        resumed.load_state_dict(torch.load(io.BytesIO(checkpoint), weights_only=True))
        assert resumed.policy is not None  # Reading the policy must not disturb the run.
        policy = rebuild(describe(resumed.learn()))
        assert resumed.sampler.state()["steps"] == unbroken.sampler.steps
        assert torch.equal(policy.action_values(observations, 0), expected)


def test_progress_reports_every_episode_and_replans_rarely():
    env = FiniteLinearMDP.random(states=5, actions=2, horizon=2, dim=4)
    reports = list(LSVIUCB(env, PerAction(env.spec.observation), 2000).run())
    assert sum(len(report.whole_episodes.returns) for report in reports) == 2000
    assert len(reports) < 80
    early, late = reports[5].scalars, reports[-1].scalars
    assert late["lsvi/bonus"] < early["lsvi/bonus"] and late["lsvi/bellman_error"] > 0
    assert late["lsvi/log_determinant"] > early["lsvi/log_determinant"]
    assert len(list(LSVIUCB(env, PerAction(env.spec.observation), 30, growth=0).run())) == 30


class Clocked(Chain):
    """The state never shows the step. With `flips`, the rewarded action depends on it."""

    def __init__(self, flips, **options):
        super().__init__(**options)
        self.flips = flips

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        self.state = int(self.np_random.integers(2))
        reward = (action == 1) != (self.flips and self.time == 4)
        reward += self.rewards[1]
        return self._observe(), reward + 0.1 * self.np_random.normal(), False, False, {}


@pytest.mark.parametrize("columns", [None, np.eye(6)], ids=["counts", "dense"])
@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("offset", [0, 100, -1e6])
def test_steps_share_their_data_only_if_they_are_alike(offset, flips, columns):
    env = GymEnvironment(Clocked, {"flips": flips, "columns": columns, "step": offset}, 4)
    algorithm = LSVIUCB(env, Identity(env.spec.observation), 80)
    assert mean_return(env, algorithm.learn()) - 4 * offset > 3.7
    first, *_, last = algorithm.learner.representation.regressors(algorithm.dataset, share=True)
    assert (first is not last) == flips


def test_cliff_walking_is_solved_exactly():
    env = GymEnvironment("CliffWalking-v1", horizon=30)
    policy = DiscountedLSVI(env, OneHot(env.spec.observation), 60).learn()
    assert mean_return(env, policy, 20) == optimal_return(env)


@pytest.mark.parametrize("algorithm", [LSVIUCB, LSVIUCBPlusPlus])
def test_deep_sea_is_solved_by_bsuites_rule(algorithm):
    pytest.importorskip("bsuite")
    env = DeepSea(10)
    policy = algorithm(env, OneHot(env.spec.observation), 200).learn()
    assert env.bad_episodes() < 0.9 * 200
    assert mean_return(env, policy) == pytest.approx(optimal_return(env))


def test_sparse_lsvi_opens_a_lock_on_its_true_features():
    extra = []
    for seed in range(3):
        env = SparseLock(256, horizon=4, actions=4, seed=seed)
        algorithm = SparseLSVI(env, PerAction(env.spec.observation), 400)
        assert mean_return(env, algorithm.learn(), 500) > 0.9 * env.optimal_return()
        true = [{f"x{column}" for column in support} for support in env.true_support().tolist()]
        pairs = zip(algorithm.selected().values(), true, strict=True)
        extra.append(sum(len(set(own) - support) for own, support in pairs))
    assert sorted(extra)[1] <= 2  # About one run in ten keeps more noisy copies than that.


class FatalLock(gymnasium.Env):
    """Each step costs 1, and a wrong action ends the episode. Four right ones in a row pay 10.

    Each action's row has the indicator of its state and action, and 60 bits of noise.
    """

    observation_space, action_space = Box(0, 1, (6, 72)), Discrete(6)

    def observe(self):
        self.state = self.np_random.integers(2)
        rows = self.np_random.integers(2, size=(6, 72)).astype(np.float32)
        rows[:, :12] = np.eye(12)[6 * self.state : 6 * self.state + 6]
        return rows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        right = action == (self.steps + 3 * self.state) % 6
        self.steps += 1
        won = right and self.steps == 4
        return self.observe(), 10.0 * won - 1, bool(won or not right), False, {}


def test_sparse_lsvi_neither_gives_up_nor_selects_noise_when_episodes_end_early():
    env = GymEnvironment(FatalLock, horizon=4)
    algorithm = SparseLSVI(env, PerAction(env.spec.observation), 400)
    assert mean_return(env, algorithm.learn(), 50) == 6
    chosen = [int(name[1:]) for names in algorithm.selected().values() for name in names]
    assert sum(column >= 12 for column in chosen) <= 2


def test_sparse_lsvi_learns_where_the_last_step_is_not_marked_as_an_end():
    class Unmarked(SparseLock):
        def step(self, actions):
            never = torch.zeros(len(actions), dtype=torch.bool)
            return super().step(actions)._replace(terminated=never, truncated=never)

    env = Unmarked(32, horizon=2, actions=3)
    policy = SparseLSVI(env, PerAction(env.spec.observation), 200).learn()
    assert mean_return(env, policy, 500) > 0.9 * env.optimal_return()


def test_a_rare_state_brings_the_features_of_all_its_actions():
    generator = torch.Generator().manual_seed(0)
    states = torch.cat([torch.randint(2, (97,), generator=generator), torch.full((3,), 2)])
    # Columns 3s to 3s + 2 are the three actions of state s, and the rest are noise.
    means = torch.eye(3)[states].repeat_interleave(3, 1) / 3
    arrivals = torch.cat([means, torch.rand(100, 50, generator=generator)], 1)
    assert _companions(arrivals, torch.tensor([7, 20])).tolist() == [6, 7, 8, 20]
    assert not len(_companions(arrivals[:7], torch.tensor([7, 20])))


def test_a_run_that_finds_no_difference_says_so():
    env = GymEnvironment(Chain, {"goal": 0}, 3)
    algorithm = LSVIUCB(env, OneHot(env.spec.observation), 5)
    algorithm.learn()
    assert "Every reward was 0" in algorithm.warnings()[0]


@pytest.mark.parametrize(
    "algorithm, dim, options, message",
    [
        (LSVIUCB, 100_000, {}, "GB"),
        (DiscountedLSVI, 100_000, {}, "GB"),
        (LSVIUCBPlusPlus, 100_000, {}, "GB"),
        (LSVIUCB, 24, {"beta": -1}, "beta"),
        (LSVIUCB, 24, {"schedule": "fast"}, "schedule"),
        (DiscountedLSVI, 24, {"discount": 1}, "discount"),
    ],
)
def test_bad_settings_are_refused_at_once(algorithm, dim, options, message):
    env = SparseLock(dim)
    with pytest.raises(InputError, match=message):
        algorithm(env, PerAction(env.spec.observation), 100, **options)
