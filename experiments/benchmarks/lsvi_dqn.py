"""How many steps and seconds does Stable-Baselines3's DQN need on MountainCar-v0?"""

import argparse
import time

import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

# The tuned settings of RL Baselines3 Zoo, hyperparams/dqn.yml.
STEPS = 120_000
SETTINGS = {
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
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    steps, episodes = (1200, 1) if args.quick else (STEPS, 20)
    model = DQN("MlpPolicy", "MountainCar-v0", seed=args.seed, device="cpu", **SETTINGS)
    env, started = Monitor(gymnasium.make("MountainCar-v0")), time.process_time()
    env.reset(seed=args.seed)

    def report(*_):
        nonlocal started
        if model.num_timesteps % (steps // 12) == 0:
            paused = time.process_time()
            mean, _ = evaluate_policy(model, env, episodes)
            print(
                f"{model.num_timesteps} steps, {paused - started:.0f} CPU s: {mean:.1f}", flush=True
            )
            started += time.process_time() - paused
        return True

    model.learn(steps, callback=report)


if __name__ == "__main__":
    main()
