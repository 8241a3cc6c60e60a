"""Tasks whose every policy has an exact value, and quick logs of them."""

import functools
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from scipy.sparse import csr_array

from torchlmdp.algorithms import LoggedData
from torchlmdp.envs import EnvSpec, ObservationSpec
from torchlmdp.features import Encoder
from torchlmdp.policies import Policy


class Task:
    """`moves` and `rewards` are [S, A, S]. An episode stops at the states `ends`, or on time."""

    def __init__(self, moves, rewards, start, ends, horizon):
        self.moves, self.rewards, self.start, self.ends = moves, rewards, start, ends
        self.horizon, (self.states, self.actions, _) = horizon, moves.shape
        self.space = spaces.Discrete(self.states)
        self.spec = EnvSpec(ObservationSpec.of(self.space), self.actions, horizon)
        self._means, self._cumulative = (
            (moves * rewards).sum(2),
            _cumulative(moves.reshape(-1, self.states)),
        )
        self._onward = csr_array((moves * ~ends).reshape(-1, self.states))

    def value(self, probabilities, discount=1.0, steps=None):
        """The return of the policy `probabilities(step)` [S, A], or of the best one for None."""
        self.last_values, values = None, np.zeros(self.states)
        for step in reversed(range(steps or self.horizon)):
            later = self._onward @ values
            self.last_values = self._means + discount * later.reshape(self._means.shape)
            if probabilities is None:
                values = self.last_values.max(1)
            else:
                values = (self.last_values * probabilities(step)).sum(1)
        return float(self.start @ values)

    def best(self):
        """[S, A]: the optimal policy's first rule."""
        self.value(None)
        return np.eye(self.actions)[self.last_values.argmax(1)]

    def worth(self, policy, observations=None):
        """The return of a greedy policy that sees each state as its row of `observations`."""
        seen = np.arange(self.states) if observations is None else observations

        def probabilities(step):
            values = policy.action_values(seen, step).numpy()
            best = values == values.max(1, keepdims=True)
            return best / best.sum(1, keepdims=True)

        return self.value(probabilities)

    def rows(self, probabilities, episodes, seed):
        """The steps, states, actions and arrivals of episodes played with `probabilities`."""
        random, rows = np.random.default_rng(seed), []
        choices = _cumulative(probabilities)
        episode_ids, states = (
            np.arange(episodes),
            random.choice(self.states, episodes, p=self.start),
        )
        for step in range(self.horizon):
            actions = _draw(choices, states, random)
            arrivals = _draw(self._cumulative, states * self.actions + actions, random)
            rows.append(np.stack([episode_ids, episode_ids * 0 + step, states, actions, arrivals]))
            going = ~self.ends[arrivals]
            episode_ids, states = episode_ids[going], arrivals[going]
        rows = np.concatenate(rows, 1)
        return rows[1:, rows[0].argsort(stable=True)]

    def log(self, probabilities, episodes, seed, observations=None, propensities=True):
        steps, states, actions, arrivals = self.rows(probabilities, episodes, seed)
        seen = np.arange(self.states) if observations is None else observations
        return LoggedData(
            seen[states],
            actions,
            self.rewards[states, actions, arrivals],
            seen[arrivals],
            self.ends[arrivals],
            steps == self.horizon - 1,
            propensities=probabilities[states, actions] if propensities else None,
            horizon=self.horizon,
        )


def _cumulative(probabilities):
    """Row i's cumulative probabilities, plus i, so that one search draws from many rows."""
    sums = probabilities.cumsum(1)
    return sums / sums[:, -1:].clip(1e-300) + np.arange(len(probabilities))[:, None]


def _draw(cumulative, rows, random):
    return (
        cumulative.ravel().searchsorted(rows + 1 - random.random(len(rows))) % cumulative.shape[1]
    )


class Tabled(Policy):
    """Takes each action with `probabilities` [S, A]."""

    def __init__(self, spec, probabilities):
        super().__init__(spec)
        self.probabilities = torch.as_tensor(probabilities)

    def forward(self, observations, step, generator, state, legal=None):
        cumulative = self.probabilities.cumsum(1)[observations[:, 0].long()]
        draws = torch.rand(len(cumulative), 1, generator=generator) * cumulative[:, -1:]
        return (cumulative <= draws).sum(1)


class Lookup(Encoder):
    """Each state's row of `table`."""

    def __init__(self, table):
        super().__init__(table.shape[1])
        self.register_buffer("table", torch.as_tensor(table).float())

    def forward(self, observations, step=0):
        return self.table[observations[..., 0].long()]


def frozen_lake():
    """Gymnasium's slippery 4 × 4 lake, with its limit of 100 steps."""
    lake = gymnasium.make("FrozenLake-v1").unwrapped
    moves, rewards = np.zeros((2, 16, 4, 16))
    for state, by_action in lake.P.items():
        for action, outcomes in by_action.items():
            for probability, arrival, reward, _ in outcomes:
                moves[state, action, arrival] += probability
                rewards[state, action, arrival] = reward
    return Task(
        moves, rewards, lake.initial_state_distrib, np.isin(lake.desc.ravel(), [b"H", b"G"]), 100
    )


def mixed(probabilities, share):
    """The policy `probabilities`, with a uniform action in a `share` of the steps."""
    return (1 - share) * probabilities + share / probabilities.shape[1]


@functools.cache
def sepsis(horizon=500):
    """ICU-Sepsis, with the clinicians' policy [S, A] and each state's 47 vital signs."""
    # Importing the package would need the old Gym.
    folder = Path(find_spec("icu_sepsis").submodule_search_locations[0])
    tables = np.load(folder / "envs/assets/dynamics.npz")
    task = Task(tables["tx_mat"], tables["r_mat"], tables["d_0"], np.arange(716) >= 713, horizon)
    return task, tables["expert_policy"], tables["state_cluster_centers"]


def low_rank(states=300, actions=3, rank=8, horizon=10, seed=0):
    """A linear MDP with dense state features [S, rank], which are also returned."""
    random = np.random.default_rng(seed)
    features = random.dirichlet(np.full(rank, 0.3), states)
    leads = random.dirichlet(np.full(rank, 0.3), (rank, actions)) @ (features / features.sum(0)).T
    moves = np.einsum("sk,kat->sat", features, leads)
    rewards = (features @ random.random((rank, actions)))[..., None] + features @ random.normal(
        size=rank
    )
    return Task(
        moves, rewards, np.full(states, 1 / states), np.zeros(states, bool), horizon
    ), features
