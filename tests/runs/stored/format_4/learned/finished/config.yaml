episodes: 500
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.NoisyInputLock
  inputs: 6
  informative: 4
  sigma: 0.1
  horizon: 3
  actions: 3
  live: 2
  seed: 0
featurizer:
  _target_: torchlmdp.features.MLP
  width: 4
  hidden:
  - 8
  shared: true
  penalty: group_lasso
  strength: 0.01
  gate_inputs: true
  gate_outputs: false
  updates: 100
  learning_rate: 0.01
  weight_decay: 0.3
  seed: 0
algo:
  _target_: torchlmdp.algorithms.POEM
  share: 0.5
  max_policies: null
  backend: torch
