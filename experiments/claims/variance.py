"""Variance weighting pays: LSVI-UCB++ beside LSVI-UCB, where some actions are far noisier."""

import numpy as np
import torch
from gymnasium.spaces import Box

from experiments.claims.study import Study, log_axes
from torchlmdp.algorithms import LSVIUCB, LSVIUCBPlusPlus
from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.tabular import TabularModel
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features import PerAction

ALGORITHMS = {"LSVI-UCB": LSVIUCB, "LSVI-UCB++": LSVIUCBPlusPlus}
BETAS = 0.1, 0.3, 1.0, 3.0
STATES, ACTIONS, RANK, HORIZON = 50, 4, 8, 3


class UnevenNoise(LatentEnvironment):
    """A linear MDP whose rewards have Gaussian noise: 1 for odd actions, and `quiet` for even ones.

    All actions share their weights, so the quiet ones could teach about the loud ones.
    """

    def __init__(self, quiet, seed):
        random = np.random.default_rng(seed)
        features = random.dirichlet(np.full(RANK, 0.2), (HORIZON, STATES, ACTIONS))
        # The last two features say if the action is loud, which makes the variance linear too.
        loudness = np.broadcast_to(np.eye(2)[np.arange(ACTIONS) % 2], (*features.shape[:3], 2))
        self._features = torch.tensor(np.concatenate([features, loudness], -1)).float()
        transitions = features @ random.dirichlet(np.full(STATES, 0.3), (HORIZON, 1, RANK))
        rewards = (features * random.random((HORIZON, 1, 1, RANK))).sum(-1)
        model = TabularModel(
            *map(torch.tensor, (transitions, rewards, np.full(STATES, 1 / STATES)))
        )
        super().__init__(model, Box(0, 1, (ACTIONS, RANK + 2)))
        self._spreads = torch.tensor([quiet, 1.0])

    def _emit(self, states, step):
        return self._features[step, states]

    def _outcomes(self, actions):
        distribution, rewards = super()._outcomes(actions)
        noise = torch.randn(len(actions), generator=self._generator)
        return distribution, rewards + self._spreads[actions % 2] * noise

    # The noise has a mean of 0, so the model's truth still holds.
    optimal_return = LatentEnvironment.optimal_return
    best_reach = LatentEnvironment.best_reach
    latent_states = LatentEnvironment.latent_states
    optimal_action_values = LatentEnvironment.optimal_action_values


def run(name, beta, quiet, episodes, seed):
    monitor = Monitor(UnevenNoise(quiet, seed))
    ALGORITHMS[name](
        monitor, PerAction(monitor.spec.observation), episodes, seed, beta=beta
    ).learn()
    return {"regret": monitor.regret()}


def main(arguments=None):
    study = Study("variance", __doc__, arguments, seeds=10)
    ratios, episodes = ((1, 10), 6) if study.quick else ((1, 3, 10, 30), 3000)
    (axes,) = study.panels(1)
    log_axes(
        axes,
        "",
        "loud noise over quiet noise",
        f"regret over {episodes:,} episodes",
        ratios,
        "linear",
    )
    for name in ALGORITHMS:
        beta = study.best(
            BETAS, lambda beta, name=name: study.mean("regret", run, name, beta, 0.1, episodes)
        )
        points = {
            each: study.mean("regret", run, name, beta, 1 / each, episodes) for each in ratios
        }
        study.plot(axes, f"{name}, β = {beta:g}", points)
    axes.set_ylim(bottom=0)
    return study.save()


if __name__ == "__main__":
    main()
