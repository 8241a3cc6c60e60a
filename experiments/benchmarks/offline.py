"""What the defaults of `fit_offline` earn, also beside d3rlpy's CQL and fitted Q evaluation."""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from experiments.benchmarks.offline_tasks import frozen_lake, sepsis
from torchlmdp.algorithms import collect, fit_offline
from torchlmdp.data.logged import episode_steps
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import estimate_value, mean_return
from torchlmdp.features import Fourier, Identity, OneHot
from torchlmdp.policies import Policy

DISCOUNT = 0.99


class Rule(Policy):
    """Follows `decide`, but for a uniform action in a `share` of the steps."""

    def __init__(self, spec, decide, share=0.0):
        super().__init__(spec)
        self.decide, self.share = decide, share

    def forward(self, observations, step, generator, state):
        size = (len(observations),)
        uniform = torch.randint(self.spec.num_actions, size, generator=generator)
        slips = torch.rand(size, generator=generator) < self.share
        return torch.where(slips, uniform, self.decide(observations).long())


def cluttered_lake(horizon=100):
    return GymEnvironment(
        "torchlmdp/Cluttered-v0",
        {"task": "FrozenLake-v1", "task_kwargs": {"max_episode_steps": horizon}},
        horizon,
    )


def lake_log(seed, episodes):
    env, best = cluttered_lake(), torch.tensor(frozen_lake().best().argmax(1))
    places = env.instance(0).get_wrapper_attr("task_inputs")
    behaviour = Rule(env.spec, lambda seen: best[seen[:, places].argmax(1)], 0.3)
    return collect(env, behaviour, episodes, seed), Identity(env.spec.observation), places


def lake_return(fit, places):
    """Exact if the policy reads no clutter, and otherwise from 4,000 episodes."""
    if not set(fit.selected[0]) <= {f"x{place}" for place in places}:
        return mean_return(cluttered_lake(), fit.policy, 4000)
    seen = np.zeros((16, fit.policy.spec.observation.size))
    seen[range(16), places] = 1
    return frozen_lake().worth(fit.policy, seen)


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def report(seed, value, fit, seconds):
    print(
        f"seed {seed}: {value:.4f}, {len(fit.selected[0])} features, {seconds:.1f} s; "
        f"estimated {fit.estimate}",
        flush=True,
    )


def lake(seeds, quick, **_):
    print(f"The optimum is {frozen_lake().value(None):.4f}")
    for seed in seeds:
        data, features, places = lake_log(seed, 100 if quick else 1000)
        fit, seconds = timed(fit_offline, data, features)
        report(seed, lake_return(fit, places), fit, seconds)


def patients(seeds, quick, **_):
    task, clinicians, _ = sepsis()
    print(f"The clinicians earn {task.value(lambda step: clinicians):.4f}")
    for seed in seeds:
        data = task.log(clinicians, 1000 if quick else 17_000, seed, propensities=False)
        fit, seconds = timed(fit_offline, data, OneHot(task.space))
        report(seed, task.worth(fit.policy), fit, seconds)


def discounted_return(env, policy, episodes):
    """The mean and its standard error."""
    data = collect(env, policy, episodes, seed=1)
    returns = ((data.steps == 0).cumsum(0) - 1).bincount(data.rewards * DISCOUNT**data.steps)
    return float(returns.mean()), float(returns.std()) / episodes**0.5


def beside_d3rlpy(name, make, data, features, episodes, python, updates):
    """Each library fits a policy, and both estimate the discounted value of d3rlpy's."""
    fit, fitting = timed(fit_offline, data, features)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        names = "observations", "actions", "rewards", "next_observations", "terminated"
        arrays = {name: getattr(data, name).numpy() for name in names}
        np.savez(folder / "log.npz", steps=episode_steps(data).numpy(), **arrays)
        script = Path(__file__).with_name("offline_d3rlpy.py")
        subprocess.run(
            [python, script, str(updates)], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        peer = json.loads((folder / "result.json").read_text())
        theirs = Rule(make().spec, torch.jit.load(folder / "policy.pt"))
    # The rule does not change with the step, which a horizon of 1 says.
    theirs.spec = replace(theirs.spec, horizon=1)
    estimate, judging = timed(estimate_value, theirs, data, features, DISCOUNT)
    ours, its = (mean_return(make(), policy, episodes) for policy in (fit.policy, theirs))
    truth, error = discounted_return(make(700), theirs, episodes)
    print(
        f"{name}: {len(data):,} rows, logged at {fit.estimate.logged:.3f}\n"
        f"  return: {ours:.3f} in {fitting:.1f} s, d3rlpy {its:.3f} in {peer['fitting']:.0f} s\n"
        f"  truth {truth:.3f} ± {error:.3f}; "
        f"d3rlpy {peer['value']:.3f} in {peer['judging']:.0f} s; "
        f"in {judging:.1f} s, {estimate}",
        flush=True,
    )


def peer_lake(seeds, quick, python):
    data, features, _ = lake_log(seeds[0], 100 if quick else 1000)
    sizes = (20, python, 200) if quick else (2000, python, 20_000)
    beside_d3rlpy("FrozenLake", cluttered_lake, data, features, *sizes)


def peer_cartpole(seeds, quick, python):
    def make(horizon=500):
        return GymEnvironment("CartPole-v1", horizon=horizon)

    spec = make().spec
    behaviour = Rule(spec, lambda seen: seen[:, 2] + seen[:, 3] / 2 > 0, 0.7)
    data = collect(make(), behaviour, 20 if quick else 200, seeds[0])
    sizes = (2, python, 200) if quick else (100, python, 20_000)
    beside_d3rlpy("CartPole", make, data, Fourier(spec.observation), *sizes)


STUDIES = {"lake": lake, "sepsis": patients, "peer_lake": peer_lake, "peer_cartpole": peer_cartpole}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STUDIES)
    parser.add_argument("--python", help="The interpreter of an environment that has d3rlpy.")
    parser.add_argument("--logs", type=int, default=5)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seeds = range(options.first, options.first + (1 if options.quick else options.logs))
    STUDIES[options.name](seeds, options.quick, python=options.python)
