# @package _global_
# Any Gymnasium environment: add env.id=ID. The run's config.yaml records what was chosen, and why.
defaults:
  - override /env: gym
  - override /featurizer: null
  - override /algo: null

auto: true
episodes: 200
featurizer: {}
algo: {}
