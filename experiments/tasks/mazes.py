"""Long tasks in which uniform play finds nothing: point mazes, and a cart among aisles."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from torchlmdp.envs import Clutter


def carved(size, layout):
    """The walls of a maze that has one way between any two cells."""
    generator, walls, trail = np.random.default_rng(layout), np.ones((size, size), int), [(1, 1)]
    walls[1, 1] = 0
    while trail:
        here = np.array(trail[-1])
        beyond = here + 2 * np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
        closed = [x for x in beyond if x.min() > 0 and x.max() < size and walls[tuple(x)]]
        if closed:
            there = generator.choice(closed)
            walls[tuple(there)] = walls[tuple((here + there) // 2)] = 0
            trail.append(tuple(there))
        else:
            trail.pop()
    return walls.tolist()


class Maze(gymnasium.Wrapper):
    """PointMaze_Large, or a carved maze of that `size`, from its last cell and with no goal shown.

    The `view` is the position and the speed, or two images of 16 × 16 pixels.
    """

    def __init__(self, size=None, layout=0, view="state"):
        import gymnasium_robotics  # noqa: F401  It registers the mazes.

        options = (
            {"maze_map": carved(size, layout), "max_episode_steps": 12 * size**2} if size else {}
        )
        super().__init__(gymnasium.make("PointMaze_Large-v3", **options))
        maze, self.view = self.unwrapped.maze, view
        self.cells = np.argwhere(np.array(maze.maze_map) != 1)
        self.centres = np.array([maze.cell_rowcol_to_xy(cell) for cell in self.cells])
        self.observation_space = Box(-np.inf, np.inf, (4,) if view == "state" else (2, 16, 16))

    def reset(self, *, seed=None, options=None):
        cells = {"reset_cell": self.cells[-1], "goal_cell": self.cells[0]}
        return self._seen(self.env.reset(seed=seed, options=cells)[0]), {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return self._seen(observation), float(reward), terminated, truncated, {}

    def _seen(self, observation):
        state = observation["observation"]
        if self.view == "state":
            return state.astype(np.float32)
        places = np.array([state[:2], state[:2] - 0.1 * state[2:]])  # Now, and a moment ago.
        rows, columns = np.exp(-((places.T[..., None] - np.linspace(-6, 6, 16)) ** 2) / 0.8)
        images = rows[:, :, None] * columns[:, None] + self.np_random.normal(0, 0.02, (2, 16, 16))
        return images.astype(np.float32)


def cluttered_maze(layout=0, inputs=1000):
    return Clutter(Maze(), inputs, layout=layout)


class Aisles(gymnasium.Env):
    """A cart that steers, in a hall that thin walls divide into aisles. Only the far end pays."""

    observation_space = Box(np.float32([0, 0, -1, -1]), np.float32([4, 4, 1, 1]))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0.5 + self.np_random.uniform(-0.1, 0.1, 2)
        self.heading = self.np_random.uniform(-np.pi, np.pi)
        return self._seen(), {}

    def step(self, action):
        self.heading += 0.2 * (action - 1)
        x, y = self.place + 0.07 * np.array([np.cos(self.heading), np.sin(self.heading)])
        wall = round(x)  # Each has a door, at the top and at the bottom in turn.
        door = 0 < wall < 4 and (y > 3.2 if wall % 2 else y < 0.8)
        if 0 < y < 4 and (door or abs(x - wall) > 0.05):
            self.place = np.array([x, y])
        arrived = bool(self.place[0] > 3 and self.place[1] < 0.8)
        return self._seen(), float(arrived), arrived, False, {}

    def _seen(self):
        return np.float32([*self.place, np.cos(self.heading), np.sin(self.heading)])
