episodes: 5000
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.SparseLock
  dim: 16
  horizon: 3
  actions: 3
  live: 2
  seed: 0
featurizer:
  _target_: torchlmdp.features.PerAction
  names: null
algo:
  _target_: torchlmdp.algorithms.OLIVE
  sparsity: 2
  values:
  - 1.0
  tolerance: 0.1
  batch: null
