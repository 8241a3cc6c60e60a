episodes: 30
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
  horizon: 25
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
featurizer:
  _target_: torchlmdp.features.Fourier
  width: 8
  bandwidth: 0.18
  seed: 0
algo:
  _target_: torchlmdp.algorithms.DiscountedLSVI
  beta: null
  ridge: null
  discount: null
  growth: null
  explore: null
  race: null
