"""What the claims share: a command line, stored measurements, and "episodes needed"."""

import argparse
import hashlib
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import special, stats

from experiments.common import ROOT
from torchlmdp import InputError
from torchlmdp.evaluation import mean_return
from torchlmdp.evaluation.monitor import Monitor

FIRST_SEED = 9000  # The defaults were developed on lower seeds.
_RUNS_PER_SEED = 5  # A success curve takes so many times the runs of a mean.


class UnmeasuredError(Exception):
    """With --stored, a measurement is missing."""


class Estimate(NamedTuple):
    """A value inside its interval. An infinite `high` says that `value` is only a lower bound."""

    value: float
    low: float
    high: float

    def __str__(self):
        if self.value == self.low and self.high == math.inf:
            return f"over {self.value:.5g}"
        return f"{self.value:.5g} [{self.low:.5g}, {self.high:.5g}]"


def mean_of(values):
    """The mean, with Student's 95% interval."""
    mean = float(np.mean(values))
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else 0
    return Estimate(mean, mean - half, mean + half)


def median_of(values):
    """The median, in an interval that spans the values."""
    return Estimate(float(np.median(values)), float(min(values)), float(max(values)))


def exponent(sizes, values):
    """The slope of log value on log size, with its 95% interval."""
    if len(sizes) < 3:
        return "not fitted"
    fit = stats.linregress(np.log(sizes), np.log(values))
    return f"{fit.slope:.2f} ± {fit.stderr * stats.t.ppf(0.975, len(sizes) - 2):.2f}"


def success_point(budgets, passed, most):
    """Where a logistic curve in the log of the budget passes 0.8, in a 95% credible interval.

    The prior is flat in the logs of that budget and of the slope. Past `most`, it is a lower bound.
    """
    points = np.geomspace(min(budgets) / 4, 4 * max(budgets), 400)
    slopes = np.geomspace(1, 16, 25)[:, None, None]
    logits = special.logit(0.8) + slopes * np.log(np.array(budgets) / points[:, None])
    likelihoods = special.log_expit(np.where(passed, logits, -logits)).sum(2)
    shares = special.softmax(likelihoods).sum(0).cumsum()
    value, low, high = (round(points[shares.searchsorted(each)]) for each in (0.5, 0.025, 0.975))
    return Estimate(value, low, high) if value <= most else Estimate(most, most, math.inf)


def learn(env, algorithm, featurizer, episodes, seed, **options):
    """Train, and score the final policy on other episodes. The learner sees no ground truth."""
    started = time.process_time()
    try:
        learner = algorithm(Monitor(env), featurizer, episodes, seed, **options)
    except InputError as error:
        if "is too small" not in str(error):
            raise
        return {"share": 0.0, "seconds": 0.0, "episodes": 0}
    policy = learner.learn()
    seconds = time.process_time() - started
    share = mean_return(env, policy, 500, seed + 1_000_003) / env.optimal_return()
    return {"share": share, "seconds": seconds, "episodes": learner.sampler.episodes}


