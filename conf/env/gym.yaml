_target_: torchlmdp.envs.GymEnvironment
id: ???             # A registered id, or my_module:MyEnv-v0.
kwargs: {}          # For the environment: +env.kwargs.size=9.
horizon: null       # Its time limit. Without either, episodes run to their end, or for 10,000 steps.
reward_range: null  # [lowest, highest] for one step; otherwise taken from the data.
copies: 64          # Instances that run side by side, unless they differ or share state.
workers: 1          # Processes that share those instances, for a slow simulator.
action_mask: true   # Obey the mask in a Dict observation, in info, or from action_masks().
levels: null        # Limits each entry of a Box action to so many evenly spaced values.
