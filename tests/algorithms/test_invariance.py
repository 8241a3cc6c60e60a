"""What no learner's result may depend on, and what every learner owes its caller."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from torchlmdp import InputError, algorithms, load_policy, save_policy
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.features import Fourier, Identity, OneHot, Softmax
from torchlmdp.heads import LSVIHead

HORIZON, STATES, ACTIONS = 3, 4, 3
LEARNERS = {
    "lsvi_ucb": (algorithms.LSVIUCB, 100),
    "lsvi_ucb_pp": (algorithms.LSVIUCBPlusPlus, 100),
    "lsvi_discounted": (algorithms.DiscountedLSVI, 100),
    "sparse_lsvi": (algorithms.SparseLSVI, 200),
    "sparse_discounted": (algorithms.SparseDiscountedLSVI, 200),
    "grown_lsvi": (algorithms.GrownLSVI, 200),
    "poem": (algorithms.POEM, 600),
    "poem_published": (algorithms.PublishedPOEM, 3000),
    "lasso_fqi": (algorithms.LassoFQI, 800),
    "epoch_lasso": (algorithms.EpochLasso, 800),
    "pcid": (algorithms.PCID, 600),
    "olive": (partial(algorithms.OLIVE, sparsity=1), 4000),
    "fit_offline": (None, 800),
}
CHANGES = {
    "offset": {"offset": 100.0},
    "negative offset": {"offset": -100.0},
    "large rewards": {"scale": 1e4},
    "small rewards": {"scale": 1e-4},
    "rescaled columns": {"columns": np.diag([1e-3, 1e3, 1, 30])},
    "permuted columns": {"columns": np.eye(4)[:, [2, 0, 3, 1]]},
    "constant and duplicated columns": {
        "columns": np.c_[np.ones(4), np.eye(4), np.zeros(4), np.eye(4)]
    },
    "relabelled actions": {"labels": [2, 0, 1]},
}
# These two are told the size of the weights, in the units of the rewards and of the columns.
TOLD_THE_UNITS = ("poem_published", "olive")


class Lock(gymnasium.Env):
    """State s < 3 leads on by action s, and otherwise to state 3. Opening the lock pays 1."""

    action_space = Discrete(ACTIONS)

    def __init__(self, offset=0.0, scale=1.0, columns=None, labels=(0, 1, 2)):
        self.offset, self.scale, self.labels = offset, scale, labels
        self.columns = np.float32(np.eye(STATES) if columns is None else columns)
        self.observation_space = Box(-np.inf, np.inf, self.columns.shape[1:])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.columns[0], {}

    def step(self, action):
        right = self.labels[action] == self.state
        opened, self.time = right and self.state == 2, self.time + 1
        self.state = self.state + 1 if right else 3
        reward = self.offset + self.scale * opened
        return self.columns[self.state], reward, self.time == HORIZON, False, {}


def learned(name, env, features=None):
    algorithm, episodes = LEARNERS[name]
    features = features or Identity(env.spec.observation)
    if algorithm is None:
        uniform = algorithms.POEM(env, features, episodes).policy
        return algorithms.fit_offline(algorithms.collect(env, uniform, episodes), features).policy
    return algorithm(env, features, episodes).learn()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (name, change)
        for name in LEARNERS
        for change in CHANGES
        if name not in TOLD_THE_UNITS or change.split()[0] in ("permuted", "relabelled", "constant")
    ],
)
def test_the_result_survives(name, change):
    options = CHANGES[change]
    env = GymEnvironment(Lock, options, HORIZON)
    value = mean_return(env, learned(name, env), 20) - HORIZON * options.get("offset", 0)
    assert value == pytest.approx(options.get("scale", 1))


class Guarded(Lock):
    """A fourth action would pay 5, but it is never legal. One more is barred at random."""

    action_space = Discrete(ACTIONS + 1)

    def __init__(self, inside):
        super().__init__(offset=-1.0)
        self.inside = inside
        if inside:
            parts = {"action_mask": MultiBinary(ACTIONS + 1), "seen": self.observation_space}
            self.observation_space = Dict(parts)

    def shown(self, observation):
        self.mask = np.int8([1, 1, 1, 0])
        self.mask[(self.state + self.np_random.integers(1, ACTIONS)) % ACTIONS] = 0
        if self.inside:
            return {"action_mask": self.mask, "seen": observation}, {}
        return observation, {"action_mask": self.mask}

    def reset(self, **options):
        return self.shown(super().reset(**options)[0])

    def step(self, action):
        assert self.mask[action], "An illegal action was played."
        observation, *outcome, _ = super().step(action)
        observation, info = self.shown(observation)
        return observation, *outcome, info


@pytest.mark.parametrize("name", LEARNERS)
def test_no_illegal_action_is_played(name):
    env = GymEnvironment(Guarded, {"inside": False}, HORIZON, action_mask=True)
    value = mean_return(env, learned(name, env), 20)
    assert value == 1 - HORIZON or name == "olive"  # Its class has no negative values.


@pytest.mark.parametrize("features", [OneHot, Identity])
@pytest.mark.parametrize("algorithm", [algorithms.LSVIUCB, algorithms.DiscountedLSVI])
def test_an_action_enters_a_maximum_only_where_it_is_legal(algorithm, features):
    class Sometimes(gymnasium.Env):
        """At the second step action 1 pays 1, and is legal one time in four."""

        observation_space = Discrete(2) if features is OneHot else Box(0, 1, (1,))
        action_space = Discrete(2)

        def shown(self):
            return self.time % 2 if features is OneHot else np.float32([self.time % 2])

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return self.shown(), {"action_mask": np.ones(2, bool)}

        def step(self, action):
            self.time += 1
            mask = np.array([True, self.np_random.random() < 0.25])
            done = self.time == 2
            return self.shown(), float(done and action), done, False, {"action_mask": mask}

    env = GymEnvironment(Sometimes, horizon=2, action_mask=True)
    policy = algorithm(env, features(env.spec.observation), 600).learn()
    start = torch.zeros(1, 1, dtype=env.spec.observation.dtype)
    assert float(policy.action_values(start, 0).max()) == pytest.approx(0.25, abs=0.1)


def test_act_obeys_a_mask_that_is_given_or_inside_the_observation(tmp_path):
    env = GymEnvironment(Guarded, {"inside": True}, HORIZON, action_mask=True)
    save_policy(learned("lsvi_ucb", env), tmp_path)
    policy, seen = load_policy(tmp_path), np.eye(STATES, dtype=np.float32)[[0, 0]]
    masks = np.int8([[1, 1, 0, 0], [0, 0, 1, 0]])
    assert policy.act({"seen": seen, "action_mask": masks}, 0).tolist() == [0, 2]
    assert policy.act({"seen": seen}, 0, masks.tolist()).tolist() == [0, 2]
    with pytest.raises(InputError, match="learned with an action mask"):
        policy.act({"seen": seen}, 0)
    with pytest.raises(InputError, match=r"shape \[2, 4\]"):
        policy.act({"seen": seen}, 0, mask=[1, 0])


ONLINE = [name for name, (algorithm, _) in LEARNERS.items() if algorithm]


@pytest.mark.parametrize("name", ONLINE)
def test_steps_are_a_hard_cap(name):
    env, (algorithm, episodes) = GymEnvironment(Lock, horizon=HORIZON), LEARNERS[name]
    steps = HORIZON * episodes + 1
    learner = algorithm(env, Identity(env.spec.observation), steps=steps)
    assert mean_return(env, learner.learn(), 20) == 1 and learner.sampler.steps <= steps


@pytest.mark.parametrize("algorithm", [algorithms.LSVIUCB, algorithms.DiscountedLSVI])
def test_short_episodes_use_up_the_steps_unless_the_episodes_run_out_first(algorithm):
    env = GymEnvironment("FrozenLake-v1", horizon=50)
    learner, both = (algorithm(env, OneHot(env.spec.observation), n, steps=1000) for n in (None, 9))
    learner.learn(), both.learn()
    assert 950 < learner.sampler.steps <= 1000
    assert both.sampler.episodes == 9


def test_only_a_learner_with_one_head_does_without_a_horizon():
    env = GymEnvironment("CliffWalking-v1")
    learner = algorithms.DiscountedLSVI(env, OneHot(env.spec.observation), steps=3000)
    assert mean_return(env, learner.learn(), 1) == -13 and learner.sampler.steps == 3000
    with pytest.raises(InputError, match="horizon is needed"):
        algorithms.LSVIUCB(env, OneHot(env.spec.observation), steps=3000)


@pytest.mark.parametrize("name", ONLINE)
def test_a_policy_does_not_change_when_its_featurizer_does(name):
    env = GymEnvironment(Lock, horizon=HORIZON)
    features = Fourier(env.spec.observation, 4)
    policy = learned(name, env, features)
    before = copy.deepcopy(policy.state_dict())
    for tensor in features.buffers():
        tensor.zero_()
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ONLINE)
def test_the_policy_is_uniform_before_the_first_episode(name):
    env, (algorithm, episodes) = GymEnvironment(Lock, horizon=HORIZON), LEARNERS[name]
    learner = algorithm(env, Identity(env.spec.observation), episodes)
    for policy in learner.policy, learner.draft_policy:
        assert np.bincount(policy.act(np.eye(STATES)[[0] * 900], 0)).min() > 250


@pytest.mark.parametrize("name", ["lsvi_ucb", "sparse_lsvi", "poem", "lasso_fqi", "pcid"])
def test_only_a_run_that_saw_no_reward_is_warned_about(name):
    for scale in 0, 1:
        env, (algorithm, episodes) = GymEnvironment(Lock, {"scale": scale}, HORIZON), LEARNERS[name]
        learner = algorithm(env, Identity(env.spec.observation), episodes)
        learner.learn()
        assert ["Every reward was 0" in each for each in learner.warnings()] == [True] * (not scale)


@pytest.mark.parametrize("algorithm", [algorithms.LSVIUCB, algorithms.DiscountedLSVI])
def test_an_empty_subclass_gives_the_same_run(algorithm):
    class Mine(OneHot):
        pass

    env, states = GymEnvironment("FrozenLake-v1", horizon=10), torch.arange(16)[:, None]
    policies = [algorithm(env, kind(env.spec.observation), 30).learn() for kind in (OneHot, Mine)]
    assert torch.equal(*(policy.action_values(states, 0) for policy in policies))


@pytest.mark.parametrize("options", [{"discount": 1}, {"beta": -1}, {"growth": -1}, {"steps": 0}])
def test_a_refusal_leaves_the_featurizer_as_it_was(options):
    env = GymEnvironment(Lock, horizon=HORIZON)
    encoder = Softmax(env.spec.observation, HORIZON)
    with pytest.raises(InputError):
        algorithms.DiscountedLSVI(env, encoder, 10, **options)
    assert len(encoder.nets) == HORIZON


@pytest.mark.parametrize(
    "name", [x for x in LEARNERS if "lsvi" in x or x.endswith(("ted", "line"))]
)
def test_a_policy_holds_a_public_head_that_was_fitted(name, monkeypatch):
    fitted, fit = [], LSVIHead.fit

    def noted(head, *arguments, **keywords):
        fitted.append(head)
        return fit(head, *arguments, **keywords)

    monkeypatch.setattr(LSVIHead, "fit", noted)
    policy = learned(name, GymEnvironment(Lock, horizon=HORIZON))
    assert fitted and isinstance(policy.head, LSVIHead) and policy.head in policy.modules()
