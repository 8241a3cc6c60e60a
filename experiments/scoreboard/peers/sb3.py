"""Stable-Baselines3's agents with their published settings, on normalised float32 inputs.

Every run is set up for the agent's own budget and stopped at ours, so that its schedules of
exploration and learning rate keep their published lengths in steps.
"""

import time
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import DtypeObservation
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from experiments.common import EVALUATION_SEED

TRIAL_STEPS = 5000


class MinAtarConvolution(BaseFeaturesExtractor):
    """The first layer of MinAtar's network."""

    def __init__(self, space):
        super().__init__(space, 16 * 8 * 8)
        self.layer = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, observations):
        return self.layer(observations.permute(0, 3, 1, 2)).relu().flatten(1)


class Settings(NamedTuple):
    agent: type
    steps: int  # The budget that the options were tuned for.
    options: dict
    copies: int = 1
    normalize_inputs: bool = True
    normalize_rewards: bool = False


# From the hyperparams folder of RL Baselines3 Zoo, but for the last: MinAtar's examples/dqn.py.
SETTINGS = {
    "cartpole": Settings(
        PPO,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": LinearSchedule(1e-3, 0, 1),
            "clip_range": LinearSchedule(0.2, 0, 1),
        },
        copies=8,
    ),
    "minigrid": Settings(
        PPO,
        100_000,
        {"n_steps": 128, "batch_size": 64, "n_epochs": 10, "learning_rate": 2.5e-4},
        copies=8,
        normalize_rewards=True,
    ),
    "mountain_car": Settings(
        DQN,
        120_000,
        {
            "learning_rate": 4e-3,
            "batch_size": 128,
            "buffer_size": 10_000,
            "learning_starts": 1000,
            "gamma": 0.98,
            "target_update_interval": 600,
            "train_freq": 16,
            "gradient_steps": 8,
            "exploration_fraction": 0.2,
            "exploration_final_eps": 0.07,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "lunar_lander": Settings(
        DQN,
        100_000,
        {
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "target_update_interval": 250,
            "train_freq": 4,
            "gradient_steps": -1,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "pendulum": Settings(SAC, 20_000, {"learning_rate": 1e-3}),
    "car_continuous": Settings(
        SAC,
        50_000,
        {
            "buffer_size": 50_000,
            "batch_size": 512,
            "learning_starts": 0,
            "ent_coef": 0.1,
            "gamma": 0.9999,
            "tau": 0.01,
            "train_freq": 32,
            "gradient_steps": 32,
            "use_sde": True,
            "policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64]},
        },
        normalize_inputs=False,
    ),
    "mujoco": Settings(SAC, 1_000_000, {"learning_starts": 10_000}),
    "minatar": Settings(
        DQN,
        5_000_000,
        {
            "learning_rate": 2.5e-4,
            "buffer_size": 100_000,
            "learning_starts": 5000,
            "batch_size": 32,
            "train_freq": 1,
            "target_update_interval": 1000,
            "exploration_fraction": 100_000 / 5_000_000,
            "exploration_final_eps": 0.1,
            "max_grad_norm": np.inf,
            "policy_kwargs": {
                "features_extractor_class": MinAtarConvolution,
                "net_arch": [128],
                "optimizer_class": torch.optim.RMSprop,
                "optimizer_kwargs": {"alpha": 0.95, "centered": True, "eps": 0.01},
            },
        },
        normalize_inputs=False,
    ),
}


class Until(BaseCallback):
    """Asks `finished(steps)` between rollouts, so that every step played is also learned from."""

    def __init__(self, finished):
        super().__init__()
        self.finished, self.going = finished, True

    def _on_rollout_start(self):
        self.going = not self.finished(self.model.num_timesteps)

    def _on_step(self):
        return self.going


def make(task, **kwargs):
    env = gymnasium.make(task, disable_env_checker=True, **kwargs)
    if task.startswith("minigrid:"):
        from minigrid.wrappers import FlatObsWrapper

        env = FlatObsWrapper(env)
    # The buffers take the space's dtype, and would store normalised inputs as bytes.
    return DtypeObservation(env, np.float32)


class Trainer:
    """An agent, and environments for evaluating it that it never learns from."""

    def __init__(self, seed, settings, task, evaluations, **kwargs):
        torch.distributions.Distribution.set_default_validate_args(False)  # It only costs time.
        self.settings, self.evaluations = SETTINGS[settings], evaluations

        def copies(count, first_seed, training):
            return VecNormalize(
                make_vec_env(lambda: make(task, **kwargs), count, first_seed),
                training=training,
                norm_obs=self.settings.normalize_inputs,
                norm_reward=self.settings.normalize_rewards,
            )

        played = copies(self.settings.copies, seed, True)
        self.unseen = copies(min(evaluations, 10), EVALUATION_SEED + seed, False)
        if self.settings.normalize_inputs:
            self.unseen.obs_rms = played.obs_rms
        options = self.settings.options
        self.model = self.settings.agent("MlpPolicy", played, seed=seed, device="cpu", **options)

    def learn(self, finished):
        torch.set_flush_denormal(True)  # Adam's tiny moments would slow it down severalfold.
        try:
            self.model.learn(self.settings.steps, Until(finished))
        finally:
            torch.set_flush_denormal(False)

    def mean_return(self):
        """Of greedy actions or, for PPO, of sampled ones if those do better."""
        ways = [True, False] if self.settings.agent is PPO else [True]
        return max(
            evaluate_policy(self.model, self.unseen, self.evaluations, deterministic=greedy)[0]
            for greedy in ways
        )


def learn(seed, settings, task, steps, laid_out, evaluations=30):
    trainer = Trainer(seed, settings, task, evaluations, **({"layout": seed} if laid_out else {}))
    started = time.process_time()
    trainer.learn(lambda played: played >= steps)
    return {"seconds": time.process_time() - started, "return": trainer.mean_return()}


def solve(seed, settings, task, bar, steps=np.inf, evaluations=20):
    """Learn until the return reaches `bar`, which is tried every few thousand steps.

    Among many trials one passes by luck, so two more must confirm it. The return that is reported
    comes from further episodes.
    """
    trainer = Trainer(seed, settings, task, evaluations)
    next_trial = TRIAL_STEPS

    def finished(played):
        nonlocal next_trial
        if played < next_trial:
            return played >= steps
        next_trial += TRIAL_STEPS
        return all(trainer.mean_return() >= bar for _ in range(3))

    trainer.learn(finished)
    return {"return": trainer.mean_return(), "steps": trainer.model.num_timesteps}
