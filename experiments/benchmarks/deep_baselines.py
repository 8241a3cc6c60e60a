"""What do deep agents, with their published settings, earn on the tasks of `auto`?

With `--selected`, the agent sees only the inputs that `select_inputs` keeps from 20 uniform
episodes, whose steps count against its budget.
"""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit, TransformObservation
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from experiments.benchmarks.deep_agents import EVALUATION_SEED, evaluate, parser, row
from experiments.benchmarks.lsvi_dqn import SETTINGS as MOUNTAIN_CAR
from experiments.benchmarks.tasks import make
from torchlmdp.algorithms import collect, select_inputs
from torchlmdp.envs import GymEnvironment
from torchlmdp.policies import UniformPolicy


class Convolution(BaseFeaturesExtractor):
    """The first layer of MinAtar's network."""

    def __init__(self, space):
        super().__init__(space, 16 * 8 * 8)
        self.layer = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, observations):
        return self.layer(observations.permute(0, 3, 1, 2)).relu().flatten(1)


# From RL Baselines3 Zoo's hyperparams/ppo.yml.
CARTPOLE = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": lambda left: 1e-3 * max(left, 0),
    "clip_range": lambda left: 0.2 * max(left, 0),
}
MINIGRID = {"n_steps": 128, "batch_size": 64, "n_epochs": 10, "learning_rate": 2.5e-4}
# From MinAtar's examples/dqn.py.
MINATAR = {
    "learning_rate": 2.5e-4,
    "buffer_size": 100_000,
    "learning_starts": 5000,
    "batch_size": 32,
    "train_freq": 1,
    "target_update_interval": 1000,
    "exploration_fraction": 1.0,
    "exploration_final_eps": 0.1,
    "max_grad_norm": np.inf,
    "policy_kwargs": {
        "features_extractor_class": Convolution,
        "net_arch": [128],
        "optimizer_class": torch.optim.RMSprop,
        "optimizer_kwargs": {"alpha": 0.95, "centered": True, "eps": 0.01},
    },
}
# The agent, its settings, and the steps that `auto` takes.
AGENTS = {
    "mountain_car": (DQN, MOUNTAIN_CAR, 17_000),
    "cartpole": (PPO, CARTPOLE, 80_000),
    "empty": (PPO, MINIGRID, 15_000),
    "door_key_5": (PPO, MINIGRID, 25_000),
    "door_key_6": (PPO, MINIGRID, 100_000),
    "breakout": (DQN, MINATAR, 100_000),
    "space_invaders": (DQN, MINATAR, 100_000),
}


def prepared(name, seed, columns):
    env, settings = make(name, seed), AGENTS[name][1]
    if settings is MINIGRID:
        from minigrid.wrappers import FlatObsWrapper

        return FlatObsWrapper(env)
    if columns is None:
        return TimeLimit(env, 1000)
    return TransformObservation(env, lambda x: x[columns], Box(-np.inf, np.inf, (len(columns),)))


def learn(name, seed, steps, selected):
    """The model, and environments that it has not seen."""
    (agent, settings, _), columns = AGENTS[name], None
    if selected:
        env = GymEnvironment(lambda: make(name, seed))
        data = collect(env, UniformPolicy(env.spec), 20, seed)
        columns, steps = select_inputs(data).columns, steps - len(data)

    def copies(count, first):
        return make_vec_env(lambda: prepared(name, seed, columns), count, first)

    venv, unseen = copies(8 if agent is PPO else 1, seed), copies(10, EVALUATION_SEED + seed)
    if settings is MINIGRID:
        venv, unseen = VecNormalize(venv), VecNormalize(unseen, training=False)
        unseen.obs_rms = venv.obs_rms
    return agent("MlpPolicy", venv, seed=seed, device="cpu", **settings).learn(steps), unseen


def main():
    options = parser(__doc__, None)
    options.add_argument("names", nargs="+", choices=AGENTS)
    options.add_argument("--selected", action="store_true")
    args = options.parse_args()
    gymnasium.logger.min_level = gymnasium.logger.ERROR
    torch.set_flush_denormal(True)
    for name in args.names:
        for seed in args.seeds[: 1 if args.quick else 3]:
            steps = 5100 if args.quick else args.steps or AGENTS[name][2]
            with row(task=name, seed=seed, steps=steps, selected=args.selected) as result:
                model, unseen = learn(name, seed, steps, args.selected)
                for acting, greedy in {"greedy": True, "sampled": False}.items():
                    result[acting] = evaluate(model, unseen, 30, greedy)[0].mean()


if __name__ == "__main__":
    main()
