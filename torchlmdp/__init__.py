"""Reinforcement learning in linear, sparse linear and block MDPs."""

import os
import sys

# On a busy machine, threads that spin while they wait slow a run several times over. OpenMP reads
# this as torch loads. It is set for our own command alone, and not for programs that import us.
if "torchlmdp.train" in sys.orig_argv:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from torchlmdp import algorithms, envs, evaluation, features, heads, integrations, policies, solvers
from torchlmdp.cli.planner import load_planner
from torchlmdp.errors import ConvergenceWarning, InputError
from torchlmdp.runs.storage import load_cover, load_policy, save_policy

__all__ = [
    "ConvergenceWarning",
    "InputError",
    "algorithms",
    "envs",
    "evaluation",
    "features",
    "heads",
    "integrations",
    "load_cover",
    "load_planner",
    "load_policy",
    "policies",
    "save_policy",
    "solvers",
]
