"""The benchmarks of exploring long tasks by covers."""

from experiments.scoreboard import peers
from experiments.scoreboard.model import Job, Row, auto

CELLS = "cells_reached", "cells_visited", "cells", "plan_seconds", "seconds"
RETURN = "return", "seconds"
CAR = "MountainCarContinuous-v0"


def maze(name, title, task, steps, way="cover", seeds=3):
    arguments, tiny = {"task": task, "steps": steps, "way": way}, {"steps": 80, "goals": 1}
    job = Job("measures.covers:maze", arguments, tiny, ("gymnasium-robotics",))
    return Row(name, title, job, CELLS, steps // 800, seeds)


COVERS = [
    maze("maze", "PointMaze_Large", "Maze", 50_000),
    maze("maze_random", "The same, by random held actions", "Maze", 50_000, "random"),
    maze("maze_dqn", "The same, by a DQN with the elliptical bonus", "Maze", 50_000, "dqn"),
    maze("maze_cluttered", "The same, among 1,000 inputs", "ClutteredMaze", 50_000),
    maze("maze_pixels", "The same, from pixels", "PixelMaze", 50_000),
    maze("carved", "A carved 15 × 15 maze", "CarvedMaze", 100_000, seeds=5),
    maze("carved_random", "The same, by random held actions", "CarvedMaze", 100_000, "random"),
    maze(
        "carved_least",
        "The same, by the least visited anchor",
        "CarvedMaze",
        100_000,
        "least_visited",
    ),
    maze("carved_dqn", "The same, by the DQN", "CarvedMaze", 100_000, "dqn"),
    Row(
        "uniform_buffer",
        "`CoverHead` on a uniform buffer of a small maze",
        Job("measures.covers:buffer", {"steps": 10_000}, {"steps": 200, "updates": 2}),
        ("cells_reached", "cells", "seconds"),
        10,
    ),
    Row(
        "aisles",
        "`auto` on a cart among aisles",
        auto("experiments.tasks:Aisles-v0", steps=150_000),
        RETURN,
        150,
    ),
    Row(
        "car_continuous",
        "`auto` on MountainCarContinuous",
        auto(CAR, steps=6000),
        RETURN,
        30,
        peers=(peers.stable_baselines("SAC", "car_continuous", CAR, 6000, 90),),
    ),
    Row("car_brief", "`auto` on MountainCar", auto("MountainCar-v0", steps=5000), RETURN, 30),
]
