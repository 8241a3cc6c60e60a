# @package _global_
# Needs the extra: pip install "torchlmdp[robotics]"
# The large point maze, from one corner. Only the opposite corner pays.
defaults:
  - override /env: gym
  - override /featurizer: identity
  - override /algo: poem_discounted

episodes: null
steps: 50000
eval_episodes: 10
env:
  id: gymnasium_robotics:PointMaze_Large-v3
  copies: 1  # Each instance has a temporary file of its own, which looks like another layout.
  kwargs:
    continuing_task: false
    maze_map:
      - [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
      - [1, g, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1]
      - [1, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0, 1]
      - [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1]
      - [1, 0, 1, 1, 1, 1, 0, 1, 1, 1, 0, 1]
      - [1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 1]
      - [1, 1, 0, 1, 0, 1, 0, 1, 0, 1, 1, 1]
      - [1, 0, 0, 1, 0, 0, 0, 1, 0, 0, r, 1]
      - [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
