"""What does the bonus wrapper cost, with 64 features and 8 environments, beside PPO's own time?

The wrapper is timed inside one training run, so both shares see the same load on the machine.
"""

import time

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from experiments.benchmarks.deep_agents import SETTINGS, parser, row
from torchlmdp.integrations.sb3 import VecEllipticalBonus


class Timed(VecEnvWrapper):
    """Adds up the CPU seconds that steps take, in everything that it wraps."""

    seconds = 0.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        started = time.process_time()
        outcome = self.venv.step_wait()
        self.seconds += time.process_time() - started
        return outcome


def main():
    args = parser(__doc__, steps=16_384).parse_args()
    for name, settings in {"defaults": {}, "light": SETTINGS}.items():
        for episodic in True, False:
            with row(ppo=name, episodic=episodic) as result:
                shares, micros = [], []
                for seed in [0] if args.quick else args.seeds:
                    inside = Timed(make_vec_env("MountainCar-v0", 8, seed))
                    outside = Timed(VecEllipticalBonus(inside, episodic=episodic, seed=seed))
                    brief = {"n_steps": 32} if args.quick else {}
                    model = PPO("MlpPolicy", outside, seed=seed, **settings | brief)
                    started = time.process_time()
                    model.learn(256 if args.quick else args.steps)
                    bonus = outside.seconds - inside.seconds
                    shares.append(bonus / (time.process_time() - started - bonus))
                    micros.append(1e6 * bonus * 8 / model.num_timesteps)
                result |= {"mean_share": sum(shares) / len(shares), "worst_share": max(shares)}
                result["microseconds_a_step"] = round(sum(micros) / len(micros))


if __name__ == "__main__":
    main()
