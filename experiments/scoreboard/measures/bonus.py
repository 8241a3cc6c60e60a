"""Stable-Baselines3's PPO with the library's parts around it."""

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from experiments.common import EVALUATION_SEED
from torchlmdp.integrations.sb3 import VecEllipticalBonus


def mountain_car(seed, steps, bonus):
    """PPO with the bonus wrapper, or else with normalised observations and rewards."""

    def copies(first_seed):
        return make_vec_env(lambda: gymnasium.make("MountainCar-v0"), 8, first_seed)

    played, unseen = copies(seed), copies(EVALUATION_SEED + seed)
    if bonus:
        played = VecEllipticalBonus(played, seed=seed)
    else:
        played, unseen = VecNormalize(played), VecNormalize(unseen, training=False)
        unseen.obs_rms = played.obs_rms
    model = PPO("MlpPolicy", played, n_steps=128, batch_size=256, seed=seed).learn(steps)
    return {"return": evaluate_policy(model, unseen, 24)[0]}
