"""The benchmarks' tasks. From a clone's root, name one as `env.id=experiments.tasks:Queues-v0`.

Where a task has a `layout`, that keyword seeds whatever is drawn once: the places of its clutter,
its sensors, its rates or its split of a data set.
"""

import gymnasium


def _register(name, entry_point, steps=None, /, **kwargs):
    gymnasium.register(
        f"{name}-v0", entry_point, max_episode_steps=steps, kwargs=kwargs, disable_env_checker=True
    )


def _register_cluttered(name, task, steps=None, **clutter):
    _register(f"Cluttered{name}", f"{__name__}.control:cluttered", steps, task=task, **clutter)


_register("DriftingTarget", f"{__name__}.control:DriftingTarget", 50)
_register("Catch", f"{__name__}.control:Catch")
_register("Queues", f"{__name__}.control:Queues", 50)
_register("BlendedCartPole", f"{__name__}.control:BlendedCartPole", 500)
_register("StackedCartPole", f"{__name__}.control:stacked_cartpole", 500)
_register("NoisyGrid", f"{__name__}.control:NoisyGrid", 100)
_register("Stock", f"{__name__}.stock:Stock", 100)
_register("ThreeStocks", f"{__name__}.stock:Stock", 100, demands=(5, 4, 3), largest=9)
_register("Breakout", "minatar.gym:BaseEnv", game="breakout", use_minimal_action_set=True)

_register("Digits", f"{__name__}.bandits:DataSetBandit", 1, name="digits")
_register("Wine", f"{__name__}.bandits:DataSetBandit", 1, name="wine")
_register("BreastCancer", f"{__name__}.bandits:DataSetBandit", 1, name="breast_cancer")
_register("ClutteredDigits", f"{__name__}.bandits:cluttered_digits", 1)

_register_cluttered("MountainCar", "MountainCar-v0", 200)
_register_cluttered("CartPole", "CartPole-v1", 500)
_register_cluttered("Acrobot", "Acrobot-v1", 500)
_register_cluttered("Pendulum", "Pendulum-v1", 200, inputs=100)
_register_cluttered("Hopper", "Hopper-v5", 1000)
_register_cluttered("Target", "DriftingTarget-v0", 50)
_register_cluttered("Cliff", "CliffWalking-v1", 100, kinds=["white_bits", "slow_bits"])
_register_cluttered("Lake", "FrozenLake-v1", 100, kinds=["white_bits", "slow_bits"])
_register_cluttered("Catch", "Catch-v0", kinds=["slow_bits"])

_register("Maze", f"{__name__}.mazes:Maze", 800)
_register("CarvedMaze", f"{__name__}.mazes:Maze", 2700, size=15)
_register("ClutteredMaze", f"{__name__}.mazes:cluttered_maze", 800)
_register("Aisles", f"{__name__}.mazes:Aisles", 600)
_register("PixelMaze", f"{__name__}.mazes:Maze", 800, view="pixels")