def code_version():
    """Changes with any file that a measurement depends on, so that none is read stale."""
    files = sorted([*ROOT.glob("torchlmdp/**/*.py"), *ROOT.glob("experiments/claims/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Study:
    """One claim. Each measurement is stored as it ends, so a stopped study goes on from there."""

    def __init__(self, name, description, arguments=None, seeds=5):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
        parser.add_argument("--fresh", action="store_true", help="ignore stored measurements")
        parser.add_argument("--stored", action="store_true", help="measure nothing new")
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "claims")
        args = parser.parse_args(arguments)
        torch.set_num_threads(1)
        self.quick = args.quick
        self.seeds = range(FIRST_SEED, FIRST_SEED + (2 if args.quick else args.seeds))
        args.out.mkdir(parents=True, exist_ok=True)
        self._picture = args.out / f"{name}{'_quick' * args.quick}.png"
        self._store = self._picture.with_suffix(f".{code_version()}.jsonl")
        self._store.touch()
        # A last line without its newline was cut short. Later lines replace earlier ones.
        lines = [line for line in self._store.read_text().splitlines() if line.endswith("}]")]
        self._measured = {} if args.fresh else dict(map(json.loads, lines))
        self._stored_only, self.results = args.stored, {}

    def best(self, choices, cost):
        """The choice with the lowest cost. A quick run tries only the first."""
        return choices[0] if self.quick else min(choices, key=cost)

    def measure(self, function, *arguments):
        key = f"{function.__name__}{arguments}"
        if key not in self._measured:
            if self._stored_only:
                raise UnmeasuredError(key)
            self._measured[key] = function(*arguments)
            with self._store.open("a") as store:
                store.write("\n" + json.dumps([key, self._measured[key]]))
        return self._measured[key]

    def mean(self, field, function, *arguments):
        """The mean over seeds of one field of `function(*arguments, seed)`."""
        return mean_of([self.measure(function, *arguments, seed)[field] for seed in self.seeds])

    def median(self, field, function, *arguments):
        """Like `mean`, but the median."""
        return median_of([self.measure(function, *arguments, seed)[field] for seed in self.seeds])

    def needed(self, function, *arguments, start, most):
        """The episodes at which four runs in five reach 0.95 of optimal, and a run's CPU seconds.

        Each run has a new seed. Budgets walk from `start` in steps of √2: up after a failure, and
        down after two successes, so most are spent where the curve rises. The seconds are those of
        the runs whose budget was nearest to the episodes found.
        """
        budget, streak, budgets, runs = min(start, most), 0, [], []
        for seed in range(FIRST_SEED, FIRST_SEED + _RUNS_PER_SEED * len(self.seeds)):
            budgets.append(round(budget))
            runs.append(self.measure(function, *arguments, budgets[-1], seed))
            streak = (streak + 1) * (runs[-1]["share"] >= 0.95)
            budget = min(most, budget * (2**0.5 if not streak else 1 if streak % 2 else 0.5**0.5))
            if self.quick:
                break
        episodes = success_point(budgets, [run["share"] >= 0.95 for run in runs], most)
        gaps = np.abs(np.log(np.array(budgets) / episodes.value))
        nearest = np.array([run["seconds"] for run in runs])[gaps == gaps.min()]
        return episodes, median_of(nearest)

    def panels(self, count, columns=3):
        columns = min(count, columns)
        rows, width = count // columns, 7 if count == 1 else 4.4 * columns
        self._figure = Figure((width, 4.4 if count == 1 else 3.7 * rows), layout="constrained")
        return self._figure.subplots(rows, columns, squeeze=False).flatten()

    def plot(self, axes, label, points, **style):
        """Draw and print {x: Estimate}. Returns the line's colour."""
        name = " / ".join(filter(None, [axes.get_title(), axes.get_ylabel(), label]))
        self.results[name] = points
        print(name, *(f"{x:g}: {each}" for x, each in points.items()), sep="\n    ", flush=True)
        x, (value, low, high) = np.array(list(points)), np.array(list(points.values())).T
        bounded = np.isfinite(high)
        bars = value - low, np.where(bounded, high - value, 0)
        style = {"marker": "o", "markersize": 4, "capsize": 3} | style
        colour = axes.errorbar(x, value, bars, label=label, **style).lines[0].get_color()
        axes.plot(x[~bounded], value[~bounded], "^", color=colour, markersize=11)
        return colour

    def save(self):
        for axes in self._figure.axes:
            axes.grid(alpha=0.25)
            axes.xaxis.set_minor_formatter(NullFormatter())
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8, framealpha=0.6)
        self._figure.savefig(self._picture, dpi=100)
        print(f"Figure: {self._picture}")
        return self.results


def log_axes(axes, title, x, y, ticks, y_scale="log"):
    axes.set(title=title, xlabel=x, ylabel=y, xscale="log", yscale=y_scale)
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
