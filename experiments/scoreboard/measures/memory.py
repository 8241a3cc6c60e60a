"""The memory guard's largest estimate, beside what a run really adds to its process."""

import resource
import sys
from contextlib import ExitStack
from unittest.mock import Mock, patch

import psutil

from experiments.scoreboard.runner import BYTES_IN_MAXRSS
from torchlmdp import algorithms, envs, memory
from torchlmdp.features import PerAction


def estimate_and_peak(seed, algorithm, lock, dim, episodes):
    """`algorithm` on a `lock` of `dim` features. Both are the names of classes."""
    env, real = getattr(envs, lock)(dim, seed=seed), memory.require_memory
    guard = Mock(wraps=real)
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("torchlmdp.") and vars(module).get("require_memory") is real:
                patches.enter_context(patch.object(module, "require_memory", guard))
        held = psutil.Process().memory_info().rss
        features = PerAction(env.spec.observation)
        getattr(algorithms, algorithm)(env, features, episodes, seed).learn()
    estimate = memory.WORKING_SPACE + max(call.args[0] for call in guard.call_args_list)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_IN_MAXRSS - held
    return {"estimated_megabytes": estimate / 1e6, "added_megabytes": peak / 1e6}
