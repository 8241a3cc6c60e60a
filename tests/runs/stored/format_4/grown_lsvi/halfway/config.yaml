episodes: 80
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
    desc:
    - SFF
    - HFG
  horizon: 20
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
featurizer:
  _target_: torchlmdp.features.Identity
  names: null
algo:
  _target_: torchlmdp.algorithms.GrownLSVI
  terms: 1000
  depth: 4
  discount: 0.95
  explore: 0.3
  race: 0.1
