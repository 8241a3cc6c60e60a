# @package _global_
# Needs the minatar extra. For another game: env.id=MinAtar/SpaceInvaders-v1.
defaults:
  - override /env: gym
  - override /featurizer: identity
  - override /algo: grown_lsvi

episodes: null
steps: 100000
env:
  id: MinAtar/Breakout-v1
