"""Does the bonus let Stable-Baselines3's PPO reach a goal that it otherwise misses?

python -m experiments.benchmarks.ppo_bonus mountain_car
python -m experiments.benchmarks.ppo_bonus minigrid

The third agent has no bonus, and normalises its observations and rewards.
"""

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from experiments.benchmarks.deep_agents import EVALUATION_SEED, SETTINGS, evaluate, parser, row
from torchlmdp.integrations.sb3 import VecEllipticalBonus


def mountain_car():
    return gymnasium.make("MountainCar-v0")


class RememberedViews(gymnasium.Wrapper):
    """Draws each of an episode's views once. The observations are the same, in half the time."""

    def __init__(self, env):
        super().__init__(env)
        self.views, self.draw = {}, env.unwrapped.gen_obs
        env.unwrapped.gen_obs = self.view

    def view(self):
        grid = self.unwrapped
        doors = [grid.grid.get(*room.entryDoorPos).is_open for room in grid.rooms[1:]]
        state = *grid.agent_pos, grid.agent_dir, *doors
        if state not in self.views:
            self.views[state] = self.draw()
        return self.views[state]

    def reset(self, **arguments):
        self.views.clear()
        return self.env.reset(**arguments)


def minigrid():
    """The 7 × 7 view, with each cell's object, colour and state as indicators."""

    def indicators(observation):
        bits = np.zeros((49, 20), np.float32)
        np.put_along_axis(bits, observation["image"].reshape(49, 3) + np.array([0, 11, 17]), 1, 1)
        return bits.ravel()

    space = gymnasium.spaces.Box(0, 1, (49 * 20,))
    name = "minigrid:MiniGrid-MultiRoom-N4-S5-v1"
    env = RememberedViews(gymnasium.make(name, disable_env_checker=True))
    return gymnasium.wrappers.TransformObservation(env, indicators, space)


TASKS = {
    "mountain_car": (mountain_car, {"n_steps": 128, "batch_size": 256}),
    "minigrid": (minigrid, SETTINGS),
}


def main():
    # The most whole rollouts within 300,000 steps.
    options = parser(__doc__, 299_008, ["bonus", "plain", "normalized"])
    options.add_argument("task", choices=TASKS)
    args = options.parse_args()
    seeds, steps, episodes = ([0], 1024, 1) if args.quick else (args.seeds, args.steps, 50)
    make, settings = TASKS[args.task]
    for seed in seeds:
        for agent in args.agents:
            with row(task=args.task, seed=seed, agent=agent, steps=steps) as result:
                venv = make_vec_env(make, 8, seed)
                unseen = make_vec_env(make, min(episodes, 10), EVALUATION_SEED + seed)
                if agent == "bonus":
                    venv = VecEllipticalBonus(venv, seed=seed)
                elif agent == "normalized":
                    venv, unseen = VecNormalize(venv), VecNormalize(unseen, training=False)
                    unseen.obs_rms = venv.obs_rms
                model = PPO("MlpPolicy", venv, seed=seed, **settings).learn(steps)
                for acting, greedy in {"sampled": False, "greedy": True}.items():
                    returns, lengths = evaluate(model, unseen, episodes, greedy)
                    reached = returns > 0 if args.task == "minigrid" else lengths < 200
                    result |= {f"{acting}_goal": reached.mean(), f"{acting}_return": returns.mean()}


if __name__ == "__main__":
    main()
