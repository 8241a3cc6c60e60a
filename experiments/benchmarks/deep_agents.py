"""What the benchmarks of deep agents share: their command line, and evaluation."""

import argparse
import time
from contextlib import contextmanager

import numpy as np
import torch
from stable_baselines3.common.evaluation import evaluate_policy

from experiments.common import FIRST_SEED

EVALUATION_SEED = 1_000_000  # Added to the run's seed, so that no training episode is replayed.
# For PPO. They take about a third of the time of its defaults.
SETTINGS = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3}


def parser(description, steps, agents=()):
    """The options of every benchmark. `--quick` only shows that it runs."""
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)  # It only costs time.
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--seeds", type=int, nargs="+", default=range(FIRST_SEED, FIRST_SEED + 5))
    options.add_argument("--steps", type=int, default=steps)
    if agents:
        options.add_argument("--agents", nargs="+", choices=agents, default=agents)
    options.add_argument("--quick", action="store_true")
    return options


def evaluate(model, venv, episodes, deterministic=True):
    """Each episode's true return and length, on a `venv` that the learner never sees."""
    returns, lengths = evaluate_policy(
        model, venv, episodes, deterministic=deterministic, return_episode_rewards=True
    )
    return np.array(returns), np.array(lengths)


@contextmanager
def row(**labels):
    """Print the labels, whatever the block adds to them, and its CPU seconds."""
    started = time.process_time()
    yield labels
    labels["cpu_seconds"] = round(time.process_time() - started)
    shown = {key: f"{x:.3f}" if isinstance(x, float) else x for key, x in labels.items()}
    print("  ".join(f"{key}={value}" for key, value in shown.items()), flush=True)
