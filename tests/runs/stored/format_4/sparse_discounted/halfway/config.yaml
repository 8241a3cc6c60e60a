episodes: 80
steps: null
seed: 0
device: cpu
threads: 1
eval_episodes: 100
resume: null
env:
  _target_: torchlmdp.envs.GymEnvironment
  id: torchlmdp/Cluttered-v0
  kwargs:
    task: FrozenLake-v1
    task_kwargs:
      is_slippery: false
      desc:
      - SF
      - HG
    inputs: 4
  horizon: 20
  reward_range: null
  copies: 64
  workers: 1
  action_mask: true
  levels: null
auto: Chose featurizer=identity and algo=sparse_discounted. Any of the observation's
  8 entries may be irrelevant, so the data decides which to keep, and the basis to
  put on them.
featurizer:
  _target_: torchlmdp.features.Identity
  names: null
algo:
  _target_: torchlmdp.algorithms.SparseDiscountedLSVI
  beta: null
  ridge: null
  discount: null
  growth: null
  explore: null
  race: null
