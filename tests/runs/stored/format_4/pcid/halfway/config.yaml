episodes: 600
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.PCIDLock
  horizon: 2
  noise: bernoulli
  sigma: 0.2
  seed: 0
featurizer:
  _target_: torchlmdp.features.Identity
  names: null
algo:
  _target_: torchlmdp.algorithms.PCID
  states: 4
