episodes: 20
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
  horizon: 6
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
featurizer:
  _target_: torchlmdp.features.MLP
  width: 4
  hidden:
  - 8
  shared: true
  penalty: null
  strength: null
  gate_inputs: true
  gate_outputs: false
  updates: 400
  learning_rate: 0.01
  weight_decay: 0.3
  seed: 0
algo:
  _target_: torchlmdp.algorithms.DiscountedLSVI
  beta: null
  ridge: null
  discount: null
  growth: null
  explore: null
  race: null
