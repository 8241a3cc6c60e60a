episodes: 600
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.TreeLock
  bits: 5
  depth: 2
  parity: false
  horizon: 3
  actions: 3
  live: 2
  seed: 0
featurizer:
  _target_: torchlmdp.features.Conjunctions
  depth: 2
algo:
  _target_: torchlmdp.algorithms.POEM
  share: 0.5
  max_policies: null
  backend: torch
