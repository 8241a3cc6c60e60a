defaults:
  - _self_
  - env: sparse_lock
  - featurizer: per_action
  - algo: poem
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: default

episodes: ???        # The most episodes to learn from. Each algo has a default.
steps: null          # The most steps to learn from. With it, a default of episodes is dropped.
seed: 0
device: cpu          # Or cuda.
threads: null        # Torch's own choice; one for each worker of a parallel sweep.
eval_episodes: null  # For the final policy: 1,000, or as few as 100 when episodes are long.
resume: null         # The folder of a run or a sweep to go on with.

hydra:
  output_subdir: null  # The run writes its own resolved config.yaml.
  run:
    dir: outputs/${run_name:}_${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${hydra.run.dir}
  job_logging:  # No log file, but the warnings of your own code still show.
    root: {level: WARNING}
    disable_existing_loggers: false
  callbacks:
    sweep_notices:
      _target_: torchlmdp.cli.sweep.SweepNotices
  help:
    header: |
      Train a policy:      python -m torchlmdp.train +exp=sparse seed=3
      On your environment: python -m torchlmdp.train env=gym env.id=ID featurizer=identity algo=poem
      Sweep:               python -m torchlmdp.train -m +exp=sparse seed=0,1,2 hydra/launcher=cores
      Go on after a stop:  python -m torchlmdp.train resume=DIR
    footer: Add --cfg job to any command to see its settings without running it.
