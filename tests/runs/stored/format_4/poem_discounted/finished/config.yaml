episodes: 4
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.GymEnvironment
  id: CartPole-v1
  kwargs: {}
  horizon: 10
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
featurizer:
  _target_: torchlmdp.features.Identity
  names: null
algo:
  _target_: torchlmdp.algorithms.DiscountedPOEM
  hold: null
  anchors: 4000
