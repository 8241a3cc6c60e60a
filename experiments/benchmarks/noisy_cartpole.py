"""Does a group penalty close 100 noise inputs added to CartPole, at no cost in PPO's return?"""

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from experiments.benchmarks.deep_agents import EVALUATION_SEED, SETTINGS, evaluate, parser, row
from torchlmdp.features import Gate, GroupLasso, GroupMCP, Identity
from torchlmdp.integrations.sb3 import EncoderExtractor, GroupPenaltyCallback

NOISE = 100
# A Lasso weak enough to spare the true inputs brings the others near zero, where noisy gradients
# keep reopening them. The MCP acts only there, and holds them shut.
PENALTIES = GroupLasso(0.006), GroupMCP(0.06, knee=0.1)


class NoisyInputs(gymnasium.ObservationWrapper):
    """Appends fresh N(0, 1) inputs to each observation."""

    def __init__(self, env):
        super().__init__(env)
        size = env.observation_space.shape[0] + NOISE
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,))

    def observation(self, observation):
        return np.append(observation, self.np_random.standard_normal(NOISE, np.float32))


def noisy_cartpole(copies, seed):
    return make_vec_env("CartPole-v1", copies, seed, wrapper_class=NoisyInputs)


def main():
    args = parser(__doc__, 100_000, ["penalty", "plain"]).parse_args()
    seeds, steps, episodes = ([0], 1024, 10) if args.quick else (args.seeds, args.steps, 20)
    for seed in seeds:
        for agent in args.agents:
            with row(seed=seed, agent=agent, steps=steps) as result:
                venv, gated, penalties = VecNormalize(noisy_cartpole(8, seed)), {}, []
                if agent == "penalty":
                    gate = {"encoder": Gate(Identity(venv.observation_space))}
                    gated = {
                        "features_extractor_class": EncoderExtractor,
                        "features_extractor_kwargs": gate,
                    }
                    penalties = [GroupPenaltyCallback(penalty) for penalty in PENALTIES]
                model = PPO("MlpPolicy", venv, seed=seed, policy_kwargs=gated, **SETTINGS)
                model.learn(steps, penalties)
                unseen = VecNormalize(noisy_cartpole(10, EVALUATION_SEED + seed), training=False)
                unseen.obs_rms = venv.obs_rms
                result["return"] = evaluate(model, unseen, episodes)[0].mean()
                if penalties:
                    surviving = penalties[0].surviving()
                    noise = int((surviving >= 4).sum())
                    result["true_inputs_open"] = len(surviving) - noise
                    result["noise_inputs_zero"] = NOISE - noise


if __name__ == "__main__":
    main()
