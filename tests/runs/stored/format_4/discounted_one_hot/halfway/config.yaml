episodes: 60
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.GymEnvironment
  id: FrozenLake-v1
  kwargs:
    is_slippery: false
  horizon: 10
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
featurizer:
  _target_: torchlmdp.features.OneHot
  names: null
algo:
  _target_: torchlmdp.algorithms.DiscountedLSVI
  beta: null
  ridge: null
  discount: null
  growth: null
  explore: null
  race: null
