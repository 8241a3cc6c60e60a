"""Does DQN open a diabolical lock with H = 10 once covers have filled its replay buffer?

Both agents get the same number of episodes. The fed one spends some on POEM's covers, and some on
rolling in with them.
"""

from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from experiments.benchmarks.deep_agents import EVALUATION_SEED, evaluate, parser, row
from torchlmdp.algorithms import POEM, collect
from torchlmdp.envs import DiabolicalLock
from torchlmdp.features import Identity
from torchlmdp.integrations.sb3 import fill_replay_buffer

HORIZON = 10
SETTINGS = {
    "learning_rate": 1e-3,
    "batch_size": 128,
    "train_freq": 1,
    "target_update_interval": 1000,
    "buffer_size": 200_000,
}


def train(seed, episodes, cover_episodes, roll_ins):
    """DQN after `episodes` episodes in all. With no `cover_episodes` it is the plain agent."""
    lock = {"horizon": HORIZON, "seed": seed}
    venv = make_vec_env("torchlmdp/DiabolicalLock-v0", 8, seed, env_kwargs=lock)
    model = DQN("MlpPolicy", venv, seed=seed, **SETTINGS)
    if cover_episodes:
        env = DiabolicalLock(**lock)
        poem = POEM(env, Identity(env.spec.observation), cover_episodes, seed)
        poem.explore()
        for step in range(HORIZON):
            data = collect(env, poem.cover(step), roll_ins, seed * HORIZON + step)
            fill_replay_buffer(model, data)
        episodes -= cover_episodes + HORIZON * roll_ins
    return model.learn(episodes * HORIZON)


def main():
    args = parser(__doc__, 90_000, ["cover", "plain"]).parse_args()
    episodes, cover_episodes, roll_ins = args.steps // HORIZON, 4000, 200
    if args.quick:
        args.seeds, episodes, cover_episodes, roll_ins = [0], 280, 200, 4
    for seed in args.seeds:
        for agent in args.agents:
            with row(seed=seed, agent=agent, episodes=episodes) as result:
                model = train(seed, episodes, cover_episodes if agent == "cover" else 0, roll_ins)
                lock = {"horizon": HORIZON, "seed": seed}
                unseen = make_vec_env(
                    "torchlmdp/DiabolicalLock-v0", 10, EVALUATION_SEED + seed, env_kwargs=lock
                )
                result["return"] = evaluate(model, unseen, 10 if args.quick else 200)[0].mean()


if __name__ == "__main__":
    main()
