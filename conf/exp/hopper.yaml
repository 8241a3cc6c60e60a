# @package _global_
# Needs the extra: pip install "torchlmdp[mujoco]"
defaults:
  - override /env: gym
  - override /featurizer: mlp
  - override /algo: lsvi_discounted

episodes: null
steps: 100000
eval_episodes: 30
env:
  id: Hopper-v5
