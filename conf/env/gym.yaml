_target_: torchlmdp.envs.GymEnvironment
id: ???             # A registered id, or my_module:MyEnv-v0.
kwargs: {}          # For the environment: +env.kwargs.size=9.
horizon: null       # Its max_episode_steps. Without either, episodes are cut at 1,000 steps.
reward_range: null  # [lowest, highest] for one step; otherwise taken from the data.
copies: 64          # Instances that run side by side.
workers: 1          # Processes that share those instances, for a slow simulator.
action_mask: false  # Obey action_mask, from a Dict observation or from info.
