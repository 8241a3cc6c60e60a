# @package _global_
# Needs the extra: pip install "torchlmdp[box2d]"
defaults:
  - override /env: gym
  - override /featurizer: mlp
  - override /algo: lsvi_discounted

episodes: null
steps: 60000
eval_episodes: 30
env:
  id: LunarLander-v3
