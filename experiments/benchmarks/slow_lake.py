"""FrozenLake without slips, cut at 8 steps, as indicators among 1,000 slowly flipping bits."""

import gymnasium

from torchlmdp.envs import Clutter


def slow_lake(layout=0):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    return Clutter(lake, 1000, ["slow_bits"], layout=layout)


gymnasium.register("SlowLake-v0", slow_lake, max_episode_steps=8)
