# @package _global_
# Needs the minigrid extra. For another task: env.id=minigrid:MiniGrid-Empty-8x8-v0.
defaults:
  - override /env: gym
  - override /featurizer: identity
  - override /algo: grown_lsvi

episodes: null
steps: 25000
env:
  id: minigrid:MiniGrid-DoorKey-5x5-v0
